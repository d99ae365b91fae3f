from pathlib import Path

import pytest
import standin
from hypothesis import HealthCheck, settings

from gpuprior.runtime.device import gpu_fault

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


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


def pytest_report_header():
    return f"GPU tests run on {'a stand-in: ' + gpu_fault() if gpu_fault() else 'the GPU'}"
