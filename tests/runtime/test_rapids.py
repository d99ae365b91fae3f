"""Our lines around cuDF, cuML and RMM, against fakes."""

from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
from fake_rapids import DataFrame, Series, install, install_rmm
from loans import QUICK, loans, refusal, split, succeed

import gpuprior
from gpuprior import PriorClassifier
from gpuprior.data.frames import as_table
from gpuprior.train import solvers

pytestmark = pytest.mark.usefixtures("gpu")


def test_cudf_rows_stay_on_the_device(workspace, monkeypatch):
    read = []

    def read_parquet(path, columns, row_groups, use_pandas_metadata):
        read.append(row_groups)
        return DataFrame(pq.ParquetFile(path).read_row_groups(row_groups, columns).to_pandas())

    install(monkeypatch, "cudf", Series=Series, DataFrame=DataFrame, read_parquet=read_parquet)
    model, rows = gpuprior.load("loans.gpuprior"), loans(60)
    Series.downloads.clear()
    decided = model.decide(DataFrame(rows))
    assert max(Series.downloads) == rows.area.nunique()
    expected = model.set_params(device="cpu").decide(rows)
    pd.testing.assert_frame_equal(decided.host, expected, atol=1e-3, check_dtype=False)

    rows.to_parquet("rows.parquet", row_group_size=40)
    succeed(
        "score", "loans.gpuprior", "rows.parquet", "--out", "out.parquet", "--keep", "id", "--device", "cuda"
    )
    assert read == [[0], [1]]
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), rows[["id"]].join(expected), atol=1e-3)


def test_cudf_decimals_come_to_the_host_to_be_rounded_as_there(monkeypatch):
    install(monkeypatch, "cudf", Series=Series, DataFrame=DataFrame)
    amounts = [Decimal(cents).scaleb(-2) for cents in range(1, 200)]
    frame = DataFrame({"amount": pd.array(amounts, pd.ArrowDtype(pa.decimal128(9, 2)))})
    Series.downloads.clear()
    assert as_table(frame).numbers("amount").tolist() == list(map(float, amounts))
    assert len(amounts) in Series.downloads


def test_a_file_that_cudf_cannot_read_is_named(workspace, monkeypatch):
    def read_parquet(path, **_):
        raise RuntimeError("CUDF failure at: page_hdr.cu: Parquet header parsing failed")

    install(monkeypatch, "cudf", read_parquet=read_parquet)
    loans(60).to_parquet("rows.parquet")
    message = refusal("score", "loans.gpuprior", "rows.parquet", "--out", "out.parquet", "--device", "cuda")
    assert "row group 0 of rows.parquet: CUDF failure" in message


@pytest.mark.parametrize("pooled", [False, True])
def test_cupy_gets_its_pool_back_unless_the_user_gave_rmm_one(workspace, monkeypatch, pooled):
    import cupy

    before, theirs = cupy.cuda.get_allocator(), install_rmm(monkeypatch, pooled=pooled)
    try:
        gpuprior.load("loans.gpuprior", device="cuda").predict_proba(loans(10))
        assert cupy.cuda.get_allocator() == (theirs if pooled else cupy.get_default_memory_pool().malloc)
    finally:
        cupy.cuda.set_allocator(before)


def test_cuml_is_given_device_arrays_with_int32_indices(monkeypatch):
    def csr_matrix(arrays, shape):
        values, columns, starts = (own.get() for own in arrays)
        assert columns.dtype == starts.dtype == np.int32
        return scipy.sparse.csr_matrix((values, columns, starts), shape)

    def regression(*, C, max_iter, tol, output_type):
        twin = solvers._regression("sklearn", 1 / C)
        return SimpleNamespace(fit=lambda X, y, sample_weight: twin.fit(X, y.get(), sample_weight.get()))

    install(monkeypatch, "cupyx.scipy.sparse", csr_matrix=csr_matrix)
    install(monkeypatch, "cuml", LogisticRegression=regression)
    (X, y), options = split(loans(400)), QUICK | {"learning_rate": 0.01, "device": "cuda"}
    cuml, twin = (
        PriorClassifier(**options, solver=name).fit(X, y).predict_proba(X) for name in ("cuml", "sklearn")
    )
    np.testing.assert_allclose(cuml, twin)
