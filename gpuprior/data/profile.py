"""The training columns in numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuprior.data.schema import HUGE
from gpuprior.runtime.device import Array, namespace


@dataclass(frozen=True)
class Profile:
    """One encoded training column. `robust_sd` is min(std, IQR / 1.349), and 0 for categories."""

    missing: float
    unseen: float  # the share of categories too rare to keep
    low: float
    high: float
    robust_sd: float
    whole: bool


def summarise(matrix: Array) -> tuple[int, np.ndarray, list[np.ndarray]]:
    """A partition's part of the profiles: its rows, missing counts and extremes."""
    xp = namespace(matrix)
    missing, extremes = [], []
    for column in matrix:
        present = column[column == column]
        missing.append(len(column) - len(present))
        extremes.append(
            (float(present.min()), float(present.max()), bool((present == xp.rint(present)).all()))
            if len(present)
            else (np.inf, -np.inf, True)
        )
    return matrix.shape[1], np.array(missing), [np.array(extremes)]


def profiles(
    summary: tuple[Any, ...], sample: np.ndarray, unseen: np.ndarray, categorical: Sequence[bool]
) -> tuple[Profile, ...]:
    rows, missing, extremes = summary[0], summary[1], np.array(summary[2])
    low, high, whole = extremes[..., 0].min(0), extremes[..., 1].max(0), extremes[..., 2].min(0)
    return tuple(
        Profile(
            float(missing[at] - unseen[at]) / rows,
            float(unseen[at]) / rows,
            float(low[at]),
            float(high[at]),
            0.0 if categorical[at] else _robust_sd(sample[at]),
            bool(whole[at]),
        )
        for at in range(len(missing))
    )


def _robust_sd(values: np.ndarray) -> float:
    values = values[np.abs(values) < HUGE].astype(np.float64)
    if not len(values):
        return 0.0
    lower, upper = np.quantile(values, [0.25, 0.75])
    return float(min(values.std(), (upper - lower) / 1.349))
