"""Every kernel compiles for sm_90, with the argument types that its launcher really passes."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import standin
from random_forests import random_forest, random_rows

from gpuprior.forest import walk
from gpuprior.forest.moves import Link
from gpuprior.runtime.device import move

cupy = pytest.importorskip("cupy", reason="CuPy has wheels for Linux and Windows only")


def compile_for_sm_90(kernel, args):
    from cuda.bindings import nvrtc
    from cuda.pathfinder import find_nvidia_header_directory
    from cupyx.jit import _compile, _cuda_types

    types = tuple(
        _cuda_types.CArray(a.dtype, a.ndim, True, True) if a.ndim else _cuda_types.Scalar(a.dtype)
        for a in args
    )
    made = _compile.transpile(kernel._func, ['extern "C"', "__global__"], "cuda", types, _cuda_types.void)
    headers = "".join(f"#include <cupy/{name}.cuh>\n" for name in ("complex", "carray", "atomics"))
    own = Path(cupy.__file__).parent / "_core/include"
    folders = [own, *(own / "cupy/_cccl").iterdir(), find_nvidia_header_directory("cudart")]
    options = [
        "-arch=sm_90",
        "--ptxas-options=-v",
        "-std=c++17",
        "-DCUPY_JIT_MODE",
        "--device-as-default-execution-space",
    ]
    options = [option.encode() for option in options + [f"-I{folder}" for folder in folders]]
    _, program = nvrtc.nvrtcCreateProgram((headers + made.code).encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    # A block of 512 threads launches only if each needs at most 128 registers.
    assert int(re.search(rb"Used (\d+) registers", log)[1]) <= 128


@pytest.fixture(scope="module")
def arguments():
    forest = random_forest(0, trees=2, leaves=4)
    with standin.install():
        matrix = move(random_rows(0, forest, 3).T, "cuda")
        leaves = walk.Leaves.of(forest, matrix)
        leaves.gather(forest.leaf_values)
        leaves.scatter(walk.sums(forest, matrix))
        return dict(standin.launches)


@pytest.fixture
def kernels():
    return import_module("gpuprior.forest.cuda_kernels")


SHAPES = {
    "plain": (28, 5, 32, 6, False, 384, 1),
    "wide, deep, with categories": (200, 8, 32, 9, True, 32, 16),
    "long links": (9000, 14, 64, 9, True, 1, 512),
}


def with_links(args, shape):
    return (*args[:6], args[6].astype(f"int{shape.link_bits}"), *args[7:])


@pytest.mark.parametrize(("kind", "link"), [*zip([*SHAPES, "plain"], Link, strict=True)])
def test_respond_compiles(kernels, arguments, kind, link):
    shape = kernels.Shape(*SHAPES[kind])
    compile_for_sm_90(kernels.respond_kernel(shape, link), with_links(arguments["respond"], shape))


@pytest.mark.parametrize(("kind", "dtype"), [*zip(SHAPES, [np.uint8, np.int32, np.uint16], strict=True)])
def test_label_compiles(kernels, arguments, kind, dtype):
    shape = kernels.Shape(*SHAPES[kind])
    *args, labels, out = with_links(arguments["label"], shape)
    compile_for_sm_90(kernels.label_kernel(shape), (*args, labels.astype(dtype), out.astype(dtype)))


def test_the_gradient_kernels_compile(kernels, arguments):
    compile_for_sm_90(kernels.gather_kernel, arguments["gather_kernel"])
    for shared in (True, False):
        compile_for_sm_90(kernels.scatter_kernel(shared), arguments["scatter"])


def test_the_stand_in_offers_nothing_that_cupy_lacks():
    assert [name for name in standin.CUPY_FUNCTIONS if not hasattr(cupy, name)] == []
