"""An overconfident model misses mines. Variants soften it, so that the costs can act."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from gpuprior import Costs, CostSensitiveClassifier

COSTS = Costs({"M": {"R": 1}, "R": {"M": 100}})  # calling a mine a rock costs 100


def main(seeds=10):
    X = pd.read_csv(Path(__file__).parent / "data/sonar.csv.gz")
    y = X.pop("Class").to_numpy(str)
    # The keyword for no penalty differs between scikit-learn's releases.
    regression = make_pipeline(StandardScaler(), LogisticRegression(alpha=0, max_iter=10_000))

    def errors(answers):
        missed, alarms = ((y == "M") & (answers == "R")).sum(), ((y == "R") & (answers == "M")).sum()
        return missed, alarms, 100 * missed + alarms

    def mean_errors(variants):
        found = []
        for seed in range(seeds):
            model = CostSensitiveClassifier(regression, COSTS, variants, 0.5, random_state=seed)
            folds = StratifiedKFold(10, shuffle=True, random_state=seed)
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                found.append(errors(cross_val_predict(model, X.to_numpy(), y, cv=folds)))
        return np.mean(found, axis=0)

    return {
        "no variants": mean_errors(0),
        "10 variants": mean_errors(10),
        "always mine": errors(np.full(len(y), "M")),
    }


if __name__ == "__main__":
    for name, (missed, alarms, cost) in main().items():
        print(f"{name:14}{missed:5.1f} missed mines, {alarms:5.1f} false alarms, cost {cost:,.0f}")
