"""Drift, and feeds that have broken."""

import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from loans import COSTS, QUICK, loans, refusal, run, split, succeed

import gpuprior
from gpuprior import Prior, PriorClassifier, PriorRegressor, Rule

X, y = split(loans(5000))
NEW, NEW_Y = split(loans(5000, seed=1))
MODEL = PriorClassifier(prior=Prior(column="last_year"), costs=COSTS, positive="bad", **QUICK).fit(X, y)
SCORE = ["score", "loans.gpuprior", "rows.csv", "--out"]


def psi(then, now):
    """The textbook's: training's deciles or categories, with the missing as one more bin."""
    if then.dtype.kind in "fi":
        edges = [-np.inf, *np.unique(then.quantile(np.arange(1, 10) / 10)), np.inf]
        then, now = (pd.cut(own, edges, labels=False).fillna(-1) for own in (then, now))
    then, now = (own.value_counts(normalize=True) for own in (then, now))
    return ((now - then) * np.log(now / then)).sum()


def test_psi_is_the_textbooks_in_scoring_and_in_evaluation(tmp_path, device):
    moved = NEW.assign(
        income=NEW.income / 2 - 0.2, age=NEW.age - 4, amount=NEW.amount * 1.1, last_year=NEW.last_year**1.3
    )
    moved = moved.assign(area=moved.area.mask(moved.index % 3 == 0, "north"), outcome=NEW_Y)
    MODEL.save(tmp_path / "model")
    moved.to_parquet(tmp_path / "rows.parquet", row_group_size=1000)
    succeed(
        "score", tmp_path / "model", tmp_path / "rows.parquet", "--out", tmp_path / "out", "--device", device
    )
    scores = (pd.Series(MODEL.predict_proba(own)[:, 0]) for own in (X, moved))
    expected = {name: psi(X[name], moved[name]) for name in X} | {"(score)": psi(*scores)}
    for found in (json.loads((tmp_path / "out/_summary.json").read_text()), MODEL.evaluate(moved, NEW_Y)):
        assert {name: own["psi"] for name, own in found["columns"].items()} == pytest.approx(
            expected, rel=0.02, abs=1e-3
        )
        assert found["verdicts"]["shift"]["good"] is False
        assert 'Column "income" has shifted: its PSI is' in found["verdicts"]["shift"]["text"]


@pytest.mark.parametrize(("rows", "good"), [(5000, True), (150, True), (25, None)])
def test_rows_like_the_training_ones_raise_no_alarm(rows, good):
    for start in range(0, 5000, max(rows, 250)):
        assert (
            MODEL.evaluate(NEW[start : start + rows], NEW_Y[start : start + rows])["verdicts"]["shift"][
                "good"
            ]
            is good
        )


def test_the_population_is_not_a_shift_from_a_sample_of_its_negatives():
    kept = (y == "bad") | (np.arange(len(y)) % 8 == 0)
    model = PriorClassifier(prior=Prior(negative_rate=1 / 8), positive="bad", **QUICK).fit(X[kept], y[kept])
    assert max(own["psi"] for own in model.evaluate(NEW, NEW_Y)["columns"].values()) < 0.05


@pytest.mark.parametrize(("days", "good"), [(400, True), (-400, False)])
def test_a_date_may_move_forward(days, good):
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(5000) % 365, "D")
    model = PriorClassifier(**QUICK).fit(X.assign(opened=dates), y)
    found = model.evaluate(NEW.assign(opened=dates + pd.Timedelta(days=days)), NEW_Y)
    assert (found["verdicts"]["shift"]["good"], found["columns"]["opened"]["psi"] > 1) == (good, True)


def test_a_released_model_says_that_it_cannot_check():
    kept = Path(__file__).parent / "kept/format-1"
    rows = pd.read_parquet(kept / "rows.parquet")
    found = gpuprior.load(kept / "costs.gpuprior").evaluate(rows, np.resize(["good", "bad"], len(rows)))
    assert (found["verdicts"]["shift"]["good"], found["columns"]["age"]["psi"]) == (None, None)
    assert "not checked" in found["verdicts"]["shift"]["text"]


