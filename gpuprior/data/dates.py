"""Dates and times as seconds. A format names the day's spelling; any usual clock and zone may follow."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuprior.data.spelling import MISSING, Text, floats, matches, nulls
from gpuprior.errors import InputError

ISO = "%Y-%m-%d"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/](\d\d){1,2}|\d\d?\.\d\d?\.\d{4}"
    rf"|\d\d?[- ]?{_MONTH}[- ]?(\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}})([ T:]\d\d?:.*)?$"
)
_DAYS = [
    *(f"%Y{gap}%m{gap}%d" for gap in "-/."),
    *(
        day + year
        for day in ("%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-", "%d.%m.", "%d %b ", "%d-%b-", "%d%b")
        for year in ("%Y", "%y")
    ),
    *("%b %d, %Y", "%b %d %Y", "%Y%m%d"),
]
_CLOCKS = ["", " %H:%M:%S", " %H:%M", "T%H:%M:%S", "T%H:%M", " %I:%M:%S %p", " %I:%M %p", ":%H:%M:%S"]
_TO_ZONE = r"\d:\d\d(:\d\d)?([.,]\d+)?( [AP]M)? ?"
_PARTS = (
    r"^(?P<start>.*?\d:\d\d(?::\d\d)?)(?:[.,](?P<fraction>\d+))?(?P<half> [AP]M)? ?(?:Z|UTC|GMT)?"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?$"
)


def seconds(array: Any) -> np.ndarray:
    """An Arrow date, time or duration in seconds, from 1970 or from midnight."""
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"), safe=False)
    ticks = array.view(pa.int32() if array.type.bit_width == 32 else pa.int64())
    return floats(ticks) / {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[array.type.unit]


def are_periods(column: Any) -> bool:
    """pandas stores each as a count of its own frequency, so as numbers months and days would not compare."""
    return isinstance(column, pa.ExtensionArray) and column.type.extension_name == "pandas.period"


def day_of(form: str) -> str:
    """A usual format without its clock. An unusual one stays whole.

    >>> day_of("%d %B %Y %H:%M:%S.%f %z"), day_of("%Y-%m-%d-%H.%M")
    ('%d %b %Y', '%Y-%m-%d-%H.%M')
    """
    day = re.sub(r"[ T](%H:%M(:%S)?(\.%f)?|%I:%M(:%S)? %p) ?(%z|Z|UTC)?$", "", form).replace("%B", "%b")
    return day if day in _DAYS else form


def swap_day_and_month(form: str) -> str:
    return re.sub("%[dm]", lambda found: "%m" if found[0] == "%d" else "%d", form)


def _to_the_second(text: Text) -> tuple[Text, Any]:
    """Text without the fractions and zones that Arrow's `strptime` lacks, and the seconds that they add."""
    if not matches(text, r":\d\d( [AP]M)? ?[-+.,ZUG]").any():
        return text, 0.0
    start, fraction, half, sign, hours, minutes = pc.extract_regex(text, _PARTS).flatten()

    def joined(*parts: Any) -> Text:
        return pc.binary_join_element_wise(*parts, "")

    def number(*parts: Any) -> np.ndarray:
        return floats(joined(*parts).cast(pa.float64()).fill_null(0))

    ahead = 3600 * number(sign, "0", hours) + 60 * number(sign, "0", minutes)
    return pc.coalesce(joined(start, half), text), number("0.", fraction) - ahead


def read(text: Text, form: str) -> np.ndarray:
    """Seconds under one format, with NaN where it does not fit."""
    if form not in _DAYS:
        from pandas import to_datetime

        cells = pc.if_else(matches(text, r"\d"), text, None).to_numpy(zero_copy_only=False)
        try:
            return seconds(pa.array(to_datetime(cells, format=form, utc=True, errors="coerce")))
        except (ValueError, re.error) as error:
            raise InputError(f'--date-format "{form}" is not a format: {error}.') from None
    text, more = _to_the_second(text)
    if "%Y" in form:  # Arrow would take "24" for it
        text = pc.if_else(matches(text, r"\d{4}"), text, None)
    found = pa.nulls(len(text), pa.timestamp("s"))
    for clock in _CLOCKS:
        if found.null_count > text.null_count:
            found = pc.coalesce(found, pc.strptime(text, form + clock, "s", error_is_null=True))
    return seconds(found) + more


def _present(text: Text) -> Text:
    return pc.if_else(matches(text, MISSING), None, text)


def _fitting(text: Text, forms: list[str]) -> dict[str, np.ndarray]:
    first = text.drop_null()[:1]  # refuses most formats quickly
    tried = {form: read(text, form) for form in forms if not np.isnan(read(first, form)).any()}
    return {form: found for form, found in tried.items() if np.isnan(found).sum() == text.null_count}


def readings(text: Text, given: str | None, trained: str = ISO) -> dict[str, np.ndarray]:
    """Each format under which all the text is dates, with the seconds that it gives."""
    text = _present(text)
    if given and text.null_count < len(text):
        if told := _fitting(text, [day_of(given)]):
            return told
        # One option serves all columns, so ISO dates pass, unless the option reads some otherwise.
        iso = readings(text, None).get(ISO)
        return {} if iso is None or (abs(read(text, day_of(given)) - iso) >= 1).any() else {ISO: iso}
    if trained in _DAYS or text.null_count == len(text):
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return {ISO: seconds(text.cast(pa.timestamp("us", zone)))}
    return _fitting(text, list(dict.fromkeys([*_DAYS, trained])))


def misfits(text: Text, given: str | None, trained: str = ISO) -> np.ndarray:
    """Which entries do not fit the format that fits most."""
    text, forms = _present(text), [day_of(given), ISO] if given else [trained, *_DAYS]
    unfit = [np.isnan(read(text, form)) & ~nulls(text) for form in forms]
    return min((own for own in unfit if own.any()), key=np.sum)


def zones(values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Which times, typed or as text, have a zone; and which have one other than UTC."""
    if pa.types.is_temporal(values.type):
        zone = getattr(values.type, "tz", None)
        local = zone and not re.fullmatch(r"(Etc/)?(UTC|GMT)|Z|[+-]00:?00", zone)
        return np.full(len(values), bool(zone)), np.full(len(values), bool(local))
    zoned = matches(values, _TO_ZONE + r"(Z|UTC|GMT|[+-]\d\d|[A-Z][a-z]+/)")
    utc = _TO_ZONE + r"(Z|UTC|GMT|(UTC|GMT)?[+-]00(:?00)?)( |$)"
    return zoned, zoned & ~matches(values, utc) if zoned.any() else zoned
