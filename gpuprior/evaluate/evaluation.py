"""What `evaluate` returns: its findings, and the way to their plots and their page."""

import html
import os
from typing import Any

from gpuprior.errors import InputError
from gpuprior.evaluate.findings import Findings
from gpuprior.files.location import Location


def check_report_path(where: Location) -> Location:
    if not where.name.lower().endswith((".html", ".htm")):
        raise InputError(f"A report is a web page, so {where} must end in .html.")
    return where


class Evaluation(Findings):
    """The metrics by name, as `gpuprior evaluate --json` prints them."""

    def figures(self) -> dict[str, Any]:
        """Draw the report's plots.

        Returns
        -------
        dict of matplotlib.figure.Figure
            By name.
        """
        from gpuprior.evaluate import plots  # Matplotlib takes longer to import than most evaluations

        return plots.figures(self)

    def _repr_html_(self) -> str:
        """In a notebook, the report, in a frame that keeps its styles to itself."""
        from gpuprior.evaluate import page

        text = html.escape(page.render(self, self.figures()))
        return f'<iframe sandbox srcdoc="{text}" style="width: 100%; height: 45rem; border: 0"></iframe>'

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained HTML page.

        Parameters
        ----------
        path : str or path
            A local path or a URL that ends in `.html`.
        """
        from gpuprior.evaluate import page

        check_report_path(Location.of(path)).write(page.render(self, self.figures()).encode())
