"""Contributions by look-up, for paths of few columns, and for any reference rows.

At a split, a row's *pattern* has a bit for each distinct column above: 1 if it has failed one of that
column's tests. Below those is a bit for the side that it takes here. All that the split's leaves add
to a contribution depends on that pattern alone, so there is a table for each column of the path.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuprior.forest.compiled import inline, kernel
from gpuprior.forest.nodes import starts_of
from gpuprior.forest.shap.splits import Splits, quadrature
from gpuprior.forest.simd import PERMUTED
from gpuprior.runtime import threads

MOST_COLUMNS = 16  # on a path; each doubles the tables
_LEAST_SPLITS = 1 << 10  # fewer do not repay waking a thread


class Tables(NamedTuple):
    """All but the last two are by split. A split's tables lie end to end."""

    number: np.ndarray
    level: np.ndarray
    output: np.ndarray
    side: np.ndarray
    parent_bit: np.ndarray  # which is set if the row did not take this side of the parent
    size: np.ndarray  # of each of its tables
    table_starts: np.ndarray  # its stretch of `columns`
    entry_starts: np.ndarray  # and of `entries`
    columns: np.ndarray
    entries: np.ndarray


def sizes(splits: Splits) -> tuple[np.ndarray, np.ndarray]:
    """How many tables each split has, and how many entries are in each."""
    bits = splits.distinct + (splits.earlier >= 0)
    return splits.distinct * splits.is_leaf.any(axis=1), 1 << bits.clip(max=MOST_COLUMNS + 1).astype(np.int64)


def build(splits: Splits, first: int, count: Callable[[Tables, np.ndarray], np.ndarray] | None) -> Tables:
    """Splits before the `first` only lead the way. `count` gives each pattern's share of the reference."""
    number, size = sizes(splits)
    number[:first] = 0
    table_starts, entry_starts = starts_of(number), starts_of(number * size)
    tables = Tables(
        splits.number,
        splits.level,
        splits.output,
        splits.side,
        splits.slot[splits.parents] + np.int32(1),
        size.astype(np.int32),
        table_starts.astype(np.int32),
        entry_starts.astype(np.int32),
        np.empty(table_starts[-1], np.int32),
        np.zeros(entry_starts[-1] + 2 * PERMUTED, np.float32),
    )
    pattern_starts = starts_of(size * (number > 0))
    seen = count(tables, pattern_starts) if count else np.empty(0)
    rules = np.zeros((MOST_COLUMNS // 2 + 1, 2, MOST_COLUMNS // 2))
    for points in range(1, len(rules)):
        rules[points, :, :points] = quadrature(points)

    def fill(span: slice) -> None:
        work = np.empty((5, max(MOST_COLUMNS, size[span].max())))
        _fill(splits, tables, span.start, span.stop, seen, pattern_starts, rules, work)

    threads.each(fill, threads.spans(len(number), least=_LEAST_SPLITS))
    return tables


@inline
def _failed(pattern: int, side: int, slot: int) -> int:
    """A bit for each column of the path to one of a split's leaves."""
    return pattern >> 1 | ((pattern & 1) ^ side) << slot


@inline
def _integrate(columns: int, rules: np.ndarray, work: np.ndarray) -> None:
    """From the reference's share of each set of failures, to two integrals for each of the row's own.

    Let G be the mean of the product over all the columns. These are of G / t and of G / (1 − t).
    """
    shares, product, by_t, by_rest = work[0], work[1], work[2], work[3]
    cells, points = 1 << columns, (columns + 1) // 2
    for cell in range(cells):
        by_t[cell] = by_rest[cell] = 0
    for point in range(points):
        t, weight = rules[points, 0, point], rules[points, 1, point]
        for cell in range(cells):
            product[cell] = shares[cell]
        for column in range(columns):
            bit = 1 << column
            for pair in range(cells // 2):
                passes = np.uint64(pair + (pair & -bit))
                fails = passes + np.uint64(bit)
                product[passes], product[fails] = (
                    product[passes] + t * product[fails],
                    (1 - t) * product[passes],
                )
        for cell in range(cells):
            by_t[cell] += weight / t * product[cell]
            by_rest[cell] += weight / (1 - t) * product[cell]


@kernel
def _fill(
    splits: Splits,
    tables: Tables,
    start: int,
    stop: int,
    seen: np.ndarray,
    pattern_starts: np.ndarray,
    rules: np.ndarray,
    work: np.ndarray,
) -> None:
    shares, by_t, by_rest, passing = work[0], work[2], work[3], work[4]
    for at in range(start, stop):
        first, size, slot = tables.table_starts[at], tables.size[at], splits.slot[at]
        columns = tables.table_starts[at + 1] - first
        for side in range(2):
            if not columns or not splits.is_leaf[at, side]:
                continue
            for own in range(columns):
                passing[own] = 1
            above, taken = at, side
            for _ in range(splits.level[at] + 1):
                tables.columns[first + splits.slot[above]] = splits.column[above]
                passing[splits.slot[above]] *= splits.shares[above, taken]
                above, taken = above - splits.up[above], splits.side[above]

            if len(seen):
                for cell in range(1 << columns):
                    shares[cell] = 0
                for pattern in range(size):
                    shares[_failed(pattern, side, slot)] += seen[pattern_starts[at] + pattern]
            else:
                shares[0] = 1
                for own in range(columns):
                    for cell in range(1 << own):
                        shares[cell + (1 << own)] = shares[cell] * (1 - passing[own])
                        shares[cell] *= passing[own]

            _integrate(columns, rules, work)
            for own in range(columns):
                table = tables.entries[tables.entry_starts[at] + own * size :]
                for pattern in range(size):
                    failed = np.uint64(_failed(pattern, side, slot))
                    failing = failed | np.uint64(1 << own)
                    table[pattern] += splits.values[at, side] * (
                        by_t[failed] - by_t[failing] - by_rest[failing]
                    )
