"""`PriorClassifier` and `PriorRegressor`, and the ways to get one ready-fitted."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import TransformerTags

from gpuprior import archive, evaluating, exchange, preparation, scoring, training, tuning
from gpuprior.data.files import Location
from gpuprior.data.frames import as_table, frame_like, labels_like
from gpuprior.data.table import match_names
from gpuprior.description import describe
from gpuprior.errors import InputError
from gpuprior.estimators.arguments import Labelled, ScoredOnHost, column_names, lazy_or_now, seed_of
from gpuprior.forest import walk
from gpuprior.model import Model
from gpuprior.preparation import Tables
from gpuprior.report.evaluation import Evaluation
from gpuprior.runtime import device as devices
from gpuprior.runtime import threads
from gpuprior.stages import parameters
from gpuprior.stages.costs import Costs, as_costs, likeliest
from gpuprior.stages.priors import Prior
from gpuprior.stages.rows import Rows
from gpuprior.stages.settings import Settings, Tuning
from gpuprior.training import Prepared, Trained

Columns = Sequence[str | int]


@dataclass(kw_only=True, repr=False, eq=False)
class _Boosted(BaseEstimator):
    prior: Prior | None = None
    features: Columns | None = None
    categorical: Columns | None = None
    drop: Columns | None = None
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
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, validation: Any = None
    ) -> Self:
        """Train. `validation` is `(X, y)` or `(X, y, sample_weight)`, held out in place of folds."""
        return self._learn(training.train, None, X, y, sample_weight, groups, validation)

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
    ) -> Self:
        """Resample a grid of settings, then fit the best cell. The table is left in `tuning_`."""
        asked = Tuning.checked({"grid": grid, "resampling": resampling, "repeats": repeats}, "tune")
        return self._learn(
            lambda data, settings: tuning.tune(data, settings, asked), None, X, y, sample_weight, groups, None
        )

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Refit the leaf values of the trees as they are, on rows that they have not seen."""
        return self._learn(training.recalibrate, self._model, X, y, sample_weight, groups, None)

    def _learn(
        self,
        learn: Callable[[Prepared, Settings], Trained],
        start: Model | None,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any,
        validation: Any,
    ) -> Self:
        settings, data = self._settings(), Labelled.of(X, y, sample_weight, groups)
        if validation is not None and (
            not isinstance(validation, tuple | list) or len(validation) not in (2, 3)
        ):
            raise InputError("validation is (X, y) or (X, y, sample_weight).")
        held_out = validation and Labelled.of(*validation)
        if held_out and held_out.lazy != data.lazy:
            raise InputError("X and the validation rows must both be Dask collections, or neither.")
        device = data.runner.device(parameters.asked_device(settings, self.device))

        def attempt() -> Model:
            model, tables = (start, _aligned(start, data)) if start else self._sketch(data, settings)
            prepared = training.prepare(
                model, tables, replace(data.roles, densities={} if start else self._densities(data)), device
            )
            if held_out:
                prepared = training.with_validation(prepared, _aligned(model, held_out), held_out.roles)
            return learn(prepared, settings).model

        with threads.limit(self.n_jobs), data.using(device), training.explaining_memory():
            model = data.runner.retrying(attempt)
        # What `gpuprior evaluate` should look for in a file. Weights passed apart have no name.
        name = getattr(y, "name", None)
        target = (
            replace(model.target, column=name)
            if isinstance(name, str) and hasattr(y, "index")
            else model.target
        )
        return self._holding(replace(model, target=target, weight=start.weight if start else None))

    def _settings(self) -> Settings:
        given = {key: getattr(self, key) for key in Settings.model_fields}
        given |= {"random_state": seed_of(self.random_state), "xgb_params": self.xgb_params or {}}
        settings = Settings.checked(given, type(self).__name__)
        if (settings.task == "classification") != isinstance(self, PriorClassifier):
            raise InputError(f'{type(self).__name__} cannot do the task "{settings.task}".')
        return settings

    def _densities(self, data: Labelled) -> dict[str, str]:
        families = getattr(self, "densities", None) or {}
        return dict(zip(column_names(families, data.header, "densities"), families.values(), strict=True))

    def _sketch(self, data: Labelled, settings: Settings) -> tuple[Model, Tables]:
        if self.prior is not None and not isinstance(self.prior, Prior):
            raise InputError(f"prior must be a gpuprior.Prior, not {type(self.prior).__name__}.")
        listed: dict[str, Any] = {
            key: column_names(given, data.header, key)
            for key in ("features", "drop", "categorical")
            if (given := getattr(self, key)) is not None
        }
        roles = replace(
            data.roles,
            **listed,
            prior=self.prior,
            positive=getattr(self, "positive", None),
            costs=as_costs(getattr(self, "costs", None)),
            densities=self._densities(data),
        )
        names = match_names(data.header.names, tuple(roles.mentioned))
        tables, power = data.tables(names), parameters.tweedie_power(settings)
        return preparation.sketch(
            tables, (*names, *roles.labelling), roles, settings.task, power, "X", data.header.named
        ), tables

    def _holding(self, model: Model) -> Self:
        self.model_, self.n_features_in_ = model, len(model.schema.inputs)
        self.feature_importances_, self.tuning_ = model.forest.importance(), list(model.history.tuning)
        self.__dict__.pop("feature_names_in_", None)
        if model.schema.named:
            self.feature_names_in_ = np.array(model.schema.inputs, object)
        if model.target.classes:
            self.classes_ = np.array(model.target.classes[model.target.shown])
        return self

    @property
    def _model(self) -> Model:
        if "model_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self.model_

    def _score(
        self,
        X: Any,
        work: Callable[[Rows], scoring.Results],
        finish: Callable[[Any, scoring.Results], Any],
        model: Model | None = None,
        **options: bool,
    ) -> Any:
        own, device, n_jobs = model or self._model, self.device, self.n_jobs

        def score(block: Any) -> Any:
            table, chosen = as_table(block), devices.choose(device)
            with threads.limit(n_jobs), table.using(chosen):
                return finish(block, scoring.in_memory(own, table, chosen, work, **options))

        return lazy_or_now(X, score)

    def _by_rows(
        self, X: Any, work: Callable[[Rows], devices.Array], *, flat: bool = False, whole: bool = False
    ) -> Any:
        return self._score(
            X,
            lambda rows: {"": work(rows)},
            lambda _, found: found[""][0] if flat else found[""].T,
            whole=whole,
        )

    def predict_margin(self, X: Any) -> Any:
        """Prior plus trees on the link scale, without variants. Two classes: the positive one's."""
        return self._by_rows(X, self._model.margin, flat=self._model.loss.outputs == 1)

    def base_margin(self, X: Any) -> Any:
        """The prior's margin, to give the booster of `to_xgboost`."""
        return self._by_rows(X, self._model.prior.full_margin, flat=self._model.loss.outputs == 1)

    def transform(self, X: Any) -> Any:
        """The float32 matrix that the trees see."""
        model = self._model
        return self._by_rows(X, lambda rows: model.features(rows.matrix).copy())

    def fit_transform(self, X: Any, y: Any, **options: Any) -> Any:
        return self.fit(X, y, **options).transform(X)

    def apply(self, X: Any) -> Any:
        """XGBoost's node number of each row's leaf, rows by trees."""
        model = self._model
        return self._by_rows(
            X, lambda rows: walk.leaf_numbers(model.forest, model.features(rows.matrix)), whole=True
        )

    def decide(self, X: Any, costs: Costs | None = None) -> Any:
        """Probabilities, the prediction and, with costs, the action of least expected cost."""
        model = self._model.with_costs(as_costs(costs))
        return self._score(
            X,
            lambda rows: scoring.decide(model, rows),
            lambda block, found: frame_like(block, found, scoring.labels(model)),
            model,
            costs=True,
        )

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None, costs: Costs | None = None) -> Evaluation:
        """The metrics as a dict, which also has `figures()` and `report(path)`."""
        model, data = self._model.with_costs(as_costs(costs)), Labelled.of(X, y, sample_weight)
        device = data.runner.device(self.device)
        with threads.limit(self.n_jobs), data.using(device):
            return evaluating.evaluate(
                model, _aligned(model, data, resident=False), iter, data.roles, device, "X"
            )

    def inspect(self) -> dict[str, Any]:
        """What the model needs and what it learnt, as `gpuprior inspect --json` prints it."""
        return describe(self._model)

    def save(self, path: str | os.PathLike[str]) -> None:
        archive.save(self._model, Location.of(path))

    def to_xgboost(self) -> Any:
        """A stock `Booster` with the calibration folded in. See `transform` and `base_margin`."""
        return exchange.to_booster(self._model)


