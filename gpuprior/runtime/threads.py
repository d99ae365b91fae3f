"""This process's threads. Work started from a pool thread shares that thread's allowance."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from pathlib import Path
from threading import Event

from gpuprior.runtime.device import on_this_gpu

_allowed: ContextVar[int | None] = ContextVar("threads", default=None)
_stop: ContextVar[Event | None] = ContextVar("stop", default=None)


@cache
def cores() -> int:
    """The cores that this process may use: OMP_NUM_THREADS, or what its affinity and quota allow."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked == "1" and "distributed.nanny" in sys.modules and "MALLOC_TRIM_THRESHOLD_" in os.environ:
        # Starting Dask's workers leaves their settings, these two among them, in our environment.
        import psutil

        asked = psutil.Process().environ().get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked):
        return int(asked)
    return min([os.process_cpu_count() or 1, *quotas(Path("/"))])


def quotas(root: Path) -> Iterator[int]:
    """The CPU quotas of this process's control group and of those above it, in whole cores."""
    groups: list[str] = []
    with suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in groups):
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)  # version 1 or 2
        group = Path(path.lstrip("/"))
        for own in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                folder = root / "sys/fs/cgroup" / controllers / own
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def count() -> int:
    """How many threads the calling code may keep busy."""
    return _allowed.get() or cores()


@contextmanager
def limit(threads: int | None) -> Iterator[None]:
    """Allow that many threads within the block. As with `n_jobs`, -1 is all and -2 all but one."""
    token = _allowed.set(max(1, cores() + 1 + threads) if threads and threads < 0 else threads or count())
    try:
        yield
    finally:
        _allowed.reset(token)


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    # Keyed by process because a forked child inherits the pool without its threads.
    return ThreadPoolExecutor(threads, "gpuprior", initializer=_allowed.set, initargs=(1,))


def stream[T, R](work: Callable[[T], R], items: Iterable[T]) -> Generator[R]:
    """Yield `work(item)` in order, with only a few items in memory at a time."""
    threads = count()
    if threads == 1:
        yield from map(work, items)
        return
    pool, work = _pool(threads, os.getpid()), on_this_gpu(work)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def each[T, R](work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return `work(item)` for every item. A lone item keeps all the threads for itself."""
    return [work(items[0])] if len(items) == 1 else list(stream(work, items))


def ahead[T](items: Iterator[T]) -> Iterator[T]:
    """Fetch each next item in the background while the caller uses this one."""
    fetch = partial(copy_context().run, on_this_gpu(next))  # the context holds the allowance
    with ThreadPoolExecutor(1) as fetcher:
        coming = fetcher.submit(fetch, items, None)
        while (item := coming.result()) is not None:
            coming = fetcher.submit(fetch, items, None)
            yield item


def spans(size: int, *, least: int, most: int | None = None, step: int = 1) -> list[slice]:
    """Cut `range(size)` evenly among the threads, at multiples of `step`. Never returns none."""
    threads = count()
    pieces = threads * (-(-size // (threads * most)) if most else 1)
    length = max(least, -(-size // max(pieces, 1)))
    length = -(-length // step) * step
    return [slice(start, min(start + length, size)) for start in range(0, max(size, 1), length)]


def together[T, R](work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Run a few long tasks at once and share the threads among them. They should poll `abandoned`.

    Given the whole machine, every task starts at once: five on two cores then end together.
    """
    share, stop, outer = max(1, count() // len(items)), Event(), _stop.get()

    def run(item: T) -> R:
        _stop.set(outer or stop)
        with limit(share):
            return work(item)

    with ThreadPoolExecutor(2 * count() + 1 if count() == cores() else count()) as pool:
        try:
            return list(pool.map(on_this_gpu(run), items))
        finally:
            stop.set()


def afresh[R](work: Callable[[], R]) -> R:
    """Run work that uses OpenMP on a new thread. In a forked child, the main one would wait for ever."""
    return together(lambda _: work(), [None])[0]


def abandoned() -> bool:
    """Whether the caller of `together` has stopped waiting, as after Ctrl-C."""
    stop = _stop.get()
    return stop is not None and stop.is_set()
