"""A dataset under a model's names, and its tables as labelled rows."""

from collections.abc import Iterable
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
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Array, Device, move


class Encoded(NamedTuple):
    rows: LabelledRows
    unseen: np.ndarray  # each feature's count of unseen labels
    unexposed: int  # rows that have events but no exposure
    kept: Array  # which of the table's rows these are


def columns_for(model: Model, data: Dataset, more: tuple[str, ...] = ()) -> tuple[Rename, tuple[str, ...]]:
    """How to give the dataset the model's names, and which of those to read."""
    schema, named, columns = (
        model.schema,
        data.named,
        tuple(dict.fromkeys((*model.needs_to_decide, *data.labelling.names, *more))),
    )
    return lambda names, source: schema.align(names, named, columns, source), columns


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
    return Encoded(labelled.where(counted), unseen, unexposed, counted)


def refuse_unexposed(count: int, model: Model) -> None:
    if count:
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