def _aligned(model: Model, data: Labelled, *, resident: bool = True) -> Tables:
    return data.tables(
        scoring.aligned(model, data.header, scoring.cost_columns(model)).names, resident=resident
    )


@dataclass(kw_only=True, repr=False, eq=False)
class PriorClassifier(ScoredOnHost, ClassifierMixin, _Boosted):
    """XGBoost on top of a prior, calibrated on its leaves, with least-cost decisions.

    The parameters are the keys of a job file, and `docs/python.md` lists them.

    >>> X = np.random.default_rng(0).normal(size=(300, 2))
    >>> PriorClassifier().fit(X, X[:, 0] > 0).predict([[2, 0], [-2, 0]]).tolist()
    [True, False]
    """

    costs: Costs | None = None
    positive: Any = None
    densities: Mapping[str | int, str] | None = None

    def predict_proba(self, X: Any) -> Any:
        """Rows by `classes_`, averaged over the variants if there are any."""
        model = self._model
        return self._by_rows(X, lambda rows: model.respond(rows)[model.target.shown])

    def predict(self, X: Any) -> Any:
        """The most probable class. For the least costly action, see `decide`."""
        model, classes = self._model, self.classes_
        return self._score(
            X,
            lambda rows: {"": likeliest(model.respond(rows), model.target.shown)},
            lambda block, found: labels_like(block, classes, found[""]),
        )


