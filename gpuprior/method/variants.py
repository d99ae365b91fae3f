"""Variants: nearby artificial rows over which a row's response is averaged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpuprior.data.profile import Profile
from gpuprior.errors import MOST_VARIANTS, InputError
from gpuprior.forest.moves import Moves
from gpuprior.runtime.device import Array, namespace

DEFAULT_COUNT = 10
DEFAULT_SCALE = 0.1
LEAST_STEP = 2.0**-100  # a smaller one could give a subnormal sum, which a GPU would flush


@dataclass(frozen=True)
class Variants:
    scale: float
    noise: tuple[tuple[float, ...], ...]  # variants by columns, in ± pairs, shared by all rows

    @classmethod
    def draw(cls, count: int, scale: float, columns: int, seed: int) -> Variants:
        if not 0 <= count <= MOST_VARIANTS:
            raise InputError(f"variants is {count:,}, but must be from 0 to the limit of {MOST_VARIANTS:,}.")
        half = np.random.default_rng(seed).standard_normal((-(-count // 2), 1, columns)).round(4)
        noise = np.concatenate([half, -half], axis=1).reshape(-1, columns)[:count]
        return cls(scale, tuple(map(tuple, noise.tolist())))

    def by_column(self, order: Sequence[int]) -> Variants:
        """The same noise, given out to the columns in that order."""
        return Variants(self.scale, tuple(map(tuple, np.array(self.noise)[:, np.argsort(order)].tolist())))

    def moves(self, profiles: Sequence[Profile]) -> Moves:
        steps = (
            np.array([(0.0,) * len(profiles), *self.noise]) * self.scale * [own.robust_sd for own in profiles]
        )
        steps = np.where([own.whole for own in profiles], np.rint(steps), steps)
        steps[abs(steps) < LEAST_STEP] = 0
        bounds = np.array([(own.low, own.high) for own in profiles], np.float32)
        return Moves(steps.astype(np.float32), bounds[:, 0].copy(), bounds[:, 1].copy())


def average(respond: Callable[[Array], Array], matrix: Array, moves: Moves) -> Array:
    """The mean response over variants, where something other than a forest must see each one."""
    xp, total = namespace(matrix), respond(matrix).astype(np.float64)
    low, high = (
        xp.minimum(matrix, xp.asarray(moves.low[:, None])),
        xp.maximum(matrix, xp.asarray(moves.high[:, None])),
    )
    for step in moves.steps[1:]:
        step = xp.asarray(step[:, None])
        total += respond(xp.where(step == 0, matrix, xp.clip(matrix + step, low, high)))
    return total / len(moves.steps)
