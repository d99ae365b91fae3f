"""XGBoost's binned matrices, made without a whole second copy of the rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
import xgboost

from gpuprior.method.rows import FoldedRows
from gpuprior.runtime import threads
from gpuprior.runtime.device import Array, Device, arrays_on, release_memory, trim_heap
from gpuprior.train.folds import uniform
from gpuprior.train.picked import Picked

BINNED_ROWS = 1 << 17  # the bins of a table twice as large come from a sample of this many,
BINNED_SHARE = 1 / 8  # or of this share. Finding them in all its rows takes as long as fifty rounds
LEAST_SHARED_CELLS = 1 << 18  # fewer are binned before OpenMP has started its threads


class _Matrix(xgboost.QuantileDMatrix):
    """XGBoost reads a matrix's names and types back in every round, a tenth of a small fit."""

    feature_names = xgboost.QuantileDMatrix.feature_names.getter(lambda self: None)  # type: ignore[attr-defined]
    feature_types = xgboost.QuantileDMatrix.feature_types.getter(lambda self: None)  # type: ignore[attr-defined]


class _Feed(xgboost.DataIter):
    def __init__(self, blocks: Callable[[], Iterator[Array]], types: list[str]) -> None:
        super().__init__()
        self.blocks, self.types = blocks, types
        self.reset()

    def reset(self) -> None:
        self.coming = self.blocks()

    def next(self, input_data: Callable[..., None]) -> bool:
        if (block := next(self.coming, None)) is not None:
            input_data(data=block, feature_types=self.types)
        return block is not None


@dataclass(frozen=True, eq=False)
class Binning:
    order: np.ndarray  # in which XGBoost gets the features
    categorical: np.ndarray
    ends: np.ndarray  # features by two: the least value and the greatest, or NaN
    bins: int
    rows: int  # in all the partitions
    device: Device

    @property
    def sampled(self) -> bool:
        return self.rows > 2 * BINNED_ROWS

    def cuts(self, parts: Sequence[FoldedRows]) -> Any:
        """A matrix for others to take their bins from. A sample may miss a rare code, so the ends join it."""
        if not self.sampled:
            return self.matrix(Picked(parts, lambda rows: rows), None, {})
        share, xp = max(BINNED_SHARE, BINNED_ROWS / self.rows), arrays_on(self.device)
        blocks = [
            rows.matrix[:, uniform(first + xp.arange(len(rows)), 0) < share]
            for rows, first in zip(parts, accumulate(map(len, parts), initial=0), strict=False)
        ]
        return self._fed(lambda: chain(blocks, [xp.asarray(self.ends)]), None)

    def matrix(self, picked: Picked, cuts: Any, fields: dict[str, Array]) -> Any:
        """XGBoost goes through the rows four times. Those that fit one block are copied only once."""
        kept = list(picked.blocks()) if len(picked) <= picked.block_rows else []
        matrix = self._fed(lambda: iter(kept or picked.blocks()), cuts)
        kept.clear()
        # Set afterwards, weights do not move the bins, which are then the same under every handover.
        matrix.set_info(**{name: own for name, own in fields.items() if name != "weight" or (own != 1).any()})
        release_memory(self.device)
        return matrix

    def _fed(self, blocks: Callable[[], Iterator[Array]], cuts: Any) -> Any:
        release_memory(self.device)
        if self.sampled:
            trim_heap()
        order = arrays_on(self.device).asarray(self.order)
        types = ["c" if categorical else "q" for categorical in self.categorical[self.order]]
        feed = _Feed(lambda: (block[order].T for block in blocks()), types)
        count = threads.count() if self.rows * len(types) > LEAST_SHARED_CELLS else 1
        matrix = _Matrix(feed, ref=cuts, enable_categorical=True, max_bin=self.bins, nthread=count)
        del feed.blocks, feed.coming  # XGBoost may keep the feed, but need not keep the rows
        return matrix
