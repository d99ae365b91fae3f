"""What is installed, and what would run."""

import platform
import re
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec

import xgboost

import gpuprior
from gpuprior.errors import ResourceError
from gpuprior.forest import agreement, simd
from gpuprior.runtime import threads
from gpuprior.runtime.device import gpu_fault

_MODULES = (
    "xgboost",
    "numpy",
    "numba",
    "pyarrow",
    "duckdb",
    "sklearn",
    "dask",
    "cupy",
    "dask_cuda",
    "cudf",
    "cuml",
    "s3fs",
    "deltalake",
)


def _cuda_lines() -> list[str]:
    """The major versions of CUDA for which packages are installed."""
    names = " ".join(own.name or "" for own in metadata.distributions())
    return sorted(set(re.findall(r"[-_]cu(?:da)?(1\d)x?\b", names)))


def findings() -> Iterator[tuple[str, str]]:
    yield "gpuprior", gpuprior.__version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    providers = metadata.packages_distributions()
    for module in _MODULES:
        installed = [f"{name} {metadata.version(name)}" for name in dict.fromkeys(providers.get(module, []))]
        clash = ": these clash, so keep one" if len(installed) > 1 and module in ("xgboost", "cupy") else ""
        yield module, ", ".join(installed) + clash or "not installed"

    if len(lines := _cuda_lines()) > 1:
        yield "CUDA", f"packages for {' and '.join(lines)} are mixed, so install again in a new environment"

    fault = gpu_fault()
    if fault:
        yield "GPUs", f"none usable: {fault}"
    else:
        runtime = import_module("cupy").cuda.runtime
        yield (
            "GPUs",
            ", ".join(
                runtime.getDeviceProperties(at)["name"].decode() for at in range(runtime.getDeviceCount())
            ),
        )
    yield "device auto", "cpu, since no GPU is usable" if fault else "cuda"
    vectors = "AVX-512 permutes" if simd.CAN_PERMUTE else "scalar leaf lookups, for lack of AVX-512"
    yield (
        "kernels",
        f"bit-sliced Numba on {threads.cores()} threads, with {vectors}" if fault else "cupyx.jit",
    )
    yield (
        "training",
        "XGBoost is built " + ("with CUDA" if xgboost.build_info()["USE_CUDA"] else "for the CPU only"),
    )
    reason = "no GPU is usable" if fault else None if find_spec("cudf") else "cuDF is not installed"
    yield "Parquet reader", f"PyArrow, since {reason}" if reason else "cuDF"
    yield "CSV reader", "DuckDB"


def check_kernels() -> Iterator[str]:
    """A line for each GPU. A kernel that does not give the CPU's results is an error."""
    if gpu_fault():
        return
    cuda = import_module("cupy").cuda
    for number in range(cuda.runtime.getDeviceCount()):
        with cuda.Device(number):
            found = agreement.disagreements()
        if wrong := [f"{kernel} in {count:,} results" for kernel, count in found.items() if count]:
            raise ResourceError(
                f"GPU {number} differs from the CPU: {', '.join(wrong)}. "
                "Use --device cpu, and report this with the lines above."
            )
        yield f"GPU {number} gives the CPU's results in every kernel: {', '.join(found)}."
