"""Input files: their columns, cutting them into partitions, and reading each as tables."""

import logging
import re
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from gpuprior.data import spelling
from gpuprior.data.batches import Batching
from gpuprior.data.dataset import Rename
from gpuprior.data.spelling import Dialect
from gpuprior.data.table import Table, check_names
from gpuprior.errors import InputError
from gpuprior.files import delimited, lakes, listing, parquet
from gpuprior.files.delimited import Header
from gpuprior.files.location import Location
from gpuprior.runtime import threads

log = logging.getLogger(__name__)

PARTITION_ROWS = 1 << 21
CSV_COPIES = 2  # a line is held as it was read, and as columns
WORTH_SPREADING = 100_000  # rows


@dataclass(frozen=True)
class Piece:
    """A CSV file, or a run of a Parquet file's row groups."""

    file: Location
    stamp: str  # changes when the file does
    names: tuple[str, ...]  # its own columns, then those that its folders or its table give
    types: tuple[Any, ...]
    dialect: Dialect
    header: Header | None = None  # of a CSV file
    groups: tuple[tuple[int, int], ...] = ()  # each row group's number and rows
    first_row: int = 0
    bytes: int = 0
    constants: tuple[Any, ...] = ()
    visit: str = ""  # new each time that a Parquet file is opened, so no worker uses an older footer

    @property
    def rows(self) -> int:
        """Exact for Parquet, and a guess for CSV."""
        return self.bytes // (6 * len(self.names)) if self.header else sum(rows for _, rows in self.groups)

    def with_constants(self, columns: Sequence[tuple[str, Any, Any]]) -> Piece:
        """With more columns: each a name, a type, and the value of every row."""
        return replace(
            self,
            names=(*self.names, *(name for name, _, _ in columns)),
            types=(*self.types, *(kind for _, kind, _ in columns)),
            constants=(*self.constants, *(value for _, _, value in columns)),
        )

    def check_unchanged(self) -> None:
        if self.file.stamp() != self.stamp:
            raise InputError(
                f"{self.file} changed while it was being read. Run again once it is at rest."
            ) from None

    def read(self, wanted: Sequence[str], batching: Batching, labels: Sequence[str] = ()) -> Iterator[Table]:
        """Tables of those wanted columns that the file has. There is always at least one."""
        try:
            yield from self._tables(wanted, batching, set(labels))
        except Exception:  # a change can look like any kind of damage
            self.check_unchanged()
            raise
        self.check_unchanged()

    def _tables(self, wanted: Sequence[str], batching: Batching, labels: set[str]) -> Iterator[Table]:
        own = len(self.names) - len(self.constants)
        asked = set(wanted)
        places = [at for at, name in enumerate(self.names) if name in asked]
        stored = [at for at in places if at < own]
        on_gpu = batching.device == "cuda" and not self.header and find_spec("cudf") is not None
        batches = (
            delimited.read_batches(
                self.file,
                self.header,
                self.dialect,
                stored,
                batching.rows(CSV_COPIES * self.header.row_bytes),
            )
            if self.header
            else self._read_parquet(
                stored, [at for at in stored if self.names[at] in labels], batching, on_gpu
            )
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
        self, places: list[int], labels: list[int], batching: Batching, on_gpu: bool
    ) -> Iterator[tuple[list[Any], range]]:
        start = self.first_row
        for columns, rows in parquet.read_batches(
            self.file, self.visit, self.groups, places, labels, batching, on_gpu=on_gpu
        ):
            yield columns, range(start, start := start + rows)


def _describe(file: Location, info: dict[str, Any], dialect: Dialect) -> Piece:
    if info["size"] == 0:
        raise InputError(f"{file} is empty.")
    stamp = file.stamp(info)
    with file.reporting("read"):
        # A web server may send the whole file for a range.
        is_parquet = (
            file.name.lower().endswith((".parquet", ".pq"))
            or file.fs.cat_file(file.path, 0, 4)[:4] == b"PAR1"
        )
    if not is_parquet:
        header = delimited.read_header(file, dialect)
        return Piece(
            file,
            stamp,
            header.names,
            (pa.string(),) * len(header.names),
            dialect,
            header,
            bytes=info["size"] or 0,
        )
    visit = uuid.uuid4().hex
    schema, groups = parquet.describe(file, visit)
    return Piece(
        file,
        stamp,
        tuple(name.strip() for name in schema.names),
        tuple(schema.types),
        dialect,
        groups=tuple(groups),
        visit=visit,
    )


