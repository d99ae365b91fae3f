"""The forest as flat arrays, and the order of its leaves."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpuprior.errors import InputError

# Trees keep XGBoost's node numbers, so that leaves can be compared with its own. Thresholds are
# float32 because it compares in float32, where ties are common.
NODE_ARRAYS = {
    "left": np.int32,  # child within the tree; -1 at a leaf
    "right": np.int32,
    "feature": np.int32,
    "value": np.float32,  # a split's threshold or a leaf's value
    "default_left": np.bool_,  # where a missing value goes
    "code_counts": np.int32,  # how many of `codes` the node lists
    "gain": np.float32,
    "cover": np.float32,
}
TREE_ARRAYS = {"sizes": np.int32, "output": np.int32}
ARRAYS = {**NODE_ARRAYS, **TREE_ARRAYS, "codes": np.int32, "categorical": np.bool_}
CODE_LIMIT = 1 << 24  # float32 holds every whole number below this


def starts_of(counts: Any) -> np.ndarray:
    """Where each run begins when runs of these lengths lie end to end, then where the last ends."""
    starts = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=starts[1:])
    return starts


def ranges(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Runs of whole numbers, end to end.

    >>> ranges(np.array([7, 2]), np.array([2, 3])).tolist()
    [7, 8, 2, 3, 4]
    """
    starts = starts_of(counts)
    return np.repeat(firsts - starts[:-1], counts) + np.arange(starts[-1])


@dataclass(frozen=True, eq=False)
class Order:
    """A forest's live nodes, with each tree's leaves ranked from left to right."""

    splits: np.ndarray  # tree by tree, parents before children
    leaves: np.ndarray  # tree by tree, by rank
    leaf_starts: np.ndarray  # each tree's stretch of `leaves`
    first: np.ndarray  # per node: the rank of its leftmost leaf
    count: np.ndarray  # per node: the leaves under it
    depth: np.ndarray  # per node


