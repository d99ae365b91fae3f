"""Whether predictions match what happened: in total, in slope, and from group to group.

A check fails only on a difference that is both beyond chance and large enough to matter, relative to
the rate of events. It passes only on enough events to have shown one.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from gpuprior.evaluate.metrics import effective_rows, grouped
from gpuprior.forest.moves import Link
from gpuprior.method.losses import Loss
from gpuprior.runtime.tally import Tally

LEVEL = 0.004  # of each of the three checks
TOTAL_MATTERS = 1.1  # as a factor either way
SLOPE_MATTERS = 1.25
GAPS_MATTER = 0.15  # of the expected total, beyond what chance gives
BIAS_MATTERS = 0.1  # of the target's standard deviation, where it has no natural zero
EVENTS_TO_FAIL, EVENTS_TO_PASS = 20, 100  # the first is for slope and groups; a total can fail on any


class Check(NamedTuple):
    size: float
    matters: bool
    chance: float  # of so large a difference, were the predictions right

    @property
    def fails(self) -> bool:
        return bool(self.matters and self.chance < LEVEL)


class Reliability(NamedTuple):
    events: float  # effective; those of the rarer of two classes
    worst_output: int
    total: Check  # observed over expected, or for squared error their difference in standard deviations
    slope: Check | None
    gaps: Check | None

    @property
    def good(self) -> bool | None:
        checks = [own for own in (self.total, self.slope, self.gaps) if own]
        if any(own.fails for own in checks):
            return False
        return True if self.events >= EVENTS_TO_PASS and not any(own.matters for own in checks) else None


def _outside(value: float, factor: float) -> bool:
    return not 1 / factor <= value <= factor


def _total(sums: Tally, loss: Loss, output: int) -> tuple[Check, float]:
    """And the effective events. The total is taken as Poisson, in units of a typical event's weight."""
    (observed, _, squares), (expected, weighted, expected_squares) = (
        sums["observed"][:, output],
        sums["expected"][:, output],
    )
    if loss.link == Link.IDENTITY:
        rows, error = sums["weight"] ** 2 / sums["weight squares"], math.sqrt(sums["residuals"][2, 0])
        bias = (observed - expected) / sums["weight"] / loss.unit
        return Check(
            bias,
            abs(bias) > BIAS_MATTERS,
            special.erfc(abs(observed - expected) / (error or 1e-300) / 2**0.5),
        ), rows
    if not expected > 0:
        return Check(math.inf if observed else 1.0, bool(observed), float(not observed)), 0.0
    typical, by_model = squares / observed if observed else 0.0, weighted / expected
    if loss.task == "classification":
        unit = max(by_model, typical * (observed > expected)) * max(1e-9, 1 - expected_squares / weighted)
    else:
        unit = max(
            typical,
            by_model
            * loss.dispersion
            * (expected / sums["weight"]) ** (loss.power - 1)
            * (not observed or loss.task == "count"),
        )
    count, mean = observed / unit, expected / unit
    tail = special.gammainc(count, mean) if observed > expected else special.gammaincc(count + 1, mean)
    return Check(observed / expected, _outside(observed / expected, TOTAL_MATTERS), 2 * tail), min(
        count, mean
    )


def _slope(curve: np.ndarray, loss: Loss, unit: float) -> Check | None:
    """Of the observed on the predicted, on the link scale, with a score test of its being 1."""
    weight, said, happened = curve[:3, curve[0] > 0]
    signal = loss.margin(said / weight)
    design = np.stack([np.ones(len(weight)), signal - np.average(signal, weights=weight)])

    def fitted(free: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        shift = np.zeros(2)
        for _ in range(30):
            margin = signal + shift @ design
            gradient = design @ (happened - weight * loss.mean(margin))
            information = design * loss.curvature(margin, weight) @ design.T
            step = np.linalg.lstsq(information[:free, :free], gradient[:free])[0]
            shift[:free] += step if loss.link == Link.IDENTITY else step.clip(-0.5, 0.5)
        return shift, gradient, information

    _, gradient, information = fitted(1)
    variance = (
        unit * (information[1, 1] - information[0, 1] ** 2 / information[0, 0]) if information[0, 0] else 0
    )
    if len(weight) < 2 or not variance > 1e-12 * unit * information[1, 1]:
        return None
    slope = 1 + float(fitted(2)[0][1])
    # Where the predictions hardly vary, a slope far from 1 still moves none of them much.
    moved = abs(slope - 1) * math.sqrt(variance / unit / information[0, 0])
    matters = _outside(slope, SLOPE_MATTERS) and moved > math.log(TOTAL_MATTERS) * (
        math.sqrt(unit) if loss.link == Link.IDENTITY else 1
    )
    return Check(slope, matters, special.erfc(abs(gradient[1]) / math.sqrt(2 * variance)))


def _gaps(curve: np.ndarray, loss: Loss, unit: float, events: float) -> Check:
    """Between observed and expected in up to ten groups that each expect at least ten events."""
    weight, said, happened = grouped(curve, curve[1], int(min(10, events // 10)))[:3]
    variance = (unit * loss.curvature(loss.margin(said / weight), weight)).clip(1e-300)
    excess = (abs(happened - said).sum() - np.sqrt(2 / np.pi * variance).sum()) / said.sum()
    return Check(
        float(excess),
        excess > GAPS_MATTER,
        special.chdtrc(len(weight), ((happened - said) ** 2 / variance).sum()),
    )


def assess(sums: Tally, loss: Loss) -> Reliability:
    curve, classified = sums["curve after"].copy(), loss.task == "classification"
    outputs = range(loss.outputs)
    if loss.link == Link.LOGIT:
        outputs = range(rarer := int(sums["expected"][0].argmin()), rarer + 1)
    totals = [_total(sums, loss, output) for output in outputs]
    worst = min(range(len(totals)), key=lambda at: (not totals[at][0].matters, totals[at][0].chance))
    total, events = totals[worst]
    if loss.link == Link.SOFTMAX:  # some class will be off by chance, so only a clear case counts
        total = total._replace(chance=total.chance * len(totals))
        total, events = (
            total._replace(matters=total.fails),
            float(np.sort(effective_rows(sums["observed"]))[:-1].sum()),
        )
    if classified and curve[1].sum() > curve[0].sum() / 2:  # count the rarer outcome
        curve[1:3] = curve[0] - curve[1:3]
    if events < EVENTS_TO_FAIL:
        return Reliability(events, outputs[worst], total, None, None)
    like = Loss("classification" if classified else "regression" if loss.link == Link.IDENTITY else "count")
    predicted = like.curvature(like.margin(curve[1] / curve[0].clip(1e-300)), curve[0]).sum()
    unit = max(curve[3].sum() / predicted, curve[4].sum() / curve[0].sum() * classified) if predicted else 1.0
    gaps = None if loss.link == Link.IDENTITY else _gaps(curve, like, unit, events)
    return Reliability(events, outputs[worst], total, _slope(curve, like, unit), gaps)
