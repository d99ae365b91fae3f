"""XGBoost's ring of workers, in which each `xgboost.train` grows the same trees from its own rows."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import distributed
import xgboost

from gpuprior.runtime import threads


def open_ring(members: int, host: str, timeout: float) -> dict[str, Any]:
    """Start the tracker that introduces the members. Returns what they need to find it."""
    tracker = xgboost.RabitTracker(members, host, sortby="task")
    tracker.start()
    found = tracker.worker_args() | {"dmlc_timeout": math.ceil(timeout)}

    def serve() -> None:
        with suppress(xgboost.core.XGBoostError):  # a member that fails tells of it itself
            tracker.wait_for()

    threading.Thread(target=serve, daemon=True).start()
    return found


def take_part[R](ring: dict[str, Any], rank: int, work: Callable[[list[Any]], R], items: list[Any]) -> R:
    cores = distributed.get_worker().state.nthreads
    distributed.secede()  # or two rings could each hold the one thread that the other waits for
    with threads.limit(cores), xgboost.collective.CommunicatorContext(**ring, dmlc_task_id=f"{rank:06}"):
        return work(items)
