"""Limits and formulas, through the estimators and the command line."""

import json
from copy import copy
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from loans import COSTS, QUICK, loans, refusal, split, succeed

import gpuprior
from gpuprior import InputError, Limit, Prior, PriorClassifier, Reasons
from gpuprior.score import run

X, y = split(loans())
NEW, TRUTH = split(loans(900, seed=1).assign(day=np.arange(900) % 7))
LIMITS = [Limit("review", max_share=0.1, per="day"), Limit("approve", budget=6000, spend="amount")]
POLICY = """
[costs.approve]
bad = "amount"
good = -20
[costs.reject]
[costs.review]
bad = 5
good = -8

[[limits]]
action = "review"
max_share = 0.1
per = "day"

[[limits]]
action = "approve"
budget = 6000
spend = "amount"
"""


@pytest.fixture(scope="module")
def model():
    return PriorClassifier(
        **QUICK, prior=Prior(column="last_year"), positive="bad", costs=COSTS, variants=0
    ).fit(X, y)


def paid(decisions, rows=NEW, truth=TRUTH):
    bad = truth == "bad"
    costs = np.select(
        [decisions == "approve", decisions == "review"],
        [np.where(bad, rows.amount, -20), np.where(bad, 5, -8)],
    )
    return pd.Series(costs, rows.index)


def test_limits_hold_and_the_expected_cost_is_the_chosen_actions_own(model, device):
    table = (
        copy(model)
        .set_params(device=device)
        .decide(NEW, limits=LIMITS, all_costs=True, reasons=Reasons(1, only=["reject"]))
    )
    assert (table.decision == "review").groupby(NEW.day).sum().tolist() == [12] * 7
    assert 5980 < NEW.amount[table.decision == "approve"].sum() <= 6000
    np.testing.assert_allclose(table.cost_approve, table.p_bad * NEW.amount - 20 * table.p_good)
    np.testing.assert_array_equal(
        table.expected_cost, [row[f"cost_{row.decision}"] for _, row in table.iterrows()]
    )
    assert set(table.decision[table.reason_1.notna()]) == {"reject"}


def test_rows_on_the_gpu_are_decided_there(gpu):
    import cupy

    rows = X[["income", "age", "amount"]].to_numpy()
    costs = {0: {1: "0.5 * `2`", 0: -20}, 1: {}}
    model = PriorClassifier(**QUICK, costs=costs, limits=[Limit(0, max_rows=9, per=1)], variants=0).fit(
        rows, y == "bad"
    )
    expected = model.decide(rows)["decision"].to_numpy()
    found = model.set_params(device=gpu).decide(cupy.asarray(rows), reasons=1)
    np.testing.assert_array_equal(
        np.bincount(X.age, found["decision"].get() == 0), np.bincount(X.age, expected == 0)
    )
    assert np.bincount(X.age, expected == 0).max() == 9
    assert set(found["reason_1"]) == {"0", "1", None}


@pytest.mark.parametrize("partitions", [1, 4])
def test_dask_decides_as_one_frame_does(model, partitions):
    lazy = model.decide(dd.from_pandas(NEW, npartitions=partitions), limits=LIMITS)
    pd.testing.assert_frame_equal(lazy.compute(), model.decide(NEW, limits=LIMITS))


def test_a_dask_array_is_limited_as_a_whole():
    rows = X[["income", "age"]].to_numpy()
    model = PriorClassifier(**QUICK, costs={"a": {True: 1}, "b": {False: 1}}, variants=0).fit(
        rows, y == "bad"
    )
    found = model.decide(da.from_array(rows, (400, 2)), limits=[Limit("b", max_rows=10)]).compute()
    assert (found.decision == "b").sum() == 10


