"""The plain walk, whose cost follows a tree's depth and not its size.

All of a block's rows take one step before any takes the next. No step then waits for another, or
branches on its answer, so the processor has many nodes on their way from memory at once.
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
    code_starts, thresholds, single = starts_of(counts), forest.value[splits], counts == 1
    thresholds[single] = codes[code_starts[:-1][single]]
    kind = np.where(single, _ONE_CODE, _LISTED * forest.categorical[feature])
    flags = kind + _MISSING_RIGHT * ~forest.default_left[splits]
    packed[2::4], packed[3::4] = np.searchsorted(columns, feature) * BLOCK + flags, thresholds.view(np.int32)
    return Paths(link[forest.starts[:-1]], packed, packed.view(np.float32), code_starts, codes)


@inline
def _step(paths: Paths, link: int, block: np.ndarray, row: int) -> int:
    at = np.uint64(4 * link)
    asked = paths.splits[at + np.uint64(2)]
    x = block[np.uint64((asked & -BLOCK) + row)]
    threshold = paths.thresholds[at + np.uint64(3)]
    right = (x >= threshold) & ((x < threshold + np.float32(1)) | ((asked & _ONE_CODE) == 0))
    if asked & _LISTED:
        right = False
        for listed in range(paths.code_starts[link], paths.code_starts[link + 1]):
            right |= paths.codes[np.uint64(listed)] == np.floor(x)
    return paths.splits[at + np.uint64(right | ((x != x) & asked & _MISSING_RIGHT))]


@inline
def descend(paths: Paths, tree: int, block: np.ndarray, rows: int, links: np.ndarray) -> None:
    """Leave each row's last link in `links`, which has room for two blocks."""
    root, walking = paths.roots[tree], links[BLOCK:]
    if rows == 1:
        while root >= 0:
            root = _step(paths, root, block, 0)
    for r in range(rows):
        links[r], walking[r] = root, r
    left = rows * (root >= 0)
    while left:
        still = 0
        for turn in range(left):
            r = walking[turn]
            link = _step(paths, links[np.uint64(r)], block, r)
            links[np.uint64(r)], walking[np.uint64(still)] = link, r
            still += link >= 0
        left = still
