"""The model file: a zip of one JSON document and plain arrays. Loading it runs no code."""

import hashlib
import io
import json
import zipfile
import zlib
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpuprior.errors import MOST_CLASSES, MOST_COLUMNS, MOST_MODEL_BYTES, MOST_VARIANTS, InputError
from gpuprior.files.location import Location
from gpuprior.forest.nodes import ARRAYS, Forest
from gpuprior.model import document
from gpuprior.model.fitted import Model
from gpuprior.model.migrations import FORMAT, up_to_date

MANIFEST, DOCUMENT = "manifest.json", "model.json"
# Each is the member NAME.bin, in every format so far.
STORED = {
    **dict.fromkeys(("left", "right", "feature", "code_counts", "sizes", "output", "codes"), "<i4"),
    **dict.fromkeys(("value", "gain", "cover", "raw_values"), "<f4"),
    **dict.fromkeys(("default_left", "categorical"), "u1"),
}
_loaded: WeakKeyDictionary[Model, str] = WeakKeyDictionary()  # the checksums of their files


def _members(model: Model) -> dict[str, bytes]:
    # What JSON cannot hold is a value in `xgb_params`, which XGBoost too takes as text.
    members = {DOCUMENT: json.dumps(document.write(model), default=str).encode()}
    for name, dtype in STORED.items():
        array = model.raw_values if name == "raw_values" else getattr(model.forest, name)
        members[f"{name}.bin"] = b"" if array is None else array.astype(dtype).tobytes()
    return members


def _digest(members: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name in sorted(members):
        digest.update(f"{name} {len(members[name])} ".encode())
        digest.update(members[name])
    return digest.hexdigest()


def identity(model: Model) -> str:
    """A SHA-256 of the model's content, as its file's manifest records it."""
    return _loaded.get(model) or _digest(_members(model))


def save(model: Model, where: Location) -> None:
    members = _members(model)
    manifest = json.dumps({"format": FORMAT, "sha256": _digest(members)}).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in {MANIFEST: manifest, **members}.items():
            # A bare ZipInfo has a fixed date, so equal models make equal files.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    where.write(packed.getvalue())


def load(where: Location) -> Model:
    with where.reporting("read"):
        file = where.fs.open(where.path, "rb")
    try:
        with file, zipfile.ZipFile(file) as archive:
            manifest, members = _unpack(archive)
        model = _assemble(members, manifest["format"])
        _loaded[model] = manifest["sha256"]
        return model
    except InputError as fault:
        reason = str(fault)
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        KeyError,
        TypeError,
        ValueError,
        RuntimeError,
        OverflowError,
    ):
        reason = "it is truncated or damaged, or is some other kind of file"
    raise InputError(f"{where} cannot be loaded as a gpuprior model: {reason}.")


def _unpack(archive: zipfile.ZipFile) -> tuple[dict[str, Any], dict[str, bytes]]:
    if sum(member.file_size for member in archive.infolist()) > MOST_MODEL_BYTES:
        raise InputError(f"it unpacks to more than the limit of {MOST_MODEL_BYTES >> 30} GiB")
    if any(
        member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        for member in archive.infolist()
    ):
        raise zipfile.BadZipFile

    def read(name: str) -> bytes:
        with archive.open(name) as member:  # no more than it declares
            return member.read(archive.getinfo(name).file_size + 1)

    manifest = json.loads(read(MANIFEST))
    if manifest["format"] > FORMAT:
        raise InputError(
            f"it has the newer format {manifest['format']}, and this release reads {FORMAT}. Upgrade gpuprior"
        )
    members = {name: read(name) for name in archive.namelist() if name != MANIFEST}
    if manifest["format"] < 1 or _digest(members) != manifest["sha256"]:
        raise InputError("it has been altered or damaged since it was saved")
    return manifest, members


def _assemble(members: dict[str, bytes], version: int) -> Model:
    parts = document.read(up_to_date(json.loads(members[DOCUMENT]), version))
    stored = {name: np.frombuffer(members[f"{name}.bin"], dtype) for name, dtype in STORED.items()}
    arrays: dict[str, Any] = {name: stored[name].astype(dtype) for name, dtype in ARRAYS.items()}
    raw_values = stored["raw_values"].astype(np.float32)
    forest = Forest(**arrays, outputs=parts["loss"].outputs)
    model = Model(**parts, forest=forest, raw_values=raw_values if len(raw_values) else None)
    forest.check()
    _check(model)
    return model


def _check(model: Model) -> None:
    """Every part must fit the others, since the kernels trust their sizes."""
    features, classes, outputs = len(model.schema.features), len(model.target.classes), model.loss.outputs
    prior, noise = model.prior, model.variants.noise if model.variants else ()
    cells = model.costs.cells if model.costs else ()
    numbers = [
        prior.slope,
        prior.sign,
        model.loss.dispersion,
        *prior.base,
        *model.mean_prior,
        *prior.intercept,
        *(own.origin for own in model.schema.features),
        *(own.robust_sd for own in model.profiles),
        *(
            value
            for row in (*prior.rule_margins, *noise, *cells)
            for value in row
            if not isinstance(value, str)
        ),
        *(value for own in model.densities for value in (*own.means, *own.variances)),
        model.variants.scale if model.variants else 0,
    ]
    holds = {
        "classes": 2 <= classes <= MOST_CLASSES and outputs == (1 if classes == 2 else classes)
        if model.loss.task == "classification"
        else (classes, outputs) == (0, 1),
        "columns": 0
        < features + classes * len(model.densities)
        == len(model.forest.categorical)
        <= MOST_COLUMNS,
        "inputs": set(model.schema.names) <= set(model.schema.inputs),
        "profiles": len(model.profiles) == features or not (model.profiles or noise),
        "distributions": all(
            own.cuts is None or len(own.shares) == len(own.cuts) + 2 for own in model.distributions
        ),
        "densities": all(
            0 <= own.feature < features and len(own.means) == len(own.variances) == classes
            for own in model.densities
        ),
        "variants": len(noise) <= MOST_VARIANTS and all(len(row) == features for row in noise),
        "prior's sizes": all(
            len(own) == outputs for own in (prior.base, prior.intercept, *prior.rule_margins)
        )
        and {len(prior.columns), len(prior.margins)} <= {0, outputs},
        "rules": len(prior.rule_margins) == len(prior.beliefs)
        and len(model.history.rule_rows) in (0, len(prior.beliefs))
        and all(belief.conditions and len(belief.stated) == max(1, classes) for belief in prior.beliefs),
        "costs": not model.costs
        or (0 < len(cells) == len(model.costs.actions) and all(len(row) == classes for row in cells)),
        "limits": not model.costs or model.costs == model.costs.with_limits(model.costs.limits),
        "prior's means": len(model.mean_prior) in (0, outputs),
        "labels": all(
            len(set(map(type, labels))) <= 1
            for labels in (model.target.classes, model.costs.actions if model.costs else ())
        ),
        "leaf values": model.raw_values is None or len(model.raw_values) == len(model.forest.order.leaves),
        "numbers": np.isfinite(numbers).all(),
    }
    if broken := [name for name, held in holds.items() if not held]:
        raise InputError(f"its {broken[0]} do not fit the rest of it")
