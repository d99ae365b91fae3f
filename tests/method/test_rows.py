"""Joining encoded rows."""

import weakref

import numpy as np
import pytest

from gpuprior.method.rows import LabelledRows, concatenate, gathered


def part(size, order="C"):
    rng = np.random.default_rng(size)
    return LabelledRows.of(rng.random((3, size), np.float32).copy(order), rng.random(size), rng.random(size))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dropped", [0, 4])
@pytest.mark.parametrize("sizes", [[5], [5, 0], [0, 2, 7], [3, 1, 6]])
def test_gathered_rows_are_the_parts_in_order(sizes, dropped, order):
    parts = [part(size, order) for size in sizes]
    found, expected = gathered(iter(parts), sum(sizes) + dropped), concatenate(parts)
    for name, array in expected.arrays().items():
        np.testing.assert_array_equal(found.arrays()[name], array, strict=True)


def test_gathering_holds_no_more_than_a_few_parts():
    alive, most = weakref.WeakSet(), []

    def parts():
        for _ in range(20):
            alive.add(own := part(5))
            most.append(len(alive))
            yield own

    assert len(gathered(parts(), 100)) == 100
    assert max(most) <= 3
