"""The choice of variants, by the loss of held-out rows."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpuprior.method.variants import DEFAULT_COUNT, DEFAULT_SCALE, Variants
from gpuprior.runtime.device import Array
from gpuprior.runtime.partitions import Partitions
from gpuprior.train.settings import Settings

SCALES = (0.02, 0.05, 0.1, 0.2)
LEAST_GAIN = 0.005  # ten variants cost eleven walks, so they must earn their place


class HeldOut(NamedTuple):
    """Rows that a model has not seen."""

    losses: Callable[[Variants | None], Array]  # each row's, under those variants
    weight: Array


def choose_variants[T](
    settings: Settings,
    order: Sequence[int],
    parts: Partitions[T],
    held_out: Callable[[T], Iterable[HeldOut]] | None,
    scales: Sequence[float] = SCALES,
) -> Variants | None:
    """The best scale. Under `variants="auto"`, it must also beat none by a standard error and by 0.5%.

    The columns draw their noise in the given `order`.
    """
    optional = settings.variants == "auto"
    count = DEFAULT_COUNT if settings.variants == "auto" else settings.variants
    if not count or (optional and not held_out):
        return None
    if settings.variant_scale != "auto" or not held_out:
        scales = [DEFAULT_SCALE if settings.variant_scale == "auto" else settings.variant_scale]
    candidates = [
        Variants.draw(count, scale, len(order), settings.random_state).by_column(order) for scale in scales
    ]
    if not held_out or (len(candidates) == 1 and not optional):
        return candidates[0]

    def compared(part: T) -> np.ndarray:
        sums = np.zeros((len(candidates), 3))
        for losses, weight in held_out(part):
            plain = losses(None)
            for own, variants in zip(sums, candidates, strict=True):
                gain = weight * (plain - losses(variants))
                own += [float(term.sum()) for term in (weight * plain, gain, gain**2)]
        return sums

    sums = parts.sum(compared)
    best = int(sums[:, 1].argmax())
    plain, gain, squares = sums[best].tolist()
    return None if optional and gain <= max(squares**0.5, LEAST_GAIN * plain) else candidates[best]
