import logging
import os
import shutil
from contextlib import contextmanager, nullcontext

import emulator
import pytest
from hypothesis import HealthCheck, settings
from loans import JOB, loans, succeed

from gpuprior.runtime.device import gpu_fault

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

NO_GPU = None if emulator.has_real_gpu() else emulator.obstacle()
MACHINE = None if emulator.has_real_gpu() or NO_GPU else emulator.install()
if MACHINE:
    MACHINE.gpus = 0  # until a test asks, so that device="auto" is the CPU


@contextmanager
def _plugged_in():
    MACHINE.gpus = 2
    MACHINE.counts.clear()
    gpu_fault.cache_clear()
    try:
        yield
        MACHINE.raise_faults()
    finally:
        MACHINE.gpus = 0
        gpu_fault.cache_clear()


@pytest.fixture
def gpu():
    """The real GPU where there is one, and otherwise the emulator."""
    if NO_GPU:
        pytest.skip(f"there is no GPU, and no emulator: {NO_GPU}")
    with _plugged_in() if MACHINE else nullcontext():
        yield "cuda"


@pytest.fixture
def machine(gpu):
    """The emulator itself, for tests that count what the GPU is asked to do."""
    return MACHINE or pytest.skip("only the emulator keeps counts")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture(autouse=True)
def _notices_reach_caplog():
    """The command line takes the logger for itself."""
    log = logging.getLogger("gpuprior")
    log.handlers, log.propagate = [], True


@pytest.fixture(scope="session")
def _trained_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    loans().to_csv(folder / "train.csv", index=False)
    loans(300, seed=1).to_csv(folder / "new.csv", index=False)
    (folder / "job.toml").write_text(JOB)
    succeed("train", folder / "job.toml", "--device", "cpu")
    return folder


@pytest.fixture
def workspace(_trained_folder, tmp_path, monkeypatch):
    """The current folder, holding job.toml, train.csv, new.csv and the trained loans.gpuprior."""
    shutil.copytree(_trained_folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def pytest_terminal_summary(terminalreporter):
    where = f"were SKIPPED, since the emulator cannot run: {NO_GPU}" if NO_GPU else "use the GPU"
    terminalreporter.write_line(f"GPU tests {'use the emulator' if MACHINE else where}.")


def pytest_configure():
    if NO_GPU and os.environ.get("CI"):
        raise pytest.UsageError(f"CI must run the GPU tests, but the emulator cannot run: {NO_GPU}.")
