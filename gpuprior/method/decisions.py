"""The table of scored rows: probabilities, the prediction, and the action of least expected cost."""

from dataclasses import dataclass

from gpuprior.data.target import Label, Target
from gpuprior.method.costs import CostTable, likeliest
from gpuprior.runtime.device import Array, namespace


@dataclass(frozen=True)
class Decisions:
    target: Target
    costs: CostTable | None

    @property
    def labels(self) -> dict[str, tuple[Label, ...]]:
        """The columns that hold places among labels, and those labels."""
        classes = {"prediction": self.target.sorted_classes} if self.target.classes else {}
        return classes | ({"decision": self.costs.actions} if self.costs else {})

    @property
    def outcome(self) -> str:
        """The column that says what comes of a row."""
        return "decision" if self.costs else "prediction"

    @property
    def outcomes(self) -> tuple[Label, ...]:
        return self.labels.get(self.outcome, ())

    @property
    def names(self) -> list[str]:
        probabilities = [f"p_{label}" for label in self.target.sorted_classes]
        return [*probabilities, "prediction", *(["decision", "expected_cost"] if self.costs else [])]

    def of(self, response: Array, cost_columns: Array, chosen: Array = None) -> dict[str, Array]:
        """`chosen` is each row's action, where limits have settled that."""
        in_order = response[self.target.sorted_order]
        columns = [*in_order, likeliest(in_order)] if self.target.classes else [response[0]]
        if self.costs and chosen is None:
            assert not self.costs.limits
            columns += self.costs.decide(response, cost_columns)
        elif self.costs:
            expected = self.costs.realised(response, cost_columns)
            columns += chosen, expected[chosen, namespace(chosen).arange(len(chosen))]
        return dict(zip(self.names, columns, strict=True))