def _in_folders(where: Location, dialect: Dialect) -> list[Piece]:
    found = listing.find(where)
    pieces = threads.each(lambda entry: _describe(*entry, dialect), list(found.values()))
    # A Parquet part without rows may lack columns or types too.
    filled = {path: own for path, own in zip(found, pieces, strict=True) if own.header or own.rows}
    return _with_folder_columns(list(filled.values()) or pieces, list(filled or found))


def _in_snapshot(snapshot: lakes.Snapshot, dialect: Dialect) -> list[Piece]:
    """The log gives a file its partition's values, and nulls for the columns added since it was written."""

    def described(entry: tuple[Location, dict[str, Any]]) -> Piece:
        file, values = entry
        with file.reporting("read"):
            piece = _describe(file, file.fs.info(file.path), dialect)
        stored = {name.casefold() for name in piece.names}
        return piece.with_constants(
            [
                (own.name, own.type, values.get(own.name))
                for own in snapshot.schema
                if own.name.strip().casefold() not in stored
            ]
        )

    return threads.each(described, snapshot.files)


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
            piece.with_constants([(key, column.type, value)])
            if key in own and key not in piece.names
            else piece
            for piece, own, value in zip(pieces, keyed, column.to_pylist(), strict=True)
        ]
    return pieces


@dataclass(frozen=True)
class Source:
    """A file, a folder, a glob, a URL or a Delta table, of which only the headers have been read."""

    where: Location
    files: list[Piece]
    version: int | None = None  # of a Delta table

    @classmethod
    def open(cls, path: str, dialect: Dialect, version: int | None = None) -> Source:
        if dialect.decimal not in (None, ".", ","):
            raise InputError(f'--decimal must be "." or ",", not "{dialect.decimal}".')
        where = Location.of(path)
        snapshot = lakes.snapshot(where, version) if lakes.is_delta(where) else None
        files = _in_snapshot(snapshot, dialect) if snapshot else _in_folders(where, dialect)
        for piece in files:
            check_names(piece.names, str(piece.file))
        return cls(where, files, snapshot.version if snapshot else None)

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

    def check_unchanged(self) -> None:
        threads.each(Piece.check_unchanged, self.files)

    def renamed(self, rename: Rename) -> Source:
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

    def say_if_too_few_for(self, workers: int) -> None:
        units = sum(len(piece.groups) or 1 for piece in self.files)
        if units < workers and sum(piece.rows for piece in self.files) > WORTH_SPREADING:
            why = (
                "A CSV file cannot be cut, since only a read from its start tells which line breaks are in "
                "quotes. Split it into several files, or convert it to Parquet."
                if self.rows is None
                else "Parquet is cut only between row groups. Write it with smaller ones."
            )
            log.warning("%s gives work to only %d of the %d workers. %s", self.where, units, workers, why)

    def partitions(self, *, wanted: int, least_rows: int = 1) -> list[list[Piece]]:
        """About `wanted` partitions, in input order: large files are cut and small ones joined."""
        total = sum(piece.rows for piece in self.files)
        target = min(PARTITION_ROWS, max(least_rows, total // wanted))
        partitions: list[list[Piece]] = []
        filled = target
        for file in self.files:
            first_row, start = 0, 0
            while start < max(1, len(file.groups)):
                if filled >= target:
                    partitions.append([])
                    filled = 0
                stop, taken = start + 1, file.groups[start][1] if file.groups else file.rows
                while stop < len(file.groups) and filled + taken < target:
                    stop, taken = stop + 1, taken + file.groups[stop][1]
                partitions[-1].append(replace(file, groups=file.groups[start:stop], first_row=first_row))
                start, first_row, filled = stop, first_row + taken, filled + taken
        return partitions


@dataclass(frozen=True)
class Reading:
    """Some columns of a partition, which are read as they are iterated over."""

    pieces: list[Piece]
    columns: tuple[str, ...]
    batching: Batching
    labels: tuple[str, ...] = ()  # those that are known to be categories

    def __iter__(self) -> Iterator[Table]:
        tables = (
            table for piece in self.pieces for table in piece.read(self.columns, self.batching, self.labels)
        )
        return threads.ahead(tables) if threads.count() > 1 else tables
