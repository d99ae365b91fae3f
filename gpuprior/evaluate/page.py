"""The report: one HTML page that needs nothing else."""

from importlib import resources
from typing import Any

import jinja2

import gpuprior
from gpuprior.evaluate.findings import Findings
from gpuprior.evaluate.verdicts import amount


def render(result: Findings, figures: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["amount"] = lambda value: "none" if value is None else amount(value)
    environment.filters["percent"] = lambda value: "none" if value is None else f"{value:.1%}"
    environment.globals["version"] = gpuprior.__version__
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    images = {name: figure.data_url() for name, figure in figures.items()}
    return template.render(result=result, model=result.model, images=images)
