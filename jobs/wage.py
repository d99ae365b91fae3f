"""Tune a regression on bootstraps of a 70% split, and test the best cell on the rest."""

from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split

from gpuprior import PriorRegressor


def main():
    X = pd.read_csv(Path(__file__).parent / "data/wage.csv.gz").drop(columns="logwage")
    y = X.pop("wage")
    X, X_test, y, y_test = train_test_split(X, y, train_size=0.7, random_state=0)
    model = PriorRegressor(learning_rate=0.1, xgb_params={"min_child_weight": 10})
    model.tune(X, y, {"max_depth": [1, 2, 3], "n_estimators": [50, 100, 150]}, repeats=25)
    return model.tuning_, model.evaluate(X_test, y_test)["rmse"]


if __name__ == "__main__":
    grid, rmse = main()
    for cell in grid:
        print(
            cell["settings"], f"RMSE {cell['mean']:.2f} ± {cell['standard_error']:.2f}", "best" * cell["best"]
        )
    print(f"Test RMSE {rmse:.2f}")
