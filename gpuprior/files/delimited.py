"""CSV files, read as text. What the text means is left to the schema."""

import codecs
import csv
import glob
import logging
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from io import StringIO
from itertools import islice
from statistics import median
from typing import Any

import numpy as np

from gpuprior.data.spelling import Dialect
from gpuprior.errors import InputError
from gpuprior.files import false_rows, unpacking
from gpuprior.files.location import Location
from gpuprior.files.plain_lines import LONGEST_LINE, Lines, Stretch
from gpuprior.runtime import threads

log = logging.getLogger(__name__)

BUFFER = LONGEST_LINE + (1 << 20)  # bytes; DuckDB holds several for each thread
MOST_REJECTS = 1 << 20
HEAD = 1 << 20  # characters in which to find the header
_STRICTLY = {
    "header": False,
    "auto_detect": False,
    "hive_partitioning": False,  # or a parent folder "c1=x" would replace a column
    "comment": "",
    "compression": "none",
    "buffer_size": BUFFER,
    "store_rejects": True,
    "rejects_limit": MOST_REJECTS,
}
# Short rows are padded, so that a title or a ragged row does not hide the separator.
_SNIFF = """SELECT Delimiter FROM sniff_csv(?, header = false, all_varchar = true, comment = '',
    null_padding = true, parallel = false, sample_size = 200, max_line_size = 4194304)"""


@dataclass(frozen=True)
class Header:
    names: tuple[str, ...]
    delimiter: str
    lines: int  # to skip: any title, and the header itself
    newline: str | None  # as for `open`: None evens out line endings, which DuckDB needs alike
    row_bytes: float  # in the first rows


@cache
def _database(thread_count: int, process: int) -> Any:
    """Shared, since starting one takes longer than reading a small file."""
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config={**offline, "enable_external_file_cache": False, "threads": thread_count})


@contextmanager
def _connection(file: Location) -> Iterator[Any]:
    import duckdb

    with _database(threads.count(), os.getpid()).cursor() as connection:
        try:
            yield connection
        except (duckdb.Error, OSError) as error:
            raise InputError(_explain(file, str(error))) from None


def _explain(file: Location, message: str) -> str:
    if "state machine" in message:
        return (
            f"{file}: its line endings change partway through, or an unquoted field holds a carriage return. "
            "Save it again as CSV."
        )
    return f"{file} cannot be read as CSV: {message.splitlines()[0]}"


def _refuse_rejects(connection: Any, file: Location, header: Header) -> None:
    """DuckDB has set aside the lines that it could not read. Only blank ones may be passed over."""
    rejects = connection.sql("SELECT line, error_type, csv_line FROM reject_errors ORDER BY line").fetchall()
    for line, kind, text in rejects:
        if text.strip() or len(rejects) >= MOST_REJECTS:
            where, ending = f"{file}, line {line:,}", "Mend it, or see whether the file was truncated"
            if "ENCODING" in kind or "UNICODE" in kind:
                raise InputError(unpacking.not_text(where, None))
            if "COLUMNS" in kind:
                count = "fewer" if "MISSING" in kind else "more"
                if count == "more" and line == header.lines + 1:
                    ending = "If it starts with R's row names, write the file with row.names=FALSE"
                raise InputError(
                    f"{where}: a ragged row, with {count} fields than the header's {len(header.names)}. "
                    f"{ending}: {text.strip()[:80]}"
                )
            raise InputError(
                f"{where}: a quote is never closed or has text after it, or the line is too long. {ending}: "
                f"{text.strip()[:80]}"
            )


def _delimiter(file: Location, given: str | None, head: str) -> str:
    if not given:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as sample, _connection(file) as connection:
            sample.writelines(StringIO(head, newline=None).readlines()[: -1 if len(head) == HEAD else None])
            sample.flush()
            return connection.execute(_SNIFF, [glob.escape(sample.name)]).fetchone()[0]
    if re.fullmatch(r"\\(t|[0-7]{1,3}|x[\da-fA-F]{2}|u[\da-fA-F]{4})", given):
        return codecs.decode(given, "unicode_escape")
    if len(given) > 1:
        raise InputError(f'--delimiter must be one character, or an escape such as \\001, not "{given}".')
    return given


