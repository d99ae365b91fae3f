"""Every kernel compiles for sm_90 as CuPy would compile it, and stays as lean as can be counted."""

import io
import re
import struct
from typing import NamedTuple

import numpy as np
import pytest

from gpuprior.forest import walk
from gpuprior.forest.moves import Link, Moves
from gpuprior.forest.samples import random_forest, random_rows
from gpuprior.forest.shap.plan import Plan
from gpuprior.runtime.device import cast, histogram, move, namespace


class Compiled(NamedTuple):
    registers: int
    spilt: int
    instructions: int


def instructions_in(cubin):
    """An ELF file's executable sections hold 16 bytes for each."""
    (start,), (size, count) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3A)
    sections = [struct.unpack_from("<8xQ16xQ", cubin, start + size * at) for at in range(count)]
    return sum(length for flags, length in sections if flags & 4) // 16


@pytest.fixture
def compiled(gpu, monkeypatch):
    """Runs some work, and gives what NVRTC makes of the one kernel of that name which it needs."""
    from cupy.cuda import compiler

    from gpuprior.forest import cuda_kernels

    def compile_for_sm_90(name, work):
        asked, usual, cubins, log = [], compiler._compile_module_with_cache, [], io.StringIO()
        nvrtc = compiler._compile_using_nvrtc_no_warning

        def noting(source, options=(), **rest):
            asked.append((source, options, rest))
            return usual(source, options, **rest)

        def keeping(source, options, *rest):
            assert "-ftz=true" in options
            cubins.append(nvrtc(source, (*options, "--ptxas-options=-v"), *rest))
            raise StopIteration  # before CuPy loads it

        for kind in ("respond", "label", "gather", "scatter"):
            getattr(cuda_kernels, f"{kind}_kernel").cache_clear()
        with monkeypatch.context() as patched:
            patched.setattr(compiler, "_compile_module_with_cache", noting)
            work()
            ((source, options, rest),) = [own for own in asked if re.search(rf"void {name}\w*\(", own[0])]
            patched.setattr(compiler, "_compile_using_nvrtc_no_warning", keeping)
            with pytest.raises(StopIteration):
                compiler._compile_with_cache_cuda(
                    source, options, **rest | {"arch": "90", "cache_in_memory": True, "log_stream": log}
                )
        registers, spilt = (
            int(re.search(rf"(\d+) {what}", log.getvalue())[1]) for what in ("registers", "bytes spill")
        )
        return Compiled(registers, spilt, instructions_in(cubins[0][0]))

    return compile_for_sm_90


def responding(link=Link.LOGIT, variants=1, **options):
    forest = random_forest(0, **{"features": 28, "leaves": 200, "depth": 6, "categories": ()} | options)
    features = len(forest.categorical)
    moves = Moves(np.zeros((variants, features), np.float32), *Moves.none(features)[1:])
    matrix, prior = move(random_rows(0, forest, 3).T, "cuda"), move(np.zeros((forest.outputs, 1)), "cuda")
    return lambda: walk.respond(forest, matrix, prior, link, moves)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 34),
        ({"variants": 11}, 48),
        ({"link": Link.IDENTITY, "features": 200, "depth": 12, "categories": (1,)}, 48),
        ({"link": Link.SOFTMAX, "outputs": 3, "categories": (1, 7), "variants": 3}, 72),
        ({"link": Link.LOG, "trees": 1, "leaves": 140_000, "depth": 30}, 48),
    ],
    ids=["plain", "variants", "wide and deep", "everything", "far"],
)
def test_respond_needs_few_registers(compiled, options, most):
    found = compiled("respond", responding(**options))
    assert (found.spilt, found.registers <= most) == (0, True), found


def test_a_categorical_split_slows_only_its_own_trees_and_not_by_much(compiled):
    def per_step(categories):
        deep, shallow = (compiled("respond", responding(depth=own, categories=categories)) for own in (8, 4))
        return (deep.instructions - shallow.instructions) / (4 * 4)

    plain, both_loops = per_step(()), per_step((1,))
    assert plain <= 14.5
    assert plain < both_loops - plain <= 1.7 * plain


@pytest.mark.parametrize("leaves", [20, 900])
def test_the_leaf_kernels_need_few_registers(compiled, leaves):
    forest = random_forest(0, trees=3, leaves=leaves)
    matrix = move(random_rows(0, forest, 3).T, "cuda")
    found, residuals = walk.Leaves.of(forest, matrix), walk.sums(forest, matrix)
    assert compiled("label", lambda: walk.Leaves.of(forest, matrix)).registers <= 32
    assert compiled("gather", lambda: found.gather(forest.leaf_values)).registers <= 32
    assert compiled("scatter", lambda: found.scatter(residuals)).registers <= 32


@pytest.mark.parametrize(("name", "depth"), [("look_up", 4), ("tour", 12)])
def test_the_contribution_kernels_keep_to_their_registers(compiled, name, depth):
    from gpuprior.forest.shap import cuda_kernels

    forest = random_forest(0, trees=2, features=20, leaves=200, depth=depth)
    matrix = move(random_rows(0, forest, 3).T, "cuda")
    for kernel in (cuda_kernels.tables_kernel, cuda_kernels.tour_kernel):
        kernel.cache_clear()
    assert compiled(name, lambda: Plan.of(forest).contributions(matrix)).spilt == 0


@pytest.mark.parametrize("name", ["narrow", "widen", "add_in_fixed_point", "from_fixed_point"])
def test_the_lines_of_c_compile(compiled, name):
    values = move(np.ones((2, 3)), "cuda")

    def work():
        import cupy

        from gpuprior.runtime import gpu

        cupy.clear_memo()
        for own in (gpu.narrow, gpu.widen, gpu._add_in_fixed_point, gpu._from_fixed_point):
            own._elementwise_kernel_memo.clear()
        histogram(namespace(values).arange(3), cast(cast(values, np.float32), np.float64), 3)

    assert compiled(name, work).spilt == 0
