"""Input files: finding them, cutting them into partitions, and reading each as tables."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from gpuprior.data import spelling
from gpuprior.data.batches import Batching
from gpuprior.data.dataset import Rename
from gpuprior.data.spelling import Dialect
from gpuprior.data.table import Table, check_names
from gpuprior.errors import InputError, quoted
from gpuprior.files import delimited
from gpuprior.files.delimited import Header
from gpuprior.files.location import Location
from gpuprior.runtime import threads
from gpuprior.runtime.device import rapids

log = logging.getLogger(__name__)

PROBED_ROWS = 64
PARTITION_ROWS = 1 << 21
NOT_DATA = (".json", ".md", ".crc", ".toml", ".html", ".log", ".gpuprior")


@dataclass(frozen=True)
class Piece:
    """A CSV file, or a run of a Parquet file's row groups."""

    file: Location
    stamp: str  # changes when the file does
    names: tuple[str, ...]  # its own columns, then those that its folders give
    types: tuple[Any, ...]
    dialect: Dialect
    header: Header | None = None  # of a CSV file
    groups: tuple[tuple[int, int], ...] = ()  # each row group's number and rows
    first_row: int = 0
    bytes: int = 0
    constants: tuple[Any, ...] = ()

    @property
    def rows(self) -> int:
        """Exact for Parquet, and a guess for CSV."""
        return self.bytes // (6 * len(self.names)) if self.header else sum(rows for _, rows in self.groups)

    def read(self, wanted: Sequence[str], batching: Batching) -> Iterator[Table]:
        """Tables of those wanted columns that the file has. There is always at least one."""
        own = len(self.names) - len(self.constants)
        asked = set(wanted)
        places = [at for at, name in enumerate(self.names) if name in asked]
        stored = [at for at in places if at < own]
        on_gpu = batching.device == "cuda" and not self.header and find_spec("cudf") is not None
        batches = (
            (
                (batch.columns, positions)
                for batch, positions in delimited.read_batches(
                    self.file, self.header, self.dialect, stored, batching.rows(self.header.row_bytes)
                )
            )
            if self.header
            else self._read_parquet(stored, batching, on_gpu)
        )
        table = Table(
            tuple(self.names[at] for at in places),
            [pa.array([], self.types[at]) for at in places],
            range(0),
            str(self.file),
            dialect=self.dialect,
            typed=not self.header,
        )
        found = False
        for columns, positions in batches:
            given = [
                pa.repeat(pa.scalar(self.constants[at - own], self.types[at]), len(positions))
                for at in places
                if at >= own
            ]
            yield replace(
                table, columns=[*columns, *given], positions=positions, device="cuda" if on_gpu else "cpu"
            )
            found = True
        if not found:
            yield table

    def _read_parquet(
        self, places: list[int], batching: Batching, on_gpu: bool
    ) -> Iterator[tuple[list[Any], range]]:
        with _parquet(self.file) as (handle, parquet):
            stored, start = parquet.schema_arrow.names, self.first_row
            names = [stored[at] for at in places]
            long = [stored[at] for at in places if not pa.types.is_primitive(self.types[at])]
            row_bytes = _row_bytes(parquet, long, [group for group, size in self.groups if size])
            rows = batching.rows(8 * len(names) + row_bytes)
            # One row group at a time: given them all, PyArrow buffers ahead without bound.
            for group, size in self.groups:
                if on_gpu and size:
                    frame = self._read_on_gpu(handle, names, group)
                    yield [frame[name] for name in names], range(start, start := start + size)
                    continue
                for batch in parquet.iter_batches(rows, [group], names, use_threads=threads.count() > 1):
                    yield [batch.column(name) for name in names], range(start, start := start + len(batch))

    def _read_on_gpu(self, handle: Any, names: list[str], group: int) -> Any:
        cudf = rapids("cudf")
        try:
            return cudf.read_parquet(handle, columns=names, row_groups=[group], use_pandas_metadata=False)
        except (RuntimeError, ValueError, TypeError, IndexError, ArithmeticError) as error:  # libcudf's own
            raise InputError(
                f"cuDF cannot read row group {group} of {self.file}: {error}. "
                "If the file is sound, --device cpu reads it with PyArrow."
            ) from None


