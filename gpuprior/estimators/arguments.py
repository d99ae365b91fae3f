"""The arguments of `fit` and `evaluate`, as partitions of tables."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state

from gpuprior.data.frames import as_column, as_table, library_of, positional_names
from gpuprior.data.table import Table
from gpuprior.errors import InputError
from gpuprior.preparation import GROUP, TARGET, WEIGHT, Roles, Tables
from gpuprior.runtime.device import Device, device_of, to_host
from gpuprior.runtime.partitions import Partitions, Runner


@dataclass(frozen=True)
class Labelled:
    """X with its target, weights and groups as further columns, in memory or in Dask."""

    header: Table  # X's own columns; for Dask, with no rows
    roles: Roles
    runner: Runner
    items: list[Any]
    lazy: bool

    @classmethod
    def of(cls, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> "Labelled":
        if y is None:
            raise InputError("This estimator requires y to be passed, but the target y is None.")
        given = {TARGET: _flat(y), WEIGHT: sample_weight, GROUP: groups}
        extras = {name: column for name, column in given.items() if column is not None}
        roles = Roles(
            TARGET, weight=WEIGHT if WEIGHT in extras else None, group=GROUP if GROUP in extras else None
        )
        if library_of(X) == "dask":
            from gpuprior.data import collections
            from gpuprior.runtime import cluster

            return cls(
                _header(collections.empty_like(X)),
                roles,
                cluster.current(),
                collections.delayed_tables(X, extras),
                True,
            )
        table = header = _header(X)
        if not header.names:
            raise InputError(
                f"X has 0 feature(s) (shape=({len(header)}, 0)) while a minimum of 1 is required."
            )
        for name, column in extras.items():
            table = table.with_column(name, as_column(column, name))
        return cls(header, roles, Runner(), [[table]], False)

    def using(self, device: Device) -> AbstractContextManager[None]:
        """Work on the GPU that holds X. A cluster's workers have their own."""
        return nullcontext() if self.runner.remote else self.header.using(device)

    def tables(self, names: tuple[str, ...], *, resident: bool = True) -> Tables:
        """The partitions, with X's columns under the `names` by which the model or the roles know them."""
        names = (*names, *self.roles.labelling)
        parts: Tables = (
            self.runner.adopt(self.items, resident=resident) if self.lazy else Partitions(self.items)
        )
        return parts.map(lambda own: [table.renamed(names) for table in own])


def _header(X: Any) -> Table:
    """A frame whose columns are 0, 1, … trains as a bare array does."""
    table = as_table(X)
    return replace(table, named=table.named and table.names != positional_names(len(table.names)))


def _flat(y: Any) -> Any:
    if not hasattr(y, "__len__") or isinstance(y, list | tuple):
        y = np.asarray(y)
    if getattr(y, "shape", ())[1:] != (1,):
        return y
    warnings.warn(
        "A column-vector y was passed when a 1d array was expected.", DataConversionWarning, stacklevel=4
    )
    return (
        y[y.columns[0]]
        if hasattr(y, "iloc")
        else (y if library_of(y) == "dask" or device_of(y) == "cuda" else np.asarray(y))[:, 0]
    )


def seed_of(random_state: Any) -> Any:
    """An integer as it is; None or a generator gives a fresh one."""
    fresh = random_state is None or isinstance(random_state, np.random.RandomState)
    return int(check_random_state(random_state).randint(2**31)) if fresh else random_state


def column_names(given: Any, header: Table, what: str) -> list[str]:
    """Names, or positions, as the table's names."""
    if isinstance(given, str):
        raise InputError(f'{what} is a list of columns, as in ["{given}"].')
    by_place = dict(enumerate(header.names))
    return [
        str(name).strip() if str(name) in header.names else by_place.get(name, str(name).strip())
        for name in given
    ]


def lazy_or_now(X: Any, work: Callable[[Any], Any]) -> Any:
    if type(X) is np.ndarray or library_of(X) != "dask":
        return work(X)
    from gpuprior.data import collections

    return collections.lazily(X, work)


def on_host(values: Any) -> Any:
    """A column as scikit-learn's metrics take it."""
    if library_of(values) == "dask":
        values = values.compute()
    if library_of(values) == "cudf":
        return values.to_pandas()
    return to_host(values) if device_of(values) == "cuda" else values


class ScoredOnHost:
    """scikit-learn's `score`, which cannot read a GPU's arrays itself."""

    predict: Callable[[Any], Any]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of a classifier, or the R² of a regressor."""
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(on_host(y), on_host(self.predict(X)), sample_weight=on_host(sample_weight)))
