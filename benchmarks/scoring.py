"""Scoring rows in memory: each forest, each kind of input, leaf numbers and variants."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import xgboost

import gpuprior
from benchmarks import models, rivals
from benchmarks.timing import Result, agree, race
from gpuprior.method import variants
from gpuprior.method.rows import LabelledRows
from gpuprior.runtime.device import arrays_on, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train import preparation

COSTS = gpuprior.Costs({"approve": {1: 5}, "reject": {0: 1}})
MOST_CELLS = 4_000_000_000  # of one input, or of one matrix of leaves


def imported(setup, case, **options):
    return gpuprior.from_xgboost(case.booster, device=setup.device, **options).set_params(
        n_jobs=setup.threads
    )


def with_variants(setup, case):
    """Ten variants and costs on a forest as it is, so that the rival can score the same trees."""
    model, matrix = imported(setup, case, costs=COSTS), case.rows(np, 20_000).T
    profiles = preparation.profiles(
        Partitions([LabelledRows.of(matrix, matrix[0], matrix[0])]),
        np.zeros(len(matrix)),
        model.model_.forest.categorical,
    )
    model.model_ = replace(model.model_, profiles=profiles).with_variants(10)
    return model


def forests(setup):
    xp = arrays_on(setup.device)
    for case in models.cases(setup):
        rows = min(setup.rows, MOST_CELLS // case.booster.num_features())
        # XGBoost and oneDAL are both quicker with no missing values, so that is the harder test.
        X, ours = case.rows(xp, rows, missing=0), imported(setup, case).predict_proba
        fastest = (
            rivals.nv_forest(setup, case.booster, X) if setup.gpu else rivals.one_dal(setup, case.booster)
        )
        calls = [ours, case.booster.inplace_predict, *filter(None, [fastest])]
        times, answers = race(setup, *(partial(call, X) for call in calls), least=2)
        for name, target, seconds, answer in zip(
            ["XGBoost", "nvForest" if setup.gpu else "oneDAL"],
            [3 if setup.gpu else 4, 2],
            times[1:],
            answers[1:],
            strict=False,
        ):
            agree(answers[0][:100_000], answer[:100_000])
            yield Result(f"Scoring against {name}", case.name, rows, name, times[0], seconds, target)


def inputs(setup):
    case = models.synthetic_case(setup, "500 × depth 6")
    ours = imported(setup, case).predict_proba
    for rows in (1, 1000, min(setup.rows, 10_000_000)):
        X = case.rows(np, rows)
        kinds = {"NumPy": X, "pandas": pd.DataFrame(X), "Arrow": pa.table(pd.DataFrame(X))}
        for kind, given in (kinds | ({"CuPy": arrays_on("cuda").asarray(X)} if setup.gpu else {})).items():
            theirs = partial(case.booster.inplace_predict, validate_features=False)
            times, answers = race(setup, partial(ours, given), partial(theirs, given), seconds=1, least=2)
            agree(*answers)
            yield Result(
                "Kinds of input, 500 × depth 6",
                f"{kind}, {rows:,} row{'s' * (rows > 1)}",
                rows,
                "XGBoost",
                *times,
                1,
            )


def leaves(setup):
    for case in models.cases(setup):
        X = case.rows(arrays_on(setup.device), min(setup.rows // 10, 1_000_000))
        times, answers = race(
            setup,
            partial(imported(setup, case).apply, X),
            lambda X=X, booster=case.booster: booster.predict(
                xgboost.DMatrix(X, nthread=setup.threads), pred_leaf=True
            ),
            least=2,
        )
        agree(*(answer[:20_000] for answer in answers), tolerance=0)
        yield Result("Leaf numbers", case.name, len(X), "XGBoost pred_leaf", *times, 50 if setup.gpu else 5)


def rival_decisions(predict, X, moves):
    """Eleven moved copies, then the costs: P(1) and whether to reject."""
    p = variants.average(lambda matrix: predict(matrix.T).reshape(len(X), -1)[:, -1], X.T, moves)
    return p, 5 * p > 1 - p


def variants_and_costs(setup):
    for name in models.SYNTHETIC:
        case = models.synthetic_case(setup, name)
        X, model = (
            case.rows(arrays_on(setup.device), min(setup.rows // 10, 4_000_000)),
            with_variants(setup, case),
        )
        fastest = (
            rivals.nv_forest(setup, case.booster, X) if setup.gpu else rivals.one_dal(setup, case.booster)
        )
        rival = ("nvForest" if setup.gpu else "oneDAL") if fastest else "XGBoost"
        theirs = partial(rival_decisions, fastest or case.booster.inplace_predict, X, model.model_.moves)
        times, (decided, (p, _)) = race(setup, partial(model.decide, X), theirs, least=1)
        agree(to_host(decided["p_1"]), p)
        yield Result(
            "10 variants and costs", name, len(X), f"{rival} on 11 copies", *times, 3 if setup.gpu else None
        )
