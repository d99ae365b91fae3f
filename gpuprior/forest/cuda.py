"""The forest on a GPU: the launch of each kernel, on the device that holds the rows."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import TYPE_CHECKING, Any

import cupy as cp
import numpy as np

from gpuprior.forest import cuda_kernels as kernels
from gpuprior.forest.cuda_layout import SHARED_BYTES, THREADS, WARP, Layout, Nodes, lay_out, tile_bytes
from gpuprior.forest.moves import Link, Moves
from gpuprior.forest.nodes import Forest
from gpuprior.runtime.device import Array

if TYPE_CHECKING:
    from gpuprior.forest.walk import Leaves

# `cupyx.jit` compiles at a kernel's first launch, in every thread that gets there before it is done.
_one_at_a_time = Lock()


def _launch(kernel: Callable[[], Any], blocks: int, block: Any, *args: Any, shared: int = 0) -> None:
    if blocks:
        with _one_at_a_time:
            kernel()[blocks, block](*args, shared_mem=shared)


def resident(cache: dict[Any, Any], upload: Callable[[], Any]) -> Any:
    """What `upload` gives, once for each GPU."""
    key = "cuda", cp.cuda.runtime.getDevice()
    with _one_at_a_time:
        if key not in cache:
            cache[key] = upload()
            cp.cuda.get_current_stream().synchronize()  # other threads will read it on their own streams
    return cache[key]


def layout_of(forest: Forest) -> tuple[Layout, Layout]:
    """On the host, and with the arrays that kernels read on the GPU."""

    def upload() -> tuple[Layout, Layout]:
        host = lay_out(forest)
        arrays = {name: cp.asarray(getattr(host, name)) for name in ("roots", "fours", "stretches")}
        return host, host._replace(nodes=Nodes(*map(cp.asarray, host.nodes)), **arrays)

    return resident(forest.layouts, upload)


def walk(kernel: Callable[[], Any], layout: Layout, matrix: Array, *args: Any) -> None:
    features, rows = matrix.shape
    by_rows = matrix.flags.f_contiguous and not matrix.flags.c_contiguous
    _launch(
        kernel,
        -(-rows // layout.block[0]),
        layout.block,
        (matrix.T if by_rows else matrix).ravel(),
        np.int64(rows),
        np.int64(features if by_rows else 0),
        *layout.nodes,
        *args,
        shared=tile_bytes(len(layout.nodes.columns), layout.block),
    )


def respond(forests: Sequence[Forest], matrix: Array, prior: Array, link: Link, moves: Moves) -> list[Array]:
    return [_respond(forest, matrix, prior, link, moves) for forest in forests]


def _respond(forest: Forest, matrix: Array, prior: Array, link: Link, moves: Moves) -> Array:
    (host, layout), variants = layout_of(forest), len(moves.steps)
    out = cp.zeros((2 if link == Link.LOGIT else forest.outputs, matrix.shape[1]), np.float64)
    table = np.vstack([moves.low, moves.high, moves.steps])[:, host.nodes.columns].ravel()
    walk(
        lambda: kernels.respond_kernel(layout.shape, link, variants > 1),
        layout,
        matrix,
        layout.fours,
        layout.stretches,
        prior.ravel(),
        np.int64(prior.shape[1]),
        np.int32(forest.outputs),
        cp.asarray(table) if variants > 1 else cp.empty(1, np.float32),
        np.int32(variants),
        cp.empty(out.size if link == Link.SOFTMAX else 1, np.float64),
        out.ravel(),
    )
    if variants > 1:
        out /= variants
    return out


def label(forest: Forest, matrix: Array, labels: np.ndarray) -> Array:
    host, layout = layout_of(forest)
    by_node = np.zeros(len(host.nodes.nodes), labels.dtype)
    by_node[host.leaf_places] = labels
    out = cp.empty((forest.trees, matrix.shape[1]), labels.dtype)
    walk(
        lambda: kernels.label_kernel(layout.shape.far, layout.shape.dearest),
        layout,
        matrix,
        layout.roots,
        cp.asarray(by_node),
        out.ravel(),
    )
    return out


def _leaf_arguments(leaves: Leaves) -> tuple[Any, ...]:
    def upload() -> list[Array]:
        closed = np.append(leaves.output, -1)  # so that the last tree, too, ends a run of one output
        return [cp.asarray(own, np.int32) for own in (leaves.starts, closed)]

    trees, rows = leaves.ranks.shape
    return leaves.ranks.ravel(), np.int64(rows), np.int32(trees), *resident(leaves.layouts, upload)


def gather(leaves: Leaves, weights: Array, onto: Array) -> Array:
    rows = leaves.ranks.shape[1]
    out = cp.zeros((leaves.outputs, rows))
    start = out if onto is None else cp.broadcast_to(onto, out.shape)
    arrays = cp.asarray(weights, np.float32), start.ravel(), out.ravel()
    _launch(kernels.gather_kernel, -(-rows // THREADS), THREADS, *_leaf_arguments(leaves), *arrays)
    return out


def scatter(leaves: Leaves, residuals: Array) -> Array:
    (trees, rows), out = leaves.ranks.shape, cp.zeros(int(leaves.starts[-1]), np.uint64)
    needed = 4 * WARP * int(np.diff(leaves.starts).max())
    shared = needed <= SHARED_BYTES
    _launch(
        lambda: kernels.scatter_kernel(shared),
        trees * -(-rows // kernels.SCATTER_ROWS),
        THREADS,
        *_leaf_arguments(leaves),
        residuals.ravel(),
        out,
        shared=needed if shared else 0,
    )
    return out.view(np.int64)
