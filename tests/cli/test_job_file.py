import json
from collections import Counter
from pathlib import Path

import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from loans import JOB, loans, refusal, run, succeed

from gpuprior import InputError
from gpuprior.cli.job_file import DataSection, ModelSection, PriorSection, read_job
from gpuprior.files.location import Location

WHOLE = ["--set", "data.test=new.csv", "--set", "data.score=new.csv", "--set", "output.scores=out/scores.csv"]


def test_paths_are_relative_to_the_job_file_and_a_second_run_replaces_its_own_output(workspace, monkeypatch):
    monkeypatch.chdir(workspace.parent)
    for depth in (1, 2):
        printed = succeed("run", workspace / "job.toml", *WHOLE, "--set", f"model.max_depth={depth}").out
    assert "better than deciding by the prior alone" in printed
    assert len(pd.read_csv(workspace / "out/scores.csv")) == 300
    assert "Pass --overwrite" in refusal(
        "run",
        workspace / "job.toml",
        *WHOLE,
        "--set",
        "data.score=train.csv",
        "--set",
        "data.test=train.csv",
        "--set",
        "output.scores=new.csv",
    )


def test_weights_groups_validation_and_densities_come_from_the_job(workspace):
    loans().assign(w=2, customer=lambda rows: rows.index // 3).to_csv("train.csv", index=False)
    loans(300, 1).assign(w=1).to_csv("new.csv", index=False)
    changes = [
        "data.weight=w",
        "data.group=customer",
        "data.validation=new.csv",
        "densities.age=poisson",
        "data.categorical=['id']",
    ]
    assert (
        '"w", "customer", "last_year", "amount"'
        in succeed("train", "job.toml", *(word for own in changes for word in ("--set", own))).err
    )
    described = json.loads(succeed("inspect", "loans.gpuprior", "--json").out)
    assert (len(described["rounds"]), described["densities"]) == (1, {"age": "poisson"})
    assert described["columns"] == ["income", "age", "area", "last_year", "amount"]


def test_costs_and_variants_can_change_for_one_run(workspace):
    Path("costs.toml").write_text("[costs.watch]\nbad = 1\n[costs.wait]\ngood = 1\n")
    succeed("score", "loans.gpuprior", "new.csv", "--out", "plain.csv")
    succeed(
        "score", "loans.gpuprior", "new.csv", "--out", "other.csv", "--costs", "costs.toml", "--variants", "4"
    )
    plain, other = pd.read_csv("plain.csv"), pd.read_csv("other.csv")
    assert (other.decision == other.prediction.map({"good": "watch", "bad": "wait"})).all()
    assert 0 < (other.p_bad - plain.p_bad).abs().mean() < 0.02


def test_doctor_says_what_would_run():
    assert all(line in succeed("doctor").out for line in ("xgboost", "device auto", "Parquet reader"))


KEYS = st.sampled_from(
    [
        *(
            f"{name}.{key}"
            for name, section in {"data": DataSection, "model": ModelSection, "prior": PriorSection}.items()
            for key in section.model_fields
        ),
        "costs.approve",
        "costs.approve.bad",
        "densities.age",
        "tune.grid",
        "output.keep",
        "model.xgb_params.max_bin",
        "model.xgb_params.eta",
    ]
)
VALUES = st.sampled_from(
    [
        "0",
        "1",
        "-1",
        "0.5",
        "inf",
        "nan",
        "true",
        "age",
        "area",
        "outcome",
        "bad",
        "''",
        "[]",
        "{}",
        "['age']",
        "[1]",
        "count",
        "{bad='age'}",
        "[{when={age=30}, value=0.5}]",
        "[{when={area={min=1}}, value={bad=2}}]",
        "[{when={}, value=1}]",
        "2024-01-01",
        "{a=[1]}",
    ]
)


def test_any_change_to_a_job_trains_or_is_explained(tmp_path):
    loans(60).to_csv(tmp_path / "train.csv", index=False)
    (tmp_path / "job.toml").write_text(JOB.replace("25", "2"))
    codes = Counter()

    @settings(max_examples=120)
    @given(st.lists(st.tuples(KEYS, VALUES), min_size=1, max_size=2))
    def change(changes):
        words = [word for key, value in changes for word in ("--set", f"{key}={value}")]
        outcome = run("train", tmp_path / "job.toml", "--device", "cpu", *words)
        assert outcome.code == 0 or (outcome.code == 2 and outcome.err.count("Error: ") == 1)
        codes[outcome.code] += 1

    change()
    assert min(codes[0], codes[2]) >= 3


def test_a_mangled_job_file_is_read_or_explained(tmp_path):
    found = Counter()

    @settings(max_examples=150)
    @given(st.integers(0, len(JOB)), st.integers(0, 30), st.binary(max_size=5))
    def mangle(start, length, inserted):
        (tmp_path / "job.toml").write_bytes(JOB.encode()[:start] + inserted + JOB.encode()[start + length :])
        try:
            found[type(read_job(Location.of(tmp_path / "job.toml")).roles.labelling.target)] += 1
        except InputError:
            found[InputError] += 1

    mangle()
    assert min(found[str], found[InputError]) >= 3
