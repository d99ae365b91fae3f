"""Learning a schema from the training rows: each column's kind, and one vocabulary for all."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gpuprior.data import spelling
from gpuprior.data.schema import HUGE, Feature, refuse_ambiguous_dates
from gpuprior.data.table import Table
from gpuprior.errors import InputError, quoted
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, namespace, to_host
from gpuprior.runtime.partitions import Partitions

log = logging.getLogger(__name__)

ALL_LEVELS = 254  # this many of the most frequent levels keep their codes, however rare
MOST_LEVELS = 1024
LEAST_ROWS = 5  # for a further level; rarer ones count as missing
TRACKED = 1 << 15  # levels counted at once, which bounds the memory
MANY = 20  # distinct values
ID_NAME = re.compile(r"(?i:^(|unnamed: \d+|index|id|.*[\W_]id)$)|[a-z](Id|ID)$")


@dataclass(frozen=True)
class Census:
    """Counts of a column's rows by what they hold."""

    numbers: int = 0
    dates: int = 0
    words: int = 0
    declared: int = 0  # of a type that means labels
    typed_text: int = 0  # text in a format that could have held numbers or dates
    measured: int = 0  # text that is a fraction, or marks a missing number
    zero_led: int = 0
    fractions: int = 0
    distinct_numbers: int = 0  # this and the next: the most in any one table
    distinct_words: int = 0

    def __add__(self, other: "Census") -> "Census":
        pairs = {
            field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)
        }
        return Census(**{name: (max if "distinct" in name else sum)(pair) for name, pair in pairs.items()})

    @property
    def values(self) -> int:
        return self.numbers + self.dates + self.words + self.declared

    @property
    def kind(self) -> str:
        """A column that is nearly all numbers is numeric, so that its stray text is an error."""
        if self.declared:
            return "category"
        if self.dates >= 0.9 * self.values:
            return "time"
        others = self.words + self.dates
        varied = self.distinct_numbers >= MANY >= self.distinct_words
        if others > self.numbers or (others > max(1, 0.02 * self.values) and not varied):
            return "category"
        if self.zero_led and not self.fractions:
            return "category"
        meant_as_text = self.typed_text and not self.measured and not (others and varied)
        return "category" if meant_as_text else "number"


def counts_of(values: Any, places: Array) -> np.ndarray:
    """How many rows hold each distinct value."""
    if not len(places):
        return np.zeros(len(values), np.int64)
    return to_host(namespace(places).bincount(places.astype(np.int64) + 1, minlength=len(values) + 1))[1:]


def _census(table: Table, name: str) -> Census:
    storage = table.storage(name)
    if storage == "number":
        numbers = table.numbers(name)
        return Census(numbers=int((numbers == numbers).sum()))
    text, places = table.labels(name)
    counts = counts_of(text, places)
    if storage != "text":
        present = int(counts[~spelling.nulls(text)].sum())
        return Census(dates=present) if storage == "time" else Census(declared=present)
    values, stray = spelling.parse_numbers(text, table.dialect.decimal)
    number = ~np.isnan(values)
    word = date = formatted = np.zeros(len(text), bool)
    if stray is not None:
        date = stray & spelling.matches(text, spelling.DATE)
        formatted = stray & ~date & spelling.matches(text, spelling.FORMATTED_NUMBER)
        word = stray & ~date & ~formatted
    fraction = formatted | (number & (values != np.floor(values)))
    kinds = {
        "numbers": number | formatted,
        "dates": date,
        "words": word,
        "typed_text": (number | date) & table.typed,
        "measured": fraction | ~(number | word | date),
        "zero_led": number & spelling.matches(text, r"^0\d"),
        "fractions": fraction,
    }
    rows = {kind: int(counts[which].sum()) for kind, which in kinds.items()}
    return Census(**rows, distinct_numbers=int(kinds["numbers"].sum()), distinct_words=int(word.sum()))


@dataclass(frozen=True)
class Levels:
    """Row counts of the most frequent labels, and how many rarer labels were let go."""

    counts: Counter[str]
    rows: int
    dropped: int

    @classmethod
    def of(cls, table: Table, name: str) -> "Levels":
        text, places = table.labels(name)
        counts = counts_of(text, places) * ~spelling.nulls(text)
        kept = np.argsort(-counts, kind="stable")[: min(TRACKED, np.count_nonzero(counts))]
        found: Counter[str] = Counter()
        for label, count in zip(text.take(kept).to_pylist(), counts[kept].tolist(), strict=True):
            found[spelling.whole(label)] += count
        return cls(found, int(counts.sum()), int(np.count_nonzero(counts)) - len(kept))

    def __add__(self, other: "Levels") -> "Levels":
        counts = self.counts + other.counts
        kept = Counter(dict(counts.most_common(TRACKED))) if len(counts) > TRACKED else counts
        return Levels(kept, self.rows + other.rows, self.dropped + other.dropped + len(counts) - len(kept))

    @property
    def distinct(self) -> int:
        return len(self.counts) + self.dropped

    def vocabulary(self) -> tuple[str, ...]:
        ranked = sorted(self.counts, key=lambda label: (-self.counts[label], label))
        frequent = [label for label in ranked[ALL_LEVELS:MOST_LEVELS] if self.counts[label] >= LEAST_ROWS]
        return tuple(sorted(ranked[:ALL_LEVELS] + frequent))


