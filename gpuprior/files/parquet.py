"""Parquet files, read by PyArrow or cuDF."""

import heapq
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpuprior.data.batches import Batching
from gpuprior.errors import InputError
from gpuprior.files.location import Location
from gpuprior.runtime import threads
from gpuprior.runtime.device import rapids

PROBED_ROWS = 64
PROBED_GROUPS = 16
SMALL_DICTIONARY = 1 << 16  # bytes; each batch gets a copy

Groups = Sequence[tuple[int, int]]  # each row group's number and rows


class _Fetched(io.RawIOBase):
    """A remote file. What is read while `keeping` is not fetched a second time."""

    def __init__(self, file: Any) -> None:
        self.file, self.keeping = file, False
        self._kept: dict[tuple[int, int], bytes] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.file.seek(offset, whence)

    def tell(self) -> int:
        return self.file.tell()

    def read(self, size: int = -1) -> bytes:
        start = self.tell()
        content = self._kept.pop((start, size), None) or self.file.read(size)
        self.seek(start + len(content))
        if self.keeping:
            self._kept[start, size] = content
        return content


@contextmanager
def _opened(file: Location, footer: Any = None, coded: Sequence[str] = ()) -> Iterator[tuple[Any, Any]]:
    # PyArrow joins nearby ranges itself, and fsspec's reading ahead would fetch other columns.
    with (
        file.reporting("read"),
        pa.OSFile(file.path) if file.local else file.fs.open(file.path, cache_type="none") as stored,
    ):
        handle = stored if file.local else _Fetched(stored)
        try:
            yield (
                handle,
                pq.ParquetFile(
                    handle,
                    metadata=footer,
                    read_dictionary=coded,
                    coerce_int96_timestamp_unit="us",
                    page_checksum_verification=True,
                    buffer_size=1 << 20,
                    pre_buffer=not file.local,
                ),
            )
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError) or file.raised(error):
                raise
            raise InputError(f"{file} is truncated, damaged or not Parquet: {error}") from None


@lru_cache(2)
def _footer(file: Location, visit: str) -> tuple[Any, Any]:
    """With the schema. It is kept for the run, since a large one takes longer than a partition's rows."""
    with _opened(file) as (_, parquet):
        schema = parquet.schema_arrow
        if any(b"pandas." in (field.metadata or {}).get(b"ARROW:extension:name", b"") for field in schema):
            import pandas

            # Periods and intervals are numbers until pandas hands Arrow one.
            pa.array(pandas.PeriodIndex([], freq="D").array)
            with _opened(file) as (_, again):
                schema = again.schema_arrow
        return parquet.metadata, schema


def describe(file: Location, visit: str) -> tuple[Any, Groups]:
    """The schema and the row groups."""
    footer, schema = _footer(file, visit)
    return schema, [(group, footer.row_group(group).num_rows) for group in range(footer.num_row_groups)]


def read_batches(
    file: Location,
    visit: str,
    groups: Groups,
    places: list[int],
    labels: list[int],
    batching: Batching,
    *,
    on_gpu: bool,
) -> Iterator[tuple[list[Any], int]]:
    """The columns at these places, with the number of rows. Text that is only `labels` stays coded."""
    footer, schema = _footer(file, visit)
    fields, groups = [schema.field(at) for at in places], [own for own in groups if own[1]]
    names = [field.name for field in fields]
    long = {field.name for field in fields if not pa.types.is_primitive(field.type)}
    if not groups:
        return
    with _opened(file, footer, _coded(footer, schema, labels, groups[0][0])) as (handle, parquet):
        if on_gpu:
            for group, size in groups:
                frame = _read_on_gpu(file, file.path if file.local else handle.file, names, group)
                yield [frame[name] for name in names], size
            return
        rows = batching.rows(8 * len(names) + _stored_bytes(footer, long, groups))
        # Given all the groups, PyArrow buffers ahead without bound. Nor can it always join nested ones.
        runs = list(_runs(groups, 0 if any(pa.types.is_nested(field.type) for field in fields) else rows))
        if long:
            # A dictionary stores each text once. The first rows show what that hides.
            first = _first_rows(handle, parquet, runs[0], names, long)
            plain = (own.indices if pa.types.is_dictionary(own.type) else own for own in first.columns)
            rows = min(rows, batching.rows(8 * len(names) + sum(own.nbytes for own in plain) / len(first)))
        for run in runs:
            for batch in parquet.iter_batches(rows, run, names, use_threads=threads.count() > 1):
                yield batch.select(names).columns, len(batch)


def _coded(footer: Any, schema: Any, places: list[int], group: int) -> list[str]:
    """The text columns among these that are stored as a small dictionary, and so need not be spelt out."""
    fields = (schema.field(at) for at in places)
    text = {own.name for own in fields if pa.types.is_string(own.type) or pa.types.is_large_string(own.type)}
    chunks = map(footer.row_group(group).column, range(footer.num_columns if text else 0))
    return [
        own.path_in_schema
        for own in chunks
        if own.path_in_schema in text
        and own.has_dictionary_page
        and own.data_page_offset - own.dictionary_page_offset < SMALL_DICTIONARY
    ]


def _runs(groups: Groups, most_rows: int) -> Iterator[list[int]]:
    """Small row groups, to be read together."""
    run: list[int] = []
    rows = 0
    for group, size in groups:
        if run and rows + size > most_rows:
            yield run
            run, rows = [], 0
        run.append(group)
        rows += size
    yield run


def _first_rows(handle: Any, parquet: Any, run: list[int], names: list[str], long: set[str]) -> Any:
    if not isinstance(handle, _Fetched):
        return next(parquet.iter_batches(PROBED_ROWS, run, list(long), use_threads=False))
    handle.keeping = True  # with all the names, these are the very ranges that are read next
    first = next(parquet.iter_batches(PROBED_ROWS, run, names, use_threads=False))
    handle.keeping = False
    return first.select(list(long))


def _stored_bytes(footer: Any, names: set[str], groups: Groups) -> float:
    """What these columns take for each row as stored, in the row groups whose rows are largest."""
    if not names:
        return 0
    paths = (footer.schema.column(at).path for at in range(footer.num_columns))
    leaves = [at for at, path in enumerate(paths) if path in names or path.partition(".")[0] in names]
    stored = (footer.row_group(group) for group, _ in groups)
    return max(
        sum(group.column(at).total_uncompressed_size for at in leaves) / group.num_rows
        for group in heapq.nlargest(PROBED_GROUPS, stored, lambda own: own.total_byte_size / own.num_rows)
    )


def _read_on_gpu(file: Location, handle: Any, names: list[str], group: int) -> Any:
    cudf = rapids("cudf")
    try:
        return cudf.read_parquet(handle, columns=names, row_groups=[group], use_pandas_metadata=False)
    except (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError) as error:  # libcudf's own
        raise InputError(
            f"cuDF cannot read row group {group} of {file}: {error}. "
            "If the file is sound, --device cpu reads it with PyArrow."
        ) from None
