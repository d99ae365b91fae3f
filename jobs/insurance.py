"""Exposure scales a claim count, and helps most where there are few rows.

    python jobs/insurance.py [DATACAR.csv]

The second part needs De Jong and Heller's dataCar, which is not ours to ship.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from gpuprior import Prior, PriorRegressor


def doubling():
    """Each row's prediction with twice the policy holders, over its prediction as it is."""
    X = pd.read_csv(Path(__file__).parent / "data/mass_insurance.csv.gz")
    y = X.pop("Claims")
    model = PriorRegressor(task="count", prior=Prior(exposure="Holders"), categorical=["District"]).fit(X, y)
    return model.predict(X.assign(Holders=2 * X.Holders)) / model.predict(X)


def deviances(policies, splits=10):
    """Test deviance after training on 1,000 policies, as a mean over random splits."""
    X, y = policies.drop(columns=["numclaims", "clm", "claimcst0"], errors="ignore"), policies.numclaims
    models = {
        "without exposure": PriorRegressor(task="count", drop=["exposure"]),
        "with exposure": PriorRegressor(task="count", prior=Prior(exposure="exposure")),
    }
    found = dict.fromkeys(models, 0.0)
    for seed in range(splits):
        train, test = np.split(np.random.default_rng(seed).permutation(len(X)), [1000])
        for name, model in models.items():
            model.fit(X.iloc[train], y.iloc[train])
            found[name] += model.evaluate(X.iloc[test], y.iloc[test])["deviance"] / splits
    return found


if __name__ == "__main__":
    ratios = doubling()
    print(f"Doubling the exposure multiplies predictions by {ratios.min():.6f} to {ratios.max():.6f}")
    for path in sys.argv[1:]:
        for name, deviance in deviances(pd.read_csv(path)).items():
            print(f"{name:18}test deviance {deviance:.3f}")
