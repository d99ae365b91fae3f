"""LightGBM's models, against LightGBM."""

import json
import subprocess
import sys
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from edges import edge_rows, scores, target_of, training_rows
from loans import refusal, run, succeed
from scipy.special import expit
from sklearn.metrics import log_loss

import gpuprior
from gpuprior import InputError, Prior, from_lightgbm

SMALL = {
    "n_estimators": 12,
    "min_child_samples": 3,
    "min_data_per_group": 3,
    "cat_smooth": 1,
    "cat_l2": 0,
    "verbose": -1,
    "n_jobs": 1,
}
X, SIGNAL = training_rows(0)
BAD = target_of(SIGNAL, "binary")
KINDS = {
    "binary": {},
    "binary, scaled": {"sigmoid": 0.7},
    "binary, as a softmax": {"objective": "multiclass", "num_class": 2},
    "binary, zeros missing": {"zero_as_missing": True},
    "binary, nothing missing": {"use_missing": False},
    "binary, dart": {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0},
    "binary, single leaves": {"min_split_gain": 1e9},
    "several": {"max_cat_to_onehot": 20},
    "regression": {"objective": "regression", "num_leaves": 300},
    "poisson": {"objective": "poisson"},
    "gamma": {"objective": "gamma"},
    "tweedie": {"objective": "tweedie", "tweedie_variance_power": 1.2},
}


def fitted_on(rows, signal, kind="binary", **fit):
    family = kind.partition(",")[0]
    estimator = lightgbm.LGBMClassifier if family in ("binary", "several") else lightgbm.LGBMRegressor
    return estimator(**SMALL | KINDS[kind]).fit(rows, target_of(signal, family), **fit)


