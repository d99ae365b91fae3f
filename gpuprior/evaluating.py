"""The evaluation pipeline: score labelled rows stage by stage, and add up the tallies."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import reduce
from operator import add
from typing import TypeVar

from gpuprior import preparation, scoring
from gpuprior.data import profile
from gpuprior.data.sources import batch_rows
from gpuprior.data.table import Table
from gpuprior.description import describe
from gpuprior.errors import InputError
from gpuprior.model import Model
from gpuprior.preparation import Roles
from gpuprior.report import metrics
from gpuprior.report.evaluation import Evaluation
from gpuprior.report.metrics import Tally
from gpuprior.runtime import threads
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import Partitions
from gpuprior.stages.rows import Rows

T = TypeVar("T")


def _tally(model: Model, rows: Rows) -> Tally:
    if not len(rows):
        return Tally()
    return metrics.tally(rows, model.stages(rows), model.loss, model.prior, model.costs)


def evaluate(
    model: Model,
    parts: Partitions[T],
    read: Callable[[T], Iterable[Table]],
    roles: Roles,
    device: Device,
    source: str,
) -> Evaluation:
    """`read` gives a partition's tables, under the model's names. Its rows are the population."""

    def batch(table: Table) -> Tally:
        rows, unseen, unexposed = preparation.labelled(model, table, roles, device)
        shifts = profile.count_shifts(rows.matrix, unseen, model.profiles)
        return _tally(model, rows) + Tally(rows=len(table), unexposed=unexposed, shifts=shifts)

    def partition(own: T) -> Tally:
        size = batch_rows(len(model.needs)) * (scoring.GPU_BATCHES if device == "cuda" else 1)
        batches = (
            table[span] for table in read(own) for span in threads.spans(len(table), least=size, most=size)
        )
        found = threads.stream(lambda table: reduce(add, scoring.within_memory(batch, table)), batches)
        return reduce(add, found)

    sums = parts.sum(partition)
    preparation.refuse_unexposed(sums["unexposed"], model)
    return _finish(model, sums, source)


def out_of_fold(
    model: Model, parts: Partitions[Rows], held_out: Callable[[Rows], Iterable[tuple[Model, Rows]]]
) -> Evaluation:
    """Judge each training row by the one fold's trees that never saw it."""

    def as_population(rows: Rows) -> Rows:
        return replace(rows, shift=0.0, weight=rows.weight * rows.xp.exp(rows.shift * (rows.target == 0)))

    sums = parts.sum(
        lambda rows: reduce(add, (_tally(own, as_population(held)) for own, held in held_out(rows)))
    )
    return _finish(model, sums + Tally(rows=sums["weighed"]), "the training data, each held out in its fold")


def _finish(model: Model, sums: Tally, source: str) -> Evaluation:
    if "weight" not in sums:
        raise InputError(f"{source} has no rows to evaluate.")
    actions = list(map(str, model.costs.actions)) if model.costs else []
    found = metrics.finish(sums, model.loss, list(map(str, model.target.classes)), actions)
    columns = (
        profile.describe_shifts(sums["shifts"], sums["weighed"], model.schema.names, model.profiles)
        if "shifts" in sums
        else {}
    )
    return Evaluation(found, sums, describe(model), columns, source)
