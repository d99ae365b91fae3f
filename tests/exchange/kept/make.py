"""Writes a folder of small models, and that version's own scores. Run it under each XGBoost to be kept."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import xgboost


def main():
    rng, here = np.random.default_rng(0), Path(__file__).parent
    X = pd.DataFrame({"a": rng.normal(size=120).round(2), "b": rng.normal(size=120).round(2)})
    X["grade"] = pd.Categorical(rng.choice([1, 2, 3, 7], len(X)))
    signal = 2 * X.a - X.b + 2 * (X.grade == 2) + rng.normal(size=len(X))
    X.loc[(signal > 1) & (rng.random(len(X)) < 0.5), "a"] = -999
    X.loc[::9, "b"] = np.nan
    X.to_csv(here / "rows.csv", index=False)

    small = {"n_estimators": 3, "max_depth": 2, "tree_method": "hist"}
    numbers, classes = X[["a", "b"]], np.digitize(signal, [-1, 2])
    models = {
        "binary.json": (xgboost.XGBClassifier(**small), numbers, signal > 1),
        "classes.ubj": (xgboost.XGBClassifier(**small), numbers, classes),
        "dart.json": (xgboost.XGBRegressor(**small, booster="dart", rate_drop=0.5), numbers, signal),
        "counts.ubj": (xgboost.XGBRegressor(**small, objective="count:poisson"), numbers, classes),
        "categories.json": (xgboost.XGBClassifier(**small, enable_categorical=True), X, signal > 1),
        "sentinel.json": (xgboost.XGBClassifier(**small, missing=-999), numbers, signal > 1),
    }
    folder, scores = here / ".".join(xgboost.__version__.split(".")[:2]), {}
    folder.mkdir(exist_ok=True)
    for name, (model, rows, target) in models.items():
        model.fit(rows, target * 1).save_model(folder / name)
        scores[name] = getattr(model, "predict_proba", model.predict)(rows).astype(float).round(7).tolist()
    (folder / "scores.json").write_text(json.dumps(scores))
    if folder.name == "1.7":
        models["binary.json"][0].get_booster().save_model(folder / "old.model")


if __name__ == "__main__":
    main()
