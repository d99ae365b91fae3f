"""A plan on the CPU, with rows in the vector lanes. The circuit's masks say which way each goes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpuprior.forest import circuit as sliced
from gpuprior.forest.circuit import BLOCK, WORDS, Circuit, Scratch, aligned
from gpuprior.forest.compiled import inline, kernel
from gpuprior.forest.cpu import Layout, flat, layout_of, load_block
from gpuprior.forest.nodes import Forest
from gpuprior.forest.shap.tables import Tables
from gpuprior.forest.shap.tour import CONSTANTS, CREDIT, FACTOR, FAILED, LEAF_CREDIT, LEAF_FACTOR, Tour
from gpuprior.forest.simd import (
    LANES,
    WIDTH,
    add_lookups,
    broadcast,
    load,
    load_widened,
    multiply_add,
    store,
    where_at_least,
    zeros,
)
from gpuprior.runtime import threads

if TYPE_CHECKING:
    from gpuprior.forest.shap.plan import Part

TILE = 128  # rows; a tour's last few levels then stay in the first cache
FEW = 4  # rows, for which fetching whole tables is slower than reading single entries
SUMMED = 1 << 11  # splits, after which float32 sums move into float64 ones


class Work(NamedTuple):
    """One thread's memory."""

    circuit: Scratch
    block: np.ndarray
    sums: np.ndarray  # columns by BLOCK
    states: np.ndarray  # levels by BLOCK: patterns, or a tour's states
    products: np.ndarray  # levels by a TILE's vectors by points
    below: np.ndarray  # likewise
    path: np.ndarray  # by level
    grid: float


