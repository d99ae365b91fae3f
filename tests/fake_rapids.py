"""The few calls that we make of cuDF, cuML and RMM, as their 26.10 source defines them.

They check our own lines around those calls, and say nothing of the libraries.
"""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa

from gpuprior.runtime.device import device_of, move


def _on_host(values):
    return (
        values.host if isinstance(values, Series) else values.get() if device_of(values) == "cuda" else values
    )


class Series:
    __module__ = "cudf"
    ndim = 1
    downloads = []  # noqa: RUF012  (the length of each series that came to the host)

    def __init__(self, values):
        self.host = pd.Series(_on_host(values))

    def __len__(self):
        return len(self.host)

    def __getitem__(self, rows):
        return Series(self.host.iloc[rows])

    @property
    def iloc(self):
        return self

    def astype(self, dtype):
        return Series(self.host.astype(dtype))

    def to_cupy(self, na_value):
        return move(self.host.to_numpy(na_value=na_value), "cuda")

    def to_arrow(self):
        Series.downloads.append(len(self))
        return pa.Array.from_pandas(self.host.astype("string") if self.host.dtype == object else self.host)

    def factorize(self):
        places, values = self.host.factorize()
        return move(places, "cuda"), Series(values)

    def take(self, places):
        return Series(self.host.take(_on_host(places)))

    def reset_index(self, drop):
        return Series(self.host.reset_index(drop=drop))


class DataFrame:
    __module__ = "cudf"
    ndim = 2

    def __init__(self, columns):
        self.host = pd.DataFrame({name: _on_host(own) for name, own in columns.items()})
        self.columns, self.index = self.host.columns, self.host.index

    def __len__(self):
        return len(self.host)

    def __getitem__(self, name):
        return Series(self.host[name])

    def items(self):
        return ((name, self[name]) for name in self.columns)

    def set_index(self, index):
        return DataFrame(self.host.set_axis(index))


def install(monkeypatch, name, **members):
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **members))


def install_rmm(monkeypatch, *, pooled):
    """What importing cuDF or cuML leaves behind. Returns the allocator that CuPy is given."""
    import cupy

    def rmm_cupy_allocator(size):
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    rmm_cupy_allocator.__module__ = "rmm.allocators.cupy"
    plain, pool = type("CudaMemoryResource", (), {}), type("PoolMemoryResource", (), {})
    resources = SimpleNamespace(
        CudaMemoryResource=plain, get_current_device_resource=pool if pooled else plain
    )
    install(monkeypatch, "rmm", mr=resources)
    cupy.cuda.set_allocator(rmm_cupy_allocator)
    return rmm_cupy_allocator
