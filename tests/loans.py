"""A small made-up loan book, and the command line run on it."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from scipy.special import expit

from gpuprior.cli import commands

QUICK = {"n_estimators": 25, "learning_rate": 0.2, "max_depth": 3, "device": "cpu"}
COSTS = {"approve": {"bad": "amount", "good": -20}, "reject": {}, "review": {"bad": 5, "good": -8}}
JOB = """
[data]
train = "train.csv"
target = "outcome"
positive = "bad"
drop = ["id"]

[model]
path = "loans.gpuprior"
n_estimators = 25
learning_rate = 0.2
max_depth = 3
variants = 0

[prior]
column = "last_year"

[costs.approve]
bad = "amount"
good = -20
[costs.reject]
"""


def loans(rows=1500, seed=0):
    rng = np.random.default_rng(seed)
    known, income = rng.normal(-1, 1, rows), rng.normal(0, 1, rows).round(3)
    age, area = rng.integers(18, 80, rows), rng.choice(["north", "south", "NA", "None"], rows)
    margin = known - income + (area == "NA") - (age - 50) / 30
    return pd.DataFrame(
        {
            "id": np.arange(rows) + 2**62,
            "income": np.where(rng.random(rows) < 0.05, np.nan, income),
            "age": age,
            "area": area,
            "last_year": expit(known).round(4),
            "amount": rng.integers(10, 200, rows).astype(float),
            "outcome": np.where(rng.random(rows) < expit(margin), "bad", "good"),
        }
    )


def split(frame, target="outcome"):
    return frame.drop(columns=[target, "id"], errors="ignore"), frame[target]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def run(*args):
    """The real entry point, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["gpuprior", *map(str, args)]),
        mock.patch.multiple(commands, signal=mock.DEFAULT, gc=mock.DEFAULT),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            commands.main()
        except SystemExit as leaving:
            return Outcome(leaving.code or 0, out.getvalue(), err.getvalue())
    raise AssertionError("The command did not exit.")


def in_a_process(*words, under=(), **env):
    """The standard output of a command that must succeed, run as users run it."""
    command = [sys.executable, *under, "-m", "gpuprior", *map(str, words)]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return done.stdout


def succeed(*args):
    outcome = run(*args)
    assert outcome.code == 0, outcome.err
    return outcome


def refusal(*args):
    """The one message of a command that must exit with 2."""
    outcome = run(*args)
    assert outcome.code == 2, outcome
    assert outcome.err.count("Error: ") == 1
    return outcome.err.partition("Error: ")[2]
