"""What a validator files: ranking metrics, bands, segments, and the comparison with an incumbent."""

import json
import re
from html import unescape
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from loans import COSTS, QUICK, loans, refusal, run, split, succeed
from scipy import stats
from sklearn import metrics

import gpuprior
from gpuprior import InputError, Prior, PriorClassifier, PriorRegressor

X, y = split(loans(3000))
NEW, NEW_Y = split(loans(6000, seed=1))
NEW = NEW.assign(opened=pd.Timestamp("2024-11-20") + pd.to_timedelta(np.arange(6000) % 70, "D"))
BAD, WEIGHT = (NEW_Y == "bad").to_numpy(), 1.0 + np.arange(6000) % 5
MODEL = PriorClassifier(
    prior=Prior(column="last_year"), costs=COSTS, positive="bad", variants=0, **QUICK
).fit(X, y)
P = MODEL.predict_proba(NEW)[:, 0]


def cost_of(p):
    """Each row's action and its cost, by hand."""
    expected = np.array([p * NEW.amount - 20 * (1 - p), 0 * p, 5 * p - 8 * (1 - p)])
    paid = np.array([np.where(BAD, NEW.amount, -20), 0 * p, np.where(BAD, 5, -8)])
    return np.array(list(COSTS))[expected.argmin(axis=0)], paid[expected.argmin(axis=0), np.arange(len(p))]


def test_ranking_metrics_and_bands_agree_with_scikit_learn_scipy_and_pandas(device):
    found = gpuprior.PriorClassifier(device=device)._holding(MODEL.model_).evaluate(NEW, NEW_Y)
    assert found["gini"] == pytest.approx(2 * metrics.roc_auc_score(BAD, P) - 1, abs=1e-4)
    assert found["ks"] == pytest.approx(stats.ks_2samp(P[BAD], P[~BAD]).statistic, abs=3e-4)
    assert found["average_precision"] == pytest.approx(metrics.average_precision_score(BAD, P), abs=1e-4)
    bands = pd.DataFrame({"predicted": P, "observed": BAD}).groupby(pd.qcut(P, 10), observed=True).mean()
    np.testing.assert_allclose(pd.DataFrame(found["bands"])[list(bands)], bands, atol=3e-3)
    assert sum(band["rows"] for band in found["bands"]) == len(NEW)
    weighted = MODEL.evaluate(NEW, NEW_Y, WEIGHT)["average_precision"]
    assert weighted == pytest.approx(metrics.average_precision_score(BAD, P, sample_weight=WEIGHT), abs=1e-4)


def test_segments_agree_with_pandas_whether_from_a_frame_dask_or_csv(tmp_path, device):
    MODEL.save(tmp_path / "model")
    rows, by = (
        NEW.assign(outcome=NEW_Y, w=WEIGHT * (NEW.age > 19), odd=NEW.age % 2),
        ["area", "opened", "income", "odd"],
    )
    rows.to_csv(tmp_path / "rows.csv", index=False)
    lazy, options = dd.from_pandas(rows, 4), [word for name in by for word in ("--by", name)]
    command = [
        "evaluate",
        tmp_path / "model",
        tmp_path / "rows.csv",
        "--json",
        "--weight",
        "w",
        "--device",
        device,
    ]
    for found in (
        MODEL.evaluate(rows, NEW_Y, rows.w, by=by)["by"],
        MODEL.evaluate(lazy, lazy.outcome, lazy.w, by=by)["by"],
        json.loads(succeed(*command, *options).out)["by"],
    ):
        assert (list(found["opened"]), list(found["odd"])) == (["2024-11", "2024-12", "2025-01"], ["0", "1"])
        deciles = pd.qcut(rows.income, 10, labels=False).fillna(10)
        for name, key in {
            "area": rows.area,
            "opened": rows.opened.dt.to_period("M"),
            "income": deciles,
        }.items():
            groups = rows.assign(p=P, bad=BAD)[rows.w > 0].groupby(key)
            for own, (_, part) in zip(found[name].values(), groups, strict=True):
                assert own["rows"] == len(part)
                assert own["log_loss"] == pytest.approx(
                    metrics.log_loss(part.bad, part.p, sample_weight=part.w), rel=1e-5
                )
                assert own["auc"] == pytest.approx(
                    metrics.roc_auc_score(part.bad, part.p, sample_weight=part.w), abs=5e-4
                )
        assert list(found["income"])[-1] == "(missing)"


