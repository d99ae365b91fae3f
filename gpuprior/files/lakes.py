"""Tables with a commit log. Their folders keep files that are no longer, or not yet, part of them."""

import os
import posixpath
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from gpuprior.errors import InputError, quoted
from gpuprior.files.location import Location
from gpuprior.runtime import threads

DELTA, DELTA_LOG = "a Delta table", "_delta_log"
# Under these, a file's rows are still the table's rows as they stand.
DELTA_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}

# Each kind: the folder that holds its log, if it has one, and a path in the table that gives it away.
_KINDS = {
    DELTA: (DELTA_LOG, rf"{DELTA_LOG}/"),
    "an Iceberg table": ("metadata", r"metadata/(v\d+|\d+-[\w-]+)(\.gz)?\.metadata\.json"),
    "a Hudi table": (".hoodie", r"\.hoodie/"),
    "a Paimon table": ("snapshot", r"snapshot/snapshot-\d+$"),
    "a Spark streaming sink": ("_spark_metadata", r"_spark_metadata/"),
    "a Hive ACID table": (None, r"(base_\d{7}|(delete_)?delta_\d{7}_\d{7}(_\d+)?)(_v\d+)?/"),
    "a DuckLake table": (None, r"ducklake-[\da-f-]{36}[^/]*\.parquet$"),
}
_TRANSACTION = re.compile(r"(.*)/part-\d+-tid-(\d+)-")


@dataclass(frozen=True)
class Snapshot:
    """One version of a Delta table."""

    version: int
    schema: Any
    files: list[tuple[Location, dict[str, Any]]]  # oldest first, each with its partition's values


def is_delta(where: Location) -> bool:
    return bool(_log(where, DELTA_LOG))


def snapshot(where: Location, version: int | None = None) -> Snapshot:
    """That version of the table, or else its latest."""
    try:
        import deltalake
    except ImportError:
        raise InputError(f'{where} is a Delta table, which needs the "delta" extra.') from None
    try:
        table = deltalake.DeltaTable(where.url, version)
        features = set(table.protocol().reader_features or ()) - DELTA_FEATURES
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("columnMapping")
        added = [] if features else pa.table(table.get_add_actions(flatten=False)).to_pylist()
        schema = pa.schema(table.schema().to_arrow())
    except Exception as error:  # many of its errors are plain ones
        raise InputError(f"Cannot read the Delta table {where}: {where.reason(error)}.") from None
    if features:
        raise InputError(
            f"The Delta table {where} uses {quoted(sorted(features))}, which gpuprior does not read. "
            "Drop that feature from the table, or export the table as plain Parquet."
        )
    if not added:
        raise InputError(f"The Delta table {where} is empty at version {table.version()}.")

    def place(path: str) -> Location:  # a shallow clone's files lie elsewhere
        return Location.of(unquote(path)) if re.match(r"\w+:/|/", path) else where / unquote(path)

    added.sort(key=lambda file: (file["modification_time"], file["path"]))
    return Snapshot(
        table.version(), schema, [(place(own["path"]), own.get("partition") or {}) for own in added]
    )


def refuse_tables(root: Location, paths: list[str], listed: list[str]) -> None:
    """Refuse to read files of such a table as plain files.

    `paths` were found below `root`, and include all that is in the `listed` folders. Any other
    folder above one of them has to be looked into.
    """
    top = Location(os.path.realpath(root.url)) if root.local else root
    whole = tuple(f"{own}/" if own else "" for own in listed)
    above = {posixpath.dirname(path) for path in paths if not path.startswith(whole)}
    above |= {posixpath.dirname(own) for own in listed if own}
    folders = {folder for own in above for folder in _and_parents(top / own if own else top)}
    folders |= set(_and_parents(top)[1:])
    logs = [(folder, log) for folder in folders for log, _ in _KINDS.values() if log]
    known = [posixpath.join(top.public, path) for path in paths]
    known += [path for found in threads.each(lambda own: _log(*own), logs) for path in found]
    for kind, (_, sign) in _KINDS.items():
        for found in filter(None, map(re.compile(f"/{sign}").search, known)):
            table = Location(found.string[: found.start()])
            advice = (
                "Give that folder itself as the input." if kind == DELTA else "Export it as plain Parquet."
            )
            raise InputError(
                f"{table} is {kind}, and only its commit log knows which of its files count. {advice}"
            )
    # Databricks commits plain Parquet through a log too, and removes overwritten files only later.
    writes = {found.groups() for found in map(_TRANSACTION.match, known) if found}
    for folder, count in Counter(folder for folder, _ in writes).items():
        if count > 1:
            raise InputError(
                f"{Location(folder)} holds files of {count} Databricks transactions, and only its commit log "
                "knows which of them count. Write it to a new folder, or as a Delta table."
            )


def _and_parents(folder: Location) -> list[Location]:
    last = folder.parent == folder or not (folder.local or "://" in folder.parent.url)
    return [folder, *([] if last else _and_parents(folder.parent))]


def _log(folder: Location, name: str) -> list[str]:
    """The paths in a log. A folder above the input may well be closed to us."""
    log = folder / name
    with suppress(InputError), log.reporting("read"):
        entries = [] if log.on_the_web else log.fs.ls(log.path, detail=False)
        return [f"{log.public}/{posixpath.basename(entry)}" for entry in entries]
    return []