def _row_bytes(parquet: Any, names: list[str], groups: list[int]) -> float:
    """What these columns of text or lists take for each row, once read.

    The footer has their size as stored, where a dictionary holds each text once. The first rows
    show what that hides.
    """
    if not names or not groups:
        return 0
    wanted = set(names)
    first = next(parquet.iter_batches(PROBED_ROWS, groups[:1], names, use_threads=False))
    paths = [parquet.schema.column(at).path for at in range(parquet.metadata.num_columns)]
    leaves = [at for at, path in enumerate(paths) if path in wanted or path.partition(".")[0] in wanted]
    stored = (
        sum(group.column(at).total_uncompressed_size for at in leaves) / group.num_rows
        for group in map(parquet.metadata.row_group, groups)
    )
    plain = (own.indices if pa.types.is_dictionary(own.type) else own for own in first.columns)
    return max(sum(own.nbytes for own in plain) / len(first), *stored)


@contextmanager
def _parquet(file: Location) -> Iterator[tuple[Any, Any]]:
    with file.reporting("read"), pa.OSFile(file.path) if file.local else file.fs.open(file.path) as handle:
        try:
            parquet = pq.ParquetFile(
                handle,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
                buffer_size=1 << 20,
                pre_buffer=False,
            )
            yield file.path if file.local else handle, parquet
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError):
                raise
            raise InputError(f"{file} is truncated, damaged or not Parquet: {error}") from None


def _with_pandas_types(file: Location) -> Any:
    """The file's schema, in which periods and intervals are numbers until pandas hands Arrow one."""
    import pandas

    pa.array(pandas.PeriodIndex([], freq="D").array)
    with _parquet(file) as (_, parquet):
        return parquet.schema_arrow


def _stamp(info: dict[str, Any]) -> str:
    return f"{info['size']} {info.get('ETag') or info.get('mtime') or info.get('updated')}"


def _describe(file: Location, info: dict[str, Any], dialect: Dialect) -> Piece:
    stamp = _stamp(info)
    if not info["size"]:
        raise InputError(f"{file} is empty.")
    with file.reporting("read"):
        is_parquet = (
            file.name.lower().endswith((".parquet", ".pq")) or file.fs.cat_file(file.path, 0, 4) == b"PAR1"
        )
    if not is_parquet:
        header = delimited.read_header(file, dialect)
        return Piece(
            file, stamp, header.names, (pa.string(),) * len(header.names), dialect, header, bytes=info["size"]
        )
    with _parquet(file) as (_, parquet):
        schema, footer = parquet.schema_arrow, parquet.metadata
        if any(b"pandas." in (field.metadata or {}).get(b"ARROW:extension:name", b"") for field in schema):
            schema = _with_pandas_types(file)
        groups = tuple((group, footer.row_group(group).num_rows) for group in range(footer.num_row_groups))
    return Piece(
        file, stamp, tuple(name.strip() for name in schema.names), tuple(schema.types), dialect, groups=groups
    )


def _find(where: Location) -> dict[str, tuple[Location, dict[str, Any]]]:
    """The data files at a place, by their paths below it."""
    fs, path = where.fs, where.path
    with where.reporting("read"):
        if fs.isfile(path):
            return {where.name: (where, fs.info(path))}
        if fs.isdir(path):
            root, found = where, fs.find(path, detail=True)
        elif glob := re.search(r"/[^/]*[*?\[]", where.url):
            root, found = Location(where.url[: glob.start()]), {}
            for match, info in fs.glob(path, detail=True).items():
                found |= fs.find(match, detail=True) if info["type"] == "directory" else {match: info}
        else:
            raise FileNotFoundError
        below = {
            name[len(root.path) :].lstrip("/"): fs.info(name) if info.get("islink") else info
            for name, info in found.items()
        }
    names = [name for name in below if not re.search(r"(^|/)[_.][^=/]*(/|$)", name)]
    if others := [name for name in names if name.lower().endswith(NOT_DATA)]:
        log.info("Passed over as not data: %s.", quoted(others))
    if len(names) == len(others):
        raise InputError(f"{where} matches no CSV or Parquet file.")

    def naturally(name: str) -> list[Any]:  # part.2 comes before part.10
        return [int(run) if at % 2 else run for at, run in enumerate(re.split(r"(\d+)", name))]

    return {
        name: (root / name, below[name])
        for name in sorted(set(names) - set(others), key=lambda name: (naturally(name), name))
    }


