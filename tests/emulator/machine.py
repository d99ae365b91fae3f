"""The CUDA runtime and driver, as far as CuPy calls them."""

import ctypes
import re
import threading
from collections import Counter
from types import SimpleNamespace

from cupy_backends.cuda.api import driver, runtime

from emulator import compiler

MEMORY = 8 << 30
ALIGNMENT = 512
MOST_THREADS, MOST_SHARED = 1024, 48 << 10
UNSET = 0xA5  # fills new memory, so that nothing can count on zeros
# By `cudaDeviceAttr`: threads in a block, shared memory, warp size, multiprocessors, compute capability.
ATTRIBUTES = {1: MOST_THREADS, 8: MOST_SHARED, 10: 32, 16: 132, 39: 2048, 75: 9, 76: 0}
COPIES = {runtime.memcpyHostToDevice: "uploads", runtime.memcpyDeviceToHost: "downloads"}

_libc, _python = ctypes.PyDLL(None), ctypes.pythonapi
_libc.aligned_alloc.restype, _libc.aligned_alloc.argtypes = ctypes.c_ssize_t, [ctypes.c_size_t] * 2
_libc.free.restype, _libc.free.argtypes = None, [ctypes.c_ssize_t]
_python.PyCapsule_GetName.restype, _python.PyCapsule_GetName.argtypes = ctypes.c_char_p, [ctypes.py_object]
_python.PyCapsule_SetPointer.argtypes = [ctypes.py_object, ctypes.c_void_p]


def _c_type(declared):
    if re.fullmatch(r"(PyObject|struct __pyx_obj\w+) \*", declared.strip()):
        return ctypes.py_object
    return ctypes.c_ssize_t if re.search(r"intptr_t|size_t|\*", declared) else ctypes.c_int


def _replace(module, name, function):
    """Cython modules call each other through capsules, each named by its C signature."""
    setattr(module, name, function)
    if capsule := module.__pyx_capi__.get(name):
        result, listed = re.match(r"(.*?)\((.*)\)", _python.PyCapsule_GetName(capsule).decode()).groups()
        parameters = [] if listed == "void" else listed.split(", ")
        own = sum("__pyx_skip" not in each and "__pyx_opt" not in each for each in parameters)
        callback = ctypes.PYFUNCTYPE(*map(_c_type, [result, *parameters]))(
            lambda *args: function(*args[:own])
        )
        _python.Py_IncRef(ctypes.py_object(callback))  # CuPy frees memory until the very end
        _python.PyCapsule_SetPointer(capsule, ctypes.cast(callback, ctypes.c_void_p))


def _returning(value):
    return lambda *_: value


