"""Named sums, which add up over batches and partitions."""

from typing import Any


class Tally(dict[str, Any]):
    def __add__(self, other: "Tally") -> "Tally":
        return Tally({name: self.get(name, 0) + other.get(name, 0) for name in self | other})
