"""Files in, scored Arrow tables out, a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from gpuprior.data.batches import Batching
from gpuprior.data.frames import to_arrow
from gpuprior.data.table import Table, match_names, require
from gpuprior.errors import InputError, quoted
from gpuprior.files.sources import Piece, Reading, Source
from gpuprior.method.rows import Rows, concatenate
from gpuprior.model.fitted import Model
from gpuprior.model.watch import Observed, Watch
from gpuprior.runtime.device import Array, Device, all_to_host, move, to_host
from gpuprior.runtime.partitions import Partitions, Runner
from gpuprior.score.counts import Counts
from gpuprior.score.memory import encoded
from gpuprior.score.output import Output


@dataclass(frozen=True)
class Walked:
    """A batch that has been through the trees."""

    kept: list[Any]
    rows: Rows
    response: Array
    columns: Observed
    chosen: Array = None  # each row's action, where limits have settled that

    def on_host(self, *, features: bool) -> Walked:
        rows = self.rows if features else self.rows.for_costs
        return replace(self, rows=rows.on_host(), response=to_host(self.response))

    def moved(self, device: Device) -> Walked:
        return replace(
            self,
            rows=self.rows.moved(device),
            response=move(self.response, device),
            chosen=move(self.chosen, device),
        )


@dataclass(frozen=True)
class Scorer:
    """Takes tables to scored Arrow tables. This is what goes to each worker."""

    output: Output
    device: Device
    kept: tuple[str, ...]  # under the names that the tables give them
    schema: Any  # of the output: the kept columns, then the results

    @property
    def model(self) -> Model:
        return self.output.model

    @cached_property
    def watch(self) -> Watch:
        return Watch(self.model)

    def walk(self, table: Table) -> Walked:
        rows, unseen = self.model.encode(table, self.device, costs=True)
        try:
            kept = [
                table.arrow(name).cast(field.type)
                for name, field in zip(self.kept, self.schema, strict=False)
            ]
        except pa.ArrowException as error:
            raise InputError(
                f"{table.source}: a kept column does not fit the type that it has in the other files: {error}"
            ) from None
        response = self.model.respond(rows)
        return Walked(kept, rows, response, self.watch.observe(rows, response, unseen))

    def finish(self, walked: Walked) -> tuple[Any, Counts]:
        results, decisions = (
            all_to_host(self.output.of(walked.rows, walked.response, walked.chosen)),
            self.model.decisions,
        )
        outcomes = (
            np.bincount(results[decisions.outcome], minlength=len(decisions.outcomes))
            if decisions.outcomes
            else np.zeros(0, int)
        )
        scored = to_arrow(results, self.output.labels, coded=True)
        return pa.table([*walked.kept, *scored.columns], self.schema.names), Counts(walked.columns, outcomes)

    def each[R](self, work: Callable[[Table], R], pieces: list[Piece]) -> Iterator[R]:
        """Reading, the work and the caller's writing overlap, where there are threads to spare."""
        columns = tuple(dict.fromkeys((*self.model.needs_to_decide, *self.kept)))
        batching = Batching(self.device, len(columns), self.output.row_bytes)
        labels = tuple(name for name in self.model.schema.labels if name not in self.kept)
        return batching.each(work, Reading(pieces, columns, batching, labels))

    def scored(self, pieces: list[Piece]) -> Iterator[tuple[Any, Counts]]:
        return self.each(lambda table: self.finish(self.walk(table)), pieces)


@dataclass(frozen=True)
class Work:
    """A run's partitions, and how each is scored."""

    parts: Callable[[list[bool]], Partitions[tuple[int, Any]]]  # those that are wanted, with their numbers
    scored: Callable[[Any], Iterator[tuple[Any, Counts]]]
    digests: list[str]  # of each one's actions, where other rows had a say in those
    account: dict[str, Any]  # of the limits

    @classmethod
    def of(cls, scorer: Scorer, partitions: list[list[Piece]], runner: Runner) -> Work:
        def parts(wanted: list[bool]) -> Partitions[tuple[int, Any]]:
            return runner.distribute(list(compress(enumerate(partitions), wanted)))

        return cls(parts, scorer.scored, [""] * len(partitions), {})


def scorer_for(output: Output, source: Source, keep: Sequence[str], device: Device) -> tuple[Scorer, Source]:
    """Check every file's header, and respell its names as the model does."""
    model = output.model
    first, needs = source.files[0], model.needs_to_decide
    keep = list(dict.fromkeys(name.strip() for name in keep))
    asked = match_names(first.names, tuple(keep))
    require(asked, keep, str(first.file), ", which is to be kept")
    places = [asked.index(name) for name in keep]
    spelt = [first.names[at] for at in places]
    results = {name.casefold() for name in output.names}
    if clashes := [name for name in spelt if name.casefold() in results]:
        raise InputError(
            f"The kept column {quoted(clashes)} is named like an output column. Rename it, or do not keep it."
        )
    if not model.schema.named and len(first.names) > len(model.schema.inputs):
        needs += tuple(spelt)
    aligned = model.schema.align(first.names, True, needs, str(first.file))
    kept = tuple(aligned[at] for at in places)

    def rename(names: tuple[str, ...], file: str) -> tuple[str, ...]:
        return model.schema.align(names, True, needs + kept, file)

    source, labels = source.renamed(rename), output.labels
    fields = [field.with_name(name) for name, field in zip(spelt, source.schema(kept), strict=True)]
    fields += [
        pa.field(name, pa.array(labels[name]).type if name in labels else pa.float64())
        for name in output.names
    ]
    return Scorer(output, device, kept, pa.schema(fields)), source


def reference_rows(model: Model, source: Source) -> Rows:
    """All of them, on the host."""
    source = source.renamed(lambda names, file: model.schema.align(names, True, model.needs, file))
    tables = Reading(source.files, model.needs, Batching("cpu", len(model.needs)))
    return concatenate([encoded(model, table) for table in tables])
