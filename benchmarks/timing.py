"""Timing two contestants in turn, and what a benchmark is given."""

import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from gpuprior.runtime.device import arrays_on, to_host


@dataclass(frozen=True)
class Setup:
    rows: int
    device: str
    threads: int
    data: Path | None  # the public data sets
    out: Path

    @property
    def gpu(self):
        return self.device == "cuda"


@dataclass(frozen=True)
class Result:
    work: str
    case: str
    rows: int
    rival: str
    ours: float  # seconds
    theirs: float
    target: float | None  # the least ratio that we accept

    @property
    def ratio(self):
        return self.theirs / self.ours


def race(setup, *calls, seconds=2.0, least=3):
    """Each call's median time and its answer. They take turns, so noise falls on all alike."""
    wait = arrays_on("cuda").cuda.Device().synchronize if setup.gpu else lambda: None
    answers, times, began = [call() for call in calls], [[] for _ in calls], time.perf_counter()
    while len(times[0]) < least or time.perf_counter() - began < seconds:
        for call, own in zip(calls, times, strict=True):
            wait()
            start = time.perf_counter()
            call()
            wait()
            own.append(time.perf_counter() - start)
    return [median(own) for own in times], answers


def agree(ours, theirs, tolerance=1e-5):
    """Two classes' probabilities may come as both columns or as the second alone."""
    ours, theirs = (to_host(own).reshape(len(own), -1) for own in (ours, theirs))
    np.testing.assert_allclose(ours[:, -theirs.shape[1] :], theirs, atol=tolerance)
