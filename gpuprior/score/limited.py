"""Scoring files under limits: walk every row and set it aside, allocate, and only then write."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from hashlib import blake2b
from operator import add
from typing import Any

import numpy as np

from gpuprior.data.table import Table
from gpuprior.files.sources import Piece
from gpuprior.method.groups import Groups
from gpuprior.method.limits import Allocation, Claims
from gpuprior.model.watch import Observed
from gpuprior.runtime import threads
from gpuprior.runtime.partitions import Runner
from gpuprior.runtime.spool import Spool
from gpuprior.score.counts import Counts
from gpuprior.score.scorer import Scorer, Walked, Work


@dataclass(frozen=True)
class Aside:
    """One partition's rows, where they were walked."""

    walked: Spool[Walked]
    claims: Spool[Claims]
    columns: Observed


def allocate(
    scorer: Scorer,
    partitions: list[list[Piece]],
    runner: Runner,
    advance: Callable[[int], None],
    verify: Callable[[Observed], None],
) -> Work:
    costs, remote = scorer.model.costs, runner.remote
    assert costs
    each_batch = (lambda rows: None) if remote else advance

    def walk(table: Table) -> tuple[Walked, Claims]:
        walked = scorer.walk(table)
        claims = Claims.of(costs, walked.response, walked.rows.costs, Groups.of(table, costs.per))
        return walked.on_host(features=scorer.output.explains), claims

    def set_aside(pieces: list[Piece]) -> Aside:
        batches, claims = Spool[Walked](), Spool[Claims]()

        def observed() -> Iterator[Observed]:
            for walked, own in scorer.each(walk, pieces):
                batches.add(walked)
                claims.add(own)
                each_batch(len(walked.rows))
                yield walked.columns

        return Aside(batches, claims, reduce(add, observed()))

    aside, seen = runner.distribute(partitions, resident=True).map(set_aside), []
    for own in aside.results(lambda own: own.columns):
        seen.append(own)
        advance(own.rows * remote)
    verify(reduce(add, seen))

    starts = np.cumsum([own.rows for own in seen])
    gathered = aside.results(lambda own: list(own.claims) if remote else own.claims)
    allocation = Allocation.of(costs, (batch for own in gathered for batch in own), starts[-1])
    chosen = np.split(allocation.chosen, starts[:-1])
    digests = [blake2b(own.data, digest_size=16).hexdigest() for own in chosen]
    parts = aside.map(
        lambda own, number, actions: (number, (own.walked, actions)), range(len(chosen)), chosen
    )
    return Work(parts.only, partial(_finished, scorer), digests, allocation.account())


def _finished(scorer: Scorer, part: tuple[Spool[Walked], np.ndarray]) -> Iterator[tuple[Any, Counts]]:
    (batches, chosen), device = part, scorer.device if scorer.output.explains else "cpu"

    def decided() -> Iterator[Walked]:
        start = 0
        for own in batches:
            yield replace(own, chosen=chosen[start : (start := start + len(own.rows))])

    return threads.stream(lambda own: scorer.finish(own.moved(device)), decided())