def _has_row_names(names: list[str], rows: list[list[str]], first_line: str, delimiter: str) -> bool:
    """Whether rows start with the names that R's `write.table` gives no heading.

    A stray separator makes a row as long, so two more signs are needed.
    """
    starts = [row[0] for row in rows]
    numbered = starts == [str(at + 1) for at in range(len(rows))]
    return (
        all(len(row) == len(names) + 1 for row in rows)
        and any(row[-1].strip() for row in rows)
        and len(set(starts)) == len(rows)
        and numbered + first_line.startswith('"') + (delimiter != ",") >= 2
    )


def read_header(file: Location, dialect: Dialect) -> Header:
    with unpacking.text(file, dialect.encoding) as text:
        head = text.read(HEAD)
    if "\0" in head:
        raise InputError(unpacking.not_text(file, dialect.encoding))
    delimiter = _delimiter(file, dialect.delimiter, head)
    lines = StringIO(head, newline="").readlines()
    csv.field_size_limit(max(csv.field_size_limit(), HEAD))
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        skipinitialspace=delimiter != " ",
        quoting=csv.QUOTE_NONE if dialect.quotes is False else csv.QUOTE_MINIMAL,
    )
    rows = [(row, reader.line_num) for row in islice(reader, 100) if any(map(str.strip, row))]
    ends = [*(end for _, end in rows), *(reader.line_num for _ in (reader if "\r" in head else ()))]
    if not rows:
        raise InputError(f"{file} is empty: it has no header.")
    # A title fills no more than the first half of a row.
    reach = [max(at + 1 for at, cell in enumerate(row) if cell.strip()) for row, _ in rows]
    first = next(at for at, filled in enumerate(reach) if filled > median(reach) / 2)
    cells, skipped = rows[first]
    below = [row for row, end in rows[first + 1 :] if end < len(lines) or len(head) < HEAD]
    if dialect.header is False:
        cells, skipped = list(map(str, range(len(rows[0][0])))), 0
    elif below and _has_row_names(cells, below, lines[skipped], delimiter):
        log.warning("%s has a field more than it has headings. The first is read as R's row names.", file)
        cells = ["", *cells]
    mixed = len({lines[end - 1].endswith("\r\n") for end in ends if lines[end - 1].endswith("\n")}) > 1
    return Header(
        tuple(cell.strip() or f"Unnamed: {at}" for at, cell in enumerate(cells)),
        delimiter,
        skipped,
        None if mixed else "",
        sum(map(len, lines[: rows[-1][1]])) / len(rows),
    )


@contextmanager
def _plain_path(file: Location, encoding: str | None, newline: str | None) -> Iterator[str]:
    """A local, uncompressed UTF-8 file with this content, which is what DuckDB reads reliably."""
    if file.local and not encoding and newline == "" and not unpacking.compression_of(file):
        yield file.path
        return
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as copy:
        with unpacking.text(file, encoding, newline) as text:
            shutil.copyfileobj(text, copy, HEAD)
        copy.flush()
        yield copy.name


def _look_through(file: Location, path: str) -> tuple[bool, bool, int]:
    """Whether there is a quote, whether a backslash ever comes before one, and how many lines.

    This refuses a line too long for DuckDB, which could drop it without a word.
    """
    quote, backslash, lines = False, False, 0
    with open(path, "rb") as plain:
        while start := plain.read(HEAD):
            rest = plain.readline(LONGEST_LINE)
            if len(rest) == LONGEST_LINE and b"\r" not in rest:
                plain.seek(0)
                starts = iter(partial(plain.readline, LONGEST_LINE), b"")
                line = next(at for at, own in enumerate(starts, 1) if len(own) == LONGEST_LINE)
                raise InputError(
                    f"{file}, line {line:,}: the line is too long, at over {LONGEST_LINE >> 20} MB. "
                    "Leave the long field out, or save the file as Parquet."
                )
            quote = quote or b'"' in start or b'"' in rest
            backslash |= (b"\\" in start or b"\\" in rest) and b'\\"' in start + rest
            lines += start.count(b"\n") + bool(rest or not start.endswith(b"\n"))
    return quote, backslash, lines


