PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo lint check test bench

demo: $(VENV)/.installed-demo
	$(BIN)/python examples/train.py $(ARGS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check: lint
	$(BIN)/pytest -q -n 2 -m "not slow" $(ARGS)

test: lint
	$(BIN)/pytest -n 2 $(ARGS)
	$(BIN)/python -m tests.mutations

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks.peers $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml setup.py $(wildcard aprefetch/_image/*.c) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
