"""The seam between the method and where it runs.

Every fit is "compute on a partition, then merge". Here that runs on this process's threads;
`cluster.py` runs the same calls on Dask. Data in memory is the case of one partition.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from gpuprior.runtime import device, threads
from gpuprior.runtime.device import Device

TIMEOUT = 60.0  # seconds for which a cluster's scheduler or a worker may be silent


def merge(a: Any, b: Any) -> Any:
    """`a + b`, with tuples added member by member."""
    return tuple(map(merge, a, b, strict=True)) if type(a) is tuple else a + b


class Partitions[T]:
    """Data in pieces. `map` leaves its results where they are; the others bring them back."""

    remote = False  # whether they are in other processes

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = list(items)

    def __len__(self) -> int:
        return len(self._items)

    def map[R](self, work: Callable[..., R], *each: Sequence[Any]) -> Partitions[R]:
        """Apply `work` to every partition, with that partition's entry of each extra sequence."""
        return Partitions(threads.each(lambda args: work(*args), list(zip(self._items, *each, strict=True))))

    def results[R](self, work: Callable[[T], R]) -> Iterator[R]:
        """The results in order, each as soon as it is ready."""
        return map(work, self._items) if len(self) == 1 else threads.stream(work, self._items)

    def sum[R](self, work: Callable[[T], R]) -> R:
        return reduce(merge, self.results(work))

    def only(self, kept: Sequence[Any]) -> Partitions[T]:
        return Partitions([item for item, keep in zip(self._items, kept, strict=True) if keep])

    def joined(self, other: Partitions[T]) -> Partitions[T]:
        return Partitions(self._items + other._items)

    def paired[R](self, other: Partitions[R]) -> Partitions[tuple[T, R]]:
        """Each partition with its like in `other`, which was mapped from the same ones."""
        return self.map(lambda *pair: pair, other._items)

    def pooled(self) -> Partitions[list[T]]:
        """One partition that lists them all, for a library that cannot work in pieces."""
        return Partitions([self._items])

    def in_step[R](self, work: Callable[[list[T]], R], anchors: Sequence[Any] | None = None) -> R:
        """Give each process all its partitions at once, with XGBoost's collective calls between them.

        All must give the same result. A process with none of the `anchors` passes its partitions on.
        """
        return threads.afresh(lambda: work(self._items))


class Runner:
    """This process."""

    workers = 1
    remote = False

    def __str__(self) -> str:
        return f"{threads.count()} thread{'s' * (threads.count() > 1)}"

    def device(self, asked: str) -> Device:
        return device.choose(asked)

    def distribute[T](self, items: Sequence[T], *, resident: bool = False) -> Partitions[T]:
        """Share out items. What is made from `resident` ones stays on one worker between steps."""
        return Partitions(items)

    def adopt(self, delayed: Sequence[Any], *, resident: bool = False) -> Partitions[Any]:
        """The values of Dask's delayed objects."""
        return Partitions(delayed).map(lambda own: own.compute(scheduler="synchronous"))

    def retrying[R](self, attempt: Callable[[], R]) -> R:
        """Make an attempt on resident partitions, afresh if a worker is lost."""
        return attempt()
