"""Scored rows as Parquet or CSV."""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from gpuprior.data import spelling
from gpuprior.errors import InputError

FORMULA = r"^\s*([=@]|[-+].)|^[\t\r]"
SIGNED_NUMBER = r"(?i)^\s*[-+]([\d.,]+(e[-+]?\d+)?%?|inf|infinity)\s*$"
PROBED_ROWS = 4096
GROUP_ROWS = 1 << 16  # small batches are held back until a row group has this many
GROUP_BYTES = 1 << 25  # or is this large


def _repeats(column: Any) -> bool:
    """Probabilities and ids have no repeats to find, and looking for them costs more than scoring."""
    if not spelling.is_text(column):
        return not pa.types.is_primitive(column.type)
    return len(column[:PROBED_ROWS].unique()) < 0.99 * PROBED_ROWS


class ParquetWriter:
    """A table may hold as a dictionary what the schema has as text. The file reads back as the schema."""

    def __init__(self, file: IO[bytes], schema: Any) -> None:
        self.file, self.schema = file, schema
        self.held: list[Any] = []
        self.writer: Any = None
        self.metadata = {"ARROW:schema": base64.b64encode(schema.serialize())}

    def _open(self, first: Any) -> Any:
        given = first.schema
        floats = [field.name for field in given if pa.types.is_floating(field.type)]
        return pq.ParquetWriter(
            self.file,
            given,
            use_dictionary=[name for name in given.names if _repeats(first[name])],
            compression={name: "none" if name in floats else "snappy" for name in given.names},
            write_statistics=False,
            write_page_checksum=True,
            store_schema=False,
        )

    def write(self, table: Any) -> None:
        self.held.append(table)
        if sum(map(len, self.held)) >= GROUP_ROWS or sum(own.nbytes for own in self.held) >= GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        self.writer = self.writer or self._open(self.held[0] if self.held else self.schema.empty_table())
        if self.held:
            self.writer.write_table(pa.concat_tables(self.held))
            self.held = []


@contextmanager
def parquet_writer(file: IO[bytes], schema: Any) -> Iterator[ParquetWriter]:
    writer = ParquetWriter(file, schema)
    try:
        yield writer
        writer.flush()
        writer.writer.add_key_value_metadata(writer.metadata)
    finally:
        if writer.writer:
            writer.writer.close()


def _escaped(column: Any) -> tuple[Any, int]:
    """Text with an apostrophe before whatever a spreadsheet would run, and how many got one."""
    risky = spelling.matches(column, FORMULA)
    if risky.any():
        risky = risky & ~spelling.matches(column, SIGNED_NUMBER)
        column = pc.if_else(risky, pc.utf8_replace_slice(column, 0, 0, "'"), column)
    return column, int(risky.sum())


def as_csv(table: Any, *, header: bool = False) -> tuple[Any, int]:
    """The rows, or else only the header, as CSV bytes, and how many cells were escaped."""
    names, escaped = _escaped(pa.array(table.column_names)) if header else (pa.array(table.column_names), 0)
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if isinstance(column.type, pa.BaseExtensionType):  # its stored number is not its value
            column = pa.chunked_array([pa.array(column.to_pandas().astype("string"))])
        kind = column.type
        if pa.types.is_dictionary(kind) and pa.types.is_string(kind.value_type) and column.num_chunks == 1:
            places, labels = column.chunk(0).indices, column.chunk(0).dictionary
            safe, count = _escaped(labels)
            column = safe.take(places)
            escaped += count and (pc.sum(pc.not_equal(safe, labels).take(places)).as_py() or 0)
        elif not pa.types.is_primitive(kind) and not pa.types.is_decimal(kind):
            try:
                column, count = _escaped(column.cast(pa.string()).combine_chunks())
            except pa.ArrowException:
                raise InputError(
                    f'The kept column "{name}" holds {kind}, which CSV cannot. Write Parquet.'
                ) from None
            escaped += count
        columns.append(column)
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(
        pa.table(columns, names.to_pylist()), sink, pyarrow.csv.WriteOptions(include_header=header)
    )
    return sink.getvalue(), escaped
