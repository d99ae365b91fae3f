"""Scoring rows that are in memory."""

import logging
from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

import numpy as np

from gpuprior.data.batches import Batching, within_memory
from gpuprior.data.table import Table
from gpuprior.errors import quoted
from gpuprior.method.rows import Rows
from gpuprior.model.fitted import Model
from gpuprior.model.watch import LEAST_ROWS, Observed, Watch, warn_of_broken
from gpuprior.runtime.device import Array, Device, arrays_on, move

log = logging.getLogger(__name__)

Results = dict[str, Array]  # arrays whose last axis is the rows


def aligned(model: Model, table: Table, needs: tuple[str, ...]) -> Table:
    return table.renamed(model.schema.align(table.names, table.named, needs, table.source))


def encoded(model: Model, table: Table) -> Rows:
    """All of a table's rows, on the host."""
    return Rows(**score(model, table, "cpu", Rows.arrays), sampling_offset=0.0).on_host()


def score(
    model: Model,
    table: Table,
    device: Device,
    work: Callable[[Rows], Results],
    *,
    costs: bool = False,
    whole: bool = False,
    row_bytes: int = 0,
) -> Results:
    """Apply `work` to the encoded rows. The results are on the table's own side.

    `whole` takes all the rows at once, for results that are too large to copy together.
    """
    needs = model.needs_to_decide if costs else model.needs
    table = aligned(model, table, needs)

    watch = Watch(model, costs) if len(table) >= LEAST_ROWS and model.profiles else None

    def batch(own: Table) -> tuple[Results, np.ndarray, Observed | None]:
        rows, unseen = model.encode(own, device, costs=costs)
        suspect = watch.observe(rows, rows.matrix[:1], unseen) if watch and watch.suspects(rows) else None
        return {name: move(array, table.device) for name, array in work(rows).items()}, unseen, suspect

    batching = Batching(device, len(needs), row_bytes or model.row_bytes)
    shares = batching.shared_out(table)
    found = within_memory(batch, table) if whole or len(shares) == 1 else batching.each(batch, shares)
    results, unseen, observed = zip(*found, strict=True)
    if np.count_nonzero(counts := sum(unseen[1:], unseen[0])):
        names = [name for name, count in zip(model.schema.names, counts, strict=True) if count]
        log.warning("%s unseen categories count as missing, in %s.", f"{counts.sum():,}", quoted(names))
    if watch and all(observed):
        warn_of_broken(watch.broken(reduce(add, observed)))
    return joined(results, table.device)


def joined(results: Sequence[Results], device: Device) -> Results:
    if len(results) == 1:
        return results[0]
    xp = arrays_on(device)
    return {name: xp.concatenate([own[name] for own in results], axis=-1) for name in results[0]}
