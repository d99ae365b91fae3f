"""An evaluation's metrics, and its verdict in words."""

from typing import Any

from gpuprior.data.profile import shift_notices
from gpuprior.runtime.tally import Tally


def amount(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


class Findings(dict[str, Any]):
    """The metrics by name, with the sums, the model's description and the columns' shifts behind them."""

    def __init__(
        self,
        metrics: dict[str, Any],
        sums: Tally,
        model: dict[str, Any],
        columns: dict[str, Any],
        source: str,
    ) -> None:
        super().__init__(metrics)
        self.sums, self.model, self.columns, self.source = sums, model, columns, source

    @property
    def loss_name(self) -> str:
        return "log loss" if self.model["classes"] else "deviance"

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

    def verdict(self) -> list[tuple[bool, str]]:
        """A few plain lines, each with whether it is good news."""
        lines = [self._skill(), self._calibration(), self._prior(), self._savings()]
        shifts = shift_notices(self.columns)
        if len(shifts) > 3:
            shifts[3:] = [f"{len(shifts) - 3} more shifts are in the report's last table."]
        steady = [(True, "No column has shifted far from the training data.")] * any(
            own["training"] for own in self.columns.values()
        )
        return [line for line in lines if line] + ([(False, shift) for shift in shifts] or steady)

    def _against_base(self, loss: float) -> tuple[bool, str]:
        base = self["loss_by_stage"]["base rate"]
        gap = f"{abs(1 - loss / base) if base else 0:.1%} {'below' if loss < base else 'above'}"
        return loss < base, f"{amount(loss)}, {gap} the base rate's {amount(base)}"

    def _skill(self) -> tuple[bool, str]:
        good, words = self._against_base(self[self.loss_name.replace(" ", "_")])
        verb = "beats" if good else "does not beat"
        return good, f"The model {verb} the base rate: its {self.loss_name} is {words}."

    def _calibration(self) -> tuple[bool, str]:
        sums = self.sums
        # A bias counts if it is both beyond chance and large enough to matter.
        _, said, happened, squares, _ = sums["curve after"].sum(axis=1)
        unbiased = abs(happened - said) <= max(3 * squares**0.5, 0.02 * abs(said))
        ratio = f"observed over expected is {happened / said:.3f}" if said else "nothing was expected"
        if not self.model["classes"]:
            return (
                unbiased,
                f"The predictions {'add up to' if unbiased else 'miss'} the observed total: {ratio}.",
            )
        error, chance = self["calibration_error"], self["calibration_error_by_chance"]
        good = unbiased and error <= max(2 * chance, 0.005)
        return good, (
            f"The probabilities {'match' if good else 'do not match'} what happened: "
            f"they are off by {100 * error:.2f} points "
            f"on average, where chance alone gives {100 * chance:.2f}, and {ratio}."
        )

    def _prior(self) -> tuple[bool, str] | None:
        if "prior" not in self["loss_by_stage"]:
            return None
        good, words = self._against_base(self["loss_by_stage"]["prior"])
        slope = self.model["prior"]["slope"]
        line = f"The prior {'helps' if good else 'does not help'}: alone, its {self.loss_name} is {words}."
        if slope is not None:
            line += f" Its fitted slope is {slope:.2f}, where 1 is full trust and 0 is none."
        return good, line

    def _savings(self) -> tuple[bool, str] | None:
        if "total_cost" not in self:
            return None
        cost = self["total_cost"]
        naive = "a 0.5 threshold" if len(self.model["classes"]) == 2 else "acting on the most probable class"

        def versus(rival: float, share: float | None) -> str:
            relative = "" if share is None else f" ({abs(share):.1%})"
            return f"{amount(abs(rival - cost))}{relative} {'less' if cost <= rival else 'more'} than"

        return cost <= min(self["best_constant_cost"], self["most_probable_class_cost"]), (
            f"The decisions cost {amount(cost)}: "
            f"{versus(self['most_probable_class_cost'], self['savings_over_most_probable_class'])} {naive}, "
            f"and {versus(self['best_constant_cost'], self['savings'])} always choosing "
            f'"{self["best_constant_action"]}".'
        )
