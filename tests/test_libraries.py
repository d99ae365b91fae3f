"""What we rely on in other libraries beyond their promises. Each test fails when that changes."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import numba
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xgboost
from loans import in_a_process, loans
from numba.core.errors import NumbaError

from gpuprior import PriorClassifier
from gpuprior.files.writers import parquet_writer
from gpuprior.forest import compiled
from gpuprior.forest.xgb import first_line

ROOT = Path(__file__).parents[1]


def test_every_library_that_we_import_is_declared():
    def canonical(name):
        return re.sub(r"[-_]+", "-", re.match(r"[\w-]+", name)[0]).lower()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = set(map(canonical, project["dependencies"] + project["optional-dependencies"]["delta"]))
    nodes = [node for path in ROOT.glob("gpuprior/**/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    foreign = {name.partition(".")[0] for name in modules} - {
        *sys.stdlib_module_names,
        "gpuprior",
        "cupy",
        "cupyx",
    }
    providers = metadata.packages_distributions()
    assert len(foreign) > 10
    assert [name for name in foreign if not declared & set(map(canonical, providers[name]))] == []


def test_xgboosts_message_still_loses_its_clock_and_its_stack():
    with pytest.raises(xgboost.core.XGBoostError) as caught:
        xgboost.train({"objective": "no:such"}, xgboost.DMatrix(np.zeros((1, 1)), [1]), 1)
    assert first_line(caught.value) == "Unknown objective function: `no:such`"


def test_xgboost_still_says_when_it_is_out_of_memory():
    script = """
import resource, numpy as np, xgboost
from gpuprior.forest.xgb import is_out_of_memory
rows = xgboost.DMatrix(np.zeros((1 << 20, 1)), np.zeros(1 << 20), nthread=1)
resource.setrlimit(resource.RLIMIT_AS, (64 << 30, 64 << 30))
try:
    xgboost.train({"objective": "multi:softprob", "num_class": 1 << 15, "base_score": 0.5}, rows, 1)
except ValueError as error:
    print(is_out_of_memory(error))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"


def test_numba_still_leaves_out_reference_counts_when_asked():
    with pytest.raises(NumbaError, match="NRT"):
        compiled.inline(lambda: np.zeros(1))()


def test_numba_still_names_a_cache_file_by_the_qualified_name():
    """That is how a change to any of the forest's files makes its kernels stale."""

    def unchanging():
        return 1

    kernel = compiled.kernel(unchanging)
    kernel()
    assert list(
        Path(kernel.stats.cache_path).glob(f"*unchanging_{compiled.sources_in(Path(__file__).parent):08x}*")
    )


def doubling():
    """A kernel as a new process would find it."""

    def doubled(number):
        return 2 * number

    return compiled.kernel(doubled)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The files of a kernel's two signatures."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    kernel = doubling()
    assert (kernel(2), kernel(0.25)) == (4, 0.5)
    return list(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-99],
        lambda own, other: own.replace(b"ELF", b"elf"),
        lambda own, other: other,  # as two first runs leave Numba's own files
    ],
)
def test_a_damaged_cache_costs_one_compilation(cached, damage):
    contents = [path.read_bytes() for path in cached]
    for path, own, other in zip(cached, contents, contents[::-1], strict=True):
        path.write_bytes(damage(own, other))
    for hits in (0, 2):
        kernel = doubling()
        assert (kernel(2), kernel(0.25), kernel.stats.cache_hits.total()) == (4, 0.5, hits)


def test_numba_still_runs_cached_kernels_without_loading_its_compiler(workspace):
    command = (
        "score",
        "loans.gpuprior",
        "new.parquet",
        "--out",
        "out.parquet",
        "--overwrite",
        "--device",
        "cpu",
    )
    loans(50).to_parquet("new.parquet")
    in_a_process(*command)
    script = """
import runpy, sys
try:
    runpy.run_module("gpuprior", run_name="__main__")
finally:
    print("numba.np.linalg" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, *command], text=True).endswith("\nFalse\n")


def test_arrow_still_reads_our_parquet_with_the_types_that_we_record(tmp_path):
    schema = pa.schema({"label": pa.string(), "when": pa.timestamp("s", "Europe/Paris")})
    table = pa.table({"label": ["a", "b"], "when": [0, 1]}, schema)
    with (tmp_path / "out.parquet").open("wb") as file, parquet_writer(file, schema) as writer:
        writer.write(table.set_column(0, "label", table["label"].dictionary_encode()))
    found = pq.read_table(tmp_path / "out.parquet")
    assert (found["label"].type, found["when"].type.tz) == (pa.string(), "Europe/Paris")
    assert found.to_pylist() == table.to_pylist()


def test_a_cache_that_cannot_be_written_is_done_without(cached):
    for path in cached:
        path.unlink()
        path.mkdir()
    assert doubling()(2) == 4


def test_code_for_another_cpu_is_neither_used_nor_replaced(cached, monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(numba.core.codegen.JITCPUCodegen, "_get_host_cpu_name", lambda _: "another")
        kernel = doubling()
        assert (kernel(2), kernel.stats.cache_hits.total()) == (4, 0)
    assert len(list(cached[0].parent.glob("*.nbc"))) == 3


@pytest.mark.xdist_group("cluster")
def test_dask_still_tells_when_it_last_heard_from_each_worker():
    from gpuprior.runtime.cluster import connect

    with connect("local", 1, 60) as cluster:
        (address,) = cluster._roll_call()
        assert cluster._heard[address][0] == pytest.approx(
            cluster.client.scheduler_info()["started"], abs=120
        )


def test_xgboost_keeps_categories_though_the_matrix_does_not_report_them():
    codes = np.arange(600)[:, None] % 6
    forest = (
        PriorClassifier(categorical=[0], n_estimators=3, device="cpu")
        .fit(codes, codes[:, 0] % 2)
        .model_.forest
    )
    assert len(forest.order.splits) > 0
    assert forest.code_counts[forest.order.splits].all()
