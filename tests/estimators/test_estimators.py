import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from loans import COSTS, QUICK, loans, split
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpuprior
from gpuprior import Costs, InputError, Prior, PriorClassifier, PriorRegressor, Rule

X, y = split(loans())
NEW, NEW_Y = split(loans(1500, seed=1))


def lender(**options):
    return PriorClassifier(
        **{"prior": Prior(column="last_year"), "costs": Costs(COSTS), "positive": "bad", **QUICK} | options
    )


@pytest.fixture(scope="module")
def model():
    return lender(variants=4, variant_scale=0.1).fit(X, y)


def expected_failures(estimator):
    because_of_folds = not isinstance(estimator, gpuprior.DensityFeatures)
    return (
        {"check_sample_weight_equivalence_on_dense_data": "rows are dealt into folds"}
        if because_of_folds
        else {}
    )


@parametrize_with_checks(
    [
        PriorClassifier(**QUICK),
        PriorRegressor(**QUICK),
        gpuprior.DensityFeatures(),
        gpuprior.LeafCalibratedClassifier(
            ExtraTreesClassifier(5, max_depth=4, random_state=0), folds=3, device="cpu"
        ),
    ],
    expected_failed_checks=expected_failures,
)
def test_scikit_learns_checks_pass(estimator, check):
    check(estimator)


def test_a_prior_survives_pipelines_and_searches():
    keep_the_prior = make_column_transformer(
        (StandardScaler(), ["income"]), remainder="passthrough", verbose_feature_names_out=False
    )
    pipeline = make_pipeline(keep_the_prior.set_output(transform="pandas"), lender())
    with_prior = cross_val_score(pipeline, X, y, cv=3, scoring="neg_log_loss").mean()
    without = cross_val_score(
        lender(prior=None, drop=["last_year"]), X, y, cv=3, scoring="neg_log_loss"
    ).mean()
    assert with_prior > without + 0.03
    search = GridSearchCV(pipeline, {"priorclassifier__max_depth": [1, 2]}, cv=2, scoring="neg_log_loss").fit(
        X, y
    )
    assert search.best_estimator_[-1].inspect()["prior"]["column"] == ["last_year"]


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.table,
        lambda frame: frame.to_numpy(object),
        lambda frame: frame.astype({"area": "category"}),
    ],
)
def test_every_kind_of_table_scores_the_same(model, convert):
    np.testing.assert_array_equal(model.predict_proba(convert(NEW)), model.predict_proba(NEW))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table])
def test_every_kind_of_table_trains_the_same(model, convert):
    other = clone(model).fit(convert(X), convert(y.to_frame())["outcome"])
    np.testing.assert_array_equal(other.predict_proba(NEW), model.predict_proba(NEW))


def test_decide_returns_the_callers_kind_of_frame(model):
    shuffled = NEW.sample(50, random_state=0)
    decided = model.decide(shuffled)
    assert list(decided) == ["p_bad", "p_good", "prediction", "decision", "expected_cost"]
    assert decided.index.equals(shuffled.index)
    assert isinstance(model.decide(pl.from_pandas(shuffled)), pl.DataFrame)
    assert model.decide(shuffled.to_numpy(object)).to_pydict() == decided.to_dict("list")


def test_a_rows_result_is_the_same_to_the_bit_however_it_is_sent(model):
    many = split(loans(20_000, seed=2))[0]
    whole = model.decide(many)
    for rows in (many[7:8], many[100:131], many.sample(frac=1, random_state=0), many[many.columns[::-1]]):
        pd.testing.assert_frame_equal(model.decide(rows), whole.loc[rows.index], check_exact=True)
    for n_jobs in (1, 3):
        other = pickle.loads(pickle.dumps(model)).set_params(n_jobs=n_jobs)
        pd.testing.assert_frame_equal(other.decide(many), whole, check_exact=True)


def test_no_rows_give_empty_results(model):
    assert model.predict_proba(NEW[:0]).shape == (0, 2)
    assert model.decide(NEW[:0]).shape == (0, 5)


