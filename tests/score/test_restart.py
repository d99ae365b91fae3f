"""Output folders: killed, resumed, contested, and on S3. And memory, in real processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from loans import loans, refusal, succeed

from gpuprior.files.folder import Folder
from gpuprior.files.location import Location
from gpuprior.score import run as batch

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
    assert "changed while it was being scored" in refusal(*SCORE, "--overwrite")
    assert not Path("scores/_SUCCESS").exists()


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


@pytest.fixture
def bucket(monkeypatch):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    dummies = {
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in {**dummies, "AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    s3 = fsspec.filesystem("s3")
    s3.mkdir("bank")
    yield s3
    server.stop()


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