def test_a_column_of_too_many_values_is_refused():
    with pytest.raises(InputError, match='"name" has more than 300 values'):
        MODEL.evaluate(NEW.assign(name=NEW.index.map("n{}".format)), NEW_Y, by=["name"])


@pytest.mark.parametrize("given_as", ["model", "column", "array"])
def test_an_incumbent_is_compared_row_by_row(given_as, device):
    old = PriorClassifier(features=["age"], positive="good", **QUICK).fit(X, y)
    theirs = old.predict_proba(NEW)[:, 0]
    against = {"model": old, "column": "old", "array": theirs}[given_as]
    result = (
        PriorClassifier(device=device)
        ._holding(MODEL.model_)
        .evaluate(NEW.assign(old=theirs), NEW_Y, against=against)
    )
    found, ((mine, my_cost), (other, other_cost)) = result["against"], (cost_of(P), cost_of(theirs))
    assert found["log_loss"] == pytest.approx(metrics.log_loss(BAD, theirs), rel=1e-5)
    assert found["gini"] == pytest.approx(2 * metrics.roc_auc_score(BAD, theirs) - 1, abs=1e-3)
    assert (found["total_cost"], result["total_cost"]) == pytest.approx((other_cost.sum(), my_cost.sum()))
    losses = (-np.log(np.where(BAD, own, 1 - own)) for own in (theirs, P))
    assert found["difference"]["log_loss"]["interval"] == pytest.approx(
        stats.ttest_rel(*losses).confidence_interval(), rel=1e-3
    )
    swaps = (
        pd.DataFrame({"model": mine, "against": other, "bad": BAD})
        .groupby(["model", "against"])
        .bad.agg(["size", "sum"])
    )
    assert {
        (own["model"], own["against"]): [own["rows"], round(own["outcomes"]["bad"])] for own in found["swaps"]
    } == swaps.T.to_dict("list")
    assert result["verdicts"]["against"]["good"] is True
    assert old.evaluate(NEW, NEW_Y, against=MODEL)["verdicts"]["against"]["good"] is False


def test_an_incumbent_of_another_kind_is_refused():
    with pytest.raises(InputError, match="does not predict the same thing"):
        MODEL.evaluate(NEW, NEW_Y, against=PriorRegressor(**QUICK).fit(X, X.age))
    with pytest.raises(InputError, match=r"row 1: .*between 0 and 1"):
        MODEL.evaluate(NEW, NEW_Y, against="amount")


def test_the_headline_saving_is_over_the_prior_alone():
    found = MODEL.evaluate(NEW, NEW_Y)
    by_prior = cost_of(1 / (1 + np.exp(-MODEL.base_margin(NEW))))[1].sum()
    assert found["savings_over_prior"] == pytest.approx((by_prior - found["total_cost"]) / abs(by_prior))
    assert "better than deciding by the prior alone" in found["verdicts"]["savings"]["text"]


def test_what_matters_most_has_the_prior_and_puts_noise_last():
    noise = np.random.default_rng(0).normal(size=9000)
    model = PriorClassifier(prior=Prior(column="last_year"), positive="bad", drop=["amount"], device="cpu")
    found = (
        model.fit(X.assign(noise=noise[:3000]), y).evaluate(NEW.assign(noise=noise[3000:]), NEW_Y).importance
    )
    assert (set(list(found)[:2]), list(found)[-1]) == ({"prior", "income"}, "noise")