def _with_folder_columns(pieces: list[Piece], paths: list[str]) -> list[Piece]:
    """Folders named `key=value` give a column: whole numbers if all its values are, else text."""
    keyed = [
        dict(unquote(folder).split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
        for path in paths
    ]
    for key in dict.fromkeys(key for own in keyed for key in own):
        values: list[Any] = [
            None if own.get(key) == "__HIVE_DEFAULT_PARTITION__" else own.get(key) for own in keyed
        ]
        whole = all(value is None or re.fullmatch(spelling.INTEGER, value) for value in values)
        column = pa.array(values, pa.string()).cast(pa.int64() if whole else pa.string())
        pieces = [
            replace(
                piece,
                names=(*piece.names, key),
                types=(*piece.types, column.type),
                constants=(*piece.constants, value),
            )
            if key in own and key not in piece.names
            else piece
            for piece, own, value in zip(pieces, keyed, column.to_pylist(), strict=True)
        ]
    return pieces


@dataclass(frozen=True)
class Source:
    """A file, a folder, a glob or a URL, of which only the headers have been read."""

    where: Location
    files: list[Piece]

    @classmethod
    def open(cls, path: str, dialect: Dialect) -> "Source":
        if dialect.decimal not in (None, ".", ","):
            raise InputError(f'--decimal must be "." or ",", not "{dialect.decimal}".')
        where = Location.of(path)
        found = _find(where)
        files = _with_folder_columns(
            threads.each(lambda entry: _describe(*entry, dialect), list(found.values())), list(found)
        )
        for piece in files:
            check_names(piece.names, str(piece.file))
        return cls(where, files)

    @property
    def rows(self) -> int | None:
        """How many rows there are, where the files say so."""
        return None if any(piece.header for piece in self.files) else sum(piece.rows for piece in self.files)

    @property
    def names(self) -> tuple[str, ...]:
        """The columns of all the files, but for the row numbers that pandas and Dask store."""
        first = self.files[0].names
        known = {name.casefold() for name in first}
        later = {
            name.casefold(): name
            for piece in self.files
            for name in piece.names
            if name.casefold() not in known
        }
        return tuple(
            name
            for name in (*first, *later.values())
            if not re.fullmatch(r"__(index_level_\d+|null_dask_index)__", name)
        )

    def unchanged(self) -> bool:
        with self.where.reporting("read"):
            return all(
                threads.each(
                    lambda piece: _stamp(piece.file.fs.info(piece.file.path)) == piece.stamp, self.files
                )
            )

    def renamed(self, rename: Rename) -> "Source":
        """The same files, with `rename(names, file)` as each one's column names."""
        return replace(
            self, files=[replace(piece, names=rename(piece.names, str(piece.file))) for piece in self.files]
        )

    def schema(self, names: Sequence[str]) -> Any:
        """One Arrow type for each of these columns that holds it in every file."""
        fields = []
        for name in names:
            kinds = dict.fromkeys(piece.types[piece.names.index(name)] for piece in self.files)
            plain = [getattr(kind, "value_type", kind) if len(kinds) > 1 else kind for kind in kinds]
            try:
                fields += pa.unify_schemas(
                    [pa.schema([(name, kind)]) for kind in plain], promote_options="permissive"
                )
            except pa.ArrowException:
                fields.append(pa.field(name, pa.string()))
        return pa.schema(fields)

    def partitions(self, *, wanted: int, least_rows: int = 1) -> list[list[Piece]]:
        """About `wanted` partitions, in input order: large files are cut and small ones joined."""
        total = sum(piece.rows for piece in self.files)
        target = min(PARTITION_ROWS, max(least_rows, total // wanted))
        partitions: list[list[Piece]] = []
        filled = target
        for file in self.files:
            first_row = 0
            for at in range(max(1, len(file.groups))):
                groups = file.groups[at : at + 1]
                piece = replace(file, groups=groups, first_row=first_row)
                if filled >= target:
                    partitions.append([])
                    filled = 0
                last = partitions[-1]
                if last and last[-1].file == piece.file:
                    last[-1] = replace(last[-1], groups=last[-1].groups + groups)
                else:
                    last.append(piece)
                first_row, filled = first_row + piece.rows, filled + piece.rows
        return partitions


@dataclass(frozen=True)
class Reading:
    """Some columns of a partition, which are read as they are iterated over."""

    pieces: list[Piece]
    columns: tuple[str, ...]
    batching: Batching

    def __iter__(self) -> Iterator[Table]:
        tables = (table for piece in self.pieces for table in piece.read(self.columns, self.batching))
        return threads.ahead(tables) if threads.count() > 1 else tables
