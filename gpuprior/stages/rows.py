"""Encoded rows: all that the stages see of the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuprior.runtime.device import Array, namespace


@dataclass(frozen=True, eq=False)
class Rows:
    """Arrays on one device, whose last axis is the rows. Those that do not apply are None."""

    matrix: Array  # float32, features by rows
    signal: Array = None  # the prior column through the link; NaN where it is missing
    rule: Array = None  # the first rule that holds, or the number of rules
    offset: Array = None  # the given margin, or the log of the exposure
    costs: Array = None  # the columns that costs name
    target: Array = None
    weight: Array = None
    fold: Array = None
    key: Array = None  # a uint64 hash of the seed and the row's position or group
    shift: float = 0.0  # added to the prior's margin where negatives were sampled

    def __len__(self) -> int:
        return self.matrix.shape[1]

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in self._arrays().values())

    def _arrays(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "ndim") and value.ndim}

    @property
    def xp(self) -> Any:
        return namespace(self.matrix)

    @property
    def featureless(self) -> "Rows":
        """The same rows, cheap to copy."""
        return replace(self, matrix=self.matrix[:0])

    def where(self, mask: Array) -> "Rows":
        if mask.all():
            return self
        at = self.xp.flatnonzero(mask)
        return replace(self, **{name: array.take(at, axis=-1) for name, array in self._arrays().items()})


def concatenate(parts: Sequence[Rows]) -> Rows:
    first, *others = parts = [part for part in parts if len(part)] or parts[:1]
    if not others:
        return first
    joined = {
        name: first.xp.concatenate([getattr(part, name) for part in parts], axis=-1)
        for name in first._arrays()
    }
    return replace(first, **joined)
