"""Ridge regression on one-hot leaves, under the task's own loss.

A solver yields leaf weights, for all the folds end to end, at each strength τ in turn. They
minimise each fold's loss of `margin + Σ w[leaf]`, plus `rounds / τ² · |w|² / 2`.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from gpuprior.errors import InputError
from gpuprior.forest.moves import Link
from gpuprior.forest.nodes import starts_of
from gpuprior.forest.walk import Leaves
from gpuprior.method.descent import dot, minimise, with_added_diagonal
from gpuprior.method.losses import Loss
from gpuprior.runtime import threads
from gpuprior.runtime.device import (
    Array,
    Device,
    all_to_host,
    arrays_on,
    device_of,
    move,
    namespace,
    rapids,
    to_host,
)
from gpuprior.runtime.partitions import Partitions

log = logging.getLogger(__name__)

MOST_ENTRIES = 2**31 - 1  # cuML's sparse indices are int32
TOLERANCE = 8e-2  # of the gain so far; held-out loss does not notice a closer fit
LEAST_APART = 1 << 13  # margins; a smaller fold's loss is found before a thread for it has started


@dataclass(frozen=True, eq=False)
class Design:
    """One fold's training rows on one partition."""

    leaves: Leaves
    margin: Array
    target: Array  # dense
    weight: Array

    def __sizeof__(self) -> int:
        return self.leaves.ranks.nbytes


def native(
    parts: Partitions[list[Design]],
    loss: Loss,
    rounds: Sequence[float],
    strengths: Sequence[float],
    tolerance: float = TOLERANCE,
) -> Iterator[np.ndarray]:
    """L-BFGS through the gather and scatter kernels. Only a sum per leaf leaves a partition."""

    def curvatures(designs: list[Design]) -> tuple[np.ndarray, ...]:
        return tuple(to_host(own.leaves.scatter(loss.curvature(own.margin, own.weight))) for own in designs)

    by_fold = parts.sum(curvatures)
    sizes = [len(own) for own in by_fold]
    curvature, trees, starts = np.concatenate(by_fold), np.repeat(rounds, sizes), starts_of(sizes).tolist()

    def objective(weights: np.ndarray, penalty: np.ndarray) -> tuple[float, np.ndarray]:
        def share(designs: list[Design]) -> tuple[float, np.ndarray]:
            device = device_of(designs[0].margin)
            single = move(weights.astype(np.float32), device)

            def of_fold(at: int) -> tuple[Array, Array]:
                own = designs[at]
                margin = own.leaves.gather(single[starts[at] : starts[at + 1]], own.margin)
                value, residual = loss.with_gradient(margin, own.target, own.weight)
                return value, own.leaves.scatter(residual)

            apart = device == "cpu" and len(designs) > 1 and designs[0].margin.size >= LEAST_APART
            folds = (threads.together if apart else map)(of_fold, range(len(designs)))
            values, gradients = zip(*folds, strict=True)
            found = list(all_to_host(dict(enumerate(values + gradients))).values())
            return float(sum(found[: len(designs)])), np.concatenate(found[len(designs) :])

        value, gradient = parts.sum(share)
        pull = penalty * weights
        return value + dot(pull, weights) / 2, gradient + pull

    weights, penalty, corrections = np.zeros(len(curvature)), 0 * trees, with_added_diagonal([], 0)
    for strength in strengths:
        before, penalty = penalty, trees / (strength * loss.unit) ** 2
        corrections = with_added_diagonal(corrections, penalty - before)
        # Trees overlap, so a leaf moves with its like in the others. Its own curvature understates that,
        # and a first step by it would go about as many times too far as there are trees.
        guess = (penalty + 8 * curvature) * np.maximum(trees / 16, 1)
        weights = minimise(partial(objective, penalty=penalty), weights, guess, tolerance, corrections)
        yield weights


