"""A value means the same however an exporter spells it."""

import json
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from loans import QUICK, loans, split, succeed

from gpuprior import InputError, Prior, PriorClassifier, Rule
from gpuprior.data import spelling, survey
from gpuprior.data.frames import as_table
from gpuprior.data.schema import Feature
from gpuprior.data.spelling import Dialect
from gpuprior.data.target import learn_classes
from gpuprior.method import drift
from gpuprior.runtime.partitions import Partitions

NAN = np.nan
STAMPS = pd.Series(
    pd.to_datetime(["2024-01-31 23:04:05.25", "2024-02-01", "1999-12-13 12:30"], format="mixed")
)
SECONDS = [1706742245.25, 1706745600, 945088200]


def column(cells, **dialect):
    """A table of one column, "x". A list is read as CSV text."""
    table = as_table(pa.table({"x": cells}))
    return replace(table, typed=not isinstance(cells, list), dialect=Dialect(**dialect))


def learnt(*files, categorical=(), **dialect):
    tables = Partitions([[column(cells, **dialect) for cells in files]])
    return survey.learn_features(tables, ["x"], categorical=categorical, insisted=["x"], source="X")[0]


def read(feature, cells, **dialect):
    """Numbers, or labels with None for missing and "unseen" for that."""
    if feature.kind != "category":
        return pytest.approx(
            (feature.numbers(column(cells, **dialect)) + feature.origin).tolist(), 1e-12, nan_ok=True
        )
    each = (feature.codes(column([cell], **dialect)) for cell in cells)
    return [
        "unseen" if unseen else None if np.isnan(code) else feature.levels[int(code)]
        for (code,), unseen in each
    ]


@pytest.mark.parametrize("mark", ["\\N", "NULL", "null", "(null)", "nan", "NaN", "<NA>", "#N/A", "."])
def test_a_mark_for_null_is_missing_in_any_kind_of_column(mark):
    label = learnt(["a", "NA", "None", mark] * 5)
    assert label.levels == ("NA", "None", "a")
    assert read(label, [mark, "NA"]) == [None, "NA"]
    assert read(learnt(["1.5", mark, mark, "2"] * 5), [mark, "2"], decimal=".") == [NAN, 2]
    assert read(learnt(["1970-01-02", mark, mark] * 5), [mark, "1970-01-02"]) == [NAN, 86400]
    with pytest.raises(InputError, match=r"row 3: target .* needs a class"):
        learn_classes(Partitions([[column(["a", "b", mark])]]), "x", None)


def test_words_like_those_marks_are_labels_and_a_stored_level_keeps_its_code():
    assert learnt(["Nan", "Null", "Nat", "Ann"] * 5).levels == ("Ann", "Nan", "Nat", "Null")
    assert read(Feature("x", "category", (".", "NULL", "a")), [".", "NULL", "null", "\\N"]) == [
        ".",
        "NULL",
        "NULL",
        None,
    ]


TRUTHS = [("t", "f"), ("TRUE", "FALSE"), ("Y", "N"), ("yes", "no"), ("1", "0"), ("1.0", "0.0"), ("T", "F")]


@pytest.mark.parametrize("trained", TRUTHS)
def test_truth_values_match_in_every_spelling(trained):
    feature = learnt(list(trained) * 15)
    for spelt in TRUTHS:
        assert read(feature, list(spelt)) == ([1, 0] if feature.kind == "number" else list(trained))


def test_files_that_spell_truth_values_or_codes_differently_train_as_one():
    files = pa.array([True, False]), ["t", "f"], ["1", "0"]
    assert learnt(*files).levels == ("false", "true")
    target = learn_classes(Partitions([list(map(column, files))]), "x", None)
    assert [target.encode(column(cells), "x").tolist() for cells in files] == [[1, 0]] * 3
    assert learnt(["7", "8"] * 2, ["7.0", "8.0"], categorical=["x"]).levels == ("7", "8")


def test_a_letter_is_a_truth_value_only_among_truth_values():
    assert read(learnt(["F", "M"] * 5), ["0", "no", "f"]) == ["unseen", "unseen", "F"]
    assert read(learnt(["N", "S", "Y"] * 5), ["false"]) == ["unseen"]
    for numbers in (["0", "1", "2"], ["0", "0.5", "1"]):
        with pytest.raises(InputError, match='row 2: column "x" is "T"'):
            read(learnt(numbers * 5), ["1", "T"])


def test_a_code_matches_in_any_spelling_of_its_number():
    codes = Feature("x", "category", ("0", "0.5", "1", "1000", "9007199254740993"))
    assert read(codes, ["1e3", "1.0E+03", "+1000", "01000.00", "1 000"]) == ["1000"] * 5
    assert read(codes, [".5", "0,50", "-0", "9007199254740993.0", "9007199254740992"]) == [
        *("0.5", "0.5", "0", "9007199254740993", "unseen")
    ]
    assert read(codes, ["1,000", "1.000"], decimal=".") == ["1000", "1"]
    assert read(codes, ["1,000", "1.000"], decimal=",") == ["1", "1000"]
    with pytest.raises(InputError, match="--decimal"):
        read(codes, ["1,000"])
    assert read(Feature("x", "category", ("20", "3B")), ["2E1"]) == ["unseen"]


