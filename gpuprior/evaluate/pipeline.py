"""Evaluating: score labelled rows stage by stage, and add up their sums."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np

from gpuprior.data import segments
from gpuprior.data.batches import Batching
from gpuprior.data.dataset import Dataset
from gpuprior.data.table import Table
from gpuprior.errors import MOST_SEGMENTS, InputError
from gpuprior.evaluate import limited, metrics, rival, sums, verdicts
from gpuprior.evaluate.evaluation import Evaluation
from gpuprior.evaluate.importance import Sample
from gpuprior.evaluate.rival import Rival
from gpuprior.method import sampling
from gpuprior.method.groups import Groups
from gpuprior.method.rows import LabelledRows
from gpuprior.model import labelled
from gpuprior.model.fitted import Model
from gpuprior.model.watch import Watch, shift_verdict
from gpuprior.runtime.device import Array, Device, all_to_host, to_host
from gpuprior.runtime.partitions import Partitions
from gpuprior.runtime.tally import Tally

RESPONSES = 16  # arrays of a response's size that a batch holds at once: the stages', and the sums' terms


def evaluate(
    model: Model, data: Dataset, device: Device, by: Sequence[str] = (), against: Rival | None = None
) -> Evaluation:
    model = model.with_costs_among(lambda: data.names)
    by, watch, labelling, named = list(dict.fromkeys(by)), Watch(model), data.labelling, data.named
    if against:
        against.check(model)
    more = (*model.needs_to_decide, *by, *(against.needs if against else ()))
    rename, columns = labelled.columns_for(model, data, more)
    sampled = labelled.is_sample(model, data, rename)
    centred = labelled.recentred(model, data, rename) if model.imported and not model.history.rows else model
    passing = partial(data.streamed, rename, tuple(by), Batching("cpu", len(by)))
    cuts = segments.learn(passing, by, model.schema.features, data.name)
    batching = Batching(
        device, len(columns), model.row_bytes + RESPONSES * model.response_bytes, 4 if by else 1
    )

    def batch(table: Table) -> Tally:
        rows, unseen, sizes, kept = labelled.encode(model, table, labelling, device)
        found = Tally(rows=len(table), sizes=sizes)
        if not len(rows):
            return found
        as_given = sampling.as_sample(rows, model.prior) if sampled else rows
        rows = sampling.as_population(as_given)
        stages, theirs, cut = model.stages(rows, centred.prior.base_alone), {}, {}
        found += _of_rows(centred, rows, stages, int(table.positions[0]))
        found["columns"] = watch.observe(as_given, list(stages.values())[-1], unseen)
        for own in cuts:
            labels, places = own.of(table)
            cut[own.feature.name] = labels, places[to_host(kept)]
            found[f"by {own.feature.name}"] = _by_segment(
                centred, rows, stages, own.feature.name, *cut[own.feature.name]
            )
        if against:
            theirs[rival.RIVAL], observed = against.response(model, table, named, labelling.names, rows, kept)
            found["against"] = rival.paired(centred, rows, stages, theirs[rival.RIVAL]) + observed
        if model.costs and model.limited:
            groups = Groups.of(table, model.costs.per)
            groups = groups._replace(places=groups.places[to_host(kept)]) if model.costs.per else groups
            stands_for = to_host(rows.weight / as_given.weight) if sampled else None
            beliefs = all_to_host(sums.beliefs(stages) | theirs)
            found["undecided"] = [
                limited.Undecided(rows.for_costs.on_host(), beliefs, groups, stands_for, cut)
            ]
        return found

    def added(total: Tally, more: Tally) -> Tally:
        total += more
        for name in by:
            _check_segments(name, len(total.get(f"by {name}", ())))
        return total

    total = data.streamed(rename, columns, batching, model.schema.labels).sum(
        lambda own: reduce(added, batching.each(batch, own))
    )
    labelled.check_sizes(total["sizes"], model, labelling)
    decided, account = (
        limited.decided(model, total.pop("undecided")) if "undecided" in total else (Tally(), {})
    )
    found = _finish(model, model, added(total, decided), data.name, by, against)
    found.update(account)
    return found


def out_of_fold[T](
    model: Model,
    first: Model,
    parts: Partitions[T],
    held_out: Callable[[T], Iterable[tuple[Model, LabelledRows]]],
) -> Evaluation:
    """Judge each training row by the fold that never saw it. `first` is the first fold's model."""

    source = "the training data, each held out in its fold" + ", without limits" * model.limited

    def partition(part: T) -> Tally:
        each = [
            _of_rows(own.with_costs(None, ()), rows, own.stages(rows), 0) if len(rows) else Tally()
            for own, rows in held_out(part)
        ]
        for later in each[1:]:
            later.pop("sample", None)
        return reduce(add, each)

    total = parts.sum(partition)
    return _finish(model.with_costs(None, ()), first, total + Tally(rows=total["weighed"]), source)