def check(solver: str, loss: Loss, device: Device) -> None:
    if solver != "native" and loss.link != Link.LOGIT:
        raise InputError(f'solver="{solver}" is for tasks of two classes only. Use solver="native".')
    if solver == "cuml" and device != "cuda":
        raise InputError('solver="cuml" needs a GPU. Use solver="native", or its CPU twin solver="sklearn".')
    if solver == "cuml" and find_spec("cuml") is None:
        raise InputError('solver="cuml" needs cuML, from the "rapids" extra. Or use solver="native".')


def external(
    solver: str, parts: Partitions[list[Design]], rounds: Sequence[float], strengths: Sequence[float]
) -> Iterator[np.ndarray]:
    """cuML's or scikit-learn's `LogisticRegression`, on an explicit sparse matrix in one process."""
    entries = int(
        parts.sum(
            lambda designs: np.array([own.leaves.ranks.size + len(own.weight) for own in designs])
        ).max()
    )
    stride = 1 if entries <= MOST_ENTRIES else entries // (MOST_ENTRIES // 2) + 1
    if stride > 1 and not parts.remote:
        raise InputError(
            f'solver="{solver}" takes at most {MOST_ENTRIES:,} rows × trees, and here are {entries:,}. '
            'Use solver="native".'
        )
    if parts.remote:
        log.warning(
            'solver="%s" fits on one worker, from %s. The native solver uses them all.',
            solver,
            f"one row in {stride}" if stride > 1 else "all the rows",
        )
    sampled = parts.map(lambda designs: [_every(own, stride) for own in designs]).pooled()
    for strength in strengths:
        penalties = [own / strength**2 for own in rounds]
        yield sampled.sum(
            lambda pooled, penalties=penalties: np.concatenate(  # type: ignore[misc]
                [
                    _regress(solver, fold, penalty)
                    for fold, penalty in zip(zip(*pooled, strict=True), penalties, strict=True)
                ]
            )
        )


def _every(design: Design, stride: int) -> Design:
    leaves = replace(design.leaves, ranks=design.leaves.ranks[:, ::stride])
    return Design(
        leaves, design.margin[:, ::stride], design.target[:, ::stride], design.weight[::stride] * stride
    )


def _regress(solver: str, designs: Sequence[Design], penalty: float) -> np.ndarray:
    device: Device = "cuda" if solver == "cuml" else "cpu"
    xp, starts = arrays_on(device), designs[0].leaves.starts

    def joined(arrays: list[Array]) -> Array:
        return move(namespace(arrays[0]).concatenate(arrays, axis=-1), device)

    ranks, target = joined([own.leaves.ranks for own in designs]), joined([own.target[0] for own in designs])
    if target.min() == target.max():
        return np.zeros(starts[-1])
    trees, rows = ranks.shape
    columns, values = xp.empty((rows, trees + 1), np.int32), xp.ones((rows, trees + 1))
    columns[:, :trees], columns[:, trees] = (
        ranks.T + xp.asarray(starts[:-1].astype(np.int32)),
        int(starts[-1]),
    )
    # Neither library takes an offset, so the margin is a column, scaled up to escape the penalty.
    values[:, trees] = joined([own.margin[0] for own in designs]) * max(1.0, penalty) ** 0.5
    sparse = import_module("cupyx.scipy.sparse" if device == "cuda" else "scipy.sparse")
    row_starts = xp.arange(rows + 1, dtype=np.int32) * (trees + 1)
    matrix = sparse.csr_matrix(
        (values.ravel(), columns.ravel(), row_starts), shape=(rows, int(starts[-1]) + 1)
    )
    fitted = _regression(solver, penalty).fit(
        matrix, target, sample_weight=joined([own.weight for own in designs])
    )
    return to_host(fitted.coef_).ravel()[:-1].astype(np.float64)


def _regression(solver: str, penalty: float) -> Any:
    if solver == "cuml":
        return rapids("cuml").LogisticRegression(C=1 / penalty, max_iter=1000, tol=1e-6, output_type="numpy")
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(alpha=penalty, max_iter=1000, tol=1e-6)
