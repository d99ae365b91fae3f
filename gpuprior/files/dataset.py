"""Labelled rows in files."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpuprior.data.batches import Batching
from gpuprior.data.dataset import Labelling, Rename, Tables
from gpuprior.data.table import Table
from gpuprior.files.sources import Reading, Source
from gpuprior.runtime.partitions import Partitions, Runner


@dataclass(frozen=True)
class FileDataset:
    source: Source
    labelling: Labelling
    runner: Runner
    sampled: bool | None = None
    named = True

    def __post_init__(self) -> None:
        self.source.say_if_too_few_for(self.runner.workers)

    @property
    def name(self) -> str:
        return str(self.source.where)

    @property
    def names(self) -> tuple[str, ...]:
        return self.source.names

    def _readings(
        self,
        rename: Rename,
        columns: tuple[str, ...],
        batching: Batching,
        each: int,
        labels: tuple[str, ...] = (),
    ) -> list[Reading]:
        wanted = each * self.runner.workers if self.runner.remote else 1
        return [
            Reading(own, columns, batching, labels)
            for own in self.source.renamed(rename).partitions(wanted=wanted)
        ]

    def resident(self, rename: Rename, columns: tuple[str, ...]) -> Tables:
        readings = self._readings(rename, columns, Batching("cpu", len(columns)), each=2)
        return self.runner.distribute(readings, resident=True).map(
            lambda own: [table.packed() for table in own]
        )

    def streamed(
        self, rename: Rename, columns: tuple[str, ...], batching: Batching, labels: tuple[str, ...] = ()
    ) -> Partitions[Iterable[Table]]:
        return self.runner.distribute(self._readings(rename, columns, batching, each=4, labels=labels))
