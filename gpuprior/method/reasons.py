"""Reasons: the few things that push a row furthest, in the user's own words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from gpuprior.data.target import Target
from gpuprior.errors import MOST_REASONS, InputError, nearest, quoted
from gpuprior.runtime.device import Array, namespace


@dataclass(frozen=True)
class Reasons:
    """Which reasons scored rows get.

    Parameters
    ----------
    count : int, default 4
    groups : dict, optional
        For each wording, the features that it stands for. "prior" may be one. A group's effect is the
        sum of its members'.
    only : list, optional
        The decisions that get reasons, or without costs the predictions. The others cost no time.
    positive : label, optional
        With two classes, the one towards which a reason pushes. By default, the model's positive class.

    Examples
    --------
    >>> reasons = Reasons(4, {"Late payments": ["late30", "late60"]}, only=["decline"])
    """

    count: int = 4
    groups: Mapping[str, Sequence[Any]] | None = None
    only: Sequence[Any] | None = None
    positive: Any = None

    def __post_init__(self) -> None:
        if (
            isinstance(self.count, bool)
            or not isinstance(self.count, Integral)
            or not 0 <= self.count <= MOST_REASONS
        ):
            raise InputError(
                f"The count of reasons is a whole number from 0 to {MOST_REASONS}, not {self.count!r}."
            )
        lists = [
            self.only or [],
            *(self.groups.values() if isinstance(self.groups, Mapping) else [self.groups or []]),
        ]
        if not isinstance(self.groups, Mapping | None) or not all(
            isinstance(own, list | tuple) for own in lists
        ):
            raise InputError(
                'Reasons take lists, as in groups = { "Late" = ["late30", "late60"] } and only = ["decline"].'
            )


@dataclass(frozen=True)
class Wording:
    """The possible reasons, each with its members among a model's contributions."""

    labels: tuple[str, ...]
    members: tuple[tuple[int, ...], ...]
    sign: int  # -1 where they push towards the class whose log-odds the margin is not
    only: tuple[bool, ...] | None  # for each outcome, whether it gets reasons

    @classmethod
    def of(cls, reasons: Reasons, names: Sequence[str], target: Target, outcomes: Sequence[Any]) -> Wording:
        left, groups = {name: at for at, name in enumerate(names)}, {}
        for label, listed in (reasons.groups or {}).items():
            members = [str(name).strip() for name in listed]
            for name in members:
                if name not in names:
                    raise InputError(
                        f'The reason "{label}" names "{name}", which the model does not use. '
                        f"{nearest(name, names)}"
                    )
                if name not in left or members.count(name) > 1:
                    raise InputError(
                        f'"{name}" is among the reasons\' groups twice, but its effect can count only once.'
                    )
            if not members:
                raise InputError(f'The reason "{label}" has no members.')
            groups[str(label)] = tuple(map(left.pop, members))
        if clash := groups.keys() & left.keys():
            raise InputError(
                f'The reason "{clash.pop()}" is named like a feature that is in no group. Put that in it, '
                "or reword it."
            )
        groups |= {name: (at,) for name, at in left.items()}
        return cls(tuple(groups), tuple(groups.values()), _sign(reasons, target), _only(reasons, outcomes))

    def top(self, effects: Array, count: int, least: float) -> tuple[Array, Array]:
        """The greatest of some effects, contributions by rows, as places among the labels and as sizes.

        Where no more are above the `least`, the place is one past the labels and the size is NaN.
        """
        xp, everyone = namespace(effects), namespace(effects).arange(effects.shape[1])
        left = xp.empty((effects.shape[1], len(self.members)))
        for at, own in enumerate(self.members):
            left[:, at] = sum((effects[member] for member in own[1:]), effects[own[0]])
        places, sizes = xp.empty((count, len(left)), np.int32), xp.empty((count, len(left)))
        for rank in range(count if len(left) else 0):
            places[rank] = left.argmax(axis=1)
            sizes[rank], left[everyone, places[rank]] = left[everyone, places[rank]], 0
        return xp.where(sizes > least, places, np.int32(len(self.labels))), xp.where(
            sizes > least, sizes, np.nan
        )


def _sign(reasons: Reasons, target: Target) -> int:
    if reasons.positive is not None:
        if len(target.classes) != 2:
            raise InputError(
                f"The reasons' positive is for two classes, but this model has {len(target.classes)}."
            )
        return 1 if target.index(reasons.positive, "the reasons") else -1
    if len(target.classes) == 2 and not target.positive_known:
        raise InputError(
            f"Reasons push towards the positive class, which could be either of {quoted(target.classes)}. "
            "Train with positive set, or name it among the reasons: Reasons(positive=), "
            "or [reasons] positive."
        )
    return 1


def _only(reasons: Reasons, outcomes: Sequence[Any]) -> tuple[bool, ...] | None:
    if reasons.only is None:
        return None
    if not outcomes:
        raise InputError("Reasons are only for some decisions, but a regression model makes none.")
    known, wanted = list(map(str, outcomes)), list(map(str, reasons.only))
    if unknown := [own for own in wanted if own not in known]:
        raise InputError(
            f'Reasons are only for "{unknown[0]}", which is no decision here. {nearest(unknown[0], known)}'
        )
    return tuple(own in wanted for own in known)