class Machine:
    """Two GPUs. `counts` tallies launches, syncs, uploads, downloads and compiles."""

    def __init__(self):
        self.gpus = 2
        self.counts = Counter()
        self.boosters = []  # the device that each XGBoost booster asked for
        self.faults = []  # an exception cannot cross the C call that launches a kernel
        self.pinned, self.allocated = {}, {}  # by address: the size, and for a device also its number
        self._thread = threading.local()
        self._modules, self._kernels = [None], [None]

    def current_device(self):
        return getattr(self._thread, "device", 0)

    def _use(self, device):
        self._thread.device = device

    def _allocate(self, size):
        address = _libc.aligned_alloc(ALIGNMENT, -(-size // ALIGNMENT) * ALIGNMENT)
        ctypes.memset(address, UNSET, size)
        return address

    def _malloc(self, size):
        self.allocated[address := self._allocate(size)] = size, self.current_device()
        return address

    def _pin(self, size, flags):
        self.pinned[address := self._allocate(size)] = size
        self.counts["largest pinned"] = max(size, self.counts["largest pinned"])
        return address

    def _free(self, address, free=_libc.free):
        self.allocated.pop(address, None)
        self.pinned.pop(address, None)
        free(address)

    def _attributes(self, address):
        for start, (size, device) in list(self.allocated.items()):
            if start <= address < start + size:
                return runtime.PointerAttributes(device, address, 0, runtime.memoryTypeDevice)
        pinned = any(start <= address < start + size for start, size in list(self.pinned.items()))
        return runtime.PointerAttributes(0, address, address, runtime.memoryTypeHost if pinned else 0)

    def _copy(self, target, source, size, kind, stream=0):
        if kind in COPIES:
            self.counts.update({COPIES[kind]: 1, f"bytes of {COPIES[kind]}": size})
        ctypes.memmove(target, source, size)

    def _fill(self, address, byte, size, stream=0):
        ctypes.memset(address, byte, size)

    def _synchronise(self, *_):
        self.counts["syncs"] += 1

    def _load(self, image):
        """An image is the path of a library that g++ built, or else real code, which cannot run."""
        self._modules.append(None if image.startswith(b"\x7fELF") else compiler.Library(image.decode()))
        return len(self._modules) - 1

    def _kernel(self, module, name):
        self._kernels.append(SimpleNamespace(name=name, library=self._modules[module]))
        return len(self._kernels) - 1

    def _launch(self, number, *settings):
        *sizes, shared, _stream, arguments, _extra = settings
        kernel, (_, grid_y, grid_z, block_x, block_y, block_z) = self._kernels[number], sizes
        self.counts.update(["launches", f"launches of {kernel.name}"])
        fits = (
            grid_y == grid_z == block_z == 1 and block_x * block_y <= MOST_THREADS and shared <= MOST_SHARED
        )
        if not fits or not all(sizes):
            self.faults.append(f"{kernel.name}: a GPU would refuse {sizes} with {shared} shared bytes")
        elif fault := kernel.library.launch(kernel.name, sizes[0], block_x, block_y, shared, arguments):
            self.faults.append(f"{kernel.name}: {fault}")

    def raise_faults(self):
        faults, self.faults = self.faults, []
        assert not faults, faults[0]

    def stand_in_for_cuda(self):
        idle = """_ensure_context streamDestroy streamWaitEvent eventRecord eventDestroy eventSynchronize
            deviceEnablePeerAccess _deviceEnsurePeerAccess"""
        handles = (
            "streamCreate streamCreateWithFlags streamCreateWithPriority eventCreate eventCreateWithFlags"
        )
        functions = {
            **dict.fromkeys(idle.split(), _returning(None)),
            **dict.fromkeys(handles.split(), _returning(77)),
            **dict.fromkeys(["streamIsCapturing", "eventQuery", "deviceCanAccessPeer"], _returning(0)),
            **dict.fromkeys(["streamSynchronize", "deviceSynchronize"], self._synchronise),
            **dict.fromkeys(["memcpy", "memcpyAsync"], self._copy),
            **dict.fromkeys(["memset", "memsetAsync"], self._fill),
            **dict.fromkeys(["free", "freeHost"], self._free),
            "malloc": self._malloc,
            "hostAlloc": self._pin,
            "memGetInfo": _returning((MEMORY, MEMORY)),
            "pointerGetAttributes": self._attributes,
            "pointerGetMemoryType": lambda address: self._attributes(address).type,
            "getDevice": self.current_device,
            "setDevice": self._use,
            "getDeviceCount": lambda: self.gpus,
            "getDeviceProperties": _returning(
                {"name": b"emulated", "totalGlobalMem": MEMORY, "warpSize": 32}
            ),
            "deviceGetAttribute": lambda attribute, device: ATTRIBUTES.get(attribute, 0),
            "driverGetVersion": _returning(13000),
        }
        for name, function in functions.items():
            _replace(runtime, name, function)
        for name, function in {
            "moduleLoadData": self._load,
            "moduleGetFunction": self._kernel,
            "moduleUnload": _returning(None),
            "funcGetAttribute": _returning(MOST_THREADS),
            "launchKernel": self._launch,
        }.items():
            _replace(driver, name, function)
