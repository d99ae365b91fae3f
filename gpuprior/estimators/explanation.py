"""What `explain` returns."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuprior.data.frames import as_table, library_of
from gpuprior.estimators.arguments import on_host
from gpuprior.forest.moves import Link
from gpuprior.model.fitted import Model


@dataclass(frozen=True, eq=False)
class Explanation:
    """Exact SHAP contributions, on the link scale.

    Attributes
    ----------
    names : list of str
        The features in order; then "prior" and "variants", where the model has them.
    values : array of shape (rows, names), or (rows, names, classes) for more than two classes
    base : float, or array of shape (classes,)
        `base + values.sum(axis=1)` is the link of what was scored.
    """

    names: list[str]
    values: Any
    base: Any
    _model: Model = field(repr=False)
    _X: Any = field(repr=False)

    def plot(self, row: int = 0, of: Any = None) -> Any:
        """Draw how one row gets from the base to its score.

        Parameters
        ----------
        row : int, default 0
            Its position.
        of : label, optional
            With more than two classes, the one to explain. By default, the likeliest.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from gpuprior.evaluate import plots  # Matplotlib takes longer to import than most explanations

        model, values, base = self._model, on_host(on_host(self.values)[row]), on_host(self.base)
        unit = {Link.IDENTITY: "prediction", Link.LOG: "log of the prediction"}.get(model.loss.link)
        if model.loss.link == Link.SOFTMAX:
            at = int(np.argmax(base + values.sum(axis=0))) if of is None else model.target.index(of, "plot")
            values, base, unit = values[:, at], base[at], f'margin of "{model.target.classes[at]}"'
        effects = dict(zip(self._labels(row), values.tolist(), strict=True))
        return plots.waterfall(float(base), effects, unit or f'log-odds of "{model.target.classes[1]}"')

    def _labels(self, row: int) -> list[str]:
        if library_of(self._X) == "dask":
            return self.names
        table, schema = as_table(self._X), self._model.schema
        row = range(len(table))[row]
        table = table[row : row + 1].renamed(schema.align(table.names, table.named, self._model.needs, "X"))

        def spelt(name: str) -> str:
            value = table.arrow(name)[0].as_py()
            return (
                "missing"
                if value is None or value != value
                else f"{value:.6g}"
                if isinstance(value, float)
                else str(value)
            )

        return [f"{name} = {spelt(name)}" if name in schema.names else name for name in self.names]
