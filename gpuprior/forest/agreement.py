"""Each GPU kernel against the CPU's, on ties, zeros, subnormals, missing values and categories."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuprior.forest import walk
from gpuprior.forest.moves import Link, Moves
from gpuprior.forest.nodes import Forest
from gpuprior.forest.samples import random_forest, random_rows
from gpuprior.forest.shap.plan import Plan
from gpuprior.runtime.device import Array, Device, cast, histogram, move, to_host

TOLERANCE = 1e-5
ROWS, EXPLAINED = 2000, 100
FORESTS: dict[Link, dict[str, Any]] = {
    Link.LOGIT: {"features": 28, "leaves": 64, "depth": 6, "trees": 30, "categories": ()},
    Link.LOG: {"leaves": 900, "trees": 5, "categories": (1,)},
    Link.SOFTMAX: {"features": 200, "leaves": 60, "trees": 9, "outputs": 3},
}


def _results(forest: Forest, link: Link, device: Device) -> Iterator[tuple[str, Array]]:
    rng, features = np.random.default_rng(0), len(forest.categorical)
    rows, prior = random_rows(0, forest, ROWS), move(rng.normal(size=(forest.outputs, ROWS)), device)
    matrix = cast(move(rows.astype(np.float64), device), np.float32).T
    steps = rng.integers(-1, 2, (3, features)) * np.arange(3)[:, None] * ~forest.categorical
    moves = Moves(steps.astype(np.float32), np.full(features, -1, np.float32), np.ones(features, np.float32))
    yield "respond", walk.respond(forest, matrix, prior, link)
    yield "respond", walk.respond(forest, matrix.copy("C"), prior, link, moves)
    leaves = walk.Leaves.of(forest, matrix)
    yield "label", leaves.ranks
    yield "gather", leaves.gather(forest.leaf_values)
    yield "scatter", leaves.scatter(prior)
    yield "contributions", Plan.of(forest).contributions(matrix[:, :EXPLAINED])
    yield "histogram", histogram(move(rng.integers(9, size=ROWS), device), prior, 9)


def disagreements() -> dict[str, int]:
    """For each kernel, how many of its results on the GPU are not the CPU's."""
    differing: dict[str, int] = {}
    for link, options in FORESTS.items():
        forest = random_forest(0, **options)
        pairs = zip(_results(forest, link, "cpu"), _results(forest, link, "cuda"), strict=True)
        for (kernel, expected), (_, found) in pairs:
            close = np.isclose(to_host(found), expected, rtol=TOLERANCE, atol=TOLERANCE)
            differing[kernel] = differing.get(kernel, 0) + int((~close).sum())
    return differing
