"""Contributions and reasons, through the estimators and the command line."""

from copy import copy
from pathlib import Path

import dask.dataframe as dd
import lightgbm
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xgboost
from loans import COSTS, QUICK, loans, refusal, split, succeed
from scipy.special import logit, softmax

import gpuprior
from gpuprior import InputError, Prior, PriorClassifier, PriorRegressor, Reasons

X, y = split(loans())
NEW, BAD = split(loans(200, seed=1))[0], (y == "bad").to_numpy(int)
EVERYTHING = {
    "prior": Prior(column="last_year"),
    "positive": "bad",
    "densities": {"age": "normal"},
    "costs": COSTS,
}


@pytest.fixture(scope="module")
def model():
    return PriorClassifier(**QUICK, **EVERYTHING, variants=4, variant_scale=0.3).fit(X, y)


def total(found):
    return found.base + found.values.sum(axis=1)


def test_contributions_are_xgboosts_with_the_prior_and_the_variants_as_terms(model, device):
    found = copy(model).set_params(device=device).explain(NEW)
    assert found.names == ["income", "age", "area", "prior", "variants"]
    np.testing.assert_allclose(total(found), logit(model.predict_proba(NEW)[:, 0]), atol=1e-5)
    theirs = model.to_xgboost().predict(xgboost.DMatrix(model.transform(NEW)), pred_contribs=True)
    theirs[:, 1] += theirs[:, 3:5].sum(axis=1)
    np.testing.assert_allclose(found.values[:, :3], theirs[:, :3], atol=1e-5)
    np.testing.assert_allclose(
        found.values[:, 3], model.base_margin(NEW) - model.base_margin(X).mean(), atol=1e-5
    )
    assert abs(found.values[:, 4]).max() > 0.01


def test_against_reference_rows_their_own_contributions_average_zero(model):
    reference = X[X.age > 60]
    assert model.explain(NEW, reference).base == pytest.approx(model.predict_margin(reference).mean())
    np.testing.assert_allclose(model.explain(reference, reference).values[:, :4].mean(axis=0), 0, atol=1e-5)
    np.testing.assert_allclose(total(model.explain(NEW, reference)), total(model.explain(NEW)), atol=1e-5)
    assert model.decide(NEW[:1], reasons=2, reference=NEW[:1]).reason_1.isna().all()
    with pytest.raises(InputError, match="no rows"):
        model.explain(NEW, X[:0])


def test_several_classes_add_up_and_are_explained_by_the_predicted_one():
    model = PriorClassifier(**QUICK, variants=2, variant_scale=0.5).fit(X, y + (X.age > 50).astype(str))
    found, table = model.explain(NEW), model.decide(NEW, reasons=1, contributions=True)
    assert found.values.shape == (200, 6, 4)
    np.testing.assert_allclose(softmax(total(found), axis=1), model.predict_proba(NEW), atol=1e-5)
    own = found.values[np.arange(200), :, np.searchsorted(model.classes_, table.prediction)]
    np.testing.assert_array_equal(table[[f"contribution_{name}" for name in found.names]], own)
    np.testing.assert_array_equal(table.reason_1_effect, own[:, :5].max(axis=1))
    assert "margin of" in found.plot(3).axes[0].get_xlabel()


@pytest.mark.parametrize(
    ("task", "link"), [("regression", np.asarray), ("count", np.log), ("tweedie", np.log)]
)
def test_a_regression_adds_up_on_its_link_scale(task, link):
    prior = None if task == "regression" else Prior(exposure="amount")
    model = PriorRegressor(**QUICK, task=task, prior=prior).fit(X, BAD)
    np.testing.assert_allclose(total(model.explain(NEW)), link(model.predict(NEW)), atol=1e-5)


def test_an_imported_lightgbm_model_has_lightgbms_own_contributions():
    rows = X.astype({"area": "category"})
    fitted = lightgbm.LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1).fit(rows, BAD)
    found = gpuprior.from_lightgbm(fitted).explain(rows)
    np.testing.assert_allclose(
        np.c_[found.values, [found.base] * len(X)], fitted.predict(rows, pred_contrib=True), atol=1e-5
    )


