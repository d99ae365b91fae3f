"""Numbers, dates and labels that arrive as text."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Text: TypeAlias = Any  # an Arrow array of strings

MISSING = r"(?i)^(|\?|n/?a|#n/a|<na>|nan|nat|null|none|\\n)$"
NUMBER = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
INTEGER = r"0|-?[1-9]\d{0,17}"  # fits int64, and is spelt the same again afterwards
_SPACED = r"[ '’\x{a0}\x{202f}]"  # noqa: RUF001
_DIGITS = rf"(\d{{1,3}}(([.,]|{_SPACED})\d{{3}})+|\d+)([.,]\d+)?([eE][-+]?\d+)?"
FORMATTED_NUMBER = rf"^[-+(]?[$€£¥]?[\s\x{{a0}}]?-?{_DIGITS}[\s\x{{a0}}]?[-%$€£)]?$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/](\d\d){1,2}|\d\d?\.\d\d?\.\d{4}"
    rf"|\d\d?[- ]{_MONTH}[- ](\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}})([ T]\d\d?:.*)?$"
)
_DAYS = [
    *(f"%Y{gap}%m{gap}%d" for gap in "-/."),
    *(
        gap.join([*order, year])
        for gap in "/-."
        for order in (("%d", "%m"), ("%m", "%d"))
        for year in ("%Y", "%y")
        if (gap, order[0]) != (".", "%m")
    ),
    *(
        form.replace("%b", month)
        for form in ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y")
        for month in ("%b", "%B")
    ),
    "%Y%m%d",
]
_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")]
ISO = "ISO 8601"


@dataclass(frozen=True)
class Dialect:
    """What the user has said about how a text file is written."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    header: bool | None = None  # without one, columns are named 0, 1, …


def matches(text: Text, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def nulls(text: Text) -> np.ndarray:
    return text.is_null().to_numpy(zero_copy_only=False)


def floats(array: Any) -> np.ndarray:
    """An Arrow array of numbers as NumPy floats, with NaN for null."""
    if array.type not in (pa.float32(), pa.float64()):
        array = array.cast(pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False)


def spelt(values: Any) -> Text:
    """Any Arrow array as trimmed text, with null for a blank or NaN."""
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

    >>> loosely(pa.array(["Yes", "3.0", "007", "2,50", "TRUE"])).to_pylist()
    ['yes', '3', '7', '2.5', '1']
    """
    text = pc.utf8_lower(
        text if pc.all(pc.string_is_ascii(text)).as_py() else pc.utf8_normalize(text, "NFKC")
    )
    for pattern, replacement in (
        (r"^(-?)0*(\d+)([.,]0*)?$", r"\1\2"),
        (r"^(-?\d+)[.,](\d*[1-9])0*$", r"\1.\2"),
        ("^true$", "1"),
        ("^false$", "0"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    return text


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


def seconds(array: Any) -> np.ndarray:
    """An Arrow date, time or duration in seconds, from 1970 or from midnight."""
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"), safe=False)
    ticks = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return floats(ticks) / {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[array.type.unit]


def date_readings(text: Text, given: str | None) -> dict[str, np.ndarray]:
    """Each format under which all the text is dates, with the seconds that it gives."""
    text = pc.if_else(matches(text, MISSING), None, text)
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return {ISO: seconds(text.cast(pa.timestamp("us", zone)))}
    readings, first = {}, text.drop_null()[0].as_py()
    for form in [given] if given else _FORMATS:
        with suppress(ValueError):
            datetime.strptime(first, form)  # a quick refusal, and Arrow would take "24" for %Y
            readings[form] = seconds(pc.strptime(text, form, "s"))
    return readings


def swap_day_and_month(form: str) -> str:
    return re.sub("%[dm]", lambda found: "%m" if found[0] == "%d" else "%d", form)
