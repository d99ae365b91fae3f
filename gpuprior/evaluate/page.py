"""The report: one HTML page that needs nothing else."""

import base64
import io
import warnings
from importlib import resources
from typing import Any

import jinja2
import matplotlib as mpl

from gpuprior.evaluate.findings import Findings, amount


def _data_url(figure: Any) -> str:
    image = io.BytesIO()
    # Text stays text, so the reader's browser finds the glyphs that Matplotlib's font lacks.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpuprior"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(image, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def render(result: Findings, figures: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["amount"] = lambda value: "none" if value is None else amount(value)
    environment.filters["percent"] = lambda value: "none" if value is None else f"{value:.1%}"
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    images = {name: _data_url(figure) for name, figure in figures.items()}
    return template.render(result=result, model=result.model, images=images)
