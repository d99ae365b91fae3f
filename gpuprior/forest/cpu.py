"""The CPU kernels: blocks of rows, shared among threads.

A block goes through the bit-sliced circuit, unless it has so few rows, or the trees so many
leaves, that following each row down is quicker. Both add float32 leaf values in tree order, so a
row's result does not depend on which of them it met.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpuprior.forest import circuit as sliced
from gpuprior.forest import stepwise
from gpuprior.forest.circuit import BLOCK, Circuit, Scratch
from gpuprior.forest.compiled import inline, kernel
from gpuprior.forest.moves import Link, Moves
from gpuprior.forest.nodes import Forest
from gpuprior.forest.simd import LANES, PERMUTED, add_lookups, store, transpose
from gpuprior.runtime import threads

if TYPE_CHECKING:
    from gpuprior.forest.walk import Leaves

_GATES_PER_STEP = 1.1  # the circuit does about this many splits in the time of one row's step
_LEAST_ROWS = 4 * BLOCK  # fewer do not repay waking a thread
_LEAST_ENTRIES = 1 << 19  # likewise, of rows × trees
_LEAST_WIRED = 1 << 15  # fewer rows × trees, walked once, do not repay building the circuit
_PAIRS = 1 << 15  # cells in a histogram of two trees' leaves


class Layout(NamedTuple):
    columns: np.ndarray  # the features that some split tests
    places: np.ndarray  # per feature: its start in a block, or else the block's spare column
    values: np.ndarray
    output: np.ndarray
    paths: stepwise.Paths
    circuit: Circuit
    fewest_sliced: int  # the rows from which a block repays the circuit


def layout_of(forest: Forest) -> Layout:
    if "cpu" not in forest.layouts:
        if "cpu" not in forest.split_layouts:
            forest.split_layouts["cpu"] = _lay_out(forest)
        forest.layouts["cpu"] = forest.split_layouts["cpu"]._replace(values=_padded(forest.leaf_values))
    return forest.layouts["cpu"]


def _without_circuit(forest: Forest) -> Layout:
    columns = np.flatnonzero(np.bincount(forest.feature[forest.order.splits]))
    places = np.full(len(forest.categorical), len(columns) * BLOCK)
    places[columns] = np.arange(len(columns)) * BLOCK
    paths = stepwise.build(forest, columns)
    return Layout(
        columns, places, _padded(forest.leaf_values), forest.output, paths, _no_circuit(), BLOCK + 1
    )


@cache
def _no_circuit() -> Circuit:
    return sliced.build(Forest.empty([], 1), np.zeros(0, int))


def _lay_out(forest: Forest) -> Layout:
    layout, leaves = _without_circuit(forest), np.diff(forest.order.leaf_starts)
    circuit = sliced.build(forest, layout.columns)
    if leaves.max(initial=0) > sliced.MOST_LEAVES or circuit.bin_starts[-1] > sliced.MOST_BINS:
        return layout._replace(circuit=circuit)
    gates = len(forest.order.splits) + 40 * forest.trees + circuit.bin_starts[-1] + 300 * len(layout.columns)
    fewest = math.ceil(gates / (_GATES_PER_STEP * (1 + np.log2(leaves + 1).sum())))
    return layout._replace(circuit=circuit, fewest_sliced=fewest)


def _padded(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values, np.zeros(PERMUTED)], dtype=np.float32)


_NO_SCRATCH = Scratch(*(np.empty(0, kind) for kind in ("u8", "u1", "i4", "u8", "u8", "u1")))


def _scratch(layout: Layout, rows: int) -> Scratch:
    if min(rows, BLOCK) >= layout.fewest_sliced:
        return sliced.scratch(layout.circuit)
    return _NO_SCRATCH._replace(bins=np.empty(2 * BLOCK, np.int32))


def flat(matrix: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Features by rows as (memory, feature stride, row stride): one compiled form for all layouts."""
    if not matrix.flags.forc:
        matrix = np.ascontiguousarray(matrix)
    memory = matrix.ravel("K").view()
    memory.flags.writeable = False
    return (memory, matrix.shape[1], 1) if matrix.flags.c_contiguous else (memory, 1, len(matrix))


@kernel
def load_block(source: Any, layout: Layout, row: int, rows: int, block: np.ndarray) -> None:
    memory, feature_stride, row_stride = source
    features, done = len(layout.places), 0
    if feature_stride == 1 and features >= LANES:  # row-major, so turned a square at a time
        done = rows // LANES * LANES
        for top in range(0, done, LANES):
            for corner in range(0, features, LANES):
                left = min(corner, features - LANES)
                transpose(memory, (row + top) * features + left, features, block, top, layout.places[left:])
    for column in range(len(layout.columns)):
        start = layout.columns[column] * feature_stride + row * row_stride
        for r in range(done, rows):
            block[np.uint64(column * BLOCK + r)] = memory[np.uint64(start + r * row_stride)]


