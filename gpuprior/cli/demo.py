"""The demo's files: the bundled job, and the bank marketing data split for it."""

import re
from importlib import resources
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from gpuprior.data.batches import Batching
from gpuprior.data.spelling import Dialect
from gpuprior.errors import InputError
from gpuprior.files.location import Location
from gpuprior.files.sources import Reading, Source

BUNDLED = resources.files("gpuprior") / "demo"
INTEREST = 0.25 * 0.02463  # what a subscriber earns the bank, as a share of the balance


def _files() -> dict[str, bytes]:
    packed = pa.py_buffer((BUNDLED / "bank_marketing.csv.gz").read_bytes())
    bank = pyarrow.csv.read_csv(pa.input_stream(packed, compression="gzip"))
    bank = bank.add_column(0, "client", pa.array(np.arange(1, len(bank) + 1)))
    bank = bank.append_column(
        "lost_interest", pa.array(np.maximum(bank["balance"].to_numpy() * INTEREST, 1).round(2))
    )
    held_out = np.arange(len(bank)) % 5 == 0
    files = {"job.toml": (BUNDLED / "job.toml").read_bytes()}
    for name, rows in (("train.csv", ~held_out), ("test.csv", held_out)):
        sink = pa.BufferOutputStream()
        pyarrow.csv.write_csv(bank.filter(rows), sink, pyarrow.csv.WriteOptions(quoting_style="none"))
        files[name] = sink.getvalue().to_pybytes()
    return files


def lay_out(folder: str) -> str:
    """Write the demo into a folder, replacing nothing. Returns the job file's path."""
    files = {Location.of(folder) / name: content for name, content in _files().items()}
    for where, content in files.items():
        if where.exists() and where.read() != content:
            raise InputError(
                f"{where} is not the demo's own. Name another folder, "
                "or run your version with `gpuprior run`."
            )
    for where, content in files.items():
        where.write(content)
    return next(iter(files)).url


def some_reasons(scores: str, most: int = 5) -> list[list[Any]]:
    """A heading, and the likeliest few of the scored rows that have reasons."""
    source = Source.open(scores, Dialect())
    names = [name for name in source.names if re.fullmatch(r"client|p_yes|reason_\d+", name)]
    table = next(iter(Reading(source.files, tuple(names), Batching("cpu", len(names)))))
    rows = pa.table({name: table.arrow(name) for name in names}).to_pylist()
    rows.sort(key=lambda row: -float(row.get("p_yes", 0)))
    found = [[own or "" for own in row.values()] for row in rows if row.get("reason_1")][:most]
    return [names, *found] if found else []
