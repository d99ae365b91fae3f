"""The options that several commands share, declared once."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpuprior.errors import InputError

if TYPE_CHECKING:
    from gpuprior.data.spelling import Dialect
    from gpuprior.runtime.partitions import Runner

JobFile = Annotated[str, typer.Argument(metavar="JOB.toml", help="The job file.")]
ModelFile = Annotated[
    str, typer.Argument(metavar="MODEL", help="A gpuprior model, or an XGBoost or LightGBM file.")
]
Input = Annotated[
    str, typer.Argument(metavar="INPUT", help="A CSV or Parquet file, a folder, a glob or a URL.")
]
Changes = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Change a key of the job.")
]
CostsFile = Annotated[
    str | None,
    typer.Option("--costs", metavar="FILE", help="TOML costs, limits or reasons, in place of the model's."),
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace finished output.")]
Allow = Annotated[
    list[str] | None,
    typer.Option("--allow", metavar="COLUMN", help="Go on even if this column looks like a broken feed."),
]
FailOn = Annotated[
    list[str] | None, typer.Option("--fail-on", metavar="NAME", help="Exit with 3 if this verdict is false.")
]
TargetColumn = Annotated[
    str | None, typer.Option("--target", metavar="COLUMN", help="The target, if not named as in training.")
]
WeightColumn = Annotated[
    str | None, typer.Option("--weight", metavar="COLUMN", help="The weights, if not named as in training.")
]
Sampled = Annotated[
    bool | None,
    typer.Option(
        "--sampled/--not-sampled", help="Whether these rows kept only negative_rate of the negatives."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True)
class Shared:
    """Where a command computes, and how its text files are written."""

    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where to compute.")] = "auto"
    cluster: Annotated[str | None, typer.Option(metavar="local|cuda|ADDRESS|FILE", help="Run on Dask.")] = (
        None
    )
    workers: Annotated[
        int | None, typer.Option(min=1, help="Workers to start or wait for; without --cluster, threads.")
    ] = None
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds for which a scheduler or worker may be silent.")
    ] = 60
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Serve Dask's dashboard for a local or cuda cluster.")
    ] = False
    encoding: Annotated[str | None, typer.Option(help="Of CSV files, if not UTF-8.")] = None
    delimiter: Annotated[str | None, typer.Option(help="Of CSV files, if it is not found.")] = None
    decimal: Annotated[str | None, typer.Option(metavar=".|,", help="The decimal mark in CSV files.")] = None
    date_format: Annotated[str | None, typer.Option(help="Of dates, if ambiguous: %d/%m/%Y, say.")] = None
    no_header: Annotated[bool, typer.Option("--no-header", help="CSV columns are named 0, 1, and so on.")] = (
        False
    )
    no_quotes: Annotated[
        bool, typer.Option("--no-quotes", help="CSV fields are never quoted, as from Hive.")
    ] = False

    @property
    def dialect(self) -> Dialect:
        from gpuprior.data.spelling import Dialect

        return Dialect(
            self.encoding,
            self.delimiter,
            self.decimal,
            self.date_format,
            False if self.no_header else None,
            False if self.no_quotes else None,
        )

    @contextmanager
    def runner(self) -> Iterator[Runner]:
        import pyarrow

        from gpuprior.runtime import threads
        from gpuprior.runtime.partitions import Runner

        if self.dashboard and self.cluster not in ("local", "cuda"):
            raise InputError("--dashboard is for a cluster that gpuprior starts: --cluster local or cuda.")
        if not self.cluster:
            with threads.limit(self.workers):
                pyarrow.set_cpu_count(threads.count())  # it decodes on a pool of its own
                yield Runner()
            return
        if (self.cluster, self.device) == ("cuda", "cpu"):
            raise InputError("--cluster cuda computes on GPUs. With --device cpu, use --cluster local.")
        from gpuprior.runtime.cluster import connect

        # We explain its faults ourselves. Importing it has just set these levels.
        for name in ("distributed", "distributed.client"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        with connect(self.cluster, self.workers, self.timeout, dashboard=self.dashboard) as cluster:
            yield cluster


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    """Offer each field of `Shared` as an option, and pass them to the command as `shared`."""

    @wraps(command)
    def gathered(**given: Any) -> None:
        command(shared=Shared(**{field.name: given.pop(field.name) for field in fields(Shared)}), **given)

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "shared"]
    every = [*own, *inspect.signature(Shared).parameters.values()]
    gathered.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
    return gathered
