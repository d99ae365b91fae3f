"""Numbers and labels that arrive as text."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

type Text = Any  # an Arrow array of strings

# What exporters write for null, and no one for a label. The case counts: Nan is a province, Null a name.
NULL = r"^(\\N|NULL|null|[(<\[](NULL|null)[)>\]]|NaN|nan|NaT|<NA>|#N/A|#NULL!|\.|0000-00-00( [0:.]+)?)$"
# Among numbers and dates these are missing too. SAS and Stata have .A to .Z.
MISSING = rf"(?i){NULL}|^(|\?|n/?a|none|\.[a-z_])$"
NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
INTEGER = r"0|-?[1-9]\d{0,17}"  # fits int64, and is spelt the same again afterwards
_SPACED = r"[ '’\x{a0}\x{202f}]"  # noqa: RUF001
_DIGITS = rf"((\d{{1,3}}(([.,]|{_SPACED})\d{{3}}|,\d\d,\d{{3}}|,\d\d,\d\d,\d{{3}})+|\d+)([.,]\d+)?|[.,]\d+)"
_CURRENCY = (
    r"([A-Z]{0,3}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|RMB|INR|CAD|AUD|NZD|SGD|HKD|SEK|NOK|DKK|PLN|CZK|HUF|RON"
    r"|RUB|TRY|BRL|MXN|ZAR|KRW|AED|CR|DR|[kK]r\.?|zł|Kč|Ft|Rs\.?|Fr\.)"
)
_GAP = r"[\s\x{a0}\x{202f}]"
# Money, percentages, accounting's signs, and marks that only --decimal can explain.
FORMATTED_NUMBER = (
    rf"^(([-+−(]|{_CURRENCY}){_GAP}*)*{_DIGITS}([eE][-+]?\d+)?({_GAP}*([-−%)]|{_CURRENCY}))*$"
    rf"|^[-(]?\p{{Sc}}{_DIGITS} ?([kKmMB]|bn)\)?$"
    rf"|^[A-Z]{{3}} -?{_DIGITS}[.,]\d\d$|^-?{_DIGITS}[.,]\d\d [A-Z]{{3}}$"
)
THOUSANDS_OR_DECIMAL = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_MANY_ROWS = 4096
_TRUTHS = ("0", "1", "no", "yes", "f", "t", "n", "y")  # as `loosely` spells them


@dataclass(frozen=True)
class Dialect:
    """What the user has said about how a text file is written."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    header: bool | None = None  # without one, columns are named 0, 1, …
    quotes: bool | None = None  # without them, a quotation mark is text like any other


def matches(text: Text, pattern: str) -> np.ndarray:
    found = pc.match_substring_regex(text, pattern)
    return (found.fill_null(False) if found.null_count else found).to_numpy(zero_copy_only=False)


def nulls(text: Text) -> np.ndarray:
    return text.is_null().to_numpy(zero_copy_only=False)


def absent(text: Text) -> np.ndarray:
    """Which entries are no label: null, or an exporter's mark for it."""
    return nulls(text) | matches(text, NULL)


def _nearest_floats(decimals: Any) -> np.ndarray:
    """Arrow's own cast is a last bit off for a third of prices, which then miss a bound or a threshold."""
    scale = decimals.type.scale
    digits = np.rint(floats(decimals.cast(pa.float64(), safe=False)) * 10.0**scale)
    if 0 <= scale <= 22 and not (abs(digits) >= 1e14).any():  # both are exact, so their quotient is nearest
        return digits / 10.0**scale
    return floats(decimals.cast(pa.string()).cast(pa.float64()))


def floats(array: Any) -> np.ndarray:
    """An Arrow array of numbers as NumPy floats, with NaN for null."""
    if pa.types.is_decimal(array.type):
        return _nearest_floats(array)
    if array.type not in (pa.float32(), pa.float64()):
        array = array.cast(pa.float64(), safe=False)
    if not array.null_count or len(array) < _MANY_ROWS:
        return array.to_numpy(zero_copy_only=False)
    # Arrow would branch on each row, which takes three times as long where nulls are scattered.
    (valid, stored), rows = array.buffers(), slice(array.offset, array.offset + len(array))
    numbers = np.frombuffer(stored, f"f{array.type.byte_width}", rows.stop)[rows].copy()
    skipped, bit = divmod(rows.start, 8)
    known = np.unpackbits(np.frombuffer(valid, np.uint8)[skipped:], count=bit + len(array), bitorder="little")
    numbers[np.flatnonzero(known[bit:] == 0)] = np.nan
    return numbers


