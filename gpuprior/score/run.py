"""A scoring run: its output file or folder, restarting it, and its summary."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from hashlib import sha256
from operator import add
from typing import Any

from gpuprior.data.table import match_names, require
from gpuprior.errors import CheckError, InputError, ResourceError
from gpuprior.files import writers
from gpuprior.files.folder import SUCCESS, SUMMARY, Folder
from gpuprior.files.location import Location, protect
from gpuprior.files.sources import Piece, Source
from gpuprior.model import archive
from gpuprior.model.fitted import Model
from gpuprior.model.watch import refuse_broken, shift_verdict
from gpuprior.runtime import threads
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import Runner
from gpuprior.score.counts import Counts
from gpuprior.score.scorer import Scorer, scorer_for

log = logging.getLogger(__name__)

Advance = Callable[[int], None]  # told of each number of rows done

# Parts depend on the input alone, so that a run can be finished on another number of workers.
PARTS, LEAST_PART_ROWS = 64, 1 << 15


def is_file(out: Location) -> bool:
    return out.name.lower().endswith((".parquet", ".csv"))


def summary_of(out: Location) -> Location:
    return out.parent / f"{out.name}.summary.json" if is_file(out) else out / SUMMARY


def check_output(out: Location, source: Source, *, overwrite: bool) -> None:
    protect(out, [piece.file for piece in source.files])
    if source.where.holds(out):
        raise InputError(
            f"{out} is inside the input folder, where the next run would read it as input. "
            "Choose another path."
        )
    if not is_file(out):
        Folder(out, {}, 0).check_owned()
    elif out.exists() and out.fs.isdir(out.path):
        raise InputError(
            f"{out} is a folder, but output that ends in .parquet or .csv is one file. Choose another path."
        )
    elif out.exists() and not overwrite:
        raise InputError(f"{out} exists already. Pass --overwrite to replace it.")


def score(
    model: Model,
    source: Source,
    out: Location,
    runner: Runner,
    device: Device,
    *,
    keep: Sequence[str] = (),
    allow: Sequence[str] = (),
    overwrite: bool = False,
    advance: Advance = lambda rows: None,
) -> dict[str, Any]:
    """Score every row of `source` into `out`, and return the summary that is left beside it."""
    began = time.perf_counter()
    check_output(out, source, overwrite=overwrite)
    scorer, source = scorer_for(model, source, keep, device)
    recipe = _recipe(scorer, source)
    read = tuple(own.name for own in scorer.watch.columns[:-1])
    allowed = match_names(tuple(name.strip() for name in allow), read)
    require([*read, *model.needs], allowed, "The model", ", which is to be allowed")

    def verified(counts: Counts) -> Counts:
        if source.rows not in (None, counts.rows) or not source.unchanged():
            raise InputError(
                f"{source.where} changed while it was being scored. Run again once it is at rest."
            )
        refuse_broken(scorer.watch.broken(counts.columns), allowed, source.where, "its scores are not kept")
        return counts

    def summarise(counts: Counts, reused: int) -> dict[str, Any]:
        seconds = time.perf_counter() - began
        summary = _summary(scorer, source, recipe, counts) | {
            "output": out.url,
            "device": device,
            "runner": str(runner),
            "rows_reused": reused,
            "seconds": seconds,
            "rows_per_second": (counts.rows - reused) / seconds,
        }
        summary_of(out).write(json.dumps(summary, indent=2).encode())
        return summary

    if is_file(out) and not runner.remote:
        return summarise(_write_file(out, scorer.schema, scorer.scored(source.files), verified, advance), 0)

    # Workers cannot share one file, so they write parts beside it, which are then joined.
    partitions = source.partitions(wanted=PARTS, least_rows=LEAST_PART_ROWS)
    folder = Folder(out.parent / f"_{out.name}.parts" if is_file(out) else out, recipe, len(partitions))
    with folder.claimed(overwrite=overwrite):
        parts, reused = _complete(folder, scorer, partitions, runner, advance)
        try:
            counts = verified(reduce(add, parts))
        except CheckError:
            folder.withdraw()
            raise
        if is_file(out):
            counts = _write_file(out, scorer.schema, _read_parts(folder, parts), verified, lambda rows: None)
            folder.discard()
            return summarise(counts, reused)
        summary = summarise(counts, reused)
        folder.close()
        return summary


def _complete(
    folder: Folder, scorer: Scorer, partitions: list[list[Piece]], runner: Runner, advance: Advance
) -> tuple[list[Counts], int]:
    """Score the parts that are missing. Returns every part's counts, and the rows that were there."""
    done = folder.finished_parts()
    reused = sum(counts["rows"] for counts in done.values())
    advance(reused)
    if missing := [(number, pieces) for number, pieces in enumerate(partitions) if number not in done]:
        (folder.where / SUCCESS).remove()
        _write_parts(folder, scorer, missing, runner, advance)
        done = folder.finished_parts()
    elif folder.closed:
        log.warning("%s is already finished. Pass --overwrite to score it again.", folder.where)
    if lost := folder.parts - len(done):
        raise ResourceError(f"{lost} parts are not in {folder.where}. Do the workers share this file system?")
    return [Counts.from_json(counts) for counts in done.values()], reused


