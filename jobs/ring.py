"""No line parts a ring from its core, but one parts their densities."""

import numpy as np
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from gpuprior import DensityFeatures


def ring_and_core(rng, rows):
    core = rng.normal(0, 1.75, (rows, 2))
    radius, angle = rng.normal(5, 0.5, rows), rng.uniform(0, 2 * np.pi, rows)
    ring = np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])
    return np.vstack([core, ring]), np.repeat([0, 1], rows)


def main():
    rng = np.random.default_rng(0)
    (X, y), (X_test, y_test) = ring_and_core(rng, 1000), ring_and_core(rng, 1000)
    models = {
        "raw columns": LinearSVC(),
        "normal densities": make_pipeline(DensityFeatures("normal"), StandardScaler(), LinearSVC()),
    }
    return {
        name: roc_auc_score(y_test, model.fit(X, y).decision_function(X_test))
        for name, model in models.items()
    }


if __name__ == "__main__":
    for name, auc in main().items():
        print(f"{name:20}AUC {auc:.3f}")
