"""To and from stock XGBoost."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from loans import QUICK, loans, refusal, split, succeed
from sklearn.metrics import log_loss

import gpuprior
from gpuprior import InputError, Prior, PriorClassifier, PriorRegressor, from_xgboost

X, y = split(loans())
NUMBERS = X.drop(columns="area").to_numpy(np.float32)
BAD = (y == "bad").to_numpy(int)


@pytest.mark.parametrize(
    "params",
    [
        {"objective": "binary:logistic"},
        {"objective": "binary:logistic", "booster": "dart", "rate_drop": 0.3},
        {"objective": "binary:logistic", "num_parallel_tree": 3, "subsample": 0.7},
        {"objective": "multi:softprob", "num_class": 2},
        {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2},
        {"objective": "reg:squarederror"},
        {"objective": "count:poisson"},
        {"objective": "reg:gamma"},
        {"objective": "reg:tweedie", "tweedie_variance_power": 1.2},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*dart")
def test_an_imported_booster_scores_as_it_did(params, tmp_path):
    target = BAD + (params.get("num_class") == 3) * (X.age > 50) + (params["objective"] == "reg:gamma")
    booster = xgboost.train(params, xgboost.DMatrix(NUMBERS, target), 8)
    from_xgboost(booster).save(tmp_path / "model")
    model, expected = gpuprior.load(tmp_path / "model"), booster.predict(xgboost.DMatrix(NUMBERS))
    found = model.predict_proba(NUMBERS) if hasattr(model, "classes_") else model.predict(NUMBERS)
    np.testing.assert_allclose(
        found[:, 1] if found.ndim > expected.ndim else found, expected, rtol=2e-5, atol=1e-6
    )
    np.testing.assert_array_equal(
        model.apply(NUMBERS), booster.predict(xgboost.DMatrix(NUMBERS), pred_leaf=True)
    )


@pytest.mark.parametrize("one_hot", [1, 100])
def test_an_imported_booster_keeps_its_categories_and_its_best_round(one_hot):
    frame = X.assign(area=X.area.astype("category"), decade=(X.age // 10).astype("category"))
    fitted = xgboost.XGBClassifier(
        enable_categorical=True, max_cat_to_onehot=one_hot, early_stopping_rounds=5
    )
    fitted.fit(frame[:1000], BAD[:1000], eval_set=[(frame[1000:], BAD[1000:])], verbose=False)
    plain = X.assign(decade=X.age // 10)
    np.testing.assert_allclose(
        from_xgboost(fitted).predict_proba(plain[plain.columns[::-1]]), fitted.predict_proba(frame), atol=1e-6
    )


def test_an_imported_booster_takes_its_margin_by_name_or_by_position():
    margin = X.last_year.to_numpy() - 1
    booster = xgboost.train(
        {"objective": "binary:logistic"}, xgboost.DMatrix(NUMBERS, BAD, base_margin=margin), 5
    )
    expected = booster.inplace_predict(NUMBERS, base_margin=margin)
    by_place = from_xgboost(booster, Prior(margin=0)).predict_proba(np.column_stack([margin, NUMBERS]))
    by_name = from_xgboost(booster, Prior(margin="m")).predict_proba(
        pd.DataFrame(NUMBERS, columns=list("abcd")).assign(m=margin)
    )
    np.testing.assert_allclose([by_place[:, 1], by_name[:, 1]], [expected, expected], atol=1e-6)


@pytest.mark.parametrize(
    ("params", "targets", "message"),
    [
        ({"objective": "rank:pairwise"}, 1, "rank:pairwise"),
        ({"booster": "gblinear"}, 1, "gblinear"),
        ({}, 2, "several targets"),
        (
            {"objective": "multi:softprob", "num_class": 2, "multi_strategy": "multi_output_tree"},
            1,
            "Vector leaves",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_an_unsupported_booster_is_refused_by_name(params, targets, message):
    booster = xgboost.train(params, xgboost.DMatrix(NUMBERS, np.tile(BAD[:, None], targets)), 2)
    with pytest.raises(InputError, match=message):
        from_xgboost(booster)


@pytest.mark.parametrize("prior", [None, Prior(margin="old")])
def test_calibrating_an_imported_booster_on_new_rows_lowers_its_loss(prior):
    def part(seed):
        rows, target = split(loans(3000, seed))
        return rows[["income", "age"]].assign(**{"old": rows.last_year} if prior else {}), (
            target == "bad"
        ).to_numpy(int)

    (rows, target), (new, new_target) = part(0), part(2)
    matrix = xgboost.DMatrix(rows[["income", "age"]], target, base_margin=rows.get("old"))
    model = from_xgboost(
        xgboost.train({"objective": "binary:logistic", "eta": 0.02, "max_depth": 3}, matrix, 10),
        prior,
        device="cpu",
    )
    before, leaves = log_loss(new_target, model.predict_proba(new)), model.apply(new)
    assert log_loss(new_target, model.calibrate(*part(1)).predict_proba(new)) < before - 0.03
    np.testing.assert_array_equal(model.apply(new), leaves)
    if prior:
        np.testing.assert_array_equal(model.base_margin(new), new.old)


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (PriorClassifier(prior=Prior(column="last_year"), positive="bad", densities={"age": "normal"}), y),
        (PriorClassifier(), y + (X.age > 50).astype(str)),
        (PriorRegressor(task="count", prior=Prior(exposure="amount")), BAD),
        (PriorRegressor(), X.amount * BAD),
    ],
)
def test_the_exported_booster_scores_as_the_model_does(model, target):
    model.set_params(**QUICK).fit(X, target)
    booster, matrix = model.to_xgboost(), model.transform(X)
    expected = model.predict_proba(X) if hasattr(model, "classes_") else model.predict(X)
    expected = expected[:, 0] if expected.shape[1:] == (2,) else expected
    given = xgboost.DMatrix(matrix, base_margin=model.base_margin(X))
    np.testing.assert_allclose(booster.predict(given), expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(booster.predict(given, pred_leaf=True), model.apply(X))
    if model.prior is None:
        np.testing.assert_allclose(booster.inplace_predict(matrix), expected, rtol=1e-4, atol=1e-4)


def test_export_writes_a_booster_and_all_that_is_needed_to_feed_it(workspace):
    assert "base_margin" in succeed("export", "loans.gpuprior", "--out", "stock.ubj").err
    beside = json.loads((workspace / "stock.gpuprior.json").read_text())
    columns = [
        X[own["name"]].map(own["levels"].index) if own["levels"] else X[own["name"]]
        for own in beside["features"]
    ]
    margin = beside["prior"]["intercept"][0] + beside["prior"]["slope"] * np.log(
        X.last_year / (1 - X.last_year)
    )
    found = xgboost.Booster(model_file="stock.ubj").inplace_predict(
        np.column_stack(columns), base_margin=margin.to_numpy()
    )
    np.testing.assert_allclose(found, gpuprior.load("loans.gpuprior").predict_proba(X)[:, 0], atol=1e-5)
    assert "exists already" in refusal("export", "loans.gpuprior", "--out", "stock.ubj")


def test_a_job_can_calibrate_an_existing_booster(workspace):
    rows, target = split(loans(seed=5))
    matrix = xgboost.DMatrix(rows[["income", "age"]], target == "bad")
    xgboost.train({"objective": "binary:logistic", "eta": 0.02}, matrix, 5).save_model("old.ubj")
    succeed("train", "job.toml", "--set", "model.booster=old.ubj")
    described = json.loads(succeed("inspect", "loans.gpuprior", "--json").out)
    assert (described["trees"], described["positive"]) == (5, "bad")
    assert described["held_out_loss"]["calibrated"] < described["held_out_loss"]["trees"] - 0.02
