"""The table of scored rows: probabilities, the prediction, and the action of least expected cost."""

from dataclasses import dataclass

from gpuprior.data.target import Label, Target
from gpuprior.method.costs import CostTable, likeliest
from gpuprior.runtime.device import Array


@dataclass(frozen=True)
class Decisions:
    target: Target
    costs: CostTable | None

    @property
    def labels(self) -> dict[str, tuple[Label, ...]]:
        """The columns that hold places among labels, and those labels. The last is the outcome."""
        classes = {"prediction": self.target.sorted_classes} if self.target.classes else {}
        return classes | ({"decision": self.costs.actions} if self.costs else {})

    @property
    def names(self) -> list[str]:
        probabilities = [f"p_{label}" for label in self.target.sorted_classes]
        return [*probabilities, "prediction", *(["decision", "expected_cost"] if self.costs else [])]

    def of(self, response: Array, cost_columns: Array) -> dict[str, Array]:
        in_order = response[self.target.sorted_order]
        columns = [*in_order, likeliest(in_order)] if self.target.classes else [response[0]]
        if self.costs:
            columns += self.costs.decide(response, cost_columns)
        return dict(zip(self.names, columns, strict=True))
