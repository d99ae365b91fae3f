"""The values of the column that limits are `per`. One value is one group, however a file spells it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuprior.data import dates, spelling
from gpuprior.data.table import Table, per_row
from gpuprior.data.vocabulary import Vocabulary
from gpuprior.errors import InputError, quoted
from gpuprior.runtime.device import to_host


class Groups(NamedTuple):
    """Some rows' values."""

    labels: spelling.Text
    places: np.ndarray
    as_text: bool = True  # they are text by their type, so "01" is not "1"
    date_format: str | None = None

    @classmethod
    def of(cls, table: Table, name: str | None) -> Groups:
        if not name:
            return cls(pa.array([], pa.string()), np.empty(0, np.int32))
        values, places = table.distinct(name)
        text = spelling.spelt(values)
        if (bad := per_row(spelling.absent(text), places, True)).any():
            table.refuse(bad, name, "column", "but a limit is per that column, so every row needs a value.")
        return cls(
            text.fill_null(""),
            to_host(places),
            table.typed and spelling.is_text(values),
            table.dialect.date_format,
        )


def renumber(places: np.ndarray, batches: Sequence[Groups], name: str) -> list[str]:
    """From places among all the batches' labels, to places among their values in order. Returns those."""
    labels = pa.concat_arrays([own.labels for own in batches])
    used = np.bincount(places, minlength=len(labels)) > 0
    spellings = labels.filter(used).dictionary_encode()
    values, which = np.unique(_values(spellings.dictionary, batches, name), return_inverse=True)
    numbers = np.zeros(len(labels), np.int32)
    numbers[used] = which[spellings.indices.to_numpy()]
    numbers.take(places, out=places, mode="clip")
    return values.tolist()


def _values(text: spelling.Text, batches: Sequence[Groups], name: str) -> np.ndarray:
    if spelling.matches(text, dates.DATE).all():
        return _times(text, batches[0].date_format, name)
    if not all(own.as_text for own in batches):
        truths = spelling.truths(text)
        if spelling.are_numbers(text):
            text = Vocabulary(text.to_pylist()).keys(text).fill_null(text)
        elif not np.isnan(truths).any():
            text = pa.array(truths > 0).cast(pa.string())
    return text.to_numpy(zero_copy_only=False).astype(str)


def _times(text: spelling.Text, given: str | None, name: str) -> np.ndarray:
    seconds = dates.read(text, dates.ISO)
    if (others := np.isnan(seconds)).any():
        readings = list(dates.readings(text.filter(others), given).values())
        unclear = any(not np.array_equal(own, readings[0]) for own in readings)
        if unclear and others.all():  # day first or month first, they are the same groups
            return text.to_numpy(zero_copy_only=False).astype(str)
        if unclear or not readings:
            raise InputError(
                f'A limit is per "{name}", whose dates are spelt in several ways, such as '
                f"{quoted(text.filter(others).to_pylist(), 3)}. Spell them alike, or pass --date-format."
            )
        seconds[others] = readings[0]
    return np.datetime_as_string(np.rint(seconds * 1e6).astype("M8[us]"), "auto")
