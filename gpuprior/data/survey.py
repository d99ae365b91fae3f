"""Learning a schema from the training rows: each column's kind, and one vocabulary for all."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from gpuprior.data import dates, spelling
from gpuprior.data.batches import LEAST_SHARED
from gpuprior.data.levels import Distinct, most_frequent
from gpuprior.data.schema import FLAG, HUGE, Feature, refuse_ambiguous_dates
from gpuprior.data.table import MANY, Table, counts_of
from gpuprior.data.vocabulary import Vocabulary
from gpuprior.errors import InputError, quoted
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, namespace
from gpuprior.runtime.partitions import Partitions

log = logging.getLogger(__name__)

ALL_LEVELS = 254  # this many of the most frequent levels keep their codes, however rare
MOST_LEVELS = 1024
LEAST_ROWS = 5  # for a further level; rarer ones count as missing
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
    formatted: int = 0  # numbers with a currency, say
    as_told: int = 0  # dates in the user's format, whatever else they look like
    some_numbers: frozenset[str] = frozenset()  # this and the next: enough to tell if there are MANY
    some_words: frozenset[str] = frozenset()

    def __add__(self, other: Census) -> Census:
        def both(mine: Any, theirs: Any) -> Any:
            return mine + theirs if isinstance(mine, int) else mine if len(mine) > MANY else mine | theirs

        return Census(*map(both, vars(self).values(), vars(other).values(), strict=True))

    @property
    def values(self) -> int:
        return self.numbers + self.dates + self.words + self.declared

    @property
    def kind(self) -> str:
        """A column that is nearly all numbers is numeric, so that its stray text is an error."""
        if self.declared:
            return "category"
        if max(self.dates, self.as_told) >= 0.9 * self.values:
            return "time"
        others = self.words + self.dates
        varied = len(self.some_numbers) >= MANY >= len(self.some_words)
        if varied and self.fractions:  # amounts, even if most rows hold a dash
            return "number"
        if others > self.numbers or (others > max(1, 0.02 * self.values) and not varied):
            return "category"
        if self.zero_led and not self.fractions:
            return "category"
        meant_as_text = self.typed_text and not self.measured and not (others and varied)
        return "category" if meant_as_text else "number"


def _as_told(table: Table, name: str) -> int:
    if not (form := table.dialect.date_format):
        return 0
    text, places = table.labels(name)
    fits = ~np.isnan(dates.read(text, dates.day_of(form)))
    # Bare digits must fill the format, or amounts such as 123411 would fit %Y%m%d.
    fits &= spelling.matches(text, rf"\D|^\d{{{len(datetime(2000, 1, 1).strftime(form))}}}$")
    return int(counts_of(text, places)[fits].sum())


def census_of(table: Table, name: str) -> Census:
    storage, form = table.storage(name), table.dialect.date_format
    if storage == "number":
        numbers = table.numbers(name)
        as_told = _as_told(table, name) if form and re.fullmatch(r"(%\w)+", form) else 0
        return Census(numbers=int((numbers == numbers).sum()), as_told=as_told)
    text, places = table.labels(name)
    counts = counts_of(text, places)
    if storage != "text":
        present = int(counts[~spelling.absent(text)].sum())
        return Census(dates=present) if storage == "time" else Census(declared=present)
    values, stray = spelling.parse_numbers(text, table.dialect.decimal)
    number = ~np.isnan(values)
    word = date = formatted = np.zeros(len(text), bool)
    if stray is not None:
        if spelling.matches(text, r"\d").any():  # these two patterns take long to compile
            date = stray & spelling.matches(text, dates.DATE)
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
        "formatted": formatted,
    }
    rows = {kind: int(counts[which].sum()) for kind, which in kinds.items()}
    rows["as_told"] = _as_told(table, name)
    some = (
        frozenset(text.filter(which & (counts > 0))[: 2 * MANY].to_pylist())
        for which in (kinds["numbers"], word)
    )
    return Census(**rows, **dict(zip(("some_numbers", "some_words"), some, strict=True)))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Extent:
    """A numeric or date column's finite range, and the date formats that fit all its rows."""

    low: float = np.inf
    high: float = -np.inf
    infinite: bool = False
    formats: tuple[str, ...] | None = None
    zoned: frozenset[bool] = frozenset()  # both, where only some times have a zone

    @classmethod
    def of(cls, table: Table, name: str, kind: str) -> Extent:
        if kind != "time":
            return cls._spanning(table.numbers(name))
        times = table.times(name)
        return replace(
            cls._spanning(next(iter(times.readings.values()))),
            formats=None if dates.ISO in times.readings else tuple(times.readings),
            zoned=frozenset(own for own, which in ((True, times.zoned), (False, times.naive)) if which.any()),
        )

    @classmethod
    def _spanning(cls, values: Array) -> Extent:
        if not len(values):
            return cls()
        low, high = float(values.min()), float(values.max())
        if -HUGE < low <= high < HUGE:
            return cls(low, high)
        size = abs(values.astype(np.float64))
        finite, infinite = values[size < HUGE], bool((size >= HUGE).any())
        return (
            cls(float(finite.min()), float(finite.max()), infinite) if len(finite) else cls(infinite=infinite)
        )

    def __add__(self, other: Extent) -> Extent:
        formats = self.formats if other.formats is None else other.formats
        if self.formats is not None and other.formats is not None:
            formats = tuple(form for form in self.formats if form in other.formats)
        return Extent(
            min(self.low, other.low),
            max(self.high, other.high),
            self.infinite or other.infinite,
            formats,
            self.zoned | other.zoned,
        )

    @property
    def unclear(self) -> bool:
        """Whether the dates could be day first or month first."""
        formats = self.formats or ()
        return any(form != dates.swap_day_and_month(form) in formats for form in formats)

    @property
    def blurred(self) -> bool:
        """Whether these are whole numbers, too long and too alike for even float64 to keep apart."""
        return 2**53 <= abs(self.low) < 2**64 and self.high - self.low < abs(self.low) / 2**43

    @property
    def origin(self) -> float:
        """Float32 has 24 bits: a range that is tiny beside its values would be left under 10."""
        return self.low if 0 < self.high - self.low < abs(self.low) / 2**14 else 0.0


