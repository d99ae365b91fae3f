"""CSV files, read as text by DuckDB. What the text means is left to the schema."""

import codecs
import csv
import glob
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from io import StringIO
from itertools import islice
from statistics import median
from typing import Any

import fsspec
import numpy as np
from fsspec.utils import infer_compression

from gpuprior.data.spelling import Dialect
from gpuprior.errors import InputError
from gpuprior.files.location import Location
from gpuprior.runtime import threads

BUFFER = 4 << 20  # bytes; DuckDB holds several for each thread
MOST_REJECTS = 1 << 20
HEAD = 1 << 20  # characters in which to find the header
_STRICTLY = {
    "header": False,
    "auto_detect": False,
    "quotechar": '"',
    "escapechar": '"',
    "comment": "",
    "compression": "none",
    "store_rejects": True,
    "rejects_limit": MOST_REJECTS,
}
# Short rows are padded, so that a title or a ragged row does not hide the separator.
_SNIFF = """SELECT Delimiter FROM sniff_csv(?, header = false, all_varchar = true, comment = '',
    null_padding = true, parallel = false, sample_size = 200)"""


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
        return f"{file}: its line endings change partway through. Save it again as CSV."
    return f"{file} cannot be read as CSV: {message.splitlines()[0]}"


def _refuse_rejects(connection: Any, file: Location, header: Header) -> None:
    """DuckDB has set aside the lines that it could not read. Only blank ones may be passed over."""
    rejects = connection.sql("SELECT line, error_type, csv_line FROM reject_errors ORDER BY line").fetchall()
    for line, kind, text in rejects:
        if text.strip() or len(rejects) >= MOST_REJECTS:
            where, ending = f"{file}, line {line:,}", "Mend it, or see whether the file was truncated"
            if "ENCODING" in kind or "UNICODE" in kind:
                raise InputError(_not_text(where, "utf-8"))
            if "COLUMNS" in kind:
                count = "fewer" if "MISSING" in kind else "more"
                raise InputError(
                    f"{where}: a ragged row, with {count} fields than the header's {len(header.names)}. "
                    f"{ending}: {text.strip()[:80]}"
                )
            raise InputError(
                f"{where}: a quote is never closed, or the line is too long. {ending}: {text.strip()[:80]}"
            )


def _not_text(where: object, encoding: str) -> str:
    return (
        f"{where} is not {encoding} text. "
        "If it is a CSV file, name its encoding, as in --encoding cp1252 or --encoding utf-16."
    )


@contextmanager
def _text(file: Location, encoding: str | None, newline: str | None = "") -> Iterator[Any]:
    encoding = encoding or "utf-8"
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
        opened = fsspec.core.OpenFile(file.fs, file.path, "rt", "infer", codec, newline=newline)
        with file.reporting("read"), opened as text:
            yield text
    except LookupError:
        raise InputError(f'Unknown --encoding "{encoding}".') from None
    except UnicodeError:
        raise InputError(_not_text(file, encoding)) from None
    except (EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{file} is truncated or damaged: {error}") from None


def read_header(file: Location, dialect: Dialect) -> Header:
    with _text(file, dialect.encoding) as text:
        head = text.read(HEAD)
    if "\0" in head:
        raise InputError(_not_text(file, dialect.encoding or "utf-8"))
    delimiter = (dialect.delimiter or "").replace("\\t", "\t")
    if len(delimiter) > 1:
        raise InputError(f'--delimiter must be one character, not "{delimiter}".')
    if not delimiter:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as sample, _connection(file) as connection:
            sample.writelines(StringIO(head, newline=None).readlines()[: -1 if len(head) == HEAD else None])
            sample.flush()
            (delimiter,) = connection.execute(_SNIFF, [glob.escape(sample.name)]).fetchone()
    lines = StringIO(head, newline="").readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    try:
        rows = [(row, reader.line_num) for row in islice(reader, 100) if any(map(str.strip, row))]
        ends = [*(end for _, end in rows), *(reader.line_num for _ in (reader if "\r" in head else ()))]
    except csv.Error as error:
        raise InputError(
            f"{file} cannot be read as CSV, perhaps for a quote that is never closed: {error}"
        ) from None
    if not rows:
        raise InputError(f"{file} is empty: it has no header.")
    # A title fills no more than the first half of a row.
    reach = [max(at + 1 for at, cell in enumerate(row) if cell.strip()) for row, _ in rows]
    first = next(at for at, filled in enumerate(reach) if filled > median(reach) / 2)
    cells, skipped = rows[first]
    if dialect.header is False:
        cells, skipped = list(map(str, range(len(rows[0][0])))), 0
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
    if file.local and not encoding and newline == "" and not infer_compression(file.path):
        yield file.path
        return
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as copy:
        with _text(file, encoding, newline) as text:
            shutil.copyfileobj(text, copy, HEAD)
        copy.flush()
        yield copy.name


def read_batches(
    file: Location, header: Header, dialect: Dialect, wanted: Sequence[int], rows: int
) -> Iterator[tuple[Any, Any]]:
    """The wanted columns as Arrow text, with each row's position. Empty rows are passed over."""
    # Columns go by number, so that nothing of the user's ever becomes SQL.
    columns = {f"c{at}": "VARCHAR" for at in range(len(header.names))}
    filled = f"coalesce({', '.join(columns)}) IS NOT NULL" if len(columns) > 1 else "true"
    with _plain_path(file, dialect.encoding, header.newline) as path, _connection(file) as connection:
        text = connection.read_csv(
            glob.escape(path),
            sep=header.delimiter,
            skiprows=header.lines,
            columns=columns,
            buffer_size=BUFFER,
            **_STRICTLY,
        )
        start = 0
        for batch in text.project(", ".join([*(f"c{at}" for at in wanted), filled])).to_arrow_reader(rows):
            positions: Any = range(start, start := start + len(batch))
            keep = batch.column(len(wanted))
            if keep.false_count:
                batch, positions = (
                    batch.filter(keep),
                    np.array(positions)[keep.to_numpy(zero_copy_only=False)],
                )
            yield batch.select(range(len(wanted))), positions
        _refuse_rejects(connection, file, header)
