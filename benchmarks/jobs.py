"""Whole jobs, from files to files, through the command line and through Dask."""

import shutil
import subprocess
import sys
from functools import partial

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import models, scoring
from benchmarks.timing import Result, agree, race

FILE_ROWS = 250_000
NAMES = [str(at) for at in range(28)]


def write_input(setup, case, rows, form):
    folder = setup.out / f"input-{form}"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    table = pa.table(list(case.rows(np, min(rows, FILE_ROWS)).T), NAMES)
    for at in range(max(1, rows // FILE_ROWS)):
        write = partial(pq.write_table, use_dictionary=False) if form == "parquet" else pyarrow.csv.write_csv
        write(table, folder / f"{at:05}.{form}")
    return folder, len(table) * max(1, rows // FILE_ROWS)


def command(setup, source, out, *options):
    words = [
        "score",
        setup.out / "model.gpuprior",
        source,
        "--out",
        out,
        "--overwrite",
        "--device",
        setup.device,
        *options,
    ]
    return partial(
        subprocess.run, [sys.executable, "-m", "gpuprior", *map(str, words)], check=True, capture_output=True
    )


def assembled(case, moves, frame):
    """What a user would write with pandas and XGBoost."""
    p, reject = scoring.rival_decisions(case.booster.inplace_predict, frame.to_numpy(np.float32), moves)
    return pd.DataFrame(
        {
            "p_0": 1 - p,
            "p_1": p,
            "prediction": (p > 0.5).astype(int),
            "decision": np.where(reject, "reject", "approve"),
            "expected_cost": np.minimum(5 * p, 1 - p),
        }
    )


def files(setup):
    """Our time includes starting Python and loading the model. The rival's includes neither."""
    case = models.synthetic_case(setup, "500 × depth 6")
    model = scoring.with_variants(setup, case)
    model.save(setup.out / "model.gpuprior")
    case.booster.set_param({"nthread": 1})  # Dask runs a partition on each thread
    job, ours, theirs = partial(assembled, case, model.model_.moves), setup.out / "ours", setup.out / "theirs"
    meta = job(pd.DataFrame(np.zeros((1, 28), np.float32)))[:0]
    for form, read in (("csv", dd.read_csv), ("parquet", dd.read_parquet)):
        source, rows = write_input(
            setup, case, min(setup.rows, 10_000_000) if form == "csv" else setup.rows, form
        )

        def rival(source=source, read=read):
            scored = read(f"{source}/*").map_partitions(job, meta=meta)
            scored.to_parquet(
                theirs, overwrite=True, write_index=False, compute_kwargs={"num_workers": setup.threads}
            )

        times, _ = race(
            setup, command(setup, source, ours, "--workers", setup.threads), rival, seconds=0, least=1
        )
        agree(
            *(pd.read_parquet(min(folder.glob("part*"))).p_1[:10_000].to_numpy() for folder in (ours, theirs))
        )
        label = "CSV" if form == "csv" else "Parquet"
        yield Result(
            "Files, 500 × depth 6",
            f"{label} to Parquet, 10 variants",
            rows,
            "Dask, pandas and XGBoost",
            *times,
            3,
        )

    (cluster,), _ = race(
        setup, command(setup, source, ours, "--cluster", "cuda" if setup.gpu else "local"), seconds=0, least=1
    )
    yield Result(
        "Files, 500 × depth 6",
        "the same with --cluster, its start included",
        rows,
        "Dask, pandas and XGBoost",
        cluster,
        times[1],
        3,
    )
    reading, _ = race(setup, lambda: [len(pq.read_table(file)) for file in source.iterdir()], seconds=0)
    yield Result(
        "Files, 500 × depth 6",
        "the same without --cluster",
        rows,
        "only reading the files",
        times[0],
        *reading,
        None,
    )

    lazy, plain = dd.read_parquet(source), scoring.imported(setup, case)
    times, answers = race(
        setup,
        lambda: plain.predict_proba(lazy).compute(),
        lambda: lazy.map_partitions(
            lambda frame: pd.Series(case.booster.inplace_predict(frame.to_numpy())), meta=("p", "f4")
        ).compute(),
        least=2,
    )
    agree(answers[0], answers[1].to_numpy())
    yield Result("Files, 500 × depth 6", "a Dask frame, no variants", rows, "Dask and XGBoost", *times, 1)


def start_up(setup):
    case = models.synthetic_case(setup, "500 × depth 6")
    scoring.imported(setup, case).save(setup.out / "model.gpuprior")
    source, rows = write_input(setup, case, 1000, "parquet")
    python = partial(partial, subprocess.run, check=True, capture_output=True)
    times, _ = race(
        setup,
        command(setup, source, setup.out / "small.parquet"),
        python([sys.executable, "-m", "gpuprior", "--help"]),
        python([sys.executable, "-c", "import xgboost, pyarrow"]),
        least=5,
    )
    yield Result(
        "Start-up", "gpuprior score, second run", rows, "import xgboost, pyarrow", times[0], times[2], None
    )
    yield Result("Start-up", "gpuprior --help", 0, "import xgboost, pyarrow", times[1], times[2], None)
