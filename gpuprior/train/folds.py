"""Folds and bootstraps. They come from the seed and a row's position or group, never from the
way in which the rows are partitioned."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gpuprior.errors import InputError
from gpuprior.method.rows import FoldedRows, LabelledRows, concatenate
from gpuprior.runtime.device import Array, to_host
from gpuprior.runtime.partitions import Partitions

NEVER_HELD_OUT = -1
SAMPLE_CELLS, SAMPLE_ROWS = 1 << 22, 1 << 16
DEALT = 4096  # with more rows or groups than this in a class, chance alone balances the folds
_POISSON = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(12)])


def mix(keys: Array, salt: int) -> Array:
    """SplitMix64: uniform uint64 hashes of integers."""
    z = keys.astype(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for bits, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> np.uint64(bits))) * np.uint64(factor)
    return z ^ (z >> np.uint64(31))


def uniform(keys: Array, salt: int) -> Array:
    return (mix(keys, salt) >> np.uint64(11)).astype(np.float64) / 2**53


def sample(parts: Partitions[LabelledRows]) -> LabelledRows:
    """Enough rows for quantiles, on the host."""
    shapes = list(parts.results(lambda rows: rows.matrix.shape))
    sizes = [rows for _, rows in shapes]
    share = max(1000, min(SAMPLE_ROWS, SAMPLE_CELLS // shapes[0][0])) / sum(sizes)

    def sampled(rows: LabelledRows, first: int) -> list[LabelledRows]:
        return [rows.where(uniform(first + rows.xp.arange(len(rows)), 0) < share).on_host()]

    return concatenate(parts.map(sampled, (np.cumsum(sizes) - sizes).tolist()).sum(lambda own: own))


@dataclass(frozen=True)
class Fold:
    number: int

    def training(self, rows: FoldedRows) -> FoldedRows:
        return rows.where(rows.fold != self.number)

    def held_out(self, rows: FoldedRows) -> FoldedRows:
        return rows.where(rows.fold == self.number)


@dataclass(frozen=True)
class Bootstrap:
    """Each row, or each group, is drawn a Poisson(1) number of times, which becomes its weight."""

    number: int

    def _draws(self, rows: FoldedRows) -> Array:
        return rows.xp.searchsorted(rows.xp.asarray(_POISSON), uniform(rows.key, self.number))

    def training(self, rows: FoldedRows) -> FoldedRows:
        draws = self._draws(rows)
        return replace(rows, weight=rows.weight * draws).where(draws > 0)

    def held_out(self, rows: FoldedRows) -> FoldedRows:
        return rows.where(self._draws(rows) == 0)


type Split = Fold | Bootstrap


def deal(parts: Partitions[LabelledRows], folds: int, classes: int, seed: int) -> Partitions[FoldedRows]:
    """Deal each class out among the folds in turn, with each group as one card."""
    sizes = list(parts.results(len))

    def keyed(rows: LabelledRows, first: int) -> FoldedRows:
        key = mix(rows.group[0] if len(rows.group) else first + rows.xp.arange(len(rows)), seed)
        return FoldedRows.of_labelled(rows, key, key % np.uint64(folds))

    def least_keys(rows: FoldedRows) -> tuple[list[np.ndarray], ...]:
        keys, target = to_host(rows.key), to_host(rows.target)
        strata = [keys[target == label] for label in range(classes)] or [keys]
        # Asked for counts, NumPy sorts. Its hash table is ten times slower on keys that never repeat.
        return tuple([np.unique(own, return_counts=True)[0][: DEALT + 1].copy()] for own in strata)

    by_chance = parts.map(keyed, (np.cumsum(sizes) - sizes).tolist())
    strata = sorted((np.unique(np.concatenate(own)) for own in by_chance.sum(least_keys)), key=len)
    if len(np.unique(np.concatenate(strata))) < 2 <= sum(sizes):
        raise InputError("All the rows are in one group, so none can be held out.")
    in_turn = np.concatenate([own[: len(own) * (len(own) <= DEALT)] for own in strata])
    keys, turns = np.unique(in_turn, return_index=True)  # a group of several classes goes with its rarest
    dealt = turns.argsort().argsort() % folds

    def in_hands(rows: FoldedRows) -> FoldedRows:
        xp = rows.xp
        at = xp.searchsorted(xp.asarray(keys[:-1]), rows.key)
        fold = xp.where(xp.asarray(keys)[at] == rows.key, xp.asarray(dealt.astype(np.int16))[at], rows.fold)
        return replace(rows, fold=fold)

    return by_chance.map(in_hands) if len(keys) else by_chance


def all_in(parts: Partitions[LabelledRows], fold: int) -> Partitions[FoldedRows]:
    def numbered(rows: LabelledRows) -> FoldedRows:
        return FoldedRows.of_labelled(
            rows, rows.xp.zeros(len(rows), np.uint64), rows.xp.full(len(rows), fold)
        )

    return parts.map(numbered)


def usable(parts: Partitions[FoldedRows], splits: list[Split]) -> list[Split]:
    """The splits that leave rows on both sides, which tiny data may not."""
    held, rows = parts.sum(
        lambda own: (np.array([len(split.held_out(own.featureless)) for split in splits]), len(own))
    )
    return [split for split, count in zip(splits, held, strict=True) if 0 < count < rows]