@inline
def _move(moves: Moves, variant: int, columns: np.ndarray, block: np.ndarray, moved: np.ndarray) -> None:
    for column in range(len(columns)):
        feature = columns[column]
        step, low, high = moves.steps[variant, feature], moves.low[feature], moves.high[feature]
        before, after = block[column * BLOCK :], moved[column * BLOCK :]
        for r in range(BLOCK):
            x = before[r]
            bound = max(x, high) if step > 0 else min(x, low)
            after[r] = bound if (x + step > bound if step > 0 else x + step < bound) else x + step


@inline
def _add_response(
    link: int, sums: np.ndarray, prior: np.ndarray, r: int, row: int, out: np.ndarray, spare: np.ndarray
) -> None:
    own = row if prior.shape[1] > 1 else 0
    if link == Link.LOGIT:
        margin = prior[0, own] + sums[r]
        odds = math.exp(-abs(margin))
        likelier = 1 / (1 + odds)
        out[np.uint64(margin >= 0), row] += likelier
        out[np.uint64(margin < 0), row] += odds * likelier
    elif link == Link.SOFTMAX:
        top, total = -np.inf, 0.0
        for k in range(len(prior)):
            spare[k] = prior[k, own] + sums[k * BLOCK + r]
            top = max(top, spare[k])
        for k in range(len(prior)):
            spare[k] = math.exp(spare[k] - top)
            total += spare[k]
        for k in range(len(prior)):
            out[k, row] += spare[k] / total
    else:
        for k in range(len(prior)):
            margin = prior[k, own] + sums[k * BLOCK + r]
            out[k, row] += math.exp(margin) if link == Link.LOG else margin