def test_predictions_keep_the_labels_type():
    for labels in ([3, 10], [False, True], [0.0, 1.0], ["007", "7"]):
        target = np.array(labels)[(y == "bad").to_numpy(int)]
        predicted = PriorClassifier(**QUICK).fit(X, target).predict(X)
        assert predicted.dtype.kind == target.dtype.kind
        assert set(predicted) == set(labels)


def test_a_bare_array_names_its_prior_and_costs_by_position():
    numeric = X.drop(columns="area")
    named = lender(costs=Costs({"approve": {"bad": "amount", "good": -20}, "reject": {}})).fit(numeric, y)
    bare = lender(
        prior=Prior(column=2), costs=Costs({"approve": {"bad": "3", "good": -20}, "reject": {}})
    ).fit(numeric.to_numpy(), y)
    assert bare.decide(numeric.to_numpy()).to_pydict() == named.decide(numeric).to_dict("list")
    with pytest.raises(InputError, match="has 3 features, but gpuprior is expecting 4"):
        bare.predict(numeric.to_numpy()[:, :3])


def test_a_frame_with_numbered_columns_is_matched_by_those_numbers():
    numbered = pd.DataFrame(X.drop(columns="area").to_numpy())
    for trained_on in (numbered, numbered[[2, 0, 3, 1]]):
        fitted = PriorClassifier(**QUICK).fit(trained_on, y)
        np.testing.assert_array_equal(
            fitted.predict_proba(numbered[[1, 3, 2, 0]]), fitted.predict_proba(numbered)
        )


def test_weights_are_relative_and_shift_the_probabilities():
    weight = np.where(y == "bad", 3.0, 1.0)
    heavy = lender().fit(X, y, sample_weight=weight).predict_proba(X)
    np.testing.assert_allclose(
        lender().fit(X, y, sample_weight=weight / weight.sum()).predict_proba(X), heavy, atol=1e-4
    )
    assert np.average(heavy[:, 0], weights=weight) == pytest.approx(
        np.average(y == "bad", weights=weight), abs=0.02
    )


def test_near_copies_of_a_row_in_one_group_do_not_fool_early_stopping():
    copies, options = np.repeat(np.arange(300), 5), {"n_estimators": 150, "max_depth": 6}
    rows = X.iloc[copies].assign(income=lambda own: own.income + np.arange(1500) * 1e-6)
    leaky = lender(**options).fit(rows, y.iloc[copies])
    grouped = lender(**options).fit(rows, y.iloc[copies], groups=copies)
    assert max(grouped.inspect()["rounds"]) < min(leaky.inspect()["rounds"]) / 2
    assert log_loss(NEW_Y, grouped.predict_proba(NEW)) < log_loss(NEW_Y, leaky.predict_proba(NEW))


def test_validation_rows_take_the_place_of_folds():
    lender().fit(X, y, validation=(NEW.assign(income=np.inf), NEW_Y))
    fitted = lender(variants=0).fit(X, y, validation=(NEW, NEW_Y))
    described = fitted.inspect()
    assert (len(described["rounds"]), described["training_rows"]) == (1, len(X))
    assert described["held_out_loss"]["calibrated"] == pytest.approx(
        log_loss(NEW_Y, fitted.predict_proba(NEW)), abs=1e-6
    )


def test_without_stopping_or_calibration_one_forest_has_the_exact_rounds():
    assert lender(early_stopping=False, calibration="none").fit(X, y).apply(X).shape == (len(X), 25)


def test_a_clone_of_a_loaded_model_trains_the_same_model(tmp_path):
    rules = [Rule({"area": "NA", "age": {"below": 40}}, {"bad": 0.7}, 5)]
    for fitted in (
        lender().fit(X, y),
        lender(prior=Prior(rules=rules), densities={"age": "normal"}).fit(X, y),
    ):
        fitted.save(tmp_path / "model")
        loaded = gpuprior.load(tmp_path / "model", device="cpu")
        pd.testing.assert_frame_equal(loaded.decide(NEW), fitted.decide(NEW), check_exact=True)
        pd.testing.assert_frame_equal(clone(loaded).fit(X, y).decide(NEW), fitted.decide(NEW))


