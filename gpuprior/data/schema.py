"""What a model's columns are, and their encoding as a float32 matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuprior.data import spelling
from gpuprior.data.conventions import Convention
from gpuprior.data.spelling import Text
from gpuprior.data.table import Table, match_names, per_row, require
from gpuprior.errors import InputError
from gpuprior.runtime.device import Array, Device, cast, move, staging

UNSEEN = -1
HUGE = 1e38  # stands in for infinity, which XGBoost refuses to train on


class Vocabulary:
    """Known labels. Another spelling of one is accepted where it can mean only that one."""

    def __init__(self, labels: Sequence[object]) -> None:
        self.exact = pa.array([str(label) for label in labels], pa.string())

    @cached_property
    def _loose(self) -> Text:
        keys = spelling.loosely(self.exact)
        first = pc.index_in(keys, keys).to_numpy()
        return pc.if_else(np.bincount(first)[first] == 1, keys, None)

    def find(self, text: Text) -> np.ndarray:
        """Each label's code as float32: NaN where it is null, UNSEEN where it is unknown."""
        codes = pc.index_in(text, self.exact)
        if codes.null_count > text.null_count:
            loose = pc.index_in(spelling.loosely(text), self._loose, skip_nulls=True)
            codes = pc.if_else(text.is_null(), None, pc.coalesce(codes, loose).fill_null(UNSEEN))
        return codes.to_numpy(zero_copy_only=False).astype(np.float32)

    def code(self, label: object) -> int:
        return int(self.find(pa.array([str(label).strip()]))[0])

    def encode(self, table: Table, name: str) -> tuple[Array, int]:
        """A column's codes, with NaN for missing and unseen labels, and how many were unseen."""
        text, places = table.labels(name)
        codes = self.find(text)
        unseen = codes == UNSEEN
        codes[unseen] = np.nan
        return per_row(codes, places, np.nan), int(
            per_row(unseen, places, False).sum()
        ) if unseen.any() else 0


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Literal["number", "category", "time"] = "number"
    levels: tuple[str, ...] = ()  # a category's code is its place here
    origin: float = 0.0  # subtracted first, where float32 could not tell the values apart
    capped: bool = False  # training met infinity, so values are clipped to HUGE
    date_format: str | None = None  # settles 01/02/2024
    zoned: bool | None = None  # whether training's times had a zone, where that is known
    convention: Convention | None = None  # of the library from which the model came

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.levels)

    def codes(self, table: Table) -> tuple[Array, int]:
        if self.convention:
            return self.convention.codes(table, self.name, self.vocabulary.exact, self.vocabulary.find)
        return self.vocabulary.encode(table, self.name)

    def numbers(self, table: Table) -> Array:
        if self.convention:
            return self.convention.numbers(table, self.name)
        values = table.numbers(self.name) if self.kind == "number" else self._seconds(table)
        if self.origin:
            values = values.astype(np.float64) - self.origin
        return values.clip(-HUGE, HUGE) if self.capped else values

    def _seconds(self, table: Table) -> Array:
        readings, places = table.date_readings(self.name)
        trained = self.date_format or spelling.ISO
        if trained in readings:
            return per_row(readings[trained], places, np.nan)
        first, *others = readings.values()
        # One batch that shows the other order proves that earlier, ambiguous ones were misread.
        swapped = spelling.swap_day_and_month(trained) in readings and not table.dialect.date_format
        if swapped or any(not np.array_equal(first, other, equal_nan=True) for other in others):
            refuse_ambiguous_dates(table.source, self.name, next(iter(readings)))
        return per_row(first, places, np.nan)


def refuse_ambiguous_dates(source: str, name: str, form: str) -> NoReturn:
    raise InputError(
        f'{source}: column "{name}" holds dates in which the day and the month could be confused. '
        f'Pass --date-format "{form}" or --date-format "{spelling.swap_day_and_month(form)}".'
    )


@dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]
    inputs: tuple[str, ...]  # all of training's columns but the target, in order
    named: bool = True  # false after a bare array, whose columns are known by position

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features)

    @cached_property
    def _plain(self) -> bool:
        return all(feature == Feature(feature.name) for feature in self.features)

    def levels_of(self, name: str) -> tuple[str, ...]:
        return next((feature.levels for feature in self.features if feature.name == name), ())

    def align(
        self, names: tuple[str, ...], named: bool, needs: tuple[str, ...], source: str
    ) -> tuple[str, ...]:
        """What the model calls each of a table's columns. `needs` must be among them."""
        if names == needs == self.inputs:
            return names
        if named and (self.named or set(needs) <= set(names)):
            names = match_names(names, needs)
        elif names != self.inputs:
            by_name = {name for name in needs if name not in self.inputs}
            count = sum(name not in by_name for name in names)
            if count != len(self.inputs):
                raise InputError(
                    f"{source} has {count} features, but gpuprior is expecting {len(self.inputs)} "
                    "features as input. Without names, columns are matched by position."
                )
            positional = iter(self.inputs)
            names = tuple(name if name in by_name else next(positional) for name in names)
        require(names, needs, source, ", which the model or this run needs")
        return names

    def encode(self, table: Table, device: Device) -> tuple[Array, np.ndarray]:
        """Features by rows on the device, and each feature's count of unseen labels."""
        unseen = np.zeros(len(self.features), np.int64)
        whole = not isinstance(table.columns, list) and table.columns.dtype.kind in "fiub"
        with np.errstate(over="ignore"):  # too large for float32 is infinite, as in XGBoost
            if whole and self._plain and table.names == self.names:
                return move(cast(table.columns, np.float32), device), unseen
            matrix = staging((len(self.features), len(table)), table.device, device)
            for at, feature in enumerate(self.features):
                if feature.kind == "category":
                    matrix[at], unseen[at] = feature.codes(table)
                else:
                    values = feature.numbers(table)
                    matrix[at] = values if table.device == "cpu" else cast(values, np.float32)
        return move(matrix, device), unseen
