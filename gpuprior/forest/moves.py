"""What the kernels need to know of a model besides its trees."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np


class Link(IntEnum):
    """How margins become responses. LOGIT turns one margin into two classes' probabilities."""

    IDENTITY = 0
    LOG = 1
    LOGIT = 2
    SOFTMAX = 3


class Moves(NamedTuple):
    """A row's variants: variant v adds `steps[v]`, then clips to `low` and `high`.

    The bounds widen to hold the row's own value. Variant 0 is the row itself. All are float32.
    """

    steps: np.ndarray  # variants by features
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def none(cls, features: int) -> Moves:
        zeros = np.zeros(features, np.float32)
        return cls(zeros[None], zeros, zeros)
