"""Ways in which training could give a bad model and call it a success."""

import logging
import multiprocessing
import unicodedata
from pathlib import Path

import dask
import dask.dataframe as dd
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from loans import QUICK, loans, refusal, run, split, succeed
from scipy.special import expit, logit
from sklearn.base import clone
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_selection import RFE
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, mean_tweedie_deviance
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline

import gpuprior
from gpuprior import (
    CostSensitiveClassifier,
    InputError,
    LeafCalibratedClassifier,
    Prior,
    PriorClassifier,
    PriorRegressor,
    Rule,
)

CPU = {"device": "cpu", "learning_rate": 0.1}


def events(rows, seed, columns=6, intercept=-1.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(rows, columns)).round(3)).add_prefix("x")
    return X, (rng.random(rows) < expit(intercept + X.x0 - 0.5 * X.x1)).astype(int)


def policies(rows, seed):
    """Few claims, of skewed sizes, with many short exposures."""
    rng = np.random.default_rng(seed)
    X = (
        pd.DataFrame(rng.normal(size=(rows, 4)))
        .add_prefix("x")
        .assign(years=rng.beta(0.6, 0.9, rows).clip(0.003))
    )
    rate = 0.15 * np.exp(0.6 * X.x0)
    claims = rng.poisson(rate * X.years)
    return X, pd.Series(rng.gamma(claims * 0.7, 2000 / 0.7)), rate * X.years * 2000


def claimed(model):
    return list(model.inspect()["held_out_loss"].values())[-1]


@pytest.mark.parametrize("task", ["tweedie", "gamma"])
def test_an_exposure_gives_the_model_of_the_rate_weighted_by_exposure(task):
    X, y, _ = policies(30_000, 0)
    X, y = (X[y > 0], y[y > 0]) if task == "gamma" else (X, y)
    options = {"task": task, "calibration": "none", "xgb_params": {"subsample": 1}, **CPU}
    offset = PriorRegressor(prior=Prior(exposure="years"), **options).fit(X, y)
    rate = PriorRegressor(drop=["years"], **options).fit(X, y / X.years, sample_weight=X.years)
    assert np.abs(offset.predict(X) / (rate.predict(X) * X.years) - 1).mean() < 0.01
    assert offset.set_params(calibration="leaves").fit(X, y).predict(X).sum() == pytest.approx(
        y.sum(), rel=0.03
    )


