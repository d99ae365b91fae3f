"""A plan on a GPU, in `cupyx.jit`. A thread takes a row, and asks each split as the walk does.

What a row carries down a tree is in global memory, with rows side by side, so a warp reads it at once.
"""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import cupy as cp
import numpy as np
from cupyx import jit

from gpuprior.forest import cuda
from gpuprior.forest.cuda_kernels import loader, rawkernel, stepper
from gpuprior.forest.cuda_layout import Test
from gpuprior.forest.nodes import Forest
from gpuprior.forest.shap.tables import Tables
from gpuprior.forest.shap.tour import CONSTANTS, CREDIT, FACTOR, FAILED, LEAF_CREDIT, LEAF_FACTOR
from gpuprior.runtime.device import Array

if TYPE_CHECKING:
    from gpuprior.forest.shap.plan import Part

CARRIED_BYTES = 1 << 28  # of one launch's rows


def add(forest: Forest, parts: Sequence[Part], matrix: Array, out: Array) -> None:
    for part in parts:
        _add(forest, part, matrix, out)


def _add(forest: Forest, part: Part, matrix: Array, out: Array) -> None:
    (host, layout), steps = cuda.layout_of(forest), part.steps
    arrays = cuda.resident(
        part.layouts, lambda: list(map(cp.asarray, [*host.split_places[:, steps.number], *steps[1:]]))
    )
    points = 0 if isinstance(steps, Tables) else len(steps.constants) // len(steps.level) // CONSTANTS
    kernel, levels = tour_kernel if points else tables_kernel, int(steps.level.max()) + 2
    size = max(1, CARRIED_BYTES // (8 * levels * (1 + points)))
    for start in range(0, matrix.shape[1], size):
        rows = matrix[:, start : start + size]
        cells = levels * rows.shape[1]
        cuda.walk(
            lambda: kernel(layout.shape.far, layout.shape.dearest),
            layout._replace(block=(layout.block[0], 1)),
            rows,
            *arrays,
            cp.zeros(cells, np.int32),
            *(
                [
                    cp.empty(cells, np.int32),
                    cp.ones(cells * points, np.float32),
                    cp.empty(cells * points, np.float32),
                ]
                if points
                else ()
            ),
            out.ravel()[start:],
            *map(np.int64, out.shape[1:]),
        )


@cache
def tables_kernel(far: bool, dearest: Test) -> Any:
    load, step = loader(False), stepper(far, dearest)

    @rawkernel
    def look_up(
        X: Any, n: Any, by_rows: Any, tested: Any, categorical: Any, nodes: Any, jumps: Any, codes: Any,
        place: Any, right_place: Any, level: Any, output: Any, side: Any, parent_bit: Any, size: Any,
        table_starts: Any, entry_starts: Any, columns: Any, entries: Any,
        patterns: Any, out: Any, features: Any, all_rows: Any,
    ) -> None:  # fmt: skip
        tile = jit.shared_memory(np.int32, None)
        load(X, n, by_rows, tested, categorical, X, 0, tile)
        row = np.int64(jit.blockIdx.x) * np.int64(jit.blockDim.x) + np.int64(jit.threadIdx.x)
        if row < n:
            for at in range(np.int32(len(level))):
                above = patterns[level[at] * n + row]
                right = np.int32(step(nodes, jumps, codes, tile, place[at]) == right_place[at])
                pattern = (above & -2) | (((above ^ side[at]) & 1) << parent_bit[at]) | right
                patterns[(level[at] + 1) * n + row] = pattern
                entry = entry_starts[at] + pattern
                for table in range(table_starts[at], table_starts[at + 1]):
                    out[(output[at] * features + tested[columns[table]]) * all_rows + row] += np.float64(
                        entries[entry]
                    )
                    entry += size[at]

    return look_up


@cache
def tour_kernel(far: bool, dearest: Test) -> Any:
    load, step = loader(False), stepper(far, dearest)

    @rawkernel
    def tour(
        X: Any, n: Any, by_rows: Any, tested: Any, categorical: Any, nodes: Any, jumps: Any, codes: Any,
        place: Any, right_place: Any, level: Any, output: Any, column: Any, earlier: Any, earlier_side: Any,
        constants: Any, states: Any, path: Any, products: Any, below: Any,
        out: Any, features: Any, all_rows: Any,
    ) -> None:  # fmt: skip
        tile = jit.shared_memory(np.int32, None)
        load(X, n, by_rows, tested, categorical, X, 0, tile)
        row = np.int64(jit.blockIdx.x) * np.int64(jit.blockDim.x) + np.int64(jit.threadIdx.x)
        splits = np.int32(len(level))
        points = np.int32(len(constants)) // splits // CONSTANTS
        if row < n:
            for at in range(splits):
                depth = level[at]
                first = output[at] * features
                above = states[depth * n + row]
                state = np.int32(step(nodes, jumps, codes, tile, place[at]) == right_place[at])
                if earlier[at] >= 0 and states[(earlier[at] + 1) * n + row] != earlier_side[at]:
                    state = np.int32(FAILED)
                states[(depth + 1) * n + row] = state
                path[depth * n + row] = at
                earned = np.float32(0)
                for point in range(points):
                    own = (at * points + point) * CONSTANTS
                    cell = ((depth + 1) * points + point) * n + row
                    product = products[cell - points * n] * constants[own + FACTOR + above]
                    products[cell] = product
                    below[cell] = product * constants[own + LEAF_FACTOR + state]
                    earned += product * constants[own + LEAF_CREDIT + (state & 1)]
                if state != FAILED:
                    out[(first + tested[column[at]]) * all_rows + row] += np.float64(earned)

                following = level[at + 1] if at + 1 < splits else np.int32(0)
                while depth >= following and depth > 0:
                    above = states[depth * n + row]
                    earned = np.float32(0)
                    for point in range(points):
                        own = (path[depth * n + row] * points + point) * CONSTANTS
                        cell = ((depth + 1) * points + point) * n + row
                        below[cell - points * n] += below[cell]
                        earned += below[cell] * constants[own + CREDIT + (above & 1)]
                    depth -= 1
                    if above != FAILED:
                        out[(first + tested[column[path[depth * n + row]]]) * all_rows + row] += np.float64(
                            earned
                        )

    return tour