def _of_rows(model: Model, rows: LabelledRows, stages: dict[str, Array], seed: int) -> Tally:
    sample = Sample.of(rows, np.random.default_rng(seed).random(len(rows)))
    return sums.of(model, rows, stages) + Tally(sample=sample)


def _check_segments(name: str, count: int) -> None:
    if count > MOST_SEGMENTS:
        raise InputError(
            f'Column "{name}" has more than {MOST_SEGMENTS} values, which is too many to evaluate by.'
        )


def _by_segment(
    model: Model,
    rows: LabelledRows,
    stages: dict[str, Array],
    name: str,
    labels: list[Any],
    places: np.ndarray,
) -> Tally:
    bare, found, each = rows.featureless, Tally(), list(sums.segments(labels, places))
    judged = {stage: own for stage, own in stages.items() if stage in ("base rate", "prior")}
    judged[sums.MODEL] = list(stages.values())[-1]
    _check_segments(name, len(each))
    for label, own in each:
        at = rows.xp.asarray(own)
        its_stages = {stage: response[:, at] for stage, response in judged.items()}
        found[label] = sums.of(model, bare.at(at), its_stages, sums.SEGMENT) + Tally(rows=len(own))
    return found


def _finish(
    model: Model,
    sampled_by: Model,
    total: Tally,
    source: str,
    by: Sequence[str] = (),
    against: Rival | None = None,
) -> Evaluation:
    if "weight" not in total:
        raise InputError(f"{source} has no rows to evaluate, or their weights or exposures are all zero.")

    def judged(own: Tally) -> dict[str, Any]:
        tests = verdicts.skill, verdicts.calibration, verdicts.prior, verdicts.savings
        return metrics.finish(own, model) | {"verdicts": {test.__name__: test(own, model) for test in tests}}

    found, observed = judged(total), total.get("columns")
    found["columns"] = Watch(model).describe(observed) if observed else {}
    found["verdicts"] |= {
        "shift": shift_verdict(model, observed, found["columns"])
        if observed
        else verdicts.verdict(None, "Drift is not checked: these are the training rows."),
        "against": verdicts.against(total, total.get("against"), model, against.name if against else ""),
    }
    if against and (broken := against.broken(total["against"])):
        found["verdicts"] = verdicts.with_rival_broken(found["verdicts"], against.name, broken)

    def of_segment(own: Tally) -> dict[str, Any]:
        """With the weights on the whole table's scale, so that costs add up."""
        return judged(Tally({**own, "weighed": own["weight"] * total["weighed"] / total["weight"]}))

    if by:
        found["by"] = {
            name: {label: of_segment(own) for (_, label), own in sorted(total[f"by {name}"].items())}
            for name in by
        }
    if against:
        found["against"] = rival.finish(total["against"], total, model, against.name)
    return Evaluation(found, total, model, sampled_by, source)
