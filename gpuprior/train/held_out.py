"""What held-out rows say of each stage of a model, and whether that is good enough to keep it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gpuprior.errors import CheckError
from gpuprior.method import sampling
from gpuprior.method.rows import FoldedRows, LabelledRows
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import all_to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.runtime.tally import Tally
from gpuprior.train.folds import Split

CLEARLY = 0.02  # of the prior's loss, if also beyond three standard errors
GROSSLY = 2.0  # of the prior's loss, even if a few rows make it all


@dataclass(frozen=True)
class Member:
    """One fold's own model, which has not seen that fold's held-out rows."""

    split: Split
    model: Model


def by_fold(members: Sequence[Member], rows: FoldedRows) -> Iterator[tuple[Model, FoldedRows]]:
    return ((member.model, member.split.held_out(rows)) for member in members)


def as_evaluated(model: Model, rows: LabelledRows) -> LabelledRows:
    """Training rows as `evaluate` would weigh them: as the population, and by the user's weights alone."""
    return sampling.as_population(replace(rows, weight=rows.weight / model.loss.precision(rows.log_exposure)))


def checked_losses(members: Sequence[Member], parts: Partitions[FoldedRows]) -> dict[str, float]:
    """The mean loss after each stage. A model that is clearly worse than its prior is an error."""

    def of_fold(model: Model, held: FoldedRows) -> Tally:
        weighed = as_evaluated(model, held)
        losses = {stage: model.loss.of_rows(own, held.target) for stage, own in model.stages(weighed).items()}
        fitted = weighed.weight * model.loss.precision(held.log_exposure) / model.loss.dispersion
        start = fitted * losses.get("prior", losses["base rate"])
        excess = fitted * list(losses.values())[-1] - start
        terms = {stage: own * weighed.weight for stage, own in losses.items()}
        terms |= {"weight": weighed.weight, "start": start, "excess": excess, "squares": excess**2}
        return Tally(all_to_host({name: own.sum() for name, own in terms.items()}))

    sums = parts.sum(lambda rows: sum((of_fold(*own) for own in by_fold(members, rows)), Tally()))
    weight, start, excess, squares = (
        float(sums.pop(name)) for name in ("weight", "start", "excess", "squares")
    )
    losses = {stage: float(total) / weight for stage, total in sums.items() if weight}
    allowed = min(GROSSLY * start, max(CLEARLY * start, 3 * math.sqrt(squares)))
    if not all(map(math.isfinite, losses.values())) or excess > allowed + 1e-9 * weight:
        told = ", ".join(f"{stage} {value:.4g}" for stage, value in losses.items())
        raise CheckError(
            "On held-out rows the model is worse than its prior alone, so it is not kept. "
            f"Its loss by stage: {told}. Turn early stopping and calibration on, or lower learning_rate, "
            "and look for wild targets or weights."
        )
    return losses
