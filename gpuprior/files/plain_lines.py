"""The fast way through a CSV file: Arrow reads stretches of whole lines side by side.

That is sound only while each line is one row, quoted by the book. Arrow would pass over anything
else without a word, so this stops at the first such stretch, and leaves the rest to DuckDB.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gpuprior.runtime import threads

LONGEST_LINE = 3 << 20  # bytes
BLOCK = 1 << 19  # bytes, which Arrow turns into columns while they are in the cache


class Stretch(NamedTuple):
    columns: list[Any]
    filled: Any  # for each row, whether any of its fields holds more than spaces


@dataclass(frozen=True)
class Lines:
    delimiter: str
    quoted: bool  # whether a quotation mark means anything
    fields: int
    wanted: Sequence[int]

    def read(self, path: str, skipped: int, size: int) -> Iterator[Stretch | None]:
        """The rows after `skipped` lines, about `size` bytes at a time. The caller must stop at a None."""
        with open(path, "rb") as file:
            head = b"".join(file.readline(LONGEST_LINE) for _ in range(skipped))
            # In a single column, a blank line is a row.
            if head.count(b"\n") != len(head.splitlines()) or self.fields < 2 or not self.delimiter.isascii():
                yield None
                return

            def stretch(span: tuple[int, int]) -> Stretch | None:
                text = os.pread(file.fileno(), span[1] - span[0], span[0])
                return self._stretch(text) if span[1] - span[0] < size + LONGEST_LINE else None

            yield from threads.stream(stretch, _spans(file, size))

    def _stretch(self, text: bytes) -> Stretch | None:
        if self.quoted and b'"' in text and not _quoted_by_the_book(text, self.delimiter):
            return None
        try:
            columns = self._parse(text, self.wanted or [0])
            filled = _filled(columns)
            if filled.false_count:
                filled = _filled(self._parse(text, range(self.fields)))
        except pa.ArrowInvalid:  # a ragged row, a long line, or bytes that are not UTF-8
            return None
        return Stretch(columns[: len(self.wanted)], filled)

    def _parse(self, text: bytes, places: Sequence[int]) -> list[Any]:
        names = [str(at) for at in places]
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text),
            pyarrow.csv.ReadOptions(
                column_names=[str(at) for at in range(self.fields)], block_size=BLOCK, use_threads=False
            ),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, quote_char='"' if self.quoted else False),
            pyarrow.csv.ConvertOptions(
                include_columns=names,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=not text.isascii(),
            ),
        )
        return [column.combine_chunks() for column in table.columns]


def _spans(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    start, end = file.tell(), os.fstat(file.fileno()).st_size
    while start < end:
        file.seek(min(start + size, end))
        file.readline(LONGEST_LINE)
        yield start, (start := file.tell())


def _filled(columns: list[Any]) -> Any:
    """The column with the fewest nulls nearly always settles it."""
    filled = None
    for column in sorted(columns, key=lambda own: own.null_count):
        own = pc.invert(pc.ascii_is_space(column)).fill_null(False)
        filled = own if filled is None else pc.or_(filled, own)
        if not filled.false_count:
            break
    return filled


def _quoted_by_the_book(text: bytes, delimiter: str) -> bool:
    """Whether quotes only open a field, close it on the same line, or stand doubled within it."""
    if b"\\" in text and (b'\\"' in text or b"\\\\" in text):  # perhaps Spark's escapes
        return False
    codes = np.frombuffer(b"\n" + text + b"\n", np.uint8)
    quotes, breaks = np.flatnonzero(codes == ord('"')), np.flatnonzero((codes == 10) | (codes == 13))
    borders = np.isin(np.arange(256), list(f'{delimiter}"\r\n'.encode()))
    outside = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
    return bool(borders[codes[outside]].all() and not (np.searchsorted(quotes, breaks) % 2).any())
