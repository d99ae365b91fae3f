"""What a model's columns are, and their encoding as a float32 matrix."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NoReturn

import numpy as np
import pyarrow as pa

from gpuprior.data import dates
from gpuprior.data.conventions import Convention
from gpuprior.data.table import Table, Times, match_names, per_row, require
from gpuprior.data.vocabulary import Vocabulary
from gpuprior.errors import InputError
from gpuprior.runtime.device import Array, Device, cast, move, staging

log = logging.getLogger(__name__)

FLAG = ("0", "1")
HUGE = 1e38  # stands in for infinity, which XGBoost refuses to train on


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Literal["number", "category", "time"] = "number"
    levels: tuple[str, ...] = ()  # a category's code is its place here; FLAG for a number of 0 and 1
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
            return self.convention.codes(table, self.name, self.vocabulary)
        return self.vocabulary.encode(table, self.name)

    def numbers(self, table: Table) -> Array:
        if self.convention:
            return self.convention.numbers(table, self.name, flag=self.levels == FLAG)
        values = (
            table.numbers(self.name, flag=self.levels == FLAG)
            if self.kind == "number"
            else self._seconds(table)
        )
        if self.origin:
            values = values.astype(np.float64) - self.origin
        return values.clip(-HUGE, HUGE) if self.capped else values

    def _seconds(self, table: Table) -> Array:
        trained = dates.day_of(self.date_format or dates.ISO)
        column = table.column(self.name)
        typed = isinstance(column, pa.Array) and pa.types.is_temporal(column.type)
        if typed and bool(getattr(column.type, "tz", None)) == bool(self.zoned):  # nothing to look into
            return move(dates.seconds(column), table.device)
        readings, *_, places = times = table.times(self.name, trained)
        self._check_zones(table, times)
        if table.storage(self.name) == "time" or table.dialect.date_format:
            trained = next(iter(readings))
        if trained in readings:
            return per_row(readings[trained], places, np.nan)
        first, *others = readings.values()
        # One batch that shows the other order proves that earlier, ambiguous ones were misread.
        swapped = dates.swap_day_and_month(trained) in readings
        if swapped or any(not np.array_equal(first, other, equal_nan=True) for other in others):
            refuse_ambiguous_dates(table.source, self.name, next(iter(readings)))
        return per_row(first, places, np.nan)

    @cached_property
    def _warned_of(self) -> set[str]:
        return set()

    def _check_zones(self, table: Table, times: Times) -> None:
        """A time without a zone counts as UTC, which is a guess once it meets one with a zone."""
        if self.zoned is False and (bad := per_row(times.local, times.places, False)).any():
            why = "which has a zone, but training's times had none. Drop the zone, or convert to UTC."
            table.refuse(bad, self.name, "date column", why)
        differ = self.zoned is not None and (times.naive if self.zoned else times.zoned).any()
        if differ and table.source not in self._warned_of:
            self._warned_of.add(table.source)
            log.warning(
                '%s: column "%s" has times %s. Those without a time zone are taken as UTC.',
                table.source,
                self.name,
                "without a zone, unlike training" if self.zoned else "in UTC, where training's had no zone",
            )


def refuse_ambiguous_dates(source: str, name: str, form: str) -> NoReturn:
    raise InputError(
        f'{source}: column "{name}" holds dates in which the day and the month could be confused. '
        f'Pass --date-format "{form}" or --date-format "{dates.swap_day_and_month(form)}".'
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
    def labels(self) -> tuple[str, ...]:
        return tuple(feature.name for feature in self.features if feature.kind == "category")

    @cached_property
    def _plain(self) -> bool:
        return all(feature == Feature(feature.name, levels=feature.levels) for feature in self.features)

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
