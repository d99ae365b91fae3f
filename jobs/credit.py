"""What a review team of fixed size saves, when its cases are chosen by cost and not by probability.

    python jobs/credit.py CREDIT_GMSC.csv FOLDER

This splits the data into FOLDER and runs credit.toml there. The data is not ours to ship.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd

import gpuprior


def run(borrowers, folder):
    """The evaluation under the job's limit, and the share that would be reviewed without it."""
    folder.mkdir(exist_ok=True)
    test = borrowers.sample(frac=0.5, random_state=0)
    borrowers.drop(test.index).to_parquet(folder / "train.parquet", index=False)
    test.to_parquet(folder / "test.parquet", index=False)
    job = shutil.copy(Path(__file__).with_suffix(".toml"), folder)
    subprocess.run([sys.executable, "-m", "gpuprior", "run", job], check=True)
    model = gpuprior.load(folder / "credit.gpuprior")
    return model.evaluate(test, test.SeriousDlqin2yrs), (
        model.decide(test, limits=[]).decision == "review"
    ).mean()


if __name__ == "__main__":
    found, unlimited = run(pd.read_csv(sys.argv[1]), Path(sys.argv[2]))
    print(f"\nWith no limit, {unlimited:.0%} would be reviewed.")
    print(
        f"Ranking by probability costs {found['ranking_cost']:,.0f}, "
        f"and least cost {found['total_cost']:,.0f}."
    )
