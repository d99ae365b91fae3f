"""A file as people really save it reads like a clean one."""

import csv
import datetime as dt
import gzip
import json
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loans import QUICK, loans, refusal, run, split, succeed

import gpuprior
from gpuprior import PriorClassifier
from gpuprior.data.frames import as_table
from gpuprior.data.schema import Feature, Schema

ROWS = loans(300, seed=1)


def scores(source, *options, model="loans.gpuprior"):
    succeed("score", model, source, "--out", "out.parquet", "--overwrite", *options)
    return pd.read_parquet("out.parquet")


def text(rows=ROWS, **options):
    return rows.to_csv(index=False, lineterminator="\n", **options)


SAVED = {
    "semicolons": lambda rows: text(rows, sep=";").encode(),
    "semicolons, quoted names": lambda rows: text(rows, sep=";", quoting=csv.QUOTE_NONNUMERIC).encode(),
    "tabs": lambda rows: text(rows, sep="\t").encode(),
    "BOM and CRLF": lambda rows: text(rows).replace("\n", "\r\n").encode("utf-8-sig"),
    "mixed line endings": lambda rows: text(rows).replace("\n", "\r\n", 150).encode(),
    "all quoted": lambda rows: text(rows, quoting=csv.QUOTE_ALL).encode(),
    "quoted line breaks": lambda rows: text(rows.assign(id='a\nb, "c"')).encode(),
    "empty rows": lambda rows: text(rows).replace("good\n", "good\n\n  \n,,,,,,\n", 9).encode(),
    "a title": lambda rows: f"Loans, 2024\nin euros\n\n{text(rows)}".encode(),
    "a spreadsheet's title": lambda rows: f"Loans,,,,,,\n,,,,,,\n{text(rows)}".encode(),
    "spaces": lambda rows: text(rows).replace(",", " , ").encode(),
    "a trailing separator": lambda rows: text(rows).replace("\n", ",\n").encode(),
    "upper-case names": lambda rows: text(rows.rename(columns=str.upper)).encode(),
    "mixed-case classes": lambda rows: text(rows).replace(",good", ",GOOD", 20).encode(),
    "whole floats": lambda rows: text(rows.astype({"age": float})).encode(),
    **{
        f"missing as {mark}": lambda rows, mark=mark: text(rows, na_rep=mark).encode()
        for mark in ("?", "NA", "NaN", "null", " ")
    },
}


@pytest.mark.parametrize("way", SAVED)
def test_a_resaved_file_scores_and_trains_like_the_clean_one(workspace, way):
    clean = scores("new.csv")
    Path("saved.txt").write_bytes(SAVED[way](ROWS))
    pd.testing.assert_frame_equal(scores("saved.txt"), clean)
    Path("train.csv").write_bytes(SAVED[way](loans()))
    succeed("train", "job.toml", "--device", "cpu")
    pd.testing.assert_frame_equal(scores("new.csv"), clean)


@pytest.mark.parametrize(
    ("content", "option"),
    [
        (text(sep=";", decimal=",").encode(), ["--decimal", ","]),
        (text(ROWS.assign(id="café")).encode("cp1252"), ["--encoding", "cp1252"]),
        (text(sep="\t").encode("utf-16"), ["--encoding", "utf-16"]),
        (text(sep=":").encode(), ["--delimiter", ":"]),
    ],
    ids=["decimal comma", "cp1252", "utf-16", "colons"],
)
def test_what_cannot_be_told_names_the_option_that_tells_it(workspace, content, option):
    Path("saved.csv").write_bytes(content)
    assert option[0] in refusal("score", "loans.gpuprior", "saved.csv", "--out", "out.parquet")
    assert option[0] in refusal("train", "job.toml", "--set", "data.train=saved.csv")
    pd.testing.assert_frame_equal(scores("saved.csv", *option), scores("new.csv"))


def test_a_file_without_a_header_has_numbered_columns(workspace):
    Path("bare.csv").write_text(text(ROWS.drop(columns="id"), header=False))
    Path("bare.toml").write_text(
        'data = { train = "bare.csv", target = "5" }\nmodel = { path = "m", n_estimators = 3 }'
    )
    assert "--no-header" in refusal("train", "bare.toml")
    assert "300 rows and 5 features" in succeed("train", "bare.toml", "--no-header").out
    assert len(scores("bare.csv", "--no-header", model="m")) == 300


