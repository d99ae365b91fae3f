"""The whole CUDA path: on the GPU where there is one, and otherwise on its stand-in."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import standin
import xgboost
from loans import COSTS, loans, split, succeed

import gpuprior
from gpuprior import Prior, PriorClassifier, PriorRegressor, Rule
from gpuprior.forest import walk
from gpuprior.runtime.device import device_of, move, to_host

X, y = split(loans(80))
TINY = {"n_estimators": 3, "learning_rate": 0.3, "max_depth": 2, "folds": 2}
ARRAY, BAD = X.drop(columns="area").to_numpy(), (y == "bad").to_numpy(int)


@pytest.fixture(autouse=True)
def _small_blocks(gpu, monkeypatch):
    """An emulated thread is slow, so a block gets few."""
    if emulated():
        for name, value in (("THREADS", 32), ("MOST_ROWS", 32)):
            monkeypatch.setattr(import_module("gpuprior.forest.cuda"), name, value)


def emulated():
    return sys.modules["cupy"].ndarray is standin.DeviceArray


@pytest.fixture
def _stand_in_only(gpu):
    if not emulated():
        pytest.skip("the fakes of cuDF and cuML hold stand-in arrays")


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
        {name: value for name, value in own.evaluate(X, target).items() if isinstance(value, float)}
        for own in (model, on_cpu)
    )
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-3)


def test_cupy_in_gives_cupy_out_with_no_trip_through_the_host():
    costs = {"approve": {1: "3", 0: -20}, "reject": {}}
    model = PriorClassifier(prior=Prior(column=2), costs=costs, **TINY, variants=2, variant_scale=0.1).fit(
        move(ARRAY, "cuda"), move(BAD, "cuda")
    )
    rows = move(ARRAY, "cuda")
    standin.downloads.clear()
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
    assert standin.downloads == []
    on_cpu = model.set_params(device="cpu").decide(ARRAY)
    np.testing.assert_allclose(to_host(decided["expected_cost"]), on_cpu["expected_cost"], atol=1e-3)
    assert np.array(list(costs))[to_host(decided["decision"])].tolist() == on_cpu["decision"].to_pylist()


def test_xgboost_falling_back_to_the_cpu_is_an_error(monkeypatch):
    def fall_back(params, *args, **options):
        return xgboost.training.train(params | {"device": "cpu"}, *args, **options)

    monkeypatch.setattr(xgboost, "train", fall_back)
    with pytest.raises(gpuprior.InputError, match="could not use the GPU"):
        PriorClassifier(**TINY, device="cuda").fit(X, y)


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


class Series:
    """The few calls that we make of a cuDF series, as cuDF 26.10's source defines them."""

    __module__ = "cudf"
    ndim = 1

    def __init__(self, values):
        self.host = pd.Series(standin.unwrap(values))

    def __len__(self):
        return len(self.host)

    def __getitem__(self, rows):
        return Series(self.host.iloc[rows])

    @property
    def iloc(self):
        return self

    def astype(self, dtype):
        return Series(self.host.astype(dtype))

    def to_cupy(self, na_value):
        return move(self.host.to_numpy(na_value=na_value), "cuda")

    def to_arrow(self):
        standin.downloads.append(len(self))
        return pa.Array.from_pandas(self.host.astype("string") if self.host.dtype == object else self.host)

    def factorize(self):
        places, values = self.host.factorize()
        return move(places, "cuda"), Series(values)

    def take(self, places):
        return Series(self.host.take(standin.unwrap(places)))

    def reset_index(self, drop):
        return Series(self.host.reset_index(drop=drop))


class DataFrame:
    __module__ = "cudf"
    ndim = 2

    def __init__(self, columns):
        self.host = pd.DataFrame(
            {
                name: own.host if isinstance(own, Series) else standin.unwrap(own)
                for name, own in columns.items()
            }
        )
        self.columns, self.index = self.host.columns, self.host.index

    def __len__(self):
        return len(self.host)

    def __getitem__(self, name):
        return Series(self.host[name])

    def items(self):
        return ((name, self[name]) for name in self.columns)

    def set_index(self, index):
        return DataFrame(self.host.set_axis(index))


def install(monkeypatch, name, **members):
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **members))


@pytest.mark.usefixtures("_stand_in_only")
def test_the_lines_around_cudf_keep_rows_on_the_device(workspace, monkeypatch):
    read = []

    def read_parquet(path, columns, row_groups, use_pandas_metadata):
        read.append(row_groups)
        return DataFrame(pa.parquet.ParquetFile(path).read_row_groups(row_groups, columns).to_pandas())

    install(monkeypatch, "cudf", Series=Series, DataFrame=DataFrame, read_parquet=read_parquet)
    model, rows = gpuprior.load("loans.gpuprior"), loans(60)
    standin.downloads.clear()
    decided = model.decide(DataFrame(rows))
    assert max(standin.downloads) == rows.area.nunique()
    expected = model.set_params(device="cpu").decide(rows)
    pd.testing.assert_frame_equal(decided.host, expected, atol=1e-3, check_dtype=False)

    rows.to_parquet("rows.parquet", row_group_size=40)
    succeed(
        "score", "loans.gpuprior", "rows.parquet", "--out", "out.parquet", "--keep", "id", "--device", "cuda"
    )
    assert read == [[0], [1]]
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), rows[["id"]].join(expected), atol=1e-3)


@pytest.mark.usefixtures("_stand_in_only")
def test_the_lines_around_cuml_give_it_device_arrays_with_int32_indices(monkeypatch):
    def csr_matrix(arrays, shape):
        values, columns, starts = standin.unwrap(arrays)
        assert columns.dtype == starts.dtype == np.int32
        return scipy.sparse.csr_matrix((values, columns, starts), shape)

    def regression(*, C, max_iter, tol, output_type):
        twin = gpuprior.stages.solvers._regression("sklearn", 1 / C)
        return SimpleNamespace(
            fit=lambda X, y, sample_weight: twin.fit(X, *standin.unwrap((y, sample_weight)))
        )

    install(monkeypatch, "cupyx.scipy.sparse", csr_matrix=csr_matrix)
    install(monkeypatch, "cuml", LogisticRegression=regression)
    options = TINY | {"learning_rate": 0.01, "device": "cuda"}
    cuml, twin = (
        PriorClassifier(**options, solver=name).fit(X, y).predict_proba(X) for name in ("cuml", "sklearn")
    )
    np.testing.assert_allclose(cuml, twin)