def test_monotone_constraints_survive_calibration():
    fitted = lender(xgb_params={"monotone_constraints": {"age": -1}}, n_estimators=5).fit(X, y)
    by_age = [fitted.predict_margin(NEW.assign(age=age)) for age in range(18, 80, 3)]
    assert np.diff(by_age, axis=0).max() <= 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"xgb_params": {"min_child_wieght": 3}},
            'Unknown XGBoost parameter "min_child_wieght". Did you mean "min_child_weight"',
        ),
        ({"xgb_params": {"scale_pos_weight": 3}}, "Costs do its job"),
        ({"xgb_params": {"subsample": 7}}, "XGBoost refuses xgb_params: .*subsample"),
        ({"xgb_params": {"booster": "gblinear"}}, "only .gbtree. is supported"),
        ({"max_depth": -1}, "max_depth is -1"),
        ({"folds": "many"}, "folds is 'many', but should be 'auto' or a valid integer"),
        ({"variants": 10**6}, "less than or equal to 1000"),
        ({"task": "count"}, "cannot do the task"),
        ({"device": "gpu"}, 'Unknown device "gpu"'),
        ({"drop": ["agee"]}, 'Did you mean "age"'),
        ({"positive": "worse"}, 'Unknown class "worse"'),
    ],
)
def test_a_bad_setting_is_explained(options, message):
    with pytest.raises(InputError, match=message):
        lender(**options).fit(X, y)


@pytest.mark.skipif(gpuprior.runtime.device.gpu_fault() is None, reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    "options", [{"device": "cuda"}, {"device": "auto", "xgb_params": {"tree_method": "gpu_hist"}}]
)
def test_asking_for_an_absent_gpu_never_runs_on_the_cpu(options):
    with pytest.raises(InputError, match="needs a usable GPU"):
        lender(**options).fit(X, y)


def test_a_sparse_matrix_is_refused_since_its_zeros_are_ambiguous():
    with pytest.raises(InputError, match="sparse"):
        PriorClassifier().fit(scipy.sparse.eye(30, format="csr"), np.arange(30) % 2)


def test_the_cost_sensitive_wrapper_decides_from_any_probabilities():
    numeric = X[["age", "last_year", "amount"]]
    wrapped = gpuprior.CostSensitiveClassifier(LogisticRegression(), Costs(COSTS), variants=0).fit(numeric, y)
    bad = (
        LogisticRegression()
        .fit(numeric[["age", "last_year"]], y)
        .predict_proba(numeric[["age", "last_year"]])[:, 0]
    )
    expected = np.array([bad * numeric.amount - 20 * (1 - bad), 0 * bad, 5 * bad - 8 * (1 - bad)])
    np.testing.assert_array_equal(wrapped.predict(numeric), np.array(list(COSTS))[expected.argmin(axis=0)])
    np.testing.assert_allclose(
        wrapped.decide(numeric[numeric.columns[::-1]]).expected_cost, expected.min(axis=0)
    )


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.DataFrame, np.ndarray.tolist])
def test_the_wrappers_take_any_kind_of_table(convert):
    numbers = X[["age", "last_year"]].to_numpy()
    trees = gpuprior.LeafCalibratedClassifier(
        ExtraTreesClassifier(5, max_depth=3, random_state=0), device="cpu"
    )
    wrapped = gpuprior.CostSensitiveClassifier(trees, {"bad": {"good": 1}, "good": {"bad": 2}}, 2, 0.3)
    expected = wrapped.fit(numbers, y).predict_proba(numbers)
    np.testing.assert_allclose(wrapped.fit(convert(numbers), y).predict_proba(convert(numbers)), expected)


def test_the_wrappers_automatic_variants_soften_an_overconfident_model():
    columns, costs = ["age", "last_year"], {"bad": {"good": 1}, "good": {"bad": 5}}
    tree = DecisionTreeClassifier(random_state=0)
    wrapped = gpuprior.CostSensitiveClassifier(tree, costs).fit(X[columns], y)
    assert wrapped.variant_scale_ >= 0.5
    assert (
        log_loss(NEW_Y, wrapped.predict_proba(NEW[columns]))
        < log_loss(NEW_Y, tree.fit(X[columns], y).predict_proba(NEW[columns])) / 3
    )
