"""Folds and bootstraps. They come from the seed and a row's position or group, never from the
way in which the rows are partitioned."""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from gpuprior.errors import InputError
from gpuprior.runtime.device import Array, namespace, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.stages.rows import Rows

NEVER_HELD_OUT = -1
DEALT_GROUPS = 4096  # with more groups than this, chance alone balances the folds
_POISSON = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(12)])


def mix(keys: Array, salt: int) -> Array:
    """SplitMix64: uniform uint64 hashes of integers."""
    z = keys.astype(np.uint64) + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> np.uint64(shift))) * np.uint64(factor)
    return z ^ (z >> np.uint64(31))


def uniform(keys: Array, salt: int) -> Array:
    return (mix(keys, salt) >> np.uint64(11)).astype(np.float64) / 2**53


@dataclass(frozen=True)
class Fold:
    number: int

    def training(self, rows: Rows) -> Rows:
        return rows.where(rows.fold != self.number)

    def held_out(self, rows: Rows) -> Rows:
        return rows.where(rows.fold == self.number)


@dataclass(frozen=True)
class Bootstrap:
    """Each row, or each group, is drawn a Poisson(1) number of times, which becomes its weight."""

    number: int

    def _draws(self, rows: Rows) -> Array:
        return rows.xp.searchsorted(rows.xp.asarray(_POISSON), uniform(rows.key, self.number))

    def training(self, rows: Rows) -> Rows:
        draws = self._draws(rows)
        return replace(rows, weight=rows.weight * draws).where(draws > 0)

    def held_out(self, rows: Rows) -> Rows:
        return rows.where(self._draws(rows) == 0)


Split: TypeAlias = Fold | Bootstrap


def by_position(parts: Partitions[Rows], folds: int, strata: int, seed: int) -> Partitions[Rows]:
    """Deal each class's rows out in turn, starting each hand at a random fold."""

    def stratum(rows: Rows) -> np.ndarray:
        return to_host(rows.target).astype(np.int16) if strata > 1 else np.zeros(len(rows), np.int16)

    counts = np.array(list(parts.results(lambda rows: np.bincount(stratum(rows), minlength=strata))))
    totals = counts.sum(axis=0)

    def deal(rows: Rows, before: np.ndarray) -> Rows:
        own = stratum(rows)
        order = np.argsort(own, kind="stable")
        rank = np.empty(len(rows), np.int64)
        rank[order] = np.arange(len(rows)) - np.searchsorted(own[order], own[order])
        rank += (np.cumsum(totals) - totals + before)[own]
        fold = (rank + (mix(rank // folds, seed) % np.uint64(folds)).astype(np.int64)) % folds
        key = mix(before.sum() + np.arange(len(rows)), seed)
        return replace(rows, fold=rows.xp.asarray(fold.astype(np.int16)), key=rows.xp.asarray(key))

    return parts.map(deal, list(np.cumsum(counts, axis=0) - counts))


def by_group(parts: Partitions[Rows], folds: int, seed: int) -> Partitions[Rows]:
    """Keep each group in one fold. The rows' keys are their groups' hashes."""

    def groups_in(rows: Rows) -> list[np.ndarray]:
        return [to_host(namespace(rows.key).unique(mix(rows.key, seed))[: DEALT_GROUPS + 1])]

    groups = np.unique(np.concatenate(parts.sum(groups_in)))
    if len(groups) < 2:
        raise InputError("All the rows are in one group, so none can be held out.")

    def deal(rows: Rows) -> Rows:
        key = mix(rows.key, seed)
        turn = key if len(groups) > DEALT_GROUPS else rows.xp.searchsorted(rows.xp.asarray(groups), key)
        return replace(rows, key=key, fold=(turn % folds).astype(np.int16))

    return parts.map(deal)


def usable(parts: Partitions[Rows], splits: list[Split]) -> list[Split]:
    """The splits that leave rows on both sides, which tiny data may not."""
    held, rows = parts.sum(
        lambda own: (np.array([len(split.held_out(own.featureless)) for split in splits]), len(own))
    )
    return [split for split, count in zip(splits, held, strict=True) if 0 < count < rows]