@dataclass(frozen=True, eq=False)
class Forest:
    """Trees laid end to end.

    A numeric split sends `x >= value` right. A split on a categorical feature sends its listed
    codes right and every other number left. Each tree adds to one of `outputs` margins.
    """

    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    value: np.ndarray
    default_left: np.ndarray
    code_counts: np.ndarray
    gain: np.ndarray
    cover: np.ndarray
    sizes: np.ndarray
    output: np.ndarray
    codes: np.ndarray
    categorical: np.ndarray
    outputs: int

    @classmethod
    def empty(cls, categorical: Sequence[bool], outputs: int) -> Forest:
        arrays: dict[str, Any] = {name: np.empty(0, dtype) for name, dtype in ARRAYS.items()}
        return cls(**arrays | {"categorical": np.array(categorical, bool)}, outputs=outputs)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def trees(self) -> int:
        return len(self.sizes)

    @cached_property
    def layouts(self) -> dict[Any, Any]:
        """Where each device keeps its own form of this forest."""
        return {}

    @cached_property
    def split_layouts(self) -> dict[Any, Any]:
        """Likewise, for what does not depend on the leaves' values."""
        return {}

    @cached_property
    def starts(self) -> np.ndarray:
        return starts_of(self.sizes)

    @cached_property
    def root(self) -> np.ndarray:
        """Per node, the place of its tree's root."""
        return np.repeat(self.starts[:-1], self.sizes)

    @cached_property
    def order(self) -> Order:
        """Walk from the roots, a level at a time, since pruning leaves dead nodes behind."""
        left, right = self.root + self.left, self.root + self.right
        depth = np.full(len(left), -1, np.int32)
        levels: list[np.ndarray] = []
        level, reached = self.starts[:-1], 0
        while len(level) and reached <= len(left):
            depth[level], reached = len(levels), reached + len(level)
            levels.append(level[self.left[level] >= 0])
            level = np.concatenate([left[levels[-1]], right[levels[-1]]])
        if reached != (depth >= 0).sum():
            raise InputError("a tree reaches one node by two paths")
        count, first = np.ones(len(left), np.int32), np.zeros(len(left), np.int32)
        for level in reversed(levels):
            count[level] = count[left[level]] + count[right[level]]
        for level in levels:
            first[left[level]], first[right[level]] = first[level], first[level] + count[left[level]]
        leaf_starts = starts_of(count[self.starts[:-1]])
        live = np.flatnonzero((depth >= 0) & (self.left < 0))
        leaves = np.empty_like(live)
        leaves[np.repeat(leaf_starts[:-1], np.diff(leaf_starts)) + first[live]] = live
        splits = np.concatenate([np.empty(0, np.int64), *levels])
        splits = splits[np.argsort(self.root[splits], kind="stable")]
        return Order(splits, leaves, leaf_starts, first, count, depth)

    @property
    def leaf_values(self) -> np.ndarray:
        return self.value[self.order.leaves]

    def codes_of(self, nodes: np.ndarray) -> np.ndarray:
        """The codes that these nodes list, end to end."""
        return self.codes[ranges(starts_of(self.code_counts)[nodes], self.code_counts[nodes])]

    def with_leaf_values(self, values: np.ndarray) -> Forest:
        value = self.value.copy()
        value[self.order.leaves] = values
        forest = replace(self, value=value)
        vars(forest).update({name: getattr(self, name) for name in ("root", "order", "split_layouts")})
        return forest

    def raised_by(self, offsets: np.ndarray) -> Forest:
        """With a constant added to each output's margin, in its first tree."""
        values, starts = self.leaf_values, self.order.leaf_starts
        for output, tree in zip(*np.unique(self.output, return_index=True), strict=True):
            values[starts[tree] : starts[tree + 1]] += offsets[output]
        return self.with_leaf_values(values)

    def as_difference(self) -> Forest:
        """Two outputs as one: a softmax over two classes is a logit of their difference."""
        signs = np.repeat(2 * self.output - 1, np.diff(self.order.leaf_starts))
        return replace(self.with_leaf_values(signs * self.leaf_values), output=0 * self.output, outputs=1)

    def prefix(self, trees: int) -> Forest:
        """The forest's first trees."""
        nodes = self.starts[min(trees, self.trees)]
        cut = {name: getattr(self, name)[:nodes] for name in NODE_ARRAYS}
        cut |= {name: getattr(self, name)[:trees] for name in TREE_ARRAYS}
        return replace(self, codes=self.codes[: cut["code_counts"].sum()], **cut)

    def importance(self) -> np.ndarray:
        """Each feature's share of the loss that the splits removed in training."""
        splits = self.order.splits
        gain = np.bincount(self.feature[splits], self.gain[splits], len(self.categorical))
        return gain / (gain.sum() or 1)

    def directions(self, least_splits: int) -> np.ndarray:
        """For each feature, 1 or -1 if it has that many splits and all keep that direction; else 0."""
        order, features = self.order, len(self.categorical)
        low, high = self.value.copy(), self.value.copy()  # of the leaves under each node
        left, right, depth = self.root + self.left, self.root + self.right, order.depth[order.splits]
        for level in range(depth.max(initial=-1), -1, -1):
            at = order.splits[depth == level]
            low[at], high[at] = (
                np.minimum(low[left[at]], low[right[at]]),
                np.maximum(high[left[at]], high[right[at]]),
            )
        at = order.splits
        splits, rising, falling = (
            np.bincount(self.feature[at], counted, features)
            for counted in (None, high[left[at]] <= low[right[at]], low[left[at]] >= high[right[at]])
        )
        return (
            ((rising == splits).astype(int) - (falling == splits))
            * (splits >= least_splits)
            * ~self.categorical
        )

    def checked(self) -> Forest:
        """For trees that another library made."""
        try:
            self.check()
        except InputError as fault:
            raise InputError(f"The model's trees cannot be used: {fault}.") from None
        return self

    def check(self) -> None:
        """Refuse a forest that would lead a kernel outside its arrays."""

        def require(holds: Any, what: str) -> None:
            if not np.all(holds):
                raise InputError(what)

        for name, dtype in ARRAYS.items():
            array = getattr(self, name)
            require(array.ndim == 1 and array.dtype == dtype, f'"{name}" has the wrong type')
        require(self.sizes > 0, "a tree has no nodes")
        require([len(getattr(self, n)) == self.starts[-1] for n in NODE_ARRAYS], "nodes are missing")
        require(len(self.output) == self.trees, "trees are missing")
        require((self.output >= 0) & (self.output < self.outputs), "a tree has an unknown class")
        require(self.code_counts >= 0, "a node lists a negative number of categories")
        require(self.code_counts.sum() == len(self.codes), "categories are missing")
        require((self.codes >= 0) & (self.codes < CODE_LIMIT), "a category code is out of range")
        require(self.left >= -1, "a node's child is outside its tree")
        split, size = self.left >= 0, np.repeat(self.sizes, self.sizes)
        for child in (self.left, self.right):
            require(((child > 0) & (child < size))[split], "a node's child is outside its tree")
        tested = self.feature[self.order.splits]
        require((tested >= 0) & (tested < len(self.categorical)), "a split is on an unknown column")
        numeric = self.order.splits[~self.categorical[tested]]
        require(~np.isnan(self.value[numeric]), "a threshold is not a number")
        require(self.code_counts[numeric] == 0, "a split on a numeric column lists categories")
        require(np.isfinite(self.leaf_values), "a leaf's value is not finite")


def join(forests: Sequence[Forest]) -> Forest:
    """One forest whose margin is the sum of theirs."""
    names = [*NODE_ARRAYS, *TREE_ARRAYS, "codes"]
    arrays: dict[str, Any] = {n: np.concatenate([getattr(f, n) for f in forests]) for n in names}
    return replace(forests[0], **arrays)
