"""What a model relies on: how much its loss rises when one input is shuffled among a sample of rows."""

from dataclasses import dataclass, replace

import numpy as np

from gpuprior.method.rows import LabelledRows, concatenate
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import to_host

PRIOR = "the prior"
MOST_ROWS, MOST_CELLS = 10_000, 1 << 21
MOST_TRIED = 40  # features, by their gain in training


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows that drew the least numbers, on the host. Batches' samples add up."""

    rows: LabelledRows
    draws: np.ndarray

    @classmethod
    def of(cls, rows: LabelledRows, draws: np.ndarray) -> "Sample":
        most = min(MOST_ROWS, MOST_CELLS // len(rows.matrix))
        at = np.sort(np.argpartition(draws, most)[:most]) if len(draws) > most else np.arange(len(draws))
        return cls(rows.at(rows.xp.asarray(at)).on_host(), draws[at])

    def __add__(self, other: "Sample") -> "Sample":
        return self.of(concatenate([self.rows, other.rows]), np.append(self.draws, other.draws))


def reliance(model: Model, rows: LabelledRows) -> dict[str, float]:
    """From the largest down, as a share of the loss."""
    model, order = replace(model, variants=None), np.random.default_rng(0).permutation(len(rows))

    def loss(own: LabelledRows) -> float:
        return float(to_host(model.loss.of_rows(model.respond(own), own.target)) @ own.weight)

    def shuffled(feature: int) -> LabelledRows:
        matrix = rows.matrix.copy()
        matrix[feature] = matrix[feature, order]
        return replace(rows, matrix=matrix)

    gain = dict(zip(model.schema.inputs, model.importance_by_input(), strict=True))
    tried = sorted(enumerate(model.schema.names), key=lambda pair: -gain[pair[1]])[:MOST_TRIED]
    found = {name: loss(shuffled(at)) for at, name in tried}
    if model.prior.informs:
        found[PRIOR] = loss(replace(rows, prior=rows.prior[:, order]))
    plain = loss(rows)
    return {
        name: own / plain - 1 if plain else 0.0
        for name, own in sorted(found.items(), key=lambda pair: -pair[1])
    }
