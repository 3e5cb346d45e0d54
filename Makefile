# Each target installs what it needs in .venv, and does so again when pyproject.toml changes.
# ARGS goes to the target's command, as in `make test ARGS="-k views"`.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8
QUICK := not slow and not peers

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: help demo test test-slow test-full lint bench bench-arrays bench-decode
# The installs share one environment, and a benchmark needs the machine to itself.
.NOTPARALLEL:

help:
	@echo "make demo          time a fused program against NumPy, then generate text"
	@echo "make test          the quick tests, which need no PyTorch and no model"
	@echo "make test-slow     the rest: stress tests, real models, comparisons with the peers"
	@echo "make test-full     both"
	@echo "make lint          ruff, mypy and import-linter"
	@echo "make bench-arrays  array programs beside NumPy, PyTorch and JAX (ARGS=--help)"
	@echo "make bench-decode  text generation beside transformers (ARGS=--help)"
	@echo "make bench         both"

demo: $(VENV)/.has-models
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-dev
	$(PYTEST) -m "$(QUICK)" $(ARGS)

# One process: these tests hold whole models and use every core themselves.
test-slow: $(VENV)/.has-dev $(VENV)/.has-peers
	$(BIN)/python -m pytest -m "not ($(QUICK))" $(ARGS)

test-full: test test-slow

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.has-peers
	@$(BIN)/python -m benchmarks $(ARGS)

bench-arrays: $(VENV)/.has-peers
	@$(BIN)/python -m benchmarks.arrays $(ARGS)

bench-decode: $(VENV)/.has-peers
	@$(BIN)/python -m benchmarks.decode $(ARGS)

# pip is the last thing that venv installs, so an interrupted set-up is started again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tarry needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$*]"
	@touch $@
