"""The whole CUDA path: on the GPU where there is one, and otherwise on the emulator."""

from pathlib import Path

import emulator
import numpy as np
import pandas as pd
import pytest
import xgboost
from loans import COSTS, in_a_process, loans, run, split, succeed
from sklearn.ensemble import ExtraTreesClassifier

import gpuprior
from gpuprior import Prior, PriorClassifier, PriorRegressor, Rule
from gpuprior.forest import cuda_layout, walk
from gpuprior.runtime.device import choose, device_of, histogram, move, to_host

pytestmark = pytest.mark.usefixtures("gpu")

X, y = split(loans(800))
TINY = {"n_estimators": 8, "learning_rate": 0.3, "max_depth": 3, "folds": 2}
ARRAY, BAD = X.drop(columns="area").to_numpy(), (y == "bad").to_numpy(int)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (
            PriorClassifier(
                prior=Prior(column="last_year", negative_rate=0.5), positive="bad", costs=COSTS, variants=2
            ),
            y,
        ),
        (
            PriorClassifier(
                prior=Prior(rules=[Rule({"area": "NA"}, {"badTrue": 0.5})]),
                densities={"age": "poisson", "income": "auto"},
                variants=2,
                variant_scale=0.2,
            ),
            y + (X.age > 50).astype(str),
        ),
        (PriorRegressor(task="tweedie", prior=Prior(exposure="amount")), BAD),
    ],
)
def test_a_model_trained_on_either_device_scores_the_same_on_both(model, target, tmp_path):
    model.set_params(**TINY, device="cuda").fit(X, target, groups=X.age).save(tmp_path / "model")
    on_cpu = gpuprior.load(tmp_path / "model", device="cpu")
    pd.testing.assert_frame_equal(model.decide(X), on_cpu.decide(X), atol=1e-5)
    found, expected = (
        {
            name: value
            for name, value in own.evaluate(X, target, sampled=bool(model.prior.negative_rate)).items()
            if isinstance(value, float)
        }
        for own in (model, on_cpu)
    )
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_cupy_in_gives_cupy_out_with_no_trip_through_the_host(machine):
    costs = {"approve": {1: "3", 0: -20}, "reject": {}}
    model = PriorClassifier(prior=Prior(column=2), costs=costs, **TINY, variants=2, variant_scale=0.1).fit(
        move(ARRAY, "cuda"), move(BAD, "cuda")
    )
    rows = move(ARRAY, "cuda")
    machine.counts.clear()
    decided = model.decide(rows)
    results = [
        *decided.values(),
        *(
            call(rows)
            for call in (
                model.predict,
                model.predict_proba,
                model.predict_margin,
                model.apply,
                model.transform,
            )
        ),
    ]
    assert {device_of(result) for result in results} == {"cuda"}
    assert machine.counts["bytes of downloads"] < 20  # whether the input is sound
    on_cpu = model.set_params(device="cpu").decide(ARRAY)
    np.testing.assert_allclose(to_host(decided["expected_cost"]), on_cpu["expected_cost"], atol=1e-3)
    assert np.array(list(costs))[to_host(decided["decision"])].tolist() == on_cpu["decision"].to_pylist()


def test_xgboost_falling_back_to_the_cpu_is_an_error(monkeypatch):
    def fall_back(booster, params=None, *args, start=xgboost.Booster.__init__, **options):
        start(booster, params and params | {"device": "cpu"}, *args, **options)

    monkeypatch.setattr(xgboost.Booster, "__init__", fall_back)
    with pytest.raises(gpuprior.InputError, match="could not use the GPU"):
        PriorClassifier(**TINY, device="cuda").fit(X, y)


def test_bins_from_a_sample_and_rows_in_blocks_give_the_cpus_model(monkeypatch):
    monkeypatch.setattr("gpuprior.train.matrices.BINNED_ROWS", 50)
    monkeypatch.setattr("gpuprior.train.picked.BLOCK_CELLS", 60)
    weight = 1.0 + np.arange(len(X)) % 3
    on_gpu, on_cpu = (PriorClassifier(**TINY, device=own).fit(X, y, weight) for own in ("cuda", "cpu"))
    np.testing.assert_allclose(on_gpu.predict_proba(X), on_cpu.predict_proba(X), atol=1e-4)


