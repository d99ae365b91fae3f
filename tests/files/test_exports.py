"""CSV files as Spark, R, Hive and spreadsheets write them: every row once, in its own columns."""

import csv
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from loans import loans, refusal, succeed

ROWS = loans(300, seed=1)
TEXT = ROWS.to_csv(index=False)
SCORE = ("score", "loans.gpuprior", "--out", "out.parquet", "--overwrite")


def scores(source, *options):
    succeed(*SCORE, source, *options)
    return pd.read_parquet("out.parquet")


def same_scores(source, *options):
    return scores(source, *options).equals(scores("new.csv"))


def zipped(members):
    with zipfile.ZipFile("x.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return "x.zip"


def test_a_zip_must_hold_one_file_beside_what_a_mac_adds(workspace):
    assert same_scores(zipped({"d/": "", "__MACOSX/d/._a.csv": "\0", "d/.DS_Store": "\0", "d/a.csv": TEXT}))
    assert 'holds "a.csv", "b.csv". Unpack it' in refusal(*SCORE, zipped({"a.csv": TEXT, "b.csv": TEXT}))


def test_zstd_is_unpacked_and_a_cut_one_is_refused(workspace):
    packed = pa.compress(TEXT.encode(), "zstd", asbytes=True)
    Path("x.csv.zst").write_bytes(packed)
    assert same_scores("x.csv.zst")
    Path("x.csv.zst").write_bytes(packed[:-100])
    assert "truncated" in refusal(*SCORE, "x.csv.zst").lower()


def test_text_that_is_only_named_like_a_workbook_is_read(workspace):
    Path("x.xls").write_text(TEXT)
    assert same_scores("x.xls")


@pytest.mark.parametrize("row", [0, 299])
def test_a_long_field_is_read_and_a_longer_one_is_never_dropped(workspace, row):
    for size in (200_000, 2_500_000):
        ROWS.assign(note=ROWS.area.mask(ROWS.index == row, "x, y" * (size // 4))).to_csv("x.csv", index=False)
        assert same_scores("x.csv")
    ROWS.assign(note=ROWS.area.mask(ROWS.index == row, "x" * 9_000_000)).to_csv("x.csv", index=False)
    assert f"line {row + 2}: the line is too long" in refusal(*SCORE, "x.csv")


def test_a_parent_folder_gives_no_column(workspace):
    Path("c1=7").mkdir()
    Path("c1=7/x.csv").write_text(TEXT)
    assert same_scores("c1=7/x.csv")


@pytest.mark.parametrize("typed", ["\\001", "\\x01", "\\u0001", "\x01"])
def test_hives_separator_can_be_typed(workspace, typed):
    ROWS.to_csv("x.csv", index=False, sep="\x01")
    assert same_scores("x.csv", "--delimiter", typed)


@pytest.mark.parametrize(
    "style", [{"doublequote": False, "escapechar": "\\"}, {"doublequote": True}], ids=["Spark", "standard"]
)
@pytest.mark.parametrize("before", [0, 30_000])
def test_quotes_and_backslashes_are_kept_however_and_wherever_they_are_escaped(workspace, style, before):
    notes = ["plain"] * before + ['12" pipe', 'say "a", "b"', "c:\\", '{"a": "\\"b\\", c"}', '5"']
    rows = ROWS.sample(len(notes), replace=True, random_state=0).assign(note=notes)
    rows.to_csv("x.csv", index=False, quoting=csv.QUOTE_NONNUMERIC, **style)
    assert scores("x.csv", "--keep", "note").note.tolist() == notes


def test_rs_row_names_are_read_but_a_stray_separator_is_not_taken_for_them(workspace):
    numbered = ROWS.set_axis(map(str, range(1, 301)))
    for style in ({"sep": "\t"}, {"quoting": csv.QUOTE_NONNUMERIC}):
        numbered.to_csv("x.csv", index_label=False, **style)
        assert same_scores("x.csv")
    numbered.to_csv("x.csv", index_label=False)
    assert "row.names=FALSE" in refusal(*SCORE, "x.csv")


@pytest.mark.parametrize("last", ["Total,3.5,14000,,90.1,31000,", 'Grand Total:,,,,,"31,000",\n,,,,,,\n'])
def test_a_last_row_of_totals_is_not_a_case(workspace, last):
    Path("x.csv").write_text(TEXT + last)
    for command in ((*SCORE, "x.csv"), ("train", "job.toml", "--set", "data.train=x.csv")):
        assert "row 301: the last row" in refusal(*command)


def test_total_may_be_a_label(workspace):
    ROWS.assign(id=["partial", "total"] * 150, area="NA").drop(columns="outcome").to_csv("x.csv", index=False)
    assert len(scores("x.csv")) == 300
