"""g++ in place of NVRTC. What it builds is kept between runs, in the user's cache folder."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
HEADER = '#include "cuda.h"\n'
REPLACED = ("atomics.cuh", "complex.cuh", "float16.cuh", "cuda_workaround.h")  # by cuda.h


def _digest(*texts):
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


def _build(source, target, *options):
    """The target appears whole, since several processes may want it at once."""
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            given, built = Path(folder) / "source", Path(folder) / "built"
            given.write_text(source)
            command = [
                "g++",
                "-std=c++17",
                "-O1",
                "-w",
                "-fpermissive",
                "-fPIC",
                *options,
                given,
                "-o",
                built,
            ]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr[:3000]
            built.replace(target)
    return target


@cache
def _workshop():
    """The folder of built code, and the options that find our header, precompiled, and CuPy's."""
    headers = Path(find_spec("cupy").origin).parent / "_core/include"
    sources = [(HERE / name).read_text() for name in ("cuda.h", "launch.cpp", "compiler.py")]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = home / "gpuprior-emulator" / _digest(*sources, (headers / "cupy/carray.cuh").read_text())
    (folder / "cupy").mkdir(parents=True, exist_ok=True)
    for name in REPLACED:
        (folder / "cupy" / name).touch()
    options = [f"-I{folder}", f"-I{HERE}", f"-I{headers}"]
    _build(sources[0], folder / "cuda.h.gch", *options, "-x", "c++-header")
    return folder, options


@cache
def _launcher():
    built = _build((HERE / "launch.cpp").read_text(), _workshop()[0] / "launch.so", "-shared", "-x", "c++")
    launch = ctypes.PyDLL(built, ctypes.RTLD_GLOBAL).launch  # it holds the GIL, so launches take turns
    launch.restype = ctypes.c_char_p
    launch.argtypes = [ctypes.c_void_p, ctypes.c_bool, *[ctypes.c_uint] * 4, ctypes.c_void_p]
    return launch


class Library:
    """One compiled module."""

    def __init__(self, path):
        self._launch, self._code = _launcher(), ctypes.CDLL(path)
        self._waits = ctypes.c_bool.in_dll(self._code, "threads_wait").value

    def launch(self, name, blocks, block_x, block_y, shared, arguments):
        """Run a kernel. Returns its fault, or None."""
        entry = ctypes.cast(getattr(self._code, f"enter_{name}"), ctypes.c_void_p)
        fault = self._launch(entry, self._waits, blocks, block_x, block_y, shared, arguments)
        return fault and fault.decode()


def _as_cpp(source, from_jit):
    source = re.sub(r"extern\s+__shared__ ([\w ]+?) (\w+)\[\];", r"\1* \2 = (\1*)dynamic_shared;", source)
    if from_jit:
        source = source.replace("CArray<", "CheckedArray<")
    entries = [
        f'extern "C" void enter_{name}(void** arguments) {{ call({name}, arguments); }}'
        for name in re.findall(r"__global__\s+void\s+(\w+)", source)
    ]
    waits = "true" if re.search("__sync|__shfl", source) else "false"
    return "\n".join([HEADER, source, *entries, f'extern "C" const bool threads_wait = {waits};'])


def stand_in_for_nvrtc(machine):
    import cupy
    from cupyx.jit._interface import _JitRawKernel

    def compile_module(source, options=(), **_):
        from_jit = "-DCUPY_JIT_MODE" in options
        machine.counts.update(["compiles", *["compiles of ours"] * from_jit])
        (folder, includes), source = _workshop(), _as_cpp(source, from_jit)
        built = _build(source, folder / f"{_digest(source)}.so", *includes, "-shared", "-x", "c++")
        Library(built)  # if it cannot load, this raises here, and not within a call from C
        module = cupy.cuda.function.Module()
        module.load(bytes(built))
        return module

    def checked_launch(kernel, grid, block, args, *rest, launch=_JitRawKernel.__call__, **options):
        homes = {own.device.id for own in args if isinstance(own, cupy.ndarray)}
        assert homes == {machine.current_device()}, f"{kernel.__name__} got arrays on the devices {homes}"
        launch(kernel, grid, block, args, *rest, **options)
        machine.raise_faults()

    cupy.cuda.compiler._compile_module_with_cache = compile_module
    _JitRawKernel.__call__ = checked_launch