def _recipe(scorer: Scorer, source: Source) -> dict[str, str]:
    model = scorer.model
    parts = {
        "costs": model.costs,
        "variants": model.variants,
        "input": [(piece.file.url, piece.stamp, piece.dialect) for piece in source.files],
        "set of kept columns": scorer.schema.names[: len(scorer.kept)],
    }
    digests = {what: sha256(repr(value).encode()).hexdigest() for what, value in parts.items()}
    return {"model": archive.identity(replace(model, costs=None, variants=None)), **digests}


def _write_file(
    out: Location,
    schema: Any,
    batches: Iterable[tuple[Any, Counts | None]],
    verified: Callable[[Counts], Counts],
    advance: Advance,
) -> Counts:
    def copy(batches: Iterable[tuple[Any, Counts | None]], write: Callable[[Any], Any]) -> Counts:
        return verified(_drain(batches, write, advance))

    def as_text(batch: tuple[Any, Counts | None]) -> tuple[Any, Counts | None]:
        text, escaped = writers.as_csv(batch[0])
        escapes.append(escaped)
        return text, batch[1]

    with out.replacing() as file:
        if out.name.lower().endswith(".parquet"):
            with writers.parquet_writer(file, schema) as writer:
                return copy(batches, writer.write)
        header, *escapes = writers.as_csv(schema.empty_table(), header=True)
        file.write(header)
        return replace(copy(threads.stream(as_text, batches), file.write), escaped=sum(escapes))


def _drain(
    batches: Iterable[tuple[Any, Counts | None]], write: Callable[[Any], Any], advance: Advance
) -> Counts:
    def written() -> Iterator[Counts]:
        for content, counts in batches:
            write(content)
            if counts:
                advance(counts.rows)
                yield counts

    return reduce(add, written())


def _write_parts(
    folder: Folder, scorer: Scorer, missing: list[tuple[int, list[Piece]]], runner: Runner, advance: Advance
) -> None:
    each_batch = (lambda rows: None) if runner.remote else advance

    def write(partition: tuple[int, list[Piece]]) -> int:
        number, pieces = partition
        return folder.write_part(
            number,
            scorer.schema,
            lambda writer: _drain(scorer.scored(pieces), writer.write, each_batch).to_json(),
        )

    for rows in runner.distribute(missing).results(write):
        if runner.remote:
            advance(rows)


def _read_parts(folder: Folder, counts: list[Counts]) -> Iterator[tuple[Any, Counts | None]]:
    for number, own in enumerate(counts):
        with folder.reading(number) as part:
            for group in range(part.num_row_groups):
                yield part.read_row_group(group), None if group else own


def _summary(scorer: Scorer, source: Source, recipe: dict[str, str], counts: Counts) -> dict[str, Any]:
    model = scorer.model
    choices = next(reversed(model.decisions.labels.values()), ())
    columns = scorer.watch.describe(counts.columns)
    unknown = counts.columns.columns[len(model.schema.features)].counts[-1] if model.prior.columns else 0
    return {
        "model": {"sha256": archive.identity(model), "variants": len(model.moves.steps) - 1},
        "input": {"path": source.where.url, "files": len(source.files), "fingerprint": recipe["input"]},
        "rows": counts.rows,
        "decisions" if model.costs else "predictions": dict(
            zip(map(str, choices), counts.decisions.tolist(), strict=True)
        ),
        "rows_without_prior": int(unknown),
        "cells_escaped": counts.escaped,
        "columns": columns,
        "verdicts": {"shift": shift_verdict(model, counts.columns, columns)},
    }