@dataclass(frozen=True)
class Run:
    """Whether a column's numbers are whole, and strictly rise or fall from its first row to its last."""

    ends: tuple[float, ...] = ()
    whole: bool = True
    rising: bool = True
    falling: bool = True

    @classmethod
    def of(cls, table: Table, name: str) -> Run:
        values = table.numbers(name)
        if not len(values):
            return cls()
        whole = bool(((values == namespace(values).floor(values)) | (values != values)).all())
        rising, falling = bool((values[1:] > values[:-1]).all()), bool((values[1:] < values[:-1]).all())
        return cls((float(values[0]), float(values[-1])), whole, rising, falling)

    def __add__(self, other: Run) -> Run:
        if not (self.ends and other.ends):
            return self if self.ends else other
        return Run(
            (self.ends[0], other.ends[1]),
            self.whole and other.whole,
            self.rising and other.rising and self.ends[1] < other.ends[0],
            self.falling and other.falling and self.ends[1] > other.ends[0],
        )


def _per_column(
    tables: Partitions[list[Table]], names: Sequence[str], look: Callable[[Table, str], Any]
) -> dict[str, Any]:
    def survey(own: list[Table]) -> tuple[Any, ...]:
        with threads.limit(1 if sum(map(len, own)) <= LEAST_SHARED else None):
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
    census = _per_column(tables, names, census_of)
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
        elif kinds[name] == "number" and extents[name].blurred:
            log.warning('Column "%s" is read as codes, since its numbers are too long to compare.', name)
            kinds[name] = "category"

    optional = [name for name in names if name not in insisted and name not in categorical]
    empty = [name for name in optional if not census[name].values]
    numeric = [name for name in optional if kinds[name] == "number" and census[name].values >= MANY]
    # Only whole numbers with about as wide a range as there are rows can number them.
    wide = [name for name in numeric if extents[name].high - extents[name].low >= census[name].values / 2]
    runs = {name: run for name, run in _per_column(tables, wide, Run.of).items() if run.whole}
    shares = [name for name in measured if {extents[name].low, extents[name].high} <= {0, 1}]
    flags = _per_column(tables, [name for name in shares if kinds[name] == "number"], Run.of)
    suspects = [name for name in numeric if name in runs or ID_NAME.search(name)]
    labels = [name for name in names if kinds[name] == "category"]
    distinct = _per_column(tables, labels + suspects, Distinct.of)
    ids = [
        name
        for name in optional
        if (name in labels and distinct[name].count >= max(MANY, distinct[name].rows / 2))
        or (name in suspects and ID_NAME.search(name) and not distinct[name].repeated)
        or (name in runs and _is_serial(distinct[name], extents[name], runs[name]))
    ]
    for reason, left_out in {"empty in training": empty, "ids or free text": ids}.items():
        if left_out:
            log.warning("Left out as %s: %s. To keep one, list it in features.", reason, quoted(left_out))
    money = [
        name
        for name in labels
        if name not in (*categorical, *ids) and census[name].formatted > census[name].values / 20
    ]
    if money:
        log.warning(
            "Read as categories, since words stand among their numbers: %s. Export amounts plainly.",
            quoted(money),
        )
    return tuple(
        _category(tables, name, distinct[name].count)
        if kind == "category"
        else _measure(name, kind, extents[name], source, name in flags and flags[name].whole)
        for name, kind in kinds.items()
        if name not in empty and name not in ids
    )


