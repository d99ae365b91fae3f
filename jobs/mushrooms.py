"""How poisonous do musty mushrooms score, with a prior used rightly and wrongly?"""

from pathlib import Path

import numpy as np
import pandas as pd

from gpuprior import Prior, PriorClassifier, Rule

DATA = Path(__file__).parent / "data"


def main():
    train, test = (pd.read_csv(DATA / f"mushroom_{part}.csv.gz") for part in ("train", "test"))
    musty = test[test.odor == "musty"]

    def fit(rows, prior=None, rounds=30):
        return PriorClassifier(
            prior=prior,
            positive="poisonous",
            max_depth=2,
            learning_rate=0.05,
            n_estimators=rounds,
            early_stopping=False,
            calibration="none",
            xgb_params={"subsample": 1, "colsample_bynode": 1},
        ).fit(rows.drop(columns="class"), rows["class"])

    def poisonous(model, **columns):
        return model.decide(musty.assign(**columns)).p_poisonous.mean()

    rule = Prior(rules=[Rule(when={"odor": "musty"}, value={"poisonous": 0.9}, strength=np.inf)])
    never_musty = train[train.odor != "musty"]
    margin = Prior(margin="margin")
    tutorial = fit(train.assign(margin=np.log(np.where(train.odor == "musty", 0.1, 0.9))), margin)
    return {
        "no prior": poisonous(fit(train)),
        "90% rule": poisonous(fit(train, rule)),
        "none in training, no prior": poisonous(fit(never_musty)),
        "none in training, 90% rule": poisonous(fit(never_musty, rule)),
        "tutorial: 5 rounds, zero margin": poisonous(fit(train.assign(margin=0.0), margin, 5), margin=0.0),
        "tutorial: margin dropped at scoring": poisonous(tutorial, margin=0.0),
        "tutorial: margin kept": poisonous(tutorial, margin=np.log(0.1)),
    }


if __name__ == "__main__":
    for name, probability in main().items():
        print(f"{name:40}{probability:.1%}")
