"""Scoring files under limits: walk every row and set it aside, allocate, and only then write."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial, reduce
from hashlib import blake2b
from itertools import chain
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

Aside = Spool[tuple[Walked, Groups]]  # one partition's batches, where they were walked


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

    def walk(table: Table) -> tuple[Walked, Groups]:
        return scorer.walk(table).on_host(features=scorer.output.explains), Groups.of(table, costs.per)

    def set_aside(pieces: list[Piece]) -> tuple[Aside, Observed]:
        batches = Aside()

        def observed() -> Iterator[Observed]:
            for walked, groups in scorer.each(walk, pieces):
                batches.add((walked, groups))
                each_batch(len(walked.rows))
                yield walked.columns

        return batches, reduce(add, observed())

    def claims(own: tuple[Aside, Observed]) -> Iterable[Claims]:
        found = threads.stream(
            lambda batch: Claims.of(costs, batch[0].response, batch[0].rows.costs, batch[1]), own[0]
        )
        return list(found) if remote else found

    aside, seen = runner.distribute(partitions, resident=True).map(set_aside), []
    for own in aside.results(lambda own: own[1]):
        seen.append(own)
        advance(own.rows * remote)
    verify(reduce(add, seen))

    starts = np.cumsum([own.rows for own in seen])
    allocation = Allocation.of(costs, chain.from_iterable(aside.results(claims)), starts[-1])
    chosen = np.split(allocation.chosen, starts[:-1])
    digests = [blake2b(own.data, digest_size=16).hexdigest() for own in chosen]
    parts = aside.map(lambda own, number, actions: (number, (own[0], actions)), range(len(chosen)), chosen)
    return Work(parts.only, partial(_finished, scorer), digests, allocation.account())


def _finished(scorer: Scorer, part: tuple[Aside, np.ndarray]) -> Iterator[tuple[Any, Counts]]:
    (batches, chosen), device = part, scorer.device if scorer.output.explains else "cpu"

    def decided() -> Iterator[Walked]:
        start = 0
        for own, _ in batches:
            yield replace(own, chosen=chosen[start : (start := start + len(own.rows))])

    return threads.stream(lambda own: scorer.finish(own.moved(device)), decided())
