"""A real cluster of two worker processes, on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pytest
from loans import COSTS, QUICK, loans, refusal, run, split, succeed
from sklearn.metrics import log_loss

import gpuprior
from gpuprior import DensityFeatures, Prior, PriorClassifier, PriorRegressor
from gpuprior.runtime import cluster as clusters
from gpuprior.runtime.device import gpu_fault
from gpuprior.score import run as batch

pytestmark = pytest.mark.xdist_group("cluster")
NEW, NEW_Y = split(loans(3000, seed=1))


@contextmanager
def two_workers():
    with clusters.connect("local", 2, 60) as started:
        yield started.client


def keys_of(client):
    """The settings with which another client may join."""
    own = client.security
    keys = {"ca-file": own.tls_ca_file, "client.key": own.tls_client_key, "client.cert": own.tls_client_cert}
    return dask.config.set({f"distributed.comm.tls.{name}": key for name, key in keys.items()})


@pytest.fixture(scope="module")
def _shared():
    with two_workers() as client:
        yield client


@pytest.fixture
def client(_shared):
    _shared.wait_for_workers(2, timeout=60)
    with _shared.as_current(), keys_of(_shared):
        yield _shared


def on(client):
    return ["--cluster", client.scheduler.address, "--device", "cpu"]


def process_of_a_worker(client):
    return next(iter(client.run(os.getpid).values()))


def test_a_run_says_why_one_large_file_is_not_spread(client, workspace, monkeypatch):
    monkeypatch.setattr("gpuprior.files.sources.WORTH_SPREADING", 100)
    loans(300).to_csv("one.csv", index=False)
    loans(300).to_parquet("one.parquet")
    loans(300).to_parquet("two.parquet", row_group_size=150)
    said = succeed("score", "loans.gpuprior", "one.csv", "--out", "parts", *on(client)).err
    assert "only 1 of the 2 workers. A CSV file cannot be cut" in said
    assert "between row groups" in succeed("evaluate", "loans.gpuprior", "one.parquet", *on(client)).err
    assert "gives work" not in succeed("evaluate", "loans.gpuprior", "two.parquet", *on(client)).err
    assert "gives work" not in succeed("evaluate", "loans.gpuprior", "one.csv").err


def test_a_cluster_that_we_start_listens_only_on_the_loopback(client):
    import psutil

    processes = [os.getpid(), *client.run(os.getpid).values()]
    listening = {
        own.laddr.ip
        for pid in processes
        for own in psutil.Process(pid).net_connections()
        if own.status == "LISTEN"
    }
    assert listening == {"127.0.0.1"}


def test_a_cluster_that_we_start_lets_in_no_one_without_its_key(client):
    for address in (client.scheduler.address, *client.nthreads()):
        for spelling, security in (
            ("tcp", distributed.Security()),
            ("tls", distributed.Security.temporary()),
        ):
            stranger = distributed.comm.connect(
                spelling + address[3:], timeout=0.2, **security.get_connection_args("client")
            )
            with pytest.raises((OSError, distributed.comm.tcp.FatalCommClosedError)):
                client.sync(lambda stranger=stranger: stranger)


def test_a_cluster_that_we_start_serves_no_pages(client):
    ports = client.run(lambda dask_worker: dask_worker.http_server.port).values()
    for port in (client.cluster.scheduler.http_server.port, *ports):
        for page in ("health", "json/identity.json", "info/main/logs.html"):
            with pytest.raises(OSError, match="404"):
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    f"http://127.0.0.1:{port}/{page}"
                )


def test_an_adaptive_cluster_is_woken_from_no_workers(workspace):
    with distributed.LocalCluster(
        n_workers=0, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as idle:
        idle.adapt(minimum=0, maximum=1, interval="100ms")
        joined = ["--cluster", idle.scheduler_address, "--timeout", "10", "--device", "cpu"]
        succeed("score", "loans.gpuprior", "new.csv", "--out", "scores", *joined)
    assert len(pd.read_parquet("scores")) == 300


def test_a_scheduler_that_dies_ends_in_one_message(workspace):
    private = ["--host", "127.0.0.1", "--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    piped = {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", "distributed.cli.dask_scheduler", *private], **piped
    ) as scheduler:
        try:
            address = next(line for line in scheduler.stderr if "Scheduler at" in line).split()[-1]
            score = [
                "score",
                "loans.gpuprior",
                "new.csv",
                "--out",
                "o",
                "--cluster",
                address,
                "--timeout",
                "3",
            ]
            with distributed.Client(address, timeout=1, set_as_default=False) as client:
                with mock.patch.object(clusters.Cluster, "_staffed", return_value=["a worker"]):
                    cluster = clusters.Cluster(client, 1)
                    partitions = cluster.distribute([1, 2])
                with subprocess.Popen([sys.executable, "-m", "gpuprior", *score], **piped) as job:
                    when(
                        lambda: client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)),
                        scheduler.kill,
                    ).join()
                    (message,) = job.stderr.readlines()
                assert (job.returncode, "scheduler has gone" in message) == (1, True)
                for step in (lambda: partitions.sum(abs), lambda: cluster.adopt([dask.delayed(1)])):
                    with pytest.raises(gpuprior.ResourceError, match="scheduler has gone"):
                        step()
        finally:
            scheduler.kill()


@pytest.mark.parametrize("out", ["folder", "file.parquet", "file.csv"])
def test_scores_equal_one_processs_in_the_same_order(client, workspace, monkeypatch, out):
    monkeypatch.setattr(batch, "LEAST_PART_ROWS", 100)
    loans(2000, seed=2).to_parquet("rows.parquet", row_group_size=150)
    Path("scheduler.json").write_text(json.dumps({"address": client.scheduler.address}))
    score, read = (
        ["score", "loans.gpuprior", "rows.parquet", "--keep", "id", "--variants", "2", "--device", "cpu"],
        pd.read_csv if "csv" in out else pd.read_parquet,
    )
    succeed(*score, "--out", f"one/{out}")
    assert "2 workers" in succeed(*score, "--out", f"two/{out}", "--cluster", "scheduler.json").err
    pd.testing.assert_frame_equal(read(f"two/{out}"), read(f"one/{out}"), check_exact=True)
    assert sorted(os.listdir("one")) == sorted(os.listdir("two"))


def test_evaluation_equals_one_processs(client, workspace):
    loans(2000, seed=2).to_parquet("rows.parquet", row_group_size=150)
    one, two = (
        pd.json_normalize(
            json.loads(succeed("evaluate", "loans.gpuprior", "rows.parquet", "--json", *where).out)
        )
        for where in (["--device", "cpu"], on(client))
    )
    pd.testing.assert_frame_equal(one, two, rtol=1e-10)


def uneven_files(folder, rows=6000):
    """Each file has its own categories, one lacks a class, and one has no rows."""
    table = loans(rows)
    north, south = table[table.area < "o"], table[table.area >= "o"]
    parts = [
        north[north.area == "NA"],
        north[north.area != "NA"],
        south[:0],
        south[south.outcome == "good"],
        south[south.outcome == "bad"],
    ]
    Path(folder).mkdir()
    for at, part in enumerate(parts):
        part.to_parquet(f"{folder}/{at}.parquet")


def test_training_is_as_good_as_one_processs_on_uneven_files(client, workspace):
    uneven_files("parts")
    found = []
    for where in (["--device", "cpu"], on(client)):
        succeed(
            "train",
            "job.toml",
            "--set",
            "data.train=parts",
            "--set",
            "model.folds=2",
            "--set",
            "densities.age=normal",
            "--set",
            "output.report=r.html",
            *where,
        )
        found.append(gpuprior.load("loans.gpuprior"))
    one, two = (model.model_ for model in found)
    assert (two.schema, two.profiles) == (one.schema, one.profiles)
    assert two.prior.slope == pytest.approx(one.prior.slope)
    assert two.densities[0].means == pytest.approx(one.densities[0].means)
    losses = [log_loss(NEW_Y, model.predict_proba(NEW)) for model in found]
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


def test_dask_frames_train_and_score_lazily(client):
    X, y = split(dd.from_pandas(loans(3000), 3))
    options = {"prior": Prior(column="last_year"), "costs": COSTS, "positive": "bad", "folds": 1, **QUICK}
    model = PriorClassifier(**options, solver="sklearn").fit(
        X[X.age > 18], y[X.age > 18], groups=X.age[X.age > 18]
    )
    local = PriorClassifier(**options).fit(X.compute(), y.compute())
    assert log_loss(NEW_Y, model.predict_proba(NEW)) < 1.03 * log_loss(NEW_Y, local.predict_proba(NEW))
    lazy = dd.from_pandas(NEW, 4)
    pd.testing.assert_frame_equal(model.decide(lazy).compute(), model.decide(NEW), check_dtype=False)
    np.testing.assert_array_equal(model.predict_proba(lazy).compute(), model.predict_proba(NEW))
    np.testing.assert_array_equal(model.predict(lazy).compute(), model.predict(NEW))
    assert model.evaluate(lazy, dd.from_pandas(NEW_Y, 4))["log_loss"] == pytest.approx(
        model.evaluate(NEW, NEW_Y)["log_loss"]
    )


def test_dask_arrays_serve_regression_several_classes_tuning_and_densities(client):
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=2000), rng.uniform(0.5, 2, 2000)])
    counts, lazy = rng.poisson(np.exp(X[:, 0]) * X[:, 1]), da.from_array(X, ((900, 0, 1100), 1))
    model = PriorRegressor(task="count", prior=Prior(exposure=1), folds=1, **QUICK)
    model.tune(lazy, da.from_array(counts, 500), {"n_estimators": [1, 20]}, repeats=2)
    assert [row["best"] for row in model.tuning_] == [False, True]
    assert np.corrcoef(model.predict(lazy).compute(), np.exp(X[:, 0]) * X[:, 1])[0, 1] > 0.9
    assert list(model.decide(lazy).compute()) == ["prediction"]
    labels = da.from_array(np.digitize(X[:, 0], [-0.5, 0.5]), 700)
    assert PriorClassifier(folds=1, **QUICK).fit(lazy, labels).score(X, labels.compute()) > 0.95
    np.testing.assert_allclose(
        DensityFeatures().fit(lazy, labels).transform(lazy).compute(),
        DensityFeatures().fit(X, labels.compute()).transform(X),
    )


def when(condition, action):
    def watch():
        deadline = time.monotonic() + 60
        while not condition() and time.monotonic() < deadline:
            time.sleep(0.01)
        action()

    watcher = threading.Thread(target=watch)
    watcher.start()
    return watcher


def slow_scoring():
    rows = loans(400_000)
    rows.to_parquet("rows.parquet", row_group_size=1 << 15)
    return rows, [
        "score",
        "loans.gpuprior",
        "rows.parquet",
        "--out",
        "scores",
        "--keep",
        "id",
        "--variants",
        "60",
    ]


def test_a_worker_that_dies_in_scoring_costs_only_its_partitions(client, workspace):
    (rows, score), victim, seen = slow_scoring(), process_of_a_worker(client), []
    watcher = when(
        lambda: any(Path().glob("scores/part*")),
        lambda: (os.kill(victim, signal.SIGKILL), seen.extend(os.listdir("scores"))),
    )
    succeed(*score, *on(client))
    watcher.join()
    assert "_SUCCESS" not in seen
    np.testing.assert_array_equal(pd.read_parquet("scores").id, rows.id)


def test_training_starts_again_when_a_worker_dies_in_boosting(client, workspace):
    loans(20_000).to_parquet("rows.parquet", row_group_size=2500)
    victim, tasks = process_of_a_worker(client), client.cluster.scheduler.tasks

    def boosting():
        return any(
            task.state == "processing" and "take_part" in str(key) for key, task in tasks.copy().items()
        )

    watcher = when(boosting, lambda: (time.sleep(0.5), os.kill(victim, signal.SIGKILL)))
    changes = [
        "data.train=rows.parquet",
        "model.early_stopping=false",
        "model.n_estimators=600",
        "model.folds=1",
        "model.learning_rate=0.01",
    ]
    notices = succeed(
        "train", "job.toml", *(word for change in changes for word in ("--set", change)), *on(client)
    ).err
    watcher.join()
    assert "the work starts again" in notices
    assert gpuprior.load("loans.gpuprior").evaluate(NEW, NEW_Y)["auc"] > 0.75


def test_a_frozen_worker_ends_in_an_error(client, workspace):
    (_, score), victim = slow_scoring(), process_of_a_worker(client)
    os.kill(victim, signal.SIGSTOP)
    try:
        outcome = run(*score, *on(client), "--timeout", "3")
    finally:
        os.kill(victim, signal.SIGKILL)
    assert outcome.code == 1
    assert "has been silent for 3 s" in outcome.err
    assert not Path("scores/_SUCCESS").exists()


def test_an_absent_scheduler_ends_in_an_error(workspace):
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistened.getsockname()[1]}"
        assert f"No Dask scheduler answered at {address} within 1 s" in refusal(
            "train", "job.toml", "--cluster", address, "--timeout", "1"
        )
    assert "no such scheduler file" in refusal("train", "job.toml", "--cluster", "locl", "--timeout", "1")


def test_a_workers_peak_memory_falls_as_workers_are_added(workspace):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.random((800_000, 50), np.float32)).add_prefix("x")
    rows.assign(y=rows.x0 > 0.5).to_parquet("wide.parquet", row_group_size=25_000, use_dictionary=False)
    Path("wide.toml").write_text(
        'data = { train = "wide.parquet", target = "y" }\nmodel = '
        '{ path = "m", n_estimators = 3, learning_rate = 1 }'
    )

    def peak():
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    peaks = []
    for workers in (1, 3):
        with clusters.connect("local", workers, 60) as started, keys_of(started.client):
            succeed("train", "wide.toml", *on(started.client))
            peaks.append(max(started.client.run(peak).values()))
    assert peaks[1] < 0.85 * peaks[0]


def test_a_cuda_cluster_trains_and_scores_or_says_why_not(workspace):
    job = [
        "run",
        "job.toml",
        "--cluster",
        "cuda",
        "--set",
        "data.score=new.csv",
        "--set",
        "output.scores=out",
    ]
    if gpu_fault():
        assert "--cluster cuda needs" in refusal(*job)
        return
    assert "on cuda" in succeed(*job).out
    expected = gpuprior.load("loans.gpuprior", device="cpu").predict_proba(loans(300, seed=1))
    np.testing.assert_allclose(pd.read_parquet("out")[["p_bad", "p_good"]], expected, atol=1e-5)