@pytest.mark.parametrize("copies", ["every row twice", "positives ten times"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_copies_of_rows_teach_no_more_than_the_rows(copies, wrapped):
    (X, y), (new, new_y) = events(1500, 0), events(20_000, 1)
    times, new_times = ((2 + 0 * own) if "twice" in copies else 1 + 9 * own for own in (y, new_y))
    trees = LeafCalibratedClassifier(ExtraTreesClassifier(30, random_state=0), device="cpu")
    model, at = trees if wrapped else PriorClassifier(**CPU), np.repeat(np.arange(len(y)), times)
    single = log_loss(
        new_y, clone(model).fit(X, y, sample_weight=times).predict_proba(new), sample_weight=new_times
    )
    found = log_loss(new_y, model.fit(X.iloc[at], y.iloc[at]).predict_proba(new), sample_weight=new_times)
    assert found < 1.06 * single
    assert wrapped or claimed(model) == pytest.approx(found, rel=0.1)


@pytest.mark.parametrize(
    ("kinds", "columns", "noisy"), [(8, 3, True), (60, 12, True), (60, 12, False), (1500, 12, True)]
)
def test_tables_of_few_distinct_rows_are_still_learnt(kinds, columns, noisy):
    rng = np.random.default_rng(0)
    distinct, chance = rng.normal(size=(kinds, columns)), expit(rng.normal(0, 2, kinds))
    chance, at = chance if noisy else chance.round().clip(1e-9, 1 - 1e-9), rng.integers(kinds, size=20_000)
    y = rng.random(len(at)) < chance[at]
    model = PriorClassifier(**CPU, n_estimators=200, folds=2).fit(distinct[at[:10_000]], y[:10_000])
    base, best = (log_loss(y[10_000:], p) for p in (np.full(10_000, y.mean()), chance[at[10_000:]]))
    assert log_loss(y[10_000:], model.predict_proba(distinct[at[10_000:]])) < base - 0.5 * (base - best)


def test_calibration_on_few_effective_rows_does_no_harm():
    (new, new_y), ratios = events(20_000, 99), []
    for seed in range(8):
        (X, y), weight = events(3000, seed), np.exp(3 * np.random.default_rng(seed).normal(size=3000))
        models = (PriorClassifier(**CPU, calibration=own).fit(X, y, weight) for own in ("leaves", "none"))
        calibrated, plain = (log_loss(new_y, own.predict_proba(new)) for own in models)
        ratios.append(calibrated / plain)
    assert np.mean(ratios) < 1.005
    assert max(ratios) < 1.05


@pytest.mark.parametrize("task", ["regression", "gamma"])
def test_calibration_does_not_follow_one_wild_target(task):
    ratios = []
    for seed in range(4):
        X, rng = events(3000, seed)[0], np.random.default_rng(seed)
        truth = np.exp(0.5 * X.x0)
        y = truth * rng.gamma(4, 1 / 4, len(X))
        y[7] = 3000
        models = (PriorRegressor(task=task, calibration=own, **CPU).fit(X, y) for own in ("leaves", "none"))
        calibrated, plain = (
            mean_tweedie_deviance(truth.drop(7), own.predict(X.drop(7)), power=2 * (task == "gamma"))
            for own in models
        )
        ratios.append(calibrated / plain)
    assert max(ratios) < 1.1


class Sampled:
    """A model trained on a twentieth of the negatives, and later rows of both kinds."""

    def __init__(self, rate=0.05):
        self.rate, self.whole = rate, events(30_000, 1, intercept=-4)
        self.sample = self.thinned(*events(60_000, 2, intercept=-4))
        self.training = self.thinned(*events(60_000, 0, intercept=-4))
        self.model = PriorClassifier(prior=Prior(negative_rate=rate), **QUICK).fit(*self.training)

    def thinned(self, X, y):
        kept = (y == 1) | (np.random.default_rng(0).random(len(y)) < self.rate)
        return X[kept], y[kept]


@pytest.mark.parametrize("said", [False, True])
@pytest.mark.parametrize("kind", ["whole", "sample"])
def test_sampled_and_whole_rows_are_told_apart_wherever_they_are_used(kind, said):
    data = Sampled()
    rows, sampled, (X, y) = getattr(data, kind), kind == "sample" if said else None, data.whole
    options = {"sampled": sampled} if said else {}
    found = data.model.evaluate(*rows, **options)
    assert found["observed_over_expected"] == pytest.approx(1, abs=0.12)
    assert found["log_loss"] == pytest.approx(log_loss(y, data.model.predict_proba(X)), rel=0.12)
    validated = clone(data.model).fit(
        *data.training, validation=rows, **{f"validation_{key}": sampled for key in options}
    )
    for model in (validated, data.model.calibrate(*rows, **options)):
        assert model.predict_proba(X)[:, 1].mean() == pytest.approx(y.mean(), rel=0.12)
        assert claimed(model) == pytest.approx(found["log_loss"], rel=0.12)


def test_where_the_two_readings_are_close_the_user_must_say(workspace):
    data = Sampled(rate=0.6)
    for call in (
        data.model.evaluate,
        data.model.calibrate,
        lambda *rows: data.model.fit(*data.training, validation=rows),
    ):
        with pytest.raises(InputError, match=r"negative_rate = 0\.6.*Say which"):
            call(*data.whole)
    job = ["run", "job.toml", "--set", "prior.negative_rate=0.5", "--set", "data.test=new.csv"]
    assert "data.test_sampled" in refusal(*job)
    ratios = [
        float(succeed(*command).out.partition("observed over expected")[2].split()[0])
        for command in (
            [*job, "--set", "data.test_sampled=true"],
            ["evaluate", "loans.gpuprior", "new.csv", "--sampled"],
            ["evaluate", "loans.gpuprior", "new.csv", "--not-sampled"],
        )
    ]
    assert ratios[0] == ratios[1] < 0.85 * ratios[2]


def test_calibrating_keeps_the_history_and_adds_to_it(tmp_path):
    model = PriorClassifier(**QUICK).tune(*events(1000, 0), {"max_depth": [1, 2]}, repeats=2)
    before = model.inspect()
    model.calibrate(*events(400, 1)).calibrate(*events(500, 2)).save(tmp_path / "model")
    after = gpuprior.load(tmp_path / "model").inspect()
    assert all(after[key] == before[key] for key in ("training_rows", "rounds", "held_out_loss", "tuning"))
    assert [own["rows"] for own in after["recalibrations"]] == [400, 500]


def worst_fall(model, X, column):
    """The most by which the positive class's probability drops as the column rises."""
    at = list(model.classes_).index(model.inspect()["positive"])
    return -np.diff(
        [model.predict_proba(X.assign(**{column: own}))[:, at] for own in np.linspace(-3, 3, 40)], axis=0
    ).min()


@pytest.mark.parametrize(
    "constraint", [{"x2": 1}, {4: 1}, (0, 0, 0, 0, 1, 0, 0, 0), "(0,0,0,0,1,0,0,0)"], ids=str
)
def test_a_monotone_constraint_holds_in_the_probability_through_saving_and_calibrating(constraint, tmp_path):
    (X, y), (new, new_y) = (events(1500, seed) for seed in (0, 1))
    X, new = (
        pd.concat([pd.DataFrame({"id": range(1500), "empty": np.nan}), own], axis=1) for own in (X, new)
    )
    y, new_y = (np.where(own ^ (abs(rows.x2) < 0.5), "a", "b") for own, rows in ((y, X), (new_y, new)))
    model = PriorClassifier(
        **QUICK, positive="a", variants=4, xgb_params={"monotone_constraints": constraint}
    ).fit(X, y)
    model.save(tmp_path / "model")
    loaded = gpuprior.load(tmp_path / "model", device="cpu")
    for own in (model, clone(loaded).fit(X, y), loaded.set_params(xgb_params=None).calibrate(new, new_y)):
        assert worst_fall(own, new[:100], "x2") < 1e-6


@pytest.mark.parametrize(
    ("options", "constraint", "message"),
    [
        ({"positive": None}, {"age": 1}, "Set positive"),
        ({"densities": {"age": "normal"}}, {"age": 1}, "has a density"),
        ({"prior": Prior(rules=[Rule({"age": {"max": 30}}, 0.5)])}, {"age": 1}, "read by the prior"),
        ({}, {"area": 1}, "is categorical"),
        ({}, [1, 0], "lists 2 directions"),
        ({}, {"age": 2}, "1, -1 or 0"),
        ({"drop": ["income"]}, {1: 1}, "age or area"),
        ({"drop": ["income"]}, {"income": 1}, "not a feature"),
    ],
)
def test_a_monotone_constraint_that_could_fail_is_refused(options, constraint, message):
    model = PriorClassifier(
        **QUICK | {"positive": "bad"} | options, xgb_params={"monotone_constraints": constraint}
    )
    with pytest.raises(InputError, match=message):
        model.fit(*split(loans(300)))


@pytest.mark.parametrize("through_a_file", [False, True])
def test_an_imported_boosters_constraints_survive_calibration(through_a_file):
    (X, y), (new, new_y) = (events(3000, seed) for seed in (0, 1))
    y, new_y = y ^ (abs(X.x2) < 0.7), new_y ^ (abs(new.x2) < 0.7)
    fitted = xgboost.XGBClassifier(n_estimators=30, max_depth=4, monotone_constraints={"x2": 1}).fit(X, y)
    booster = xgboost.Booster(model_file=fitted.get_booster().save_raw()) if through_a_file else fitted
    assert (
        worst_fall(gpuprior.from_xgboost(booster, device="cpu").calibrate(new, new_y), new[:100], "x2") < 1e-6
    )


@pytest.mark.parametrize("form", ["csv", "persisted csv", "parquet"])
def test_dask_rows_pair_by_position(tmp_path, form):
    X, _ = events(3000, 0)
    for at in range(6):
        part = X.assign(y=X.x0 > 0)[at::6]
        part.to_parquet(tmp_path / f"{at}.parquet") if form == "parquet" else part.to_csv(
            tmp_path / f"{at}.csv", index=False
        )
    lazy = (dd.read_parquet if form == "parquet" else dd.read_csv)(f"{tmp_path}/*")
    rows, labels = lazy[list(X)], lazy.y
    rows, labels = dask.persist(rows, labels) if "persisted" in form else (rows, labels)
    assert PriorClassifier(**QUICK).fit(rows, labels).inspect()["held_out_loss"]["calibrated"] < 0.05
    for other in (
        labels.repartition(npartitions=2),
        labels[labels],
        labels.map_partitions(lambda own: own[::-1]),
    ):
        with pytest.raises(InputError, match="Take them all from one frame"):
            PriorClassifier(**QUICK).fit(rows, other)


def test_tuning_chooses_on_the_validation_rows(workspace):
    reversed_ = loans(1000, seed=3)
    reversed_.assign(income=-reversed_.income, age=98 - reversed_.age).to_csv("later.csv", index=False)
    job = ["tune", "job.toml", "--set", "tune.grid.n_estimators=[1,30]", "--set", "tune.repeats=2"]
    chosen = []
    for more in ([], ["--set", "data.validation=later.csv"]):
        succeed(*job, *more)
        chosen += [row for row in gpuprior.load("loans.gpuprior").tuning_ if row["best"]]
    assert [row["settings"]["n_estimators"] for row in chosen] == [30, 1]
    assert 0.005 < chosen[1]["standard_error"] < 0.03


def test_a_grid_has_a_limit():
    with pytest.raises(InputError, match=r"1,331 cells\. The limit is 1,000"):
        PriorClassifier().tune(*events(100, 0), dict.fromkeys(["max_depth", "gamma", "lambda"], range(1, 12)))


@pytest.mark.parametrize(
    ("task", "metric"), [("regression", "rmsle"), ("regression", "mape"), ("gamma", "mae")]
)
def test_an_eval_metric_sees_the_target(task, metric):
    X = events(3000, 0)[0]
    y = 50 * np.exp(0.3 * X.x0 + np.random.default_rng(1).normal(0, 0.05, len(X)))
    model = PriorRegressor(
        task=task, **CPU, calibration="none", folds=1, xgb_params={"eval_metric": metric}
    ).fit(X, y)
    assert model.score(X, y) > 0.9


def levels_of(model):
    return {own["name"]: own["levels"] for own in model.inspect()["features"]}


def test_the_schema_does_not_depend_on_the_batches(tmp_path, monkeypatch):
    rng, rows = np.random.default_rng(0), 300_000
    few = np.arange(rows) // 10_000
    table = pd.DataFrame(
        {
            "merchant": pd.Series(rng.integers(50_000, size=rows)).map("m{}".format),
            "note": pd.Series(rng.permutation(rows)).map("n{}".format),
            "grade": np.where(rng.random(rows) < 0.1, "withheld", few.astype(str)),
            "size": rng.choice([1e10, 2.5], rows, p=[1 - 1e-5, 1e-5]),
            "y": rng.integers(2, size=rows),
        }
    ).drop(columns="grade")
    table.to_parquet(tmp_path / "rows.parquet", row_group_size=20_000)
    options = {"n_estimators": 1, "calibration": "none", "early_stopping": False}
    in_memory = PriorClassifier(**options, categorical=["size"], device="cpu").fit(
        table.drop(columns="y"), table.y
    )
    (tmp_path / "job.toml").write_text(
        'data = { train = "rows.parquet", target = "y", categorical = ["size"] }\n'
        'model = { path = "model", n_estimators = 1, calibration = "none", early_stopping = false }'
    )
    monkeypatch.setattr("gpuprior.data.levels.LABELS_AT_ONCE", 20_000, raising=False)
    succeed("train", tmp_path / "job.toml")
    assert levels_of(gpuprior.load(tmp_path / "model")) == levels_of(in_memory)
    counts = table.merchant.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    assert levels_of(in_memory) == {"merchant": sorted(counts.index[:1024]), "size": ["10000000000", "2.5"]}


def test_codes_that_spell_one_number_stay_distinct():
    codes = ["250", "250.0", "250.00", "038.0", "38.0", "V10"]
    X = pd.DataFrame({"code": codes * 100})
    model = PriorRegressor(**QUICK, categorical=["code"]).fit(X, np.arange(600) % 6)
    assert levels_of(model) == {"code": sorted(codes)}
    np.testing.assert_allclose(model.predict(X[:6]), range(6), atol=0.1)


def test_a_label_is_one_class_in_any_unicode_form():
    X, y = events(300, 0)
    labels = np.where(y, "défaut", "payé").astype(object)
    labels[5] = unicodedata.normalize("NFD", labels[5])
    assert PriorClassifier(**QUICK).fit(X, labels).classes_.tolist() == ["défaut", "payé"]


@pytest.mark.parametrize(
    ("slip", "rows"), [("good.", 1), ("good.", 3), ("god", 1), ("godo", 1), ("bad\u200b", 2), ("bsd", 1)]
)
def test_a_slip_in_the_target_names_its_row(slip, rows):
    X, y = split(loans(300))
    with pytest.raises(InputError, match=r"row 42: .*looks like a slip"):
        PriorClassifier(**QUICK).fit(X, y.mask(y.index.isin(range(41, 41 + rows)), slip))


@pytest.mark.parametrize(
    "labels", [("class_1", "class_2", "class_3"), ("A", "B", "C"), ("cat", "dog", "horse")]
)
def test_a_rare_class_is_not_a_slip(labels):
    X, y = events(300, 0)
    assert len(PriorClassifier(**QUICK).fit(X, np.array(labels)[y.mask(y.index == 0, 2)]).classes_) == 3


def test_the_order_of_the_columns_does_not_matter():
    X, y = split(loans())
    X = X.assign(a=X.age % 2, b=X.age // 2 % 2)
    model = PriorClassifier(**QUICK, variants=4, densities={"age": "normal", "income": "normal"})
    found = (
        clone(model).set_params(densities={"income": "normal", "age": "normal"}).fit(X[X.columns[::-1]], y)
    )
    np.testing.assert_array_equal(found.predict_proba(X), model.fit(X, y).predict_proba(X))


@pytest.mark.parametrize("kind", ["in order", "shuffled", "with gaps", "a sample, shuffled"])
def test_a_serial_number_under_any_name_is_left_out(kind, caplog):
    X, y = events(2000, 0)
    rng, by_label = np.random.default_rng(0), np.argsort(y.to_numpy(), kind="stable")
    serial = rng.integers(1, 10**6, 2000).cumsum() if kind == "with gaps" else np.arange(2000) + 10_000
    X, y = X.iloc[by_label].assign(customer_no=serial, cents=rng.integers(10**7, size=2000)), y.iloc[by_label]
    at = rng.permutation(2000)[: 1000 if "sample" in kind else 2000] if "shuffled" in kind else slice(None)
    with caplog.at_level(logging.WARNING):
        names = list(levels_of(PriorClassifier(**QUICK).fit(X.iloc[at], y.iloc[at])))
    assert ("customer_no" in names, "cents" in names, '"customer_no"' in caplog.text) == (False, True, True)


@pytest.mark.parametrize("form", ["frame", "array", "csv"])
def test_codes_too_long_for_a_float_are_categories(form, tmp_path, monkeypatch):
    kind = np.random.default_rng(0).integers(4, size=2000)
    X, y = pd.DataFrame({"product": 920_000_000_000_000_000 + kind}), kind % 2
    if form == "csv":
        monkeypatch.chdir(tmp_path)
        X.assign(y=y).to_csv("a.csv", index=False)
        Path("job.toml").write_text('data = { train = "a.csv", target = "y" }\nmodel = { path = "model" }')
        succeed("train", "job.toml")
        model = gpuprior.load("model")
    else:
        model = PriorClassifier(**QUICK).fit(X := X.to_numpy() if form == "array" else X, y)
    np.testing.assert_array_equal(model.predict(X).astype(int), y)


@pytest.mark.parametrize("unit", [1e-20, 1e-5, 1e20])
@pytest.mark.parametrize("task", ["regression", "count", "gamma", "tweedie"])
def test_a_target_is_learnt_in_any_unit(task, unit):
    X, rng = events(2000, 0)[0], np.random.default_rng(0)
    mean = np.exp(0.5 * X.x0)
    y = rng.gamma(4, mean / 4) if task == "gamma" else rng.poisson(mean)
    found = PriorRegressor(task=task, **QUICK).fit(X, y * unit).predict(X) / unit
    assert np.corrcoef(found, mean)[0, 1] > 0.9
    assert found.mean() == pytest.approx(y.mean(), rel=0.05)


@pytest.mark.parametrize(
    "prior",
    [
        Prior(column="chance"),
        Prior(margin="odds"),
        Prior(negative_rate=0.1),
        Prior(rules=[Rule({"x0": {"min": 0}}, 0.8, np.inf)]),
    ],
    ids=["column", "margin", "negative_rate", "rule"],
)
def test_cross_val_predict_never_turns_the_positive_class_round(prior):
    X, y = events(2000, 0)
    X = X.assign(chance=expit(X.x0 - 1), odds=X.x0 - 1)
    model = PriorClassifier(prior=prior, features=["x1"], **QUICK)
    expected = cross_val_predict(model, X, y, cv=2, method="predict_proba")[:, 1]
    try:
        found = cross_val_predict(model.set_params(positive=1), X, 2 - y, cv=2, method="predict_proba")[:, 0]
    except InputError as error:
        found = str(error)
    assert "give y as 0 and 1" in found if isinstance(found, str) else np.abs(found - expected).mean() < 0.02


def test_importances_line_up_with_the_columns_given():
    X, y = events(2000, 0)
    X = X.assign(id=range(2000), chance=0.3, unused=1.0)[["id", "chance", "unused", "x3", "x2", "x1", "x0"]]
    model = PriorClassifier(
        **QUICK, prior=Prior(column="chance"), drop=["unused"], densities={"x0": "normal"}
    ).fit(X, y)
    importance = pd.Series(model.feature_importances_, model.feature_names_in_)
    assert (importance.sum(), importance[:3].sum()) == pytest.approx((1, 0))
    assert importance.nlargest(2).index.tolist() == ["x0", "x1"]
    chosen = RFE(PriorClassifier(**QUICK, drop=[0]), n_features_to_select=4, step=3).fit(X.to_numpy(), y)
    assert chosen.support_[-2:].all()


def test_a_pipeline_can_ask_for_frames():
    X, y = split(loans(300))
    pipeline = make_pipeline(
        PriorClassifier(**QUICK, drop=["amount"], densities={"age": "normal"})
    ).set_output(transform="pandas")
    found = pipeline.fit(X, y).transform(X)
    assert list(found) == ["income", "age", "area", "last_year", "age_density_bad", "age_density_good"]


def test_a_calibrated_lightgbm_takes_columns_by_name():
    X, y = events(600, 0)
    model = LeafCalibratedClassifier(lightgbm.LGBMClassifier(n_estimators=10, verbose=-1), folds=2).fit(X, y)
    np.testing.assert_array_equal(
        model.predict_proba(X[X.columns[::-1]].assign(more=1)), model.predict_proba(X)
    )


def test_the_score_of_decisions_is_their_mean_cost_negated():
    X, y = events(600, 0)
    X = X.assign(loss=np.arange(600) % 7 + 1.0)
    model = CostSensitiveClassifier(
        LogisticRegression(), {"pass": {1: "loss"}, "stop": {0: 1}}, variants=0
    ).fit(X, y)
    costs = np.where(model.predict(X) == "pass", y * X.loss, 1 - y)
    assert model.score(X, y, X.loss) == pytest.approx(-np.average(costs, weights=X.loss))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("folds", [1, 2])
def test_fitting_in_a_forked_child_does_not_hang(folds):
    X, y = events(20_000, 0)
    xgboost.XGBClassifier(n_estimators=2, n_jobs=2).fit(X, y)
    model = PriorClassifier(**QUICK, folds=folds, n_jobs=2, xgb_params={"gamma": 1})
    child = multiprocessing.get_context("fork").Process(target=model.fit(X, y).fit, args=(X, y))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_model_worse_than_its_prior_is_not_saved(workspace):
    Path("loans.gpuprior").unlink()
    reversed_ = loans(1000, seed=3)
    reversed_.assign(income=-reversed_.income).to_csv("later.csv", index=False)
    changes = ["data.validation=later.csv", "model.calibration=none", "model.early_stopping=false"]
    outcome = run("train", "job.toml", *(word for change in changes for word in ("--set", change)))
    assert (outcome.code, "worse than its prior alone" in outcome.err) == (3, True)
    assert not Path("loans.gpuprior").exists()


def test_a_margin_of_the_other_class_is_refused():
    X, y = events(1000, 0)
    with pytest.raises(InputError, match='seems to speak of "0"'):
        PriorClassifier(**QUICK, prior=Prior(margin="odds")).fit(X.assign(odds=logit(expit(1 - X.x0))), y)


@pytest.mark.parametrize(("task", "times"), [("regression", 5), ("count", 4), ("regression", 25)])
def test_copies_of_rows_of_common_values_teach_no_more_than_the_rows(task, times):
    rng, size = np.random.default_rng(0), 1000
    X = pd.DataFrame(rng.geometric(0.5, (11 * size, 7)), columns=list("abcdefg"))
    X["years"], counted = rng.uniform(0.2, 1, len(X)), task == "count"
    y = rng.poisson(X.years * X.a / 2) if counted else X.a.to_numpy() + rng.normal(0, 3, len(X))
    model = PriorRegressor(
        task=task, features=list("abcdefg"), prior=Prior(exposure="years") if counted else None, **CPU
    ).set_params(n_estimators=150, learning_rate=0.2)
    single, copied = (
        model.fit(X.iloc[at], y[at]).evaluate(X[size:], y[size:])["deviance"]
        for at in (np.arange(size), np.repeat(np.arange(size), times))
    )
    assert copied < 1.06 * single


def test_an_eval_metric_must_suit_the_task():
    X, y = events(200, 0)
    with pytest.raises(InputError, match="XGBoost refuses"):
        PriorClassifier(xgb_params={"eval_metric": "mlogloss"}, **CPU).fit(X, y)
    with pytest.raises(InputError, match='"auc" is for classification'):
        PriorRegressor(xgb_params={"eval_metric": "auc"}, **CPU).fit(X, 1.5 * y)


@pytest.mark.parametrize("heavy", [1, 12, 90])
def test_weights_that_mark_a_missing_value_are_refused(heavy):
    (X, y), weight = events(2000, 0), np.random.default_rng(0).uniform(1, 5, 2000)
    fitted = PriorClassifier(**CPU).fit(X, y, weight)
    weight[:heavy] = 999_999
    for call in (PriorClassifier(**CPU).fit, fitted.calibrate, fitted.evaluate):
        with pytest.raises(InputError, match=rf"{heavy} of the 2,000 rows.*999,999.*of all the weight"):
            call(X, y, sample_weight=weight)


@pytest.mark.parametrize(("heavy", "mark"), [(1, 999), (1, 99_999), (300, 999)])
def test_exposures_that_mark_a_missing_value_are_refused_but_a_fleet_is_not(heavy, mark):
    X, rng = events(4000, 0)[0].assign(years=0.5), np.random.default_rng(0)
    model = PriorRegressor(task="count", prior=Prior(exposure="years"), **CPU)
    y = rng.poisson(0.3 * X.years)
    X.loc[: heavy - 1, "years"] = mark
    model.fit(X, rng.poisson(0.3 * X.years))
    assert model.predict(X[heavy:]).mean() == pytest.approx(0.15, rel=0.1)
    for call in (model.evaluate, model.fit):
        with pytest.raises(InputError, match=rf'{heavy} of the 4,000 rows.*"years".*of all the exposure'):
            call(X, y)


@pytest.mark.parametrize("kind", ["balanced", "favoured", "by rank", "two sources"])
def test_uneven_weights_that_are_meant_are_taken(kind):
    X, y = events(2000, 0, intercept=-7)
    weight = {
        "balanced": 1 / np.where(y, y.mean(), 1 - y.mean()),
        "favoured": np.where(y, 10_000, 1),
        "by rank": np.arange(1, 2001) ** -1.5,
        "two sources": np.where(np.arange(2000) < 90, 1, 0.002),
    }[kind]
    assert np.sort(weight)[-100:].sum() > 0.45 * weight.sum()
    assert PriorClassifier(**CPU).fit(X, y, weight).model_.history.rows == 2000


def test_periods_are_times_whatever_their_frequency(tmp_path):
    months = pd.Series(pd.period_range("2020-01", periods=24, freq="M").repeat(40))
    model = PriorRegressor(**CPU).fit(pd.DataFrame({"when": months}), np.arange(960) // 40 * 1.0)
    expected = model.predict(pd.DataFrame({"when": months}))
    assert np.ptp(expected) > 20
    for same in (months.dt.asfreq("D", how="start"), months.dt.to_timestamp()):
        np.testing.assert_array_equal(model.predict(pd.DataFrame({"when": same})), expected)
    model.save(tmp_path / "m")
    pd.DataFrame({"when": months.dt.asfreq("D", how="start")}).to_parquet(tmp_path / "a.parquet")
    succeed("score", tmp_path / "m", tmp_path / "a.parquet", "--out", tmp_path / "b.parquet")
    np.testing.assert_array_equal(pd.read_parquet(tmp_path / "b.parquet").prediction, expected)


def test_tuning_judges_each_count_of_darts_trees_as_it_would_be_grown():
    X, options = events(1500, 0)[0], {**CPU, "early_stopping": False, "calibration": "none"}
    y, options["xgb_params"] = X.x0 + X.x1**2, {"booster": "dart", "rate_drop": 0.2}
    given = {"X": X[:1000], "y": y[:1000], "validation": (X[1000:], y[1000:])}
    few = PriorRegressor(**options).tune(**given, grid={"n_estimators": [10, 60]}).tuning_[0]
    errors = PriorRegressor(**options, n_estimators=10).fit(**given).predict(X[1000:]) - y[1000:]
    assert few["mean"] == pytest.approx(np.sqrt((errors**2).mean()), rel=1e-5)


def test_a_ranking_metric_draws_no_false_warning(capfd):
    PriorClassifier(**CPU, xgb_params={"eval_metric": "auc"}).fit(*events(500, 0))
    assert "only positive or negative" not in capfd.readouterr().err


def test_bins_from_a_sample_keep_a_rare_flag_and_a_rare_category(monkeypatch):
    monkeypatch.setattr("gpuprior.train.matrices.BINNED_ROWS", 100)
    monkeypatch.setattr("gpuprior.train.matrices.BINNED_SHARE", 0)
    X, rows = events(20_000, 0)[0], np.arange(20_000)
    X["flag"], X["kind"], X["empty"] = rows < 20, np.where(rows >= 19_980, "rare", "common"), np.nan
    X["flag"] = X.flag.astype(float)
    y = X.x0 + 30 * X.flag - 30 * (X.kind == "rare")
    for folds in (1, 5):
        found = PriorRegressor(**CPU, folds=folds, features=list(X)).fit(X, y).predict(X)
        assert (found[:20].mean(), found[-20:].mean()) == pytest.approx((30, -30), abs=3)


@pytest.mark.parametrize("options", [{}, {"folds": 1, "xgb_params": {"eval_metric": "auc"}}])
def test_the_model_does_not_depend_on_the_blocks_in_which_rows_are_copied(monkeypatch, options):
    X, y = events(20_000, 0)
    whole = PriorClassifier(**CPU, **options).fit(X, y).predict_proba(X)
    monkeypatch.setattr("gpuprior.train.picked.BLOCK_CELLS", 7000)
    np.testing.assert_array_equal(PriorClassifier(**CPU, **options).fit(X, y).predict_proba(X), whole)


@pytest.mark.parametrize("params", [{}, {"num_parallel_tree": 2}])
@pytest.mark.parametrize("classes", [2, 3])
def test_early_stopping_ends_where_xgboosts_own_predictions_are_best(monkeypatch, classes, params):
    X, rng, boosters, train = events(3000, 0)[0], np.random.default_rng(0), [], xgboost.Booster.update
    y = np.digitize(X.x0 + rng.normal(size=3000), [0.3, 1.2][: classes - 1])
    monkeypatch.setattr(xgboost.Booster, "update", lambda *a, **k: boosters.append(a[0]) or train(*a, **k))
    model = PriorClassifier(device="cpu", calibration="none", xgb_params=params)
    model.fit(X[:2000], y[:2000], validation=(X[2000:], y[2000:]))
    booster, held = boosters[-1], X[2000:].to_numpy()[:, model.model_.canonical_order]
    losses = {
        end: log_loss(y[2000:], booster.inplace_predict(held, iteration_range=(0, end)))
        for end in range(1, booster.num_boosted_rounds() + 1, 5)
    }
    best = min(losses, key=losses.get)
    assert booster.num_boosted_rounds() == best + 30
    assert log_loss(y[2000:], model.predict_proba(X[2000:])) == pytest.approx(losses[best], rel=1e-5)
