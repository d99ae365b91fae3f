"""The demo, and the published examples in jobs/."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from loans import loans, refusal, succeed

JOBS = Path(__file__).parent.parent / "jobs"


def example(name):
    return runpy.run_path(str(JOBS / f"{name}.py"))


def test_the_demo_saves_over_its_prior_and_names_its_report(tmp_path):
    printed = succeed("demo", tmp_path).out
    assert 0.27 < float(re.search(r"log loss +(\S+) .*\n  normalised", printed)[1]) < 0.29
    assert float(re.search(r"savings over prior +(\S+)", printed)[1]) > 0.1
    assert "Last campaign" in printed.partition("calls, and why")[2]
    assert Path(re.search("Report: (.+)", printed)[1]).is_file()
    (tmp_path / "job.toml").write_text("# mine now")
    assert "not the demo's own" in refusal("demo", tmp_path)


def test_mushrooms():
    assert list(example("mushrooms")["main"]().values()) == pytest.approx(
        [0.60, 0.92, 0.51, 0.91, 0.485, 0.744, 0.225], abs=0.006
    )


def test_leaf_calibration(tmp_path):
    found = example("leaf_calibration")["main"](tmp_path / "plot.png")
    for name in ("booster", "ExtraTrees"):
        before, after = found[name, "before"], found[name, "after"]
        assert after["spread"] > 2 * before["spread"]
        assert after["log loss"] < 0.6 * before["log loss"]
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_ring():
    assert list(example("ring")["main"]().values()) == [
        pytest.approx(0.5, abs=0.07),
        pytest.approx(0.97, abs=0.015),
    ]


def test_wage():
    grid, rmse = example("wage")["main"]()
    assert len(grid) == 9
    assert min(cell["mean"] for cell in grid) == pytest.approx(34.33, abs=1.3)
    assert 31 < rmse < 37


def test_sonar():
    plain, varied, always = example("sonar")["main"](seeds=4).values()
    assert plain[0] == pytest.approx(22, abs=3)
    assert varied[0] < 4
    assert always[2] < varied[2] < plain[2]


def test_insurance():
    insurance, rng = example("insurance"), np.random.default_rng(0)
    np.testing.assert_allclose(insurance["doubling"](), 2)
    policies = pd.DataFrame({"exposure": rng.random(5000), "age": rng.integers(1, 7, 5000)})
    found = insurance["deviances"](policies.assign(numclaims=rng.poisson(0.15 * policies.exposure)), splits=2)
    assert found["with exposure"] < 0.96 * found["without exposure"]


def test_every_job_file_runs(tmp_path):
    jobs = shutil.copytree(JOBS, tmp_path / "jobs", ignore=shutil.ignore_patterns("out"))
    example("synthetic")["main"](30_000, jobs / "out/synthetic")
    borrowers = loans(2000).eval("C_FN = 10 * amount").eval("C_FP = amount")
    borrowers["SeriousDlqin2yrs"] = (borrowers.pop("outcome") == "bad").astype(int)
    borrowers[:1000].to_parquet(jobs / "train.parquet")  # for credit.toml, whose own data is not shipped
    borrowers[1000:].to_parquet(jobs / "test.parquet")
    for job in jobs.glob("*.toml"):
        succeed("tune" if "[tune]" in job.read_text() else "run", job)
    assert pd.read_csv(jobs / "out/mushrooms.csv").query(
        "odor == 'musty'"
    ).p_poisonous.mean() == pytest.approx(0.92, abs=0.006)
    assert len(pd.read_parquet(jobs / "out/synthetic/scores")) == 30_000
    subprocess.run(["bash", "-n", jobs / "dask_cuda.slurm"], check=True)
