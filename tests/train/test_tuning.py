import numpy as np
import pytest
from loans import QUICK, loans, split, succeed

from gpuprior import InputError, Prior, PriorClassifier
from gpuprior.method.rows import LabelledRows
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import folds
from gpuprior.train.boosting import Boosting

X, y = split(loans())


def tuned(grid, **options):
    return PriorClassifier(prior=Prior(column="last_year"), positive="bad", **QUICK).tune(
        X, y, grid, repeats=4, **options
    )


@pytest.mark.parametrize("resampling", ["bootstrap", "kfold"])
def test_smaller_tree_counts_are_prefixes_of_one_forest(resampling, monkeypatch):
    alone = tuned({"n_estimators": [5]}, resampling=resampling).tuning_[0]
    grown, grow = [], Boosting.grow
    monkeypatch.setattr(Boosting, "grow", lambda self, *args: grown.append(self.rounds) or grow(self, *args))
    model = tuned({"n_estimators": [5, 20, 300]}, resampling=resampling)
    assert grown[:4] == [300] * 4
    assert set(grown[4:]) == {20}
    assert (model.tuning_[0]["mean"], model.tuning_[0]["standard_error"]) == (
        alone["mean"],
        alone["standard_error"],
    )
    assert [row["best"] for row in model.tuning_] == [False, True, False]


def test_a_grid_may_hold_xgboosts_own_parameters_but_not_others():
    low, high = tuned({"min_child_weight": [1, 10_000]}).tuning_
    assert low["mean"] < high["mean"]
    with pytest.raises(InputError, match='cannot vary "folds"'):
        tuned({"folds": [2, 3]})
    with pytest.raises(InputError, match="Unknown XGBoost parameter"):
        tuned({"depth": [2, 3]})


def test_the_command_prints_the_grid_and_saves_the_best_cell(workspace):
    printed = succeed(
        "tune",
        "job.toml",
        "--set",
        "tune.grid={max_depth=[1,2]}",
        "--set",
        "tune.repeats=3",
        "--set",
        "output.report=r.html",
    ).out
    assert "standard error" in printed
    assert printed.count("best") == succeed("inspect", "loans.gpuprior").out.count("best") == 1
    assert "The tuning grid" in (workspace / "r.html").read_text()


def parts(target, key, cuts):
    return Partitions(
        [
            LabelledRows.of(np.empty((0, len(t))), t, np.ones(len(t)), k)
            for t, k in zip(np.split(target, cuts), np.split(key, cuts, axis=1), strict=True)
        ]
    )


def test_folds_are_stratified_and_ignore_the_partitioning():
    target, key = (
        np.random.default_rng(0).choice(3, 1000, p=[0.9, 0.09, 0.01]).astype(float),
        np.zeros((0, 1000), np.uint64),
    )
    one, many = (
        np.concatenate(folds.deal(parts(target, key, cuts), 5, 3, 0).sum(lambda rows: [rows.fold]))
        for cuts in ([], [3, 3, 600])
    )
    np.testing.assert_array_equal(one, many)
    for label in range(3):
        assert np.ptp(np.bincount(one[target == label], minlength=5)) <= 2


@pytest.mark.parametrize("groups", [7, 9000])
def test_a_group_is_never_split_by_a_fold_or_a_bootstrap(groups):
    group = np.tile(np.arange(groups, dtype=np.uint64), 3)
    dealt = folds.deal(parts(group.astype(float), group[None], [groups + 2]), 5, 0, 0).sum(
        lambda rows: [rows]
    )
    for resample in (folds.Fold(0), folds.Fold(4), folds.Bootstrap(1)):
        training, held = (
            {*np.concatenate([side(rows).target for rows in dealt])}
            for side in (resample.training, resample.held_out)
        )
        assert held
        assert not training & held
        assert len(training | held) == groups