@dataclass(frozen=True)
class Extent:
    """A numeric or date column's finite range, and the date formats that fit all its rows."""

    low: float = np.inf
    high: float = -np.inf
    infinite: bool = False
    formats: tuple[str, ...] | None = None

    @classmethod
    def of(cls, table: Table, name: str, kind: str) -> "Extent":
        formats = None
        if kind == "time":
            readings, _ = table.date_readings(name)
            values = next(iter(readings.values()))
            formats = None if spelling.ISO in readings else tuple(readings)
        else:
            values = table.numbers(name)
        if not len(values):
            return cls()
        low, high = float(values.min()), float(values.max())
        if -HUGE < low <= high < HUGE:
            return cls(low, high, False, formats)
        size = abs(values.astype(np.float64))
        finite, infinite = values[size < HUGE], bool((size >= HUGE).any())
        return (
            cls(float(finite.min()), float(finite.max()), infinite, formats)
            if len(finite)
            else cls(infinite=infinite)
        )

    def __add__(self, other: "Extent") -> "Extent":
        formats = self.formats if other.formats is None else other.formats
        if self.formats is not None and other.formats is not None:
            formats = tuple(form for form in self.formats if form in other.formats)
        return Extent(
            min(self.low, other.low), max(self.high, other.high), self.infinite or other.infinite, formats
        )

    @property
    def unclear(self) -> bool:
        """Whether the dates could be day first or month first."""
        formats = self.formats or ()
        return any(form != spelling.swap_day_and_month(form) in formats for form in formats)

    @property
    def origin(self) -> float:
        """Float32 has 24 bits: a range that is tiny beside its values would be left under 10."""
        return self.low if 0 < self.high - self.low < abs(self.low) / 2**14 else 0.0


def _per_column(
    tables: Partitions[list[Table]], names: Sequence[str], look: Callable[[Table, str], Any]
) -> dict[str, Any]:
    def survey(own: list[Table]) -> tuple[Any, ...]:
        return tuple(threads.each(lambda name: reduce(add, (look(table, name) for table in own)), names))

    return dict(zip(names, tables.sum(survey), strict=True)) if names else {}


def learn_features(
    tables: Partitions[list[Table]],
    names: Sequence[str],
    *,
    categorical: Sequence[str],
    insisted: Sequence[str],
    source: str,
) -> tuple[Feature, ...]:
    """A feature for each usable column. Empty columns and ids are left out unless `insisted` on."""
    census = _per_column(tables, names, _census)
    kinds = {
        name: "category" if name in categorical else found.kind if found.values else "number"
        for name, found in census.items()
    }
    measured = [name for name in names if kinds[name] != "category"]
    extents = _per_column(tables, measured, lambda table, name: Extent.of(table, name, kinds[name]))
    for name in measured:
        if extents[name].unclear and census[name].typed_text:
            log.warning(
                'Column "%s" stays text, since its days and months could be confused. See --date-format.',
                name,
            )
            kinds[name] = "category"

    optional = [name for name in names if name not in insisted and name not in categorical]
    suspects = [name for name in optional if kinds[name] == "number" and ID_NAME.search(name)]
    levels = _per_column(tables, [name for name in names if kinds[name] == "category"] + suspects, Levels.of)
    empty = [name for name in optional if not census[name].values]
    ids = [
        name
        for name, found in levels.items()
        if name in optional and found.distinct >= max(MANY, found.rows * (1 if name in suspects else 0.5))
    ]
    for reason, left_out in {"empty in training": empty, "ids or free text": ids}.items():
        if left_out:
            log.warning("Left out as %s: %s. To keep one, list it in features.", reason, quoted(left_out))
    return tuple(
        _category(name, levels[name]) if kind == "category" else _measure(name, kind, extents[name], source)
        for name, kind in kinds.items()
        if name not in empty and name not in ids
    )


def _category(name: str, levels: Levels) -> Feature:
    vocabulary = levels.vocabulary()
    if len(vocabulary) < levels.distinct:
        log.info(
            'Column "%s" keeps its %d most frequent categories; rarer ones count as missing.',
            name,
            len(vocabulary),
        )
    return Feature(name, "category", vocabulary)


def _measure(name: str, kind: Any, extent: Extent, source: str) -> Feature:
    if extent.formats == ():
        raise InputError(f'{source}: the files spell the dates in column "{name}" in different ways.')
    form = extent.formats[0] if extent.formats else None
    if form and extent.unclear:
        refuse_ambiguous_dates(source, name, form)
    return Feature(name, kind, origin=extent.origin, capped=extent.infinite, date_format=form)
