"""Each feature through each interface, on few rows and on many, with the default job's model."""

import tomllib
from functools import partial

import dask.dataframe as dd
import lightgbm
import pandas as pd

import gpuprior
from benchmarks.default_job import lay_out, process
from benchmarks.timing import race


def _features(setup, folder):
    """Each as its call in Python, and its command's words before and after the input."""
    path, options = folder / "model.gpuprior", {"device": setup.device}
    model = gpuprior.load(path, **options).set_params(n_jobs=setup.threads)
    loans, names = pd.read_parquet(setup.data / "lending_club.parquet"), model.model_.schema.names
    numbers = loans[list(names)].select_dtypes("number")
    lightgbm.train(
        {"objective": "binary", "verbose": -1}, lightgbm.Dataset(numbers, loans.bad), 300
    ).save_model(folder / "lightgbm.txt")
    imported = gpuprior.from_lightgbm(folder / "lightgbm.txt", **options).set_params(n_jobs=setup.threads)
    limited = tomllib.loads((folder / "limited.toml").read_text())
    within = {"costs": limited["costs"], "limits": [gpuprior.Limit(**own) for own in limited["limits"]]}

    def scoring(*words, file=path):
        return ("score", file), ("--out", folder / "ours.parquet", "--overwrite", *words)

    def evaluating(rows, **more):
        return model.evaluate(rows, rows["bad"], **more)

    return {
        "decide": (model.decide, *scoring()),
        "a LightGBM model": (imported.decide, *scoring(file=folder / "lightgbm.txt")),
        "two limits": (partial(model.decide, **within), *scoring("--costs", folder / "limited.toml")),
        "four reasons for all": (partial(model.decide, reasons=4), *scoring("--reasons", 4)),
        "contributions": (partial(model.decide, contributions=True), *scoring("--contributions")),
        "evaluate": (evaluating, ("evaluate", path), ()),
        "evaluate by month": (partial(evaluating, by="issue_d"), ("evaluate", path), ("--by", "issue_d")),
        "evaluate against a column": (
            partial(evaluating, against="int_rate"),
            ("evaluate", path),
            ("--against", "int_rate"),
        ),
    }


def _computed(call, lazy):
    found = call(lazy)
    return found.compute() if hasattr(found, "compute") else found


def table(setup):
    """Seconds. The frames are in memory, and the command starts, reads and writes."""
    found = {}
    for size in (1000, setup.rows):
        folder = lay_out(setup, size)
        rows = pd.read_parquet(source := folder / "rows.parquet")
        lazy = dd.from_pandas(rows, npartitions=2 * setup.threads).persist()
        for name, (call, before, after) in _features(setup, folder).items():
            command = process("-m", "gpuprior", *before, source, *after, "--device", setup.device)
            times, _ = race(setup, partial(call, rows), partial(_computed, call, lazy), command, seconds=0)
            for interface, seconds in zip(("frame", "dask", "command"), times, strict=True):
                found.setdefault(name, {})[f"{interface}, {size:,} rows"] = seconds
    return pd.DataFrame(found).T.reset_index(names="feature")
