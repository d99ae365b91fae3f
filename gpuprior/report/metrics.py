"""Metrics as sums over rows: `tally` a batch, add the tallies, then `finish`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuprior.forest.moves import Link
from gpuprior.runtime.device import Array, namespace, to_host
from gpuprior.stages import priors
from gpuprior.stages.costs import CostTable, likeliest
from gpuprior.stages.losses import Loss
from gpuprior.stages.priors import FittedPrior
from gpuprior.stages.rows import Rows

AUC_BINS = 1 << 16  # for two classes; with more than four, they share four times this
CURVE_BINS = 1 << 13
EVEN_BINS = 10  # of probability, for the calibration error
SPREAD_BINS = 40
_TINY = 1e-300


class Tally(dict[str, Any]):
    def __add__(self, other: "Tally") -> "Tally":
        return Tally({name: self.get(name, 0) + other.get(name, 0) for name in self | other})


def _binned(scale: Array, bins: int, reach: float) -> Array:
    """Bins even in asinh(scale): fine near zero, and still relative far from it."""
    return ((namespace(scale).arcsinh(scale) / reach + 1) * (bins / 2)).clip(0, bins - 1).astype(np.int64)


def _log_odds_bins(probability: Array, bins: int, rest: Array = None) -> Array:
    xp = namespace(probability)
    return _binned(
        xp.log(probability + _TINY) - xp.log((1 - probability if rest is None else rest).clip(_TINY, 1)),
        bins,
        4.4,
    )


def _histogram(place: Array, bins: int, *weights: Array) -> np.ndarray:
    return np.stack([to_host(namespace(place).bincount(place, own, bins)) for own in weights])


def _claim(response: Array, truth: Array, loss: Loss) -> tuple[Array, Array]:
    """What is predicted and what happened; with several classes, of the likeliest class."""
    if loss.link != Link.SOFTMAX:
        return response[-1], truth[-1]
    at = likeliest(response), namespace(response).arange(response.shape[1])
    return response[at], truth[at]


def tally(
    rows: Rows, stages: Mapping[str, Array], loss: Loss, prior: FittedPrior, costs: CostTable | None
) -> Tally:
    """`stages` holds the response after each stage of the model. The last is the one judged."""
    xp, weight, truth = rows.xp, rows.weight, priors.observed(rows, loss)
    response, classified = list(stages.values())[-1], loss.task == "classification"

    def total(values: Array) -> np.ndarray:
        return to_host((values * weight).sum(axis=-1))

    sums = Tally({f"loss of {stage}": total(loss.of_rows(own, rows.target)) for stage, own in stages.items()})
    sums |= {
        "weighed": len(rows),
        "weight": float(weight.sum()),
        "observed": total(truth),
        "expected": total(response),
    }
    sums["squared"] = total((response - truth)[-loss.outputs :] ** 2).sum()
    for name, own in (("before", stages["trees"]), ("after", response)):
        said, happened = _claim(own, truth, loss)
        if classified:
            place = _log_odds_bins(said, CURVE_BINS)
            sums[f"spread {name}"] = _histogram(
                (said * SPREAD_BINS).clip(0, SPREAD_BINS - 1).astype(np.int64), SPREAD_BINS, weight
            )[0]
        else:
            place = _binned((loss.margin(said) - prior.base[0]) / loss.unit, CURVE_BINS, 16)
        sums[f"curve {name}"] = _histogram(
            place,
            CURVE_BINS,
            weight,
            weight * said,
            weight * happened,
            (weight * (happened - said)) ** 2,
            weight**2,
        )
    if classified:
        even = (said * EVEN_BINS).clip(0, EVEN_BINS - 1).astype(np.int64)
        sums["gaps"] = _histogram(even, EVEN_BINS, weight * (said - happened), weight**2 * said * (1 - said))
        bins, rest = min(AUC_BINS, 4 * AUC_BINS // loss.outputs), response[0] if loss.outputs == 1 else None
        sums["ranks"] = np.stack(
            [
                _histogram(_log_odds_bins(own, bins, rest), bins, weight * (1 - actual), weight * actual)
                for own, actual in zip(response[-loss.outputs :], truth[-loss.outputs :], strict=True)
            ]
        )
    if costs:
        realised, everyone = xp.stack(list(costs.expected(truth, rows.costs))), xp.arange(len(rows))
        certain = (xp.arange(len(response))[:, None] == likeliest(response)).astype(np.float64)
        chosen, naive = (costs.decide(belief, rows.costs)[0] for belief in (response, certain))
        sums |= {
            "cost": total(realised[chosen, everyone]),
            "naive cost": total(realised[naive, everyone]),
            "constant costs": total(realised),
        }
        sums["actions"] = _histogram(chosen, len(costs.actions), *(weight * own for own in truth)).T
    if prior.beliefs:
        extent = xp.exp(rows.offset) if prior.exposure else xp.ones((1, len(rows)))
        sums["rules"] = priors.totals_by_rule(
            prior, rows, xp.concatenate([1 / weight[None], extent, truth, response])
        )[:-1]
    return sums


def _auc(ranks: np.ndarray) -> tuple[float | None, float | None]:
    """One class against the rest, averaged; and the most that pairs sharing a bin can move it."""
    negative, positive = ranks[:, 0], ranks[:, 1]
    pairs = negative.sum(axis=1) * positive.sum(axis=1)
    if not (both := pairs > 0).any():
        return None, None
    tied = (negative * positive).sum(axis=1) / 2
    won = (positive * negative.cumsum(axis=1)).sum(axis=1) - tied
    return float((won[both] / pairs[both]).mean()), float((tied[both] / pairs[both]).mean())


def _ratio(a: float, b: float) -> float | None:
    return float(a / b) if b else None


def _saved(cost: float, rival: float) -> float | None:
    """1 − cost / rival, with the sign kept right where the rival is a gain."""
    return _ratio(rival - cost, abs(rival))


def finish(sums: Tally, loss: Loss, classes: list[str], actions: list[str]) -> dict[str, Any]:
    weight = sums["weight"]
    stages = {
        name.removeprefix("loss of "): float(total / weight)
        for name, total in sums.items()
        if name.startswith("loss of ")
    }
    final, ratios = list(stages.values())[-1], list(map(_ratio, sums["observed"], sums["expected"]))
    metrics: dict[str, Any] = {"rows": sums["rows"]}
    if not classes:
        metrics |= {"rmse": float(np.sqrt(sums["squared"] / weight)), "deviance": final}
    else:
        rates = sums["observed"][sums["observed"] > 0] / weight
        auc, auc_error = _auc(sums["ranks"])
        metrics |= {
            "log_loss": final,
            "brier": float(sums["squared"] / weight),
            "auc": auc,
            "auc_error_bound": auc_error,
            "calibration_error": float(np.abs(sums["gaps"][0]).sum() / weight),
            "calibration_error_by_chance": float(np.sqrt(2 / np.pi * sums["gaps"][1]).sum() / weight),
            "normalised_entropy": _ratio(final, -rates @ np.log(rates)) if len(rates) > 1 else None,
        }
    metrics["observed_over_expected"] = (
        dict(zip(classes, ratios, strict=True)) if loss.outputs > 1 else ratios[-1]
    )
    if actions:
        scale = sums["weighed"] / weight  # weights are relative
        cost, naive, constant = (sums[name] * scale for name in ("cost", "naive cost", "constant costs"))
        metrics |= {
            "total_cost": float(cost),
            "savings": _saved(cost, constant.min()),
            "best_constant_action": actions[constant.argmin()],
            "best_constant_cost": float(constant.min()),
            "most_probable_class_cost": float(naive),
            "savings_over_most_probable_class": _saved(cost, naive),
            "actions": {
                action: dict(zip(classes, row.tolist(), strict=True))
                for action, row in zip(actions, sums["actions"] * scale, strict=True)
            },
        }
    return metrics | {"loss_by_stage": stages}


def deciles(curve: np.ndarray, *, shares: bool) -> dict[str, np.ndarray]:
    """Ten groups of about equal weight: the mean predicted, the mean observed, its 95% interval."""
    middle = (curve[0].cumsum() - curve[0] / 2) / curve[0].sum()
    grouped = np.stack([np.bincount((middle * 10).astype(int).clip(0, 9), own, 10) for own in curve])
    weight, said, happened, squares, weight_squares = grouped[:, grouped[0] > 0]
    observed, error = happened / weight, 1.96 * np.sqrt(squares) / weight
    centre = observed
    if shares:  # Wilson's interval, which does not vanish where nothing happened
        spare = 1.96**2 * weight_squares / weight**2
        centre = (observed + spare / 2) / (1 + spare)
        error = np.sqrt(spare * (observed * (1 - observed)).clip(0) + spare**2 / 4) / (1 + spare)
    return {"predicted": said / weight, "observed": observed, "low": centre - error, "high": centre + error}
