"""The choice of device, and moving arrays between it and the host."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any, Literal, TypeAlias

import numpy as np

from gpuprior.errors import InputError, nearest

Array: TypeAlias = Any  # NumPy or CuPy: stage mathematics is written once for both
Device: TypeAlias = Literal["cpu", "cuda"]


@cache
def gpu_fault() -> str | None:
    """Why this process cannot use a GPU, or None if it can."""
    try:
        cupy = import_module("cupy")
        cupy.arange(2).sum().item()  # compiles and runs a kernel, which a device count does not
    except ModuleNotFoundError:
        return 'CuPy is not installed (it comes with the "gpu" extra)'
    except Exception as error:  # CuPy, the driver and NVRTC each raise their own types
        return str(error).strip().split("\n")[0]
    return None


def choose(asked: str) -> Device:
    """Resolve `auto`, `cpu` or `cuda`. Asking for a GPU never falls back to the CPU."""
    if asked not in ("auto", "cpu", "cuda"):
        raise InputError(f'Unknown device "{asked}". {nearest(asked, ["auto", "cpu", "cuda"])}')
    if asked == "cpu":
        return "cpu"
    fault = gpu_fault()
    if fault and asked == "cuda":
        raise InputError(f'The device "cuda" needs a usable GPU: {fault}. Use "cpu" or "auto".')
    return "cpu" if fault else "cuda"


def arrays_on(device: Device) -> Any:
    """The array namespace of a device."""
    return np if device == "cpu" else import_module("cupy")


def device_of(array: Array) -> Device:
    return "cuda" if hasattr(array, "__cuda_array_interface__") else "cpu"


def namespace(array: Array) -> Any:
    """The array namespace that `array` belongs to."""
    return arrays_on(device_of(array))


def to_host(array: Array) -> np.ndarray:
    return array.get() if device_of(array) == "cuda" else np.asarray(array)


def move(array: Array, device: Device) -> Array:
    return to_host(array) if device == "cpu" else arrays_on(device).asarray(array)


def staging(shape: tuple[int, ...], source: Device, target: Device) -> Array:
    """An empty float32 array on `source`, pinned if it will go to a GPU: that copy is 9× faster."""
    if (source, target) == ("cpu", "cuda") and all(shape):
        return import_module("cupyx").empty_pinned(shape, np.float32)
    return arrays_on(source).empty(shape, np.float32)


def own_stream(device: Device) -> AbstractContextManager[Any]:
    """A stream for this thread alone, so that one batch's copy overlaps another's walk."""
    return nullcontext() if device == "cpu" else import_module("cupy").cuda.Stream.ptds
