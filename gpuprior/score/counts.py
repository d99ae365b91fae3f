"""What a scoring run saw and did. Batches' counts add up."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuprior.data import profile
from gpuprior.method.rows import Rows
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Array, to_host


@dataclass(frozen=True, eq=False)
class Counts:
    rows: int
    shifts: np.ndarray  # missing, unseen and out of range, by features
    decisions: np.ndarray  # by action, or by predicted class where there are no costs
    without_prior: int = 0
    escaped: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @classmethod
    def of(cls, model: Model, rows: Rows, unseen: np.ndarray, results: dict[str, Array]) -> "Counts":
        decisions = np.zeros(0, np.int64)
        if choices := model.decisions.labels:
            name, among = choices.popitem()
            decisions = np.bincount(to_host(results[name]), minlength=len(among))
        unknown = int(rows.xp.isnan(rows.prior[0]).sum()) if model.prior.columns else 0
        return cls(len(rows), profile.count_shifts(rows.matrix, unseen, model.profiles), decisions, unknown)

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Counts":
        arrays: dict[str, Any] = {name: np.array(saved[name], np.int64) for name in ("shifts", "decisions")}
        return cls(**saved | arrays)