def test_tuning_runs_on_the_device():
    model = PriorClassifier(**TINY, calibration="none", device="cuda").tune(
        X, y, {"n_estimators": [1, 3]}, repeats=2
    )
    assert [np.isfinite(row["mean"]) for row in model.tuning_] == [True, True]


def test_files_score_the_same_on_the_device(workspace):
    for device in ("cpu", "cuda"):
        assert (
            f"on {device}"
            in succeed(
                "score", "loans.gpuprior", "new.csv", "--out", f"{device}.parquet", "--device", device
            ).out
        )
    pd.testing.assert_frame_equal(pd.read_parquet("cuda.parquet"), pd.read_parquet("cpu.parquet"), atol=1e-3)


def test_out_of_memory_scoring_takes_smaller_batches_and_training_says_what_to_change(monkeypatch):
    model = PriorClassifier(**TINY, device="cuda").fit(X, y)
    expected, respond = model.predict_proba(X), walk.respond

    def cramped(forest, matrix, *rest):
        if matrix.shape[1] > 25:
            raise MemoryError
        return respond(forest, matrix, *rest)

    monkeypatch.setattr(walk, "respond", cramped)
    np.testing.assert_array_equal(model.predict_proba(X), expected)
    with pytest.raises(gpuprior.ResourceError, match="set folds = 1"):
        model.fit(X, y)


def test_small_integers_score_the_same_on_both_devices():
    rng = np.random.default_rng(0)
    rows = rng.integers(-2, 3, (3000, 5)).astype(float)
    model = PriorClassifier(**TINY, device="cpu").fit(rows, rows[:, 0] * rows[:, 1] + rows[:, 2] > 0)
    expected = model.predict_proba(rows)
    np.testing.assert_allclose(model.set_params(device="cuda").predict_proba(rows), expected, atol=1e-6)


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize(
    "options", [{}, {"categorical": [1]}, {"variants": 2}, {"densities": {0: "lognormal"}}]
)
def test_subnormal_numbers_score_the_same_on_both_devices(kind, options):
    rng = np.random.default_rng(0)
    rows = np.column_stack([rng.integers(-5, 6, 2000) * 1e-41, rng.integers(3, size=2000)]).astype(kind)
    model = PriorClassifier(**TINY, **options, device="cpu").fit(rows, rows[:, 0] > 1.5e-41)
    expected = model.predict_proba(rows)
    assert np.ptp(expected[:, 1]) > 0.5
    found = model.set_params(device="cuda").predict_proba(move(rows, "cuda"))
    np.testing.assert_allclose(to_host(found), expected, atol=1e-6)


def test_weighted_sums_do_not_depend_on_the_order_of_threads():
    rng = np.random.default_rng(0)
    places, values = rng.integers(7, size=50_000), rng.lognormal(0, 3, (2, 50_000)) * [[1e-200], [-1e30]]
    first, *again = (to_host(histogram(move(places, "cuda"), move(values, "cuda"), 8)) for _ in range(3))
    np.testing.assert_array_equal(again, [first, first])
    np.testing.assert_allclose(first, [np.bincount(places, own, 8) for own in values], rtol=1e-12)


def test_score_takes_cupy_arrays():
    rows, labels, weights = (move(own, "cuda") for own in (ARRAY, BAD, X.age.to_numpy()))
    for model in (PriorClassifier(**TINY), PriorRegressor(**TINY)):
        found = model.fit(rows, labels).score(rows, labels, weights)
        assert found == pytest.approx(model.set_params(device="cpu").score(ARRAY, BAD, X.age))


def test_work_is_done_on_the_gpu_that_holds_the_rows_or_else_the_current_one(machine):
    import cupy

    many = np.tile(ARRAY, (30, 1))
    with cupy.cuda.Device(1):
        rows, labels = cupy.asarray(ARRAY), cupy.asarray(BAD)
    machine.boosters.clear()
    choose("cuda")  # the first check for a usable GPU runs on the current one
    before = {address for address, (_, gpu) in machine.allocated.items() if gpu == 0}
    model = PriorClassifier(prior=Prior(column=2), **TINY, variants=2, n_jobs=2).fit(rows, labels)
    assert set(machine.boosters) == {"cuda:1"}
    assert model.predict_proba(rows).device.id == model.predict(rows).device.id == 1
    assert model.evaluate(rows, labels)["rows"] == len(ARRAY)
    with cupy.cuda.Device(1):
        model.predict_proba(many)
    assert {address for address, (_, gpu) in machine.allocated.items() if gpu == 0} <= before
    assert set(model.model_.forest.layouts) - {"cpu"} == {
        ("cuda", 1)
    }  # a sample's scores are binned on the host


