"""The model file."""

import json
import random
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from loans import refusal

import gpuprior
from gpuprior import InputError
from gpuprior.model import archive

KEPT = Path(__file__).parent / "kept"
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
        return len(kept) == len(found) and all(map(within, kept, found, strict=True))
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


def repacked(path, changes, *, sealed=True, version=1):
    """A changed copy. If `sealed`, its checksum is made to fit, as a determined editor would."""
    content = members() | changes
    manifest = json.loads(content.pop(archive.MANIFEST)) | {"format": version}
    manifest |= {"sha256": archive._digest(content)} if sealed else {}
    with zipfile.ZipFile(path, "w") as opened:
        for name, own in {archive.MANIFEST: json.dumps(manifest), **content}.items():
            opened.writestr(name, own)
    return path


@pytest.mark.parametrize("path", sorted(KEPT.glob("format-1/*.gpuprior")), ids=lambda path: path.stem)
def test_migrating_keeps_every_array_and_every_value(path, tmp_path):
    def values(node):
        if isinstance(node, dict | list):
            return [
                own for child in (node.values() if isinstance(node, dict) else node) for own in values(child)
            ]
        return [repr(node)]

    gpuprior.load(path).save(tmp_path / "again")
    old, new = members(path), members(tmp_path / "again")
    assert json.loads(new[archive.MANIFEST])["format"] == archive.FORMAT == 2
    assert all(new[name] == old[name] for name in old if name.endswith(".bin"))
    before, after = (Counter(values(json.loads(own[archive.DOCUMENT]))) for own in (old, new))
    assert not before - after
    gpuprior.load(tmp_path / "again").save(tmp_path / "and again")
    assert members(tmp_path / "and again") == new


def test_a_loaded_model_goes_by_its_files_checksum():
    assert archive.identity(gpuprior.load(MODEL).model_) == json.loads(members()[archive.MANIFEST])["sha256"]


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


def outcome_of(path):
    """A changed file must score every row or be refused."""
    try:
        with np.errstate(all="ignore"):
            model = gpuprior.load(path, device="cpu")
            model.inspect()
            decided = model.decide(ROWS)
    except InputError:
        return "refused"
    assert len(decided) == len(ROWS)
    return "scored"


def test_a_flipped_byte_is_refused_or_harmless(tmp_path):
    rng, found, original = np.random.default_rng(0), Counter(), members()
    for at in rng.integers(MODEL.stat().st_size, size=150):
        content = bytearray(MODEL.read_bytes())
        content[at] ^= rng.integers(1, 256)
        (tmp_path / "model").write_bytes(content)
        found[outcome := outcome_of(tmp_path / "model")] += 1
        assert outcome == "refused" or members(tmp_path / "model") == original
    assert min(found["scored"], found["refused"]) >= 5


def test_resealed_arrays_score_or_are_refused(tmp_path):
    rng, found = np.random.default_rng(0), Counter()
    for name in [name for name in members() if name.endswith(".bin")] * 12:
        content, written = bytearray(members()[name]), rng.bytes(rng.integers(1, 5))
        at = rng.integers(len(content))
        content[at : at + len(written)] = written
        found[outcome_of(repacked(tmp_path / "model", {name: bytes(content)}))] += 1
    assert min(found["scored"], found["refused"]) >= 20


def places(node, path=()):
    for key, child in (
        node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    ):
        yield (*path, key)
        yield from places(child, (*path, key))


def test_a_resealed_document_scores_or_is_refused(tmp_path):
    rng, found, text = random.Random(0), Counter(), members()[archive.DOCUMENT]
    for path in rng.choices(list(places(json.loads(text))), k=400):
        node = document = json.loads(text)
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = rng.choice([None, -1, 0, 7, 1e999, "", "age", [], [0], {}])
        changes = {archive.DOCUMENT: json.dumps(document).encode()}
        found[outcome_of(repacked(tmp_path / "model", changes))] += 1
    assert min(found["scored"], found["refused"]) >= 50
