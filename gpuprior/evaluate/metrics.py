"""The metrics, from their sums, each with its 95% interval."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpuprior.model.fitted import Model
from gpuprior.runtime.tally import Tally

Z = 1.96


class Estimate(NamedTuple):
    value: float
    error: float  # standard

    def __mul__(self, factor: Any) -> Estimate:
        return Estimate(self.value * float(factor), self.error * abs(float(factor)))

    def interval(self, least: float = -math.inf, most: float = math.inf) -> list[float]:
        return [max(least, self.value - Z * self.error), min(most, self.value + Z * self.error)]


def mean(moments: np.ndarray, sums: Tally) -> Estimate:
    total, crossed, squares = moments[:3]
    value = total / sums["weight"]
    deviations = max(0.0, squares - 2 * value * crossed + value**2 * sums["weight squares"])
    return Estimate(float(value), math.sqrt(deviations) / float(sums["weight"]))


def total(moments: np.ndarray, sums: Tally) -> Estimate:
    """With the weights rescaled to a mean of 1."""
    return mean(moments, sums) * sums["weighed"]


def effective_rows(moments: np.ndarray) -> np.ndarray:
    """How many equal rows would give so sure a total."""
    return np.divide(moments[0] ** 2, moments[2], out=np.zeros_like(moments[0]), where=moments[2] > 0)


def ratio(a: float, b: float) -> float | None:
    return float(a / b) if b else None


def _ranking(sums: Tally) -> tuple[dict[str, float | None], dict[str, list[float]]]:
    """With several classes, the AUC is the mean of each against the rest, and has no interval."""
    ranks = sums["ranks"]
    two, ranks = len(ranks) == 1, ranks[(ranks.sum(axis=2) > 0).all(axis=1)]
    found = dict.fromkeys(["auc", "auc_error_bound", *(["gini", "ks", "average_precision"] if two else [])])
    if not len(ranks):
        return found, {}
    shares = ranks / ranks.sum(axis=2, keepdims=True)
    negative, positive = shares[:, 0], shares[:, 1]
    beaten = negative.cumsum(axis=1) - negative / 2
    auc = float((positive * beaten).sum(axis=1).mean())
    found |= {"auc": auc, "auc_error_bound": float((negative * positive).sum(axis=1).mean() / 2)}
    if not two:
        return found, {}
    (negative,), (positive,), (beaten,), rows = negative, positive, beaten, effective_rows(sums["observed"])
    beating = 1 - positive.cumsum() + positive / 2
    area = Estimate(
        auc, math.sqrt(negative @ (beating - auc) ** 2 / rows[0] + positive @ (beaten - auc) ** 2 / rows[1])
    )
    below = shares[0].cumsum(axis=1).clip(0, 1)
    at_widest = below[:, abs(below[0] - below[1]).argmax()]
    gap = Estimate(
        float(abs(at_widest[0] - at_widest[1])), math.sqrt((at_widest * (1 - at_widest) / rows).sum())
    )
    above = ranks[0, :, ::-1].cumsum(axis=1)[:, ::-1]
    value = min(1.0, float(positive @ (above[1] / above.sum(axis=0).clip(1e-300))))
    precision = Estimate(value, math.sqrt(value * (1 - value) / rows[1]))
    found |= {"gini": 2 * auc - 1, "ks": gap.value, "average_precision": precision.value}
    intervals = {"auc": area, "ks": gap, "average_precision": precision}
    bounded = {name: own.interval(0, 1) for name, own in intervals.items()}
    return found, bounded | {"gini": [2 * own - 1 for own in bounded["auc"]]}


def best_constant(sums: Tally, model: Model) -> int:
    """The cheapest one action for all rows, among those without a limit if there are any."""
    assert model.costs
    limited = [any(own.action == action for own in model.costs.limits) for action in model.costs.actions]
    return int(np.lexsort([sums["cost beyond of constants"][0], limited])[0])


def share_saved(beyond: np.ndarray, sums: Tally) -> list[float] | None:
    """Its interval, by Fieller's method: the rival's cost varies too. None if that cost may well be 0."""
    paid = sums["cost"]
    saved, rival = mean(beyond, sums), mean(paid + beyond[:3] + [0, 0, 2 * beyond[3]], sums)
    covariance = (rival.error**2 + saved.error**2 - mean(paid, sums).error ** 2) / 2
    a, c = (own.value**2 - (Z * own.error) ** 2 for own in (rival, saved))
    if a <= 0:
        return None
    b = math.copysign(1, rival.value) * (saved.value * rival.value - Z**2 * covariance)
    reach = math.sqrt(max(0.0, b**2 - a * c))
    return [(b - reach) / a, (b + reach) / a]


def _costs(sums: Tally, model: Model) -> tuple[dict[str, Any], dict[str, list[float]]]:
    assert model.costs
    actions, cost = list(map(str, model.costs.actions)), total(sums["cost"], sums)
    constants, best = sums["cost beyond of constants"], best_constant(sums, model)
    found: dict[str, Any] = {"total_cost": cost.value, "best_constant_action": actions[best]}
    intervals = {"total_cost": cost.interval()}
    rivals = {
        ("best_constant_cost", "savings"): constants[:, best],
        ("most_probable_class_cost", "savings_over_most_probable_class"): sums[
            "cost beyond of most probable class"
        ],
        ("prior_cost", "savings_over_prior"): sums.get("cost beyond of prior"),
        ("ranking_cost", "savings_over_ranking"): sums.get("cost beyond of ranking"),
    }
    for (its_cost, savings), beyond in rivals.items():
        if beyond is not None:
            saved = total(beyond, sums).value
            size = abs(rival := cost.value + saved)  # so the sign is right where the rival is a gain
            found |= {its_cost: rival, savings: ratio(saved, size)}
            intervals |= {savings: ends} if size and (ends := share_saved(beyond, sums)) else {}
    if any(own.action == model.costs.actions[best] for own in model.costs.limits):
        found |= dict.fromkeys(["best_constant_action", "best_constant_cost", "savings"])
        intervals.pop("savings", None)
    counts = sums["actions"] * (sums["weighed"] / sums["weight"])
    found["actions"] = {
        action: dict(zip(map(str, model.target.classes), row.tolist(), strict=True))
        for action, row in zip(actions, counts, strict=True)
    }
    return found, intervals


def finish(sums: Tally, model: Model) -> dict[str, Any]:
    weight, classes = sums["weight"], list(map(str, model.target.classes))
    stages = {
        name.removeprefix("loss of "): float(own / weight)
        for name, own in sums.items()
        if name.startswith("loss of ")
    }
    loss, squared = mean(sums["loss"], sums), mean(sums["squared"], sums)
    observed, expected = sums["observed"][0], sums["expected"][0]
    found: dict[str, Any] = {"rows": sums["rows"]}
    if classes:
        rates, (ranking, intervals) = observed[observed > 0] / weight, _ranking(sums)
        intervals |= {"log_loss": loss.interval(0), "brier": squared.interval(0)}
        found |= {
            "log_loss": loss.value,
            "brier": squared.value,
            **ranking,
            "calibration_error": float(np.abs(sums["gaps"][0]).sum() / weight),
            "calibration_error_by_chance": float(np.sqrt(2 / np.pi * sums["gaps"][1]).sum() / weight),
            "normalised_entropy": ratio(loss.value, -rates @ np.log(rates)) if len(rates) > 1 else None,
        }
    else:
        found |= {"rmse": math.sqrt(squared.value), "deviance": loss.value}
        intervals = {"rmse": list(map(math.sqrt, squared.interval(0))), "deviance": loss.interval(0)}
    ratios = list(map(ratio, observed, expected, strict=True))
    found["observed_over_expected"] = (
        dict(zip(classes, ratios, strict=True)) if len(classes) > 2 else ratios[-1]
    )
    if len(classes) <= 2 and ratios[-1] is not None:
        intervals["observed_over_expected"] = _ratio_interval(
            sums, ratios[-1], rates=model.loss.task != "regression"
        )
    if model.costs:
        costs, their_intervals = _costs(sums, model)
        found, intervals = found | costs, intervals | their_intervals
    table = deciles(sums["curve after"], shares=bool(classes))
    bands = [
        dict(zip(table, row, strict=True))
        for row in zip(*(own.tolist() for own in table.values()), strict=True)
    ]
    return found | {"loss_by_stage": stages, "bands": bands, "intervals": intervals}


def _ratio_interval(sums: Tally, value: float, *, rates: bool) -> list[float]:
    """For what cannot be negative, a score interval, which does not vanish where nothing happened."""
    expected = sums["expected"][0, -1]
    error = mean(sums["residuals"][:, -1], sums).error * sums["weight"] / abs(expected)
    if not rates:
        return Estimate(value, float(error)).interval()
    spare = Z**2 * (error**2 / value if value else sums["expected"][1, -1] / expected**2)
    reach = math.sqrt(spare * value + spare**2 / 4)
    return [max(0.0, float(value + spare / 2 - reach)), float(value + spare / 2 + reach)]


def grouped(curve: np.ndarray, by: np.ndarray, groups: int) -> np.ndarray:
    """The curve's sums in groups of neighbouring bins, each with about the same total `by`."""
    middle = (by.cumsum() - by / 2) / (by.sum() or 1)
    found = np.stack(
        [np.bincount((middle * groups).astype(int).clip(0, groups - 1), own, groups) for own in curve]
    )
    return found[:, found[0] > 0]


def deciles(curve: np.ndarray, *, shares: bool) -> dict[str, np.ndarray]:
    """Ten groups of about equal weight: their rows, mean predicted, mean observed, and its 95% interval."""
    weight, said, happened, squares, weight_squares, rows = grouped(curve, curve[0], 10)
    observed, error = happened / weight, Z * np.sqrt(squares) / weight
    centre = observed
    if shares:  # Wilson's interval, which does not vanish where nothing happened
        spare = Z**2 * weight_squares / weight**2
        centre = (observed + spare / 2) / (1 + spare)
        error = np.sqrt(spare * (observed * (1 - observed)).clip(0) + spare**2 / 4) / (1 + spare)
    return {
        "rows": rows.round().astype(int),
        "predicted": said / weight,
        "observed": observed,
        "low": centre - error,
        "high": centre + error,
    }
