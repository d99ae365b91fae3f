"""Under-fit trees crowd their probabilities in the middle, and leaf calibration spreads them."""

from pathlib import Path

from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.datasets import make_classification
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from gpuprior import LeafCalibratedClassifier, PriorClassifier

PLOT = Path(__file__).parent / "out/leaf_calibration.png"


def main(plot=PLOT):
    X, y = make_classification(12_000, 20, n_informative=8, flip_y=0.05, random_state=0)
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.5, random_state=0)
    weak = {"max_depth": 3, "learning_rate": 0.02, "n_estimators": 20, "early_stopping": False}
    trees = ExtraTreesClassifier(50, max_depth=5, random_state=0)
    pairs = {
        "booster": (PriorClassifier(**weak, calibration="none"), PriorClassifier(**weak)),
        "ExtraTrees": (trees, LeafCalibratedClassifier(trees)),
    }
    figure, found = Figure((9, 4), layout="constrained"), {}
    for axes, (name, pair) in zip(figure.subplots(1, 2), pairs.items(), strict=True):
        axes.plot([0, 1], [0, 1], ":", color="grey")
        for stage, model in zip(("before", "after"), pair, strict=True):
            p = model.fit(X, y).predict_proba(X_test)[:, 1]
            found[name, stage] = {"log loss": log_loss(y_test, p), "spread": p.std()}
            observed, predicted = calibration_curve(y_test, p, n_bins=10, strategy="quantile")
            axes.plot(predicted, observed, "o-", label=f"{stage}: log loss {log_loss(y_test, p):.3f}")
        axes.set(title=name, xlabel="probability, by decile", ylabel="observed rate")
        axes.legend(frameon=False)
    plot.parent.mkdir(exist_ok=True)
    figure.savefig(plot, dpi=90)
    return found


if __name__ == "__main__":
    for (name, stage), own in main().items():
        print(f"{name:12}{stage:8}log loss {own['log loss']:.3f}, standard deviation {own['spread']:.3f}")
    print(f"Reliability plot: {PLOT}")
