"""Known labels, and the other spellings that can only mean one of them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuprior.data import spelling
from gpuprior.data.spelling import Text
from gpuprior.data.table import SAY_DECIMAL, Table, per_row
from gpuprior.runtime.device import Array

UNSEEN = -1


class Vocabulary:
    """Another spelling of a label is accepted where it can mean only that one.

    `1e3` is 1000 only among numbers, and `N` is false only among truth values.

    >>> Vocabulary(["false", "true"]).find(pa.array(["t", "No", "1.0", "NULL", "maybe"])).tolist()
    [1.0, 0.0, 1.0, nan, -1.0]
    """

    def __init__(self, labels: Sequence[object]) -> None:
        self.exact = pa.array([str(label) for label in labels], pa.string())

    @cached_property
    def of_numbers(self) -> bool:
        return spelling.are_numbers(self.exact)

    @cached_property
    def of_truths(self) -> bool:
        return spelling.are_truths(self.exact)

    def keys(self, text: Text, decimal: str | None = None) -> Text:
        """What the spellings of one label share."""
        keys = spelling.loosely(text)
        if self.of_numbers:
            numbers, _ = spelling.parse_numbers(text, decimal)
            exact = pa.array(numbers, mask=~(abs(numbers) < 2**53))
            unclear = np.isnan(numbers) & spelling.matches(text, spelling.THOUSANDS_OR_DECIMAL)
            keys = pc.if_else(unclear, None, pc.coalesce(spelling.spelt(exact), keys))
        return pc.coalesce(spelling.spelt(pa.array(spelling.truths(keys))), keys) if self.of_truths else keys

    @cached_property
    def _clear_keys(self) -> Text:
        keys = self.keys(self.exact)
        first = pc.index_in(keys, keys).to_numpy()
        return pc.if_else(np.bincount(first)[first] == 1, keys, None)

    def find(self, text: Text, decimal: str | None = None) -> np.ndarray:
        """Each label's code as float32: NaN where it is absent, UNSEEN where it is unknown."""
        codes = pc.index_in(text, self.exact)
        if codes.null_count > text.null_count:
            loose = pc.index_in(self.keys(text, decimal), self._clear_keys, skip_nulls=True)
            # A mark for null comes last, since a model may hold one as a level.
            codes = pc.coalesce(codes, loose, pc.if_else(spelling.absent(text), None, np.int32(UNSEEN)))
        return codes.to_numpy(zero_copy_only=False).astype(np.float32)

    def code(self, label: object) -> int:
        return int(np.nan_to_num(self.find(pa.array([str(label).strip()]))[0], nan=UNSEEN))

    def encode(self, table: Table, name: str) -> tuple[Array, int]:
        """A column's codes, with NaN for missing and unseen labels, and how many were unseen."""
        text, places = table.labels(name)
        codes = self.find(text, table.dialect.decimal)
        if not (unseen := codes == UNSEEN).any():
            return per_row(codes, places, np.nan), 0
        if self.of_numbers and not table.dialect.decimal:
            unclear = unseen & spelling.matches(text, spelling.THOUSANDS_OR_DECIMAL)
            if unclear.any() and (bad := per_row(unclear, places, False)).any():
                table.refuse(bad, name, "column", f"which could be either of two codes. {SAY_DECIMAL}")
        codes[unseen] = np.nan
        return per_row(codes, places, np.nan), int(per_row(unseen, places, False).sum())
