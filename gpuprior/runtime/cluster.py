"""Partitions on a Dask cluster, with a watch kept on every wait."""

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
from itertools import cycle, islice
from typing import Any, TypeVar

import cloudpickle
import dask.array
import distributed
import numpy as np
from distributed.comm import get_address_host

from gpuprior.errors import InputError, ResourceError
from gpuprior.runtime import device, threads
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import TIMEOUT, Partitions, Runner

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

ATTEMPTS = 3
POLL = 0.5  # seconds
LOOPBACK = "127.0.0.1"


class WorkerLost(ResourceError):
    """A worker died, and its resident partitions with it."""


def _apply(work: Callable[..., R], *args: Any) -> R:
    with threads.limit(max(1, threads.cores() // distributed.get_worker().state.nthreads)):
        return work(*args)


class Cluster(Runner):
    remote = True

    def __init__(self, client: Any, timeout: float = TIMEOUT) -> None:
        self.client, self.timeout = client, timeout
        self._heard: dict[str, tuple[float, float]] = {}  # a worker's last heartbeat, and when we saw it
        self.workers = len(self._staffed())

    def __str__(self) -> str:
        return f"{self.workers} worker{'s' * (self.workers > 1)}"

    @property
    def tracker_host(self) -> str | None:
        """XGBoost's tracker runs beside the scheduler. Left to guess, it would leave the loopback."""
        host = get_address_host(self.client.scheduler.address)
        return LOOPBACK if host in (LOOPBACK, "localhost") else None

    def _roll_call(self) -> list[str]:
        """The workers' addresses. A silent scheduler or worker is an error."""
        try:
            workers = self.client.sync(
                self.client.scheduler.identity, n_workers=-1, callback_timeout=self.timeout
            )["workers"]
        except (OSError, AttributeError, RuntimeError, futures.CancelledError):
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

    def _staffed(self, least: int = 1) -> list[str]:
        """Wait for that many workers, but settle in the end for any."""
        deadline = time.monotonic() + self.timeout
        while len(workers := self._roll_call()) < least and time.monotonic() < deadline:
            time.sleep(POLL)
        if not workers:
            raise ResourceError(f"The Dask cluster has had no workers for {self.timeout:g} s.")
        return workers

    def result(self, future: Any, homes: Sequence[str] = ()) -> Any:
        try:
            return self.watched(future.result, homes)
        except distributed.KilledWorker:
            raise ResourceError(
                "One partition killed several workers in turn, probably for lack of memory."
            ) from None
        except futures.CancelledError:
            raise ResourceError("The Dask scheduler has gone, or has cancelled the job.") from None

    def watched(self, blocking: Callable[[], R], homes: Sequence[str], *, must_end: bool = False) -> R:
        """Make a call that knows no timeout. If it `must_end`, it holds a lock that a retry needs."""
        outcome: futures.Future[R] = futures.Future()

        def call() -> None:
            try:
                outcome.set_result(blocking())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        while not futures.wait([outcome], POLL).done:
            if lost := set(homes) - set(self._staffed()):
                # XGBoost's survivors give up after one timeout at most.
                if must_end and not futures.wait([outcome], 2 * self.timeout).done:
                    raise ResourceError(f"XGBoost still waits for the lost worker at {lost.pop()}.")
                raise WorkerLost(f"The worker at {lost.pop()} was lost.")
        return outcome.result()

    def device(self, asked: str) -> Device:
        if asked not in ("auto", "cuda"):
            return device.choose(asked)
        workers = self._staffed()
        found = OnCluster(self, workers, workers).results(lambda _: device.choose(asked))
        return "cuda" if set(found) == {"cuda"} else "cpu"

    def spread(self, items: Sequence[T], *, resident: bool = False) -> Partitions[T]:
        return OnCluster(self, items, list(islice(cycle(self._staffed()), len(items))), resident)

    def adopt(self, delayed: Sequence[Any], *, resident: bool = False) -> Partitions[Any]:
        computed = self.client.compute(list(delayed))
        return (
            self.spread(computed, resident=True)
            if resident
            else OnCluster(self, computed, [""] * len(computed), False)
        )

    def retrying(self, job: Callable[[], R]) -> R:
        for attempt in range(1, ATTEMPTS + 1):
            before = self._staffed(self.workers)
            self.workers = len(before)
            try:
                return job()
            except Exception as error:
                if isinstance(error, InputError | ResourceError) and not isinstance(error, WorkerLost):
                    raise
                time.sleep(2 * POLL)  # XGBoost notices a death before the scheduler does
                if set(before) <= set(self._roll_call()):
                    raise
                if attempt < ATTEMPTS:
                    log.warning(
                        "A worker was lost, so training starts again (attempt %d of %d).",
                        attempt + 1,
                        ATTEMPTS,
                    )
        raise ResourceError(
            f"Workers were lost in each of {ATTEMPTS} attempts. If they ran out of memory, add workers."
        )


class OnCluster(Partitions[T]):
    """Futures, each with a home. Resident ones never leave it, so only sums travel."""

    def __init__(
        self, cluster: Cluster, items: Sequence[Any], homes: Sequence[str], resident: bool = True
    ) -> None:
        super().__init__(items)
        self.cluster, self.homes, self.resident = cluster, homes, resident

    def map(self, work: Callable[..., R], *each: Sequence[Any]) -> "OnCluster[R]":
        client = self.cluster.client
        # As a task of its own, the work and all that it holds, a model say, reach each worker once.
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # "Sending large graph"
            shared = client.submit(pickle.loads, cloudpickle.dumps(work), pure=False)
        made = [
            client.submit(
                _apply,
                shared,
                *args,
                workers=home or None,
                allow_other_workers=bool(home) and not self.resident,
                pure=False,
            )
            for home, *args in zip(self.homes, self.items, *each, strict=True)
        ]
        return OnCluster(self.cluster, made, self.homes, self.resident)

    def results(self, work: Callable[[T], R]) -> Iterator[R]:
        pending = self.map(work).items[::-1]
        while pending:
            yield self.cluster.result(pending.pop(), self.homes if self.resident else ())

    def only(self, kept: Sequence[Any]) -> "OnCluster[T]":
        places = [at for at, keep in enumerate(kept) if keep]
        return OnCluster(
            self.cluster, [self.items[at] for at in places], [self.homes[at] for at in places], self.resident
        )

    def joined(self, other: Partitions[T]) -> "OnCluster[T]":
        return OnCluster(self.cluster, self.items + other.items, [*self.homes, *other.homes], self.resident)

    def pooled(self) -> "OnCluster[list[T]]":
        return OnCluster(self.cluster, [self.items], self.homes[:1], self.resident)

    def as_arrays(self) -> dict[str, Any]:
        """Partitions that are dicts of float32 arrays, as one Dask array for each key."""
        shapes = list(self.results(lambda arrays: {name: array.shape for name, array in arrays.items()}))  # type: ignore[attr-defined]
        collections = {}
        for name in shapes[0]:
            chunks = self.map(lambda arrays, name=name: arrays[name]).items
            collections[name] = dask.array.concatenate(
                [
                    dask.array.from_delayed(chunk, shape[name], np.float32)
                    for chunk, shape in zip(chunks, shapes, strict=True)
                ]
            )
        return collections


def current() -> Runner:
    """The current Dask client's cluster, or else this process."""
    try:
        return Cluster(distributed.get_client())
    except ValueError:
        return Runner()


def _start(kind: str, workers: int | None) -> Any:
    private = {"host": LOOPBACK, "dashboard_address": f"{LOOPBACK}:0", "silence_logs": logging.CRITICAL}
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
def connect(where: str, workers: int | None, timeout: float) -> Iterator[Cluster]:
    """Start a `local` or `cuda` cluster, or join a scheduler by its address or its file."""
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.comm.timeouts.connect": f"{timeout}s"}))
        if where in ("local", "cuda"):
            started = _start(where, workers)
            stack.callback(_close, started)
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
        yield cluster


def _close(thing: Any) -> None:
    with suppress(OSError, RuntimeError):  # a frozen peer must not hide the error that names it
        thing.close(timeout=10)
