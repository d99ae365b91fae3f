"""The arguments of `fit` and `evaluate`, as a dataset."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state

from gpuprior.data.batches import Batching
from gpuprior.data.dataset import GROUP, TARGET, WEIGHT, Labelling, Rename, Tables
from gpuprior.data.frames import as_column, as_table, collected, library_of, positional_names
from gpuprior.data.schema import Schema
from gpuprior.data.table import Table
from gpuprior.errors import InputError
from gpuprior.runtime.device import Device, device_of, to_host, using
from gpuprior.runtime.partitions import Partitions, Runner

AGAINST = "(against)"


@dataclass(frozen=True)
class Arguments:
    """X with its target, weights and groups as further columns, in memory or in Dask."""

    header: Table  # X's own columns; for Dask, with no rows
    apart: tuple[str, ...]  # the names under which the other arguments join them
    labelling: Labelling
    runner: Runner
    items: list[Any]
    lazy: bool
    sampled: bool | None = None
    name: str = "X"

    @classmethod
    def of(
        cls, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, against: Any = None
    ) -> Arguments:
        if y is None:
            raise InputError("This estimator requires y to be passed, but the target y is None.")
        given = {TARGET: _flat(y), WEIGHT: sample_weight, GROUP: groups, AGAINST: against}
        extras = {name: column for name, column in given.items() if column is not None}
        labelling = Labelling(TARGET, *(name if name in extras else None for name in (WEIGHT, GROUP)))
        if library_of(X) == "dask":
            from gpuprior.data import collections
            from gpuprior.runtime import cluster

            return cls(
                _header(collections.empty_like(X)),
                tuple(extras),
                labelling,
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
        return cls(header, tuple(extras), labelling, Runner(), [[table]], False)

    def using(self, device: Device) -> AbstractContextManager[None]:
        """Work on the GPU that holds X. A cluster's workers have their own."""
        return nullcontext() if self.runner.remote else self.header.using(device)

    @property
    def names(self) -> tuple[str, ...]:
        return *self.header.names, *self.apart

    @property
    def named(self) -> bool:
        return self.header.named

    def _tables(self, rename: Rename, *, resident: bool) -> Partitions[Any]:
        names = rename(self.names, self.name)
        parts = self.runner.adopt(self.items, resident=resident) if self.lazy else Partitions(self.items)
        return parts.map(lambda own: [table.renamed(names) for table in own])

    def resident(self, rename: Rename = lambda names, _: names, columns: tuple[str, ...] = ()) -> Tables:
        wanted = set(columns)
        return self._tables(rename, resident=True).map(lambda own: [table.converted(wanted) for table in own])

    def streamed(
        self, rename: Rename, columns: tuple[str, ...], batching: Batching, labels: tuple[str, ...] = ()
    ) -> Partitions[Iterable[Table]]:
        return self._tables(rename, resident=False)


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
    """`work` on X, or lazily on each of its partitions."""
    if (library := library_of(X)) in ("numpy", "pandas"):
        return work(X)
    if library != "dask":
        X = collected(X)
        with using("cpu", X):
            return work(X)
    from gpuprior.data import collections

    return collections.lazily(X, work)


def names_in(X: Any) -> tuple[str, ...]:
    if library_of(X) == "dask":
        from gpuprior.data import collections

        X = collections.empty_like(X)
    return as_table(X).names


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
        """The accuracy of a classifier, or the R² of a regressor.

        Parameters
        ----------
        X : array, frame or Dask collection
        y : array of shape (rows,)
        sample_weight : array of shape (rows,), optional

        Returns
        -------
        float
        """
        metric = accuracy_score if is_classifier(self) else r2_score
        return float(metric(on_host(y), on_host(self.predict(X)), sample_weight=on_host(sample_weight)))


def names_out(schema: Schema, input_features: Any) -> list[str]:
    """The schema's features, under the names that a pipeline's earlier steps give the inputs."""
    if input_features is None:
        return list(schema.names)
    if len(input_features) != len(schema.inputs):
        raise InputError(f"input_features should have length equal to the {len(schema.inputs)} columns of X.")
    spelt = dict(zip(schema.inputs, input_features, strict=True))
    return [spelt[name] for name in schema.names]
