"""The parameters that `PriorClassifier` and `PriorRegressor` share, and their ways to learn."""

import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from sklearn.base import is_classifier
from sklearn.utils import TransformerTags

from gpuprior.data.frames import collected
from gpuprior.errors import InputError
from gpuprior.estimators.arguments import Arguments, column_names, seed_of
from gpuprior.estimators.fitted import Fitted
from gpuprior.method.costs import as_costs, as_limits
from gpuprior.method.priors import Prior
from gpuprior.method.reasons import Reasons
from gpuprior.model.fitted import Model
from gpuprior.model.watch import warn_of_broken
from gpuprior.runtime import threads
from gpuprior.train import distributions
from gpuprior.train.constraints import is_monotone
from gpuprior.train.directions import RENUMBERED
from gpuprior.train.parameters import asked_device
from gpuprior.train.pipeline import train
from gpuprior.train.roles import Roles
from gpuprior.train.settings import Settings, Tuning

Columns = Sequence[str | int]

SHARED_PARAMETERS = """prior : Prior, optional
    What is believed before the trees. By default, the base rate.
features : list of str or int, optional
    The columns to learn from. By default all but the prior's, the costs', and any that are ids.
categorical : list of str or int, optional
    Numbers that are labels. Text is categorical already.
drop : list of str or int, optional
    Columns to leave out, in place of `features`.
include : list of str or int, optional
    Columns of the prior, the costs or the limits that are features too.
reasons : Reasons, optional
    What `decide` and `gpuprior score` give each row.
n_estimators : int, optional
    The most rounds: 10,000. Without early stopping, the exact number: 500.
max_depth : int, default 6
learning_rate : float, default 0.05
early_stopping : bool, default True
folds : int or "auto", default "auto"
    The forests to average: 5 up to 100,000 rows, and 1 above.
calibration : {"leaves", "none"}, default "leaves"
solver : {"native", "cuml", "sklearn"}, default "native"
    What fits the leaf weights. The last two are for two classes only.
variants : int or "auto", default "auto"
    Nearby rows to average over. "auto" tries 10, only for a model with costs.
variant_scale : float or "auto", default "auto"
    How near they are, in each column's robust standard deviations.
random_state : int, RandomState or None, default 0
xgb_params : dict, optional
    XGBoost's tree parameters, constraints among them.
device : {"auto", "cpu", "cuda"}, default "auto"
n_jobs : int, optional
    Threads. By default `OMP_NUM_THREADS`, or the cores that the CPU quota allows."""


def _held_out(validation: Any, sampled: bool | None) -> Arguments | None:
    if validation is None:
        return None
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        raise InputError("validation is (X, y) or (X, y, sample_weight).")
    return replace(Arguments.of(*validation), sampled=sampled, name="the validation X")


def _in_cross_val_predict() -> bool:
    """It renumbers the classes, and leaves no other sign of having done so."""
    return any(frame.f_code.co_name == "_fit_and_predict" for frame, _ in traceback.walk_stack(None))


