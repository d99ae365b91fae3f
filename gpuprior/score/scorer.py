"""Files in, scored Arrow tables out, a batch at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpuprior.data.batches import Batching
from gpuprior.data.frames import to_arrow
from gpuprior.data.table import Table, match_names, require
from gpuprior.errors import InputError, quoted
from gpuprior.files.sources import Piece, Reading, Source
from gpuprior.model.fitted import Model
from gpuprior.model.watch import Watch
from gpuprior.runtime.device import Device, all_to_host
from gpuprior.score.counts import Counts


@dataclass(frozen=True)
class Scorer:
    """Takes tables to scored Arrow tables. This is what goes to each worker."""

    model: Model
    device: Device
    kept: tuple[str, ...]  # under the names that the tables give them
    schema: Any  # of the output: the kept columns, then the results

    @cached_property
    def watch(self) -> Watch:
        return Watch(self.model)

    def _score(self, table: Table) -> tuple[Any, Counts]:
        model = self.model
        rows, unseen = model.encode(table, self.device, costs=True)
        response, labels = model.respond(rows), model.decisions.labels
        results = all_to_host(model.decisions.of(response, rows.costs))
        outcomes = [np.bincount(results[name], minlength=len(own)) for name, own in list(labels.items())[-1:]]
        counts = Counts(
            self.watch.observe(rows, response, unseen), outcomes[0] if outcomes else np.zeros(0, int)
        )
        scored = to_arrow(results, labels)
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
