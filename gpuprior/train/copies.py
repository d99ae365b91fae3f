"""Copies of a row, which must share a fold, or its held-out loss would be that of a training row.

Rows can also be alike by chance, and holding those out together would hide what the trees should
learn. So twins count as copies only where their values are too rare to meet by chance, and only in
a table where such twins have one target.
"""

import logging
import math
from dataclasses import replace

import numpy as np

from gpuprior.method.rows import LabelledRows
from gpuprior.runtime.device import Array, namespace, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import folds

log = logging.getLogger(__name__)

BEYOND_CHANCE = 3.0  # a row is rare if the table would hold e ** -3 of it, were its columns independent
COMPARED = 1 << 17  # rows; they are picked by their hash, so that a row comes with all its twins
DISAGREEMENT = 0.25  # copies' targets differ at most this share as often as those of any two rows
MOST_COPIES = 20  # of the mean row. With more, the table has few distinct rows, and new ones will repeat them


def _hashes(matrix: Array, order: np.ndarray) -> Array:
    total = namespace(matrix).zeros(matrix.shape[1], np.uint64)
    for at in order.tolist():
        total *= np.uint64(0x9E3779B97F4A7C15)
        total += matrix[at].view(np.uint32)
    return folds.mix(total, 0)


def _is_rare(matrix: Array, shares: list[tuple[int, np.ndarray, np.ndarray]], rows: int) -> Array:
    """`shares` gives columns, their sampled values' bits, and the logs of those values' shares."""
    xp = namespace(matrix)
    surprise, undecided = xp.zeros(matrix.shape[1]), xp.arange(matrix.shape[1])
    for column, known, logs in shares:
        bits, values = matrix[column][undecided].view(np.uint32), xp.asarray(known)
        at = xp.searchsorted(values[:-1], bits)
        surprise[undecided] -= xp.where(values[at] == bits, xp.asarray(logs)[at], float(logs.min()))
        undecided = undecided[surprise[undecided] <= math.log(rows) + BEYOND_CHANCE]
        if not len(undecided):
            break
    return surprise > math.log(rows) + BEYOND_CHANCE


def _shares(sample: np.ndarray, order: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
    """The columns with the most values come first, since they settle most rows."""
    counted = ((at, *np.unique(sample[at].view(np.uint32), return_counts=True)) for at in order.tolist())
    found = [(at, values, np.log(counts / counts.sum())) for at, values, counts in counted]
    return sorted(found, key=lambda own: -len(own[1]))


def _are_copies(hashes: np.ndarray, target: np.ndarray) -> bool:
    _, first, kind = np.unique(hashes, return_index=True, return_inverse=True)
    repeats = len(hashes) - len(first)
    if not repeats or len(hashes) > MOST_COPIES * len(first):
        return False
    any_two_differ = 1 - ((np.unique(target, return_counts=True)[1] / len(target)) ** 2).sum()
    return (target != target[first][kind]).sum() <= DISAGREEMENT * any_two_differ * repeats


def grouped(parts: Partitions[LabelledRows], order: np.ndarray) -> Partitions[LabelledRows]:
    """The rows, with each set of copies as a group, unless they have groups already."""
    sizes = list(parts.results(len))
    if parts.sum(lambda rows: len(rows.group)):
        return parts
    count, sample = sum(sizes), folds.sample(parts).matrix
    shares, bound = _shares(sample, order), np.uint64(min(2**64 - 1, 2**64 * COMPARED // count))

    def marked(rows: LabelledRows, first: int) -> tuple[LabelledRows, tuple[list[np.ndarray], ...]]:
        hashes, rare = _hashes(rows.matrix, order), _is_rare(rows.matrix, shares, count)
        compared = rows.xp.flatnonzero(rare & (hashes <= bound))[: 4 * COMPARED]
        group = rows.xp.where(rare, hashes, (first + rows.xp.arange(len(rows))).astype(np.uint64))
        return replace(rows, group=group[None]), (
            [to_host(hashes[compared])],
            [to_host(rows.target[compared])],
        )

    found = parts.map(marked, (np.cumsum(sizes) - sizes).tolist())
    if not _are_copies(*map(np.concatenate, found.sum(lambda own: own[1]))):
        return parts
    log.info("Some rows are copies of others, so each is held out together with its copies.")
    return found.map(lambda own: own[0])
