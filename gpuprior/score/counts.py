"""What a scoring run saw and did. Batches' counts add up."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuprior.model.watch import Observed


@dataclass(frozen=True, eq=False)
class Counts:
    columns: Observed
    decisions: np.ndarray  # by action, or by predicted class where there are no costs
    escaped: int = 0

    @property
    def rows(self) -> int:
        return self.columns.rows

    def __add__(self, other: Counts) -> Counts:
        return Counts(
            self.columns + other.columns, self.decisions + other.decisions, self.escaped + other.escaped
        )

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.rows, "columns": self.columns.to_json(), "decisions": self.decisions.tolist()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Counts:
        return cls(Observed.from_json(saved["columns"]), np.array(saved["decisions"], np.int64))
