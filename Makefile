# Each target installs what it needs in .venv, and does so again when pyproject.toml changes.
# ARGS goes to the target's command, as in `make test ARGS="-k views"`.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8
QUICK := not slow and not peers

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: help demo test test-slow test-full lint bench
.PHONY: bench-arrays bench-inference bench-decode bench-startup bench-training bench-perplexity
# The installs share one environment, and a benchmark needs the machine to itself.
.NOTPARALLEL:

help:
	@echo "make demo              time a fused program against NumPy, then generate text"
	@echo "make test              the quick tests, which need no PyTorch and no model"
	@echo "make test-slow         the rest: stress tests, real models, comparisons with the peers"
	@echo "make test-full         both"
	@echo "make lint              ruff, mypy and import-linter"
	@echo "make bench-arrays      array programs beside NumPy, PyTorch and JAX (each takes ARGS=--help)"
	@echo "make bench-inference   MiniLM and ResNet-50 beside ONNX Runtime"
	@echo "make bench-decode      text generation beside llama.cpp and transformers"
	@echo "make bench-startup     the first answer of a new process, beside ONNX Runtime"
	@echo "make bench-training    training steps beside PyTorch and JAX"
	@echo "make bench             those five, in one report; the first run builds llama.cpp"
	@echo "make bench-perplexity  what each quantised format costs in accuracy"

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

bench: $(VENV)/.has-bench
	@$(BIN)/python -m benchmarks $(ARGS)

bench-arrays bench-training bench-perplexity: bench-%: $(VENV)/.has-peers
	@$(BIN)/python -m benchmarks.$* $(ARGS)

bench-inference bench-decode bench-startup: bench-%: $(VENV)/.has-bench
	@$(BIN)/python -m benchmarks.$* $(ARGS)

# pip is the last thing that venv installs, so an interrupted set-up is started again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tarry needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$*]"
	@touch $@
