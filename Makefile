# Each target makes .venv first, from nothing but Python 3.14 or later.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench bench-gpu

demo: $(VENV)/installed
	$(BIN)/gpuprior demo

test: $(VENV)/installed-dev
	$(BIN)/pytest -n 2 --dist loadgroup $(TESTS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(OPTIONS)

bench-gpu: $(VENV)/installed-rapids
	$(BIN)/python -m benchmarks --device cuda $(OPTIONS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