BREAKS = [("last_year", 0), ("last_year", np.nan), ("amount", 0), ("income", np.nan), ("area", "east")]


@pytest.mark.parametrize("out", ["scores.csv", "scores"])
@pytest.mark.parametrize(("column", "value"), BREAKS)
def test_a_broken_feed_stops_scoring_until_it_is_allowed(workspace, column, value, out):
    loans(200, seed=2).assign(**{column: value}).to_csv("rows.csv", index=False)
    outcome = run(*SCORE, out)
    assert (outcome.code, f"pass --allow {column}." in outcome.err) == (3, True)
    assert not any(
        Path(name).exists() for name in ("scores.csv", "scores.csv.summary.json", "scores/_SUCCESS")
    )
    assert not list(Path().glob("scores/*.parquet"))
    assert run(*SCORE, out, "--allow", "age").code == 3
    succeed(*SCORE, out, "--allow", column.upper())
    assert len(pd.read_csv(out) if out.endswith("csv") else pd.read_parquet(out)) == 200


@pytest.mark.parametrize(("column", "value"), BREAKS)
def test_python_only_warns_and_a_few_rows_pass(workspace, caplog, column, value):
    with caplog.at_level(logging.WARNING):
        MODEL.decide(NEW)
        assert "broken" not in caplog.text
        assert len(MODEL.decide(pd.concat([NEW] * 4).assign(**{column: value}))) == 20_000
    assert f'broken feed: column "{column}"' in caplog.text
    loans(5, seed=2).assign(**{column: value}).to_csv("rows.csv", index=False)
    succeed(*SCORE, "scores.csv")


def test_a_column_that_only_a_rule_reads_can_break_too(workspace):
    prior = Prior(rules=[Rule({"area": "NA"}, {"bad": 0.7})])
    PriorClassifier(prior=prior, features=["age", "income"], **QUICK).fit(X, y).save("loans.gpuprior")
    NEW.assign(area=None).to_csv("rows.csv", index=False)
    assert '"area" meets the same prior rule, or none' in run(*SCORE, "scores.csv").err


def test_one_exposure_a_constant_prior_and_an_unused_column_are_not_breaks(workspace):
    rows = X.assign(years=X.amount / 200, flat=0.3, unused=1.0)
    model = PriorRegressor(task="count", prior=Prior(exposure="years", column="flat"), **QUICK)
    model.fit(rows, np.random.default_rng(0).poisson(rows.years)).save("loans.gpuprior")
    rows.assign(years=1.0).to_csv("rows.csv", index=False)
    succeed(*SCORE, "quotes.csv", "--fail-on", "shift")
    for absurd in (0, 365):
        rows.assign(years=absurd).to_csv("rows.csv", index=False)
        assert 'Column "years" has shifted' in run(*SCORE, "quotes.csv", "--overwrite").err
    rows.assign(unused=np.nan).to_csv("rows.csv", index=False)
    succeed(*SCORE, "scores.csv")
    assert run(*SCORE, "scores.csv", "--overwrite", "--fail-on", "shift").code == 3
    assert 'Did you mean "years"' in refusal(*SCORE, "other.csv", "--allow", "yeers")


def test_a_mostly_zero_column_can_change_its_units():
    gain = X.amount * (X.index % 10 == 0)
    model = PriorClassifier(**QUICK).fit(X.assign(gain=gain), y)
    for scale, shifted in ((1, False), (1e-3, True)):
        assert (
            "psi" in model.evaluate(X.assign(gain=gain * scale), y)["columns"]["gain"]["shifted"]
        ) == shifted


def test_calibrating_on_a_broken_feed_stops_a_command_and_warns_in_python(workspace, caplog):
    gpuprior.load("loans.gpuprior").calibrate(NEW.assign(income=np.nan), NEW_Y)
    assert 'broken feed: column "income"' in caplog.text
    loans(1000, seed=2).assign(income=np.nan).to_csv("rows.csv", index=False)
    command = ["calibrate", "loans.gpuprior", "rows.csv", "--out", "later.gpuprior"]
    assert (run(*command).code, Path("later.gpuprior").exists()) == (3, False)
    succeed(*command, "--allow", "income")
