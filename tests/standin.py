"""A GPU for machines without one.

`install()` puts stand-ins for `cupy` and `cupyx` in `sys.modules`. Their arrays, like CuPy's,
refuse to mix with NumPy's or to become one unasked. Kernels run as plain Python, each CUDA
thread a generator that pauses at `syncthreads`, with every index checked.
"""

import ast
import inspect
import operator
import sys
import textwrap
import threading
from contextlib import contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import scipy.special
import xgboost

from gpuprior.runtime import device

launches = []  # (kernel's name, its arguments), for tests that ask what ran
downloads = []  # the size of each array that came to the host


def unwrap(value):
    if isinstance(value, DeviceArray):
        return value._host
    if isinstance(value, np.ndarray) and value.ndim:
        raise TypeError("A NumPy array was mixed with a device array.")
    if isinstance(value, (tuple, list)):
        return type(value)(map(unwrap, value))
    return value


def wrap(value):
    if isinstance(value, (np.ndarray, np.generic)):
        return DeviceArray(np.asarray(value))
    return tuple(map(wrap, value)) if isinstance(value, tuple) else value


def on_device(function):
    def call(*args, **options):
        with np.errstate(all="ignore"):
            return wrap(function(*unwrap(args), **{k: unwrap(v) for k, v in options.items()}))

    return call


class DeviceArray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, host):
        self._host = host

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    @property
    def __cuda_array_interface__(self):
        return self._host.__array_interface__

    def get(self):
        downloads.append(self._host.size)
        return self._host.copy()

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        found = getattr(self._host, name)
        return on_device(found) if callable(found) else wrap(found)

    def __iter__(self):
        return map(wrap, self._host)


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "matmul",
]:
    for _form in (f"__{_name}__", f"__r{_name}__", f"__i{_name}__"):
        setattr(DeviceArray, _form, on_device(getattr(np.ndarray, _form)))
for _name in [
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
    "neg",
    "abs",
    "invert",
    "getitem",
    "setitem",
    "len",
    "bool",
    "int",
    "float",
]:
    setattr(DeviceArray, f"__{_name}__", on_device(getattr(np.ndarray, f"__{_name}__")))


class Memory:
    """A kernel's view of an array: no negative index, no index past the end, no other type."""

    def __init__(self, array):
        assert array.ndim == 1
        assert array.flags.c_contiguous
        self.array = array

    def __getitem__(self, at):
        assert operator.index(at) >= 0
        return self.array[at]

    def __setitem__(self, at, value):
        assert operator.index(at) >= 0
        self.array[at] = value


class Pauses(ast.NodeTransformer):
    def visit_Call(self, call):
        return ast.Yield() if ast.unparse(call) == "jit.syncthreads()" else call


class Jit:
    """Stands in for `cupyx.jit`."""

    threadIdx, blockIdx, blockDim = SimpleNamespace(), SimpleNamespace(), SimpleNamespace()
    one_at_a_time = threading.Lock()

    def rawkernel(self, device=False):
        return self._rewritten if device else lambda function: Kernel(self, function)

    def _rewritten(self, function):
        tree = Pauses().visit(ast.parse(textwrap.dedent(inspect.getsource(function))))
        tree.body[0].decorator_list = []
        scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals, "cp": np}
        exec(compile(ast.fix_missing_locations(tree), function.__name__, "exec"), scope)
        return scope[function.__name__]

    def range(self, *bounds, unroll=None):
        return range(*bounds)

    def shared_memory(self, dtype, size):
        return Memory(self.shared.view(dtype))

    def atomic_add(self, memory, at, value):
        assert value.dtype == memory.array.dtype
        memory[at] += value


