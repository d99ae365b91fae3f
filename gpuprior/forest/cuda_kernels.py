"""The GPU kernels, in `cupyx.jit`. Capitals are compile-time constants. `cuda.py` launches them.

A block of threads holds the keys of its rows in a *tile* of shared memory, column by column. Its
threads are rows by groups, and the groups share each row's trees. `cuda_layout.py` gives the nodes.

`cupyx.jit` drops a branch on a constant only where it is an `if` statement, and tests nothing else.
"""

# ruff: noqa: SIM102

import warnings
from functools import cache
from typing import Any

import cupy as cp
import numpy as np
from cupyx import jit

from gpuprior.forest.cuda_layout import COLUMN_BITS, JUMP_BITS, UNROLLED, WARP, Shape, Test
from gpuprior.forest.moves import Link
from gpuprior.forest.nodes import CODE_LIMIT
from gpuprior.runtime.gpu import bits_of, float_of, high_half, low_half

with warnings.catch_warnings(action="ignore", category=FutureWarning):  # "experimental", hence the bound
    rawkernel, device_rawkernel = jit.rawkernel(), jit.rawkernel(device=True)

MISSING = np.int32(np.iinfo(np.int32).min)
INFINITY = 0x7F800000  # its key
COLUMN, JUMP = (1 << COLUMN_BITS) - 1, (1 << JUMP_BITS) - 1
CATEGORY, CATEGORIES = (test << (JUMP_BITS + COLUMN_BITS) for test in (Test.CATEGORY, Test.CATEGORIES))
TESTS = len(Test)
SECTOR = 8  # floats: the least that a GPU fetches from its memory
SCATTER_ROWS = 8192  # a block's share of one tree; a lane's 256 of them sum within int32


@device_rawkernel
def key_of(x: Any) -> Any:
    bits = bits_of(x)
    magnitude = bits & 0x7FFFFFFF
    return MISSING if magnitude > INFINITY else -magnitude if bits < 0 else magnitude


@device_rawkernel
def splits(nodes: Any, at: Any) -> Any:
    return (high_half(nodes[at]) & COLUMN) != 0


