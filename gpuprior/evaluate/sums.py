"""All that evaluation needs of a batch of rows, as sums that add up over batches."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpuprior.forest.moves import Link
from gpuprior.method import priors
from gpuprior.method.costs import likeliest
from gpuprior.method.losses import Loss
from gpuprior.method.rows import LabelledRows
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Array, all_to_host, fused, histogram, namespace
from gpuprior.runtime.tally import Tally

MODEL = "model"
EVEN_BINS = 10  # of probability, for the calibration error
SPREAD_BINS = 40
_TINY = 1e-300


class Detail(NamedTuple):
    """How finely scores are binned."""

    ranks: int  # for two classes; with more than four, they share four times this
    curve: int


WHOLE, SEGMENT = Detail(1 << 16, 1 << 13), Detail(1 << 14, 1 << 10)


def _bin(xp: Any, scale: Array, bins: int, reach: float) -> Array:
    """Bins even in asinh(scale): fine near zero, and still relative far from it."""
    return xp.clip((xp.arcsinh(scale) / reach + 1) * (bins / 2), 0, bins - 1).astype(np.int64)


@fused
def _margin_bins(xp: Any, scale: Array, *, bins: int) -> Array:
    return _bin(xp, scale, bins, 8)


@fused
def _log_odds_bins(xp: Any, probability: Array, rest: Array, *, bins: int) -> Array:
    return _bin(xp, xp.log(probability + _TINY) - xp.log(xp.maximum(rest, _TINY)), bins, 4.4)


@fused
def _even_bins(xp: Any, probability: Array, *, bins: int) -> Array:
    return xp.clip(probability * bins, 0, bins - 1).astype(np.int64)


@fused
def _curve_terms(xp: Any, weight: Array, said: Array, happened: Array) -> tuple[Array, ...]:
    return weight * said, weight * happened, (weight * (happened - said)) ** 2, weight**2, weight * 0 + 1


@fused
def _gap_terms(xp: Any, weight: Array, said: Array, happened: Array) -> tuple[Array, ...]:
    return weight * (said - happened), weight**2 * said * (1 - said)


@fused
def _moment_terms(xp: Any, values: Array, weight: Array) -> tuple[Array, ...]:
    weighted = weight * values
    return weighted, weight * weighted, weighted * weighted


@fused
def _crossed(xp: Any, one: Array, other: Array, weight: Array) -> Array:
    return one * (other * weight * weight)


def moments(values: Array, weight: Array) -> Array:
    """Σwx, Σw²x and Σw²x² along the rows: enough for a mean and its standard error."""
    return namespace(weight).stack([term.sum(axis=-1) for term in _moment_terms(values, weight)])


def _claim(response: Array, truth: Array, loss: Loss) -> tuple[Array, Array]:
    """What is predicted and what happened; with several classes, of the likeliest class."""
    if loss.link != Link.SOFTMAX:
        return response[-1], truth[-1]
    at = likeliest(response), namespace(response).arange(response.shape[1])
    return response[at], truth[at]


def _curve(model: Model, rows: LabelledRows, said: Array, happened: Array, bins: int) -> Array:
    """By the score's bin: weight, predicted, observed, squared residuals, squared weights and rows."""
    loss, weight = model.loss, rows.weight
    if (
        model.prior.exposure
    ):  # totals would be sorted mostly by their exposure, which is not the model's doing
        exposure = rows.xp.exp(rows.log_exposure[0])
        said, happened, weight = said / exposure, happened / exposure, weight * exposure
    if loss.task == "classification":
        place = _log_odds_bins(said, 1 - said, bins=bins)
    else:
        margin = said if loss.link == Link.IDENTITY else namespace(said).log(said + _TINY)
        place = _margin_bins((margin - model.prior.base[0]) / loss.unit, bins=bins)
    return histogram(place, [weight, *_curve_terms(weight, said, happened)], bins)


