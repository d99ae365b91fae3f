"""The GPU kernels, in `cupyx.jit`. Capitals are compile-time constants. `cuda.py` launches them.

A block of threads holds ROWS rows in shared memory, and GROUPS threads share each row's trees.
A node is a float32 `value` and an integer `link`, from its top bit down:

    flip | one category | several categories | first child, within the tree | column

NaN fails every test, so the child that takes missing values is stored first. Where that is the
right child the test is flipped. A leaf is its own first child and tests an extra column of NaN,
so walks of different lengths can run in step.
"""

from functools import cache
from typing import Any, NamedTuple

import cupy as cp
import numpy as np
from cupyx import jit

from gpuprior.forest.moves import Link

NAN = np.float32("nan")
WARP = 32
UNROLLED = 8  # levels; deeper trees go on until all four walks have reached a leaf
SCATTER_ROWS = 8192  # a block's share of one tree; a lane's 256 of them sum within int32


class Shape(NamedTuple):
    """All that a forest's kernels are specialised on."""

    columns: int
    column_bits: int
    link_bits: int
    depth: int
    categories: bool
    rows: int
    groups: int

    @property
    def threads(self) -> int:
        return self.rows * self.groups

    @property
    def shared_bytes(self) -> int:
        return 4 * ((self.columns + 1) * self.rows + (self.threads if self.groups > 1 else 0))


@cache
def _step(shape: Shape) -> Any:
    word_type = np.int32 if shape.link_bits == 32 else np.int64
    ROWS, CATEGORIES, COLUMN_BITS = shape.rows, shape.categories, shape.column_bits
    COLUMN = (1 << COLUMN_BITS) - 1
    CHILD = word_type((1 << (shape.link_bits - 3 - COLUMN_BITS)) - 1)
    ONE, SEVERAL = word_type(1 << (shape.link_bits - 2)), word_type(1 << (shape.link_bits - 3))

    @jit.rawkernel(device=True)
    def step(
        value: Any, link: Any, code_starts: Any, codes: Any, tile: Any, lane: Any, root: Any, at: Any
    ) -> Any:
        word = link[at]
        x = tile[np.int32(word & COLUMN) * ROWS + lane]
        second = (-x if word < 0 else x) >= value[at]
        if CATEGORIES:  # noqa: SIM102  (a constant branch is dropped only when it stands alone)
            if (word & (ONE | SEVERAL)) != 0:
                code = cp.floor(x)
                listed = code == value[at]
                if (word & SEVERAL) != 0:
                    low = code_starts[at]
                    high = code_starts[at + 1]
                    while high - low > 1:
                        middle = (low + high) >> 1
                        if codes[middle] <= code:
                            low = middle
                        else:
                            high = middle
                    listed = codes[low] == code
                second = x == x and listed != (word < 0)
        return root + np.int32((word >> COLUMN_BITS) & CHILD) + np.int32(second)

    return step


@cache
def respond_kernel(shape: Shape, LINK: Link) -> Any:
    """Each row's responses, summed over its variants. Each output's trees come in fours."""
    COLUMNS, ROWS, GROUPS = shape.columns, shape.rows, shape.groups
    LEVELS, DEEP = min(shape.depth, UNROLLED), shape.depth > UNROLLED
    COLUMN, PARTIALS = (1 << shape.column_bits) - 1, (COLUMNS + 1) * ROWS
    LOG, LOGIT, SOFTMAX = (LINK is link for link in (Link.LOG, Link.LOGIT, Link.SOFTMAX))
    step = _step(shape)

    @jit.rawkernel()
    def respond(
        X: Any,
        feature_stride: Any,
        row_stride: Any,
        n: Any,
        columns: Any,
        value: Any,
        link: Any,
        code_starts: Any,
        codes: Any,
        roots: Any,
        root_starts: Any,
        prior: Any,
        prior_rows: Any,
        outputs: Any,
        steps: Any,
        low: Any,
        high: Any,
        variants: Any,
        margins: Any,
        out: Any,
    ) -> None:
        tile = jit.shared_memory(np.float32, None)
        thread = np.int32(jit.threadIdx.x)
        lane = thread % ROWS
        group = thread // ROWS
        row = np.int64(jit.blockIdx.x) * ROWS + lane
        writes = group == 0 and row < n
        tile[COLUMNS * ROWS + lane] = NAN
        for variant in range(variants):
            for column in range(group, COLUMNS, GROUPS):
                x = X[columns[column] * feature_stride + min(row, n - 1) * row_stride]
                if variant > 0:
                    moved = x + steps[variant * COLUMNS + column]
                    if moved > x and moved > high[column]:
                        moved = max(x, high[column])
                    if moved < x and moved < low[column]:
                        moved = min(x, low[column])
                    x = moved
                tile[column * ROWS + lane] = x
            jit.syncthreads()

            for k in range(outputs):
                total = np.float32(0)
                for t in range(root_starts[k] + 4 * group, root_starts[k + 1], 4 * GROUPS):
                    ra = roots[t]  # four walks at once hide the latency of their loads
                    rb = roots[t + 1]
                    rc = roots[t + 2]
                    rd = roots[t + 3]
                    a = ra
                    b = rb
                    c = rc
                    d = rd
                    for _ in jit.range(LEVELS, unroll=True):
                        a = step(value, link, code_starts, codes, tile, lane, ra, a)
                        b = step(value, link, code_starts, codes, tile, lane, rb, b)
                        c = step(value, link, code_starts, codes, tile, lane, rc, c)
                        d = step(value, link, code_starts, codes, tile, lane, rd, d)
                    if DEEP:
                        while (link[a] & COLUMN) + (link[b] & COLUMN) + (link[c] & COLUMN) + (
                            link[d] & COLUMN
                        ) < 4 * COLUMNS:
                            a = step(value, link, code_starts, codes, tile, lane, ra, a)
                            b = step(value, link, code_starts, codes, tile, lane, rb, b)
                            c = step(value, link, code_starts, codes, tile, lane, rc, c)
                            d = step(value, link, code_starts, codes, tile, lane, rd, d)
                    total += value[a] + value[b] + value[c] + value[d]
                    if GROUPS == 1:
                        jit.syncthreads()  # keeps the block on the same trees, which stay in L1
                if GROUPS > 1:
                    tile[PARTIALS + thread] = total
                    jit.syncthreads()
                    if group == 0:
                        for g in range(1, GROUPS):
                            total += tile[PARTIALS + g * ROWS + lane]
                    jit.syncthreads()
                if writes:
                    margin = prior[k * prior_rows + min(row, prior_rows - 1)] + np.float64(total)
                    if SOFTMAX:
                        margins[k * n + row] = margin
                    elif LOGIT:
                        odds = cp.exp(-cp.abs(margin))
                        likelier = np.float64(1) / (np.float64(1) + odds)
                        out[row] += odds * likelier if margin >= 0 else likelier
                        out[n + row] += likelier if margin >= 0 else odds * likelier
                    elif LOG:
                        out[k * n + row] += cp.exp(margin)
                    else:
                        out[k * n + row] += margin

            if SOFTMAX:  # noqa: SIM102
                if writes:
                    top = margins[row]
                    for k in range(outputs):
                        top = max(top, margins[k * n + row])
                    mass = np.float64(0)
                    for k in range(outputs):
                        margins[k * n + row] = cp.exp(margins[k * n + row] - top)
                        mass += margins[k * n + row]
                    for k in range(outputs):
                        out[k * n + row] += margins[k * n + row] / mass

    return respond