class Kernel:
    def __init__(self, jit, function):
        self.jit, self.function = jit, jit._rewritten(function)

    def __getitem__(self, grid):
        return lambda *args, shared_mem=0: self.launch(*grid, unwrap(args), shared_mem)

    def launch(self, blocks, threads, args, shared_bytes):
        assert blocks > 0
        assert threads <= 1024
        assert shared_bytes <= 48 * 1024
        assert all(isinstance(arg, (np.ndarray, np.generic)) for arg in args)
        launches.append((self.function.__name__, args))
        args = [Memory(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
        jit, done = self.jit, object()

        def thread():
            yield from self.function(*args) or ()

        with jit.one_at_a_time, np.errstate(all="ignore"):
            jit.blockDim.x = threads
            for jit.blockIdx.x in range(blocks):
                jit.shared = np.full(shared_bytes, 0x55, np.uint8)
                running, order = [thread() for _ in range(threads)], list(range(threads))
                ended = {False}
                while ended == {False}:
                    order.reverse()  # a missing barrier shows in one order or the other
                    ended = {next(running[jit.threadIdx.x], done) is done for jit.threadIdx.x in order}
                assert ended == {True}, "Only some threads reached a barrier."


def _module(name, **members):
    module = ModuleType(name)
    vars(module).update(members)
    return module


def _cupy_function(name):
    if name not in CUPY_FUNCTIONS:
        raise AttributeError(name)
    return on_device(getattr(np, name))


# A test checks each of these against the real CuPy.
CUPY_FUNCTIONS = [
    "abs",
    "arange",
    "arcsinh",
    "argmax",
    "argmin",
    "argsort",
    "ascontiguousarray",
    "bincount",
    "broadcast_to",
    "clip",
    "concatenate",
    "count_nonzero",
    "cumsum",
    "empty",
    "exp",
    "flatnonzero",
    "floor",
    "fmax",
    "fmin",
    "full",
    "isfinite",
    "isinf",
    "isnan",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "ones",
    "rint",
    "searchsorted",
    "sqrt",
    "stack",
    "unique",
    "where",
    "zeros",
    "zeros_like",
]


def _upload(array, dtype=None):
    if isinstance(array, DeviceArray):
        return DeviceArray(np.asarray(array._host, dtype))
    return DeviceArray(np.array(array, dtype, order="K"))


def _xgboost_on_the_host():
    """XGBoost must be handed device arrays and asked for the GPU; it then trains on the CPU."""
    matrix, train, config = xgboost.QuantileDMatrix, xgboost.train, xgboost.Booster.save_config

    def device_matrix(data, **options):
        names = [name for name in ("label", "weight", "base_margin") if options.get(name) is not None]
        return matrix(unwrap(data), **options | {name: unwrap(options[name]) for name in names})

    def device_train(params, *args, **options):
        assert params["device"] == "cuda"
        with mock.patch.object(
            xgboost.Booster, "save_config", lambda own: config(own).replace('"cpu"', '"cuda:0"')
        ):
            return train(params | {"device": "cpu"}, *args, **options)

    return mock.patch.multiple(
        xgboost, build_info=lambda: {"USE_CUDA": True}, QuantileDMatrix=device_matrix, train=device_train
    )


@contextmanager
def install(*, training=False):
    stream = SimpleNamespace(synchronize=lambda: None)
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: 0, getDeviceProperties=lambda _: {"name": b"stand-in"}),
        get_current_stream=lambda: stream,
        Stream=SimpleNamespace(ptds=nullcontext()),
    )
    modules = {
        "cupy": _module("cupy", ndarray=DeviceArray, asarray=_upload, cuda=cuda, __getattr__=_cupy_function),
        "cupyx": _module("cupyx", jit=Jit(), empty_pinned=np.empty),
        "cupyx.scipy.special": _module("special", gammaln=on_device(scipy.special.gammaln)),
    }
    ours = ["gpuprior.forest.cuda", "gpuprior.forest.cuda_kernels"]
    before = {name: sys.modules.pop(name, None) for name in [*modules, *ours]}
    sys.modules.update(modules)
    device.gpu_fault.cache_clear()
    launches.clear()
    downloads.clear()
    try:
        with _xgboost_on_the_host() if training else nullcontext():
            yield
    finally:
        for name, module in before.items():
            sys.modules.pop(name, None)
            if module:
                sys.modules[name] = module
        device.gpu_fault.cache_clear()
