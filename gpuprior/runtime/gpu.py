"""What CuPy must do in its own way to match NumPy. Only `device.py` and the kernels import this."""

import sys
from collections.abc import Sequence
from typing import Any

import cupy as cp
import cupyx
import numpy as np
from cupy._core import create_ufunc  # a ufunc is the one way to call an intrinsic from `cupyx.jit`

MOST_PINNED = 1 << 27  # bytes. CuPy's pool keeps pinned memory, so only batches may use it

bits_of = create_ufunc("bits_of", ("f->i",), "out0 = __float_as_int(in0)")
float_of = create_ufunc("float_of", ("i->f",), "out0 = __int_as_float(in0)")
# Halves cut from an int64 would be compared in 64 bits, which takes four instructions for one.
high_half = create_ufunc("high_half", ("d->i",), "out0 = __double2hiint(in0)")
low_half = create_ufunc("low_half", ("d->i",), "out0 = __double2loint(in0)")

# CuPy's own conversions flush subnormals. Those are whole multiples of 2**-149.
narrow = cp.ElementwiseKernel(
    "float64 x",
    "float32 y",
    "y = fabs(x) < 0x1p-126 ? __int_as_float(int(rint(fabs(x) * 0x1p149)) | (x < 0) << 31) : float(x)",
    "narrow",
)
widen = cp.ElementwiseKernel(
    "float32 x",
    "float64 y",
    """int bits = __float_as_int(x), magnitude = bits & 0x7fffffff;
    y = magnitude < 1 << 23 ? (bits < 0 ? -magnitude : magnitude) * 0x1p-149 : double(x)""",
    "widen",
)

# A unit of 2**-61 of the sum of magnitudes keeps every partial sum within int64.
_add_in_fixed_point = cp.ElementwiseKernel(
    "P place, int64 first, float64 value, float64 magnitude",
    "raw uint64 sums",
    "if (value != 0) atomicAdd(&sums[first + place], (unsigned long long)llrint(value / magnitude * 0x1p61))",
    "add_in_fixed_point",
)
_from_fixed_point = cp.ElementwiseKernel(
    "int64 sum, float64 magnitude", "float64 y", "y = sum * 0x1p-61 * magnitude", "from_fixed_point"
)


def histogram(places: Any, values: Any, bins: int) -> Any:
    """In fixed point, since CuPy's `bincount` adds floats in whatever order its threads arrive."""
    sums = cp.zeros((len(values), bins), np.uint64)
    magnitude = abs(values).sum(axis=1, keepdims=True)
    _add_in_fixed_point(places, cp.arange(0, sums.size, bins)[:, None], values, magnitude, sums)
    return _from_fixed_point(sums.view(np.int64), magnitude)


def pinned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty host array, pinned if it is of a batch's size: copies of those are 9× faster."""
    fits = 0 < np.prod(shape) * np.dtype(dtype).itemsize <= MOST_PINNED
    return cupyx.empty_pinned(shape, dtype) if fits else np.empty(shape, dtype)


def upload(array: np.ndarray) -> Any:
    if array.nbytes <= MOST_PINNED:
        return cp.asarray(array)  # this goes through a pinned copy
    out = cp.empty(array.shape, array.dtype, "F" if array.flags.f_contiguous else "C")
    out.set(array)
    return out


def download(arrays: Sequence[Any]) -> list[np.ndarray]:
    copies = [array.get(out=pinned(array.shape, array.dtype), blocking=False) for array in arrays]
    cp.cuda.get_current_stream().synchronize()
    return [copy.copy() for copy in copies]


def release() -> None:
    cp.get_default_memory_pool().free_all_blocks()
    cp.get_default_pinned_memory_pool().free_all_blocks()


def keep_a_pool() -> None:
    """Importing cuDF or cuML hands CuPy to RMM, which has no pool unless the user gave it one."""
    rmm = sys.modules.get("rmm")
    if (
        rmm
        and getattr(cp.cuda.get_allocator(), "__module__", None) == "rmm.allocators.cupy"
        and type(rmm.mr.get_current_device_resource()) is rmm.mr.CudaMemoryResource
    ):
        cp.cuda.set_allocator(cp.get_default_memory_pool().malloc)
