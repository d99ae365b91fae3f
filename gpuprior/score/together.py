"""Deciding rows in memory under limits: walk each block, allocate over them all, and finish each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuprior.data.batches import Batching
from gpuprior.data.table import Table
from gpuprior.method.groups import Groups
from gpuprior.method.limits import Allocation, Claims
from gpuprior.method.rows import Rows
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, Device, move
from gpuprior.score import memory
from gpuprior.score.memory import Results
from gpuprior.score.output import Output


class Block(NamedTuple):
    """On its table's own side."""

    rows: Rows
    response: Array
    side: Device


def walk(output: Output, table: Table, device: Device) -> tuple[Block, Claims]:
    model = output.model
    assert model.costs

    def work(rows: Rows) -> Results:
        return (rows if output.explains else rows.for_costs).arrays() | {"response": model.respond(rows)}

    groups = Groups.of(memory.aligned(model, table, model.needs_to_decide), model.costs.per)
    found = memory.score(model, table, device, work, costs=True)
    response = found.pop("response")
    rows = Rows(**found, sampling_offset=0.0)
    return Block(rows, response, table.device), Claims.of(model.costs, response, rows.costs, groups)


def allocate(output: Output, claims: Sequence[Claims]) -> list[np.ndarray]:
    """Each block's actions."""
    assert output.model.costs
    starts = np.cumsum([own.expected.shape[1] for own in claims])
    return np.split(Allocation.of(output.model.costs, claims, starts[-1]).chosen, starts[:-1])


def finish(output: Output, block: Block, chosen: np.ndarray, device: Device) -> Results:
    device = device if output.explains else block.side

    def batch(span: slice) -> Results:
        rows, response = block.rows.within(span).moved(device), move(block.response[:, span], device)
        return {
            name: move(own, block.side)
            for name, own in output.of(rows, response, move(chosen[span], device)).items()
        }

    size = Batching(device, 0, output.row_bytes).rows()
    spans = [slice(start, start + size) for start in range(0, len(chosen) or 1, size)]
    return memory.joined(
        threads.each(batch, spans) if device == "cpu" else list(map(batch, spans)), block.side
    )
