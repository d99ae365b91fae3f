"""The incumbent that a model is judged against: another model, or a column of its scores."""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from gpuprior.data.table import Table
from gpuprior.data.vocabulary import UNSEEN
from gpuprior.errors import InputError, quoted
from gpuprior.evaluate import metrics, sums
from gpuprior.method import priors
from gpuprior.method.costs import likeliest
from gpuprior.method.rows import LabelledRows
from gpuprior.model.fitted import Model
from gpuprior.model.watch import Watch
from gpuprior.runtime.device import Array, Device, all_to_host, device_of, histogram, move, namespace, to_host
from gpuprior.runtime.tally import Tally

RIVAL = "against"
MOST_SWAPS = 1 << 16  # pairs of decisions, times classes


@dataclass(frozen=True)
class Rival:
    name: str
    source: Model | str  # or a column

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source.needs

    def check(self, model: Model) -> None:
        classes = model.target.classes
        if isinstance(self.source, str):
            if classes:
                model.target.require_positive(f'A column of probabilities such as "{self.source}"')
        elif len(theirs := self.source.target.classes) != len(classes):
            raise InputError(
                f"{self.name} does not predict the same thing: its classes are {quoted(theirs) or 'none'}."
            )
        elif self.source.loss.task != model.loss.task and self.source.target.column != model.target.column:
            raise InputError(
                f"{self.name} does not predict the same thing: it is a {self.source.loss.task} model of "
                f'"{self.source.target.column}". If it does, give its predictions as a column.'
            )
        elif self.source.imported and UNSEEN in map(self.source.target.vocabulary.code, classes):
            raise InputError(
                f"{self.name} does not know the classes {quoted(classes)}. "
                "Name them with gpuprior import --classes."
            )
        else:
            self._order(model)

    def _order(self, model: Model) -> list[int]:
        assert isinstance(self.source, Model)
        return [self.source.target.index(label, self.name) for label in model.target.classes] or [0]

    def response(
        self,
        model: Model,
        table: Table,
        named: bool,
        others: tuple[str, ...],
        rows: LabelledRows,
        kept: Array,
    ) -> tuple[Array, Tally]:
        """For the `rows` that were `kept`, with what its own columns held. `others` are columns not of X."""
        device = device_of(rows.target)
        if isinstance(self.source, str):
            happened = np.zeros(len(table), bool)
            happened[to_host(kept)] = to_host(rows.target > 0)
            return self._said(model, table, happened, device)[:, kept], Tally()
        own = replace(self.source, costs=None)
        names = own.schema.align(table.names, named, (*own.needs, *others), table.source)
        encoded, unseen = own.encode(table.renamed(names), device)
        response = own.respond(encoded)
        observed = Tally(columns=Watch(own, costs=False).observe(encoded, response, unseen))
        return response[self._order(model)][:, kept], observed

    def broken(self, found: Tally) -> str:
        """What is amiss in its own columns, which would give the model a false win."""
        if isinstance(self.source, str):
            return ""
        faults = Watch(self.source, costs=False).broken(found["columns"])
        return " ".join(
            f'Column "{name}", which {self.name} reads, {how}.' for name, how in islice(faults, 3)
        )

    def _said(self, model: Model, table: Table, happened: np.ndarray, device: Device) -> Array:
        assert isinstance(self.source, str)
        said = table.finite(self.source, "the incumbent's column")
        if model.target.classes and (bad := (said < 0) | (said > 1)).any():
            table.refuse(
                bad, self.source, "the incumbent's column", "but a probability lies between 0 and 1."
            )
        if model.loss.power and (bad := said < 0).any():
            table.refuse(
                bad, self.source, "the incumbent's column", "but an expected value cannot be negative."
            )
        if model.loss.power and (bad := (said == 0) & move(happened, device_of(said))).any():
            table.refuse(
                bad,
                self.source,
                "the incumbent's column",
                "but something happened, so its deviance is infinite.",
            )
        said = move(said.clip(1e-300) if model.loss.power else said, device)
        return namespace(said).stack([1 - said, said] if model.target.classes else [said])


def _choices(model: Model) -> tuple[Any, ...]:
    """What two models can disagree on, unless that makes too many pairs to list."""
    choices = model.costs.actions if model.costs else model.target.classes
    return choices if len(choices) ** 2 * len(model.target.classes) <= MOST_SWAPS else ()


def paired(model: Model, rows: LabelledRows, stages: dict[str, Array], theirs: Array) -> Tally:
    """The rival's own sums, and those of its differences from the model, row by row."""
    loss, costs, ours = model.loss, model.costs, list(stages.values())[-1]
    beyond = sums.moments(loss.of_rows(theirs, rows.target) - loss.of_rows(ours, rows.target), rows.weight)
    before = {stage: stages[stage] for stage in ("base rate", "prior") if stage in stages}
    found = Tally({"loss beyond": to_host(beyond)}, own=sums.of(model, rows, before | {RIVAL: theirs}))
    if model.limited:
        return found
    return found + swapped(
        model,
        rows,
        *(costs.decide(own, rows.costs)[0] if costs else likeliest(own) for own in (ours, theirs)),
    )


def swapped(model: Model, rows: LabelledRows, mine: Array, other: Array) -> Tally:
    """What comes of the rival's choosing otherwise."""
    truth, found = priors.observed(rows, model.loss), {}
    if model.costs:
        realised, everyone = model.costs.realised(truth, rows.costs), rows.xp.arange(len(rows))
        found["cost beyond"] = sums.moments(realised[other, everyone] - realised[mine, everyone], rows.weight)
    if choices := len(_choices(model)):
        terms = [rows.xp.ones(len(rows)), *(rows.weight * truth)]
        found["swaps"] = histogram(mine.astype(np.int32) * choices + other, terms, choices**2).T
    return Tally(all_to_host(found))


def finish(found: Tally, ours: Tally, model: Model, name: str) -> dict[str, Any]:
    def difference(estimate: metrics.Estimate) -> dict[str, Any]:
        return {"value": estimate.value, "interval": estimate.interval()}

    result = {"name": name, **metrics.finish(found["own"] + Tally(rows=ours["rows"]), model)}
    key = "log_loss" if model.target.classes else "deviance"
    result["difference"] = {key: difference(metrics.mean(found["loss beyond"], ours))}
    if model.costs:
        result["difference"]["total_cost"] = difference(saved := metrics.total(found["cost beyond"], ours))
        result["saving"] = metrics.ratio(saved.value, abs(result["total_cost"]))
    choices, scale = _choices(model), ours["weighed"] / ours["weight"]
    result["swaps"] = [
        {
            "model": choices[at // len(choices)],
            "against": choices[at % len(choices)],
            "rows": round(rows),
            "outcomes": dict(
                zip(map(str, model.target.classes), (np.array(outcomes) * scale).tolist(), strict=True)
            ),
        }
        for at, (rows, *outcomes) in enumerate(found.get("swaps", ()))
        if rows > 0.5
    ]
    return result
