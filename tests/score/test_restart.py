"""Output folders: killed, resumed, contested, and on S3. And memory, in real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from loans import loans, refusal, run, succeed

from gpuprior.files.folder import Folder
from gpuprior.files.location import Location
from gpuprior.files.sources import Piece
from gpuprior.score import run as batch

pytest_plugins = ["stores"]
SCORE = ["score", "loans.gpuprior", "rows.parquet", "--out", "scores", "--keep", "id", "--device", "cpu"]
# As at a terminal, even where the tests were started with SIGINT ignored.
COMMAND = [
    sys.executable,
    "-c",
    "import signal; from gpuprior.cli.commands import main;"
    "signal.signal(signal.SIGINT, signal.default_int_handler); main()",
]


@pytest.fixture
def rows(workspace, monkeypatch):
    monkeypatch.setattr(batch, "LEAST_PART_ROWS", 100)
    loans(1000, seed=4).to_parquet("rows.parquet", row_group_size=100)
    succeed(*SCORE)
    return pd.read_parquet("scores")


def stamps():
    return {path.name: path.stat().st_mtime_ns for path in Path("scores").glob("part-*")}


def test_a_second_run_does_only_what_is_missing_or_damaged(rows):
    assert rows.id.tolist() == loans(1000).id.tolist()
    before, summary = stamps(), json.loads(Path("scores/_summary.json").read_text())
    assert len(before) == 10
    assert "already finished" in succeed(*SCORE).err
    Path("scores/part-000003.parquet").unlink()
    Path("scores/part-000007.parquet").write_bytes(b"PAR1")
    succeed(*SCORE)
    assert {name for name, stamp in stamps().items() if stamp != before[name]} == {
        "part-000003.parquet",
        "part-000007.parquet",
    }
    pd.testing.assert_frame_equal(pd.read_parquet("scores"), rows)
    resumed = json.loads(Path("scores/_summary.json").read_text())
    assert (resumed["rows_reused"], resumed["decisions"], resumed["columns"]) == (
        800,
        summary["decisions"],
        summary["columns"],
    )


@pytest.mark.parametrize("what", ["model", "costs", "input", "variants"])
def test_parts_of_another_run_are_never_mixed_in(rows, what):
    Path("scores/_SUCCESS").unlink()
    Path("costs.toml").write_text("[costs.wait]\n")
    options = {"costs": ["--costs", "costs.toml"], "variants": ["--variants", "2"]}.get(what, [])
    if what == "model":
        succeed("train", "job.toml", "--set", "model.max_depth=1")
    if what == "input":
        loans(500).to_parquet("rows.parquet", row_group_size=100)
    before = stamps()
    assert f"another {what}. Pass --overwrite" in refusal(*SCORE, *options)
    assert stamps() == before
    succeed(*SCORE, *options, "--overwrite")
    assert len(pd.read_parquet("scores")) == (500 if what == "input" else 1000)
    assert not set(stamps().values()) & set(before.values())


def test_a_folder_has_one_writer_at_a_time(rows):
    job = json.loads(Path("scores/_job.json").read_text())
    with Folder(Location.of("scores"), job, 10).claimed(overwrite=False):
        assert "Another run is writing" in refusal(*SCORE, "--overwrite")
    pd.testing.assert_frame_equal(pd.read_parquet("scores"), rows)


def test_input_that_changes_during_the_run_is_not_marked_a_success(rows, monkeypatch):
    write = batch._write_parts
    monkeypatch.setattr(batch, "_write_parts", lambda *args: (write(*args), os.utime("rows.parquet", (1, 1))))
    assert "changed while it was being read" in refusal(*SCORE, "--overwrite")
    assert not Path("scores/_SUCCESS").exists()


def test_no_flipped_bit_in_a_finished_part_goes_unseen(workspace):
    loans(6).to_parquet("rows.parquet")
    succeed(*SCORE)
    path, expected = Path("scores/part-000000.parquet"), pq.read_table("scores")
    folder = Folder(Location.of("scores"), json.loads(Path("scores/_job.json").read_text()), 1)
    sound, counts = path.read_bytes(), folder.finished_parts()
    footer = sound.index(b"gpuprior")
    for at in [*range(footer), *range(footer, len(sound), 23)]:
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :])
        folder.remove_damaged(expected.schema)
        if path.exists():
            assert (pq.ParquetFile(path).read(), folder.finished_parts()) == (expected, counts), at


def test_a_part_with_a_damaged_score_is_scored_again(rows):
    part = Path("scores/part-000000.parquet")
    part.write_bytes(part.read_bytes().replace(rows.p_bad.to_numpy()[5].tobytes(), bytes(8)))
    assert "part-000000" in succeed(*SCORE).err
    pd.testing.assert_frame_equal(pd.read_parquet("scores"), rows)


@pytest.mark.parametrize("out", ["one.parquet", "s3://bank/one.parquet"])
def test_of_two_runs_on_one_file_only_one_succeeds(rows, request, monkeypatch, out):
    if "://" in out:
        request.getfixturevalue("bucket")
    drain, codes = batch._drain, []
    score = ["score", "loans.gpuprior", "--device", "cpu", "--out", out]

    def interrupted(*args):
        monkeypatch.setattr(batch, "_drain", drain)
        codes.append(run(*score, "new.csv").code)
        return drain(*args)

    monkeypatch.setattr(batch, "_drain", interrupted)
    codes.append(run(*score, "rows.parquet").code)
    assert {(0, 2): 300, (2, 0): 1000}[tuple(codes)] == len(pd.read_parquet(out))
    assert not list(Path().glob("*lock"))


@pytest.mark.parametrize("command", [SCORE, ["evaluate", "loans.gpuprior", "rows.parquet"]])
@pytest.mark.parametrize("columns", [slice(None), slice(2)])
def test_a_file_that_is_replaced_in_mid_run_is_named(workspace, monkeypatch, command, columns):
    loans(1000).to_parquet("rows.parquet", row_group_size=500)
    read = Piece.read

    def replaced(*args):
        loans(1000, seed=9).iloc[:, columns].to_parquet("rows.parquet", row_group_size=500)
        return read(*args)

    monkeypatch.setattr(Piece, "read", replaced)
    assert "rows.parquet changed while it was being read" in refusal(*command)


def test_polars_and_duckdb_read_the_folder(rows):
    import duckdb
    import polars

    for found in (
        polars.read_parquet("scores/*.parquet"),
        polars.scan_parquet("scores", hidden_file_prefix="_").collect(),
        duckdb.sql("FROM read_parquet('scores')"),
    ):
        assert pa.table(found)["p_bad"].to_pylist() == rows.p_bad.tolist()


def test_thousands_of_tiny_files_make_few_parts(workspace):
    Path("tiny").mkdir()
    content = loans(2).to_parquet()
    for at in range(1200):
        Path(f"tiny/{at}.parquet").write_bytes(content)
    succeed("score", "loans.gpuprior", "tiny/*.parquet", "--out", "scores", "--device", "cpu")
    assert (len(stamps()), len(pd.read_parquet("scores"))) == (1, 2400)


@pytest.mark.parametrize(
    ("stop", "options"),
    [(signal.SIGKILL, ["--cluster", "local", "--workers", "2"]), (signal.SIGTERM, []), (signal.SIGINT, [])],
)
def test_after_the_job_is_stopped_a_second_run_has_every_row_once(workspace, stop, options):
    rows = loans(500_000)
    rows.to_parquet("rows.parquet", row_group_size=1 << 15)
    score = [*SCORE, "--variants", "60"]
    with subprocess.Popen(
        [*COMMAND, *score, *options],
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        while not stamps() and job.poll() is None:
            time.sleep(0.005)
        os.killpg(job.pid, stop)
        notices = job.stderr.read()
    assert stop == signal.SIGKILL or (
        job.returncode == 1 and "Stopped" in notices and "Traceback" not in notices
    )
    assert not Path("scores/_SUCCESS").exists()
    succeed(*score)
    np.testing.assert_array_equal(pd.read_parquet("scores").id, rows.id)
    assert 0 < json.loads(Path("scores/_summary.json").read_text())["rows_reused"] < len(rows)
    assert not list(Path("scores").glob("_pending*"))


def peak_memory(*args):
    """In a fresh grandchild, since a child starts with its parent's peak."""
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    return int(
        subprocess.run(
            [sys.executable, "-c", measure, *COMMAND, *args], check=True, capture_output=True
        ).stdout.split()[-1]
    )


