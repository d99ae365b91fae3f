"""How Numba compiles the CPU's kernels, and where it keeps them."""

import os
import pickle
import uuid
import zlib
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
from numba import njit
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

# Without reference counts an array argument costs nothing, and no such function can allocate.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy"}

inline = njit(forceinline=True, **_OPTIONS)


class _CheckedFiles:
    """A file for each signature and CPU, with a checksum. Any fault costs only a compilation.

    Numba's own files have none, and damaged code aborts the process. They are numbered through an
    index, so two processes can leave one's code under the other's signature or CPU.
    """

    def __init__(self, stem: str) -> None:
        self._stem = stem

    def _path(self, key: Any) -> Path:
        return Path(f"{self._stem}.{sha256(repr((numba.__version__, key)).encode()).hexdigest()[:32]}.nbc")

    def load(self, key: Any) -> Any:
        path = self._path(key)
        with suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == sha256(path.name.encode() + stored[32:]).digest():
                return pickle.loads(stored[32:])
        return None

    def save(self, key: Any, compiled: Any) -> None:
        path, content = self._path(key), dumps(compiled)
        pending = path.with_name(f"{uuid.uuid4().hex}.tmp")
        try:
            pending.write_bytes(sha256(path.name.encode() + content).digest() + content)
            pending.replace(path)
        finally:
            pending.unlink(missing_ok=True)


class _Cache(FunctionCache):
    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file = _CheckedFiles(os.path.join(self.cache_path, self._impl.filename_base))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all that it can compile, and SciPy, which takes longer than most runs."""
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, compiled)


@cache
def sources_in(folder: Path) -> int:
    """A checksum of that folder's code and of this one's: all that a kernel there may call."""
    files = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return zlib.crc32(b"".join(path.read_bytes() for path in files))


def kernel(function: Any) -> Any:
    """Compile once and keep the result on disk: beside the package, or else in the user's cache."""
    # Numba watches only the function's own bytecode, and would keep stale code from elsewhere.
    function.__qualname__ += f"_{sources_in(Path(function.__code__.co_filename).parent):08x}"
    dispatcher = njit(**_OPTIONS)(function)
    with suppress(RuntimeError, OSError):  # nowhere to write
        dispatcher._cache = _Cache(function)
    return dispatcher
