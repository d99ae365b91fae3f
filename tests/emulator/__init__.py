"""The real CuPy on a machine with no GPU.

Device memory is the host's, and g++ builds every kernel: CuPy's own, and the C that `cupyx.jit`
generates from ours. Subnormals are flushed, as they are under CuPy's `-ftz=true`.

A launch fails if one of our kernels indexes past an array, writes past its shared memory, reaches
a barrier with only some threads, or is given an array on another device. Threads and blocks run in
an order that changes, so a missing barrier or a sum that depends on that order shows.

It says nothing of speed. Streams are synchronous, CUB is off, and Thrust and XGBoost run on the host.
"""

import ctypes
import os
import platform
import shutil
import sys
from functools import cache
from importlib.util import find_spec


@cache
def has_real_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def obstacle():
    """Why the emulator cannot run here, or None."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "it needs Linux on x86-64"
    if not shutil.which("g++"):
        return "it needs g++"
    return None if find_spec("cupy") else "it needs CuPy"


@cache
def install():
    """Put the emulator under CuPy, and return its `Machine`."""
    assert "cupy" not in sys.modules, "CuPy binds to the CUDA runtime when it is imported."
    os.environ["CUPY_ACCELERATORS"] = ""
    from emulator import compiler, libraries, machine

    made = machine.Machine()
    made.stand_in_for_cuda()
    compiler.stand_in_for_nvrtc(made)
    libraries.keep_on_the_host(made)
    return made
