"""A folder of Parquet parts that a later run can finish.

`_job.json` says what the parts are made from. Each part appears whole or not at all, and carries
checksums, and in its footer its counts, sealed with that recipe. `_SUCCESS` comes last.
"""

import io
import json
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from gpuprior.errors import InputError, quoted
from gpuprior.files.location import PENDING, Location
from gpuprior.files.writers import ParquetWriter, parquet_writer
from gpuprior.runtime import threads

log = logging.getLogger(__name__)

RECIPE, SUCCESS, SUMMARY, LOCK = "_job.json", "_SUCCESS", "_summary.json", "_lock"
_PART = re.compile(r"part-\d{6}\.parquet")


@dataclass(frozen=True)
class Folder:
    where: Location
    recipe: dict[str, str]  # a digest of each thing that the results depend on
    parts: int

    def _seal(self, counts: dict[str, Any]) -> str:
        return sha256(json.dumps([self.recipe, counts], sort_keys=True).encode()).hexdigest()

    def part(self, number: int) -> Location:
        return self.where / f"part-{number:06}.parquet"

    def _names(self) -> list[str]:
        with self.where.reporting("read"), suppress(FileNotFoundError):
            return [
                path.rstrip("/").rpartition("/")[2]
                for path in self.where.fs.ls(self.where.path, detail=False)
            ]
        return []

    def _recorded(self) -> dict[str, str] | None:
        try:
            return dict(json.loads((self.where / RECIPE).read()))
        except ValueError, TypeError:  # absent, or not ours
            return None

    def check_owned(self) -> list[str]:
        """Our files in the folder. Anyone else's are never touched, so they are an error."""
        if self.where.exists() and self.where.fs.isfile(self.where.path):
            raise InputError(
                f"{self.where} is a file. Output that does not end in .parquet or .csv is a folder."
            )
        names = [name for name in self._names() if name != LOCK and not name.startswith(".")]
        ours = [
            name
            for name in names
            if name.startswith(PENDING)
            or (RECIPE in names and (name in (RECIPE, SUCCESS, SUMMARY) or _PART.fullmatch(name)))
        ]
        if others := sorted(set(names) - set(ours)):
            raise InputError(
                f"{self.where} holds other files, such as {quoted(others, 3)}. Choose a new or empty folder."
            )
        return ours

    def begun(self) -> dict[str, str]:
        """The recipe of the run that left this folder unfinished, if it left any parts."""
        unfinished = not self.closed and any(map(_PART.fullmatch, self._names()))
        return (unfinished and self._recorded()) or {}

    @contextmanager
    def claimed(self, *, overwrite: bool) -> Iterator[None]:
        self.check_owned()
        with (self.where / LOCK).locked(self.where):
            names, recorded = self.check_owned(), self._recorded()
            parts = [name for name in names if _PART.fullmatch(name)]
            if parts and recorded != self.recipe and not overwrite:
                changed = [
                    what for what, digest in self.recipe.items() if (recorded or {}).get(what) != digest
                ]
                raise InputError(
                    f"{self.where} holds parts of a run with another {' and '.join(changed)}. "
                    "Pass --overwrite to replace them, or choose another folder."
                )
            if overwrite or recorded != self.recipe:
                for name in (SUCCESS, SUMMARY, *parts):
                    (self.where / name).remove()
                (self.where / RECIPE).write(json.dumps(self.recipe, indent=2).encode())
            yield

    def _still_ours(self) -> None:
        if self._recorded() != self.recipe:
            raise InputError(f"Another run has taken over {self.where}.")

    def write_part(self, number: int, schema: Any, fill: Callable[[ParquetWriter], dict[str, Any]]) -> int:
        """`fill` writes the rows and returns their counts. Returns how many rows there were."""
        with self.part(number).replacing(self._still_ours) as file, parquet_writer(file, schema) as writer:
            counts = fill(writer)
            writer.metadata["gpuprior"] = json.dumps([self._seal(counts), counts]).encode()
        return counts["rows"]

    @contextmanager
    def reading(self, number: int) -> Iterator[Any]:
        part = self.part(number)
        with part.reporting("read"), part.fs.open(part.path) as file:
            yield pq.ParquetFile(file, page_checksum_verification=True)

    def _each_part(self, read: Callable[[Any], Any]) -> dict[int, Any]:
        """What `read` makes of each part that is there, or None if it cannot be read."""

        def attempt(number: int) -> Any:
            with (
                suppress(pa.ArrowException, ValueError, LookupError, TypeError),
                self.reading(number) as part,
            ):
                return read(part)
            return None

        names = set(self._names())
        numbers = [number for number in range(self.parts) if self.part(number).name in names]
        return dict(zip(numbers, threads.each(attempt, numbers), strict=True))

    def _counts(self, part: Any) -> dict[str, Any] | None:
        seal, counts = json.loads(part.metadata.metadata[b"gpuprior"])
        return counts if seal == self._seal(counts) and counts["rows"] == part.metadata.num_rows else None

    def finished_parts(self) -> dict[int, dict[str, Any]]:
        """The counts of each part whose footer belongs to this recipe."""
        return {number: counts for number, counts in self._each_part(self._counts).items() if counts}

    def remove_damaged(self, schema: Any) -> None:
        """Read an earlier run's parts through, against their checksums."""
        with parquet_writer(empty := io.BytesIO(), schema):
            pass
        stored = pq.read_schema(empty)  # Parquet does not give every type back as it was

        def is_sound(part: Any) -> bool:
            counts = self._counts(part)
            rows = sum(map(len, part.iter_batches(use_threads=False)))
            return counts is not None and rows == counts["rows"] and part.schema_arrow == stored

        if damaged := [self.part(number) for number, sound in self._each_part(is_sound).items() if not sound]:
            log.warning("Damaged, and so to be scored again: %s.", quoted(part.name for part in damaged))
            for file in (self.where / SUCCESS, *damaged):
                file.remove()

    @property
    def closed(self) -> bool:
        return (self.where / SUCCESS).exists()

    def close(self) -> None:
        self._still_ours()
        for name in self._names() if self.where.local else ():  # left by killed runs; we hold the lock
            if name.startswith(PENDING):
                (self.where / name).remove()
        (self.where / SUCCESS).write(b"")

    def withdraw(self) -> None:
        """Remove an unfinished run's parts, which other programs would read as scores."""
        if not self.closed:
            self._still_ours()
            for name in filter(_PART.fullmatch, self._names()):
                (self.where / name).remove()

    def discard(self) -> None:
        for name in self._names():  # one by one, since `rm` would read brackets as a glob
            (self.where / name).remove()
        with suppress(OSError):  # an object store has no folder to remove
            self.where.fs.rmdir(self.where.path)