def _is_serial(distinct: Distinct, extent: Extent, run: Run) -> bool:
    """Whether whole numbers are serial: in strict order, or repeating far less often than chance allows."""
    if run.rising or run.falling:
        return True
    density = distinct.rows / (extent.high - extent.low + 1)
    # Values drawn evenly from the range repeat least. Each one's count is then Poisson.
    by_chance = len(distinct.hashes) * (1 - density * math.exp(-density) / -math.expm1(-density))
    return by_chance >= 10 and distinct.repeated < by_chance / 4


def _one_spelling_each(name: str, counts: dict[str, int]) -> dict[str, int]:
    """Files spell truth values and whole numbers in their own ways. Beside 250.01, 250 is not 250.0."""
    known = Vocabulary(list(counts))
    if not (known.of_truths or known.of_numbers):
        return counts
    keys = known.keys(known.exact)
    if not known.of_truths and spelling.matches(keys, r"\d\.").any():
        return counts
    spellings: dict[str, list[str]] = {}
    for label, key in zip(counts, keys.to_pylist(), strict=True):
        spellings.setdefault(key, []).append(label)
    if not (several := next((own for own in spellings.values() if len(own) > 1), None)):
        return counts
    log.info('Column "%s" spells a value in several ways, such as %s. They are one.', name, quoted(several))
    truths = {"0": "false", "1": "true"} if known.of_truths else {}
    merged = Counter(
        {truths.get(key, own[0]): sum(map(counts.__getitem__, own)) for key, own in spellings.items()}
    )
    return dict(merged.most_common())


def _category(tables: Partitions[list[Table]], name: str, distinct: int) -> Feature:
    counts = most_frequent(tables, name, distinct, MOST_LEVELS)
    spellings, counts = len(counts), _one_spelling_each(name, counts)
    ranked = list(counts)
    frequent = [label for label in ranked[ALL_LEVELS:] if counts[label] >= LEAST_ROWS]
    vocabulary = tuple(sorted(ranked[:ALL_LEVELS] + frequent))
    if len(vocabulary) + spellings - len(counts) < distinct:
        log.info(
            'Column "%s" keeps its %d most frequent categories; rarer ones count as missing.',
            name,
            len(vocabulary),
        )
    return Feature(name, "category", vocabulary)


def date_format_of(name: str, extent: Extent, source: str) -> str | None:
    if extent.formats == ():
        raise InputError(f'{source}: the files spell the dates in column "{name}" in different ways.')
    form = extent.formats[0] if extent.formats else None
    if form and extent.unclear:
        refuse_ambiguous_dates(source, name, form)
    return form


def _measure(name: str, kind: Any, extent: Extent, source: str, flag: bool) -> Feature:
    if len(extent.zoned) > 1:
        log.warning('Only some times in column "%s" have a time zone. The others are taken as UTC.', name)
    return Feature(
        name,
        kind,
        levels=FLAG if flag else (),
        origin=extent.origin,
        capped=extent.infinite,
        date_format=date_format_of(name, extent, source),
        zoned=any(extent.zoned) if len(extent.zoned) == 1 else None,
    )
