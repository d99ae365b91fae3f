"""An evaluation's results, with the sums and the model behind them."""

from functools import cached_property
from typing import Any

from gpuprior.evaluate import importance, verdicts
from gpuprior.model.description import describe
from gpuprior.model.fitted import Model
from gpuprior.runtime.tally import Tally


class Findings(dict[str, Any]):
    def __init__(
        self, found: dict[str, Any], sums: Tally, model: Model, sampled_by: Model, source: str
    ) -> None:
        """`sampled_by` is a model that has not seen the sample among the sums."""
        super().__init__(found)
        self.sums, self.source, self._model, self._sampled_by = sums, source, model, sampled_by
        self.loss_name = verdicts.loss_name(model)

    @cached_property
    def model(self) -> dict[str, Any]:
        """As `inspect` describes it."""
        return describe(self._model)

    @cached_property
    def importance(self) -> dict[str, float]:
        """The mean size of each feature's contribution, and of the prior's."""
        return (
            importance.importance(self._sampled_by, self.sums["sample"].rows) if "sample" in self.sums else {}
        )

    @property
    def checked(self) -> list[dict[str, Any]]:
        """The verdicts, but for those on what this model or this run does not have."""
        absent = {
            "prior": "prior" not in self["loss_by_stage"],
            "savings": "total_cost" not in self,
            "against": "against" not in self,
        }
        return [own for name, own in self["verdicts"].items() if not absent.get(name)]

    def rules(self) -> list[dict[str, Any]]:
        """For each rule and each class that it speaks of: the belief beside the evidence."""
        classes, found = list(map(str, self.model["classes"])), []
        if len(classes) == 2 and classes[1] != str(self.model["positive"]):
            classes.reverse()
        for rule, (rows, extent, *totals) in zip(
            self.model["prior"]["rules"], self.sums.get("rules", []), strict=True
        ):
            for label in rule["stated"] or [None]:
                at = classes.index(label) if classes else 0
                found.append(
                    {
                        "when": rule["when"],
                        "of": label,
                        "belief": rule["belief"][label] if classes else rule["belief"],
                        "strength": rule["strength"],
                        "training_rows": rule["training_rows"],
                        "rows": round(rows),
                        "observed": totals[at] / extent if extent else None,
                        "predicted": totals[len(totals) // 2 + at] / extent if extent else None,
                    }
                )
        return found