def read_batches(
    file: Location, header: Header, dialect: Dialect, wanted: Sequence[int], rows: int
) -> Iterator[tuple[list[Any], Any]]:
    """The wanted columns as Arrow text, with each row's position. Empty rows are passed over."""
    start = 0
    with _plain_path(file, dialect.encoding, header.newline) as path:
        for columns, filled in _stretches(file, path, header, dialect, wanted, rows):
            positions: Any = range(start, start := start + len(filled))
            if filled.false_count:
                columns = [own.filter(filled) for own in columns]
                positions = np.array(positions)[filled.to_numpy(zero_copy_only=False)]
            yield columns, positions


def _stretches(
    file: Location, path: str, header: Header, dialect: Dialect, wanted: Sequence[int], rows: int
) -> Iterator[Stretch]:
    """By Arrow for as long as that is sound, and from there by DuckDB, which names any fault."""
    done = 0
    if not false_rows.last_row_of_totals(path, header.delimiter):
        lines = Lines(header.delimiter, dialect.quotes is not False, len(header.names), wanted)
        # Somewhat short of a batch, since a few rows more would be a batch of their own.
        for stretch in lines.read(path, header.lines, math.ceil(0.9 * rows * header.row_bytes)):
            if stretch is None:
                break
            yield stretch
            done += len(stretch.filled)
        else:
            return
    for batch in _strictly(file, path, header, dialect, wanted, rows):
        if done < len(batch):
            *columns, filled = batch[done:].columns
            yield Stretch(columns, filled)
        done = max(0, done - len(batch))


def _strictly(
    file: Location, path: str, header: Header, dialect: Dialect, wanted: Sequence[int], rows: int
) -> Iterator[Any]:
    """Batches of the wanted columns, and last whether the row is filled."""
    # Columns go by number, so that nothing of the user's ever becomes SQL.
    columns = {f"c{at}": "VARCHAR" for at in range(len(header.names))}
    first, every = (
        f"trim({join}({', '.join(columns)}), ' \t\n\v\f\r') <> ''" for join in ("coalesce", "concat")
    )
    filled = f"CASE WHEN {first} THEN true ELSE {every} END" if len(columns) > 1 else "true"
    with _connection(file) as connection:
        quote, backslash, lines = _look_through(file, path)
        mark = "" if dialect.quotes is False else '"'
        options = {
            "sep": header.delimiter,
            "skiprows": header.lines,
            "columns": columns,
            "quotechar": mark,
            **_STRICTLY,
        }

        def faults(escape: str) -> int:
            with _connection(file) as trial:
                trial.read_csv(glob.escape(path), escapechar=escape, **options).count("*").fetchall()
                return trial.sql("SELECT count(*) FROM reject_errors").fetchall()[0][0]

        # Spark escapes a quote with a backslash, and its first may lie beyond any sample.
        escape = min('"\\', key=faults) if backslash and mark else mark
        text = connection.read_csv(glob.escape(path), escapechar=escape, **options)
        if totals := false_rows.last_row_of_totals(path, header.delimiter):
            false_rows.refuse_totals(file, text, *totals)
        for batch in text.project(", ".join([*(f"c{at}" for at in wanted), filled])).to_arrow_reader(rows):
            lines -= len(batch)
            yield batch
        _refuse_rejects(connection, file, header)
        if quote and mark and lines > header.lines:
            false_rows.refuse_swallowed_rows(file, text, header.delimiter)
