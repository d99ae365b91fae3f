"""Counting a column's labels in bounded memory, with a result that does not depend on the batches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gpuprior.data import spelling
from gpuprior.data.table import Table, counts_of
from gpuprior.runtime.partitions import Partitions

KEPT_HASHES = 1 << 14  # more labels than this are counted to within about 1%
LABELS_AT_ONCE = 1 << 21


def _counted(table: Table, name: str) -> tuple[spelling.Text, np.ndarray]:
    text, places = table.labels(name)
    counts = counts_of(text, places) * ~spelling.absent(text)
    return text.filter(counts > 0), counts[counts > 0]


def _hashes(text: spelling.Text) -> np.ndarray:
    from pandas.util import hash_array

    return hash_array(text.to_numpy(zero_copy_only=False), categorize=False)


@dataclass(frozen=True, eq=False)
class Distinct:
    """The labels of least hash, with their rows: a fair sample of the labels, and all of them if few."""

    hashes: np.ndarray
    counts: np.ndarray
    rows: int

    @classmethod
    def of(cls, table: Table, name: str) -> Distinct:
        text, counts = _counted(table, name)
        return cls._least(_hashes(text), counts, int(counts.sum()))

    @classmethod
    def _least(cls, hashes: np.ndarray, counts: np.ndarray, rows: int) -> Distinct:
        unique, at = np.unique(hashes, return_inverse=True)
        return cls(unique[:KEPT_HASHES], np.bincount(at, counts)[:KEPT_HASHES], rows)

    def __add__(self, other: Distinct) -> Distinct:
        return self._least(
            np.append(self.hashes, other.hashes), np.append(self.counts, other.counts), self.rows + other.rows
        )

    @property
    def count(self) -> int:
        kept = len(self.hashes)
        return kept if kept < KEPT_HASHES else round((kept - 1) * 2.0**64 / float(self.hashes[-1]))

    @property
    def repeated(self) -> int:
        """How many of the sample are in more than one row."""
        return int((self.counts > 1).sum())


def _totals(counted: list[Any]) -> Any:
    totals = pa.concat_tables(counted).group_by("label", use_threads=False).aggregate([("rows", "sum")])
    return totals.select(["label", "rows_sum"]).rename_columns(["label", "rows"])


def most_frequent(tables: Partitions[list[Table]], name: str, distinct: int, most: int) -> dict[str, int]:
    """Exact counts, from the largest down and then by label. Many labels are counted a share at a time."""
    passes = math.ceil(distinct / LABELS_AT_ONCE) or 1

    def share(table: Table, turn: int) -> Any:
        text, counts = _counted(table, name)
        found = pa.table({"label": text, "rows": counts})
        return found.filter(_hashes(text) % np.uint64(passes) == turn) if passes > 1 else found

    best: list[Any] = []
    for turn in range(passes):
        counted = tables.sum(lambda own, turn=turn: [_totals([share(table, turn) for table in own])])  # type: ignore[misc]
        totals = _totals(counted) if len(counted) > 1 else counted[0]
        ranked = pa.concat_tables([*best, totals]).sort_by([("rows", "descending"), ("label", "ascending")])
        best = [ranked[:most]]
    return dict(zip(*best[0].to_pydict().values(), strict=True))