@pytest.mark.parametrize(
    "form",
    [
        "$({}.00)",
        "(€{})",
        "{} EUR",
        "R$ {},50",
        "₹1,23,{}",
        "{}.00 CR",
        "THB {}.25",
        "-£ {}",
        "${}K",
        "{} kr",
    ],
)
def test_money_is_refused_and_never_a_category(form):
    with pytest.raises(InputError, match=r'row 1: column "x" is .* plain numbers'):
        learnt([form.format(100 + at % 5) for at in range(50)])


def test_amounts_among_dashes_or_words_are_not_quietly_a_category(caplog):
    with pytest.raises(InputError, match='row 1: column "x" is "-"'):
        learnt(["-"] * 200 + [f"{at % 30}.50" for at in range(100)])
    assert learnt(["$5", "$10", "free"] * 9).kind == "category"
    assert 'words stand among their numbers: "x"' in caplog.text


@pytest.mark.parametrize(
    ("written", "hours_ahead"),
    [
        ("%Y-%m-%d %H:%M:%S.%f UTC", 0),
        ("%Y-%m-%d %H:%M:%S.%f -0800", -8),
        ("%Y-%m-%d %H:%M:%S.%f0", 0),
        ("%Y-%m-%d %H:%M:%S.%f0 +05:30", 5.5),
        ("%Y-%m-%d %H:%M:%S.%f-03", -3),
        ("%Y-%m-%dT%H:%M:%S.%f999Z", 0),
        ("%Y-%m-%d %H:%M:%S,%f -00:30", -0.5),
        ("%m/%d/%Y %I:%M:%S.%f %p +01:00", 1),
        ("%d%b%Y:%H:%M:%S.%f", 0),
    ],
)
def test_warehouse_timestamps_are_the_same_instants(written, hours_ahead):
    cells = (STAMPS + pd.Timedelta(hours=hours_ahead)).dt.strftime(written).tolist()
    assert read(learnt(cells * 3), cells) == SECONDS
    assert read(Feature("x", "time"), cells) == SECONDS


@pytest.mark.parametrize(
    "form", ["%Y-%d-%m %H:%M:%S.%f", "%Y-%m-%d-%H.%M.%S.%f", "%a %b %d %H:%M:%S.%f %z %Y", "%Y%m%d%H%M%S%f"]
)
def test_a_date_format_that_fits_wins_and_the_model_remembers_it(form):
    cells = STAMPS.dt.tz_localize("UTC").dt.strftime(form).tolist()
    feature = learnt(cells * 3, date_format=form)
    assert feature.kind == "time"
    for dialect in ({"date_format": form}, {}):
        assert [read(feature, [cell], **dialect) for cell in cells] == [[own] for own in SECONDS]
    assert read(feature, pa.array(STAMPS)) == SECONDS


def test_a_date_format_makes_dates_of_digits_and_leaves_other_columns_alone():
    for cells in (["19700102", "19700103"], pa.array([19700102, 19700103])):
        assert read(learnt(cells, date_format="%Y%m%d"), cells) == [86400, 172800]
    assert learnt(["123411", "200012"], date_format="%Y%m%d").kind == "number"
    assert read(Feature("x", "time"), ["1970-01-02"], date_format="%d/%m/%Y") == [86400]


@pytest.mark.parametrize("good", ["2024-01-31 10:00:00", "31/01/2024"])
def test_a_zero_date_is_missing_and_an_impossible_one_names_its_own_row(good):
    assert np.isnan(Feature("x", "time").numbers(column([good, "0000-00-00 00:00:00"]))).tolist() == [
        False,
        True,
    ]
    with pytest.raises(InputError, match="row 3: "):
        read(Feature("x", "time"), [good, good.replace("31", "30"), good.replace("01", "02")])


def test_zoned_against_naive_times_is_never_silent(caplog):
    naive, utc = pa.array(STAMPS), pa.array(STAMPS.dt.tz_localize("UTC"))
    paris = utc.cast(pa.timestamp("us", "Europe/Paris"))
    assert read(learnt(utc), paris) == SECONDS
    assert read(learnt(naive), naive) == SECONDS
    assert not caplog.text
    assert read(learnt(paris), naive) == SECONDS
    assert "without a zone, unlike training" in caplog.text
    assert read(learnt(naive), utc) == SECONDS
    assert "where training's had no zone" in caplog.text
    for cells in (paris, ["2024-01-01 10:00:00+01"]):
        with pytest.raises(InputError, match=r"row 1: .* training's times had none"):
            read(learnt(naive), cells)
    assert learnt(naive, utc).zoned is None
    assert "Only some times" in caplog.text


