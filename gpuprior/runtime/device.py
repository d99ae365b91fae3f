"""The choice of device, and the few things that NumPy and CuPy cannot do through the same call."""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from importlib import import_module
from typing import Any, Literal

import numpy as np

from gpuprior.errors import InputError, nearest

type Array = Any  # NumPy or CuPy: stage mathematics is written once for both
type Device = Literal["cpu", "cuda"]

_in_use: ContextVar[int | None] = ContextVar("gpu", default=None)


@cache
def _gpu() -> Any:
    return import_module("gpuprior.runtime.gpu")


@cache
def gpu_fault() -> str | None:
    """Why this process cannot use a GPU, or None if it can."""
    try:
        cupy = import_module("cupy")
        if not cupy.cuda.runtime.getDeviceCount():
            return "there is no CUDA device"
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


@contextmanager
def _using(number: int) -> Iterator[None]:
    _gpu().keep_a_pool()
    token = _in_use.set(number)
    try:
        with arrays_on("cuda").cuda.Device(number):
            yield
    finally:
        _in_use.reset(token)


def using(device: Device, given: Array = None) -> AbstractContextManager[None]:
    """Work on the GPU that holds the `given` array, or else on this thread's current one."""
    if device_of(given) == "cuda" and hasattr(given, "device"):
        return _using(given.device.id)
    return nullcontext() if device == "cpu" else _using(current_gpu())


def current_gpu() -> int:
    return arrays_on("cuda").cuda.runtime.getDevice()


def on_this_gpu[R](work: Callable[..., R]) -> Callable[..., R]:
    """`work`, for another thread to do. Left alone, every new thread uses GPU 0."""
    number = _in_use.get()
    return work if number is None else _using(number)(work)


def rapids(name: str) -> Any:
    """Import cuDF or cuML."""
    module = import_module(name)
    _gpu().keep_a_pool()
    return module


def release_memory(device: Device) -> None:
    """Hand back what CuPy's pools hold unused, for a library that allocates apart from them."""
    if device == "cuda":
        _gpu().release()


def trim_heap() -> None:
    """Hand back what glibc holds unused. Each thread has a heap of its own, which no other can reuse."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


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


def all_to_host[K](arrays: Mapping[K, Array]) -> dict[K, Any]:
    """Many small results, for one wait. Those that are not on a GPU stay as they are."""
    remote = {key: array for key, array in arrays.items() if device_of(array) == "cuda"}
    return {
        **arrays,
        **dict(zip(remote, _gpu().download(list(remote.values())) if remote else (), strict=True)),
    }


def move(array: Array, device: Device) -> Array:
    if device == "cpu":
        return to_host(array)
    if isinstance(array, np.ndarray):
        return _gpu().upload(array)
    if array.device.id != current_gpu() and not array.flags.forc:
        with array.device:  # only contiguous memory crosses between GPUs
            array = array.copy()
    return arrays_on(device).asarray(array)


def staging(shape: tuple[int, ...], source: Device, target: Device) -> Array:
    """An empty float32 array on `source`, of the kind that is quickest to move to `target`."""
    if (source, target) == ("cpu", "cuda"):
        return _gpu().pinned(shape, np.float32)
    return arrays_on(source).empty(shape, np.float32)


def cast(array: Array, dtype: Any) -> Array:
    """`astype` without a needless copy, which on a GPU too keeps float32's subnormal numbers."""
    if device_of(array) == "cpu" or {array.dtype.type, dtype} != {np.float32, np.float64}:
        return array.astype(dtype, copy=False)
    convert = _gpu().narrow if dtype is np.float32 else _gpu().widen
    return convert(array, arrays_on("cuda").empty_like(array, dtype))


def histogram(places: Array, values: Array, bins: int) -> Array:
    """For each row of `values`, its sum in each bin. The same input always gives the same sums."""
    if device_of(places) == "cuda":
        stacked = values if device_of(values) == "cuda" else namespace(places).stack(values)
        return _gpu().histogram(places, cast(stacked, np.float64), bins)
    return np.array([np.bincount(places, own, bins) for own in values], np.float64)


def fused[R](function: Callable[..., R]) -> Callable[..., R]:
    """Make one GPU kernel of `function(xp, *arrays, **constants)`, which works element by element."""

    @cache
    def kernel(**constants: Any) -> Any:
        cupy = arrays_on("cuda")
        return cupy.fuse(kernel_name=function.__name__)(lambda *arrays: function(cupy, *arrays, **constants))

    @wraps(function)
    def call(*arrays: Array, **constants: Any) -> R:
        if device_of(arrays[0]) == "cpu":
            return function(np, *arrays, **constants)
        return kernel(**constants)(*arrays)

    return call


def own_stream(device: Device) -> AbstractContextManager[Any]:
    """A stream for this thread alone, so that one batch's copy overlaps another's walk."""
    return nullcontext() if device == "cpu" else import_module("cupy").cuda.Stream.ptds