@dataclass(kw_only=True, repr=False, eq=False)
class PriorRegressor(ScoredOnHost, RegressorMixin, _Boosted):
    """The same for an expected value. `task` is "regression", "count", "gamma" or "tweedie"."""

    task: str = "regression"

    def predict(self, X: Any) -> Any:
        return self._by_rows(X, self._model.respond, flat=True)


def _estimator(model: Model, **options: Any) -> PriorClassifier | PriorRegressor:
    """The fitted estimator, with parameters from which a clone would train the same model."""
    schema, classes, costs = model.schema, model.target.classes, model.costs
    known = {key: value for key, value in model.history.settings.items() if key in Settings.model_fields}
    labels = [
        feature.name
        for feature, label in zip(schema.features, model.forest.categorical, strict=False)
        if label
    ]
    options |= known | {
        "task": model.loss.task,
        "prior": model.prior.as_given(classes),
        "features": list(schema.names),
        "categorical": labels,
    }
    if not classes:
        return PriorRegressor(**options)._holding(model)
    return PriorClassifier(
        **options,
        costs=costs
        and Costs(
            {
                action: dict(zip(classes, row, strict=True))
                for action, row in zip(costs.actions, costs.cells, strict=True)
            }
        ),  # type: ignore[arg-type]
        positive=classes[1] if len(classes) == 2 else None,
        densities={schema.names[own.feature]: own.family for own in model.densities},
    )._holding(model)


def load(path: str | os.PathLike[str], *, device: str = "auto") -> PriorClassifier | PriorRegressor:
    """Open a model file, whether Python or the command line saved it."""
    return _estimator(archive.load(Location.of(path)), device=device)


def from_xgboost(
    booster: Any,
    prior: Prior | None = None,
    *,
    classes: Sequence[Any] | None = None,
    costs: Costs | None = None,
    device: str = "auto",
) -> PriorClassifier | PriorRegressor:
    """Score as a `Booster` does. Give as `prior` the margin that it was trained with, if any.

    `classes` names its classes 0, 1, … in order.
    """
    return _estimator(
        exchange.from_booster(booster, prior, classes).with_costs(as_costs(costs)), device=device
    )
