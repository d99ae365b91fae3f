"""Training, from labelled rows to a model. The command line and the estimators both call this."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from gpuprior.data.dataset import Dataset
from gpuprior.errors import ResourceError
from gpuprior.forest.xgb import is_out_of_memory
from gpuprior.model.fitted import Model
from gpuprior.runtime.device import Device
from gpuprior.runtime.partitions import Runner
from gpuprior.train import distributions, members, preparation, solvers, tuning
from gpuprior.train.members import Trained
from gpuprior.train.preparation import Prepared
from gpuprior.train.roles import Roles
from gpuprior.train.settings import Settings, Tuning


def train(
    data: Dataset,
    roles: Roles,
    settings: Settings,
    runner: Runner,
    device: Device,
    *,
    validation: Dataset | None = None,
    grid: Tuning | None = None,
    start: Model | None = None,
) -> Trained:
    """Grow trees, with the best settings of any `grid`; or else calibrate those of `start`."""

    roles = replace(roles, names=data.names)

    def prepared() -> Prepared:
        if start:
            solvers.check(settings.solver, start.loss, device)
            return preparation.for_calibration(start, data, roles, device)
        model, tables = preparation.untrained(data, roles, settings)
        solvers.check(settings.solver, model.loss, device)
        return preparation.prepare(model, tables, roles, device)

    def attempt() -> Trained:
        rows = preparation.with_validation(prepared(), validation) if validation else prepared()
        if start:
            trained = members.recalibrate(rows, settings)
        else:
            trained = tuning.tune(rows, settings, grid) if grid else members.train(rows, settings)
        return replace(trained, model=distributions.recorded(trained.model, rows.rows))

    with _explaining_memory():
        return runner.retrying(attempt)


@contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        raise ResourceError(
            "Training ran out of memory. Spread it over more GPUs or workers with --cluster, set folds = 1, "
            'lower n_estimators or max_depth, or set calibration = "none", '
            "which spares a byte for each row and tree."
        ) from None
