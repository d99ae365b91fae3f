"""The kernels of both devices, against XGBoost and against plain NumPy."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import xgboost

from gpuprior.forest import walk
from gpuprior.forest.moves import Link, Moves
from gpuprior.forest.samples import random_forest, random_rows
from gpuprior.forest.xgb import learner_in, read_forest
from gpuprior.forest.xgb_writer import write_booster
from gpuprior.runtime import threads
from gpuprior.runtime.device import move, to_host

FINE = np.linspace(-3, 3, 2000, dtype=np.float32)
ROWS = 1300  # they end in a ragged block
FORESTS = {
    "small": {},
    "numbers": {"categories": ()},
    "few categorical trees": {"features": 30, "leaves": 3, "trees": 41},
    "one row a block": {"features": 9000, "leaves": 4000, "trees": 7},
    "stumps": {"leaves": 2},
    "single leaves": {"leaves": 1},
    "classes": {"outputs": 3, "trees": 3},
    "deep chains": {"leaves": 60, "chain": True, "trees": 5},
    "over 256 leaves and cuts": {"leaves": 900, "trees": 5, "features": 3, "cuts": FINE},
    "wide": {"features": 700, "leaves": 150, "trees": 7},
}


def booster_of(forest):
    objective = {"objective": "multi:softprob", "num_class": forest.outputs} if forest.outputs > 1 else {}
    return write_booster(forest, objective, [0.0] * forest.outputs, None)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", FORESTS)
def test_leaves_and_margins_equal_xgboosts(device, kind, seed):
    forest = random_forest(seed, **FORESTS[kind])
    booster = booster_of(forest)
    forest = read_forest(learner_in(bytes(booster.save_raw("json"))))
    cuts = {"cuts": FINE} if "cuts" in FORESTS[kind] else {}

    finite = random_rows(seed, forest, ROWS, infinite=False, **cuts)  # a DMatrix refuses infinity
    leaves = booster.predict(xgboost.DMatrix(finite), pred_leaf=True).reshape(ROWS, -1)
    before = to_host(walk.leaf_numbers(forest, move(finite, device).T)).T  # perhaps without a circuit

    X = random_rows(seed, forest, ROWS, **cuts)
    margins = booster.inplace_predict(X, predict_type="margin").reshape(ROWS, -1)
    np.testing.assert_allclose(to_host(walk.sums(forest, move(X, device).T)).T, margins, atol=2e-6)
    for found in (before, to_host(walk.leaf_numbers(forest, move(finite, device).T)).T):
        np.testing.assert_array_equal(found, leaves)


@pytest.mark.parametrize("rows", [2, ROWS])
@pytest.mark.parametrize("kind", ["small", "classes", "over 256 leaves and cuts"])
def test_one_walk_for_two_sets_of_leaf_values_gives_what_two_walks_do(device, kind, rows):
    forest = random_forest(0, **FORESTS[kind])
    forests = [forest, forest.with_leaf_values(np.cos(np.arange(len(forest.leaf_values))))]
    given = move(random_rows(0, forest, rows).T, device), move(np.ones((forest.outputs, 1)), device)
    link = Link.SOFTMAX if forest.outputs > 1 else Link.LOGIT
    for own, found in zip(forests, walk.respond_alike(forests, *given, link), strict=True):
        np.testing.assert_array_equal(to_host(found), to_host(walk.respond(own, *given, link)))


def test_a_tree_too_large_for_the_circuit_is_still_walked(device):
    X = np.random.default_rng(0).random((100_000, 2), np.float32)
    params = {"max_depth": 30, "lambda": 0, "tree_method": "exact", "base_score": 0}
    booster = xgboost.train(params, xgboost.DMatrix(X, X.sum(axis=1) * 1000), 1)
    forest = read_forest(learner_in(bytes(booster.save_raw("json"))))
    assert len(forest.order.leaves) > 1 << 16
    found = to_host(walk.sums(forest, move(X[:2000], device).T))
    np.testing.assert_array_equal(found[0], booster.inplace_predict(X[:2000]))


def test_pruned_trees_skip_their_dead_nodes(device):
    rng = np.random.default_rng(0)
    X, y = rng.random((300, 4), np.float32), rng.normal(size=300)
    booster = xgboost.train({"tree_method": "exact", "gamma": 3, "base_score": 0}, xgboost.DMatrix(X, y), 4)
    forest = read_forest(learner_in(bytes(booster.save_raw("json"))))
    assert (forest.order.depth < 0).any()
    expected = booster.inplace_predict(X[:20])
    np.testing.assert_allclose(to_host(walk.sums(forest, move(X[:20], device).T))[0], expected, atol=1e-6)
    np.testing.assert_array_equal(booster_of(forest).inplace_predict(X[:20]), expected)


def test_no_rows_give_empty_results(device):
    forest = random_forest(0, outputs=3, trees=2)
    matrix = move(np.empty((6, 0), np.float32), device)
    assert walk.sums(forest, matrix).shape == (3, 0)
    leaves = walk.Leaves.of(forest, matrix)
    assert leaves.gather(forest.leaf_values).shape == (3, 0)
    assert not leaves.scatter(move(np.empty((3, 0)), device)).any()


@pytest.mark.parametrize("kind", ["small", "classes", "wide"])
def test_a_rows_result_is_the_same_to_the_bit_in_any_company(device, kind):
    forest = random_forest(3, **FORESTS[kind])
    X = random_rows(3, forest, ROWS * 5)
    link = Link.SOFTMAX if forest.outputs > 1 else Link.LOGIT

    def score(rows):
        prior = move(np.full((forest.outputs, 1), 0.3), device)
        return to_host(walk.respond(forest, move(rows, device).T, prior, link))

    whole, order = score(X), np.random.default_rng(0).permutation(len(X))
    np.testing.assert_array_equal(score(X[order]), whole[:, order])
    np.testing.assert_array_equal(score(np.asfortranarray(X)), whole)
    np.testing.assert_array_equal(score(X[::2]), whole[:, ::2])
    for size in (1, 3, 30):
        np.testing.assert_array_equal(score(X[5 : 5 + size]), whole[:, 5 : 5 + size])
    for count in (1, 3):
        with threads.limit(count):
            np.testing.assert_array_equal(score(X), whole)


@pytest.mark.parametrize(
    ("link", "outputs", "inverse"),
    [
        (Link.IDENTITY, 1, lambda m: m),
        (Link.LOG, 1, np.exp),
        (Link.LOGIT, 1, lambda m: scipy.special.expit(np.vstack([-m, m]))),
        (Link.SOFTMAX, 3, lambda m: scipy.special.softmax(m, axis=0)),
    ],
)
def test_variants_average_the_responses_of_moved_rows(device, link, outputs, inverse):
    forest, rng = random_forest(4, outputs=outputs, trees=4), np.random.default_rng(4)
    matrix, prior = random_rows(4, forest, ROWS).T, rng.normal(size=(outputs, ROWS))
    steps = np.vstack([np.zeros(6), rng.normal(size=(3, 6)) * ~forest.categorical]).astype(np.float32)
    low, high = np.full(6, -1, np.float32), np.full(6, 1.2, np.float32)
    moved = [
        np.clip(matrix + step[:, None], np.minimum(matrix, -1), np.maximum(matrix, high[0])) for step in steps
    ]
    expected = np.mean([inverse(prior + walk.sums(forest, copy)) for copy in moved], axis=0)
    found = walk.respond(forest, move(matrix, device), move(prior, device), link, Moves(steps, low, high))
    np.testing.assert_allclose(to_host(found), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("kind", ["small", "classes", "over 256 leaves and cuts"])
def test_gather_and_scatter_multiply_by_the_one_hot_matrix(device, kind):
    forest, rng = random_forest(5, **FORESTS[kind]), np.random.default_rng(5)
    leaves = walk.Leaves.of(forest, move(random_rows(5, forest, ROWS).T, device))
    one_hot = np.zeros((forest.outputs, ROWS, leaves.starts[-1]))
    for tree, ranks in enumerate(to_host(leaves.ranks)):
        one_hot[forest.output[tree], np.arange(ROWS), leaves.starts[tree] + ranks] = 1
    weights, residuals = rng.normal(size=leaves.starts[-1]), rng.normal(size=(forest.outputs, ROWS))
    np.testing.assert_allclose(to_host(leaves.gather(weights)), one_hot @ weights, atol=1e-5)
    expected = np.einsum("krl,kr->l", one_hot, residuals)
    np.testing.assert_allclose(to_host(leaves.scatter(move(residuals, device))), expected, atol=1e-4)


def test_the_cpu_kernels_also_hold_without_avx512(tmp_path):
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        "cpu and (xgboosts or one_hot)",
    ]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


def test_compiled_kernels_are_kept_when_the_package_cannot_be_written_to(tmp_path):
    package = shutil.copytree(
        Path(walk.__file__).parents[1], tmp_path / "gpuprior", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "forest/__pycache__").touch()  # a file in the cache's place stops even root
    script = (
        "import numpy as np; from gpuprior.forest import cpu, walk;"
        "walk.Leaves(np.zeros((1, 1), 'u1'), np.arange(2), np.zeros(1, 'i4'), 1).gather(np.ones(1));"
        "print(sum(cpu._gather.stats.cache_hits.values()))"
    )
    env = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"} | {
        "XDG_CACHE_HOME": str(tmp_path),
        "HOME": str(tmp_path),
    }
    hits = [
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True)
        for _ in range(2)
    ]
    assert hits == ["0\n", "1\n"]
