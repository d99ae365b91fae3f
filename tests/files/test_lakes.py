"""Tables with a commit log: every row of one version, or a refusal that names the format."""

import datetime
import json
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from loans import loans, refusal, succeed

import gpuprior
from gpuprior.score import run as batch

pytest_plugins = ["stores"]


def score(source, *options):
    return ["score", "loans.gpuprior", source, "--out", "scores", "--keep", "id", "--device", "cpu", *options]


def assert_scores_are_of(table):
    rows = table.to_pyarrow_table().to_pandas().sort_values("id")
    found = pd.read_parquet("scores").sort_values("id")
    assert found.id.tolist() == rows.id.tolist()
    assert found.p_bad.tolist() == gpuprior.load("loans.gpuprior", device="cpu").decide(rows).p_bad.tolist()
    return found, rows


@pytest.mark.parametrize("where", ["table", "s3://bank/table"])
def test_a_delta_table_gives_its_present_rows(workspace, request, where):
    if "://" in where:
        request.getfixturevalue("bucket")
    rows = loans(400).assign(branch=["007", "a b/%41", None, "7"] * 100, day=datetime.date(2026, 1, 2))
    write_deltalake(where, rows.assign(income=0.0), partition_by=["branch", "day"])
    write_deltalake(where, rows[:300], mode="overwrite")
    write_deltalake(where, rows[300:].assign(added="late"), mode="append", schema_mode="merge")
    DeltaTable(where).delete("age > 70")
    succeed(*score(where, "--keep", "branch", "--keep", "day", "--keep", "added"))
    found, expected = assert_scores_are_of(DeltaTable(where))
    kept = ["branch", "day", "added"]
    assert pa.table(found[kept]).select(kept).to_pydict() == pa.table(expected[kept]).select(kept).to_pydict()
    assert json.loads(Path("scores/_summary.json").read_text())["input"]["version"] == 3


def test_a_restart_finishes_the_version_that_it_began(workspace, monkeypatch):
    monkeypatch.setattr(batch, "LEAST_PART_ROWS", 10)
    write_deltalake("table", loans(400), partition_by=["area"])
    succeed(*score("table"))
    write_deltalake("table", loans(200, seed=1), mode="overwrite")
    assert "another input and table version" in refusal(*score("table"))

    def interrupt():
        for name in ("_SUCCESS", "part-000001.parquet"):
            Path("scores", name).unlink()

    interrupt()
    assert "begun on version 0" in succeed(*score("table")).err
    assert_scores_are_of(DeltaTable("table", 0))
    interrupt()
    DeltaTable("table").vacuum(0, dry_run=False, enforce_retention_duration=False)
    assert "Pass --overwrite to score version" in refusal(*score("table"))
    succeed(*score("table", "--overwrite"))
    assert_scores_are_of(DeltaTable("table"))


@pytest.mark.parametrize(
    ("features", "settings", "named"),
    [
        (["deletionVectors"], {}, "deletionVectors"),
        (None, {"delta.columnMapping.mode": "name"}, "columnMapping"),
        (["ofTheFuture"], {}, "ofTheFuture"),
    ],
)
def test_delta_features_that_change_a_files_meaning_are_refused(workspace, features, settings, named):
    write_deltalake("table", loans(30), configuration=settings)
    if features:
        protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
        protocol |= {"readerFeatures": features, "writerFeatures": features}
        Path(f"table/_delta_log/{1:020}.json").write_text(json.dumps({"protocol": protocol}))
    assert named in refusal(*score("table"))


def test_without_the_library_the_extra_is_named(workspace, monkeypatch):
    write_deltalake("table", loans(30))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert '"delta" extra' in refusal(*score("table"))


LAYOUTS = {
    "Delta": ("data/a.parquet", f"_delta_log/{0:020}.json"),
    "Iceberg": ("data/a.parquet", "metadata/00000-8f0ad35e-5a2f-4e43-a1b0-c1fb6e6c5c11.metadata.json"),
    "Hudi": ("data/a.parquet", ".hoodie/hoodie.properties"),
    "Paimon": ("data/a.parquet", "snapshot/snapshot-1"),
    "Spark streaming": ("data/a.parquet", "_spark_metadata/0"),
    "Hive ACID": ("data/delta_0000001_0000001_0000/a.parquet",),
    "Databricks": ("data/part-00000-tid-11-a-c000.parquet", "data/part-00000-tid-22-b-c000.parquet"),
    "DuckLake": ("data/ducklake-0198a3c2-7b1e-7c55-9a53-0d5c1f6e2b11.parquet",),
}


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_tables_files_are_not_read_as_plain_ones_by_any_path(workspace, kind):
    for name in LAYOUTS[kind]:
        Path("lake/t", name).parent.mkdir(parents=True, exist_ok=True)
        loans(30).to_parquet(f"lake/t/{name}")
    Path("link").symlink_to("lake/t/data")
    paths = ["lake", "lake/*", "lake/**/*.parquet", "lake/*/data", "lake/t/d*", "lake/t/data", "link"]
    for path in paths + ["lake/t"] * (kind != "Delta"):
        assert kind in refusal(*score(path)), path


def test_a_table_on_s3_is_seen_from_below_and_above(workspace, bucket):
    for name in LAYOUTS["Iceberg"]:
        bucket.pipe(f"bank/t/{name}", loans(30).to_parquet())
    for path in ("", "/t/data", "/*/data/*.parquet"):
        assert "s3://bank/t is an Iceberg table" in refusal(*score(f"s3://bank{path}"))


def test_plain_files_beside_a_table_are_read(workspace):
    write_deltalake("lake/table", loans(30))
    Path("lake/metadata").mkdir()
    loans(40).to_parquet("lake/metadata/a.parquet")
    succeed(*score("lake/meta*"))
    assert len(pd.read_parquet("scores")) == 40