@pytest.mark.parametrize("kind", [np.float16, np.int8, bool])
def test_narrow_cupy_types_read_as_on_the_host(kind):
    rows = np.random.default_rng(0).integers(3, size=(400, 3)).astype(kind)
    model = PriorClassifier(**TINY, costs={"a": {True: "2"}, "b": {False: 1}}, variants=0)
    model.fit(move(rows, "cuda"), move(rows[:, 0] > 0, "cuda"))
    found = to_host(model.decide(move(rows, "cuda"))["expected_cost"])
    np.testing.assert_allclose(found, model.set_params(device="cpu").decide(rows)["expected_cost"], atol=1e-6)


def test_the_other_estimators_and_validation_rows_may_be_on_any_gpu(machine):
    import cupy

    known = np.nan_to_num(ARRAY).copy("C")
    with cupy.cuda.Device(1):
        rows, labels = cupy.asarray(known), cupy.asarray(BAD)
    trees = ExtraTreesClassifier(5, max_depth=3, random_state=0)
    for estimator, method in (
        (gpuprior.DensityFeatures(), "transform"),
        (gpuprior.LeafCalibratedClassifier(trees, folds=2, device="cpu"), "predict_proba"),
        (gpuprior.CostSensitiveClassifier(trees, {0: {1: "3"}, 1: {0: 50}}, 2, 0.1), "predict"),
    ):
        found = getattr(estimator.fit(rows, labels), method)(rows)
        assert found.device.id == 1
        np.testing.assert_allclose(found.get(), getattr(estimator.fit(known, BAD), method)(known))
    model = PriorClassifier(**TINY, prior=Prior(column=2)).fit(
        cupy.asarray(known), BAD, validation=(rows, labels)
    )
    assert model.score(rows, labels) > 0.7


def test_doctor_checks_every_kernel_and_fails_where_zeros_go_the_wrong_way(monkeypatch):
    assert "GPU 0 gives the CPU's results in every kernel: respond, label" in succeed("doctor").out
    keys_of = cuda_layout.keys_of
    monkeypatch.setattr(cuda_layout, "keys_of", lambda cuts: keys_of(cuts) + (cuts == 0))
    outcome = run("doctor")
    assert (outcome.code, "GPU 0 differs from the CPU: respond in" in outcome.err) == (1, True)


def on_the_gpu(*words):
    """The command line in a process, with the emulator under it and its workers if there is no GPU."""
    under = [] if emulator.has_real_gpu() else ["-m", "emulator"]
    return in_a_process(*words, under=under, PYTHONPATH=str(Path(emulator.__file__).parents[1]))


def test_the_demo_runs_on_the_gpu_and_its_scores_are_the_cpus(tmp_path):
    fewer_trees = ["--set", "model.folds=2", "--set", "model.learning_rate=0.3"]
    assert "on cuda" in on_the_gpu("demo", tmp_path, "--device", "cuda", *fewer_trees)
    (model,), (scores,) = tmp_path.rglob("*.gpuprior"), tmp_path.rglob("scores.*[tv]")
    expected = gpuprior.load(model, device="cpu").decide(pd.read_csv(tmp_path / "test.csv"))
    found = pd.read_csv(scores) if scores.suffix == ".csv" else pd.read_parquet(scores)
    np.testing.assert_allclose(found.p_yes, expected.p_yes, atol=1e-5, rtol=0)


def test_dask_workers_train_and_score_on_their_gpus(workspace):
    on_cluster = ["--device", "cuda", "--cluster", "local", "--workers", "2"]
    on_the_gpu("run", "job.toml", "--set", "data.score=new.csv", "--set", "output.scores=scores", *on_cluster)
    expected = gpuprior.load("loans.gpuprior", device="cpu").decide(
        pd.read_csv("new.csv", keep_default_na=False)
    )
    np.testing.assert_allclose(pd.read_parquet("scores").p_bad, expected.p_bad, atol=1e-5)
