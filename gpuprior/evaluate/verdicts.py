"""The verdicts: each a statistical test, in words. `good` is None where the rows cannot tell."""

from typing import Any

import numpy as np

from gpuprior.evaluate import reliability
from gpuprior.evaluate.metrics import Estimate, best_constant, effective_rows, mean, share_saved, total
from gpuprior.forest.moves import Link
from gpuprior.model.fitted import Model
from gpuprior.runtime.tally import Tally

Verdict = dict[str, Any]

NAMES = ("skill", "calibration", "prior", "savings", "shift", "against")
MATTERS = 0.005  # the least gain worth having, as a share of the rival's loss or cost
LEAST_EVENTS = 10  # with fewer, an interval from a normal curve means nothing


def amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _money(cost: float) -> str:
    return f"a gain of {amount(-cost)}" if cost < 0 else f"a cost of {amount(cost)}"


def loss_name(model: Model) -> str:
    return "log loss" if model.target.classes else "deviance"


def verdict(good: bool | None, text: str) -> Verdict:
    return {"good": good, "text": text}


def _enough(sums: Tally, model: Model) -> bool:
    if model.loss.link == Link.IDENTITY:
        return bool(sums["weight"] ** 2 / sums["weight squares"] >= LEAST_EVENTS)
    events = np.sort(effective_rows(sums["observed"]))
    return bool(events[: max(1, len(events) - 1)].sum() >= LEAST_EVENTS)


def _judged(
    gain: Estimate,
    rival: float,
    sums: Tally,
    model: Model,
    matters: float = MATTERS,
    beyond: np.ndarray | None = None,
) -> tuple[bool | None, str]:
    """Whether a gain over a rival is real and matters; and its size, in words that end before the rival."""
    low, high = gain.interval()
    least, side = matters * abs(rival), "better than" if gain.value >= 0 else "worse than"
    good = (
        None
        if not _enough(sums, model)
        else True
        if low > 0 and gain.value >= least
        else False
        if high < least or (matters and not (gain.error or gain.value))
        else None
    )
    if not rival:
        return good, f"{amount(abs(gain.value))} {side}"
    shares = [low / abs(rival), high / abs(rival)] if beyond is None else share_saved(beyond, sums)
    ends = sorted(own if gain.value >= 0 else -own for own in shares or ())
    interval = f" (95% interval {ends[0]:.1%} to {ends[1]:.1%})" if ends and _enough(sums, model) else ""
    return good, f"{abs(gain.value / rival):.1%}{interval} {side}"


def _beats_base_rate(sums: Tally, model: Model, key: str, who: str) -> Verdict:
    base, gain = float(sums["loss of base rate"] / sums["weight"]), mean(sums[key], sums)
    good, size = _judged(gain, base, sums, model)
    opening = {
        True: f"{who} beats the base rate",
        False: f"{who} does not beat the base rate by the {MATTERS:.1%} that would matter",
        None: f"There is too little evidence to tell whether {who.lower()} beats the base rate",
    }[good]
    return verdict(
        good,
        f"{opening}: its {loss_name(model)} is {amount(base - gain.value)}, "
        f"{size} the base rate's {amount(base)}.",
    )


def skill(sums: Tally, model: Model) -> Verdict:
    return _beats_base_rate(sums, model, "skill", "The model")


def prior(sums: Tally, model: Model) -> Verdict:
    if "prior's skill" not in sums:
        return verdict(None, "The prior is not checked: it is only the base rate.")
    found = _beats_base_rate(sums, model, "prior's skill", "The prior alone")
    if model.prior.columns:
        found["text"] += (
            f" Training gave it a slope of {model.prior.slope:.2f}, where 1 is full trust and 0 is none."
        )
    return found


