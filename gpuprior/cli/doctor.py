"""What is installed, and what would run."""

import platform
from collections.abc import Iterator
from importlib import import_module, metadata
from importlib.util import find_spec

import xgboost

import gpuprior
from gpuprior.forest import simd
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
)


def findings() -> Iterator[tuple[str, str]]:
    yield "gpuprior", gpuprior.__version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    providers = metadata.packages_distributions()
    for module in _MODULES:
        installed = [f"{name} {metadata.version(name)}" for name in dict.fromkeys(providers.get(module, []))]
        clash = ": these clash, so keep one" if len(installed) > 1 and module in ("xgboost", "cupy") else ""
        yield module, ", ".join(installed) + clash or "not installed"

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