@pytest.mark.parametrize(("form", "out"), [("parquet", "scores"), ("csv", "scores.parquet")])
def test_ten_times_the_rows_need_no_more_memory(workspace, form, out):
    rows, peaks = pa.table(loans(1_000_000)), []
    for copies in (1, 10):
        write = pa.parquet.write_table if form == "parquet" else pyarrow.csv.write_csv
        write(pa.concat_tables([rows] * copies), f"rows.{form}")
        peaks.append(
            peak_memory(
                "score",
                "loans.gpuprior",
                f"rows.{form}",
                "--out",
                out,
                "--overwrite",
                "--keep",
                "id",
                "--device",
                "cpu",
                "--workers",
                "2",
            )
        )
    Path(f"rows.{form}").unlink()
    assert peaks[1] < 1.25 * peaks[0]


def test_input_output_and_models_can_be_on_s3(rows, bucket):
    for name in ("job.toml", "train.csv", "rows.parquet"):
        bucket.put(name, f"bank/{name}")
    succeed("train", "s3://bank/job.toml", "--device", "cpu")
    score = [
        "score",
        "s3://bank/loans.gpuprior",
        "s3://bank/r*.parquet",
        "--keep",
        "id",
        "--device",
        "cpu",
        "--out",
    ]
    succeed(*score, "s3://bank/scores")
    bucket.rm(["bank/scores/_SUCCESS", "bank/scores/part-000002.parquet"])
    assert "rows reused  900" in succeed(*score, "s3://bank/scores").out
    succeed(*score, "s3://bank/scores.parquet")
    bucket.invalidate_cache()
    for name in ("scores", "scores.parquet"):
        pd.testing.assert_frame_equal(pd.read_parquet(f"bank/{name}", filesystem=bucket), rows)
    assert "Cannot write" in refusal(*score, "s3://absent/scores.csv")