def _ranks(response: Array, truth: Array, weight: Array, outputs: int, detail: Detail) -> Array:
    """For each output, the weight of other classes' rows and of its own, by its probability's bin."""
    bins = min(detail.ranks, 4 * detail.ranks // outputs)
    own, positive = response[-outputs:], weight * truth[-outputs:]
    place = _log_odds_bins(own, response[:1] if outputs == 1 else 1 - own, bins=bins)
    place += namespace(place).arange(outputs)[:, None] * bins
    ranks = histogram(place.ravel(), [(weight - positive).ravel(), positive.ravel()], outputs * bins)
    return ranks.reshape(2, outputs, bins).swapaxes(0, 1)


def beliefs(stages: Mapping[str, Array]) -> dict[str, Array]:
    """What each way to decide takes the probabilities to be."""
    response = list(stages.values())[-1]
    certain = namespace(response).arange(len(response))[:, None] == likeliest(response)
    found = {MODEL: response, "most probable class": certain.astype(np.float64)}
    return found | ({"prior": stages["prior"]} if "prior" in stages else {})


def _of_decisions(
    model: Model, rows: LabelledRows, truth: Array, chosen: Mapping[str, Array]
) -> dict[str, Array]:
    assert model.costs
    realised, everyone = model.costs.realised(truth, rows.costs), rows.xp.arange(len(rows))
    paid = realised[chosen[MODEL], everyone]

    def beyond(theirs: Array) -> Array:
        """The moments of the difference d, and last Σw²·d·paid, for the error of a share saved."""
        difference = theirs - paid
        crossed = _crossed(difference, paid, rows.weight).sum(axis=-1)
        return rows.xp.concatenate([moments(difference, rows.weight), crossed[None]])

    return {
        "cost": moments(paid, rows.weight),
        "cost beyond of constants": beyond(realised),
        "actions": histogram(chosen[MODEL], rows.weight * truth, len(model.costs.actions)).T,
        **{
            f"cost beyond of {name}": beyond(realised[own, everyone])
            for name, own in chosen.items()
            if name != MODEL
        },
    }


def of_decisions(model: Model, rows: LabelledRows, chosen: Mapping[str, Array]) -> Tally:
    """The cost of the model's actions, and what each other way to decide would cost beyond that."""
    return Tally(all_to_host(_of_decisions(model, rows, priors.observed(rows, model.loss), chosen)))


def segments(labels: list[Any], places: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """The rows of each label that has any."""
    order, counts = np.argsort(places, kind="stable"), np.bincount(places, minlength=len(labels))
    return (
        (label, own)
        for label, own in zip(labels, np.split(order, counts.cumsum()[:-1]), strict=True)
        if len(own)
    )


def of(model: Model, rows: LabelledRows, stages: Mapping[str, Array], detail: Detail = WHOLE) -> Tally:
    """`stages` holds the response after each stage, from the base rate on. The last is the one judged."""
    loss, weight = model.loss, rows.weight
    truth, response = priors.observed(rows, loss), list(stages.values())[-1]
    losses = {stage: loss.of_rows(own, rows.target) for stage, own in stages.items()}
    final = list(losses.values())[-1]
    sums = {f"loss of {stage}": (own * weight).sum() for stage, own in losses.items()}
    sums |= {
        "weighed": len(rows),
        "weight": weight.sum(),
        "weight squares": (weight**2).sum(),
        "loss": moments(final, weight),
        "skill": moments(losses["base rate"] - final, weight),
        "squared": moments(((response - truth)[-loss.outputs :] ** 2).sum(axis=0), weight),
        "observed": moments(truth, weight),
        "expected": moments(response, weight),
        "residuals": moments(truth - response, weight),
    }
    if "prior" in losses:
        sums["prior's skill"] = moments(losses["base rate"] - losses["prior"], weight)
    drawn = {"before": stages["trees"]} if "trees" in stages else {}
    for name, own in (drawn | {"after": response}).items():
        said, happened = _claim(own, truth, loss)
        sums[f"curve {name}"] = _curve(model, rows, said, happened, detail.curve)
        if drawn and loss.task == "classification":
            sums[f"spread {name}"] = histogram(_even_bins(said, bins=SPREAD_BINS), [weight], SPREAD_BINS)[0]
    if loss.task == "classification":
        sums["gaps"] = histogram(
            _even_bins(said, bins=EVEN_BINS), _gap_terms(weight, said, happened), EVEN_BINS
        )
        sums["ranks"] = _ranks(response, truth, weight, loss.outputs, detail)
    if model.costs and not model.limited:
        chosen = {name: model.costs.decide(own, rows.costs)[0] for name, own in beliefs(stages).items()}
        sums |= _of_decisions(model, rows, truth, chosen)
    if drawn and model.prior.beliefs:
        extent = rows.xp.exp(rows.log_exposure.sum(axis=0, keepdims=True, dtype=np.float64))
        terms = rows.xp.concatenate([1 / weight[None], extent, truth, response])
        sums["rules"] = priors.totals_by_rule(model.prior, rows, terms)[:-1]
    return Tally(all_to_host(sums))
