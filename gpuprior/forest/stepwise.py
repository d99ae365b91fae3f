"""The plain walk, whose cost follows a tree's depth and not its size.

A block's worth of walks, through several trees if the rows are few, all take one step before any takes
the next. No step then waits for another, or branches on its answer, so the processor has many nodes on
their way from memory at once.
"""

from typing import NamedTuple

import numpy as np

from gpuprior.forest.circuit import BLOCK, aligned
from gpuprior.forest.compiled import inline
from gpuprior.forest.nodes import Forest, starts_of

# In the low bits of a column's start, which is a multiple of BLOCK.
_MISSING_RIGHT, _ONE_CODE, _LISTED = 1, 2, 4


class Paths(NamedTuple):
    """A link is a split's number, or below zero the leaf `~link`, counted over the whole forest."""

    roots: np.ndarray
    splits: (
        np.ndarray
    )  # 16 bytes each: left link, right link, the column's start and flags, threshold or code
    thresholds: np.ndarray  # the same memory
    code_starts: np.ndarray  # per split: its stretch of `codes`
    codes: np.ndarray


def build(forest: Forest, columns: np.ndarray) -> Paths:
    order, splits = forest.order, forest.order.splits
    link = np.zeros(len(forest.left), np.int32)
    link[splits], link[order.leaves] = np.arange(len(splits)), ~np.arange(len(order.leaves))
    feature, packed = forest.feature[splits], aligned(4 * len(splits), np.int32)
    packed[0::4], packed[1::4] = (
        link[forest.root[splits] + own[splits]] for own in (forest.left, forest.right)
    )
    counts, codes = forest.code_counts[splits], forest.codes_of(splits)
    code_starts, single = starts_of(counts), counts == 1
    thresholds = np.where(forest.categorical[feature], np.float32(np.nan), forest.value[splits])
    thresholds[single] = codes[code_starts[:-1][single]]
    flags = _MISSING_RIGHT * ~forest.default_left[splits] + _ONE_CODE * single + _LISTED * (counts > 1)
    packed[2::4], packed[3::4] = np.searchsorted(columns, feature) * BLOCK + flags, thresholds.view(np.int32)
    return Paths(link[forest.starts[:-1]], packed, packed.view(np.float32), code_starts, codes)


@inline
def _step(paths: Paths, link: int, block: np.ndarray, row: int) -> int:
    at = np.uint64(4 * link)
    asked = paths.splits[at + np.uint64(2)]
    x = block[np.uint64((asked & -BLOCK) + row)]
    threshold = paths.thresholds[at + np.uint64(3)]
    right = x >= threshold
    if len(paths.codes):
        right &= (x < threshold + np.float32(1)) | ((asked & _ONE_CODE) == 0)
        if asked & _LISTED:
            for listed in range(paths.code_starts[link], paths.code_starts[link + 1]):
                right |= paths.codes[np.uint64(listed)] == np.floor(x)
    return paths.splits[at + np.uint64(right | ((x != x) & asked & _MISSING_RIGHT))]


@inline
def descend(paths: Paths, first: int, block: np.ndarray, rows: int, links: np.ndarray) -> int:
    """Walk as many trees from `first` as fill a block, and return where they end.

    Leaves the last links, trees by rows, in `links`, which has room for two blocks.
    """
    stop, walking, left = min(first + BLOCK // rows, len(paths.roots)), links[BLOCK:], 0
    for tree in range(first, stop):
        root = paths.roots[tree]
        for r in range(rows):
            walk = (tree - first) * rows + r
            links[np.uint64(walk)], walking[np.uint64(left)] = root, walk * BLOCK + r
            left += root >= 0
    while left:
        still = 0
        for turn in range(left):
            own = walking[turn]
            at = np.uint64(own) // np.uint64(BLOCK)
            link = _step(paths, links[at], block, own & (BLOCK - 1))
            links[at], walking[np.uint64(still)] = link, own
            still += link >= 0
        left = still
    return stop
