"""Write the data of `synthetic.toml`, a file at a time.

python jobs/synthetic.py [--rows 100_000_000] [--out jobs/out/synthetic]
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit

FILE_ROWS = 1_000_000


def loans(first, rows, seed):
    rng = np.random.default_rng([seed, first])
    x, region = rng.standard_normal((20, rows), np.float32), rng.integers(0, 12, rows)
    known = x[0] - 0.5 * x[1] - 2.5  # all that last year's model knew
    margin = known + np.sin(2 * x[2]) + 0.5 * x[3] * x[4] + 0.1 * (region - 6)
    return pa.table(
        {
            "id": np.arange(first, first + rows),
            **{f"x{at}": column for at, column in enumerate(x)},
            "region": pa.array([f"region {at}" for at in range(12)]).take(region),
            "last_year": expit(known),
            "amount": rng.lognormal(6, 0.7, rows).round(),
            "outcome": pa.array(["good", "bad"]).take((rng.random(rows) < expit(margin)).astype(np.int8)),
        }
    )


def main(rows, out):
    for seed, (name, size) in enumerate({"train": rows // 10, "test": rows // 100, "score": rows}.items()):
        (out / name).mkdir(parents=True, exist_ok=True)
        for first in range(0, size, FILE_ROWS):
            table = loans(first, min(FILE_ROWS, size - first), seed)
            pq.write_table(
                table,
                out / name / f"{first // FILE_ROWS:05}.parquet",
                row_group_size=250_000,
                use_dictionary=["region", "outcome"],
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000, help="to score; a tenth as many train")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "out/synthetic")
    main(**vars(parser.parse_args()))
