"""A scoring run: its output file or folder, restarting it, and its summary."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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
from gpuprior.files.sources import Source
from gpuprior.model import archive
from gpuprior.model.watch import Observed, refuse_broken, shift_verdict
from gpuprior.runtime import threads
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import Runner
from gpuprior.score.counts import Counts
from gpuprior.score.output import Output
from gpuprior.score.scorer import Scorer, Work, scorer_for

log = logging.getLogger(__name__)

Advance = Callable[[int], None]  # told of each number of rows done

# Parts depend on the input alone, so that a run can be finished on another number of workers.
PARTS, LEAST_PART_ROWS = 64, 1 << 15
VERSION = "table version"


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
    elif source.where.on_the_web and _stamp(out) == source.files[0].stamp:  # a bucket serves HTTP too
        raise InputError(
            f"{out} is the same file as {source.where}, which this run reads. Choose another path."
        )


def _stamp(out: Location) -> str | None:
    return out.stamp() if out.exists() else None


@contextmanager
def _claimed(out: Location, *, overwrite: bool) -> Iterator[Callable[[], None]]:
    """Keep other runs from an output file. Not every store has locks, so this gives a last check too."""
    if not is_file(out):  # a folder sees to that itself
        yield lambda: None
        return
    before = _stamp(out) if overwrite else None

    def still_ours() -> None:
        if _stamp(out) != before:
            raise InputError(f"Another run has written {out} meanwhile. Choose another path.")

    with (out.parent / f".{out.name}.lock").locked(out):
        still_ours()
        yield still_ours


def _parts_of(out: Location) -> Location:
    """Workers cannot share one file, so they write parts beside it, which are then joined."""
    return out.parent / f"_{out.name}.parts" if is_file(out) else out


def _as_begun(source: Source, where: Location) -> Source:
    """A Delta table at the version that an unfinished run was scoring."""
    version = Folder(where, {}, 0).begun().get(VERSION, "") if source.version is not None else ""
    if not version.isdigit() or int(version) == source.version:
        return source
    advice = f"Pass --overwrite to score version {source.version} instead."
    try:
        earlier = Source.open(source.where.url, source.files[0].dialect, int(version))
    except InputError as error:
        raise InputError(f"{where} was begun on version {version} of the table. {error} {advice}") from None
    log.warning(
        "%s was begun on version %s of the table, and is finished on that. %s", where, version, advice
    )
    return earlier


def score(
    output: Output,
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
    source.say_if_too_few_for(runner.workers)
    in_parts = runner.remote or not is_file(out)
    if in_parts and not overwrite:
        source = _as_begun(source, _parts_of(out))
    model = output.model.with_costs_among(lambda: source.names)
    scorer, source = scorer_for(replace(output, model=model), source, keep, device)
    recipe = _recipe(scorer, source)
    read = tuple(own.name for own in scorer.watch.columns[:-1])
    allowed = match_names(tuple(name.strip() for name in allow), read)
    require([*read, *model.needs], allowed, "The model", ", which is to be allowed")

    def verify(columns: Observed) -> None:
        source.check_unchanged()
        if source.rows not in (None, columns.rows):
            raise InputError(
                f"{source.where} is damaged: {columns.rows:,} of its {source.rows:,} rows were read."
            )
        refuse_broken(scorer.watch.broken(columns), allowed, source.where, "its scores are not kept")

    def summarise(counts: Counts, reused: int, account: dict[str, Any]) -> dict[str, Any]:
        seconds = time.perf_counter() - began
        summary = _summary(scorer, source, recipe, counts) | {
            **account,
            "output": out.public,
            "device": device,
            "runner": str(runner),
            "rows_reused": reused,
            "seconds": seconds,
            "rows_per_second": (counts.rows - reused) / seconds,
        }
        summary_of(out).write(json.dumps(summary, indent=2).encode())
        return summary

    def attempt(still_ours: Callable[[], None]) -> dict[str, Any]:
        partitions = (
            source.partitions(wanted=PARTS, least_rows=LEAST_PART_ROWS) if in_parts else [source.files]
        )
        counted = _unheeded if model.limited else advance
        if model.limited:
            from gpuprior.score import limited

            work = limited.allocate(scorer, partitions, runner, advance, verify)
        else:
            work = Work.of(scorer, partitions, runner)
        if not in_parts:
            batches = work.parts([True]).sum(lambda own: work.scored(own[1]))
            counts = _write_file(out, scorer.schema, batches, counted, still_ours, verify)
            return summarise(counts, 0, work.account)
        folder = Folder(_parts_of(out), recipe, len(partitions))
        with folder.claimed(overwrite=overwrite):
            parts, reused = _complete(folder, scorer.schema, work, counted)
            try:
                verify((counts := reduce(add, parts)).columns)
            except CheckError:
                folder.withdraw()
                raise
            if is_file(out):
                counts = _write_file(out, scorer.schema, _read_parts(folder, parts), _unheeded, still_ours)
                folder.discard()
                return summarise(counts, reused, work.account)
            summary = summarise(counts, reused, work.account)
            folder.close()
            return summary

    with _claimed(out, overwrite=overwrite) as still_ours:
        # Rows that were set aside for limits are lost with their worker.
        return runner.retrying(lambda: attempt(still_ours)) if model.limited else attempt(still_ours)


def _unheeded(_: Any, /) -> None:
    pass


def _complete(folder: Folder, schema: Any, work: Work, advance: Advance) -> tuple[list[Counts], int]:
    """Score the parts that are missing. Returns every part's counts, and the rows that were there."""

    def finished() -> dict[int, dict[str, Any]]:
        return {
            number: own
            for number, own in folder.finished_parts().items()
            if own["actions"] == work.digests[number]
        }

    folder.remove_damaged(schema)
    done = finished()
    reused = sum(counts["rows"] for counts in done.values())
    advance(reused)
    if len(done) < folder.parts:
        (folder.where / SUCCESS).remove()
        _write_parts(folder, schema, work, [number not in done for number in range(folder.parts)], advance)
        done = finished()
    elif folder.closed:
        log.warning("%s is already finished. Pass --overwrite to score it again.", folder.where)
    if lost := folder.parts - len(done):
        raise ResourceError(f"{lost} parts are not in {folder.where}. Do the workers share this file system?")
    return [Counts.from_json(counts) for counts in done.values()], reused


