"""Evaluating under limits. Each way to decide must keep them, so its rows are decided together."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuprior.evaluate import rival, sums
from gpuprior.method.groups import Groups
from gpuprior.method.limits import Allocation, Claims
from gpuprior.method.rows import LabelledRows, concatenate
from gpuprior.model.fitted import Model
from gpuprior.runtime.tally import Tally


class Undecided(NamedTuple):
    """A batch, on the host."""

    rows: LabelledRows  # without features
    beliefs: dict[str, np.ndarray]
    groups: Groups
    stands_for: np.ndarray | None  # the population's rows, where these are a sample
    segments: dict[str, tuple[list[Any], np.ndarray]]  # by column: the labels, and each row's place


def decided(model: Model, batches: list[Undecided]) -> tuple[Tally, dict[str, Any]]:
    """The sums that depend on decisions, and the account of the model's own allocation."""
    costs, rows = model.costs, concatenate([own.rows for own in batches])
    assert costs

    def allocation(name: str) -> Allocation:
        claims = (
            Claims.of(costs, own.beliefs[name], own.rows.costs, own.groups, own.stands_for) for own in batches
        )
        return Allocation.of(costs, claims, len(rows))

    def with_its_ranking(name: str, own: Allocation) -> dict[str, np.ndarray]:
        response = np.concatenate([batch.beliefs[name] for batch in batches], axis=1)
        ranked = own.by_probability(response, rows.costs)
        return {sums.MODEL: own.chosen} | ({} if ranked is None else {"ranking": ranked})

    others = [name for name in batches[0].beliefs if name not in (sums.MODEL, rival.RIVAL)]
    baselines, ours = {name: allocation(name).chosen for name in others}, allocation(sums.MODEL)
    chosen = with_its_ranking(sums.MODEL, ours) | baselines

    found = sums.of_decisions(model, rows, chosen)
    if rival.RIVAL in batches[0].beliefs:
        theirs = with_its_ranking(rival.RIVAL, allocation(rival.RIVAL)) | baselines
        swaps = rival.swapped(model, rows, chosen[sums.MODEL], theirs[sums.MODEL])
        found["against"] = swaps + Tally(own=sums.of_decisions(model, rows, theirs))
    for column in batches[0].segments:
        found[f"by {column}"] = Tally(
            {
                label: sums.of_decisions(model, rows.at(at), {name: own[at] for name, own in chosen.items()})
                for label, at in _segments([own.segments[column] for own in batches])
            }
        )
    return found, ours.account()


def _segments(batches: list[tuple[list[Any], np.ndarray]]) -> Iterator[tuple[Any, np.ndarray]]:
    known: dict[Any, int] = {}
    places = [
        np.array([known.setdefault(label, len(known)) for label in labels])[own] for labels, own in batches
    ]
    return sums.segments(list(known), np.concatenate(places))
