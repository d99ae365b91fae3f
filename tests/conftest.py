import logging
import shutil

import pytest
import standin
from hypothesis import HealthCheck, settings
from loans import JOB, loans, succeed

from gpuprior.runtime.device import gpu_fault

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def _gpu(training):
    """The real GPU where there is one, and otherwise its stand-in."""
    if gpu_fault() is None:
        yield "cuda"
    else:
        with standin.install(training=training):
            yield "cuda"


@pytest.fixture
def gpu():
    yield from _gpu(training=True)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    yield from _gpu(training=False) if request.param == "cuda" else ["cpu"]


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


def pytest_report_header():
    return f"GPU tests run on {'a stand-in: ' + gpu_fault() if gpu_fault() else 'the GPU'}"
