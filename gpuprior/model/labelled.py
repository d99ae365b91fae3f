"""A dataset under a model's names, and its tables as labelled rows."""

from collections.abc import Iterable
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from gpuprior.data import spelling
from gpuprior.data.batches import Batching
from gpuprior.data.dataset import Dataset, Labelling, Rename
from gpuprior.data.table import Table, per_row
from gpuprior.errors import InputError
from gpuprior.method import sampling
from gpuprior.method.rows import LabelledRows
from gpuprior.model import sizes
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Array, Device, move, to_host
from gpuprior.runtime.tally import Tally


class Encoded(NamedTuple):
    rows: LabelledRows
    unseen: np.ndarray  # each feature's count of unseen labels
    sizes: Tally  # of the weights and exposures, for `check_sizes`
    kept: Array  # which of the table's rows these are


def columns_for(model: Model, data: Dataset, more: tuple[str, ...] = ()) -> tuple[Rename, tuple[str, ...]]:
    """How to give the dataset the model's names, and which of those to read."""
    schema, named, columns = (
        model.schema,
        data.named,
        tuple(
            dict.fromkeys(
                (*model.needs, *(model.costs.needs if model.costs else ()), *data.labelling.names, *more)
            )
        ),
    )
    return lambda names, source: schema.align(names, named, columns, source), columns


def named_after(model: Model, data: Dataset) -> Model:
    """An imported model without names takes those of the columns that it meets by position."""
    if model.schema.named or not model.imported or not data.named:
        return model
    positions = columns_for(model, data)[0](data.names, data.name)
    new = dict(zip(positions, data.names, strict=True))
    return (
        model.with_names(new) if positions != data.names and set(model.schema.inputs) <= set(new) else model
    )


def is_sample(model: Model, data: Dataset, rename: Rename) -> bool:
    """Whether rows other than the training ones kept only the model's `negative_rate` of the negatives."""
    if model.prior.negative_rate == 1:
        if data.sampled:
            raise InputError(f"{data.name} is said to be sampled, but the model has no negative_rate.")
        return False
    if data.sampled is not None:
        return data.sampled
    target, labelling = model.target, data.labelling

    def evidence(tables: Iterable[Table]) -> np.ndarray:
        each = (
            sampling.evidence(target.encode(own, labelling.target), own.weights(labelling.weight))
            for own in tables
        )
        return np.sum(list(each), axis=0)

    parts = data.streamed(rename, labelling.names, Batching("cpu", len(labelling.names)))
    return sampling.infer(parts.sum(evidence), model.prior, data.name)


def recentred(model: Model, data: Dataset, rename: Rename) -> Model:
    """With these rows' base rate and spread to judge it by. An imported model has no record of its own."""
    labelling, prior, loss = data.labelling, model.prior.base_alone, model.loss

    def sums(table: Table) -> np.ndarray:
        target, weight = model.target.encode(table, labelling.target), table.weights(labelling.weight)
        extent = table.finite(prior.exposure, "exposure", least=0) if prior.exposure else 1.0
        others = (float((weight * own).sum()) for own in ((target - prior.base[0]) ** 2, extent))
        return np.append(to_host((loss.dense(target) * weight).sum(axis=1)), list(others))

    columns = (*labelling.names, *prior.needs)
    parts = data.streamed(rename, columns, Batching("cpu", len(columns), model.response_bytes))
    *totals, squares, extent = parts.sum(lambda tables: np.sum(list(map(sums, tables)), axis=0))
    base, spread = loss.margin(np.array(totals) / (extent or 1)), float(squares / (extent or 1)) or 1.0
    loss = replace(loss, dispersion=spread) if loss.task == "regression" else loss
    return replace(model, prior=replace(model.prior, base=tuple(base.tolist())), loss=loss)


def encode(model: Model, table: Table, labelling: Labelling, device: Device) -> Encoded:
    """Rows of no weight or no exposure are dropped, since they add nothing."""
    rows, unseen = model.encode(table, device, costs=True)
    target, task = model.target.encode(table, labelling.target), model.loss.task
    if model.loss.power and (bad := target <= 0 if task == "gamma" else target < 0).any():
        allowed = "above 0" if task == "gamma" else "from 0 up"
        table.refuse(bad, labelling.target, "target", f'but the task "{task}" needs values {allowed}.')
    labelled = LabelledRows(
        **vars(rows),
        target=move(target, device),
        weight=move(table.weights(labelling.weight), device),
        group=move(group_hashes(table, labelling.group), device),
    )
    counted, unexposed = labelled.weight > 0, 0
    if model.prior.exposure:
        exposed = labelled.log_exposure[0] > -np.inf
        counted, unexposed = counted & exposed, int((counted & ~exposed & (labelled.target > 0)).sum())
    labelled = labelled.where(counted)
    found = sizes.counted(model, labelled, weighted=bool(labelling.weight)) + Tally(unexposed=unexposed)
    return Encoded(labelled, unseen, found, counted)


def check_sizes(found: Tally, model: Model, labelling: Labelling) -> None:
    sizes.check(found, model, labelling.weight)
    if count := found["unexposed"]:
        raise InputError(
            f"{count:,} row{'s have' if count > 1 else ' has'} events but zero exposure in column "
            f'"{model.prior.exposure}", '
            "which no rate can explain. Remove such rows, or give them an exposure."
        )


def group_hashes(table: Table, name: str | None) -> Array:
    """One column by rows, or none."""
    if name is None:
        return np.empty((0, len(table)), np.uint64)
    text, places = table.labels(name)
    if (bad := per_row(spelling.nulls(text), places, True)).any():
        table.refuse(bad, name, "group", "but every row needs a group.")
    hashes = b"".join(
        blake2b(spelling.whole(label or "").encode(), digest_size=8).digest() for label in text.to_pylist()
    )
    return per_row(np.frombuffer(hashes, "<u8"), places, 0)[None]
