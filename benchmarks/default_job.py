"""The default job on a real table with text columns: costs, a kept column and drift, each as a process."""

import compileall
import json
import os
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

import gpuprior
from benchmarks.timing import Result, race

WORK = "The default job, on lending_club"
COSTS = {"approve": {1: "0.6 * loan_amnt", 0: "-0.15 * loan_amnt"}, "decline": {}}
REVIEWED = """
[costs.approve]
1 = "0.6 * loan_amnt"
0 = "-0.15 * loan_amnt"
[costs.decline]
[costs.review]
1 = "80 + 0.2 * loan_amnt"
0 = "80 - 0.13 * loan_amnt"
"""
LIMITS = """
[[limits]]
action = "review"
max_share = 0.02
[[limits]]
action = "approve"
budget = {budget}
spend = "loan_amnt"
"""


def lay_out(setup, rows):
    """A model of 300 trees, the same size of forest for the rivals, and the rows as Parquet and as CSV."""
    folder = setup.out / f"default job, {rows} rows"
    if (folder / "rows.csv").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    loans = pd.read_parquet(setup.data / "lending_club.parquet").drop(columns=["outcome_profit", "sub_grade"])
    X, y = loans.drop(columns="bad"), loans.bad
    options = {"n_estimators": 300, "early_stopping": False, "folds": 1, "variants": 0, "learning_rate": 0.02}
    model = gpuprior.PriorClassifier(costs=COSTS, include=["loan_amnt"], **options).fit(X, y)
    model.save(folder / "model.gpuprior")
    (folder / "features.json").write_text(json.dumps(model.inspect()["features"]))
    # oneDAL has no categorical splits, so the rivals split on the codes as numbers.
    xgboost.train(
        {"objective": "binary:logistic", "eta": 0.02}, xgboost.DMatrix(model.transform(X), y), 300
    ).save_model(folder / "rival.ubj")
    (folder / "reviewed.toml").write_text(REVIEWED)
    (folder / "limited.toml").write_text(
        REVIEWED + LIMITS.format(budget=round(0.3 * rows * X.loan_amnt.mean()))
    )

    table, rng = pa.Table.from_pandas(loans).replace_schema_metadata(), np.random.default_rng(0)
    with pq.ParquetWriter(folder / "rows.parquet", table.schema.append(pa.field("id", pa.int64()))) as writer:
        for ids in np.array_split(np.arange(rows), -(-rows // 1_000_000)):
            writer.write_table(table.take(rng.integers(len(table), size=len(ids))).append_column("id", [ids]))
    pl.scan_parquet(folder / "rows.parquet").with_columns(pl.col(pl.Datetime).cast(pl.Date)).sink_csv(
        folder / "rows.csv"
    )
    return folder


def process(*words, **options):
    return partial(
        subprocess.run, [sys.executable, *map(str, words)], check=True, capture_output=True, **options
    )


def whole(setup):
    if not setup.data or not (setup.data / "lending_club.parquet").exists():
        return
    compileall.compile_dir(Path(gpuprior.__file__).parent, quiet=1)  # as an installer does
    rows = 10 * setup.rows
    folder, few = lay_out(setup, rows), lay_out(setup, 1000)

    def ours(command, source, *words, cores=setup.threads):
        pinned = partial(os.sched_setaffinity, 0, sorted(os.sched_getaffinity(0))[:cores])
        return process(
            "-m",
            "gpuprior",
            command,
            folder / "model.gpuprior",
            source,
            "--device",
            setup.device,
            *words,
            preexec_fn=pinned,
        )

    def score(source, out="ours.parquet", *words, **options):
        return ours("score", source, "--out", folder / out, "--keep", "id", "--overwrite", *words, **options)

    def timed(*calls):
        return race(setup, *calls, seconds=0, least=3)[0]

    rivals = (
        {"none": ("Polars with no model", 0.6), "onedal": ("Polars and oneDAL", 2)}
        if find_spec("daal4py")
        else {"none": ("Polars with no model", 0.6)}
    )
    script, threads = Path(__file__).with_name("with_polars.py"), {"POLARS_MAX_THREADS": str(setup.threads)}
    for form, label in (("parquet", "Parquet"), ("csv", "CSV")):
        source = folder / f"rows.{form}"
        seconds, *theirs = timed(
            score(source),
            *(process(script, kind, folder, source, env=os.environ | threads) for kind in rivals),
        )
        for (rival, target), own in zip(rivals.values(), theirs, strict=True):
            yield Result(WORK, f"{label} to Parquet", rows, rival, seconds, own, target)

    source = folder / "rows.parquet"
    others = {
        "to CSV": (score(source, "ours.csv"), 1 / 1.5),
        "to a folder": (score(source, "parts"), None),
        "evaluate": (ours("evaluate", source), 1 / 1.5),
        "with 4 reasons for each decline": (
            score(source, "ours.parquet", "--costs", folder / "reasons.toml"),
            None,
        ),
        "on --cluster local": (score(source, "parts", "--cluster", "local"), None),
    }
    (folder / "reasons.toml").write_text('[reasons]\nonly = ["decline"]')
    plain, *times = timed(score(source), *(call for call, _ in others.values()))
    for (name, (_, target)), seconds in zip(others.items(), times, strict=True):
        yield Result(WORK, name, rows, "Parquet to Parquet", seconds, plain, target)
    times = timed(
        *(
            score(source, "ours.parquet", "--costs", folder / f"{name}.toml")
            for name in ("limited", "reviewed")
        )
    )
    yield Result(WORK, "three actions, two limits", rows, "no limits", *times, 1 / 1.5)
    both, one, *starts = timed(
        *(
            score(own / "rows.parquet", f"{own.name}.parquet", cores=cores)
            for own in (folder, few)
            for cores in (2, 1)
        )
    )
    yield Result(WORK, "two cores, less start-up", rows, "one core", both - starts[0], one - starts[1], 1.8)
    yield Result(
        WORK,
        "start-up",
        1000,
        "Polars with no model",
        starts[0],
        *timed(process(script, "none", few, few / "rows.parquet")),
        None,
    )
