"""The scoring pipeline: encode a batch, walk it, decide."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from gpuprior.data import profile
from gpuprior.data.sources import batch_rows
from gpuprior.data.table import Table
from gpuprior.errors import ResourceError, quoted
from gpuprior.model import Model
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, Device, arrays_on, move, namespace, own_stream, to_host
from gpuprior.stages.costs import likeliest
from gpuprior.stages.rows import Rows

log = logging.getLogger(__name__)

R = TypeVar("R")
Results = dict[str, Array]  # arrays whose last axis is the rows

GPU_BATCHES = 8  # a GPU wants this many of the CPU's batches at once
LEAST_THREADED = 1 << 13  # rows; fewer are encoded by one thread, and only the walk is shared


def aligned(model: Model, table: Table, more: tuple[str, ...] = ()) -> Table:
    """The table under the model's names for its columns. The model's and `more` must be there."""
    return table.renamed(model.schema.align(table.names, table.named, model.needs + more, table.source))


def cost_columns(model: Model) -> tuple[str, ...]:
    return model.costs.needs if model.costs else ()


def labels(model: Model) -> dict[str, tuple[Any, ...]]:
    """The result columns that hold places among labels, and those labels."""
    classes = {"prediction": model.target.classes[model.target.shown]} if model.target.classes else {}
    return classes | ({"decision": model.costs.actions} if model.costs else {})


def result_names(model: Model) -> list[str]:
    probabilities = [f"p_{label}" for label in model.target.classes[model.target.shown]]
    return [*probabilities, "prediction", *(["decision", "expected_cost"] if model.costs else [])]


def decide(model: Model, rows: Rows) -> Results:
    response, shown = model.respond(rows), model.target.shown
    columns = [*response[shown], likeliest(response, shown)] if model.target.classes else [response[0]]
    if model.costs:
        columns += model.costs.decide(response, rows.costs)
    return dict(zip(result_names(model), columns, strict=True))


def within_memory(work: Callable[[Table], R], table: Table) -> list[R]:
    """The work's result, or else its results on halves small enough for the device's memory."""
    try:
        return [work(table)]
    except MemoryError as error:  # CuPy's OutOfMemoryError is one
        if len(table) <= 1:
            raise ResourceError(f"There is not enough memory to score even one row: {error}") from None
    half = len(table) // 2
    return within_memory(work, table[0:half]) + within_memory(work, table[half : len(table)])


def in_memory(
    model: Model,
    table: Table,
    device: Device,
    work: Callable[[Rows], Results],
    *,
    costs: bool = False,
    whole: bool = False,
) -> Results:
    """Apply `work` to the encoded rows, in batches. The results are on the table's own side.

    `whole` takes all the rows at once, for results that are too large to copy together.
    """
    table = aligned(model, table, cost_columns(model) if costs else ())

    def batch(own: Table) -> tuple[Results, np.ndarray]:
        with own_stream(device if table.device == "cpu" else "cpu"):
            rows, unseen = model.encode(own, device, costs=costs)
            return {name: move(array, table.device) for name, array in work(rows).items()}, unseen

    if whole or table.device == "cuda" or len(table) <= LEAST_THREADED:
        found = within_memory(batch, table)
    else:
        most = batch_rows(len(model.needs)) * (GPU_BATCHES if device == "cuda" else 1)
        spans = threads.spans(len(table), least=LEAST_THREADED // 2, most=most, step=512)
        found = [
            result
            for own in threads.each(lambda span: within_memory(batch, table[span]), spans)
            for result in own
        ]
    results, unseen = zip(*found, strict=True)
    if (counts := sum(unseen[1:], unseen[0])).any():
        names = [name for name, count in zip(model.schema.names, counts, strict=True) if count]
        log.warning("%s unseen categories count as missing, in %s.", f"{counts.sum():,}", quoted(names))
    if len(results) == 1:
        return results[0]
    return {
        name: arrays_on(table.device).concatenate([own[name] for own in results], axis=-1)
        for name in results[0]
    }


@dataclass(frozen=True, eq=False)
class Counts:
    """What a scoring run saw and did. Batches' counts add up."""

    rows: int
    shifts: np.ndarray  # missing, unseen and out of range, by features
    decisions: np.ndarray  # by action, or by predicted class where there are no costs
    without_prior: int = 0
    escaped: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @classmethod
    def of(cls, model: Model, rows: Rows, unseen: np.ndarray, results: Results) -> "Counts":
        decisions = np.zeros(0, np.int64)
        if choices := labels(model):
            name, among = list(choices.items())[-1]
            decisions = np.bincount(to_host(results[name]), minlength=len(among))
        unknown = int(namespace(rows.signal).isnan(rows.signal[0]).sum()) if model.prior.columns else 0
        return cls(len(rows), profile.count_shifts(rows.matrix, unseen, model.profiles), decisions, unknown)

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Counts":
        arrays: dict[str, Any] = {name: np.array(saved[name], np.int64) for name in ("shifts", "decisions")}
        return cls(**saved | arrays)
