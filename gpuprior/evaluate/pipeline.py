"""Evaluating: score labelled rows stage by stage, and add up the tallies."""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import add
from typing import TypeVar

from gpuprior.data import profile
from gpuprior.data.batches import Batching
from gpuprior.data.dataset import Dataset
from gpuprior.data.table import Table
from gpuprior.errors import InputError
from gpuprior.evaluate import metrics
from gpuprior.evaluate.evaluation import Evaluation
from gpuprior.method import sampling
from gpuprior.method.rows import LabelledRows
from gpuprior.model import labelled
from gpuprior.model.description import describe
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import Partitions
from gpuprior.runtime.tally import Tally

T = TypeVar("T")

RESPONSES = 12  # arrays of a response's size that a batch holds at once: the stages', and the metrics'


def _tally(model: Model, rows: LabelledRows) -> Tally:
    if not len(rows):
        return Tally()
    return metrics.tally(rows, model.stages(rows), model.loss, model.prior, model.costs)


def evaluate(model: Model, data: Dataset, device: Device) -> Evaluation:
    sampled = labelled.is_sample(model, data)
    labelling, (rename, columns) = data.labelling, labelled.columns_for(model, data)
    batching = Batching(device, len(columns), model.row_bytes + RESPONSES * model.response_bytes)

    def batch(table: Table) -> Tally:
        rows, unseen, unexposed = labelled.encode(model, table, labelling, device)
        rows = sampling.as_population(sampling.as_sample(rows, model.prior)) if sampled else rows
        shifts = profile.count_shifts(rows.matrix, unseen, model.profiles)
        return _tally(model, rows) + Tally(rows=len(table), unexposed=unexposed, shifts=shifts)

    sums = data.streamed(rename, columns, batching).sum(lambda own: reduce(add, batching.each(batch, own)))
    labelled.refuse_unexposed(sums["unexposed"], model)
    return _finish(model, sums, data.name)


def out_of_fold(
    model: Model, parts: Partitions[T], held_out: Callable[[T], Iterable[tuple[Model, LabelledRows]]]
) -> Evaluation:
    """Judge each training row by the one fold's trees that never saw it."""
    sums = parts.sum(lambda rows: reduce(add, (_tally(*own) for own in held_out(rows))))
    return _finish(model, sums + Tally(rows=sums["weighed"]), "the training data, each held out in its fold")


def _finish(model: Model, sums: Tally, source: str) -> Evaluation:
    if "weight" not in sums:
        raise InputError(f"{source} has no rows to evaluate, or their weights or exposures are all zero.")
    actions = list(map(str, model.costs.actions)) if model.costs else []
    found = metrics.finish(sums, model.loss, list(map(str, model.target.classes)), actions)
    columns = (
        profile.describe_shifts(sums["shifts"], sums["weighed"], model.schema.names, model.profiles)
        if "shifts" in sums
        else {}
    )
    return Evaluation(found, sums, describe(model), columns, source)
