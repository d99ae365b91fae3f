"""Files in, scored Arrow tables out, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from gpuprior import scoring
from gpuprior.data.frames import to_arrow
from gpuprior.data.sources import Piece, Source, batch_rows, read_all
from gpuprior.data.table import Table, match_names, require
from gpuprior.errors import InputError, quoted
from gpuprior.model import Model
from gpuprior.runtime import threads
from gpuprior.runtime.device import Device, own_stream
from gpuprior.scoring import Counts


@dataclass(frozen=True)
class Scorer:
    """Takes tables to scored Arrow tables. This is what goes to each worker."""

    model: Model
    device: Device
    kept: tuple[str, ...]  # under the names that the tables give them
    schema: Any  # of the output: the kept columns, then the results

    def read(self, pieces: list[Piece]) -> Iterator[Table]:
        wanted = (*self.model.needs, *scoring.cost_columns(self.model), *self.kept)
        return read_all(
            pieces,
            wanted,
            self.device,
            batch_rows(len(wanted)) * (scoring.GPU_BATCHES if self.device == "cuda" else 1),
        )

    def _score(self, table: Table) -> tuple[Any, Counts]:
        with own_stream(self.device if table.device == "cpu" else "cpu"):
            rows, unseen = self.model.encode(table, self.device, costs=True)
            results = scoring.decide(self.model, rows)
            counts, scored = (
                Counts.of(self.model, rows, unseen, results),
                to_arrow(results, scoring.labels(self.model)),
            )
        try:
            kept = [
                table.arrow(name).cast(field.type)
                for name, field in zip(self.kept, self.schema, strict=False)
            ]
        except pa.ArrowException as error:
            raise InputError(
                f"{table.source}: a kept column does not fit the type that it has in the other files: {error}"
            ) from None
        return pa.table([*kept, *scored.columns], schema=self.schema), counts

    def scored(self, pieces: list[Piece]) -> Iterator[tuple[Any, Counts]]:
        """Reading, scoring and the caller's writing overlap, where there are threads to spare."""
        tables = threads.ahead(self.read(pieces)) if threads.count() > 1 else self.read(pieces)
        for found in threads.stream(lambda table: scoring.within_memory(self._score, table), tables):
            yield from found


def scorer_for(model: Model, source: Source, keep: Sequence[str], device: Device) -> tuple[Scorer, Source]:
    """Check every file's header, and respell its names as the model does."""
    first, needs = source.files[0], model.needs + scoring.cost_columns(model)
    keep = list(dict.fromkeys(name.strip() for name in keep))
    asked = match_names(first.names, tuple(keep))
    require(asked, keep, str(first.file), ", which is to be kept")
    places = [asked.index(name) for name in keep]
    spelt = [first.names[at] for at in places]
    results = {name.casefold() for name in scoring.result_names(model)}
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

    source = source.renamed(rename)
    labels = scoring.labels(model)
    fields = [field.with_name(name) for name, field in zip(spelt, source.schema(kept), strict=True)]
    fields += [
        pa.field(name, pa.array(labels[name]).type if name in labels else pa.float64())
        for name in scoring.result_names(model)
    ]
    return Scorer(model, device, kept, pa.schema(fields)), source
