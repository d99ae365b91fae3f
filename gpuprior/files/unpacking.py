"""A text file's characters, from inside any compression."""

import codecs
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import TextIOWrapper
from typing import Any

import pyarrow as pa
from fsspec.compression import compr
from fsspec.utils import infer_compression

from gpuprior.errors import InputError, quoted
from gpuprior.files.location import Location

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_CONTAINERS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # how they start; some so named are only text


def compression_of(file: Location) -> str | None:
    return "zstd" if file.name.lower().endswith((".zst", ".zstd")) else infer_compression(file.name)


def not_text(where: object, encoding: str | None) -> str:
    return (
        f"{where} is not {encoding or 'utf-8'} text. "
        "If it is a CSV file, name its encoding, as in --encoding cp1252 or --encoding utf-16."
    )


def _only_member(file: Location, archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|(^|/)\.[^./][^/]*$", name)]
    if len(names) != 1:
        raise InputError(
            f"{file} must hold one CSV file, but holds {quoted(names) or 'none'}. "
            "Unpack it, and give the folder."
        )
    return names[0]


@contextmanager
def text(file: Location, encoding: str | None, newline: str | None = "") -> Iterator[TextIOWrapper]:
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding or "utf-8").name == "utf-8" else encoding
    except LookupError:
        raise InputError(f'Unknown --encoding "{encoding}".') from None
    try:
        with file.reporting("read"), ExitStack() as stack:
            yield stack.enter_context(TextIOWrapper(_bytes(file, stack), codec, newline=newline))
    except UnicodeError:
        raise InputError(not_text(file, encoding)) from None
    except (EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{file} is truncated or damaged: {error}") from None


def _bytes(file: Location, stack: ExitStack) -> Any:
    if file.name.lower().endswith(_WORKBOOKS) and file.fs.cat_file(file.path, 0, 4)[:4] in _CONTAINERS:
        raise InputError(f"{file} is an Excel or OpenDocument workbook. Save its sheet as CSV.")
    packed = stack.enter_context(file.fs.open(file.path, "rb"))
    match compression_of(file):
        case "zip":  # fsspec would open the first member, and ignore the rest
            archive = stack.enter_context(zipfile.ZipFile(packed))
            return archive.open(_only_member(file, archive))
        case "zstd":
            return pa.CompressedInputStream(packed, "zstd")
        case other:
            return compr[other](packed, mode="r")
