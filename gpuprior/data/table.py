"""Rows from any source, read a column at a time as numbers or as labels."""

from collections import Counter
from collections.abc import Container, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from gpuprior.data import dates, spelling
from gpuprior.data.packed import Packed
from gpuprior.data.spelling import Dialect, Text
from gpuprior.errors import MOST_COLUMNS, InputError, nearest, quoted
from gpuprior.runtime.device import Array, Device, arrays_on, device_of, move, namespace, to_host, using

Storage = Literal["number", "text", "label", "time", "empty"]

MANY = 20  # distinct values
SAY_DECIMAL = 'Say which mark is the decimal with --decimal "," or --decimal ".".'
_FLOAT32_MAX = float(np.finfo(np.float32).max)  # XGBoost holds nothing larger


def _if_data(names: Sequence[str]) -> str:
    numbers = sum(name.replace(".", "", 1).isdigit() and name != str(at) for at, name in enumerate(names))
    return " If the first line is data, pass --no-header." if numbers > len(names) / 3 else ""


@lru_cache(64)
def check_names(names: tuple[str, ...], source: str) -> None:
    if len(names) > MOST_COLUMNS:
        raise InputError(f"{source} has {len(names):,} columns. The limit is {MOST_COLUMNS:,}.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{source} has duplicate column names: {quoted(twice)}. Rename them.{_if_data(names)}"
        )


