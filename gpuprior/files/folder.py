"""A folder of Parquet parts that a later run can finish.

`_job.json` says what the parts are made from. Each part appears whole or not at all, and carries
that fingerprint and its own counts in its footer. `_SUCCESS` comes last.
"""

import fcntl
import json
import os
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

RECIPE, SUCCESS, SUMMARY, LOCK = "_job.json", "_SUCCESS", "_summary.json", "_lock"
_PART = re.compile(r"part-\d{6}\.parquet")


@dataclass(frozen=True)
class Folder:
    where: Location
    recipe: dict[str, str]  # a digest of each thing that the results depend on
    parts: int

    @property
    def fingerprint(self) -> str:
        return sha256(json.dumps(self.recipe, sort_keys=True).encode()).hexdigest()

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
        except (ValueError, TypeError):  # absent, or not ours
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

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other runs out, where the file system can. The lock dies with the process."""
        if not self.where.local:
            yield
            return
        with self.where.reporting("write"):
            os.makedirs(self.where.path, exist_ok=True)
            lock = open((self.where / LOCK).path, "ab")  # noqa: SIM115
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another run is writing to {self.where}. Wait for it, or choose another folder."
                ) from None
            except OSError:  # Lustre may have no locks; the fingerprints still keep runs apart
                pass
            yield

    @contextmanager
    def claimed(self, *, overwrite: bool) -> Iterator[None]:
        self.check_owned()
        with self._locked():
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
        with self.part(number).replacing() as file:
            with parquet_writer(file, schema) as writer:
                counts = fill(writer)
                writer.writer.add_key_value_metadata({"gpuprior": json.dumps([self.fingerprint, counts])})
            self._still_ours()
        return counts["rows"]

    @contextmanager
    def reading(self, number: int) -> Iterator[Any]:
        part = self.part(number)
        with part.fs.open(part.path) as file:
            yield pq.ParquetFile(file)

    def finished_parts(self) -> dict[int, dict[str, Any]]:
        """The counts of each part that is whole and belongs to this recipe."""
        names = set(self._names())

        def counts(number: int) -> dict[str, Any] | None:
            with suppress(pa.ArrowException, OSError, KeyError, TypeError), self.reading(number) as part:
                fingerprint, found = json.loads(part.metadata.metadata[b"gpuprior"])
                return (
                    found
                    if fingerprint == self.fingerprint and found["rows"] == part.metadata.num_rows
                    else None
                )
            return None

        numbers = [number for number in range(self.parts) if self.part(number).name in names]
        return {
            number: found
            for number, found in zip(numbers, threads.each(counts, numbers), strict=True)
            if found
        }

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
        with self.where.reporting("remove"):
            self.where.fs.rm(self.where.path, recursive=True)
