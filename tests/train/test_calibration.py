from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
from loans import loans, split
from scipy.special import log_softmax, softmax
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import log_loss

import gpuprior
from gpuprior import InputError, LeafCalibratedClassifier, PriorClassifier
from gpuprior.forest.walk import Leaves
from gpuprior.method.losses import Loss
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import solvers

UNDER_FIT = {
    "n_estimators": 10,
    "learning_rate": 0.02,
    "max_depth": 3,
    "early_stopping": False,
    "device": "cpu",
}


def problem(classes, rows=3000):
    X, y = make_classification(2 * rows, 10, n_informative=6, n_classes=classes, random_state=0)
    return X[:rows].astype(np.float32), y[:rows], X[rows:].astype(np.float32), y[rows:]


@pytest.mark.parametrize("classes", [2, 3])
def test_the_native_solver_reaches_newtons_loss_on_the_explicit_one_hot_matrix(classes):
    X, y, *_ = problem(classes, 600)
    forest = PriorClassifier(**UNDER_FIT, calibration="none").fit(X, y).model_.forest
    rng, loss, penalty = np.random.default_rng(0), Loss("classification", forest.outputs), 10 / 0.8**2
    offset, weight, leaves = (
        rng.normal(size=(forest.outputs, 600)),
        rng.uniform(0.5, 1.5, 600),
        Leaves.of(forest, X.T),
    )
    one_hot = np.zeros((classes, 600, leaves.starts[-1]))
    for tree, ranks in enumerate(leaves.ranks):
        one_hot[forest.output[tree] + (classes == 2), np.arange(600), leaves.starts[tree] + ranks] = 1
    offsets = np.vstack([np.zeros((classes - forest.outputs, 600)), offset])

    def objective(w):
        return (
            -(weight * log_softmax(offsets + one_hot @ w, axis=0)[y, np.arange(600)]).sum()
            + penalty * w @ w / 2
        )

    newton = np.zeros(leaves.starts[-1])
    for _ in range(12):
        p = softmax(offsets + one_hot @ newton, axis=0)
        centred = one_hot - np.einsum("kr,krl->rl", p, one_hot)
        flat = (centred * np.sqrt(p * weight)[..., None]).reshape(-1, len(newton))
        gradient = penalty * newton - weight @ centred[y, np.arange(600)]
        newton -= np.linalg.solve(flat.T @ flat + penalty * np.eye(len(newton)), gradient)

    def design(rows):
        return [
            solvers.Design(Leaves.of(forest, X[rows].T), offset[:, rows], loss.dense(y[rows]), weight[rows])
        ]

    for parts in ([slice(None)], [slice(0, 100), slice(100, 100), slice(100, None)]):
        designs = Partitions([design(rows) for rows in parts])
        (tight,) = solvers.native(designs, loss, [10], [0.8], tolerance=1e-10)
        (default,) = solvers.native(designs, loss, [10], [0.8])
        assert objective(tight) == pytest.approx(objective(newton), rel=1e-7)
        assert objective(default) - objective(newton) < 0.1 * (objective(0 * newton) - objective(newton))


@pytest.mark.parametrize("classes", [2, 4])
def test_leaf_weights_mend_an_under_fit_booster_beyond_platt_scaling(classes, monkeypatch):
    X, y, new, new_y = problem(classes)
    raw = log_loss(new_y, PriorClassifier(**UNDER_FIT, calibration="none").fit(X, y).predict_proba(new))
    leaves = log_loss(new_y, PriorClassifier(**UNDER_FIT).fit(X, y).predict_proba(new))
    monkeypatch.setattr("gpuprior.train.calibration.STRENGTHS", ())
    platt = log_loss(new_y, PriorClassifier(**UNDER_FIT).fit(X, y).predict_proba(new))
    assert leaves < 0.97 * platt < 0.9 * raw


def test_calibration_tempers_an_over_fit_booster():
    (X, y), (new, new_y) = split(loans()), split(loans(seed=1))
    options = {"n_estimators": 150, "learning_rate": 0.5, "early_stopping": False, "device": "cpu"}
    raw, calibrated = (PriorClassifier(**options, calibration=kind).fit(X, y) for kind in ("none", "leaves"))
    assert log_loss(new_y, calibrated.predict_proba(new)) < 0.8 * log_loss(new_y, raw.predict_proba(new))


def test_scikit_learns_solver_does_as_well_as_the_native_one():
    X, y, new, new_y = problem(2)
    native, twin = (
        log_loss(new_y, PriorClassifier(**UNDER_FIT, solver=name).fit(X, y).predict_proba(new))
        for name in ("native", "sklearn")
    )
    assert twin == pytest.approx(native, rel=0.02)


def test_the_external_solvers_refuse_what_cuml_cannot_do(monkeypatch):
    with pytest.raises(InputError, match=r'two classes only. Use solver="native"'):
        PriorClassifier(**UNDER_FIT, solver="sklearn").fit(*problem(3)[:2])
    with pytest.raises(InputError, match="needs a GPU"):
        PriorClassifier(**UNDER_FIT, solver="cuml").fit(*problem(2)[:2])
    monkeypatch.setattr(solvers, "MOST_ENTRIES", 1000)
    with pytest.raises(InputError, match=r'at most 1,000 rows × trees.*Use solver="native"'):
        PriorClassifier(**UNDER_FIT, solver="sklearn").fit(*problem(2)[:2])


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "ensemble",
    [
        RandomForestClassifier(20, max_depth=3, random_state=0),
        lightgbm.LGBMClassifier(n_estimators=10, learning_rate=0.02, num_leaves=8, verbose=-1, n_jobs=1),
    ],
)
def test_other_libraries_trees_are_calibrated_too(ensemble, classes):
    X, y, new, new_y = problem(classes)
    calibrated = LeafCalibratedClassifier(ensemble, device="cpu").fit(X, y)
    assert calibrated.calibration_.strength > 0
    assert log_loss(new_y, calibrated.predict_proba(new)) < 0.82 * log_loss(
        new_y, ensemble.fit(X, y).predict_proba(new)
    )


@pytest.mark.parametrize(("options", "fitted"), [({"device": "cpu"}, [1]), (UNDER_FIT, [1, 5])])
def test_one_large_fold_settles_whether_the_others_get_leaf_weights(monkeypatch, options, fitted):
    X = pd.read_csv(Path(gpuprior.__file__).parent / "demo/bank_marketing.csv.gz").drop(columns="duration")
    y, seen, native = X.pop("y"), [], solvers.native
    monkeypatch.setattr(solvers, "native", lambda *given: seen.append(len(given[2])) or native(*given))
    model = PriorClassifier(**options).fit(X, y)
    assert seen == fitted
    assert (model.model_.history.calibration_strength > 0) == (5 in fitted)
