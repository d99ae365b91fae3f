"""A guard against a prior that speaks of the wrong class."""

import math

from gpuprior.errors import CheckError
from gpuprior.method.rows import LabelledRows
from gpuprior.model.fitted import Model
from gpuprior.runtime.partitions import Partitions

STANDARD_ERRORS = 4
CORRELATION = 0.1  # a margin that is wrong for only a few rows is for the trees to mend
RENUMBERED = (
    "scikit-learn's cross_val_predict renumbers the classes from 0 before it fits. "
    "For that, give y as 0 and 1, and leave positive unset."
)


def check(model: Model, parts: Partitions[LabelledRows]) -> None:
    """A margin, which no fit can turn round, must not run clearly against the labels."""
    prior, loss = model.prior, model.loss
    if len(model.target.classes) != 2 or not prior.margins:
        return

    def moments(rows: LabelledRows, centres: tuple[float, float] = (0, 0)) -> tuple[float, ...]:
        said, happened = loss.mean(prior.full_margin(rows))[0] - centres[0], rows.target - centres[1]
        terms = 1, said, happened, said**2, happened**2, said * happened, rows.weight * (said * happened) ** 2
        return tuple(float((rows.weight * term).sum()) for term in terms)

    weight, said, happened, *_ = parts.sum(moments)
    centres = said / weight, happened / weight
    *_, said, happened, together, squares = parts.sum(lambda rows: moments(rows, centres))
    if together < -max(STANDARD_ERRORS * math.sqrt(squares), CORRELATION * math.sqrt(said * happened)):
        raise CheckError(
            f'The prior is clearly higher where "{model.target.classes[1]}" is rarer, '
            f'so it seems to speak of "{model.target.classes[0]}". Check positive. {RENUMBERED}'
        )
