"""`help()` is enough."""

import inspect
import re

import pytest

import gpuprior
from gpuprior.evaluate.evaluation import Evaluation

PUBLIC = [getattr(gpuprior, name) for name in gpuprior.__all__ if "Error" not in name]
METHODS = [
    method
    for owner in (*PUBLIC, Evaluation)
    for name, method in inspect.getmembers(owner, inspect.isfunction)
    if not name.startswith("_") and method.__module__.startswith("gpuprior")
]


@pytest.mark.parametrize("thing", [*PUBLIC, *dict.fromkeys(METHODS)], ids=lambda thing: thing.__qualname__)
def test_every_parameter_is_documented(thing):
    assert thing.__doc__
    section = inspect.getdoc(thing).partition("Parameters\n----------\n")[2].partition("\n\n")[0]
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"^\S[^:\n]*", section, re.MULTILINE))))
    assert set(inspect.signature(thing).parameters) - {"self"} == documented
