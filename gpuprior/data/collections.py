"""Dask arrays and frames: as partitions to train on, and as lazy results."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import dask
import dask.array
import numpy as np

from gpuprior.data.frames import as_column, as_table, library_of
from gpuprior.data.table import Table
from gpuprior.errors import InputError

_PAIRING = "Take them all from one frame, after any filter, sort or repartition."


def _is_array(X: Any) -> bool:
    return isinstance(X, dask.array.Array)


def _by_rows(X: Any) -> Any:
    if X.ndim != 2:
        raise InputError(f"X must be rows by columns, but its shape is {X.shape}.")
    return X.rechunk({1: -1}) if _is_array(X) else X


def empty_like(X: Any) -> Any:
    """No rows, in the collection's own kind of partition."""
    if _is_array(X):
        return np.empty_like(dask.array.utils.meta_from_array(_by_rows(X)), shape=(0, X.shape[1]))
    from dask.dataframe.utils import make_meta

    return make_meta(_by_rows(X))


def _tables(block: Any, names: list[str], columns: list[Any], number: int) -> list[Table]:
    table = as_table(block, f"X, partition {number}")
    for name, column in zip(names, columns, strict=True):
        indexed = hasattr(block, "index") and hasattr(column, "index")
        if len(column) != len(block) or (indexed and not block.index.equals(column.index)):
            raise InputError(f"Partition {number} of X and of {name} do not hold the same rows. {_PAIRING}")
        table = table.with_column(name, as_column(column, name))
    return [replace(table, columns=list(table.columns))]


def _paired_frames(X: Any, extras: dict[str, Any]) -> list[Any]:
    """Rows pair by position. By index they would not, since `read_csv` repeats it in every partition."""

    def blocks(own: Any) -> list[Any]:
        if not _is_array(own) and own.known_divisions and X.known_divisions and own.divisions != X.divisions:
            own = own.repartition(divisions=X.divisions, force=True)
        if own.npartitions != X.npartitions:
            raise InputError(
                f"X has {X.npartitions} partitions, and y, sample_weight or groups has "
                f"{own.npartitions}. {_PAIRING}"
            )
        return list(own.to_delayed(optimize_graph=False))  # the optimiser would partition each in its own way

    each = zip(*map(blocks, (X, *extras.values())), strict=True)
    return [dask.delayed(_tables)(block, list(extras), own, at) for at, (block, *own) in enumerate(each)]


def delayed_tables(X: Any, extras: dict[str, Any]) -> list[Any]:
    """A delayed table for each partition of X, holding the extra columns too."""
    if any(library_of(column) != "dask" for column in extras.values()):
        raise InputError("X is a Dask collection, so y, sample_weight and groups must be as well.")
    X = _by_rows(X)
    if not _is_array(X):
        return _paired_frames(X, extras)
    columns = [
        column if _is_array(column) else column.to_dask_array(lengths=True) for column in extras.values()
    ]
    X, *columns = (own.compute_chunk_sizes() if np.isnan(own.shape[0]) else own for own in (X, *columns))
    if any(column.shape != X.shape[:1] for column in columns):
        raise InputError(f"X has {X.shape[0]:,} rows, but y, sample_weight or groups has another shape.")
    blocks = zip(
        X.to_delayed().ravel(),
        *(column.rechunk((X.chunks[0],)).to_delayed() for column in columns),
        strict=True,
    )
    return [dask.delayed(_tables)(block, list(extras), own, at) for at, (block, *own) in enumerate(blocks)]


def _call(block: Any, work: Callable[..., Any], *more: Any) -> Any:
    return work(block, *more)


def lazily(X: Any, work: Callable[[Any], Any]) -> Any:
    """`work` on each partition. A frame for frames; a Dask array for arrays."""
    sample = work(empty_like(X))
    shared = dask.delayed(work, traverse=False, pure=False)  # one task, so a model reaches each worker once
    if not _is_array(X) and hasattr(sample, "columns"):
        return X.map_partitions(_call, shared, meta=sample, enforce_metadata=False)
    return _assembled(X, [dask.delayed(_call)(block, shared) for block in _blocks(X)], sample)


def jointly(
    X: Any,
    begin: Callable[[Any], tuple[Any, Any]],
    settle: Callable[[list[Any]], list[Any]],
    finish: Callable[[Any, Any], Any],
) -> Any:
    """Like `lazily`, for work in two halves.

    `begin` gives what stays with a partition and what it sends. `settle` has an answer for each of those.
    """
    kept, sent = begin(empty_like(X))
    sample = finish(kept, settle([sent])[0])
    first, second, third = (dask.delayed(own, traverse=False, pure=False) for own in (begin, settle, finish))
    begun = [dask.delayed(_call, nout=2)(block, first) for block in _blocks(X)]
    answers = dask.delayed(_call)([own[1] for own in begun], second)
    made = [dask.delayed(_call)(own[0], third, answers[at]) for at, own in enumerate(begun)]
    if not _is_array(X) and hasattr(sample, "columns"):
        from dask import dataframe

        return dataframe.from_delayed(
            made, sample, X.divisions if X.known_divisions else None, verify_meta=False
        )
    return _assembled(X, made, sample)


def _blocks(X: Any) -> Any:
    return _by_rows(X).to_delayed().ravel() if _is_array(X) else X.to_delayed()


def _assembled(X: Any, made: list[Any], sample: Any) -> Any:
    if isinstance(sample, dict):
        return {name: _stacked(X, [own[name] for own in made], column) for name, column in sample.items()}
    if hasattr(sample, "to_pandas"):
        from dask import dataframe

        return dataframe.from_delayed([own.to_pandas() for own in made], meta=sample.to_pandas())
    return _stacked(X, made, sample)


def _stacked(X: Any, made: list[Any], sample: Any) -> Any:
    lengths = X.chunks[0] if _is_array(X) else [np.nan] * len(made)
    chunks = [
        dask.array.from_delayed(own, (rows, *sample.shape[1:]), meta=sample)
        for own, rows in zip(made, lengths, strict=True)
    ]
    return dask.array.concatenate(chunks, allow_unknown_chunksizes=True)
