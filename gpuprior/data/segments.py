"""Cutting rows into segments by a column: a date by month, a number of many values by decile."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gpuprior.data import spelling, survey
from gpuprior.data.schema import Feature
from gpuprior.data.table import MANY, Table, per_row
from gpuprior.data.vocabulary import UNSEEN
from gpuprior.runtime.device import to_host
from gpuprior.runtime.partitions import Partitions

MISSING = "(missing)"
MOST_VALUES = 1 << 16

Label = tuple[float, str]  # where a segment sorts, and its name


@dataclass(frozen=True, eq=False)
class _Values:
    """A column's numbers with their counts, with as few of their last bits dropped as keeps them few."""

    bits: np.ndarray
    counts: np.ndarray
    dropped: int = 0

    @classmethod
    def of(cls, table: Table, feature: Feature) -> _Values:
        values = to_host(feature.numbers(table)).astype(np.float64)
        known = values[np.isfinite(values)] + 0.0
        return cls._merged(known.view(np.int64), np.ones(len(known)), 0)

    @classmethod
    def _merged(cls, bits: np.ndarray, counts: np.ndarray, dropped: int) -> _Values:
        bits, at = np.unique(bits >> dropped << dropped, return_inverse=True)
        counts = np.bincount(at, counts)
        return (
            cls(bits, counts, dropped) if len(bits) <= MOST_VALUES else cls._merged(bits, counts, dropped + 8)
        )

    def __add__(self, other: _Values) -> _Values:
        return self._merged(
            np.append(self.bits, other.bits),
            np.append(self.counts, other.counts),
            max(self.dropped, other.dropped),
        )

    def deciles(self) -> tuple[float, ...]:
        """The least value of each decile after the first."""
        values = self.bits.view(np.float64)
        order = np.argsort(values)
        starts = np.searchsorted(self.counts[order].cumsum(), np.arange(1, 10) * self.counts.sum() / 10) + 1
        return tuple(values[order][np.unique(starts[starts < len(values)])].tolist())


@dataclass(frozen=True)
class Segmenting:
    feature: Feature
    cuts: tuple[float, ...] = ()

    def of(self, table: Table) -> tuple[list[Label], np.ndarray]:
        """The table's segments, and each row's place among them."""
        if self.feature.kind == "category":
            text, places = table.labels(self.feature.name)
            codes = self.feature.vocabulary.find(text, table.dialect.decimal)
            names = [*map(self._label, text.to_pylist(), codes.tolist(), strict=True), MISSING]
            labels = sorted({(np.inf if own == MISSING else 0.0, own) for own in names})
            at = {name: place for place, (_, name) in enumerate(labels)}
            return labels, per_row(
                np.array([at[own] for own in names[:-1]], int), to_host(places), at[MISSING]
            )
        values = to_host(self.feature.numbers(table)).astype(np.float64)
        known = values == values
        keys = np.full(len(values), np.inf)
        if self.feature.kind == "time":
            keys[known] = values[known].astype(np.int64).astype("M8[s]").astype("M8[M]").astype(np.int64)
        else:
            keys[known] = (
                np.searchsorted(self.cuts, values[known], "right")
                if self.cuts
                else values[known].clip(max=1e308)
            )
        found, places = np.unique(keys, return_inverse=True)
        return [(key, self._name(key)) for key in found.tolist()], places

    def _label(self, written: str, code: float) -> str:
        if code != code:
            return MISSING
        label = written if code == UNSEEN else self.feature.levels[int(code)]
        return label.lower() if label.lower() in ("true", "false") else label

    def _name(self, key: float) -> str:
        if key == np.inf:
            return MISSING
        if self.feature.kind == "time":
            return str(np.datetime64(int(key), "M"))
        if not self.cuts:
            return spelling.whole(repr(key))
        bounds, at = [f"{cut:.15g}" for cut in self.cuts], int(key)
        if 0 < at < len(bounds):
            return f"{bounds[at - 1]} to under {bounds[at]}"
        return f"{bounds[-1]} and over" if at else f"under {bounds[0]}"


def learn(
    passing: Callable[[], Partitions[Iterable[Table]]],
    names: list[str],
    known: Iterable[Feature],
    source: str,
) -> list[Segmenting]:
    """`passing` gives a pass over these columns. A model's `known` features are read as it reads them."""

    def summed(looks: dict[str, Callable[[Table, str], Any]]) -> dict[str, Any]:
        def partition(tables: Iterable[Table]) -> tuple[Any, ...]:
            each = ([look(table, name) for name, look in looks.items()] for table in tables)
            return tuple(reduce(lambda total, own: list(map(add, total, own, strict=True)), each))

        return dict(zip(looks, passing().sum(partition), strict=True)) if looks else {}

    features = {
        own.name: Feature(own.name, own.kind, own.levels, date_format=own.date_format) for own in known
    }
    census = summed({name: survey.census_of for name in names if name not in features})
    kinds = {
        name: features[name].kind
        if name in features
        else census[name].kind
        if census[name].values
        else "category"
        for name in names
    }
    looks: dict[str, Callable[[Table, str], Any]] = {
        name: lambda table, name: _Values.of(table, features.get(name, Feature(name)))
        for name in names
        if kinds[name] == "number"
    }
    looks |= {
        name: lambda table, name: survey.Extent.of(table, name, "time")
        for name in census
        if kinds[name] == "time"
    }
    found = summed(looks)

    def segmenting(name: str) -> Segmenting:
        if kinds[name] == "number":
            cuts = found[name].deciles() if len(found[name].bits) > MANY else ()
            return Segmenting(features.get(name, Feature(name)), cuts)
        form = survey.date_format_of(name, found[name], source) if name in found else None
        return Segmenting(
            features.get(name) or Feature(name, "time" if name in found else "category", date_format=form)
        )

    return list(map(segmenting, names))
