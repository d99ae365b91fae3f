"""A forest's plan for contributions: its trees in parts, each with its method. Both devices run it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from hashlib import blake2b
from importlib import import_module
from itertools import pairwise
from threading import Lock
from typing import Any

import numpy as np

from gpuprior.errors import InputError
from gpuprior.forest import walk
from gpuprior.forest.nodes import Forest
from gpuprior.forest.shap import cpu, splits, tables, tour
from gpuprior.forest.shap.splits import Splits
from gpuprior.forest.shap.tables import Tables
from gpuprior.forest.shap.tour import Tour
from gpuprior.runtime.device import Array, device_of, namespace, using

QUICK_TABLE = 64  # entries. With larger ones, a tour is quicker
PART_BYTES = 1 << 23
KEPT_BYTES = 3 << 27  # parts past this are built again for each batch. A forest keeps two plans
_SPLIT_BYTES = 32  # in a part, besides its tables or constants

_one_at_a_time = Lock()


@dataclass(frozen=True, eq=False)
class Part:
    steps: Tables | Tour
    layouts: dict[Any, Any] = field(default_factory=dict)  # where a GPU keeps its copy


@dataclass(frozen=True, eq=False)
class Plan:
    forest: Forest
    base: np.ndarray  # by output: the trees' mean over the rows that are compared with
    kept: list[Part]
    others: list[Callable[[], Tables | Tour]]

    @classmethod
    def of(cls, forest: Forest, reference: np.ndarray | None = None) -> Plan:
        """`reference` is features by rows, on the host. Without it, the covers stand for training's rows."""
        key = "covers" if reference is None else blake2b(np.ascontiguousarray(reference).data).digest()
        with _one_at_a_time:
            plans = forest.layouts.setdefault("shap", {})
            if key not in plans:
                for other in [own for own in plans if "covers" not in (own, key)]:
                    del plans[other]
                plans[key] = _planned(forest, reference)
            return cls(forest, *plans[key])

    def contributions(self, matrix: Array) -> Array:
        """Outputs by features by rows, where the matrix is."""
        kernels = cpu if device_of(matrix) == "cpu" else import_module("gpuprior.forest.shap.cuda_kernels")
        with using("cpu", matrix):
            out = namespace(matrix).zeros((self.forest.outputs, *matrix.shape))
            if out.size:
                kernels.add(self.forest, self.kept, matrix, out)
                for build in self.others:
                    kernels.add(self.forest, [Part(build())], matrix, out)
            return out


Recipe = tuple[int, Callable[[], Tables | Tour]]  # a part's bytes, and what builds it


def _planned(forest: Forest, reference: np.ndarray | None) -> tuple[Any, ...]:
    found, base = splits.of(forest)
    if reference is None:
        recipes = list(_against_covers(found))
    elif (most := found.distinct.max(initial=0)) > tables.MOST_COLUMNS:
        raise InputError(
            f"With reference rows, a path through a tree may test up to {tables.MOST_COLUMNS} distinct "
            "columns, "
            f"but this model has one of {most}. Leave the reference out, or train shallower trees."
        )
    else:
        recipes = list(_in_tables(found, partial(cpu.count, forest, reference)))
        base = walk.sums(forest, reference).mean(axis=1)
    fit = int(np.searchsorted(np.cumsum([size for size, _ in recipes]), KEPT_BYTES, "right"))
    return base, [Part(build()) for _, build in recipes[:fit]], [build for _, build in recipes[fit:]]


def _table_bytes(found: Splits) -> np.ndarray:
    number, size = tables.sizes(found)
    return 4 * number * size + _SPLIT_BYTES


def _stretches(sizes: np.ndarray) -> list[tuple[int, int]]:
    """Cut a list of things into stretches of about PART_BYTES."""
    starts = np.unique((sizes.cumsum() - sizes) // PART_BYTES, return_index=True)[1]
    return list(pairwise([*starts.tolist(), len(sizes)]))


def _in_tables(found: Splits, count: Any) -> Iterator[Recipe]:
    sizes, roots = _table_bytes(found), found.roots
    for start, stop in _stretches(sizes):
        root = roots[np.searchsorted(roots, start, "right") - 1]
        yield sizes[start:stop].sum(), partial(tables.build, found.at(slice(root, stop)), start - root, count)


def _against_covers(found: Splits) -> Iterator[Recipe]:
    if not len(roots := found.roots):
        return
    lengths = np.diff(roots, append=len(found.level))
    quick = np.maximum.reduceat(tables.sizes(found)[1], roots) <= QUICK_TABLE
    quick &= np.cumsum(quick * np.add.reduceat(_table_bytes(found), roots)) <= KEPT_BYTES // 2
    yield from _in_tables(found.at(np.repeat(quick, lengths)), None)

    points = (np.maximum.reduceat(found.distinct, roots) + 1) // 2
    for own in np.unique(points[~quick]).tolist():
        trees = ~quick & (points == own)
        alike, ends = found.at(np.repeat(trees, lengths)), np.append(0, lengths[trees].cumsum())
        sizes = lengths[trees] * (4 * own * tour.CONSTANTS + _SPLIT_BYTES)
        for start, stop in _stretches(sizes):
            yield sizes[start:stop].sum(), partial(tour.build, alike.at(slice(ends[start], ends[stop])), own)