def test_reasons_are_the_largest_pushes_in_the_users_words_and_only_where_wanted(model, device):
    asked = Reasons(4, {"History": ["prior", "area"]}, only=["reject", "review"])
    table = copy(model).set_params(device=device).decide(NEW, reasons=asked)
    effects = pd.DataFrame(model.explain(NEW).values[:, :4], columns=["income", "age", "area", "History"])
    effects["History"] += effects.pop("area")
    assert 0 < (table.decision == "approve").sum() < 200
    for (_, row), (_, own) in zip(table.iterrows(), effects.iterrows(), strict=True):
        pushes = own[(own > 0) & (row.decision != "approve")].sort_values(ascending=False)
        assert row.filter(regex=r"reason_\d$").dropna().tolist() == list(pushes.index)
        np.testing.assert_allclose(row.filter(like="_effect").dropna().astype(float), pushes, atol=1e-5)


def test_reasons_never_guess_the_positive_class():
    model = PriorClassifier(**QUICK).fit(X, y)
    with pytest.raises(InputError, match="could be either"):
        model.decide(NEW, reasons=1)
    risky = NEW[:1].assign(income=-3)
    assert model.decide(risky, reasons=Reasons(1, positive="bad")).reason_1[0] == "income"
    assert "income" not in model.decide(risky, reasons=Reasons(5, positive="good")).iloc[0].tolist()


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"groups": {"a": ["incme"]}}, 'Did you mean "income"'),
        ({"groups": {"a": ["age"], "b": ["age"]}}, "twice"),
        ({"groups": {"age": ["income"]}}, "named like a feature"),
        ({"groups": {"a": "age"}}, "take lists"),
        ({"only": ["decline"]}, "no decision here"),
        ({"count": -1}, "whole number"),
    ],
)
def test_unsound_reasons_are_refused(model, asked, message):
    with pytest.raises(InputError, match=message):
        model.decide(NEW, reasons=Reasons(**asked))


def test_a_feature_may_be_called_prior_or_base():
    rows = X.rename(columns={"age": "prior", "income": "base"})
    model = PriorClassifier(**QUICK, prior=Prior(column="last_year"), positive="bad").fit(rows, y)
    table = model.decide(rows, contributions=True).filter(like="contribution_")
    np.testing.assert_allclose(table.sum(axis=1), model.predict_margin(rows), atol=1e-5)


def test_a_dask_frame_is_explained_lazily_and_alike(model):
    lazy = dd.from_pandas(NEW, npartitions=3)
    np.testing.assert_array_equal(model.explain(lazy, X).values.compute(), model.explain(NEW, X).values)
    pd.testing.assert_frame_equal(model.decide(lazy, reasons=2).compute(), model.decide(NEW, reasons=2))


def test_one_rows_plot_names_its_values(model):
    labels = [own.get_text() for own in model.explain(NEW).plot(0).axes[0].get_yticklabels()]
    assert f"age = {NEW.age[0]}" in labels


def test_a_jobs_reasons_are_stored_and_files_get_what_python_does(workspace):
    wording = '=HYPERLINK("x")'
    Path("job.toml").write_text(
        Path("job.toml").read_text() + f"[reasons]\ncount = 2\n[reasons.groups]\n'{wording}' = ['income']"
    )
    succeed("train", "job.toml")
    succeed(
        "score", "loans.gpuprior", "new.csv", "--out", "parts", "--contributions", "--reference", "train.csv"
    )
    rows = split(loans(300, seed=1))[0]
    expected = gpuprior.load("loans.gpuprior").decide(rows, contributions=True, reference=X)
    found = pq.read_table("parts")
    pd.testing.assert_frame_equal(found.to_pandas(), expected)
    assert found["reason_2_effect"].null_count == found["reason_2"].null_count > 0
    assert "another reference" in refusal(
        "score", "loans.gpuprior", "new.csv", "--out", "parts", "--contributions"
    )

    succeed("score", "loans.gpuprior", "new.csv", "--out", "out.csv", "--reasons", 1)
    assert f"'{wording}" in set(pd.read_csv("out.csv").reason_1)
    succeed("score", "loans.gpuprior", "new.csv", "--out", "none.csv", "--reasons", 0)
    assert "reason_1" not in pd.read_csv("none.csv")
    assert "would overwrite" in refusal(
        "score", "loans.gpuprior", "new.csv", "--out", "train.csv", "--reference", "train.csv", "--overwrite"
    )


def test_what_matters_most_is_the_mean_size_of_each_contribution(model):
    sizes = abs(model.explain(X).values[:, :4]).mean(axis=0)
    assert model.evaluate(X, y).importance == pytest.approx(
        dict(zip(["income", "age", "area", "prior"], sizes, strict=True))
    )
