"""The training columns in numbers, and how far later rows have shifted from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuprior.data.schema import HUGE
from gpuprior.runtime.device import Array, namespace, to_host

LARGE_SHIFT = 0.05  # of the rows; it must also be more than chance would give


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


def count_shifts(matrix: Array, unseen: np.ndarray, trained: Sequence[Profile]) -> np.ndarray:
    """Rows that are missing, unseen and out of range: 3 by features."""
    xp, matrix = namespace(matrix), matrix[: len(unseen)]
    bounds = np.array([(own.low, own.high) for own in trained] or [(-np.inf, np.inf)], np.float32)
    low, high = xp.asarray(bounds.T[:, :, None])
    absent = to_host(xp.count_nonzero(xp.isnan(matrix), axis=1))
    outside = to_host(xp.count_nonzero((matrix < low) | (matrix > high), axis=1))
    return np.stack([(absent - unseen).clip(0), unseen, outside])


def describe_shifts(
    counts: np.ndarray, rows: int, names: Sequence[str], trained: Sequence[Profile]
) -> dict[str, dict[str, Any]]:
    """Each column's shares beside training's, and which of them have shifted far."""
    described = {}
    for at, name in enumerate(names):
        now = dict(
            zip(("missing", "unseen", "out_of_range"), (counts[:, at] / max(rows, 1)).tolist(), strict=True)
        )
        then = (
            {"missing": trained[at].missing, "unseen": trained[at].unseen, "out_of_range": 0.0}
            if trained
            else {}
        )
        shifted = [
            kind
            for kind, share in then.items()
            if rows
            and abs(now[kind] - share) > LARGE_SHIFT + 3 * np.sqrt(max(share * (1 - share), 0.01) / rows)
        ]
        described[name] = {**now, "training": then, "shifted": shifted}
    return described


def shift_notices(columns: dict[str, dict[str, Any]]) -> list[str]:
    return [
        f'Column "{name}" has shifted: {shares[kind]:.1%} {kind.replace("_", " ")}, '
        f"against {shares['training'][kind]:.1%} in training."
        for name, shares in columns.items()
        for kind in shares["shifted"]
    ]
