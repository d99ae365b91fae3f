"""Encoded rows: all that the method sees of the data. Each kind adds to the one before."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np

from gpuprior.runtime.device import Array, Device, all_to_host, move, namespace


def taken(array: Array, places: Array) -> Array:
    """Some rows of an array of columns by rows."""
    # `take` would first copy all of an array in any other order.
    return array.take(places, axis=-1) if array.flags.c_contiguous else array.T.take(places, axis=0).T


@dataclass(frozen=True, eq=False)
class Rows:
    """What scoring needs: arrays on one device, each of columns by rows. An unused one has no columns."""

    matrix: Array  # the features, as float32
    prior: Array  # its columns through the link, or its margins, or the number of its rule that holds
    log_exposure: Array
    costs: Array  # the columns that the costs name
    sampling_offset: float  # added to the prior's margin where only some negatives were kept

    def __len__(self) -> int:
        return self.matrix.shape[1]

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self.arrays().values())

    def arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if name != "sampling_offset"}

    @property
    def xp(self) -> Any:
        return namespace(self.matrix)

    @property
    def featureless(self) -> Self:
        """The same rows, cheap to copy."""
        return replace(self, matrix=self.matrix[:0].copy())

    @property
    def for_costs(self) -> Self:
        """With nothing that only the trees and the prior read."""
        none = self.matrix[:0].copy()
        return replace(self, matrix=none, prior=none, log_exposure=none)

    def moved(self, device: Device) -> Self:
        return replace(self, **{name: move(array, device) for name, array in self.arrays().items()})

    def where(self, mask: Array) -> Self:
        return self if mask.all() else self.at(self.xp.flatnonzero(mask))

    def within(self, span: slice) -> Self:
        return replace(self, **{name: array[..., span] for name, array in self.arrays().items()})

    def at(self, places: Array) -> Self:
        return replace(self, **{name: taken(array, places) for name, array in self.arrays().items()})

    def on_host(self) -> Self:
        return replace(self, **all_to_host(self.arrays()))


@dataclass(frozen=True, eq=False)
class LabelledRows(Rows):
    """What evaluation needs."""

    target: Array  # a value, or a class's number
    weight: Array
    group: Array  # a uint64 hash of the group column, if there is one

    @staticmethod
    def of(matrix: Array, target: Array, weight: Array, group: Array = None) -> LabelledRows:
        """Rows with no prior and no costs."""
        none = namespace(target).empty((0, len(target)), np.uint64)
        return LabelledRows(matrix, none, none, none, 0.0, target, weight, none if group is None else group)


@dataclass(frozen=True, eq=False)
class FoldedRows(LabelledRows):
    """What training needs."""

    key: Array  # a seeded uint64 hash, shared by rows that must stay together
    fold: Array

    @staticmethod
    def of_labelled(rows: LabelledRows, key: Array, fold: Array) -> FoldedRows:
        kept = vars(rows) | {"group": rows.group[:0].copy(), "key": key, "fold": fold.astype(np.int16)}
        return FoldedRows(**kept)


def concatenate[R: Rows](parts: Sequence[R]) -> R:
    first, *others = parts = [part for part in parts if len(part)] or parts[:1]
    if not others:
        return first
    joined = {
        name: first.xp.concatenate([getattr(part, name) for part in parts], axis=-1)
        for name in first.arrays()
    }
    return replace(first, **joined)


def gathered[R: Rows](parts: Iterator[R], most: int) -> R:
    """Like `concatenate`, but it holds only a few parts at once. They have at `most` that many rows."""
    first = next(parts)
    if len(first) == most:
        return first
    whole = {
        name: first.xp.empty_like(array, shape=(*array.shape[:-1], most))
        for name, array in first.arrays().items()
    }
    done = 0
    for part in chain([first], parts):
        for name, array in part.arrays().items():
            first.xp.copyto(whole[name][..., done : done + len(part)], array, casting="safe")
        done += len(part)
    joined = replace(first, **whole)
    return joined if done == most else joined.at(first.xp.arange(done))
