"""Callers' arrays and frames as tables, and results back in the caller's kind."""

import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa

from gpuprior.data.table import Table, check_names
from gpuprior.errors import InputError
from gpuprior.runtime.device import Array, device_of, namespace, to_host


def library_of(thing: Any) -> str:
    """The package that defines a thing's type, or the type that it extends."""
    return _library_of_type(type(thing))  # type: ignore[arg-type]


@lru_cache(64)
def _library_of_type(kind: type) -> str:
    packages = [own.__module__.partition(".")[0] for own in kind.__mro__]
    return next((name for name in packages if name in ("pandas", "cudf", "dask")), packages[0])


@lru_cache(16)
def positional_names(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def collected(X: Any) -> Any:
    """A lazy frame or an Arrow stream in memory, since it may give its rows only once. All else as it is."""
    if (library := library_of(X)) in ("numpy", "pandas", "cudf", "dask") or isinstance(X, pa.Table):
        return X
    if library == "polars":
        return X.collect() if hasattr(X, "collect") else X
    is_column = isinstance(X, pa.ChunkedArray) or hasattr(type(X), "dtype")
    return pa.table(X) if hasattr(X, "__arrow_c_stream__") and not is_column else X


def as_table(X: Any, source: str = "X") -> Table:
    X = collected(X)
    library = library_of(X)
    if library in ("pandas", "cudf") and X.ndim == 2:
        names = tuple(str(label).strip() for label in X.columns.tolist())
        table = Table(
            names, _columns(X, library), range(len(X)), source, "cuda" if library == "cudf" else "cpu"
        )
    elif isinstance(X, pa.Table) or (library == "polars" and hasattr(X, "columns")):
        arrow = _from_polars(X, source) if library == "polars" else X
        table = from_arrow(arrow, range(len(arrow)), source)
    else:
        array = _array(X, source)
        if array.ndim != 2:
            raise InputError(
                f"{source} must be rows by columns, but its shape is {array.shape}. "
                "Reshape your data with reshape(1, -1) for one row or reshape(-1, 1) for one column."
            )
        table = Table(
            positional_names(array.shape[1]),
            array.T,
            range(len(array)),
            source,
            device_of(array),
            named=False,
        )
    check_names(table.names, source)
    return table


def _columns(frame: Any, library: str) -> Any:
    if (
        library == "pandas"
        and set(frame.dtypes) in ({np.dtype("f4")}, {np.dtype("f8")})
        and len(frame) < 4096
    ):
        return frame.to_numpy().T  # making a series of each column would take longer than scoring
    return [column for _, column in frame.items()]


def _from_polars(frame: Any, source: str) -> Any:
    try:
        return frame.to_arrow()
    except pa.ArrowException:
        wide = [f'column "{name}" holds {kind}' for name, kind in frame.schema.items() if "128" in str(kind)]
        if not wide:
            raise
        raise InputError(f"{source}: {wide[0]}, which Arrow cannot. Cast it to Int64 or String.") from None


def from_arrow(arrow: Any, positions: Any, source: str, **rest: Any) -> Table:
    return Table(tuple(name.strip() for name in arrow.schema.names), arrow.columns, positions, source, **rest)


def _array(values: Any, source: str) -> Array:
    if device_of(values) == "cuda":
        return values if library_of(values) == "cupy" else import_module("cupy").asarray(values)
    if "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(values):
        raise InputError(
            f"{source} is sparse, where an absent entry could be zero or missing. Pass a dense array that "
            "says which. To XGBoost it is missing: write NaN there, or import the booster with missing=0."
        )
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float if values.dtype.kind in "fiub" else object), np.nan)
    array = np.asarray(values)
    if array.dtype.kind == "c":
        raise InputError(f"Complex data not supported, as in {source}.")
    if array.dtype.kind == "U" and isinstance(values, list):  # NumPy would spell the numbers too
        return np.array(values, object)
    return array


def as_column(values: Any, source: str) -> Any:
    """A target, weights or groups as something that a table can hold."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if library_of(values) in ("pandas", "cudf") and values.ndim == 1:
        return values
    if library_of(values) == "polars" and hasattr(values, "dtype"):
        return values.to_arrow()
    array = _array(values, source)
    if array.ndim != 1:
        raise InputError(f"{source} should be a 1d array, but its shape is {array.shape}.")
    return array


def labels_like(X: Any, labels: Sequence[Any] | np.ndarray, places: Array) -> Any:
    """Each row's label, on the side where X lives. CuPy holds no text, so that comes to the host."""
    known = np.asarray(labels)
    if device_of(places) == "cuda" and known.dtype.kind in "biuf":
        return namespace(places).asarray(known)[places]
    if library_of(X) == "cudf":
        return import_module("cudf").Series(known.tolist()).take(places).reset_index(drop=True)
    return known[to_host(places)]


def to_arrow(columns: dict[str, Array], labels: Mapping[str, Sequence[Any]], *, coded: bool = False) -> Any:
    """A column that is named in `labels` holds places among them. Beside a null label, its effect is null."""
    arrays = {name: to_host(column) for name, column in columns.items()}
    arrays |= {
        name: pa.array(own, from_pandas=True)
        for name, own in arrays.items()
        if name.removesuffix("_effect") in labels.keys() - {name}
    }
    spelt = _coded if coded else lambda places, own: pa.array(own).take(places)
    return pa.table(arrays | {name: spelt(arrays[name], own) for name, own in labels.items()})


def _coded(places: np.ndarray, labels: Sequence[Any]) -> Any:
    """Text as a dictionary, which a writer then need not find again."""
    known = pa.array(labels)
    if not pa.types.is_string(known.type):
        return known.take(places)
    nulls = places == len(known) - 1 if known.null_count else None
    return pa.DictionaryArray.from_arrays(pa.array(places, mask=nulls), known.drop_null(), safe=False)


def frame_like(X: Any, columns: dict[str, Array], labels: Mapping[str, Sequence[Any]]) -> Any:
    """Results as the caller's kind of frame. For CuPy, text stays as its places, but for reasons."""
    library = library_of(X)
    if library == "cudf":
        named = {name: labels_like(X, own, columns[name]) for name, own in labels.items()}
        return import_module("cudf").DataFrame(columns | named).set_index(X.index)
    if device_of(X) == "cuda":
        return columns | {
            name: labels_like(X, own, columns[name])
            for name, own in labels.items()
            if not isinstance(own[0], str) or own[-1] is None
        }
    arrow = to_arrow(columns, labels)
    if library == "pandas":
        return arrow.to_pandas().set_axis(X.index)
    if library == "polars":
        return import_module("narwhals").from_arrow(arrow, backend="polars").to_native()
    return arrow
