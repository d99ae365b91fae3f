"""The last step of calibration: the predictions add up to what was observed.

Boosting under a Tweedie loss, or of a rare class, falls short of the total. So does a mean of folds'
margins. Unlike a slope, a total can be set from the training rows themselves.
"""

from dataclasses import replace

import numpy as np

from gpuprior.forest.moves import Link
from gpuprior.forest.nodes import Forest
from gpuprior.method import priors
from gpuprior.method.lines import Points, fit_line
from gpuprior.method.rows import LabelledRows
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.train.held_out import Member, as_evaluated

IMBALANCE_SD = 0.15  # how far, on the log scale, a fit's total is expected to be off
CLASS_WEIGHT_SD = 10.0  # on the log scale
LEAST_ROWS = 10  # a total that fewer make up is not followed at all


def balanced(
    joint: Model, members: list[Member], parts: Partitions[LabelledRows]
) -> tuple[Model, list[Member]]:
    """A model and the members that it averages, all moved by what brings its totals to those of the rows."""
    loss = joint.loss
    if loss.link == Link.IDENTITY:
        return joint, members

    def totals(own: LabelledRows) -> np.ndarray:
        rows = as_evaluated(joint, own)
        observed, expected = rows.weight * priors.observed(rows, loss), rows.weight * joint.respond(rows)
        return to_host(rows.xp.stack([term.sum(axis=1) for term in (observed, observed**2, expected)]))

    observed, squares, expected = parts.sum(totals)
    with np.errstate(all="ignore"):
        variance = squares / observed**2  # of the log of the total: one over its effective rows
        trusted = IMBALANCE_SD**2 / (IMBALANCE_SD**2 + variance) * (1 - LEAST_ROWS * variance).clip(0)
        offsets = np.nan_to_num(trusted * np.log(observed / expected), posinf=0, neginf=0)
    offsets = np.diff(offsets) if loss.link == Link.LOGIT else offsets

    def raised(model: Model) -> Model:
        return replace(model, forest=model.forest.raised_by(offsets))

    return raised(joint), [Member(own.split, raised(own.model)) for own in members]


def unweighted(model: Model, parts: Partitions[LabelledRows]) -> Forest:
    """The forest, less what class weights added to its margin.

    Calibration moves a model only as far as the rows bear out. This one is known to be off.
    """
    if not (model.imported and model.imported.reweighted_by):
        return model.forest

    def points(own: LabelledRows) -> Points:
        margin = model.margin(own)
        return Points(margin, [own.xp.zeros_like(margin)], model.loss.dense(own.target), own.weight)

    return model.forest.raised_by(fit_line(parts.map(points), model.loss, 1, CLASS_WEIGHT_SD).intercept)
