"""The commands as real processes, which import only what they need."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from loans import in_a_process, loans, split

import gpuprior


def test_each_command_runs_on_its_own(workspace):
    tuning = ["--set", "tune.grid.max_depth=[1,2]", "--set", "tune.repeats=2"]
    assert "best" in in_a_process("tune", "job.toml", *tuning)
    assert "Report" in in_a_process(
        "run", "job.toml", "--set", "data.test=new.csv", "--set", "output.report=r.html"
    )
    model, (X, y) = gpuprior.load("loans.gpuprior"), split(loans(300, seed=1))
    evaluated = json.loads(in_a_process("evaluate", "loans.gpuprior", "new.csv", "--json"))
    assert evaluated["log_loss"] == pytest.approx(model.evaluate(X, y)["log_loss"])
    assert json.loads(in_a_process("inspect", "loans.gpuprior", "--json")) == model.inspect()
    assert "m.ubj" in in_a_process("export", "loans.gpuprior", "--out", "m.ubj")
    assert "CSV reader" in in_a_process("doctor")


@pytest.mark.parametrize("out", ["scores.parquet", "scores.csv"])
def test_a_kept_period_stays_a_period(workspace, out):
    rows = loans(20).assign(month=pd.period_range("2024-01", periods=20, freq="M"))
    rows.to_parquet("rows.parquet")
    in_a_process("score", "loans.gpuprior", "rows.parquet", "--out", out, "--keep", "month")
    found = (pd.read_csv if out.endswith("csv") else pd.read_parquet)(out)
    assert found.month.astype(str).tolist() == rows.month.astype(str).tolist()


def peak_of(*words):
    """Megabytes."""
    Path("peak.py").write_text(
        "import atexit, runpy, sys\n"
        "atexit.register(lambda: print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]))\n"
        "del sys.argv[1:3]\n"
        "runpy.run_module('gpuprior', run_name='__main__')\n"
    )
    return int(in_a_process(*words, "--workers", "2", under=["peak.py"]).split()[-1]) / 1024


@pytest.mark.parametrize("form", ["parquet", "repeated.parquet", "csv"])
def test_long_kept_text_takes_bounded_memory(workspace, form):
    rows = loans(40_000)
    notes = [("x" * 20_000 if "repeated" in form else f"{at:020}" * 1000) for at in range(2000)]
    table = pa.table(rows).append_column("note", pa.chunked_array([pa.array(notes)] * 20))
    (pa.csv.write_csv if form == "csv" else pq.write_table)(table, f"rows.{form}")
    peak = peak_of("score", "loans.gpuprior", f"rows.{form}", "--out", "scores.parquet", "--keep", "note")
    Path(f"rows.{form}").unlink()
    assert pq.read_metadata("scores.parquet").num_rows == len(rows)
    assert peak < 1000  # the text alone is 800


def test_evaluating_a_thousand_classes_takes_bounded_memory(workspace):
    rows = pd.DataFrame({"x": np.random.default_rng(0).random(30_000), "y": np.arange(30_000) % 1000})
    options = {"n_estimators": 1, "max_depth": 1, "early_stopping": False, "calibration": "none"}
    gpuprior.PriorClassifier(**options, device="cpu").fit(rows[["x"]][:5000], rows.y[:5000]).save("model")
    rows.to_parquet("rows.parquet")
    assert peak_of("evaluate", "model", "rows.parquet", "--device", "cpu") < 800