def test_gzip_and_odd_paths_and_names_are_read_as_they_are(workspace):
    name = "it's [1]; DROP TABLE x.csv"
    Path(f"{name}.gz").write_bytes(gzip.compress(text().encode()))
    Path(name).write_text(text(ROWS.rename(columns={"id": 'a"); --'})))
    Path("it's 1; DROP TABLE x.csv").write_text("what the glob would match\n")
    pd.testing.assert_frame_equal(scores(f"{name}.gz"), scores("new.csv"))
    assert scores(name, "--keep", 'a"); --').iloc[:, 0].tolist() == ROWS.id.astype(str).tolist()


def test_columns_may_be_reordered_added_and_recased_and_so_may_categories(workspace):
    changed = ROWS.assign(area=ROWS.area.str.upper(), extra=[[1]] * len(ROWS)).rename(columns=str.title)
    changed[changed.columns[::-1]].to_parquet("changed.parquet")
    pd.testing.assert_frame_equal(scores("changed.parquet"), scores("new.csv"))


def test_na_and_none_are_categories_and_kept_columns_come_out_as_they_went_in(workspace):
    assert gpuprior.load("loans.gpuprior").model_.schema.levels_of("area") == ("NA", "None", "north", "south")
    rows = ROWS.assign(code="007", flag="yes", phone="+4930123")
    rows.to_csv("rows.csv", index=False)
    rows.to_parquet("rows.parquet")
    kept = ["id", "code", "flag", "phone", "area"]
    keep = [word for name in kept for word in ("--keep", name)]
    pd.testing.assert_frame_equal(scores("rows.parquet", *keep)[kept], rows[kept])
    succeed("score", "loans.gpuprior", "rows.csv", "--out", "out.csv", *keep)
    pd.testing.assert_frame_equal(
        pd.read_csv("out.csv", dtype=str, keep_default_na=False)[kept], rows[kept].astype(str)
    )


def test_formulas_are_escaped_in_csv_but_numbers_and_parquet_are_not(workspace):
    notes = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|x", "\t=1", "+4930123", "-5", "-1e3", "-", "plain"]
    ROWS[:10].assign(**{"=note": notes}).to_parquet("rows.parquet")
    assert (
        "6 cells"
        in succeed("score", "loans.gpuprior", "rows.parquet", "--out", "out.csv", "--keep", "=note").err
    )
    assert (
        pd.read_csv("out.csv", dtype=str)["'=note"].tolist() == [f"'{note}" for note in notes[:5]] + notes[5:]
    )
    assert scores("rows.parquet", "--keep", "=note")["=note"].tolist() == notes


def test_training_keeps_letter_cases_apart_and_an_ambiguous_one_is_unseen(caplog):
    X = pd.DataFrame({"grade": ["ab", "AB", "c"] * 50})
    model = PriorClassifier(**QUICK).fit(X, X.grade == "AB")
    np.testing.assert_array_equal(
        model.transform(pd.DataFrame({"grade": ["AB", "ab", "Ab", "C", None]}))[:, 0],
        [0, 1, np.nan, 2, np.nan],
    )
    assert '1 unseen categories count as missing, in "grade"' in caplog.text


def test_a_numeric_category_is_the_same_however_it_is_typed():
    X = pd.DataFrame({"zone": np.arange(200) % 4 * 10**10})
    model = PriorClassifier(categorical=["zone"], **QUICK).fit(X, X.zone == 3 * 10**10)
    for kind in (float, str, "Int64", "category", object):
        np.testing.assert_array_equal(model.transform(X.astype(kind)), model.transform(X))
    np.testing.assert_array_equal(model.transform(X.astype(float).astype(str)), model.transform(X))


DAYS = [
    dt.date(2024, 1, 1) + dt.timedelta(int(day)) for day in np.random.default_rng(0).integers(0, 360, 400)
]


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%Y-%m-%dT00:00:00Z",
        "%m/%d/%y 00:00",
    ],
)
def test_dates_are_dates_in_any_spelling(form):
    typed, spelt = (
        pd.DataFrame({"day": pd.to_datetime(DAYS)}),
        pd.DataFrame({"day": [day.strftime(form) for day in DAYS]}),
    )
    late = typed.day.dt.month > 6
    for trained_on in (typed, spelt):
        model = PriorClassifier(**QUICK).fit(trained_on, late)
        np.testing.assert_array_equal(model.transform(spelt), model.transform(typed))
    assert model.score(spelt, late) > 0.98


