"""Which files a path, a folder, a glob or a URL stands for."""

import glob
import logging
import posixpath
import re
from contextlib import suppress
from typing import Any

from fsspec.utils import infer_compression

from gpuprior.errors import InputError, quoted
from gpuprior.files import lakes
from gpuprior.files.location import Location

log = logging.getLogger(__name__)

NOT_DATA = (".json", ".md", ".crc", ".toml", ".html", ".log", ".gpuprior")
EMPTY_ARCHIVE = 128  # bytes; nothing, compressed, is no larger
_HIDDEN = re.compile(r"(^|/)[_.][^=/]*(/|$)")
_WILD = re.compile(r"[*?\[]")

Entries = dict[str, dict[str, Any]]  # fsspec's facts about each file, by its path


def find(where: Location) -> dict[str, tuple[Location, dict[str, Any]]]:
    """The data files at a place, in order, by their paths below it."""
    with where.reporting("read"):
        if info := _lone_file(where):
            return {where.name: (where, info)}
        root, found, listed = (
            (where, where.fs.find(where.path, detail=True), [""]) if _is_folder(where) else _matches(where)
        )
        below = {
            name[len(root.path) :].lstrip("/"): where.fs.info(name) if info.get("islink") else info
            for name, info in found.items()
        }
    lakes.refuse_tables(root, list(below), listed)
    # Object stores have no folders, so tools leave empty objects to stand for them.
    folders = {name[: slash.start()] for name in below for slash in re.finditer("/", name)}
    names = {
        name
        for name in below.keys() - folders
        if name and not name.endswith(("/", "_$folder$")) and not _HIDDEN.search(name)
    }
    if others := sorted(name for name in names if name.lower().endswith(NOT_DATA)):
        log.info("Passed over as not data: %s.", quoted(others))
    names -= set(others)
    if not names:
        raise InputError(f"{where} matches no CSV or Parquet file.")
    empty = sorted(name for name in names if _is_empty(root / name, below[name]["size"]))
    if 0 < len(empty) < len(names):
        log.warning("Passed over as empty: %s.", quoted(empty))
        names -= set(empty)
    return {name: (root / name, below[name]) for name in sorted(names, key=_naturally)}


def _naturally(name: str) -> tuple[list[Any], str]:
    """part.2 comes before part.10."""
    return [int(run) if at % 2 else run for at, run in enumerate(re.split(r"(\d+)", name))], name


def _lone_file(where: Location) -> dict[str, Any] | None:
    if where.on_the_web and "*" not in where.public:
        return where.fs.info(where.path)
    with suppress(FileNotFoundError, NotADirectoryError):
        info = where.fs.info(where.path)
        if info["type"] == "file" and (info["size"] or not _is_folder(where)):
            return info
    return None


def _is_folder(where: Location) -> bool:
    if where.local or where.on_the_web:
        return where.fs.isdir(where.path)
    with suppress(FileNotFoundError):  # `isdir` is fooled by an empty object of the folder's name
        return any(name != where.path for name in where.fs.ls(where.path + "/", detail=False))
    return False


def _matches(where: Location) -> tuple[Location, Entries, list[str]]:
    """A glob's root, its files, and the folders that were listed whole.

    Leading folders that exist are taken as they are spelt, brackets and all.
    """
    if not _WILD.search(where.path):
        raise FileNotFoundError
    root, pattern = where.parent, where.name
    while _WILD.search(root.path) and not _is_folder(root):
        root, pattern = root.parent, f"{root.name}/{pattern}"
    found: Entries = {}
    listed = []
    for match, info in where.fs.glob(posixpath.join(glob.escape(root.path), pattern), detail=True).items():
        if info["type"] == "directory":
            listed.append(match[len(root.path) :].strip("/"))
        found |= where.fs.find(match, detail=True) if info["type"] == "directory" else {match: info}
    return root, found, listed


def _is_empty(file: Location, size: int | None) -> bool:
    if size is None or size > EMPTY_ARCHIVE or not infer_compression(file.name):
        return size == 0
    # What is wrong with a damaged one is for its reader to say.
    with suppress(Exception), file.fs.open(file.path, compression="infer") as content:
        return not content.read(1)
    return False
