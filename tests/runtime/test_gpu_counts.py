"""What the GPU is asked to do, counted on the emulator: compiles, launches, waits, copies and memory."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
import xgboost
from loans import COSTS, QUICK, loans, split

from gpuprior import Prior, PriorClassifier
from gpuprior.forest import walk
from gpuprior.forest.samples import random_forest, random_rows
from gpuprior.method.losses import Loss
from gpuprior.runtime.device import move, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import solvers

ON_GPU = QUICK | {"device": "cuda"}


@pytest.fixture
def uncompiled(machine):
    from gpuprior.forest import cuda_kernels

    for kind in ("respond", "label", "gather", "scatter"):
        getattr(cuda_kernels, f"{kind}_kernel").cache_clear()
    return machine


def test_eight_threads_compile_a_kernel_once(uncompiled):
    forest, start = random_forest(0), Barrier(8)
    matrix = move(random_rows(0, forest, 10).T, "cuda")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: (start.wait(), walk.sums(forest, matrix)), range(8)))
    assert uncompiled.counts["compiles of ours"] == 1


def test_folds_that_use_different_columns_share_their_kernels(uncompiled):
    X = np.random.default_rng(0).normal(size=(500, 40))
    PriorClassifier(**ON_GPU | {"n_estimators": 6}).fit(X, X.sum(axis=1) > 0).predict_proba(X)
    assert uncompiled.counts["compiles of ours"] == 4


def test_evaluating_takes_large_batches_and_few_waits(machine):
    model = PriorClassifier(prior=Prior(column="last_year"), costs=COSTS, positive="bad", variants=0, **QUICK)
    model.set_params(n_estimators=2).fit(*split(loans())).set_params(device="cuda")
    model.evaluate(*split(loans(10)))
    machine.counts.clear()
    model.evaluate(*split(loans(400_000)))
    assert machine.counts["launches"] <= 330
    assert machine.counts["syncs"] <= 12


@pytest.mark.parametrize("folds", [1, 5])
def test_a_calibration_gradient_takes_few_launches_and_one_wait(machine, monkeypatch, folds):
    forest = random_forest(0)
    ones = move(np.ones((1, 100)), "cuda")
    design = solvers.Design(
        walk.Leaves.of(forest, move(random_rows(0, forest, 100).T, "cuda")), ones, ones, ones[0]
    )

    def one_gradient(objective, start, *_):
        machine.counts.clear()
        objective(start)
        return start

    monkeypatch.setattr(solvers, "minimise", one_gradient)
    next(solvers.native(Partitions([[design] * folds]), Loss("classification"), [1] * folds, [1]))
    assert machine.counts["launches"] <= 8 * folds, machine.counts
    assert (machine.counts["syncs"], machine.counts["uploads"]) == (1, 1)


def test_xgboost_starts_with_no_memory_held_idle_and_nothing_pinned(machine, monkeypatch):
    import cupy

    from gpuprior.runtime import gpu

    X, held, train = np.random.default_rng(0).random((40_000, 100), np.float32), [], xgboost.Booster.update

    def measuring(*args, **options):
        held.append((cupy.get_default_memory_pool().total_bytes() - before, sum(machine.pinned.values())))
        return train(*args, **options)

    monkeypatch.setattr(xgboost.Booster, "update", measuring)
    monkeypatch.setattr(gpu, "MOST_PINNED", X.nbytes // 8)
    gpu.release()
    before = cupy.get_default_memory_pool().total_bytes()
    PriorClassifier(**ON_GPU | {"n_estimators": 1}).fit(X, X[:, 0] > 0.5)
    on_device, pinned = np.max(held, axis=0) / X.nbytes
    assert on_device < 1.4  # the rows, and the held-out fifth of them again
    assert pinned < 0.05
    assert machine.counts["largest pinned"] <= X.nbytes / 4


@pytest.mark.parametrize("order", "CF")
def test_a_warps_first_load_fetches_no_float_that_it_does_not_use(gpu, order):
    """Each thread loads the tile alone, so the tile shows which floats were its own."""
    import cupy
    from cupyx import jit

    from gpuprior.forest.cuda_kernels import loader, rawkernel

    rows, columns, load = 64, 16, loader(False)

    @rawkernel
    def alone(X, n, by_rows, columns, categorical, tiles):
        load(X, n, by_rows, columns, categorical, X, 0, tiles[jit.threadIdx.x])

    addresses = cupy.arange(1, 1 + rows * columns, dtype=np.int32).view(np.float32)  # each is its own key
    tiles = cupy.zeros((rows, (1 + columns) * rows), np.int32)
    by_rows = np.int64(columns if order == "C" else 0)
    alone[1, rows](addresses, np.int64(rows), by_rows, cupy.arange(columns), cupy.zeros(columns, bool), tiles)
    firsts = [tile[tile > 0].min() - 1 for tile in to_host(tiles)[:32]]
    assert len({address // 8 for address in firsts}) == 32 // 8
