import base64
import io
import json
import re
from html import unescape

import numpy as np
import pandas as pd
import pytest
from loans import COSTS, QUICK, loans, refusal, split, succeed
from sklearn import metrics

import gpuprior
from gpuprior import Prior, PriorClassifier, PriorRegressor, Rule

X, y = split(loans())
NEW, NEW_Y = split(loans(4000, seed=1))
WEIGHT = 1.0 + np.arange(len(NEW)) % 5


def test_two_class_metrics_agree_with_scikit_learn():
    model = PriorClassifier(prior=Prior(column="last_year"), costs=COSTS, positive="bad", **QUICK).fit(X, y)
    found, decided, bad = model.evaluate(NEW, NEW_Y, WEIGHT), model.decide(NEW), (NEW_Y == "bad").to_numpy()
    p, weight = decided.p_bad.to_numpy(), WEIGHT / WEIGHT.mean()
    assert found["rows"] == len(NEW)
    assert found["log_loss"] == pytest.approx(metrics.log_loss(bad, p, sample_weight=weight), rel=1e-12)
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(bad, p, sample_weight=weight), rel=1e-12)
    assert (
        abs(found["auc"] - metrics.roc_auc_score(bad, p, sample_weight=weight))
        <= found["auc_error_bound"]
        < 1e-4
    )
    assert found["calibration_error"] == pytest.approx(
        pd.Series(weight * (p - bad)).groupby(p // 0.1).sum().abs().sum() / len(p)
    )
    assert found["observed_over_expected"] == pytest.approx(weight @ bad / (weight @ p))
    constant = np.full(len(p), np.average(bad, weights=weight))
    assert found["normalised_entropy"] == pytest.approx(
        found["log_loss"] / metrics.log_loss(bad, constant, sample_weight=weight)
    )

    paid = {"approve": np.where(bad, NEW.amount, -20), "reject": 0 * p, "review": np.where(bad, 5, -8)}
    total = sum(weight @ (cost * (decided.decision == action)) for action, cost in paid.items())
    best = min(weight @ cost for cost in paid.values())
    assert found["total_cost"] == pytest.approx(total)
    assert found["savings"] == pytest.approx((best - total) / abs(best))
    assert found["most_probable_class_cost"] == pytest.approx(weight @ np.where(p > 0.5, 0, paid["approve"]))
    assert found["actions"]["review"]["bad"] == pytest.approx(weight @ (bad & (decided.decision == "review")))


def test_metrics_of_several_classes_agree_with_scikit_learn():
    model = PriorClassifier(**QUICK).fit(X, y + (X.age + 20 * X.last_year > 50).astype(str) + "!")
    truth = NEW_Y + (NEW.age > 45).astype(str) + "!"
    found, p = model.evaluate(NEW, truth, WEIGHT), model.predict_proba(NEW)
    assert found["log_loss"] == pytest.approx(metrics.log_loss(truth, p, sample_weight=WEIGHT))
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(truth, p, sample_weight=WEIGHT))
    exact = metrics.roc_auc_score(truth, p, multi_class="ovr", sample_weight=WEIGHT)
    assert abs(found["auc"] - exact) <= found["auc_error_bound"] < 1e-3


def test_one_partition_and_many_give_the_same_metrics(workspace):
    rows = loans(3000, seed=3)
    rows.to_parquet("one.parquet")
    (workspace / "many").mkdir()
    for at, part in enumerate([rows[:1], rows[1:1], rows[1:2000], rows[2000:]]):
        part.to_parquet(f"many/{at}.parquet")
    one, many = (
        pd.json_normalize(json.loads(succeed("evaluate", "loans.gpuprior", name, "--json").out))
        for name in ("one.parquet", "many")
    )
    pd.testing.assert_frame_equal(one, many, rtol=1e-10)
    assert one.log_loss[0] == pytest.approx(
        gpuprior.load("loans.gpuprior").evaluate(*split(rows))["log_loss"]
    )