@cache
def loader(VARIED: bool) -> Any:
    """Fill the tile with one variant of the block's rows.

    Neighbouring threads read neighbouring floats. In row-major input a warp takes one SECTOR from
    each of four rows: wider patches would collide in the tile's banks, where a row is one bank.
    """

    @device_rawkernel
    def load(
        X: Any, n: Any, by_rows: Any, columns: Any, categorical: Any, moves: Any, variant: Any, tile: Any
    ) -> None:
        rows = np.int32(jit.blockDim.x)
        lane = np.int32(jit.threadIdx.x)
        count = np.int32(len(columns))
        width = 1 if by_rows == 0 else rows if rows < SECTOR else SECTOR
        tile[lane] = MISSING
        first = np.int32(jit.threadIdx.y) * width + (lane & (width - 1))
        for column in range(first, count, np.int32(jit.blockDim.y) * width):
            for r in range(lane // width, rows, rows // width):
                row = min(np.int64(jit.blockIdx.x) * np.int64(rows) + np.int64(r), n - 1)
                x = X[row * by_rows + columns[column] if by_rows > 0 else columns[column] * n + row]
                key = key_of(x)
                if VARIED:
                    step = moves[(2 + variant) * count + column]
                    if step != 0 and key != MISSING:
                        low = min(key, key_of(moves[column]))
                        high = max(key, key_of(moves[count + column]))
                        key = min(max(key_of(x + step), low), high)
                if categorical[column] and key != MISSING:
                    key = -1 if key < 0 else np.int32(min(float_of(key), np.float32(CODE_LIMIT)))
                tile[(1 + column) * rows + r] = key
        jit.syncthreads()

    return load


@cache
def stepper(FAR: bool, dearest: Test) -> Any:
    """From a node to its child, in trees that have no dearer test."""
    ONE, SEVERAL = dearest >= Test.CATEGORY, dearest >= Test.CATEGORIES

    @device_rawkernel
    def step(nodes: Any, jumps: Any, codes: Any, tile: Any, at: Any) -> Any:
        node = nodes[at]
        link = high_half(node)
        value = low_half(node)
        key = tile[(link & COLUMN) + np.int32(jit.threadIdx.x)]
        if SEVERAL:
            if (link & CATEGORIES) != 0:
                low = value + 1
                high = codes[value]
                while high - low > 1:
                    middle = (low + high) >> 1
                    if codes[middle] <= key:
                        low = middle
                    else:
                        high = middle
                value = codes[low]
        if ONE:
            # With no branch: a row for the first child turns missing, and any other passes.
            category = (link & (CATEGORY | CATEGORIES)) != 0
            key = MISSING if category & ((key == value) == (link < 0)) else key
            value = MISSING + 1 if category else value
        second = (np.int32(np.uint32(0) - np.uint32(key)) if link < 0 else key) >= value
        jump = (link >> COLUMN_BITS) & JUMP
        if FAR:
            jump = jumps[at]
        return at + jump + np.int32(second)

    return step


@cache
def _summer(shape: Shape, test: Test) -> Any:
    """This thread's share of the sum over a stretch of trees. Four walks hide each other's latency."""
    LEVELS, DEEP = min(shape.depth, UNROLLED), shape.depth > UNROLLED
    step = stepper(shape.far, test)

    @device_rawkernel
    def sum_trees(nodes: Any, jumps: Any, codes: Any, tile: Any, fours: Any, start: Any, stop: Any) -> Any:
        total = np.float32(0)
        t = start + 4 * np.int32(jit.threadIdx.y)
        while t < stop:
            a = fours[t]
            b = fours[t + 1]
            c = fours[t + 2]
            d = fours[t + 3]
            for _ in jit.range(LEVELS, unroll=True):
                a = step(nodes, jumps, codes, tile, a)
                b = step(nodes, jumps, codes, tile, b)
                c = step(nodes, jumps, codes, tile, c)
                d = step(nodes, jumps, codes, tile, d)
            if DEEP:
                while splits(nodes, a) | splits(nodes, b) | splits(nodes, c) | splits(nodes, d):
                    a = step(nodes, jumps, codes, tile, a)
                    b = step(nodes, jumps, codes, tile, b)
                    c = step(nodes, jumps, codes, tile, c)
                    d = step(nodes, jumps, codes, tile, d)
            total += float_of(low_half(nodes[a])) + float_of(low_half(nodes[b]))
            total += float_of(low_half(nodes[c])) + float_of(low_half(nodes[d]))
            if jit.blockDim.y == 1:
                jit.syncthreads()  # keeps the block on the same trees, which stay in L1
            t += 4 * np.int32(jit.blockDim.y)
        return total

    return sum_trees


@cache
def respond_kernel(shape: Shape, link: Link, VARIED: bool) -> Any:
    """Each row's responses, summed over its variants. `moves` is the low and high bounds, then the steps."""
    ONE, SEVERAL = shape.dearest >= Test.CATEGORY, shape.dearest >= Test.CATEGORIES
    LOG, LOGIT, SOFTMAX = (link is each for each in (Link.LOG, Link.LOGIT, Link.SOFTMAX))
    load = loader(VARIED)
    plain, with_one, with_several = (_summer(shape, test) for test in Test)

    @rawkernel
    def respond(
        X: Any,
        n: Any,
        by_rows: Any,
        columns: Any,
        categorical: Any,
        nodes: Any,
        jumps: Any,
        codes: Any,
        fours: Any,
        stretches: Any,
        prior: Any,
        prior_rows: Any,
        outputs: Any,
        moves: Any,
        variants: Any,
        margins: Any,
        out: Any,
    ) -> None:
        tile = jit.shared_memory(np.int32, None)
        rows = np.int32(jit.blockDim.x)
        if not VARIED:
            variants = np.int32(1)  # a loop that is known to run once holds no registers
        if LOGIT:
            outputs = np.int32(1)
        for variant in range(variants):
            if VARIED:
                jit.syncthreads()  # the last variant's tile is no longer read
            load(X, n, by_rows, columns, categorical, moves, variant, tile)
            row = np.int64(jit.blockIdx.x) * np.int64(rows) + np.int64(jit.threadIdx.x)
            writes = np.int32(jit.threadIdx.y) == 0 and row < n
            for k in range(outputs):
                at = TESTS * k
                total = plain(nodes, jumps, codes, tile, fours, stretches[at], stretches[at + 1])
                if ONE:
                    total += with_one(nodes, jumps, codes, tile, fours, stretches[at + 1], stretches[at + 2])
                if SEVERAL:
                    total += with_several(
                        nodes, jumps, codes, tile, fours, stretches[at + 2], stretches[at + 3]
                    )
                if jit.blockDim.y > 1:
                    sums = (1 + np.int32(len(columns))) * rows + np.int32(jit.threadIdx.x)
                    tile[sums + np.int32(jit.threadIdx.y) * rows] = bits_of(total)
                    jit.syncthreads()
                    if writes:
                        for group in range(1, np.int32(jit.blockDim.y)):
                            total += float_of(tile[sums + group * rows])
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
            if SOFTMAX:
                if writes:
                    add_softmax(margins, outputs, n, row, out)

    return respond


@device_rawkernel
def add_softmax(margins: Any, outputs: Any, n: Any, row: Any, out: Any) -> None:
    top = margins[row]
    for k in range(outputs):
        top = max(top, margins[k * n + row])
    mass = np.float64(0)
    for k in range(outputs):
        margins[k * n + row] = cp.exp(margins[k * n + row] - top)
        mass += margins[k * n + row]
    for k in range(outputs):
        out[k * n + row] += margins[k * n + row] / mass


@cache
def label_kernel(far: bool, dearest: Test) -> Any:
    """The label of the node at which each row ends, trees by rows."""
    load, step = loader(False), stepper(far, dearest)

    @rawkernel
    def label(
        X: Any,
        n: Any,
        by_rows: Any,
        columns: Any,
        categorical: Any,
        nodes: Any,
        jumps: Any,
        codes: Any,
        roots: Any,
        labels: Any,
        out: Any,
    ) -> None:
        tile = jit.shared_memory(np.int32, None)
        load(X, n, by_rows, columns, categorical, X, 0, tile)
        row = np.int64(jit.blockIdx.x) * np.int64(jit.blockDim.x) + np.int64(jit.threadIdx.x)
        if row < n:
            for t in range(np.int32(jit.threadIdx.y), np.int32(len(roots)) - 1, np.int32(jit.blockDim.y)):
                at = roots[t]
                while splits(nodes, at):
                    at = step(nodes, jumps, codes, tile, at)
                out[t * n + row] = labels[at]

    return label


@cache
def gather_kernel() -> Any:
    """Each row's sum of leaf weights, on top of `onto`. A thread takes a row."""

    @rawkernel
    def gather(
        ranks: Any, n: Any, trees: Any, starts: Any, output: Any, weights: Any, onto: Any, out: Any
    ) -> None:
        row = np.int64(jit.blockIdx.x) * np.int64(jit.blockDim.x) + np.int64(jit.threadIdx.x)
        if row < n:
            at = row
            while at < len(out):
                out[at] = onto[at]
                at += n
            total = np.float32(0)
            for t in range(trees):
                total += weights[starts[t] + np.int32(ranks[t * n + row])]
                if output[t + 1] != output[t]:
                    out[output[t] * n + row] += np.float64(total)
                    total = np.float32(0)

    return gather


@cache
def scatter_kernel(SHARED: bool) -> Any:
    """Each leaf's sum of fixed-point residuals. Integer sums do not depend on the atomics' order.

    A block takes one tree and SCATTER_ROWS rows. If SHARED, each lane of a warp has its own
    histogram in shared memory, and so its own bank: no two lanes ever collide.
    """

    @rawkernel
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
                for lane in jit.range(WARP, unroll=False):  # unrolled, it takes three times the registers
                    total += np.int64(sums[leaf * WARP + (lane + thread) % WARP])
                jit.atomic_add(out, starts[t] + leaf, np.uint64(total))

    return scatter