@cache
def label_kernel(shape: Shape) -> Any:
    """The label of the node at which each row ends, trees by rows."""
    COLUMNS, ROWS, GROUPS, COLUMN = shape.columns, shape.rows, shape.groups, (1 << shape.column_bits) - 1
    step = _step(shape)

    @jit.rawkernel()
    def label(
        X: Any,
        feature_stride: Any,
        row_stride: Any,
        n: Any,
        columns: Any,
        value: Any,
        link: Any,
        code_starts: Any,
        codes: Any,
        roots: Any,
        trees: Any,
        labels: Any,
        out: Any,
    ) -> None:
        tile = jit.shared_memory(np.float32, None)
        lane = np.int32(jit.threadIdx.x) % ROWS
        group = np.int32(jit.threadIdx.x) // ROWS
        row = np.int64(jit.blockIdx.x) * ROWS + lane
        for column in range(group, COLUMNS, GROUPS):
            tile[column * ROWS + lane] = X[columns[column] * feature_stride + min(row, n - 1) * row_stride]
        jit.syncthreads()
        if row < n:
            for t in range(group, trees, GROUPS):
                root = roots[t]
                at = root
                while (link[at] & COLUMN) != COLUMNS:
                    at = step(value, link, code_starts, codes, tile, lane, root, at)
                out[t * n + row] = labels[at]

    return label


@jit.rawkernel()
def gather_kernel(ranks: Any, n: Any, trees: Any, starts: Any, output: Any, weights: Any, out: Any) -> None:
    """Each row's sum of leaf weights, a thread to a row."""
    row = np.int64(jit.blockIdx.x) * np.int64(jit.blockDim.x) + np.int64(jit.threadIdx.x)
    if row < n:
        total = np.float32(0)
        for t in range(trees):
            total += weights[starts[t] + np.int32(ranks[t * n + row])]
            if output[t + 1] != output[t]:
                out[output[t] * n + row] += total
                total = np.float32(0)


@cache
def scatter_kernel(SHARED: bool) -> Any:
    """Each leaf's sum of fixed-point residuals. Integer sums do not depend on the atomics' order.

    A block takes one tree and SCATTER_ROWS rows. If SHARED, each lane of a warp has its own
    histogram in shared memory, and so its own bank: no two lanes ever collide.
    """

    @jit.rawkernel()
    def scatter(ranks: Any, n: Any, trees: Any, starts: Any, output: Any, residuals: Any, out: Any) -> None:
        sums = jit.shared_memory(np.int32, None)
        thread = np.int32(jit.threadIdx.x)
        threads = np.int32(jit.blockDim.x)
        t = np.int32(jit.blockIdx.x) % trees
        top = np.int64(np.int32(jit.blockIdx.x) // trees) * SCATTER_ROWS
        leaves = starts[t + 1] - starts[t]
        if SHARED:
            for at in range(thread, leaves * WARP, threads):
                sums[at] = 0
            jit.syncthreads()
        for r in range(thread, np.int32(min(np.int64(SCATTER_ROWS), n - top)), threads):
            rank = np.int32(ranks[t * n + top + r])
            residual = residuals[output[t] * n + top + r]
            if SHARED:
                jit.atomic_add(sums, rank * WARP + thread % WARP, residual)
            else:
                jit.atomic_add(out, starts[t] + rank, np.uint64(np.int64(residual)))
        if SHARED:
            jit.syncthreads()
            for leaf in range(thread, leaves, threads):
                total = np.int64(0)
                for lane in range(WARP):
                    total += np.int64(sums[leaf * WARP + (lane + thread) % WARP])
                jit.atomic_add(out, starts[t] + leaf, np.uint64(total))

    return scatter
