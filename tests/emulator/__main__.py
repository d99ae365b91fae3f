"""Run Python on the emulator: `PYTHONPATH=tests python -m emulator -m gpuprior demo --device cuda`."""

import os
import runpy
import sys

import emulator

emulator.install()
os.environ["DASK_DISTRIBUTED__WORKER__PRELOAD"] = '["emulator.worker"]'
del sys.argv[0]
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
