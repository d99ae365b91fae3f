"""Libraries that come as GPU code, and so are given their arrays on the host: Thrust and XGBoost."""

import ctypes
import math

import numpy as np


def _view(dtype, address, shape):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def _thrust(cupy):
    def sort(dtype, address, keys, shape, *_):
        _view(dtype, address, shape).sort()

    def argsort(dtype, out, address, keys, shape, *_):
        _view(np.intp, out, shape)[...] = _view(dtype, address, shape).argsort(kind="stable")

    cupy.cuda.thrust.sort, cupy.cuda.thrust.argsort = sort, argsort


def _xgboost(cupy, machine):
    import xgboost

    def unnoticed(array):
        """A copy that the counts and CuPy's pool do not see, as they would not see XGBoost's own."""
        if not isinstance(array, cupy.ndarray):
            return array
        if not array.size:
            return np.empty(array.shape, array.dtype)
        span = array.itemsize + sum(
            (n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)
        )
        memory = _view(np.uint8, array.data.ptr, (span,))
        return np.ndarray(array.shape, array.dtype, memory, strides=array.strides).copy()

    def next_on_the_host(batches, *args, next_batch=xgboost.DataIter._next_wrapper):
        """Every `QuantileDMatrix` is fed through an iterator, Dask's too."""
        batches.next = lambda feed: type(batches).next(
            batches, lambda **fields: feed(**{name: unnoticed(own) for name, own in fields.items()})
        )
        try:
            return next_batch(batches, *args)
        finally:
            del batches.next

    xgboost.DataIter._next_wrapper = next_on_the_host

    def set_info_on_the_host(matrix, set_info=xgboost.DMatrix.set_info, **fields):
        set_info(matrix, **{name: unnoticed(own) for name, own in fields.items()})

    xgboost.DMatrix.set_info = set_info_on_the_host

    def start_on_the_host(booster, params=None, *args, start=xgboost.Booster.__init__, **options):
        asked = dict(params or {}).get("device", "cpu")
        if machine.gpus and asked != "cpu":
            machine.boosters.append(asked)
            booster.emulated_device, params = asked, dict(params) | {"device": "cpu"}
        start(booster, params, *args, **options)

    def config_as_asked(booster, save_config=xgboost.Booster.save_config):
        device = getattr(booster, "emulated_device", "cpu")
        return save_config(booster).replace('"device":"cpu"', f'"device":"{device}"')

    xgboost.Booster.__init__, xgboost.Booster.save_config = start_on_the_host, config_as_asked


def keep_on_the_host(machine):
    import cupy

    _thrust(cupy)
    _xgboost(cupy, machine)
