"""What matters most to a model: the mean size of each contribution, over a sample of rows."""

from dataclasses import dataclass, replace

import numpy as np

from gpuprior.data.batches import BATCH_BYTES
from gpuprior.method.rows import LabelledRows, concatenate
from gpuprior.model.explainer import Explainer
from gpuprior.model.fitted import Model

MOST_ROWS, MOST_CELLS = 5_000, 1 << 21


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows that drew the least numbers, on the host. Batches' samples add up."""

    rows: LabelledRows
    draws: np.ndarray

    @classmethod
    def of(cls, rows: LabelledRows, draws: np.ndarray) -> Sample:
        most = min(MOST_ROWS, MOST_CELLS // len(rows.matrix))
        at = np.sort(np.argpartition(draws, most)[:most]) if len(draws) > most else np.arange(len(draws))
        return cls(rows.at(rows.xp.asarray(at)).on_host(), draws[at])

    def __add__(self, other: Sample) -> Sample:
        return self.of(concatenate([self.rows, other.rows]), np.append(self.draws, other.draws))


def importance(model: Model, rows: LabelledRows) -> dict[str, float]:
    """From the largest down. With several classes, it is the mean over them too."""
    explainer, sizes = Explainer(replace(model, variants=None)), 0
    step = max(1, BATCH_BYTES // explainer.row_bytes)
    for own in (rows.within(slice(start, start + step)) for start in range(0, len(rows), step)):
        sizes += abs(explainer.terms(own)).mean(axis=0) @ own.weight / rows.weight.sum()
    return dict(
        sorted(
            zip(explainer.model.contributors, np.asarray(sizes).tolist(), strict=True),
            key=lambda pair: -pair[1],
        )
    )
