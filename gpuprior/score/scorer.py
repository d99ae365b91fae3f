"""Files in, scored Arrow tables out, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from gpuprior.data.batches import Batching
from gpuprior.data.frames import to_arrow
from gpuprior.data.table import Table, match_names, require
from gpuprior.errors import InputError, quoted
from gpuprior.files.sources import Piece, Reading, Source
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Device
from gpuprior.score.counts import Counts


@dataclass(frozen=True)
class Scorer:
    """Takes tables to scored Arrow tables. This is what goes to each worker."""

    model: Model
    device: Device
    kept: tuple[str, ...]  # under the names that the tables give them
    schema: Any  # of the output: the kept columns, then the results

    def _score(self, table: Table) -> tuple[Any, Counts]:
        model = self.model
        rows, unseen = model.encode(table, self.device, costs=True)
        results = model.decisions.of(model.respond(rows), rows.costs)
        counts, scored = Counts.of(model, rows, unseen, results), to_arrow(results, model.decisions.labels)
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
        columns = tuple(dict.fromkeys((*self.model.needs_to_decide, *self.kept)))
        batching = Batching(self.device, len(columns), self.model.row_bytes)
        return batching.each(self._score, Reading(pieces, columns, batching))


def scorer_for(model: Model, source: Source, keep: Sequence[str], device: Device) -> tuple[Scorer, Source]:
    """Check every file's header, and respell its names as the model does."""
    first, needs = source.files[0], model.needs_to_decide
    keep = list(dict.fromkeys(name.strip() for name in keep))
    asked = match_names(first.names, tuple(keep))
    require(asked, keep, str(first.file), ", which is to be kept")
    places = [asked.index(name) for name in keep]
    spelt = [first.names[at] for at in places]
    results = {name.casefold() for name in model.decisions.names}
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
    labels = model.decisions.labels
    fields = [field.with_name(name) for name, field in zip(spelt, source.schema(kept), strict=True)]
    fields += [
        pa.field(name, pa.array(labels[name]).type if name in labels else pa.float64())
        for name in model.decisions.names
    ]
    return Scorer(model, device, kept, pa.schema(fields)), source
