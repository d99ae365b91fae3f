"""Metrics as sums over rows: `tally` a batch, add the tallies, then `finish`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpuprior.forest.moves import Link
from gpuprior.method import priors
from gpuprior.method.costs import CostTable, likeliest
from gpuprior.method.losses import Loss
from gpuprior.method.priors import FittedPrior
from gpuprior.method.rows import LabelledRows
from gpuprior.runtime.device import Array, all_to_host, fused, histogram, namespace
from gpuprior.runtime.tally import Tally

AUC_BINS = 1 << 16  # for two classes; with more than four, they share four times this
CURVE_BINS = 1 << 13
EVEN_BINS = 10  # of probability, for the calibration error
SPREAD_BINS = 40
_TINY = 1e-300


def _bin(xp: Any, scale: Array, bins: int, reach: float) -> Array:
    """Bins even in asinh(scale): fine near zero, and still relative far from it."""
    return xp.clip((xp.arcsinh(scale) / reach + 1) * (bins / 2), 0, bins - 1).astype(np.int64)


@fused
def _margin_bins(xp: Any, scale: Array) -> Array:
    return _bin(xp, scale, CURVE_BINS, 16)


@fused
def _log_odds_bins(xp: Any, probability: Array, rest: Array, *, bins: int) -> Array:
    return _bin(xp, xp.log(probability + _TINY) - xp.log(xp.maximum(rest, _TINY)), bins, 4.4)


@fused
def _even_bins(xp: Any, probability: Array, *, bins: int) -> Array:
    return xp.clip(probability * bins, 0, bins - 1).astype(np.int64)


@fused
def _curve_terms(xp: Any, weight: Array, said: Array, happened: Array) -> tuple[Array, ...]:
    return weight * said, weight * happened, (weight * (happened - said)) ** 2, weight**2


@fused
def _gap_terms(xp: Any, weight: Array, said: Array, happened: Array) -> tuple[Array, ...]:
    return weight * (said - happened), weight**2 * said * (1 - said)


def _claim(response: Array, truth: Array, loss: Loss) -> tuple[Array, Array]:
    """What is predicted and what happened; with several classes, of the likeliest class."""
    if loss.link != Link.SOFTMAX:
        return response[-1], truth[-1]
    at = likeliest(response), namespace(response).arange(response.shape[1])
    return response[at], truth[at]


def tally(
    rows: LabelledRows, stages: Mapping[str, Array], loss: Loss, prior: FittedPrior, costs: CostTable | None
) -> Tally:
    """`stages` holds the response after each stage of the model. The last is the one judged."""
    xp, weight, truth = rows.xp, rows.weight, priors.observed(rows, loss)
    response, classified = list(stages.values())[-1], loss.task == "classification"

    def total(values: Array) -> Array:
        return (values * weight).sum(axis=-1)

    sums = Tally({f"loss of {stage}": total(loss.of_rows(own, rows.target)) for stage, own in stages.items()})
    sums |= {
        "weighed": len(rows),
        "weight": weight.sum(),
        "observed": total(truth),
        "expected": total(response),
    }
    sums["squared"] = total((response - truth)[-loss.outputs :] ** 2).sum()
    for name, own in (("before", stages["trees"]), ("after", response)):
        said, happened = _claim(own, truth, loss)
        if classified:
            place = _log_odds_bins(said, 1 - said, bins=CURVE_BINS)
            sums[f"spread {name}"] = histogram(_even_bins(said, bins=SPREAD_BINS), [weight], SPREAD_BINS)[0]
        else:
            place = _margin_bins((loss.margin(said) - prior.base[0]) / loss.unit)
        sums[f"curve {name}"] = histogram(place, [weight, *_curve_terms(weight, said, happened)], CURVE_BINS)
    if classified:
        sums["gaps"] = histogram(
            _even_bins(said, bins=EVEN_BINS), _gap_terms(weight, said, happened), EVEN_BINS
        )
        bins = min(AUC_BINS, 4 * AUC_BINS // loss.outputs)
        own, positive = response[-loss.outputs :], weight * truth[-loss.outputs :]
        place = _log_odds_bins(own, response[:1] if loss.outputs == 1 else 1 - own, bins=bins)
        place += xp.arange(loss.outputs)[:, None] * bins
        ranks = histogram(place.ravel(), [(weight - positive).ravel(), positive.ravel()], loss.outputs * bins)
        sums["ranks"] = ranks.reshape(2, loss.outputs, bins).swapaxes(0, 1)
    if costs:
        realised, everyone = costs.realised(truth, rows.costs), xp.arange(len(rows))
        certain = (xp.arange(len(response))[:, None] == likeliest(response)).astype(np.float64)
        chosen, naive = (costs.decide(belief, rows.costs)[0] for belief in (response, certain))
        sums |= {
            "cost": total(realised[chosen, everyone]),
            "naive cost": total(realised[naive, everyone]),
            "constant costs": total(realised),
        }
        sums["actions"] = histogram(chosen, weight * truth, len(costs.actions)).T
    if prior.beliefs:
        extent = xp.exp(rows.log_exposure) if prior.exposure else xp.ones((1, len(rows)))
        sums["rules"] = priors.totals_by_rule(
            prior, rows, xp.concatenate([1 / weight[None], extent, truth, response])
        )[:-1]
    return Tally(all_to_host(sums))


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