def test_a_date_that_could_be_read_two_ways_is_not_guessed(workspace):
    rows = loans(400)
    rows.assign(day=DAYS).to_csv("train.csv", index=False)
    succeed("train", "job.toml")
    rows[:2].assign(day=["01/02/2024", "03/09/2024"]).to_csv("unclear.csv", index=False)
    rows[:2].assign(day=["2024-02-01", "2024-09-03"]).to_csv("clear.csv", index=False)
    assert '--date-format "%d/%m/%Y"' in refusal(
        "score", "loans.gpuprior", "unclear.csv", "--out", "out.parquet"
    )
    pd.testing.assert_frame_equal(scores("unclear.csv", "--date-format", "%d/%m/%Y"), scores("clear.csv"))


def test_a_text_column_of_unclear_dates_stays_text(caplog):
    X = pd.DataFrame({"month": ["03/01/09", "04/01/09"] * 20})
    assert PriorClassifier(**QUICK).fit(X, [0, 1] * 20).inspect()["features"][0]["kind"] == "category"
    assert "--date-format" in caplog.text


def test_large_values_close_together_and_infinities_survive_float32():
    X = pd.DataFrame(
        {"second": 1_700_000_000 + np.arange(400) % 100, "ratio": np.where(np.arange(400) % 7, 1.0, np.inf)}
    )
    for target in (X.second % 100 >= 37, X.ratio > 1):
        assert PriorClassifier(**QUICK).fit(X, target).score(X, target) == 1


def test_parquets_types_all_train_and_score(workspace):
    count = np.arange(400)
    odd = {
        "decimal": pa.array([Decimal(int(n)) / 4 for n in count], pa.decimal128(9, 2)),
        "dictionary": pa.array(np.array(["x", "y"])[count % 2]).dictionary_encode(),
        "boolean": pa.array(count % 3 == 0, mask=count % 50 == 0),
        "date": pa.array(DAYS),
        "time": pa.array([dt.time(n % 24) for n in count]),
        "stamp": pa.array(count * 10**12, pa.timestamp("ns", "Europe/Paris")),
        "binary": pa.array([b"a", b"b"] * 200),
        "bytes": pa.array([b"\xff", b"\xfe"] * 200),
        "half": pa.array((count % 7).astype(np.float16)),
        "nothing": pa.nulls(400),
    }
    table = pa.table({**loans(400), **odd})
    pq.write_table(table, "train.parquet")
    assert (
        'empty in training: "nothing"'
        in succeed("train", "job.toml", "--set", "data.train=train.parquet").err
    )
    kinds = {
        own["name"]: own["kind"]
        for own in json.loads(succeed("inspect", "loans.gpuprior", "--json").out)["features"]
    }
    assert [kinds[name] for name in list(odd)[:-1]] == [
        "number",
        "category",
        "category",
        "time",
        "time",
        "time",
        "category",
        "category",
        "number",
    ]
    scores("train.parquet", *(word for name in odd for word in ("--keep", name)))
    assert (
        pq.read_table("out.parquet")
        .select(list(odd))
        .equals(pq.read_table("train.parquet").select(list(odd)))
    )
    pq.write_table(
        pa.table({**loans(400), **odd, **dict.fromkeys(["age", "area", "date"], odd["nothing"])}),
        "holes.parquet",
    )
    assert run("score", "loans.gpuprior", "holes.parquet", "--out", "holes.csv").code == 3
    pq.write_table(pq.read_table("holes.parquet")[:10], "holes.parquet")
    assert len(scores("holes.parquet")) == 10


def test_files_may_differ_harmlessly_in_their_types(workspace):
    Path("parts").mkdir()
    small = ROWS.assign(id=np.arange(300))
    small[:100].astype({"age": "int16", "id": "int32", "area": "category"}).to_parquet("parts/2.parquet")
    small[100:200].astype({"age": float, "amount": int}).to_parquet("parts/10.parquet")
    small[200:].astype({"age": str}).to_parquet("parts/11.parquet")
    found = scores("parts", "--keep", "id", "--keep", "area")
    pd.testing.assert_frame_equal(found, small[["id", "area"]].join(scores("new.csv")))


