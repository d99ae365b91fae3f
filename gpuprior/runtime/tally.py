"""Named sums, which add up over batches and partitions."""

from typing import Any


class Tally(dict[Any, Any]):
    def __add__(self, other: Tally) -> Tally:
        return Tally(self | other | {name: self[name] + other[name] for name in self if name in other})
