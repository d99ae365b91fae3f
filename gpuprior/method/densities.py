"""Class-conditional densities of a row's values, as extra features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Literal, get_args

import numpy as np

from gpuprior.data.schema import HUGE
from gpuprior.errors import InputError, nearest
from gpuprior.method.rows import LabelledRows
from gpuprior.runtime.device import Array, cast, device_of, histogram, namespace, to_host
from gpuprior.runtime.partitions import Partitions

type Family = Literal["normal", "poisson", "lognormal", "exponential", "bernoulli"]
FAMILIES: tuple[Family, ...] = get_args(Family.__value__)
VARIANCE_FLOOR = 1e-9  # of the variance over all classes
_SUPPORTS = {
    "poisson": "whole numbers from 0",
    "lognormal": "positive numbers",
    "exponential": "numbers from 0",
    "bernoulli": "0 and 1",
}


def _finite(x: Array) -> Array:
    """The encoder has turned infinity into HUGE."""
    return abs(x) < HUGE / 2


def _supported(family: Family, x: Array) -> Array:
    xp = namespace(x)
    if family == "bernoulli":
        return (x == 0) | (x == 1)
    if family == "normal":
        return _finite(x)
    inside = _finite(x) & (x > 0 if family == "lognormal" else x >= 0)
    return inside & (x == xp.floor(x)) if family == "poisson" else inside


@dataclass(frozen=True)
class Density:
    """One column's distribution in each class. The moments are of the log, for "lognormal"."""

    feature: int
    family: Family
    means: tuple[float, ...]
    variances: tuple[float, ...]
    origin: float = 0.0  # what the encoder took off the column

    def log_density(self, column: Array) -> Array:
        """Classes by rows. A value outside the support gives -inf, and a missing one NaN."""
        xp, values = namespace(column), cast(column, np.float64) + self.origin
        inside = _supported(self.family, values)
        x = xp.where(inside, values, 1.0)
        mean, variance = (xp.asarray(np.array(moment)[:, None]) for moment in (self.means, self.variances))
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.family == "bernoulli":
                found = xp.log(xp.where(x == 1, mean, 1 - mean))
            elif self.family == "poisson":
                special = import_module("scipy.special" if device_of(x) == "cpu" else "cupyx.scipy.special")
                found = xp.where(x > 0, x * xp.log(mean), 0.0) - mean - special.gammaln(x + 1)
            elif self.family == "exponential":
                mean = xp.maximum(mean, 1e-30)
                found = -x / mean - xp.log(mean)
            else:
                z, jacobian = (xp.log(x),) * 2 if self.family == "lognormal" else (x, 0.0)
                found = -((z - mean) ** 2 / variance + xp.log(2 * math.pi * variance)) / 2 - jacobian
        return xp.where(inside, found, xp.where(xp.isnan(values), np.nan, -np.inf))


def features(densities: Sequence[Density], matrix: Array) -> Array:
    """Each density's value in each class: (columns × classes) by rows, in float64."""
    xp = namespace(matrix)
    return xp.concatenate([xp.exp(density.log_density(matrix[density.feature])) for density in densities])


def extend(densities: Sequence[Density], matrix: Array) -> Array:
    if not densities:
        return matrix
    return namespace(matrix).concatenate(
        [matrix, cast(features(densities, matrix).clip(0, HUGE), np.float32)]
    )


def fit(
    parts: Partitions[LabelledRows], feature: int, name: str, family: str, classes: int, origin: float = 0.0
) -> Density:
    """Fit a family by weighted moments. "auto" takes the likeliest that holds all the values."""
    if family not in (*FAMILIES, "auto"):
        raise InputError(
            f'Unknown density "{family}" for column "{name}". {nearest(family, [*FAMILIES, "auto"])}'
        )
    tried = [own for own in FAMILIES if family in (own, "auto")]

    def outside(rows: LabelledRows) -> np.ndarray:
        x = cast(rows.matrix[feature], np.float64) + origin
        return np.array([int((_finite(x) & ~_supported(own, x)).sum()) for own in tried])

    counts = parts.sum(outside)
    if family != "auto":
        if counts[0] == parts.sum(lambda rows: int(_finite(rows.matrix[feature]).sum())) > 0:
            raise InputError(
                f'No value of column "{name}" fits a {family} density, which is for {_SUPPORTS[family]}.'
            )
        return _by_moments(parts, feature, tried[0], classes, origin)
    possible = [own for own, count in zip(tried, counts, strict=True) if not count]
    if "bernoulli" in possible:  # a density at two points would beat any mass, and mean nothing
        possible = ["bernoulli"]
    fitted = [_by_moments(parts, feature, own, classes, origin) for own in possible]

    def likelihoods(rows: LabelledRows) -> np.ndarray:
        rows = rows.where(_finite(rows.matrix[feature]))
        own_class = rows.target.astype(np.int64), rows.xp.arange(len(rows))
        return np.array(
            [float((own.log_density(rows.matrix[feature])[own_class] * rows.weight).sum()) for own in fitted]
        )

    # Akaike's penalty: without it the normal's second parameter would win on Poisson data by chance.
    penalties = [classes * (2 if "normal" in own.family else 1) for own in fitted]
    return fitted[int((parts.sum(likelihoods) - penalties).argmax())]


def _by_moments(
    parts: Partitions[LabelledRows], feature: int, family: Family, classes: int, origin: float
) -> Density:
    def moments(rows: LabelledRows, centre: np.ndarray) -> np.ndarray:
        xp, x = rows.xp, cast(rows.matrix[feature], np.float64) + origin
        inside, label = _supported(family, x), rows.target.astype(np.int64)
        x = xp.where(inside, x, 1.0)
        away = (xp.log(x) if family == "lognormal" else x) - xp.asarray(centre)[label]
        return to_host(
            histogram(label, xp.stack([rows.weight * inside * away**power for power in range(3)]), classes)
        )

    mass, total, _ = parts.sum(lambda rows: moments(rows, np.zeros(classes)))
    overall, seen = total.sum() / (mass.sum() or 1), mass > 0
    means = np.where(seen, total / np.where(seen, mass, 1), overall)
    squares = parts.sum(lambda rows: moments(rows, means))[2]
    pooled = (squares.sum() + mass @ (means - overall) ** 2) / (mass.sum() or 1)
    variances = np.where(seen, squares / np.where(seen, mass, 1), pooled).clip(VARIANCE_FLOOR * (pooled or 1))
    return Density(feature, family, tuple(means.tolist()), tuple(variances.tolist()), origin)
