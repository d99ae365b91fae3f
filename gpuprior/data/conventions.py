"""How another library reads a column, so that an imported model's rows reach that library's leaves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuprior.data import spelling
from gpuprior.data.table import Table, per_row
from gpuprior.data.vocabulary import Vocabulary
from gpuprior.errors import InputError
from gpuprior.runtime.device import Array, cast, device_of, move, namespace

_INFINITY = 0x7F800000  # its key
_SLOTS_BITS = 15


def keys_of(values: np.ndarray) -> np.ndarray:
    """Integers that sort as float32 numbers do, with no gap between neighbours.

    >>> keys_of(np.array([-1e-45, -0.0, 0.0, 1e-45], np.float32)).tolist()
    [-1, 0, 0, 1]
    """
    bits = values.view(np.int32)
    return np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def _floats_of(keys: np.ndarray) -> np.ndarray:
    return np.where(keys < 0, 1 << 31 | -keys, keys).astype(np.uint32).view(np.float32)


def _slots(values: np.ndarray) -> np.ndarray:
    return values.view(np.uint32) * np.uint32(0x9E3779B1) >> np.uint32(32 - _SLOTS_BITS)


class Narrowing:
    """From float64 to float32, with every value kept on its own side of every cut.

    Each cut has a float32 *threshold* of its own, as near as can be. A value that rounding would take
    across one is moved back, so that `x > cut` is exactly `narrowed >= threshold`.

    >>> narrow = Narrowing(np.array([0.1]))
    >>> (narrow(np.array([0.1, np.nextafter(0.1, 1)])) >= narrow.thresholds).tolist()
    [False, True]
    """

    def __init__(self, cuts: np.ndarray) -> None:
        with np.errstate(over="ignore"):
            rounded = cuts.astype(np.float32)
        steps, nearest = np.arange(len(cuts)), keys_of(rounded).astype(np.int64)
        above = np.maximum(nearest + (rounded <= cuts), 1 - _INFINITY)
        keys = np.minimum(np.maximum.accumulate(above - steps) + steps, _INFINITY - steps[::-1])
        self.cuts, self.thresholds = cuts, _floats_of(keys)
        self.crowded = bool((keys != above).any())  # float32 cannot tell some cuts apart
        self._least = _floats_of(np.append(-_INFINITY, keys)).astype(np.float64)
        self._most = _floats_of(np.append(keys - 1, _INFINITY)).astype(np.float64)
        # Only a value that rounds to one of these can need moving.
        contested = _floats_of(np.concatenate([nearest, keys[keys != above], keys[keys != above] - 1]))
        self._contested = np.zeros(1 << _SLOTS_BITS, bool)
        self._contested[_slots(np.append(contested, -contested[contested == 0]))] = True

    def __call__(self, values: Array) -> Array:
        if device_of(values) == "cuda":
            return self._searched(values)
        narrowed = values.astype(np.float32)
        if len(at := np.flatnonzero(self._contested.take(_slots(narrowed)))):
            narrowed[at] = self._searched(values[at])
        return narrowed

    def _searched(self, values: Array) -> Array:
        xp, values = namespace(values), cast(values, np.float64)
        passed = xp.searchsorted(xp.asarray(self.cuts), values)
        least, most = xp.asarray(self._least)[passed], xp.asarray(self._most)[passed]
        return cast(xp.where(values < least, least, xp.where(values > most, most, values)), np.float32)


@dataclass(frozen=True)
class Convention:
    """A column holds one of:

    - `numbers`;
    - `codes` of categories, of which any fraction is dropped;
    - `text`, which matches a level only as it is stored;
    - `values` that match a level in any spelling, since the levels are numbers or truth values;
    - `unnamed` categories, whose codes only a frame's own category type can give;
    - `anything`, since the model never looks.
    """

    holds: Literal["numbers", "codes", "text", "values", "unnamed", "anything"] = "numbers"
    cuts: tuple[float, ...] = ()  # where the library compares in float64
    missing: tuple[float, float] | None = None  # the least and the greatest number that stand for it
    required: bool = False  # the library refuses a missing value
    least_levels: int = 0  # of unnamed categories, going by the trees
    coded: bool = False  # a bare array of numbers holds a category's codes, not its levels

    @cached_property
    def narrowing(self) -> Narrowing:
        return Narrowing(np.array(self.cuts, np.float64))

    def numbers(self, table: Table, name: str, *, flag: bool) -> Array:
        if self.holds == "anything":
            return move(np.zeros(len(table), np.float32), table.device)
        values = self._frame_codes(table, name) if self.holds == "unnamed" else table.numbers(name, flag=flag)
        if self.required and (absent := values != values).any():
            table.refuse(absent, name, "column", "which the library that made this model does not accept.")
        if self.holds == "codes":
            values = namespace(values).trunc(cast(values, np.float64))
        return self._as_compared(values)

    def codes(self, table: Table, name: str, known: Vocabulary) -> tuple[Array, int]:
        """Each row's place among the levels, or NaN, and how many rows hold something else."""
        if self.coded and not table.named and table.storage(name) == "number":
            return self._as_compared(table.numbers(name)), 0
        values, places = table.distinct(name)
        tidied, levels = spelling.spelt(values), known.exact
        if self.holds == "values":
            codes = _by_value(known.find(tidied, table.dialect.decimal), tidied, levels)
        else:
            found = pc.index_in(values.cast(pa.string()) if spelling.is_text(values) else tidied, levels)
            # A CSV file may pad its cells.
            codes = spelling.floats(found if table.typed else pc.coalesce(found, pc.index_in(tidied, levels)))
        unseen = np.isnan(codes) & ~spelling.absent(tidied)
        count = int(per_row(unseen, places, False).sum()) if unseen.any() else 0
        return per_row(self._as_compared(codes).astype(np.float32), places, np.nan), count

    def _as_compared(self, values: Array) -> Array:
        if self.missing:
            wide = cast(values, np.float64)
            values = namespace(wide).where(
                (wide >= self.missing[0]) & (wide <= self.missing[1]), np.nan, wide
            )
        return self.narrowing(values) if self.cuts else values

    def _frame_codes(self, table: Table, name: str) -> Array:
        if not table.named:
            return table.numbers(name)
        column = table.columns[table.names.index(name)]
        known = str(getattr(column, "dtype", "")) == "category" and len(column.cat.categories)
        if known < self.least_levels and len(table):
            raise InputError(
                f'{table.source}: the model has codes for the categories of column "{name}", but not their '
                "names, and only a frame with the training frame's own category type can give those codes. "
                "Import it with categories= in Python or --categories on the command line."
            )
        codes = (column.cat.codes if known else column).astype("float64")
        codes = codes.to_cupy(na_value=np.nan) if table.device == "cuda" else codes.to_numpy()
        return namespace(codes).where(codes < 0, np.nan, codes)


def _by_value(codes: np.ndarray, text: spelling.Text, levels: spelling.Text) -> np.ndarray:
    """Where no spelling has matched, a fraction still may: one side held it in float32."""
    if (codes < 0).any():
        found, known = (spelling.parse_numbers(own, None)[0] for own in (text, levels))
        fractions = pa.array(known.astype(np.float32), mask=~(known % 1 > 0))
        near = pc.index_in(pa.array(found.astype(np.float32)), fractions, skip_nulls=True)
        return np.where(codes < 0, spelling.floats(near), codes)
    return codes
