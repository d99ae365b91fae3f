"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import lightgbm
import pandas as pd
import pytest
from loans import loans, succeed

import gpuprior
from gpuprior.cli.job_file import DataSection, ModelSection, PriorSection, read_job
from gpuprior.files.location import Location

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = ROOT / "docs/job-file.md"


def blocks(page, language):
    """Not those marked `py`, which need MLflow or Spark."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "(?:python|sh)")], ids=lambda page: page.name
)
def test_a_pages_commands_and_python_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("applications").mkdir()
    for seed, name in enumerate(("loans", "held_out", "applications/today")):
        loans(1000, seed).to_parquet(f"{name}.parquet")
    Path("job.toml").write_text(blocks(REFERENCE, "toml")[0])
    if "team.toml" in page.read_text():
        Path("bank").mkdir()
        Path("bank/team.toml").write_text(blocks(page, "toml")[0])
    if "model.txt" in page.read_text():
        rows = loans().astype({"area": "category"})
        theirs = lightgbm.LGBMClassifier(n_estimators=10, verbose=-1)
        theirs.fit(rows[["income", "age", "area"]], rows.outcome == "bad").booster_.save_model("model.txt")
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        assert program in ("gpuprior", "pip", "make")
        if program == "gpuprior":
            succeed(*words)
    exec("".join(blocks(page, "python")), {})


@pytest.mark.parametrize(("number", "library"), [(0, "mlflow"), (1, "pyspark")])
def test_a_recipe_gives_the_models_decisions_where_its_library_is_installed(workspace, number, library):
    if not find_spec(library):
        pytest.skip(f"{library} is not installed")
    Path("applications").mkdir()
    loans(300, seed=1).to_parquet("applications/today.parquet")
    ending = {"mlflow": 'decisions.to_parquet("decisions")', "pyspark": ""}[library]
    Path("recipe.py").write_text(blocks(ROOT / "docs/recipes.md", "py")[number] + ending)
    subprocess.run([sys.executable, "recipe.py"], check=True)
    expected = gpuprior.load("loans.gpuprior", device="cpu").decide(loans(300, seed=1))
    found = pd.read_parquet("decisions")
    assert found.decision.tolist() == expected.decision.tolist()
    assert found.p_bad.tolist() == expected.p_bad.tolist()


def test_the_reference_names_every_key_and_its_rule_is_valid(tmp_path):
    for section in (DataSection, ModelSection, PriorSection):
        assert [key for key in section.model_fields if f"`{key}`" not in REFERENCE.read_text()] == []
    job, rule = blocks(REFERENCE, "toml")
    (tmp_path / "job.toml").write_text(job + rule)
    assert read_job(Location.of(tmp_path / "job.toml")).prior.rules[0].strength == 20


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings]


@pytest.mark.parametrize(
    ("rows", "fork"),
    [
        (r"The device(.*)\| A cluster", r'[=!]= "(cuda|cpu|cudf)"|"cuda" in|if on_gpu'),
        (r"A cluster(.*)", r"\.remote\b"),
    ],
    ids=["device", "cluster"],
)
def test_the_architecture_lists_every_file_that_forks(rows, fork):
    table = (ROOT / "docs/architecture.md").read_text().split("## Where the code forks")[1].split("##")[0]
    listed = tuple(re.findall(r"`(\w+/[\w./]*)`", re.search(rows, table, re.DOTALL)[1]))
    source = {str(path.relative_to(ROOT / "gpuprior")): path for path in ROOT.glob("gpuprior/**/*.py")}
    forking = [name for name, path in source.items() if re.search(fork, path.read_text())]
    assert forking
    assert [name for name in forking if not name.startswith(listed)] == []