@inline
def _add_stepwise(
    layout: Layout, values: np.ndarray, block: np.ndarray, rows: int, links: np.ndarray, sums: np.ndarray
) -> None:
    for first in range(0, len(layout.output), BLOCK // rows):
        for tree in range(first, stepwise.descend(layout.paths, first, block, rows, links)):
            for at in range(len(values)):
                total, own = sums[at, layout.output[tree] * BLOCK :], links[(tree - first) * rows :]
                for r in range(rows):
                    total[r] += values[at, np.uint64(~own[r])]


@kernel
def _respond(
    layout: Layout,
    values: np.ndarray,
    source: Any,
    start: int,
    stop: int,
    prior: np.ndarray,
    link: int,
    moves: Moves,
    work: Scratch,
    blocks: np.ndarray,
    sums: np.ndarray,
    spare: np.ndarray,
    out: np.ndarray,
) -> None:
    own, moved = blocks[0], blocks[1]
    for row in range(start, stop, BLOCK):
        rows = min(BLOCK, stop - row)
        load_block(source, layout, row, rows, own)
        for variant in range(len(moves.steps)):
            if variant:
                _move(moves, variant, layout.columns, own, moved)
            block = moved if variant else own
            for at in range(0, sums.size, LANES):
                store(sums, at, 0)
            if rows >= layout.fewest_sliced:
                sliced.answer(layout.circuit, block, work)
                sliced.add_trees(layout.circuit, values, layout.output, work, sums)
            else:
                _add_stepwise(layout, values, block, rows, work.bins, sums)
            for at in range(len(values)):
                for r in range(rows):
                    _add_response(link, sums[at], prior, r, row + r, out[at], spare)


def respond(
    forests: Sequence[Forest], matrix: np.ndarray, prior: np.ndarray, link: Link, moves: Moves
) -> list[np.ndarray]:
    layout, source, rows, outputs = layout_of(forests[0]), flat(matrix), matrix.shape[1], forests[0].outputs
    values = np.stack([layout_of(own).values for own in forests]) if forests[1:] else layout.values[None]
    out = np.zeros((len(values), 2 if link == Link.LOGIT else outputs, rows))

    def run(span: slice) -> None:
        size = 2 * (len(layout.columns) + 1) * BLOCK
        room = sliced.aligned(size + len(values) * outputs * BLOCK, np.float32)
        blocks, sums = room[:size].reshape(2, -1), room[size:].reshape(len(values), -1)
        work, spare = _scratch(layout, span.stop - span.start), np.empty(outputs)
        given = prior, int(link), moves
        _respond(layout, values, source, span.start, span.stop, *given, work, blocks, sums, spare, out)

    threads.each(run, threads.spans(rows, least=_LEAST_ROWS, step=BLOCK))
    if len(moves.steps) > 1:
        out /= len(moves.steps)
    return list(out)


@kernel
def _label(
    layout: Layout,
    source: Any,
    start: int,
    stop: int,
    labels: np.ndarray,
    work: Scratch,
    block: np.ndarray,
    out: np.ndarray,
) -> None:
    for row in range(start, stop, BLOCK):
        rows = min(BLOCK, stop - row)
        load_block(source, layout, row, rows, block)
        if rows >= layout.fewest_sliced:
            sliced.answer(layout.circuit, block, work)
            sliced.label_trees(layout.circuit, labels, work, out, row)
        else:
            for first in range(0, len(out), BLOCK // rows):
                for tree in range(first, stepwise.descend(layout.paths, first, block, rows, work.bins)):
                    own = work.bins[(tree - first) * rows :]
                    for r in range(rows):
                        out[tree, row + r] = labels[np.uint64(~own[r])]


def label(forest: Forest, matrix: np.ndarray, labels: np.ndarray) -> np.ndarray:
    source, rows = flat(matrix), matrix.shape[1]
    wired = "cpu" in forest.split_layouts or rows * forest.trees >= _LEAST_WIRED
    layout = layout_of(forest) if wired else _without_circuit(forest)
    out = np.empty((forest.trees, rows), labels.dtype)

    def run(span: slice) -> None:
        block = sliced.aligned((len(layout.columns) + 1) * BLOCK, np.float32)
        _label(
            layout,
            source,
            span.start,
            span.stop,
            labels,
            _scratch(layout, span.stop - span.start),
            block,
            out,
        )

    threads.each(run, threads.spans(rows, least=_LEAST_ROWS, step=BLOCK))
    return out


@kernel
def _gather(
    ranks: np.ndarray,
    starts: np.ndarray,
    output: np.ndarray,
    weights: np.ndarray,
    start: int,
    stop: int,
    out: np.ndarray,
) -> None:
    for top in range(start, stop, 8 * BLOCK):
        bottom = min(top + 8 * BLOCK, stop)
        whole = (bottom - top) // LANES * LANES
        for tree in range(len(ranks)):
            first, leaves = starts[tree], starts[tree + 1] - starts[tree]
            rank, total = ranks[tree, top:bottom], out[output[tree], top:bottom]
            add_lookups(weights, first, leaves, rank, whole, total, 0)
            for r in range(whole, bottom - top):
                total[r] += weights[first + rank[r]]


def gather(leaves: Leaves, weights: np.ndarray, onto: np.ndarray | None) -> np.ndarray:
    ranks, starts, output = leaves.ranks, leaves.starts, leaves.output
    out, table = np.zeros((leaves.outputs, ranks.shape[1]), np.float32), _padded(weights)
    threads.each(
        lambda span: _gather(ranks, starts, output, table, span.start, span.stop, out),
        threads.spans(ranks.shape[1], least=_LEAST_ROWS, step=BLOCK),
    )
    return out.astype(np.float64) if onto is None else onto + out


@kernel
def _scatter(
    ranks: np.ndarray,
    starts: np.ndarray,
    output: np.ndarray,
    residuals: np.ndarray,
    start: int,
    stop: int,
    cells: np.ndarray,
    joint: np.ndarray,
    out: np.ndarray,
) -> None:
    """Stores set the pace, so two small trees share one histogram, of their pairs of leaves."""
    for k in range(len(residuals)):
        residual, waiting = residuals[k], -1
        for tree in range(start, stop):
            if output[tree] != k:
                continue
            leaves = starts[tree + 1] - starts[tree]
            if waiting < 0:
                waiting = tree
            elif leaves * (starts[waiting + 1] - starts[waiting]) > min(len(joint), len(residual)):
                _histogram(ranks[tree], residual, out[starts[tree] :])
            else:
                theirs, ours = ranks[waiting], ranks[tree]
                for r in range(len(residual)):
                    cells[r] = theirs[r] * np.uint16(leaves) + ours[r]
                _histogram(cells, residual, joint)
                for other in range(starts[waiting + 1] - starts[waiting]):
                    pairs, own = joint[other * leaves : (other + 1) * leaves], out[starts[tree] :]
                    out[starts[waiting] + other] += pairs.sum()
                    for leaf in range(leaves):
                        own[leaf] += pairs[leaf]
                        pairs[leaf] = 0
                waiting = -1
        if waiting >= 0:
            _histogram(ranks[waiting], residual, out[starts[waiting] :])


@inline
def _histogram(cells: np.ndarray, residual: np.ndarray, sums: np.ndarray) -> None:
    for r in range(len(residual)):
        sums[cells[r]] += residual[r]


def scatter(leaves: Leaves, residuals: np.ndarray) -> np.ndarray:
    ranks, starts, output = leaves.ranks, leaves.starts, leaves.output
    out, rows = np.zeros(starts[-1], np.int64), ranks.shape[1]

    def run(span: slice) -> None:
        _scatter(
            ranks,
            starts,
            output,
            residuals,
            span.start,
            span.stop,
            np.empty(rows, np.uint16),
            np.zeros(_PAIRS, np.int64),
            out,
        )

    threads.each(run, threads.spans(len(ranks), least=1 + _LEAST_ENTRIES // (1 + rows)))
    return out