def _work(layout: Layout, parts: Sequence[Tables | Tour], grid: float = 0.0) -> Work:
    levels = 2 + max(own.level.max() for own in parts)
    points = max(
        (len(own.constants) // len(own.level) // CONSTANTS for own in parts if isinstance(own, Tour)),
        default=0,
    )
    cells = (len(layout.columns) + 1) * BLOCK
    block, sums, products, below = (
        aligned(size, np.float32) for size in (cells, cells, *[levels * TILE * points] * 2)
    )
    states = aligned(levels * BLOCK, np.int32)
    sums[:], states[:BLOCK] = 0, 0  # the first level is above the roots
    return Work(
        sliced.scratch(layout.circuit), block, sums, states, products, below, np.zeros(levels, np.int64), grid
    )


def add(forest: Forest, parts: Sequence[Part], matrix: np.ndarray, out: np.ndarray) -> None:
    """Threads share the rows, or if those are few, the parts."""
    layout, source, steps = layout_of(forest), flat(matrix), [own.steps for own in parts]

    def run(span: slice, steps: list[Tables | Tour], out: np.ndarray) -> np.ndarray:
        work = _work(layout, steps, _grid(forest))
        for row in range(span.start, span.stop, BLOCK):
            rows = min(BLOCK, span.stop - row)
            _answer(layout, source, row, rows, work)
            for own in steps:
                (_add_tables if isinstance(own, Tables) else _add_tour)(layout, own, row, rows, work, out)
        return out

    spans, shares = threads.spans(matrix.shape[1], least=TILE, step=TILE), min(len(steps), threads.count())
    if len(spans) > 1 or shares == 1:
        threads.each(lambda span: run(span, steps, out), spans * bool(steps))
    else:
        out += sum(
            threads.each(lambda at: run(spans[0], steps[at::shares], np.zeros_like(out)), range(shares))
        )


def _grid(forest: Forest) -> float:
    """A number above any sum of contributions. Multiples of its last bit add up exactly, in any order."""
    if "shap grid" not in forest.layouts:
        forest.layouts["shap grid"] = (
            12 * 2.0 ** math.frexp(forest.trees * float(abs(forest.leaf_values).max()))[1]
        )
    return forest.layouts["shap grid"]


def count(forest: Forest, matrix: np.ndarray, tables: Tables, starts: np.ndarray) -> np.ndarray:
    """The share of these rows that has each pattern at each split."""
    layout, source = layout_of(forest), flat(matrix)

    def run(span: slice) -> np.ndarray:
        work, seen = _work(layout, [tables]), np.zeros(starts[-1], np.int64)
        for row in range(span.start, span.stop, BLOCK):
            rows = min(BLOCK, span.stop - row)
            _answer(layout, source, row, rows, work)
            _count(layout.circuit, tables, rows, work, starts, seen)
        return seen

    return np.sum(threads.each(run, threads.spans(matrix.shape[1], least=BLOCK)), axis=0) / matrix.shape[1]


@kernel
def _answer(layout: Layout, source: Any, row: int, rows: int, work: Work) -> None:
    load_block(source, layout, row, rows, work.block)
    sliced.answer(layout.circuit, work.block, work.circuit)


@inline
def _ask(circuit: Circuit, split: int, work: Scratch) -> None:
    """Ready `_side` to answer for this split."""
    store(work.ranks, 0, load(work.masks, circuit.answers[circuit.gate_of[np.uint64(split)]] * WORDS))


@inline
def _side(work: Scratch, r: int) -> Any:
    return load_widened(work.rank_bytes, r & (WIDTH - 1)) >> (r >> 6) & 1


@inline
def _settle(columns: np.ndarray, work: Work, start: int, stop: int, out: np.ndarray, row: int) -> None:
    for column in range(len(columns)):
        own, total = work.sums[column * BLOCK + start :], out[columns[column], row + start : row + stop]
        for r in range(len(total)):
            total[r] += own[r] + work.grid - work.grid
        for r in range(0, stop - start, LANES):
            store(own, r, 0)


@inline
def _find_patterns(circuit: Circuit, tables: Tables, at: int, rows: int, work: Work) -> int:
    """Returns where in `states` they are."""
    _ask(circuit, tables.number[at], work.circuit)
    level, side, bit = tables.level[at], tables.side[at], tables.parent_bit[at]
    for r in range(0, rows, LANES):
        above = load(work.states, level * BLOCK + r)
        failed = above & -2 | ((above ^ side) & 1) << bit
        store(work.states, (level + 1) * BLOCK + r, failed | _side(work.circuit, r))
    return (level + 1) * BLOCK


@kernel
def _count(
    circuit: Circuit, tables: Tables, rows: int, work: Work, starts: np.ndarray, seen: np.ndarray
) -> None:
    for at in range(len(tables.level)):
        patterns, own = work.states[_find_patterns(circuit, tables, at, rows, work) :], seen[starts[at] :]
        for r in range(rows if starts[at + 1] > starts[at] else 0):
            own[np.uint32(patterns[r])] += 1


@kernel
def _add_tables(layout: Layout, tables: Tables, row: int, rows: int, work: Work, out: np.ndarray) -> None:
    entries, last = tables.entries, len(tables.level) - 1
    for at in range(last + 1):
        patterns = work.states[_find_patterns(layout.circuit, tables, at, rows, work) :]
        start, size = np.int64(tables.entry_starts[at]), tables.size[at]
        for table in range(tables.table_starts[at], tables.table_starts[at + 1]):
            sums = work.sums[np.uint64(tables.columns[np.uint64(table)] * BLOCK) :]
            if rows <= FEW:
                for r in range(rows):
                    sums[r] += entries[np.uint64(start + patterns[r])]
            else:
                add_lookups(entries, start, size, patterns, rows, sums, 0)
            start += size
        if at == last or at % SUMMED == SUMMED - 1 or tables.output[at + 1] != tables.output[at]:
            _settle(layout.columns, work, 0, rows, out[tables.output[at]], row)


@inline
def _by_side(constants: np.ndarray, at: int, state: Any) -> Any:
    return where_at_least(state, 1, broadcast(constants, at + 1), broadcast(constants, at))


@inline
def _by_state(constants: np.ndarray, at: int, state: Any) -> Any:
    return where_at_least(state, FAILED, broadcast(constants, at + FAILED), _by_side(constants, at, state))


@inline
def _credit(sums: np.ndarray, at: int, state: Any, earned: Any) -> None:
    before = load(sums, at)
    store(sums, at, where_at_least(state, FAILED, before, before + earned))


@inline
def _enter(circuit: Circuit, tour: Tour, at: int, points: int, start: int, stop: int, work: Work) -> None:
    """Carry the product down to a split, and add up its own leaves."""
    _ask(circuit, tour.number[at], work.circuit)
    level, earlier, stride, constants = tour.level[at], tour.earlier[at], TILE * points, tour.constants
    for r in range(start, stop, LANES):
        above, state = load(work.states, level * BLOCK + r), _side(work.circuit, r)
        if earlier >= 0:
            strayed = load(work.states, (earlier + 1) * BLOCK + r) ^ tour.earlier_side[at]
            state = where_at_least(strayed, 1, state | FAILED, state)
        store(work.states, (level + 1) * BLOCK + r, state)
        cell, own, earned = level * stride + (r - start) * points, at * points * CONSTANTS, zeros()
        for _ in range(points):
            product = load(work.products, cell) * _by_state(constants, own + FACTOR, above)
            store(work.products, cell + stride, product)
            store(work.below, cell + stride, product * _by_state(constants, own + LEAF_FACTOR, state))
            earned = multiply_add(product, _by_side(constants, own + LEAF_CREDIT, state), earned)
            cell, own = cell + LANES, own + CONSTANTS
        _credit(work.sums, tour.column[at] * BLOCK + r, state, earned)


@inline
def _leave(tour: Tour, level: int, points: int, start: int, stop: int, work: Work) -> None:
    """Carry the sum of the leaves below a split up to its parent, whose column earns the edge's credit."""
    at, column, stride = work.path[level], tour.column[work.path[level - 1]], TILE * points
    for r in range(start, stop, LANES):
        above = load(work.states, level * BLOCK + r)
        cell, own, earned = level * stride + (r - start) * points, at * points * CONSTANTS, zeros()
        for _ in range(points):
            below = load(work.below, cell + stride)
            store(work.below, cell, load(work.below, cell) + below)
            earned = multiply_add(below, _by_side(tour.constants, own + CREDIT, above), earned)
            cell, own = cell + LANES, own + CONSTANTS
        _credit(work.sums, column * BLOCK + r, above, earned)


@kernel
def _add_tour(layout: Layout, tour: Tour, row: int, rows: int, work: Work, out: np.ndarray) -> None:
    last = len(tour.level) - 1
    points = len(tour.constants) // (last + 1) // CONSTANTS
    for cell in range(0, TILE * points, LANES):
        store(work.products, cell, 1)
    for start in range(0, rows, TILE):
        stop = min(start + TILE, rows)
        for at in range(last + 1):
            work.path[tour.level[at]] = at
            _enter(layout.circuit, tour, at, points, start, stop, work)
            for level in range(tour.level[at], max(tour.level[at + 1] if at < last else 0, 1) - 1, -1):
                _leave(tour, level, points, start, stop, work)
            if at == last or at % SUMMED == SUMMED - 1 or tour.output[at + 1] != tour.output[at]:
                _settle(layout.columns, work, start, stop, out[tour.output[at]], row)
