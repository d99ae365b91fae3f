"""The model file."""

import json
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loans import refusal

import gpuprior
from gpuprior import InputError, archive

KEPT = Path(__file__).parent / "models"
MODEL = KEPT / "format-1/everything.gpuprior"
ROWS = pd.read_parquet(KEPT / "format-1/everything-rows.parquet")


def test_a_released_model_with_every_part_still_gives_its_scores():
    found = gpuprior.load(MODEL, device="cpu").decide(ROWS)
    pd.testing.assert_frame_equal(found, pd.read_csv(MODEL.with_suffix(".csv")), atol=1e-9)


def within(kept, found):
    """Whether all that was told of a model is still told. There may be more."""
    if isinstance(kept, dict):
        return all(within(own, found[key]) for key, own in kept.items())
    if isinstance(kept, list):
        return len(kept) == len(found) and all(map(within, kept, found))
    return found == (pytest.approx(kept, rel=1e-9) if isinstance(kept, float) else kept)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize(
    "told", sorted(KEPT.glob("*/*.json")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_a_kept_model_opens_whole_and_scores_as_it_did(told, saved_again, tmp_path):
    model, rows = (
        gpuprior.load(told.with_suffix(".gpuprior"), device="cpu"),
        pd.read_parquet(told.parent / "rows.parquet"),
    )
    if saved_again:
        model.save(tmp_path / "again")
        model = gpuprior.load(tmp_path / "again", device="cpu")
    found = model.decide(rows[["income", "age"]] if told.stem == "nameless" else rows)
    pd.testing.assert_frame_equal(found, pd.read_parquet(told.with_suffix(".parquet")), rtol=1e-9, atol=1e-12)
    assert within(json.loads(told.read_text()), model.inspect())


def members(path=MODEL):
    with zipfile.ZipFile(path) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def repacked(path, changes, *, sealed=True, version=archive.FORMAT):
    """A changed copy. If `sealed`, its checksum is made to fit, as a determined editor would."""
    content = members() | changes
    manifest = json.loads(content.pop(archive.MANIFEST)) | {"format": version}
    manifest |= {"sha256": archive._digest(content)} if sealed else {}
    with zipfile.ZipFile(path, "w") as opened:
        for name, own in {archive.MANIFEST: json.dumps(manifest), **content}.items():
            opened.writestr(name, own)
    return path


def test_saving_a_loaded_model_loses_nothing(tmp_path):
    gpuprior.load(MODEL).save(tmp_path / "again")
    assert members(tmp_path / "again") == members()


def test_a_truncated_altered_newer_or_oversized_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "cut").write_bytes(MODEL.read_bytes()[:-50])
    assert "truncated" in refusal("inspect", tmp_path / "cut")
    assert "altered" in refusal(
        "inspect", repacked(tmp_path / "a", {"value.bin": bytes(len(members()["value.bin"]))}, sealed=False)
    )
    assert "Upgrade gpuprior" in refusal("inspect", repacked(tmp_path / "b", {}, version=archive.FORMAT + 1))
    monkeypatch.setattr(archive, "MOST_MODEL_BYTES", 1000)
    assert "limit" in refusal("inspect", MODEL)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("left", 10**6, "outside its tree"),
        ("right", 0, "outside its tree"),
        ("right", 1, "two paths"),
        ("feature", 99, "unknown column"),
        ("output", 1, "unknown class"),
        ("sizes", 1, "nodes are missing"),
        ("codes", -1, "out of range"),
    ],
)
def test_every_index_that_a_kernel_follows_is_checked(tmp_path, name, value, message):
    array = np.frombuffer(members()[f"{name}.bin"], "<i4").copy()
    array[0] = value
    assert message in refusal("inspect", repacked(tmp_path / "model", {f"{name}.bin": array.tobytes()}))


def scores_or_is_refused(path):
    with suppress(InputError), np.errstate(all="ignore"):
        model = gpuprior.load(path, device="cpu")
        model.inspect()
        assert len(model.decide(ROWS)) == len(ROWS)


@settings(max_examples=100)
@given(st.integers(0, MODEL.stat().st_size - 1), st.integers(1, 255))
def test_a_flipped_byte_is_refused_or_harmless(tmp_path, at, flip):
    content = bytearray(MODEL.read_bytes())
    content[at] ^= flip
    (tmp_path / "model").write_bytes(content)
    with suppress(InputError):
        assert (
            archive.identity(gpuprior.load(tmp_path / "model").model_)
            == json.loads(members()[archive.MANIFEST])["sha256"]
        )


@settings(max_examples=150)
@given(
    st.sampled_from([name for name in members() if name.endswith(".bin")]),
    st.integers(0, 10**4),
    st.binary(min_size=1, max_size=4),
)
def test_resealed_arrays_score_or_are_refused(tmp_path, name, at, written):
    content = bytearray(members()[name])
    at %= len(content)
    content[at : at + len(written)] = written
    scores_or_is_refused(repacked(tmp_path / "model", {name: bytes(content)}))


def places(node, path=()):
    for key, child in (
        node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    ):
        yield (*path, key)
        yield from places(child, (*path, key))


@settings(max_examples=400)
@given(
    st.sampled_from(list(places(json.loads(members()[archive.DOCUMENT])))),
    st.sampled_from([None, -1, 0, 7, 1e999, "", "age", [], [0], {}]),
)
def test_a_resealed_document_scores_or_is_refused(tmp_path, path, value):
    node = document = json.loads(members()[archive.DOCUMENT])
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = value
    scores_or_is_refused(repacked(tmp_path / "model", {archive.DOCUMENT: json.dumps(document).encode()}))
