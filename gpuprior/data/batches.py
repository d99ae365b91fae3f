"""The one way in which work meets many rows: in batches of bounded bytes, on this process's threads."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from gpuprior.data.table import Table
from gpuprior.errors import ResourceError
from gpuprior.runtime import threads
from gpuprior.runtime.device import Device, own_stream

BATCH_BYTES = 3 << 24
COLUMN_BYTES = 1 << 15  # a wide table's batches are larger, since each column of each costs a call
MOST_ROWS = 1 << 17
GPU_BATCHES = 8  # a GPU wants this many of the CPU's batches at once
BLOCK = 512  # rows, as the CPU's kernel takes them
LEAST_SHARED = 1 << 13  # rows; fewer are encoded by one thread, and only the walk is shared


@dataclass(frozen=True)
class Batching:
    """How many rows some work may take at once."""

    device: Device
    columns: int  # that it reads
    made: int = 0  # bytes for each row, of its results and on the way to them
    room: int = 1  # times the usual bytes, for work that makes many calls a batch

    def rows(self, read: float = 0) -> int:
        """`read` is a row's bytes as they come from a file."""
        scale = GPU_BATCHES if self.device == "cuda" else 1
        budget = scale * self.room * max(BATCH_BYTES, COLUMN_BYTES * self.columns)
        rows = min(scale * MOST_ROWS, int(budget / (max(read, 8 * self.columns, 1) + self.made)))
        return rows // BLOCK * BLOCK or max(1, rows)

    def shared_out(self, table: Table) -> list[Table]:
        """A table that is whole in memory, cut so that every thread has as much to do."""
        if table.device == "cuda" or len(table) <= LEAST_SHARED:
            return [table]
        spans = threads.spans(len(table), least=LEAST_SHARED // 2, most=self.rows(), step=BLOCK)
        return [table[span] for span in spans]

    def each[R](self, work: Callable[[Table], R], tables: Iterable[Table]) -> Iterator[R]:
        """The work's result on each batch, in order. Only a few are in memory at a time."""

        def attempt(table: Table) -> list[R]:
            with own_stream(self.device if table.device == "cpu" else "cpu"):
                return within_memory(work, table)

        size = self.rows()
        batches = (
            table[start : min(start + size, len(table))]
            for table in tables
            for start in range(0, len(table) or 1, size)
        )
        first = list(islice(batches, 2))
        # A lone batch keeps all the threads. Rows on a GPU stay on the stream that made them.
        here = len(first) == 1 or first[0].device == "cuda"
        for results in (map if here else threads.stream)(attempt, chain(iter(first), batches)):
            first = []
            yield from results


def within_memory[R](work: Callable[[Table], R], table: Table) -> list[R]:
    """The work's result, or else its results on halves small enough for the device's memory."""
    try:
        return [work(table)]
    except MemoryError as error:  # CuPy's OutOfMemoryError is one
        if len(table) <= 1:
            raise ResourceError(f"There is not enough memory to score even one row: {error}") from None
    half = len(table) // 2
    return within_memory(work, table[0:half]) + within_memory(work, table[half : len(table)])