def test_folders_named_key_equals_value_give_a_column(workspace):
    ROWS.to_parquet("parts", partition_cols=["area", "age"])
    found = scores("parts", "--keep", "id", "--keep", "age").sort_values("id", ignore_index=True)
    pd.testing.assert_frame_equal(found, ROWS[["id", "age"]].join(scores("new.csv")))


def test_ids_and_free_text_are_left_out_and_a_huge_vocabulary_is_cut(caplog):
    count = np.arange(120_000)
    X = pd.DataFrame(
        {
            "customer_id": count,
            "note": count.astype(str).astype(object) + " said",
            "shop": np.where(count % 3, count % 2000, count).astype(str),
            "x": count % 2,
        }
    )
    model = PriorClassifier(**QUICK | {"n_estimators": 2}).fit(X, X.x)
    assert 'ids or free text: "customer_id", "note"' in caplog.text
    assert [(own["name"], len(own["levels"])) for own in model.inspect()["features"]] == [
        ("shop", 1024),
        ("x", 2),
    ]
    assert model.inspect()["rounds"] == [2]  # one fold, above 100,000 rows


def test_unseen_categories_and_shifts_are_reported_and_summarised(workspace):
    ROWS.assign(
        area=ROWS.area.replace("north", "east"), income=np.nan, age=ROWS.age + 30, last_year=np.nan
    ).to_csv("moved.csv", index=False)
    notices = succeed(
        "score",
        "loans.gpuprior",
        "moved.csv",
        "--out",
        "out.csv",
        "--allow",
        "income",
        "--allow",
        "last_year",
    ).err
    assert all(f'Column "{name}" has shifted' in notices for name in ("area", "income", "age"))
    assert "300 rows have a missing prior" in notices
    summary = json.loads(Path("out.csv.summary.json").read_text())
    assert summary["columns"]["area"]["unseen"] == pytest.approx((ROWS.area == "north").mean())
    assert summary["columns"]["age"]["out_of_range"] == pytest.approx((ROWS.age > 49).mean())
    assert summary["columns"]["income"]["training"]["missing"] == pytest.approx(loans().income.isna().mean())
    assert (
        summary["decisions"]
        == pd.read_csv("out.csv")
        .decision.value_counts()
        .reindex(["approve", "reject"], fill_value=0)
        .to_dict()
    )
    assert "shifted" not in succeed("score", "loans.gpuprior", "new.csv", "--out", "calm.csv").err


def test_tiny_data_trains_and_a_header_alone_scores(workspace):
    rows = loans(20).assign(constant=1, last_year=[0, 1] * 10)
    for outcome in (["bad"] + ["good"] * 19, rows.outcome):
        rows.assign(outcome=outcome).to_csv("train.csv", index=False)
        succeed("train", "job.toml")
        assert scores("train.csv").p_bad.between(0, 1, inclusive="neither").all()
    X, y = split(rows)
    assert PriorClassifier(device="cpu").fit(X, ["rare", *y[1:]]).predict_proba(X).shape == (20, 3)
    rows[:0].to_csv("header.csv", index=False)
    rows[:0].to_parquet("header.parquet")
    for source in ("header.csv", "header.parquet"):
        assert scores(source, "--keep", "id").shape == (0, 6)
        succeed("score", "loans.gpuprior", source, "--out", "folder", "--overwrite")
        assert pd.read_parquet("folder").shape == (0, 5)


LABELS = st.text(min_size=1, max_size=6).filter(lambda label: label == label.strip() and label.isprintable())


@settings(max_examples=60)
@given(
    st.lists(LABELS, min_size=1, max_size=6, unique=True),
    st.lists(st.tuples(st.integers(0, 6), st.floats(width=32)), max_size=20),
    st.sampled_from(["{}", " {} "]),
)
def test_the_encoder_gives_back_any_label_and_any_number_from_text(levels, rows, padding):
    schema = Schema((Feature("label", "category", tuple(levels)), Feature("number")), ("label", "number"))
    labels = [padding.format(levels[code]) if code < len(levels) else None for code, _ in rows]
    numbers = [padding.format(repr(number)) for _, number in rows]
    table = as_table(
        pa.table({"number": pa.array(numbers, pa.string()), "label": pa.array(labels, pa.string())})
    )
    matrix, unseen = schema.encode(table, "cpu")
    np.testing.assert_array_equal(matrix[0], [code if code < len(levels) else np.nan for code, _ in rows])
    np.testing.assert_array_equal(matrix[1], [number for _, number in rows])
    assert not unseen.any()