def test_rows_of_one_class_have_no_auc_and_an_unknown_class_is_an_error(workspace):
    rows = loans(50)
    rows.assign(outcome="Bad").to_csv("bad.csv", index=False)
    assert (
        json.loads(succeed("evaluate", "loans.gpuprior", "bad.csv", "--json", "--report", "r.html").out)[
            "auc"
        ]
        is None
    )
    rows.assign(outcome="ugly").to_csv("ugly.csv", index=False)
    assert 'row 1: target "outcome" is "ugly"' in refusal("evaluate", "loans.gpuprior", "ugly.csv")


def test_the_verdict_turns_bad_when_the_world_changes():
    model = PriorClassifier(prior=Prior(column="last_year"), positive="bad", **QUICK)
    model.fit(*split(loans(10_000)))
    assert [own["good"] for own in model.evaluate(NEW, NEW_Y).checked] == [True] * 4
    verdicts = model.evaluate(NEW.assign(area="east", age=NEW.age + 60), NEW_Y)["verdicts"]
    assert (verdicts["calibration"]["good"], verdicts["shift"]["good"]) == (False, False)
    assert "do not match" in verdicts["calibration"]["text"]
    assert 'Column "area" is 100% categories that the model has not seen' in verdicts["shift"]["text"]
    assert 'Column "age" has shifted' in verdicts["shift"]["text"]


def test_each_rule_is_shown_beside_its_evidence():
    model = PriorClassifier(
        prior=Prior(rules=[Rule({"area": "NA"}, {"bad": 0.7})]), positive="bad", **QUICK
    ).fit(X, y)
    (rule,), here = model.evaluate(NEW, NEW_Y).rules(), NEW.area == "NA"
    assert (rule["belief"], rule["training_rows"], rule["rows"]) == (0.7, (X.area == "NA").sum(), here.sum())
    assert rule["observed"] == pytest.approx((NEW_Y[here] == "bad").mean())
    assert rule["predicted"] == pytest.approx(model.predict_proba(NEW[here])[:, 0].mean())


def test_a_regression_is_plotted_by_decile():
    model = PriorRegressor(**QUICK).fit(X, 1000 + X.age)
    figure = model.evaluate(NEW, 1000 + NEW.age).figures()["deciles"]
    predicted, observed = figure.axes[0].containers[-1].lines[0].get_data()
    assert len(predicted) == 10
    np.testing.assert_allclose(predicted, observed, atol=1)


def test_a_job_without_test_rows_reports_on_its_held_out_folds(workspace):
    succeed("run", "job.toml", "--set", "output.report=report.html")
    held_out = json.loads(succeed("inspect", "loans.gpuprior", "--json").out)["held_out_loss"]
    assert f"its log loss is {held_out['calibrated']:.4g}" in (workspace / "report.html").read_text()


@pytest.mark.parametrize("name", ["<script>alert(1)</script>", "[red]", "$x_$"])
def test_users_text_stays_text_on_the_page_in_the_plots_and_on_the_terminal(name, tmp_path):
    def renamed(rows):
        return rows.replace({"bad": name, "NA": name}).rename(columns={"area": name}).drop(columns="id")

    rows, prior = renamed(loans()), Prior(rules=[Rule({name: name}, {name: 0.5})])
    model = PriorClassifier(
        prior=prior, positive=name, costs={name: {"good": 1}, "other": {name: 90}}, **QUICK
    ).fit(*split(rows))
    model.save(tmp_path / "model")
    rows.to_csv(tmp_path / "rows.csv", index=False)
    assert (
        f'always choosing "{name}"'
        in succeed("evaluate", tmp_path / "model", tmp_path / "rows.csv", "--report", tmp_path / "r.html").out
    )
    assert f"{name} is {name}" in succeed("inspect", tmp_path / "model").out
    assert (
        f"decisions  {name}: "
        in succeed("score", tmp_path / "model", tmp_path / "rows.csv", "--out", tmp_path / "out.csv").out
    )

    page = (tmp_path / "r.html").read_text()
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!data:)', page)
    assert f"{name} is {name}" in unescape(page)
    plots = [base64.b64decode(image).decode() for image in re.findall(r'base64,([^"]+)', page)]
    assert not any("<script" in plot for plot in plots)
    assert sum(name in unescape(plot) for plot in plots) == 4
    for figure in model.evaluate(*split(rows)).figures().values():
        figure.savefig(io.BytesIO(), format="png")
