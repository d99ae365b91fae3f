"""Partitions on a Dask cluster, with a watch kept on every wait."""

import asyncio
import logging
import os
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import compress, cycle, islice, repeat
from typing import Any

import cloudpickle
import dask
import distributed
from distributed.comm import get_address_host

from gpuprior.errors import InputError, ResourceError
from gpuprior.runtime import device, threads, tls
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import TIMEOUT, Partitions, Runner

log = logging.getLogger(__name__)


ATTEMPTS = 3
POLL = 0.5  # seconds
LOOPBACK = "127.0.0.1"
# Even without a dashboard, Dask serves its logs and tasks over plain HTTP.
NO_PAGES: dict[str, Any] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}


class WorkerLost(ResourceError):
    """A worker died, and its resident partitions with it."""


def _apply[R](work: Callable[..., R], *args: Any) -> R:
    with threads.limit(max(1, threads.cores() // distributed.get_worker().state.nthreads)):
        return work(*args)


class Cluster(Runner):
    remote = True

    def __init__(self, client: Any, timeout: float = TIMEOUT) -> None:
        self.client, self.timeout = client, timeout
        self._heard: dict[str, tuple[float, float]] = {}  # a worker's last heartbeat, and when we saw it
        self._summons: Any = None
        self.workers = len(self._staffed())

    def __str__(self) -> str:
        return f"{self.workers} worker{'s' * (self.workers > 1)}"

    def _roll_call(self) -> list[str]:
        """The workers' addresses. A silent scheduler or worker is an error."""
        try:
            workers = self.client.sync(
                self.client.scheduler.identity, n_workers=-1, callback_timeout=self.timeout
            )["workers"]
        except OSError, AttributeError, RuntimeError, futures.CancelledError:
            raise ResourceError(
                f"The Dask scheduler has gone, or has not answered for {self.timeout:g} s."
            ) from None
        now = time.monotonic()
        for address, worker in workers.items():
            beat, since = self._heard.get(address, (None, now))
            if beat != worker["last_seen"]:
                self._heard[address] = worker["last_seen"], now
            elif now - since > self.timeout:
                raise ResourceError(
                    f"The worker at {address} has been silent for {self.timeout:g} s. Restart it, "
                    "or raise --timeout."
                )
        return sorted(workers)

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Dask has many errors for a scheduler that has gone, so after any we ask whether it has."""
        try:
            yield
        except InputError, ResourceError:
            raise
        except Exception, asyncio.CancelledError:
            self._roll_call()
            raise

    def submit(self, *args: Any, **options: Any) -> Any:
        with self.reaching():
            return self.client.submit(*args, pure=False, **options)

    def _staffed(self, least: int = 1) -> list[str]:
        """Wait for that many workers, but settle in the end for any."""
        deadline = time.monotonic() + self.timeout
        while len(workers := self._roll_call()) < least and time.monotonic() < deadline:
            if not workers:
                # An adaptive cluster starts a worker only for a task, and keeps one for its result.
                self._summons = self.submit(int)
            time.sleep(POLL)
        if not workers:
            raise ResourceError(f"The Dask cluster has had no workers for {self.timeout:g} s.")
        return workers

    def result(self, pending: Any, homes: Sequence[str] = ()) -> Any:
        """Of a future, or of a list of them."""
        try:
            with self.reaching():
                return self.watched(lambda: self.client.gather(pending), homes)
        except distributed.KilledWorker:
            raise ResourceError(
                "One partition killed several workers in turn, probably for lack of memory."
            ) from None
        except futures.CancelledError:
            raise ResourceError("The Dask scheduler has gone, or has cancelled the job.") from None

    def watched[R](self, blocking: Callable[[], R], homes: Sequence[str]) -> R:
        """Make a call that knows no timeout."""
        outcome: futures.Future[R] = futures.Future()

        def call() -> None:
            try:
                outcome.set_result(blocking())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        while not futures.wait([outcome], POLL).done:
            if lost := set(homes) - set(self._staffed()):
                raise WorkerLost(f"The worker at {lost.pop()} was lost.")
        return outcome.result()

    def share(self, work: Callable[..., Any]) -> Any:
        """As a task of its own, the work and all that it holds, a model say, reach each worker once."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "Sending large graph"
            return self.submit(pickle.loads, cloudpickle.dumps(work))

    def device(self, asked: str) -> Device:
        if asked not in ("auto", "cuda"):
            return device.choose(asked)
        workers = self._staffed()
        found = OnCluster(self, workers, workers).results(lambda _: device.choose(asked))
        return "cuda" if set(found) == {"cuda"} else "cpu"

    def distribute[T](self, items: Sequence[T], *, resident: bool = False) -> Partitions[T]:
        return OnCluster(self, items, list(islice(cycle(self._staffed()), len(items))), resident)

    def adopt(self, delayed: Sequence[Any], *, resident: bool = False) -> Partitions[Any]:
        with self.reaching():
            computed = self.client.compute(list(delayed))
        return (
            self.distribute(computed, resident=True)
            if resident
            else OnCluster(self, computed, [""] * len(computed), False)
        )

    def retrying[R](self, attempt: Callable[[], R]) -> R:
        for number in range(1, ATTEMPTS + 1):
            before = self._staffed(self.workers)
            self.workers = len(before)
            try:
                return attempt()
            except Exception as error:
                if isinstance(error, InputError | ResourceError) and not isinstance(error, WorkerLost):
                    raise
                time.sleep(2 * POLL)  # XGBoost notices a death before the scheduler does
                if set(before) <= set(self._roll_call()):
                    raise
                if number < ATTEMPTS:
                    log.warning(
                        "A worker was lost, so the work starts again (attempt %d of %d).",
                        number + 1,
                        ATTEMPTS,
                    )
        raise ResourceError(
            f"Workers were lost in each of {ATTEMPTS} attempts. If they ran out of memory, add workers."
        )


class OnCluster[T](Partitions[T]):
    """Futures, each with a home. Resident ones never leave it, so only sums travel."""

    remote = True

    def __init__(
        self, cluster: Cluster, items: Sequence[Any], homes: Sequence[str], resident: bool = True
    ) -> None:
        super().__init__(items)
        self._cluster, self._homes, self._resident = cluster, homes, resident

    def map[R](self, work: Callable[..., R], *each: Sequence[Any]) -> OnCluster[R]:
        shared = self._cluster.share(work)
        made = [
            self._cluster.submit(
                _apply,
                shared,
                *args,
                workers=home or None,
                allow_other_workers=bool(home) and not self._resident,
            )
            for home, *args in zip(self._homes, self._items, *each, strict=True)
        ]
        return OnCluster(self._cluster, made, self._homes, self._resident)

    def results[R](self, work: Callable[[T], R]) -> Iterator[R]:
        pending = self.map(work)._items[::-1]
        while pending:
            yield self._cluster.result(pending.pop(), self._homes if self._resident else ())

    def only(self, kept: Sequence[Any]) -> OnCluster[T]:
        places = [at for at, keep in enumerate(kept) if keep]
        return OnCluster(
            self._cluster,
            [self._items[at] for at in places],
            [self._homes[at] for at in places],
            self._resident,
        )

    def joined(self, other: Partitions[T]) -> OnCluster[T]:
        assert isinstance(other, OnCluster)
        return OnCluster(
            self._cluster, self._items + other._items, [*self._homes, *other._homes], self._resident
        )

    def pooled(self) -> OnCluster[list[T]]:
        return OnCluster(self._cluster, [self._items], self._homes[:1], self._resident)

    def in_step[R](self, work: Callable[[list[T]], R], anchors: Sequence[Any] | None = None) -> R:
        from gpuprior.runtime import ring

        cluster, anchored = self._cluster, compress(self._homes, anchors or repeat(True))
        held: dict[str, list[Any]] = {home: [] for home in anchored}
        for home, item in zip(self._homes, self._items, strict=True):
            held[home if home in held else next(iter(held))].append(item)
        first, hosts = next(iter(held)), set(map(get_address_host, held))
        host = LOOPBACK if len(hosts) == 1 else get_address_host(first)
        opening = cluster.submit(ring.open_ring, len(held), host, cluster.timeout, workers=first)
        address, shared = cluster.result(opening, self._homes), cluster.share(work)
        members = [
            cluster.submit(ring.take_part, address, rank, shared, items, workers=home)
            for rank, (home, items) in enumerate(held.items())
        ]
        return cluster.result(members, self._homes)[0]


def current() -> Runner:
    """The current Dask client's cluster, or else this process."""
    try:
        return Cluster(distributed.get_client())
    except ValueError:
        return Runner()


def _start(kind: str, workers: int | None, dashboard: bool) -> Any:
    # Other users of this machine can reach the loopback, so a connection must show this run's key.
    private = {
        "host": LOOPBACK,
        "security": tls.Security.temporary(),
        "protocol": "tls://",
        "dashboard_address": f"{LOOPBACK}:0",
        "scheduler_kwargs": {"dashboard": dashboard},
        "silence_logs": logging.CRITICAL,
    }
    if kind == "local":
        count = workers or max(2, threads.cores() // 4)
        return distributed.LocalCluster(
            n_workers=count, threads_per_worker=max(1, threads.cores() // count), **private
        )
    if find_spec("dask_cuda") is None:
        raise InputError('--cluster cuda needs Dask-CUDA, which comes with the "gpu" extra.')
    try:
        # Several threads a GPU, so that one partition is decoded while another is walked.
        return import_module("dask_cuda").LocalCUDACluster(n_workers=workers, threads_per_worker=4, **private)
    except Exception as error:  # NVML has its own types
        raise InputError(f"--cluster cuda needs a usable GPU: {error}") from None


@contextmanager
def connect(where: str, workers: int | None, timeout: float, *, dashboard: bool = False) -> Iterator[Cluster]:
    """Start a `local` or `cuda` cluster, or join a scheduler by its address or its file."""
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.comm.timeouts.connect": f"{timeout}s"}))
        if where in ("local", "cuda"):
            if dashboard and find_spec("bokeh") is None:
                raise InputError("--dashboard needs Bokeh: pip install bokeh.")
            stack.enter_context(dask.config.set({} if dashboard else NO_PAGES))
            started = _start(where, workers, dashboard)
            stack.callback(_close, started)
            if dashboard:
                log.info("Dashboard, open to every user of this machine: %s", started.dashboard_link)
            target = {"address": started}
        elif ":" in where:
            target = {"address": where}
        else:
            deadline = time.monotonic() + timeout
            while not os.path.isfile(where) and time.monotonic() < deadline:
                time.sleep(POLL)
            if not os.path.isfile(where):
                raise InputError(
                    f'--cluster "{where}" is not local, cuda or an address, '
                    f"and no such scheduler file appeared in {timeout:g} s."
                )
            target = {"scheduler_file": where}
        try:
            client = distributed.Client(**target, timeout=timeout)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"No Dask scheduler answered at {where} within {timeout:g} s: {error}") from None
        stack.callback(_close, client)
        cluster = Cluster(client, timeout)
        cluster.workers = len(cluster._staffed(workers or 1))
        cluster.watched(lambda: client.forward_logging("gpuprior", logging.WARNING), ())
        yield cluster


def _close(thing: Any) -> None:
    with suppress(OSError, RuntimeError):  # a frozen peer must not hide the error that names it
        thing.close(timeout=10)