def calibration(sums: Tally, model: Model) -> Verdict:
    found, classes = reliability.assess(sums, model.loss), model.target.classes
    subject, at = "probabilities" if classes else "predictions", found.worst_output
    tolerance = f"a total within {reliability.TOTAL_MATTERS - 1:.0%}"
    if model.loss.link == Link.IDENTITY:
        tolerance = f"a bias under {reliability.BIAS_MATTERS} standard deviations"
    elif model.loss.link == Link.SOFTMAX:
        tolerance = f"no class over {reliability.TOTAL_MATTERS - 1:.0%} off beyond chance"
    opening = {
        True: f"The {subject} are close to what happened, with {tolerance}",
        False: f"The {subject} do not match what happened",
        None: f"There is too little evidence to tell whether the {subject} match what happened",
    }[found.good]
    observed, expected = (total(sums[name][:, at], sums).value for name in ("observed", "expected"))
    what = (
        f'the rows of class "{classes[at]}"' + (", which is furthest off," if len(classes) > 2 else "")
        if classes
        else "the total"
    )
    facts = [f"{what} came to {amount(observed)}, where {amount(expected)} was expected"]
    if model.loss.link != Link.IDENTITY and expected:
        facts[0] += f" (a ratio of {observed / expected:.2f})"
    if found.total.chance < reliability.LEVEL:
        facts[0] += ", which chance does not explain"
    if found.slope:
        lean = ", so they are too extreme" if found.slope.size < 1 else ", so they are too timid"
        facts.append(
            f"the calibration slope is {found.slope.size:.2f}, where 1 is right{lean * found.slope.fails}"
        )
    if found.gaps and found.gaps.fails:
        facts.append(
            f"band by band they are off by {found.gaps.size:.0%} of the expected total, beyond chance"
        )
    return verdict(found.good, f"{opening}: {'; '.join(facts)}.")


def savings(sums: Tally, model: Model) -> Verdict:
    """Over the prior alone where there is one, since that is how decisions are made without the model."""
    if not model.costs:
        return verdict(None, "Savings are not checked: there are no costs.")
    cost, best = total(sums["cost"], sums).value, best_constant(sums, model)
    rivals = (
        {"deciding by the prior alone": sums["cost beyond of prior"]}
        if "cost beyond of prior" in sums
        else {}
    )
    if any(own.action == model.costs.actions[best] for own in model.costs.limits):
        rivals["going by the most probable class"] = sums["cost beyond of most probable class"]
    else:
        rivals[f'always choosing "{model.costs.actions[best]}"'] = sums["cost beyond of constants"][:, best]
    judged = {}
    for name, beyond in rivals.items():
        saved = total(beyond, sums)
        good, size = _judged(saved, cost + saved.value, sums, model, beyond=beyond)
        judged[f"{size} {name} ({_money(cost + saved.value)})"] = good
    goods = set(judged.values())
    good = False if False in goods else None if None in goods else True
    opening = {
        True: "The decisions save",
        False: f"The decisions do not save the {MATTERS:.1%} that would matter",
        None: "There is too little evidence to tell whether the decisions save",
    }[good]
    return verdict(good, f"{opening}: they come to {_money(cost)}, {', and '.join(judged)}.")


def against(sums: Tally, paired: Tally | None, model: Model, name: str) -> Verdict:
    """False only if the rival is clearly better, in loss or in cost."""
    if paired is None:
        return verdict(None, "The model is not checked against another.")
    loss, gain = mean(sums["loss"], sums).value, mean(paired["loss beyond"], sums)
    good, size = _judged(gain, loss + gain.value, sums, model, 0)
    text, goods = (
        f"its {loss_name(model)} is {amount(loss)}, {size} the other's {amount(loss + gain.value)}",
        [good],
    )
    if model.costs:
        cost, saved = total(sums["cost"], sums).value, total(paired["cost beyond"], sums)
        good, size = _judged(saved, cost + saved.value, sums, model, 0)
        text += f"; its decisions come to {_money(cost)}, {size} the other's ({_money(cost + saved.value)})"
        goods.append(good if saved.error else None)
    good = False if False in goods else goods[0]
    opening = {
        True: f"The model has a lower loss than {name}",
        False: f"The model does not beat {name}",
        None: f"There is too little evidence to tell whether the model beats {name}",
    }[good]
    return verdict(good, f"{opening}: {text}.")


def with_rival_broken(found: dict[str, Verdict], name: str, how: str) -> dict[str, Verdict]:
    shifted = found["shift"]
    return found | {
        "shift": verdict(False, f"{shifted['text']} {how}" if shifted["good"] is False else how),
        "against": verdict(None, f"The comparison with {name} is void. {how}"),
    }
