"""Opening a model file, whichever library wrote it."""

import re
from importlib import import_module
from typing import TYPE_CHECKING

from gpuprior.errors import InputError
from gpuprior.files.location import Location
from gpuprior.model import archive
from gpuprior.model.fitted import Model

if TYPE_CHECKING:
    from gpuprior.exchange.foreign import Told

HEAD = 512  # bytes
_LIBRARIES = {rb"(\xef\xbb\xbf)?tree\r?\n": "lightgbm", rb"(\xef\xbb\xbf)?\s*\{": "xgboost"}
_UNREADABLE = {
    rb"\x80[\x02-\x05]": (
        "is a pickle, which runs code when it is opened. "
        "If you trust it, load it in Python and pass it to from_xgboost, from_lightgbm or from_sklearn"
    ),
    rb"(?s)(?!PK).{100,}\0(gbtree|dart|gblinear)": (
        "is in XGBoost's old binary format. Load it in XGBoost 3.0 or older, and save it as .json or .ubj"
    ),
}


def library_of(where: Location) -> str | None:
    """Which other library's file this is, going by its first bytes."""
    with where.reporting("read"), where.fs.open(where.path, "rb") as file:
        head = file.read(HEAD)
    if library := next((name for start, name in _LIBRARIES.items() if re.match(start, head)), None):
        return library
    for start, reason in _UNREADABLE.items():
        if re.match(start, head):
            raise InputError(f"{where} {reason}.")
    return None


def import_file(where: Location, told: Told, expected: str | None = None) -> Model:
    library = library_of(where)
    if library is None or expected not in (None, library):
        names = {"xgboost": "an XGBoost", "lightgbm": "a LightGBM", None: "an XGBoost or LightGBM"}
        raise InputError(f"{where} is not {names[expected]} model, as save_model writes one.")
    content = where.read()
    try:
        return import_module(f"gpuprior.exchange.{library}_in").from_bytes(content, told)
    except InputError as fault:
        raise InputError(f"{where}: {fault}") from None


def open_model(where: Location) -> Model:
    """Ours, or another library's as it stands."""
    if library_of(where) is None:
        return archive.load(where)
    from gpuprior.exchange.foreign import Told

    return import_file(where, Told())