def test_limits_are_saved_outlast_new_costs_and_can_be_lifted(tmp_path):
    limits = [Limit("review", max_share=0.29, per="day")]
    PriorClassifier(**QUICK, costs=COSTS, limits=limits, variants=0).fit(X, y).save(tmp_path / "m")
    model, rows, dear = (
        gpuprior.load(tmp_path / "m"),
        NEW[:100].assign(day=1),
        COSTS | {"review": {"bad": -99, "good": -99}},
    )
    assert model.limits == limits
    assert (model.decide(rows, dear).decision == "review").sum() == 29
    assert (model.decide(rows, dear, limits=[]).decision == "review").all()
    assert not len(model.decide(rows[:0]))
    np.testing.assert_array_equal(model.predict_proba(X)[:, 0], model.decide(X, limits=[]).p_bad)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (lambda: [Limit("reveiw", max_rows=1)], 'Did you mean "review"'),
        (lambda: [Limit("review", max_share=2)], "from 0 to 1"),
        (lambda: [Limit("review", max_share=0.1, max_rows=3)], "one of"),
        (lambda: [Limit("review", budget=5)], "together"),
        (lambda: [Limit("review", budget=5, spend="age - 30")], "cannot be negative"),
        (lambda: [Limit("review", max_rows=1, per="income")], "every row needs a value"),
        (
            lambda: [Limit("review", max_rows=1, per="day"), Limit("reject", max_rows=1, per="age")],
            "share one",
        ),
        (lambda: [Limit("review", max_rows=1)] * 9, "8 is the most"),
        (lambda: [Limit(own, max_share=0.3) for own in COSTS], "cannot all be kept"),
        (lambda: [Limit(own, max_rows=42, per="day") for own in COSTS], 'cannot all be kept where "day" is'),
    ],
)
def test_unsound_limits_are_refused(model, limits, message):
    with pytest.raises(InputError, match=message):
        model.decide(NEW, limits=limits())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.6 * amount + 25", 0.6 * NEW.amount + 25),
        ("-(amount - 2e1) * age / 4", -(NEW.amount - 20) * NEW.age / 4),
        ("2 * loan size + `a-b`", 2 * NEW.age + NEW.day),
        ("a-b", NEW.day),
        ("amount * 2", NEW.day + 1),
    ],
)
def test_a_cost_may_be_a_formula_unless_a_column_has_that_very_name(model, text, expected):
    rows = NEW.assign(**{"loan size": NEW.age, "a-b": NEW.day, "amount * 2": NEW.day + 1})
    np.testing.assert_allclose(
        model.decide(rows, {"only": {"bad": text, "good": text}}).expected_cost, expected, atol=1e-9
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').getcwd()", "missing the column"),
        ("amount ** 2", "missing the column"),
        ("amount / day", "must be finite"),
    ],
)
def test_any_other_text_is_refused(model, text, message):
    with pytest.raises(InputError, match=message):
        model.decide(NEW, {"only": {"bad": text}})


def test_a_formulas_columns_are_features_only_if_included():
    costs = {"approve": {"bad": "amount * age"}, "reject": {"good": "a-b"}}
    model = PriorClassifier(**QUICK, costs=costs, include=["age"], variants=0).fit(X.assign(**{"a-b": 3}), y)
    assert list(model.get_feature_names_out()) == ["income", "age", "area", "last_year"]


def test_evaluation_keeps_the_limits_for_every_way_to_decide(model, device, tmp_path):
    rival = PriorClassifier(**QUICK, costs=COSTS, features=["age"], variants=0).fit(X, y)
    found = (
        copy(model).set_params(device=device).evaluate(NEW, TRUTH, limits=LIMITS, by=["area"], against=rival)
    )
    costs = paid(model.decide(NEW, limits=LIMITS).decision)
    assert found["total_cost"] == pytest.approx(costs.sum())
    assert found["against"]["total_cost"] == pytest.approx(
        paid(rival.decide(NEW, limits=LIMITS).decision).sum()
    )
    alone = rival.evaluate(NEW, TRUTH, limits=LIMITS[:1])["ranking_cost"]
    beside = model.evaluate(NEW, TRUTH, limits=LIMITS[:1], against=rival)
    assert beside["against"]["ranking_cost"] == pytest.approx(alone)
    assert {area: own["total_cost"] for area, own in found["by"]["area"].items()} == pytest.approx(
        dict(costs.groupby(NEW.area).sum())
    )
    assert found["best_constant_action"] == "reject"
    assert [(own["allowed"], own["used"] <= own["allowed"]) for own in found["limits"]] == [
        (84, True),
        (6000, True),
    ]
    found.report(tmp_path / "report.html")
    assert "What would more room for review save?" in (tmp_path / "report.html").read_text()
    json.dumps(found, allow_nan=False)


def test_the_price_is_what_one_more_would_save_and_ranking_is_by_probability(model):
    costs = {"approve": {"bad": "amount", "good": -20}, "review": {"bad": 5, "good": -8}}
    found, more = (
        model.evaluate(NEW, TRUTH, costs=costs, limits=[Limit("review", max_rows=own)]) for own in (40, 41)
    )
    assert found["limits"][0]["price"] == pytest.approx(found["expected_cost"] - more["expected_cost"])
    assert found["gap"] == pytest.approx(0, abs=1e-6)
    free = model.decide(NEW, costs)
    riskiest = free.p_bad[free.decision == "review"].nlargest(40).index
    assert found["ranking_cost"] == pytest.approx(
        paid(np.where(NEW.index.isin(riskiest), "review", "approve")).sum()
    )


def test_a_sample_of_the_negatives_is_limited_as_its_population():
    rows, truth = split(loans(12_000))
    kept = (truth == "bad") | (np.arange(len(rows)) % 4 == 0)
    model = PriorClassifier(**QUICK, prior=Prior(negative_rate=0.25), positive="bad", costs=COSTS, variants=0)
    model.fit(rows[kept], truth[kept])
    limits = [Limit("review", max_share=0.1)]
    whole = model.evaluate(rows, truth, limits=limits, sampled=False)
    sample = model.evaluate(rows[kept], truth[kept], limits=limits, sampled=True)
    for key in ("allowed", "price"):
        assert sample["limits"][0][key] == pytest.approx(whole["limits"][0][key], rel=0.05)