@pytest.mark.parametrize(
    "streamed",
    [lambda X: pl.from_pandas(X).lazy(), lambda X: pa.table(X).to_reader(100), duckdb.from_df],
    ids=["lazy frame", "one-shot reader", "DuckDB"],
)
def test_lazy_frames_and_arrow_streams_fit_and_score_like_a_frame(streamed):
    X, y = split(loans(300))
    expected = PriorClassifier(**QUICK).fit(X, y).predict_proba(X)
    model = PriorClassifier(**QUICK).fit(streamed(X), y)
    np.testing.assert_array_equal(model.predict_proba(streamed(X)), expected)
    assert len(model.predict(streamed(X))) == 300


def test_a_segment_has_one_name_from_any_file(workspace):
    rows = loans(300, seed=1).assign(owner=pd.array([True, False, None] * 100))
    Path("parts").mkdir()
    rows.to_parquet("parts/1.parquet")
    rows.assign(area=rows.area.str.upper()).to_csv("parts/2.csv", index=False, na_rep="NULL")
    found = json.loads(
        succeed("evaluate", "loans.gpuprior", "parts", "--by", "owner", "--by", "area", "--json").out
    )
    assert {name: list(segments) for name, segments in found["by"].items()} == {
        "owner": ["false", "true", "(missing)"],
        "area": ["NA", "None", "north", "south"],
    }


@pytest.mark.parametrize("kind", [pa.float32(), pa.float64(), pa.int32()])
@pytest.mark.parametrize("start", [0, 3, 8, 4099])
def test_nulls_become_nan_in_any_slice_of_a_long_column(kind, start):
    column = pa.array(np.arange(10_000), mask=np.random.default_rng(0).random(10_000) < 0.4).cast(kind)[
        start:-1
    ]
    np.testing.assert_array_equal(spelling.floats(column), np.array(column.to_pylist(), float))


@pytest.mark.parametrize("categories", [1, 24, 25])
def test_codes_are_counted_alike_among_few_categories_and_many(categories):
    values = np.random.default_rng(0).choice([*range(-1, 27), -0.0, np.nan], 5000).astype(np.float32)
    counts = [(values == code).sum() for code in range(categories)]
    assert drift.by_code(values, categories).tolist() == [*counts, 5000 - sum(counts)]


@pytest.mark.parametrize(
    "kind", [pa.decimal32(9, 4), pa.decimal128(12, 4), pa.decimal128(38, 18), pa.decimal256(60, 30)], ids=str
)
def test_a_decimal_is_the_float_that_python_makes_of_it(kind):
    exact = [Decimal(whole).scaleb(-4) for whole in range(-3000, 3000)]
    found = as_table(pa.table({"rate": pa.array([*exact, None], kind)})).numbers("rate")
    np.testing.assert_array_equal(found, [*map(float, exact), NAN])


def test_periods_are_no_numbers():
    X, y = split(loans(300))
    model = PriorClassifier(**QUICK).fit(X.assign(year=2010 + X.age % 3), y)
    with pytest.raises(InputError, match='"year" holds dates or times, not numbers'):
        model.predict(X.assign(year=pd.Period("2011", "Y")))


DAYS = pd.Series(pd.to_datetime(["2011-01-01", "2011-01-02", "2011-01-01 00:00:30"] * 100, format="mixed"))


@pytest.mark.parametrize("stated", ["2011-01-01", pd.Timestamp("2011-01-01")], ids=repr)
@pytest.mark.parametrize("kind", ["M8[s]", "M8[ms]", "M8[ns]", "str"])
def test_a_rule_on_a_day_matches_it_in_any_unit(stated, kind):
    X, y = split(loans(300))
    prior = Prior(rules=[Rule({"day": stated}, {"bad": 0.5}, np.inf)])
    model = PriorClassifier(**QUICK, prior=prior).fit(X.assign(day=DAYS), y)
    assert (model.base_margin(X.assign(day=DAYS.astype(kind))) == 0).tolist() == [True, False, False] * 100


def test_a_rule_on_a_period_matches_it_by_name():
    X, y = split(loans(300))
    X["month"] = pd.period_range("2011-01", periods=3, freq="M").repeat(100)
    model = PriorClassifier(**QUICK, prior=Prior(rules=[Rule({"month": "2011-01"}, {"bad": 0.5}, np.inf)]))
    assert (model.fit(X, y).base_margin(X) == 0).tolist() == [True] * 100 + [False] * 200


def test_a_column_that_arrow_cannot_compare_is_named():
    X, y = split(loans(300))
    with pytest.raises(InputError, match=r'"\(groups\)" holds list'):
        PriorClassifier(**QUICK).fit(X, y, groups=pd.Series(zip(X.age, X.age % 2, strict=True)))
    with pytest.raises(InputError, match='"wide" holds Int128'):
        PriorClassifier(**QUICK).fit(pl.DataFrame({"wide": pl.Series(X.age).cast(pl.Int128)}), y)
