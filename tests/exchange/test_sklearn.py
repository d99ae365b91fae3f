"""scikit-learn's boosted models, against scikit-learn. These fail if the histogram kind's insides change."""

import numpy as np
import pandas as pd
import pytest
from edges import edge_rows, scores, target_of, training_rows
from sklearn import ensemble
from sklearn.linear_model import LinearRegression

from gpuprior import InputError, from_sklearn

FEW = {"max_iter": 8, "min_samples_leaf": 3}
HISTOGRAM = {
    "binary": lambda: ensemble.HistGradientBoostingClassifier(**FEW),
    "several": lambda: ensemble.HistGradientBoostingClassifier(**FEW, early_stopping=True),
    "regression": lambda: ensemble.HistGradientBoostingRegressor(**FEW),
    "poisson": lambda: ensemble.HistGradientBoostingRegressor(**FEW, loss="poisson"),
    "gamma": lambda: ensemble.HistGradientBoostingRegressor(**FEW, loss="gamma"),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", HISTOGRAM)
def test_histogram_boosting_scores_every_row_as_it_did(kind, seed):
    rows, signal = training_rows(seed)
    rows = rows.assign(text=rows.text.mask(signal > 4)) if seed else rows.select_dtypes("number")
    fitted = HISTOGRAM[kind]().fit(rows, target_of(signal, kind))
    model = from_sklearn(fitted)
    assert len(model.model_.forest.codes) or not seed
    cuts = np.concatenate([tree.nodes["num_threshold"] for own in fitted._predictors for tree in own])
    edges = edge_rows(seed, rows, lambda name: cuts[(rows[name].min() <= cuts) & (cuts <= rows[name].max())])
    np.testing.assert_allclose(scores(model, edges), scores(fitted, edges), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("init", [None, "zero"])
@pytest.mark.parametrize("kind", ["binary", "several", "regression"])
def test_classic_boosting_sends_every_row_to_its_own_leaf(kind, init):
    rows, signal = training_rows(0)
    rows = rows.select_dtypes("number").fillna(0)
    estimator = (
        ensemble.GradientBoostingRegressor if kind == "regression" else ensemble.GradientBoostingClassifier
    )
    fitted = estimator(n_estimators=8, max_depth=5, init=init, random_state=0).fit(
        rows, target_of(signal, kind)
    )
    cuts = np.concatenate([tree.tree_.threshold for tree in fitted.estimators_.ravel()])
    edges = edge_rows(
        0, rows, lambda name: cuts[(rows[name].min() <= cuts) & (cuts <= rows[name].max())], missing=False
    )
    model = from_sklearn(fitted)
    np.testing.assert_array_equal(model.apply(edges), fitted.apply(edges.to_numpy()).reshape(len(edges), -1))
    np.testing.assert_allclose(scores(model, edges), scores(fitted, edges), rtol=1e-5, atol=1e-6)
    with pytest.raises(InputError, match="does not accept"):
        model.predict(edges.assign(gaps=np.nan))


def test_its_classes_keep_their_names():
    rows, signal = training_rows(0)
    fitted = HISTOGRAM["binary"]().fit(rows, np.where(signal > 2, "bad", "good"))
    np.testing.assert_array_equal(from_sklearn(fitted).predict(rows), fitted.predict(rows))


@pytest.mark.parametrize(
    ("estimator", "name"),
    [
        (ensemble.RandomForestRegressor(2), "RandomForestRegressor"),
        (ensemble.HistGradientBoostingRegressor(max_iter=2, loss="absolute_error"), "absolute_error"),
        (ensemble.GradientBoostingClassifier(n_estimators=2, loss="exponential"), "exponential"),
        (ensemble.GradientBoostingRegressor(n_estimators=2, init=LinearRegression()), "LinearRegression"),
    ],
)
def test_anything_else_is_refused_by_name(estimator, name):
    with pytest.raises(InputError, match=name):
        from_sklearn(estimator.fit(np.arange(20.0)[:, None], np.arange(20) % 2))


def test_a_split_of_the_missing_from_all_categories_exports_as_it_scores():
    rows = pd.DataFrame({"band": pd.cut(np.where(np.arange(300) % 3, np.arange(300), np.nan), 2)})
    fitted = HISTOGRAM["binary"]().fit(rows, rows.band.isna())
    model = from_sklearn(fitted)
    np.testing.assert_allclose(scores(model, rows), scores(fitted, rows), atol=1e-6)
    np.testing.assert_allclose(
        model.to_xgboost().inplace_predict(model.transform(rows)), scores(fitted, rows)[:, 1], atol=1e-6
    )
