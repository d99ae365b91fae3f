"""One side of a split, whose features are copied only a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpuprior.data.batches import GPU_BATCHES
from gpuprior.method.rows import FoldedRows, concatenate, taken
from gpuprior.runtime.device import Array, device_of, namespace

Pick = Callable[[FoldedRows], FoldedRows]  # gives the training rows, or the held-out ones

BLOCK_CELLS = 1 << 21


@dataclass(frozen=True, eq=False)
class Picked:
    parts: Sequence[FoldedRows]
    pick: Pick

    @property
    def featureless(self) -> FoldedRows:
        return concatenate([self.pick(rows.featureless) for rows in self.parts])

    @cached_property
    def _places(self) -> list[Array]:
        return [
            self.pick(replace(rows, matrix=rows.xp.arange(len(rows))[None])).matrix[0] for rows in self.parts
        ]

    def __len__(self) -> int:
        return sum(map(len, self._places))

    @property
    def block_rows(self) -> int:
        matrix = self.parts[0].matrix
        return max(1, BLOCK_CELLS * (GPU_BATCHES if device_of(matrix) == "cuda" else 1) // len(matrix))

    def blocks(self) -> Iterator[Array]:
        """Features by rows. There is always at least one."""
        if not len(self):
            yield self.parts[0].matrix[:, :0]
        for rows, places in zip(self.parts, self._places, strict=True):
            for start in range(0, len(places), self.block_rows):
                yield taken(rows.matrix, places[start : start + self.block_rows])

    def map(self, work: Callable[[Array], Array]) -> Array:
        """What `work` makes of the features, as one array of anything by rows."""
        whole, done = None, 0
        for made in map(work, self.blocks()):
            if made.shape[1] == len(self):
                return made
            if whole is None:
                whole = namespace(made).empty((len(made), len(self)), made.dtype)
            whole[:, done : (done := done + made.shape[1])] = made
        return whole