def test_a_scheduler_can_fail_on_a_verdict(workspace):
    rows = loans(3000, seed=2)
    rows.assign(last_year=(rows.last_year / 5).round(4)).to_csv("low.csv", index=False)
    command = ["evaluate", "loans.gpuprior", "low.csv", "--json", "--fail-on"]
    failed = run(*command, "calibration")
    assert (failed.code, json.loads(failed.out)["verdicts"]["calibration"]["good"]) == (3, False)
    assert re.search(
        r'^\d{4}-\d\d-\d\dT[\d:]+[-+]\d{4} ERROR Error: The check "calibration" failed',
        failed.err,
        re.MULTILINE,
    )
    assert "WARNING" in succeed(*command, "against").err
    assert 'Did you mean "skill"' in refusal(*command, "skil")
    changes = [
        "data.test=low.csv",
        "data.score=new.csv",
        "output.scores=s.csv",
        'output.fail_on=["calibration"]',
    ]
    assert run("run", "job.toml", *(word for change in changes for word in ("--set", change))).code == 3
    assert not Path("s.csv").exists()


def test_the_page_names_what_was_judged(workspace):
    changes = [
        "data.test=new.csv",
        "output.report=r.html",
        'output.by=["area"]',
        "output.against=loans.gpuprior",
    ]
    changes += ["model.xgb_params.monotone_constraints.age=-1"]
    succeed("run", "job.toml", *(word for change in changes for word in ("--set", change)))
    page, told = unescape(Path("r.html").read_text()), gpuprior.load("loans.gpuprior").inspect()
    wanted = [
        told["sha256"],
        "max_depth = 3",
        "never rises with age",
        "amount if bad",
        "new.csv: 300 rows",
        "By area",
    ]
    assert [text for text in [*wanted, "Against loans.gpuprior", "swap sets"] if text not in page] == []


def test_an_evaluation_and_its_figures_show_themselves_in_a_notebook():
    found = MODEL.evaluate(NEW, NEW_Y)
    assert "Can this model be trusted?" in found._repr_html_()
    assert found.figures()._repr_html_().count("<img") == len(found.figures()) >= 5


def test_calibrating_from_the_command_line_writes_a_new_file(workspace):
    later = loans(6000, seed=4)
    later = later[(later.outcome == "bad") | (later.index % 2 == 0)]
    later[::2].to_csv("later.csv", index=False)
    later[1::2].to_csv("next.csv", index=False)
    before = Path("loans.gpuprior").read_bytes()
    assert "would overwrite" in refusal("calibrate", "loans.gpuprior", "later.csv", "--out", "loans.gpuprior")
    assert "Calibrated on" in succeed("calibrate", "loans.gpuprior", "later.csv", "--out", "new.gpuprior").out
    assert "exists already" in refusal("calibrate", "loans.gpuprior", "later.csv", "--out", "new.gpuprior")
    old, new = (
        json.loads(succeed("evaluate", name, "next.csv", "--json").out)
        for name in ("loans.gpuprior", "new.gpuprior")
    )
    assert (old["verdicts"]["calibration"]["good"], new["verdicts"]["calibration"]["good"]) == (False, True)
    assert Path("loans.gpuprior").read_bytes() == before


def test_a_broken_feed_of_the_incumbents_is_no_win(device):
    weak = PriorClassifier(features=["age"], **QUICK).fit(X, y).set_params(device=device)
    strong = PriorClassifier(features=["income", "area"], **QUICK).fit(X, y)
    found = weak.evaluate(NEW.assign(income=np.nan, area=None), NEW_Y, against=strong)["verdicts"]
    assert (found["against"]["good"], found["shift"]["good"]) == (None, False)
    assert '"income", which the incumbent reads, is 100% missing' in found["against"]["text"]


def test_a_model_does_not_lose_to_itself():
    assert MODEL.evaluate(NEW, NEW_Y, against=MODEL)["verdicts"]["against"]["good"] is None


