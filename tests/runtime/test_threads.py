"""How many threads a process takes."""

import os
import subprocess
import sys

import pyarrow
import pytest

from gpuprior.cli.options import Shared
from gpuprior.runtime import threads


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, [3]),
        # A container sees its own group at the top, under the host's name for it.
        (
            "4:memory:/docker/a\n3:cpu,cpuacct:/docker/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            [1],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_control_groups_quota_is_found(tmp_path, group, files, expected):
    for name, text in {"../../../proc/self/cgroup": group, **files}.items():
        path = (tmp_path / "sys/fs/cgroup" / name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert list(threads.quotas(tmp_path)) == expected


def test_the_least_quota_bounds_the_cores(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(threads, "quotas", lambda _: [8, 3])
    assert threads.cores.__wrapped__() == 3


def test_a_local_cluster_does_not_take_its_clients_threads():
    script = """
import distributed, os
from gpuprior.runtime import threads
os.process_cpu_count, threads.quotas = lambda: 5, lambda _: []
with distributed.LocalCluster(n_workers=1, dashboard_address="127.0.0.1:0") as cluster:
    print(threads.cores(), *cluster.get_client().run(lambda: threads.cores()).values())
"""
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "5 1\n"


def test_reading_ahead_keeps_to_the_workers_asked_for():
    before = pyarrow.cpu_count()
    with Shared(workers=37).runner():
        assert list(threads.ahead(threads.count() for _ in range(2))) == [37, 37]
        assert pyarrow.cpu_count() == 37
    pyarrow.set_cpu_count(before)