def is_text(values: Any) -> bool:
    return values.type in (pa.string(), pa.large_string(), pa.string_view())


def spelt(values: Any) -> Text:
    """Any Arrow array as trimmed text, with null for a blank or NaN."""
    if isinstance(values, pa.ExtensionArray):  # such as the intervals of `pandas.cut`
        values = pa.array(values.to_pandas().astype("string"))
    if pa.types.is_floating(values.type):
        numbers = floats(values)
        whole = (numbers == np.floor(numbers)) & (abs(numbers) < 2**63)  # spelt out, never as 1e+10
        spelt_out = pa.array(np.where(whole, numbers, 0).astype(np.int64)).cast(pa.string())
        return pc.if_else(whole, spelt_out, pa.array(numbers, from_pandas=True).cast(pa.string()))
    try:
        text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    except pa.ArrowInvalid:  # bytes that are not text
        return pa.array([value and value.hex() for value in values.to_pylist()], pa.string())
    lengths = pc.binary_length(text)
    return text if pc.min(lengths).as_py() else pc.if_else(lengths.cast(pa.bool_()), text, None)


def loosely(text: Text) -> Text:
    """A key that other spellings of a label share.

    >>> loosely(pa.array(["Yes", "3.0", "007", "2,50", "TRUE", "2024-01-31 00:00:00.000"])).to_pylist()
    ['yes', '3', '7', '2.5', '1', '2024-01-31']
    """
    text = pc.utf8_lower(
        text if pc.all(pc.string_is_ascii(text)).as_py() else pc.utf8_normalize(text, "NFKC")
    )
    if not matches(text, r"^(-?\d|true$|false$)").any():
        return text
    for pattern, replacement in (
        (r"^(\d{4}-\d\d-\d\d)(?:[ t]00:00:00|([ t]\d\d:\d\d:\d\d))(?:\.0+)?$", r"\1\2"),
        (r"^(-?)0*(\d+)([.,]0*)?$", r"\1\2"),
        (r"^(-?\d+)[.,](\d*[1-9])0*$", r"\1.\2"),
        ("^true$", "1"),
        ("^false$", "0"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


def truths(text: Text) -> np.ndarray:
    """1 or 0 for each usual spelling of a truth value, and NaN for other text."""
    return floats(pc.index_in(loosely(text), pa.array(_TRUTHS))) % 2


def are_truths(labels: Text) -> bool:
    """Whether labels are all truth values. A letter needs its opposite, since F may be a sex or a grade."""
    found = set(loosely(labels.filter(~matches(labels, MISSING))).to_pylist())
    paired = ("f" in found) == ("t" in found) and ("n" in found) == ("y" in found)
    return paired and bool(found) and found <= set(_TRUTHS)


def are_numbers(labels: Text) -> bool:
    return bool(matches(labels, f"{MISSING}|{NUMBER}").all())


def whole(label: str) -> str:
    """A label without the ".0" that a float gives a whole number."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def parse_numbers(text: Text, decimal: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Floats with NaN for missing, and which entries were no number, if any."""
    if decimal != ",":
        with suppress(pa.ArrowInvalid):
            return floats(text.cast(pa.float64())), None
    text = pc.replace_substring(pc.utf8_trim_whitespace(text), "\N{MINUS SIGN}", "-")
    # "1,234" is read as thousands only once the user has said which mark is the decimal.
    grouping = {None: _SPACED, ".": f"(,|{_SPACED})", ",": rf"(\.|{_SPACED})"}[decimal]
    grouped = matches(text, rf"^[-+]?[1-9]\d{{0,2}}({grouping}\d{{3}})+({re.escape(decimal or '.')}\d*)?$")
    if grouped.any():
        text = pc.if_else(grouped, pc.replace_substring_regex(text, grouping, ""), text)
    if decimal == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "!"), ",", ".")
    good = matches(text, NUMBER)
    stray = ~good & ~matches(text.fill_null(""), MISSING)
    return floats(pc.if_else(good, text, None).cast(pa.float64())), stray if stray.any() else None