@dataclass(kw_only=True, repr=False, eq=False)
class Trainable(Fitted):
    prior: Prior | None = None
    features: Columns | None = None
    categorical: Columns | None = None
    drop: Columns | None = None
    include: Columns | None = None
    reasons: Reasons | int | None = None
    task: str = "classification"
    n_estimators: int | None = None
    max_depth: int = 6
    learning_rate: float = 0.05
    early_stopping: bool = True
    folds: int | str = "auto"
    calibration: str = "leaves"
    solver: str = "native"
    variants: int | str = "auto"
    variant_scale: float | str = "auto"
    random_state: Any = 0
    xgb_params: Mapping[str, Any] | None = None
    device: str = "auto"
    n_jobs: int | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        tags.transformer_tags = TransformerTags(preserves_dtype=["float32"])
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        groups: Any = None,
        validation: Any = None,
        *,
        validation_sampled: bool | None = None,
    ) -> Self:
        """Fit the prior, grow the trees and calibrate them.

        Parameters
        ----------
        X : array, frame or Dask collection
            It also holds the prior's and the costs' columns.
        y : array of shape (rows,)
        sample_weight : array of shape (rows,), optional
            Relative weights, which are rescaled to a mean of 1.
        groups : array of shape (rows,), optional
            Rows with the same value stay in one fold.
        validation : tuple, optional
            `(X, y)` or `(X, y, sample_weight)`, held out in place of folds.
        validation_sampled : bool, optional
            For a model with a `negative_rate`: whether those rows, too, kept only that share of the
            negatives. Unsaid, it is inferred if their share of positives leaves no doubt.

        Returns
        -------
        self
        """
        return self._learn(X, y, sample_weight, groups, validation=_held_out(validation, validation_sampled))

    def fit_transform(self, X: Any, y: Any, **options: Any) -> Any:
        """`fit`, then `transform`.

        Parameters
        ----------
        X, y, **options
            As for `fit`.

        Returns
        -------
        float32 array of shape (rows, features)
        """
        X = collected(X)
        return self.fit(X, y, **options).transform(X)

    def tune(
        self,
        X: Any,
        y: Any,
        grid: Mapping[str, Sequence[Any]],
        *,
        resampling: str = "bootstrap",
        repeats: int | None = None,
        sample_weight: Any = None,
        groups: Any = None,
        validation: Any = None,
        validation_sampled: bool | None = None,
    ) -> Self:
        """Resample a grid of settings, then fit the best cell. The table is left in `tuning_`.

        Parameters
        ----------
        X, y, sample_weight, groups, validation, validation_sampled
            As for `fit`. Validation rows judge the cells, in place of resamples.
        grid : dict of lists
            Values of `n_estimators`, `max_depth`, `learning_rate` or any XGBoost tree parameter.
        resampling : {"bootstrap", "kfold"}, default "bootstrap"
        repeats : int, optional
            By default 25 bootstraps, or 5 folds.

        Returns
        -------
        self
        """
        asked = Tuning.checked({"grid": grid, "resampling": resampling, "repeats": repeats}, "tune")
        return self._learn(
            X, y, sample_weight, groups, validation=_held_out(validation, validation_sampled), grid=asked
        )

    def calibrate(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, sampled: bool | None = None
    ) -> Self:
        """Refit the leaf values of the trees as they are, on rows that they have not seen.

        Parameters
        ----------
        X, y, sample_weight, groups
            As for `fit`.
        sampled : bool, optional
            For a model with a `negative_rate`: whether these rows, too, kept only that share of the
            negatives. Unsaid, it is inferred if their share of positives leaves no doubt.

        Returns
        -------
        self
        """
        return self._learn(X, y, sample_weight, groups, start=self._model, sampled=sampled)

    def _learn(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        *,
        sampled: bool | None = None,
        validation: Arguments | None = None,
        grid: Tuning | None = None,
        start: Model | None = None,
    ) -> Self:
        settings, data = self._settings(), replace(Arguments.of(X, y, sample_weight, groups), sampled=sampled)
        if validation and validation.lazy != data.lazy:
            raise InputError("X and the validation rows must both be Dask collections, or neither.")
        roles = Roles(data.labelling) if start else self._roles(data)
        device = data.runner.device(asked_device(settings, self.device))
        with threads.limit(self.n_jobs), data.using(device):
            trained = train(
                data, roles, settings, data.runner, device, validation=validation, grid=grid, start=start
            )
            warn_of_broken(distributions.broken(start, trained.rows) if start else ())
        model = trained.model
        # What `gpuprior evaluate` should look for in a file. Weights passed apart have no name.
        if isinstance(name := getattr(y, "name", None), str) and hasattr(y, "index"):
            model = replace(model, target=replace(model.target, column=name))
        return self._holding(replace(model, weight=start.weight if start else None))

    def _settings(self) -> Settings:
        given = {key: getattr(self, key) for key in Settings.model_fields}
        given |= {"random_state": seed_of(self.random_state), "xgb_params": self.xgb_params or {}}
        settings = Settings.checked(given, type(self).__name__)
        if (settings.task == "classification") != is_classifier(self):
            raise InputError(f'{type(self).__name__} cannot do the task "{settings.task}".')
        return settings

    def _roles(self, data: Arguments) -> Roles:
        if self.prior is not None and not isinstance(self.prior, Prior):
            raise InputError(f"prior must be a gpuprior.Prior, not {type(self.prior).__name__}.")
        positive = getattr(self, "positive", None)
        # The data can show that a column or a margin speaks of the other class, but not that these do.
        unchecked = (self.prior and (self.prior.negative_rate or self.prior.rules)) or is_monotone(
            self.get_params(deep=False)
        )
        if unchecked and positive is not None and _in_cross_val_predict():
            raise InputError(f"positive may name the wrong class here: {RENUMBERED}")
        listed: dict[str, Any] = {
            key: column_names(given, data.header, key)
            for key in ("features", "drop", "categorical", "include")
            if (given := getattr(self, key)) is not None
        }
        families = getattr(self, "densities", None) or {}
        return Roles(
            data.labelling,
            **listed,
            prior=self.prior,
            positive=positive,
            costs=as_costs(getattr(self, "costs", None)),
            limits=as_limits(getattr(self, "limits", None) or ()),
            reasons=self.reasons,
            densities=dict(
                zip(column_names(families, data.header, "densities"), families.values(), strict=True)
            ),
        )