def edges_of(fitted, rows, seed=0):
    splits = fitted.booster_.trees_to_dataframe().query("decision_type == '<='")
    return edge_rows(
        seed, rows, lambda name: splits.threshold[splits.split_feature == name.replace(" ", "_")]
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_every_row_reaches_lightgbms_own_leaf(kind, seed, device, tmp_path):
    rows, signal = training_rows(seed)
    fitted = fitted_on(rows, signal, kind)
    assert "cat_threshold=" in fitted.booster_.model_to_string() or "single" in kind
    fitted.booster_.save_model(tmp_path / "model.txt")
    from_lightgbm(tmp_path / "model.txt").save(tmp_path / "ours")
    model, edges = gpuprior.load(tmp_path / "ours", device=device), edges_of(fitted, rows, seed)
    if device == "cpu" or not seed:
        np.testing.assert_array_equal(
            model.apply(edges), fitted.predict(edges, pred_leaf=True).reshape(len(edges), -1)
        )
    np.testing.assert_allclose(scores(model, edges), scores(fitted, edges), rtol=1e-5, atol=1e-6)


def test_rows_that_are_on_the_gpu_reach_the_same_leaves(gpu):
    import cupy

    rows = X.select_dtypes("number")
    fitted = fitted_on(rows, SIGNAL, "binary, zeros missing")
    edges = edges_of(fitted, rows).to_numpy()
    found = from_lightgbm(fitted, device=gpu).apply(cupy.asarray(edges)).get()
    np.testing.assert_array_equal(found, fitted.booster_.predict(edges, pred_leaf=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_array_holds_codes_whose_fractions_are_dropped(dtype):
    rows = np.column_stack([X.text.cat.codes * 20, X.gaps])
    booster = fitted_on(rows, SIGNAL + (rows[:, 0] == 0), categorical_feature=[0]).booster_
    odd = np.array([[code, 0.0] for code in (-1, -0.5, 0, 0.5, 20 - 1e-12, 20, 20.9, 33, 1e9, np.nan)], dtype)
    odd = np.vstack([odd, rows.astype(dtype)])
    np.testing.assert_array_equal(from_lightgbm(booster).apply(odd), booster.predict(odd, pred_leaf=True))


def test_ordered_categories_and_integer_codes_each_find_their_levels():
    rows = X[["count", "text", "gaps"]].assign(
        count=X["count"].abs(), size=X.text.cat.as_ordered().sample(frac=1, random_state=0).array
    )
    fitted = fitted_on(rows, SIGNAL + rows["size"].cat.codes, categorical_feature=["text"])
    found = scores(from_lightgbm(fitted.booster_), rows.astype({"text": str, "size": str}))
    np.testing.assert_allclose(found, scores(fitted, rows), atol=1e-6)


def test_levels_that_could_be_either_columns_are_asked_for():
    rows = pd.DataFrame({"grade": X.grade, "code": X["count"].abs().astype(int)})
    fitted = fitted_on(rows, SIGNAL, categorical_feature=["code"])
    with pytest.raises(InputError, match="categories="):
        from_lightgbm(fitted)
    found = scores(from_lightgbm(fitted, categories=rows), rows.astype(int))
    np.testing.assert_allclose(found, scores(fitted, rows), atol=1e-6)


def test_a_large_mean_does_not_swamp_the_trees():
    fitted = lightgbm.LGBMRegressor(**SMALL).fit(X, 1e9 + SIGNAL * 1000)
    np.testing.assert_allclose(from_lightgbm(fitted).predict(X), fitted.predict(X), rtol=0, atol=0.01)


def test_an_init_score_is_a_prior_and_is_missed_when_it_is_not_given(caplog):
    margin = X["plain number"] - 1
    fitted = fitted_on(X, SIGNAL, init_score=margin)
    expected = expit(margin + fitted.predict(X, raw_score=True))
    for prior, column in ((Prior(margin="old"), margin), (Prior(column="old"), expit(margin))):
        np.testing.assert_allclose(
            scores(from_lightgbm(fitted, prior), X.assign(old=column))[:, 1], expected, atol=1e-6
        )
    with pytest.raises(InputError, match="missing"):
        from_lightgbm(fitted, Prior(column="old")).predict(X.assign(old=np.nan))
    from_lightgbm(fitted_on(X, SIGNAL))
    assert "init_score" not in caplog.text
    from_lightgbm(fitted)
    assert "init_score" in caplog.text


def test_an_exposure_multiplies_the_prediction_however_it_was_trained():
    years = np.linspace(0.1, 2, len(X))
    for fit in ({"init_score": np.log(years)}, {"sample_weight": years}):
        fitted = fitted_on(X, SIGNAL, "poisson", **fit)
        found = from_lightgbm(fitted, Prior(exposure="years")).predict(X.assign(years=years))
        np.testing.assert_allclose(found, fitted.predict(X) * years, rtol=1e-5)


def test_it_stops_at_the_best_round_as_lightgbm_does():
    params = {"objective": "binary", "verbose": -1, "learning_rate": 1, "early_stopping_round": 5}
    rows = lightgbm.Dataset(X[:300], BAD[:300])
    booster = lightgbm.train(
        params, rows, valid_sets=[rows.create_valid(X[300:], BAD[300:])], keep_training_booster=True
    )
    assert booster.best_iteration < booster.current_iteration()
    for rounds, theirs in ((None, None), ("all", -1)):
        found = scores(from_lightgbm(booster, rounds=rounds), X)[:, 1]
        np.testing.assert_allclose(found, booster.predict(X, num_iteration=theirs), atol=1e-6)


@pytest.mark.parametrize(
    ("params", "name"),
    [
        ({"objective": "quantile"}, "quantile"),
        ({"objective": "multiclassova", "num_class": 2}, "multiclassova"),
        ({"objective": lambda y, raw: (raw - y, np.ones(len(y)))}, "custom"),
        ({"reg_sqrt": True}, "reg_sqrt"),
        ({"linear_tree": True}, "linear_tree"),
        ({"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}, "rf"),
    ],
)
def test_anything_else_is_refused_by_name(params, name):
    with pytest.raises(InputError, match=name):
        from_lightgbm(lightgbm.LGBMRegressor(**SMALL, **params).fit(X[["gaps", "count"]], BAD))


@pytest.mark.parametrize(
    "weighting", [{"is_unbalance": True}, {"scale_pos_weight": 9}, {"class_weight": "balanced"}]
)
def test_a_reweighted_model_decides_only_once_it_is_calibrated(weighting):
    fitted = lightgbm.LGBMClassifier(**SMALL, **weighting).fit(X[:300], BAD[:300])
    model = from_lightgbm(fitted, costs={"pass": {1: 1}, "stop": {0: 1}})
    with pytest.raises(InputError, match=next(iter(weighting))):
        model.decide(X)
    leaves = model.apply(X)
    assert model.calibrate(X[300:], BAD[300:]).decide(X[300:]).p_1.mean() == pytest.approx(
        BAD[300:].mean(), abs=0.02
    )
    np.testing.assert_array_equal(model.apply(X), leaves)


def test_an_imported_model_exports_to_xgboost():
    fitted = fitted_on(X, SIGNAL, "several")
    model, edges = from_lightgbm(fitted), edges_of(fitted, X)
    np.testing.assert_allclose(
        model.to_xgboost().inplace_predict(model.transform(edges)), scores(fitted, edges), atol=1e-5
    )
    assert isinstance(model.to_xgboost(), xgboost.Booster)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted = fitted_on(X, SIGNAL)
    fitted.booster_.save_model("model.txt")
    X.assign(outcome=np.where(BAD, "bad", "good"), y=BAD).to_parquet("rows.parquet")
    return fitted


def test_its_file_is_scored_with_neither_library(saved):
    without = (
        "import sys, gpuprior.cli.commands as c; sys.modules.update(lightgbm=None, xgboost=None); c.main()"
    )
    subprocess.run(
        [sys.executable, "-c", without, "score", "model.txt", "rows.parquet", "--out", "out.parquet"],
        check=True,
    )
    np.testing.assert_allclose(pd.read_parquet("out.parquet").p_1, scores(saved, X)[:, 1], atol=1e-6)


def test_its_file_is_evaluated_as_it_is_or_imported_with_classes_and_costs(saved):
    expected = pytest.approx(log_loss(BAD, scores(saved, X)), rel=1e-5)
    assert (
        json.loads(succeed("evaluate", "model.txt", "rows.parquet", "--target", "y", "--json").out)[
            "log_loss"
        ]
        == expected
    )
    Path("costs.toml").write_text("[costs.lend]\nbad = 3\n[costs.decline]\ngood = 1\n")
    succeed(
        "import",
        "model.txt",
        "--out",
        "m",
        "--classes",
        "good,bad",
        "--costs",
        "costs.toml",
        "--target",
        "outcome",
    )
    assert json.loads(succeed("evaluate", "m", "rows.parquet", "--json").out)["log_loss"] == expected
    succeed("score", "m", "rows.parquet", "--out", "out.parquet")
    np.testing.assert_array_equal(
        pd.read_parquet("out.parquet").decision == "decline", scores(saved, X)[:, 1] > 0.25
    )


def test_a_file_from_windows_is_read_and_one_cut_short_is_refused(saved):
    whole = Path("model.txt").read_bytes()
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n"))
    np.testing.assert_allclose(scores(from_lightgbm("windows.txt"), X), scores(saved, X), atol=1e-6)
    for size in (100, len(whole) // 2, whole.index(b"parameters:"), len(whole) - 9):
        Path("short.txt").write_bytes(whole[:size])
        assert "truncated" in refusal("inspect", "short.txt")


def test_a_column_of_other_categories_is_a_broken_feed(saved):

    X.assign(text=X.text.astype(str) + "!", grade=5).to_parquet("other.parquet")
    assert run("score", "model.txt", "other.parquet", "--out", "out.parquet").code == 3


def test_flags_and_integer_categories_are_read_from_csv_without_being_told(tmp_path):
    flag = pd.array(np.where(X.gaps.isna(), None, X.gaps > 0), "boolean")
    rows = pd.DataFrame(
        {
            "one": 1,
            "flag": flag,
            "term": pd.Categorical(np.where(X.zeros > 0, 36, 60)),
            "kind": pd.Categorical(X["count"] > 0),
        }
    )
    fitted = fitted_on(rows, SIGNAL)
    fitted.booster_.save_model(tmp_path / "model.txt")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    succeed("score", tmp_path / "model.txt", tmp_path / "rows.csv", "--out", tmp_path / "out.csv")
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").p_1, scores(fitted, rows)[:, 1], atol=1e-6)
