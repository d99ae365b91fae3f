"""Refusing a few rows that outweigh all the rest, as when 999999 marks a missing weight."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np

from gpuprior.errors import InputError
from gpuprior.runtime.device import Array, namespace, to_host
from gpuprior.runtime.partitions import Partitions

T = TypeVar("T")

FEW = 30  # rows, and at most one in twenty
GAP = 100.0  # times the next row; a heavy tail has no such step
SHARE = 0.8  # of the total; weights that balance two classes give the rare one a half


def check(parts: Partitions[T], sizes: Callable[[T], Array], role: str, column: str) -> None:
    """`sizes` gives each row's weight or exposure, as the user gave it."""

    def largest(part: T) -> tuple[int, float, list[np.ndarray]]:
        own = sizes(part)
        top = own if len(own) <= FEW else namespace(own).partition(own, -FEW - 1)[-FEW - 1 :]
        return len(own), float(own.sum()), [to_host(top).copy()]

    rows, total, tops = parts.sum(largest)
    top = np.sort(np.concatenate(tops))[::-1][: 1 + min(FEW, rows // 20)]
    shares = top.cumsum()[:-1] / total
    for last in np.flatnonzero((top[:-1] >= GAP * top[1:]) & (shares > SHARE)):
        raise InputError(
            f'In {last + 1} of the {rows:,} rows, "{column}" is {top[last]:.8g} or more, '
            "and in no other is it "
            f"above {top[last + 1]:.4g}. That is {shares[last]:.1%} of all the {role}, so the model would "
            "learn little from the rest. Mend those values, cap them, or leave the rows out."
        )
