"""The forest on a GPU: its layout there, and the launch of each kernel."""

from typing import Any, NamedTuple

import cupy as cp
import numpy as np

from gpuprior.forest.cuda_kernels import (
    SCATTER_ROWS,
    UNROLLED,
    WARP,
    Shape,
    gather_kernel,
    label_kernel,
    respond_kernel,
    scatter_kernel,
)
from gpuprior.forest.moves import Link, Moves
from gpuprior.forest.nodes import Forest, starts_of
from gpuprior.runtime.device import Array

SHARED_BYTES = 48 * 1024  # what a block may have without opting in, which `cupyx.jit` cannot do
THREADS = 512
MOST_ROWS = 384


class Layout(NamedTuple):
    shape: Shape
    columns: np.ndarray  # the features that some split tests
    nodes: tuple[Array, ...]  # columns, value, link, code_starts, codes
    roots: Array  # in the forest's order
    fours: tuple[Array, Array]  # the roots by output, padded to fours; each output's stretch
    leaf_places: np.ndarray


def _shape(columns: int, nodes: int, depth: int, categories: bool) -> Shape:
    fit = (SHARED_BYTES // 4 - THREADS) // (columns + 1)
    rows = min(MOST_ROWS, fit // WARP * WARP if fit >= WARP else 1 << (fit.bit_length() - 1))
    bits = columns.bit_length()
    link_bits = 32 if 3 + nodes.bit_length() + bits <= 32 else 64
    return Shape(
        columns, bits, link_bits, min(depth, UNROLLED + 1), categories, rows, max(1, THREADS // rows)
    )


def _layout(forest: Forest) -> Layout:
    key = "cuda", cp.cuda.runtime.getDevice()
    if key in forest.layouts:
        return forest.layouts[key]
    order, splits = forest.order, forest.order.splits
    columns = np.flatnonzero(np.bincount(forest.feature[splits]))
    leaves = np.diff(order.leaf_starts)
    roots = starts_of(2 * leaves - 1)  # the last is an extra tree, one leaf of zero, for padding
    categorical = forest.categorical[forest.feature[splits]]
    shape = _shape(
        len(columns), 2 * int(leaves.max(initial=1)), int(order.depth.max(initial=0)), bool(categorical.any())
    )

    # Split number j of a tree has its children at 2j + 1 and 2j + 2.
    tree = np.repeat(np.arange(forest.trees), leaves - 1)
    child = 1 + 2 * (np.arange(len(splits)) - starts_of(leaves - 1)[tree])
    flip = ~forest.default_left[splits]
    place = np.zeros(len(forest.left), np.int64)
    place[forest.starts[:-1]] = roots[:-1]
    place[forest.root[splits] + forest.left[splits]] = roots[tree] + child + flip
    place[forest.root[splits] + forest.right[splits]] = roots[tree] + child + ~flip

    counts, cut = forest.code_counts[splits], forest.value[splits]
    with np.errstate(over="ignore"):
        flipped = np.where(cut == -np.inf, np.nan, np.nextafter(-cut, np.float32("inf")))
    only_code = np.append(forest.codes, 0)[starts_of(forest.code_counts)[splits]]
    value = np.zeros(roots[-1] + 1, np.float32)
    value[place[splits]] = np.select([counts == 1, categorical, flip], [only_code, np.nan, flipped], cut)
    value[place[order.leaves]] = forest.leaf_values

    flags = (4 * flip + 2 * (categorical & (counts <= 1)) + (counts > 1)).astype(np.int64)
    column = np.searchsorted(columns, forest.feature[splits])
    link = np.full(len(value), len(columns), np.int64)
    link[place[splits]] = flags << (shape.link_bits - 3) | child << shape.column_bits | column
    link[place[order.leaves]] |= (place[order.leaves] - np.repeat(roots[:-1], leaves)) << shape.column_bits

    lister = np.repeat(np.where(order.depth >= 0, place, len(value)), forest.code_counts)
    code_starts = starts_of(np.bincount(lister, minlength=len(value) + 1)).astype(np.int32)
    codes = forest.codes[np.lexsort((forest.codes, lister))].astype(np.float32)

    by_output = [roots[:-1][forest.output == k] for k in range(forest.outputs)]
    fours = [np.append(own, [roots[-1]] * (-len(own) % 4)) for own in by_output]
    nodes = columns, value, link.astype(f"int{shape.link_bits}"), code_starts, codes
    layout = Layout(
        shape,
        columns,
        nodes=tuple(map(cp.asarray, nodes)),
        roots=cp.asarray(roots, np.int32),
        fours=(
            cp.asarray(np.concatenate(fours), np.int32),
            cp.asarray(starts_of([len(own) for own in fours]), np.int32),
        ),
        leaf_places=place[order.leaves],
    )
    cp.cuda.get_current_stream().synchronize()  # other threads will read it on their own streams
    return forest.layouts.setdefault(key, layout)


def _launch(kernel: Any, layout: Layout, matrix: Array, *args: Any) -> None:
    features, rows = matrix.shape
    if not rows:
        return
    by_row = matrix.flags.f_contiguous and not matrix.flags.c_contiguous
    memory, strides = (matrix.T.ravel(), (1, features)) if by_row else (matrix.ravel(), (rows, 1))
    shape = layout.shape
    kernel[-(-rows // shape.rows), shape.threads](
        memory, *map(np.int64, (*strides, rows)), *layout.nodes, *args, shared_mem=shape.shared_bytes
    )


def respond(forest: Forest, matrix: Array, prior: Array, link: Link, moves: Moves) -> Array:
    layout, rows = _layout(forest), matrix.shape[1]
    out = cp.zeros((2 if link == Link.LOGIT else forest.outputs, rows), np.float64)
    margins = cp.empty(out.size if link == Link.SOFTMAX else 1, np.float64)
    bounds = (cp.asarray(array[..., layout.columns].ravel()) for array in moves)
    _launch(
        respond_kernel(layout.shape, link),
        layout,
        matrix,
        *layout.fours,
        prior.ravel(),
        np.int64(prior.shape[1]),
        np.int32(forest.outputs),
        *bounds,
        np.int32(len(moves.steps)),
        margins,
        out.ravel(),
    )
    if len(moves.steps) > 1:
        out /= len(moves.steps)
    return out


def label(forest: Forest, matrix: Array, labels: np.ndarray) -> Array:
    layout = _layout(forest)
    by_node = np.zeros(len(layout.nodes[1]), labels.dtype)
    by_node[layout.leaf_places] = labels
    out = cp.empty((forest.trees, matrix.shape[1]), labels.dtype)
    _launch(
        label_kernel(layout.shape),
        layout,
        matrix,
        layout.roots,
        np.int32(forest.trees),
        cp.asarray(by_node),
        out.ravel(),
    )
    return out


def _leaf_arguments(ranks: Array, starts: np.ndarray, output: np.ndarray) -> tuple[Any, ...]:
    trees, rows = ranks.shape
    closed = np.append(output, -1)  # so that the last tree, too, ends a run of one output
    return (
        ranks.ravel(),
        np.int64(rows),
        np.int32(trees),
        cp.asarray(starts, np.int32),
        cp.asarray(closed, np.int32),
    )


def gather(ranks: Array, starts: np.ndarray, output: np.ndarray, weights: np.ndarray, outputs: int) -> Array:
    out = cp.zeros((outputs, ranks.shape[1]), np.float32)
    if ranks.size:
        gather_kernel[-(-ranks.shape[1] // THREADS), THREADS](
            *_leaf_arguments(ranks, starts, output), cp.asarray(weights, np.float32), out.ravel()
        )
    return out


def scatter(ranks: Array, starts: np.ndarray, output: np.ndarray, residuals: Array) -> np.ndarray:
    out = cp.zeros(int(starts[-1]), np.uint64)
    needed = 4 * WARP * int(np.diff(starts).max())
    shared = needed <= SHARED_BYTES
    scatter_kernel(shared)[len(ranks) * -(-ranks.shape[1] // SCATTER_ROWS), THREADS](
        *_leaf_arguments(ranks, starts, output),
        residuals.ravel(),
        out,
        shared_mem=needed if shared else 0,
    )
    return out.get().view(np.int64)