@pytest.fixture
def scoring(workspace, monkeypatch):
    monkeypatch.setattr(run, "LEAST_PART_ROWS", 100)
    Path("policy.toml").write_text(POLICY)
    NEW.to_parquet("rows.parquet", row_group_size=130)
    return "score", "loans.gpuprior", "--costs", "policy.toml", "--all-costs", "--reasons", 1


def test_files_are_decided_alike_however_they_are_cut(scoring):
    expected = gpuprior.load("loans.gpuprior").decide(NEW, COSTS, limits=LIMITS, all_costs=True, reasons=1)
    Path("mixed").mkdir()
    NEW[:500].astype({"day": float}).to_csv("mixed/1.csv", index=False)
    NEW[500:].to_parquet("mixed/2.parquet")
    runs = {
        "one.parquet": ["rows.parquet"],
        "parts": ["rows.parquet"],
        "both": ["mixed"],
        "far": ["rows.parquet", "--cluster", "local", "--workers", 2],
    }
    for out, words in runs.items():
        assert "review: at most 10% of the rows per day" in succeed(*scoring, *words, "--out", out).out
        pd.testing.assert_frame_equal(pd.read_parquet(out), expected)
    summary = json.loads(Path("one.parquet.summary.json").read_text())
    assert summary["limits"][0]["by"]["3"]["used"] == 12
    assert summary["limits"][1]["used"] == NEW.amount[expected.decision == "approve"].sum()
    assert summary["expected_cost"] == pytest.approx(expected.expected_cost.sum())


def test_a_rerun_writes_the_same_parts_and_keeps_none_of_another_allocation(scoring, monkeypatch):
    succeed(*scoring, "rows.parquet", "--out", "parts")
    expected = pd.read_parquet("parts")
    for name in ("_SUCCESS", "part-000001.parquet", "part-000004.parquet"):
        Path("parts", name).unlink()
    assert "640" in succeed(*scoring, "rows.parquet", "--out", "parts").out.partition("rows reused")[2]
    pd.testing.assert_frame_equal(pd.read_parquet("parts"), expected)

    # Another device's last bits could settle ties otherwise.
    Path("parts/part-000001.parquet").unlink()
    monkeypatch.setattr("gpuprior.method.limits._most", lambda limit, rows: 0)
    succeed(*scoring, "rows.parquet", "--out", "parts")
    assert set(pd.read_parquet("parts").decision) == {"reject"}


def test_limits_that_cannot_be_kept_leave_nothing_written(scoring):
    Path("policy.toml").write_text(POLICY + '[[limits]]\naction = "reject"\nmax_rows = 3')
    for out in ("parts", "one.csv"):
        assert "cannot all be kept" in refusal(*scoring, "rows.parquet", "--out", out)
        assert not Path(out).exists()


@pytest.mark.parametrize(
    "spellings",
    [
        (pd.Timestamp("2024-01-05").date(), pd.Timestamp("2024-01-05").as_unit("ns")),
        (pd.Timestamp("2024-01-05", tz="UTC"), pd.Timestamp("2024-01-05 01:00", tz="Europe/Paris")),
        ("2024-01-05 00:00:00", "05JAN2024"),
        (True, "t"),
    ],
    ids=str,
)
def test_one_value_of_per_is_one_group_however_files_spell_it(scoring, spellings):
    Path("mixed").mkdir()
    for at, day in enumerate(spellings):
        NEW[at::2].assign(day=day).to_parquet(f"mixed/{at}.parquet")
    Path("policy.toml").write_text(POLICY.replace("max_share = 0.1", "max_rows = 5"))
    succeed(*scoring, "mixed", "--out", "out.parquet")
    assert (pd.read_parquet("out.parquet").decision == "review").sum() == 5


@pytest.mark.parametrize(
    "values", [["01", "1", "1.0"], ["01/02/2024", "02/01/2024", "03/01/2024"], pd.cut([1, 5, 9], 3)], ids=str
)
def test_distinct_values_of_per_stay_apart(model, values):
    rows = NEW.assign(day=pd.Series(values).take(np.arange(len(NEW)) % 3).array)
    assert (
        model.decide(rows, limits=[Limit("review", max_rows=1, per="day")]).decision == "review"
    ).sum() == 3


def test_with_every_action_limited_no_single_action_is_a_rival(model, tmp_path):
    found = model.evaluate(NEW, TRUTH, limits=[Limit(own, max_share=0.4) for own in COSTS])
    assert found["savings"] is found["best_constant_action"] is None
    found.report(tmp_path / "report.html")