@lru_cache(64)
def match_names(names: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[str, ...]:
    """`names`, respelt where exactly one differs from a wanted name only in case, or in spaces for _."""

    def key(name: str) -> str:  # LightGBM stores "loan amount" as "loan_amount"
        return name.casefold().replace(" ", "_")

    present, claimed = set(names), set(wanted)
    spare = Counter(key(name) for name in names if name not in claimed)
    absent = {key(name): name for name in wanted if name not in present}
    return tuple(
        absent.get(key(name), name) if name not in claimed and spare[key(name)] == 1 else name
        for name in names
    )


def require(names: Sequence[str], wanted: Sequence[str], source: str, purpose: str = "") -> None:
    present = set(names)
    if absent := [name for name in dict.fromkeys(wanted) if name not in present]:
        hint = nearest(absent[0], names)
        if len(names) == 1 and any(mark in names[0] for mark in ",;|\t :\x01"):
            hint = f"Its header reads as the one name {quoted(names)}: pass --delimiter."
        noun = "column" if len(absent) == 1 else "columns"
        raise InputError(f"{source} is missing the {noun} {quoted(absent)}{purpose}. {hint}{_if_data(names)}")


def _whole(column: Any) -> Any:
    """Converted, and in one piece."""
    if isinstance(column, Packed):
        column = column.unpacked()
    if isinstance(column := _converted(column), pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def _converted(column: Any) -> Any:
    """A host column as NumPy's numbers, or else in Arrow."""
    if isinstance(column, pa.Array | pa.ChunkedArray) or _is_cudf(column) or device_of(column) == "cuda":
        return column
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiu":
        return np.asarray(column)
    try:
        return pa.array(column, from_pandas=True)
    except pa.ArrowException, OverflowError:  # Python objects of mixed types
        texts = [None if _is_absent(value) else str(value) for value in column]
        return pa.array(texts, pa.string())


def _arrow_type(column: Any) -> Any:
    return (column.iloc[:0].to_arrow() if _is_cudf(column) else column).type


def _in_arrow(column: Any) -> Any:
    if _is_cudf(column):
        return column.to_arrow()
    if isinstance(column, pa.ExtensionArray):
        return column.storage
    return column if isinstance(column, pa.Array) else pa.array(to_host(column))


def _is_absent(value: Any) -> bool:
    if isinstance(value, dict | list | set):
        raise TypeError(f"A cell's argument must be a string or a number, not {type(value).__name__}.")
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns, converted only when they are asked for.

    A column is an Arrow array, or a pandas, cuDF, NumPy or CuPy one. For a bare array, `columns`
    is its transpose, which the encoder can pass on whole.
    """

    names: tuple[str, ...]
    columns: Any
    positions: Sequence[int] | np.ndarray  # each row's place in its source
    source: str = "X"
    device: Device = "cpu"
    named: bool = True
    dialect: Dialect = field(default_factory=Dialect)
    typed: bool = True  # false for CSV, where a column of text may be anything

    def __len__(self) -> int:
        return len(self.positions)

    def using(self, device: Device) -> AbstractContextManager[None]:
        """Work on the GPU that holds these rows, if one does."""
        first = self.columns[0] if self.device == "cuda" and len(self.columns) else None
        return using(self.device if self.device == "cuda" else device, first)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: at for at, name in enumerate(self.names)}

    def __getitem__(self, rows: slice) -> Table:
        if rows.stop - rows.start == len(self):
            return self
        if isinstance(self.columns, list):
            columns = [(own.iloc if hasattr(own, "iloc") else own)[rows] for own in self.columns]
        else:
            columns = self.columns[:, rows]
        return replace(self, columns=columns, positions=self.positions[rows])

    def packed(self) -> Table:
        """The same Arrow columns, to be held for long."""
        return replace(self, columns=list(map(Packed.of, self.columns)))

    def converted(self, names: Container[str]) -> Table:
        """With these columns out of pandas, for a caller that will ask for them many times."""
        if not isinstance(self.columns, list):
            return self
        named = zip(self.names, self.columns, strict=True)
        return replace(self, columns=[_converted(own) if name in names else own for name, own in named])

    def renamed(self, names: tuple[str, ...]) -> Table:
        return self if names == self.names else replace(self, names=names)

    def with_column(self, name: str, column: Any) -> Table:
        if len(column) != len(self):
            raise InputError(f"{self.source} has {len(self):,} rows, but {name} has {len(column):,}.")
        return replace(self, names=(*self.names, name), columns=[*self.columns, column])

    def column(self, name: str) -> Any:
        """NumPy or CuPy numbers, a cuDF series, or an Arrow array."""
        column = self._as_given(name)
        return column.storage if isinstance(column, pa.ExtensionArray) else column

    def _as_given(self, name: str) -> Any:
        if name not in self._places:
            require(self.names, [name], self.source)
        return _whole(self.columns[self._places[name]])

    def arrow(self, name: str) -> Any:
        return _in_arrow(self._as_given(name))

    def storage(self, name: str) -> Storage:
        column = self._as_given(name)
        if isinstance(column, pa.ExtensionArray):
            if dates.are_periods(column):
                return "time"
            column = column.storage
        if not _is_cudf(column) and not isinstance(column, pa.Array):
            return "number"
        kind = _arrow_type(column)
        if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            return "number"
        if pa.types.is_dictionary(kind) or pa.types.is_boolean(kind):
            return "label"
        self._refuse_nested(name, kind)
        return "time" if pa.types.is_temporal(kind) else "empty" if pa.types.is_null(kind) else "text"

    def _refuse_nested(self, name: str, kind: Any) -> None:
        if pa.types.is_nested(kind):
            raise InputError(f'{self.source}: column "{name}" holds {kind}. Flatten it, or drop it.')

    def distinct(self, name: str) -> tuple[Any, Array]:
        """A column's distinct values, on the host, and each row's place among them; -1 for null."""
        column = self._as_given(name)
        if _is_cudf(column):
            places, values = column.factorize()
            values = values.to_arrow()
            return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values, places
        if device_of(column) == "cuda":
            values, places = namespace(column).unique(column, return_inverse=True)
            return pa.array(to_host(values)), places
        periods, encoded = column.type if dates.are_periods(column) else None, _in_arrow(column)
        self._refuse_nested(name, encoded.type)
        if pa.types.is_null(encoded.type):
            encoded = encoded.cast(pa.string())
        if pa.types.is_boolean(encoded.type):  # its bits are its places already
            encoded = pa.DictionaryArray.from_arrays(encoded.cast(pa.int8()), [False, True], safe=False)
        encoded = encoded.dictionary_encode()
        places = encoded.indices
        if places.null_count:
            places = places.cast(pa.int32()).fill_null(-1)
        values = periods.wrap_array(encoded.dictionary) if periods else encoded.dictionary
        return values, move(places.to_numpy(), self.device)

    def labels(self, name: str) -> tuple[Text, Array]:
        values, places = self.distinct(name)
        return spelling.spelt(values), places

    def numbers(self, name: str, role: str = "column", *, flag: bool = False) -> Array:
        """A column as floats or integers, with NaN for missing.

        Other text is an error, but for truth values in a `flag`, a column of 0 and 1.
        """
        column = self.column(name)
        if isinstance(column, pa.FloatingPointArray):
            return move(spelling.floats(column), self.device)
        if not _is_cudf(column) and not isinstance(column, pa.Array):
            return move(column, self.device)
        storage = self.storage(name)
        if storage == "number":
            if _is_cudf(column) and not pa.types.is_decimal(_arrow_type(column)):
                return column.astype("float64").to_cupy(na_value=np.nan)
            return move(spelling.floats(_in_arrow(column)), self.device)
        if storage == "time":
            raise InputError(f'{self.source}: {role} "{name}" holds dates or times, not numbers.')
        if self.device == "cpu" and not self.typed and self.dialect.decimal != ",":
            try:
                return spelling.floats(column.cast(pa.float64()))
            except pa.ArrowInvalid:
                pass  # marks of missing values, or a fault that the slower way will locate
        values, places = self.distinct(name)
        if pa.types.is_boolean(values.type):
            return per_row(spelling.floats(values), places, np.nan)
        text = spelling.spelt(values)
        numbers, stray = spelling.parse_numbers(text, self.dialect.decimal)
        if stray is not None and flag:
            numbers = np.where(stray, spelling.truths(text), numbers)
            stray &= np.isnan(numbers)
        if stray is not None and (bad := per_row(stray, places, False)).any():
            way_out = _way_out(text.take([int(places[bad.argmax()])]), role, self.dialect.decimal)
            self.refuse(bad, name, role, f"which is not a number. {way_out}")
        return per_row(numbers, places, np.nan)

    def times(self, name: str, trained: str = dates.ISO) -> Times:
        values, places = self.distinct(name)
        if dates.are_periods(values):
            values = pa.array(values.to_pandas().dt.to_timestamp())
        if pa.types.is_temporal(values.type):
            return Times({dates.ISO: dates.seconds(values)}, *dates.zones(values), places)
        text, given = spelling.spelt(values), self.dialect.date_format
        if not (readings := dates.readings(text, given, trained)):
            why = (
                f'which is no date in the format "{given}". Mend it, or change --date-format.'
                if given
                else "which is no date, or is not spelt like the others. Mend it, or pass --date-format."
            )
            self.refuse(per_row(dates.misfits(text, given, trained), places, False), name, "date column", why)
        return Times(readings, *dates.zones(text), places)

    def refuse(self, rows: Array, name: str, role: str, why: str) -> NoReturn:
        """Raise an error that names the first of the masked rows, and its value."""
        at = int(rows.argmax())
        value = self[at : at + 1].arrow(name)[0].as_py()
        spelt = (
            "missing"
            if value is None
            else quoted([value])
            if isinstance(value, str)
            else str(value).replace("nan", "missing (NaN)")
        )
        raise InputError(f'{self.source}, row {self.positions[at] + 1:,}: {role} "{name}" is {spelt}, {why}')

    def finite(self, name: str, role: str, *, least: float | None = None) -> Array:
        """A float64 column in which every row must have a number."""
        numbers = self.numbers(name, role).astype(np.float64)
        if (bad := ~(abs(numbers) <= _FLOAT32_MAX)).any():
            self.refuse(bad, name, role, "but every row needs a finite number there.")
        if least is not None and (bad := numbers < least).any():
            self.refuse(bad, name, role, "but it cannot be negative.")
        return numbers

    def weights(self, name: str | None) -> Array:
        return self.finite(name, "weight", least=0) if name else arrays_on(self.device).ones(len(self))


class Times(NamedTuple):
    """A column's distinct times, and each row's place among them."""

    readings: dict[str, np.ndarray]  # as seconds, under each format that fits them all
    zoned: np.ndarray
    local: np.ndarray  # in a zone other than UTC
    places: Array

    @property
    def naive(self) -> np.ndarray:
        return ~self.zoned & ~np.isnan(next(iter(self.readings.values())))


def per_row(per_value: np.ndarray, places: Array, null: Any) -> Array:
    """Give each row what belongs to its distinct value."""
    table = np.concatenate([per_value, np.array([null], per_value.dtype)])
    return table.take(places, mode="wrap") if device_of(places) == "cpu" else move(table, "cuda").take(places)


def counts_of(values: Any, places: Array) -> np.ndarray:
    """How many rows hold each distinct value."""
    if not len(places):
        return np.zeros(len(values), np.int64)
    return to_host(namespace(places).bincount(places.astype(np.int64) + 1, minlength=len(values) + 1))[1:]


def _is_cudf(column: Any) -> bool:
    return hasattr(column, "to_cupy")


def _way_out(cell: Text, role: str, decimal: str | None) -> str:
    labels = ' If the column holds labels, train with it under "categorical".' if role == "column" else ""
    if spelling.matches(cell, r"^[-+]?[\d., ]*(\d[.,]|[.,]\d)[\d., ]*([eE][-+]?\d+)?$")[0]:
        if decimal:
            return f'It does not fit --decimal "{decimal}". Mend it, or change that option.'
        return SAY_DECIMAL
    if spelling.matches(cell, spelling.FORMATTED_NUMBER)[0]:
        return f"Export plain numbers such as -1250.5, without a currency, brackets or a % sign.{labels}"
    if not np.isnan(spelling.truths(cell)[0]):
        return f"Write a truth value as 0 or 1, and leave a missing number blank.{labels}"
    return f"Write a plain number, or leave it blank.{labels}"
