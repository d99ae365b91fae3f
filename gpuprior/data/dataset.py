"""Labelled rows, wherever they are: what training and evaluation are given."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from gpuprior.data.batches import Batching
from gpuprior.data.table import Table
from gpuprior.runtime.partitions import Partitions

Rename = Callable[[tuple[str, ...], str], tuple[str, ...]]  # given a table's names, and what to call it
Tables = Partitions[list[Table]]

# Python callers pass these apart from X. They join its table under names that it will not have.
TARGET, WEIGHT, GROUP = "(y)", "(sample_weight)", "(groups)"


class Labelling(NamedTuple):
    """The columns that only training and evaluation have."""

    target: str
    weight: str | None = None
    group: str | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self if name is not None)


class Dataset(Protocol):
    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def names(self) -> tuple[str, ...]:
        """All its columns."""

    @property
    def named(self) -> bool:
        """False for a bare array, whose columns are known by position."""

    @property
    def labelling(self) -> Labelling: ...

    @property
    def sampled(self) -> bool | None:
        """Whether it kept only the model's `negative_rate` of the negatives, if the user has said."""

    def resident(self, rename: Rename, columns: tuple[str, ...]) -> Tables:
        """At least these columns, each partition held in memory in one place."""

    def streamed(
        self, rename: Rename, columns: tuple[str, ...], batching: Batching, labels: tuple[str, ...] = ()
    ) -> Partitions[Iterable[Table]]:
        """The same for a single pass, which need not hold them. `labels` are known to be categories."""