def _recipe(scorer: Scorer, source: Source) -> dict[str, str]:
    model, reference = scorer.model, scorer.output.reference
    parts = {
        "costs": model.costs,
        "variants": model.variants,
        "set of output columns": (model.reasons, scorer.output.names),
        "reference": reference and [sha256(own.tobytes()).digest() for own in reference.arrays().values()],
        "input": [(piece.file.identity, piece.stamp, piece.dialect) for piece in source.files],
        "set of kept columns": scorer.schema.names[: len(scorer.kept)],
    }
    digests = {what: sha256(repr(value).encode()).hexdigest() for what, value in parts.items()}
    pinned = {} if source.version is None else {VERSION: str(source.version)}
    return {
        "model": archive.identity(replace(model, costs=None, variants=None, reasons=None)),
        **digests,
        **pinned,
    }


def _write_file(
    out: Location,
    schema: Any,
    batches: Iterable[tuple[Any, Counts | None]],
    advance: Advance,
    still_ours: Callable[[], None],
    verify: Callable[[Observed], None] = _unheeded,
) -> Counts:
    def copy(batches: Iterable[tuple[Any, Counts | None]], write: Callable[[Any], Any]) -> Counts:
        counts = _drain(batches, write, advance)
        verify(counts.columns)
        return counts

    def as_text(batch: tuple[Any, Counts | None]) -> tuple[Any, Counts | None]:
        text, escaped = writers.as_csv(batch[0])
        escapes.append(escaped)
        return text, batch[1]

    with out.replacing(still_ours) as file:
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


def _write_parts(folder: Folder, schema: Any, work: Work, missing: list[bool], advance: Advance) -> None:
    parts, scored, digests = work.parts(missing), work.scored, work.digests
    each_batch = _unheeded if parts.remote else advance

    def write(part: tuple[int, Any]) -> int:
        number, batches = part[0], scored(part[1])
        return folder.write_part(
            number,
            schema,
            lambda writer: _drain(batches, writer.write, each_batch).to_json() | {"actions": digests[number]},
        )

    for rows in parts.results(write):
        advance(rows * parts.remote)


def _read_parts(folder: Folder, counts: list[Counts]) -> Iterator[tuple[Any, Counts | None]]:
    for number, own in enumerate(counts):
        with folder.reading(number) as part:
            for group in range(part.num_row_groups):
                yield part.read_row_group(group), None if group else own


def _summary(scorer: Scorer, source: Source, recipe: dict[str, str], counts: Counts) -> dict[str, Any]:
    model = scorer.model
    choices = model.decisions.outcomes
    columns = scorer.watch.describe(counts.columns)
    unknown = counts.columns.columns[len(model.schema.features)].counts[-1] if model.prior.columns else 0
    return {
        "model": {"sha256": archive.identity(model), "variants": len(model.moves.steps) - 1},
        "input": {"path": source.where.public, "files": len(source.files), "fingerprint": recipe["input"]}
        | ({} if source.version is None else {"version": source.version}),
        "rows": counts.rows,
        "decisions" if model.costs else "predictions": dict(
            zip(map(str, choices), counts.decisions.tolist(), strict=True)
        ),
        "rows_without_prior": int(unknown),
        "cells_escaped": counts.escaped,
        "columns": columns,
        "verdicts": {"shift": shift_verdict(model, counts.columns, columns)},
    }
