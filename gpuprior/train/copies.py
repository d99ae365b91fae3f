"""Copies of a row, which must share a fold, or its held-out loss would be that of a training row.

Rows can also be alike by chance, and holding those out together would hide what the trees should
learn. So twins count as copies only where their values are too rare to meet by chance, and only in
a table where such twins have one target. Where they show that copies are widespread, commoner twins
count too.
"""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuprior.method.rows import LabelledRows
from gpuprior.runtime.device import Array, cast, namespace, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import folds

log = logging.getLogger(__name__)

BEYOND_CHANCE = 3.0  # a row is rare if the table would hold e ** -3 of it, were its columns independent
COMPARED = 1 << 17  # rows; they are picked by their hash, so that a row comes with all its twins
DISAGREEMENT = 0.25  # copies' targets differ at most this share as often as those of any two rows
MOST_COPIES = 20  # of the mean row. With more, in uneven numbers, new rows will repeat these few too
WIDESPREAD = 0.1  # of the rare rows are repeats


class _Shares(NamedTuple):
    """A column's values in a sample."""

    column: int
    bits: np.ndarray
    logs: np.ndarray  # of their shares


def _columns(rows: LabelledRows, order: np.ndarray) -> list[Array]:
    """What tells rows apart, and last the target."""
    others = (cast(own, np.float32) for own in (*rows.log_exposure, rows.target))
    return [*(rows.matrix[at] for at in order.tolist()), *others]


def _hashes(columns: list[Array]) -> Array:
    total = namespace(columns[-1]).zeros(len(columns[-1]), np.uint64)
    for own in columns[:-1]:
        total *= np.uint64(0x9E3779B97F4A7C15)
        total += own.view(np.uint32)
    return folds.mix(total, 0)


def _is_rare(columns: list[Array], shares: list[_Shares], least_surprise: float) -> Array:
    xp, rows = namespace(columns[-1]), len(columns[-1])
    surprise, undecided = xp.zeros(rows), xp.arange(rows)
    # The columns with the most values come first, since they settle most rows.
    for column, known, logs in sorted(shares, key=lambda own: -len(own.bits)):
        bits, values = columns[column][undecided].view(np.uint32), xp.asarray(known)
        at = xp.searchsorted(values[:-1], bits)
        surprise[undecided] -= xp.where(values[at] == bits, xp.asarray(logs)[at], float(logs.min()))
        undecided = undecided[surprise[undecided] <= least_surprise]
        if not len(undecided):
            break
    return surprise > least_surprise


def _shares(sample: list[np.ndarray]) -> list[_Shares]:
    counted = (np.unique(own.view(np.uint32), return_counts=True) for own in sample)
    return [_Shares(at, bits, np.log(counts / counts.sum())) for at, (bits, counts) in enumerate(counted)]


def _copied_share(hashes: np.ndarray, target: np.ndarray) -> float:
    """Of these rare rows: the share that repeat an earlier one, if they are copies."""
    _, first, kind, times = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    if not (repeats := len(hashes) - len(first)):
        return 0.0
    any_two_differ = 1 - ((np.unique(target, return_counts=True)[1] / len(target)) ** 2).sum()
    if (target != target[first][kind]).sum() > DISAGREEMENT * any_two_differ * repeats:
        return 0.0
    if times.mean() > MOST_COPIES and times.var() > times.mean() / 4:
        log.warning(
            "The table has few distinct rows, and is taken as a fair sample of rows to come. "
            "If it was made by copying rows, give the copies a group, or the model will be far off."
        )
        return 0.0
    return repeats / len(hashes)


def grouped(parts: Partitions[LabelledRows], order: np.ndarray) -> Partitions[LabelledRows]:
    """The rows, with each set of copies as a group, unless they have groups already."""
    sizes = list(parts.results(len))
    if parts.sum(lambda rows: len(rows.group)):
        return parts
    count, shares = sum(sizes), _shares(_columns(folds.sample(parts), order))
    bound, by_chance = np.uint64(min(2**64 - 1, 2**64 * COMPARED // count)), math.log(count)

    def evidence(rows: LabelledRows) -> tuple[list[np.ndarray], ...]:
        hashes = _hashes(columns := _columns(rows, order))
        rare = _is_rare(columns, shares[:-1], by_chance + BEYOND_CHANCE)
        compared = rows.xp.flatnonzero(rare & (hashes <= bound))[: 4 * COMPARED]
        return [to_host(hashes[compared])], [to_host(rows.target[compared])]

    if not (copied := _copied_share(*map(np.concatenate, parts.sum(evidence)))):
        return parts

    def marked(rows: LabelledRows, first: int) -> LabelledRows:
        columns, alone = _columns(rows, order), (first + rows.xp.arange(len(rows))).astype(np.uint64)
        rare = (
            _is_rare(columns, shares, by_chance - BEYOND_CHANCE)
            if copied > WIDESPREAD
            else _is_rare(columns, shares[:-1], by_chance + BEYOND_CHANCE)
        )
        return replace(rows, group=rows.xp.where(rare, _hashes(columns), alone)[None])

    log.info("Some rows are copies of others, so each is held out together with its copies.")
    return parts.map(marked, (np.cumsum(sizes) - sizes).tolist())
