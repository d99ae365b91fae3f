"""How Numba compiles the CPU's kernels, and where it keeps them."""

import zlib
from pathlib import Path
from typing import Any

from numba import njit

# Without reference counts an array argument costs nothing, and no such function can allocate.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy"}
_SOURCES = zlib.crc32(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))

inline = njit(forceinline=True, **_OPTIONS)


def kernel(function: Any) -> Any:
    """Compile once and keep the result on disk: beside the package, or else in the user's cache."""
    # Numba watches only the function's own file, and would keep stale code from the others.
    function.__qualname__ += f"_{_SOURCES:08x}"
    try:
        return njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # nowhere to write
        return njit(**_OPTIONS)(function)
