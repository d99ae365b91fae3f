"""A forest as the GPU's kernels read it.

CuPy compiles with subnormal floats flushed to zero, so the kernels compare integer *keys* instead:
a float's magnitude bits, with its sign. Keys sort as the floats do, and both zeros share one. A
category's key is its code. A missing value's key is the least int32, which is its own negative.

A node is 64 bits, so that a step needs one load. From its top bit down:

    1: flip | 2: test | 15: jump to the first child | 14: the column's start in the tile | 32: value

A missing value fails every test, so the child that takes it is stored first. Where that is the right
child, the test is flipped. A leaf jumps by 0 and tests the tile's first column, which is all missing,
so walks of different lengths can run in step.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from gpuprior.data.conventions import keys_of
from gpuprior.forest.nodes import Forest, starts_of

SHARED_BYTES = 48 * 1024  # what a block may have without opting in, which `cupyx.jit` cannot do
WARP = 32
THREADS = 512
MOST_ROWS = 384
UNROLLED = 8  # levels; deeper trees go on until all four walks have reached a leaf
COLUMN_BITS, JUMP_BITS, TEST_BITS = 14, 15, 2


class Test(IntEnum):
    """What a split asks, from the cheapest up. Its `value` holds the answer, or where to find it."""

    THRESHOLD = 0
    CATEGORY = 1
    CATEGORIES = 2  # `codes[value]` is where the sorted codes that follow it end


class Shape(NamedTuple):
    """All that the kernels are specialised on. It is little, so that similar forests share them."""

    depth: int  # at most UNROLLED + 1
    dearest: Test
    far: bool  # some jump is too long for its node, so all are read from `jumps`


class Nodes(NamedTuple):
    """The arrays that every walk takes."""

    columns: np.ndarray  # the features that some split tests
    categorical: np.ndarray  # per column
    nodes: np.ndarray  # float64 only as a carrier of bits
    jumps: np.ndarray
    codes: np.ndarray


class Layout(NamedTuple):
    shape: Shape
    block: tuple[int, int]  # threads: rows by groups
    nodes: Nodes
    roots: np.ndarray  # in the forest's order
    fours: np.ndarray  # the roots by output and then by their dearest test, padded to fours
    stretches: np.ndarray  # of `fours`, for each output and test
    leaf_places: np.ndarray  # in `nodes`, by rank
    split_places: np.ndarray  # likewise of each split, and then of its right child


def tile_bytes(columns: int, block: tuple[int, int]) -> int:
    """The missing column, the rows' keys, and where groups share a row, each thread's sum."""
    rows, groups = block
    return 4 * rows * (1 + columns + (groups if groups > 1 else 0))


def _block(columns: int) -> tuple[int, int]:
    fit = (SHARED_BYTES // 4 - THREADS) // (columns + 1)
    rows = min(MOST_ROWS, fit // WARP * WARP if fit >= WARP else 1 << (fit.bit_length() - 1))
    return rows, THREADS // rows


def _listed_codes(forest: Forest, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `codes` of these splits, and where each one's begin."""
    own = starts_of(forest.code_counts)
    starts = starts_of(forest.code_counts[splits] + 1)
    lists = (
        np.append(end, np.sort(forest.codes[own[split] : own[split + 1]]))
        for split, end in zip(splits, starts[1:], strict=True)
    )
    return np.concatenate([*lists, [0]]).astype(np.int32), starts[:-1]


def _in_fours(roots: np.ndarray, output: np.ndarray, dearest: np.ndarray, outputs: int) -> list[np.ndarray]:
    """Four trees walk together, under the dearest test that any of them needs."""
    fours, sizes = [], []
    for k in range(outputs):
        trees = np.flatnonzero(output == k)
        trees = trees[np.argsort(dearest[trees], kind="stable")]
        spare = -len(trees) % 4
        fours += [np.full(spare, roots[-1]), roots[trees]]
        sizes += [4 * np.bincount(dearest[trees][3 - spare :: 4], minlength=len(Test))]
    return [np.concatenate(fours).astype(np.int32), starts_of(np.concatenate(sizes)).astype(np.int32)]


def lay_out(forest: Forest) -> Layout:
    order, splits = forest.order, forest.order.splits
    columns = np.flatnonzero(np.bincount(forest.feature[splits]))
    rows, groups = _block(len(columns))
    leaves = np.diff(order.leaf_starts)
    roots = starts_of(2 * leaves - 1)  # the last is an extra tree, one leaf of zero, for padding

    # Split number j of a tree has its children at 2j + 1 and 2j + 2.
    tree = np.repeat(np.arange(forest.trees), leaves - 1)
    child = roots[tree] + 1 + 2 * (np.arange(len(splits)) - starts_of(leaves - 1)[tree])
    flip = ~forest.default_left[splits]
    place = np.zeros(len(forest.left), np.int64)
    place[forest.starts[:-1]] = roots[:-1]
    place[forest.root[splits] + forest.left[splits]] = child + flip
    place[forest.root[splits] + forest.right[splits]] = child + ~flip

    counts, cut = forest.code_counts[splits], keys_of(forest.value[splits])
    test = np.select(
        [counts > 1, forest.categorical[forest.feature[splits]]], [Test.CATEGORIES, Test.CATEGORY]
    )
    only_code = np.append(forest.codes, 0)[starts_of(forest.code_counts)[splits]]
    no_code = -2  # a number that is no category has the key -1
    value = np.select([counts == 1, test == Test.CATEGORY, flip], [only_code, no_code, 1 - cut], cut)
    codes, value[counts > 1] = _listed_codes(forest, splits[counts > 1])

    jump = child - place[splits]
    far = bool(jump.max(initial=0) >> JUMP_BITS)
    start = (1 + np.searchsorted(columns, forest.feature[splits])) * rows
    link = ((flip << TEST_BITS | test) << JUMP_BITS | jump * (not far)) << COLUMN_BITS | start
    nodes, jumps = np.zeros(roots[-1] + 1, np.int64), np.zeros(roots[-1] + 1, np.int32)
    nodes[place[splits]], jumps[place[splits]] = link << 32 | value.astype(np.uint32), jump
    # Adding 0 turns -0 into 0: the bits of -0 are a missing value's key, which must fail the test.
    nodes[place[order.leaves]] = (forest.leaf_values + np.float32(0)).view(np.uint32)

    dearest = np.zeros(forest.trees, np.int64)
    np.maximum.at(dearest, tree, test)
    fours, stretches = _in_fours(roots, forest.output, dearest, forest.outputs)
    depth = min(int(order.depth.max(initial=0)), UNROLLED + 1)
    return Layout(
        Shape(depth, Test(int(dearest.max(initial=0))), far),
        (rows, groups),
        Nodes(
            columns, forest.categorical[columns], nodes.view(np.float64), jumps if far else jumps[:1], codes
        ),
        roots.astype(np.int32),
        fours,
        stretches,
        place[order.leaves],
        np.stack([place[splits], child + ~flip]).astype(np.int32),
    )