def test_an_incumbent_must_expect_something_of_the_same_target(device):
    claims = pd.Series(np.arange(len(X)) % 3, name="claims")
    counts = PriorRegressor(task="count", **QUICK).fit(X, claims).set_params(device=device)
    assert counts.evaluate(X, claims, against=claims)["against"]["deviance"] == pytest.approx(0, abs=1e-6)
    with pytest.raises(InputError, match=r"row 2: .*infinite"):
        counts.evaluate(X, claims, against=claims // 2)
    with pytest.raises(InputError, match='a gamma model of "amount"'):
        counts.evaluate(X, claims, against=PriorRegressor(task="gamma", **QUICK).fit(X, X.amount))


def test_weighted_segments_costs_add_up():
    found = MODEL.evaluate(NEW, NEW_Y, NEW.age**2, by=["age"])
    assert sum(own["total_cost"] for own in found["by"]["age"].values()) == pytest.approx(found["total_cost"])


def test_with_an_exposure_bands_are_of_rates_and_of_equal_exposure(device):
    rng = np.random.default_rng(0)
    policies = pd.DataFrame({"risk": rng.normal(size=8000), "years": rng.lognormal(0, 1.5, 8000)})
    claims = rng.poisson(0.2 * np.exp(policies.risk) * policies.years)
    model = PriorRegressor(task="count", prior=Prior(exposure="years"), features=["risk"], **QUICK)
    expected = model.fit(policies, claims).predict(policies)
    bands = pd.DataFrame(model.set_params(device=device).evaluate(policies, claims)["bands"])
    by_rate = policies.assign(predicted=expected, observed=claims).iloc[np.argsort(expected / policies.years)]
    totals = by_rate.groupby(np.repeat(bands.index, bands.rows)).sum()
    np.testing.assert_allclose(bands.predicted, totals.predicted / totals.years, rtol=0.03)
    np.testing.assert_allclose(totals.years, policies.years.sum() / len(bands), rtol=0.6)


def test_a_sparse_column_that_grows_sparser_is_not_broken_and_a_job_can_allow_one_that_is(workspace):
    def rows(name, known):
        table = loans(4000, seed=len(name))
        table.assign(income=table.income.where(np.arange(4000) % 100 < known)).to_parquet(name)

    rows("train.parquet", 12), rows("later.parquet", 4), rows("empty.parquet", 1)
    Path("sparse.toml").write_text(
        "data = "
        '{ train = "train.parquet", score = "later.parquet", target = "outcome", features = ["income"] }\n'
        'model = { path = "m", n_estimators = 20 }\noutput = { scores = "scores.parquet" }'
    )
    assert 'Column "income" has shifted' in succeed("run", "sparse.toml").err
    broken = run("run", "sparse.toml", "--set", "data.score=empty.parquet")
    assert (broken.code, broken.err.endswith("pass --allow income.\n")) == (3, True)
    succeed("run", "sparse.toml", "--set", "data.score=empty.parquet", "--allow", "income")


@pytest.mark.parametrize("key", ["savings", "savings_over_prior"])
def test_the_interval_of_a_share_saved_is_as_wide_as_the_bootstraps(key):
    costs = {"approve": {"bad": "amount"}, "decline": {"good": 150}}
    found, amount = MODEL.evaluate(NEW, NEW_Y, WEIGHT, costs=costs), NEW.amount.to_numpy()

    def paid(declined):
        return WEIGHT * np.where(declined, 150 * ~BAD, amount * BAD)

    prior = NEW.last_year.to_numpy()
    rival = (
        found["best_constant_action"] == "decline" if key == "savings" else prior * amount > 150 * (1 - prior)
    )
    draws = np.random.default_rng(0).poisson(size=(2000, len(NEW)))
    shares = 1 - draws @ paid(P * amount > 150 * (1 - P)) / (draws @ paid(rival))
    assert np.ptp(found["intervals"][key]) == pytest.approx(2 * 1.96 * shares.std(), rel=0.05)
    assert "{:.1%} to {:.1%}".format(*found["intervals"][key]) in found["verdicts"]["savings"]["text"]


def test_a_share_of_a_cost_that_may_be_zero_has_no_interval():
    even = float(NEW.amount[BAD].sum() / (~BAD).sum())  # the gain at which approving all breaks even
    found = MODEL.evaluate(
        NEW, NEW_Y, costs={"approve": {"bad": "amount", "good": -1.02 * even}, "decline": {}}
    )
    assert found["savings"] > 1
    assert "savings" not in found["intervals"]
