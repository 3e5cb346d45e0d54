# Each target installs what it needs in .venv, and does so again when pyproject.toml changes.
# ARGS goes to the target's command, as in `make test ARGS="-k views"`.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# A process for each core, so the threads of NumPy and PyTorch would only spin in each other's way.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --dist worksteal
QUICK := not slow and not peers

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: help demo test test-slow test-full lint bench gpu
.PHONY: bench-arrays bench-inference bench-decode bench-startup bench-training bench-perplexity
.PHONY: bench-sharding bench-torch
# The installs share one environment, and a benchmark needs the machine to itself.
.NOTPARALLEL:

help:
	@echo "make demo              time a fused program against NumPy, then generate text"
	@echo "make test              the quick tests, which need no PyTorch and no model"
	@echo "make test-slow         the rest: stress tests, real models, comparisons with the peers"
	@echo "make test-full         both"
	@echo "make lint              ruff, mypy and import-linter"
	@echo "make gpu               the CUDA tests and benchmark on a real GPU; PYTHON has the packages"
	@echo "make bench-arrays      array programs beside NumPy, PyTorch and JAX (each takes ARGS=--help)"
	@echo "make bench-inference   MiniLM and ResNet-50 beside ONNX Runtime"
	@echo "make bench-decode      text generation beside llama.cpp and transformers"
	@echo "make bench-startup     the first answer of a new process, beside ONNX Runtime"
	@echo "make bench-training    training steps beside PyTorch and JAX"
	@echo "make bench             those five, in one report; the first run builds llama.cpp"
	@echo "make bench-perplexity  what each quantised format costs in accuracy"
	@echo "make bench-sharding    a sharded step on four virtual devices, beside the same in JAX"
	@echo "make bench-torch       transformers' models under torch.compile, beside its default back end"

demo: $(VENV)/.has-models
	$(BIN)/python examples/demo.py

test: $(VENV)/.has-dev
	$(PYTEST) --maxprocesses 8 -m "$(QUICK)" $(ARGS)

# Fewer processes: some of these tests hold a whole model, and the peers beside it.
test-slow: $(VENV)/.has-dev $(VENV)/.has-peers
	$(PYTEST) --maxprocesses 3 -m "not ($(QUICK))" $(ARGS)

test-full: test test-slow

# No .venv: a machine with a GPU comes with builds of PyTorch and JAX for it, and may have no network.
gpu:
	@$(PYTHON) scripts/check_gpu.py $(ARGS)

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

bench-torch: $(VENV)/.has-peers
	@$(BIN)/python -m benchmarks.torch_backend $(ARGS)

bench-sharding: $(VENV)/.has-xla
	@JAX_PLATFORMS=cpu TARRY_XLA_CPU_DEVICES=4 $(BIN)/python -m benchmarks.sharding $(ARGS)

# pip is the last thing that venv installs, so an interrupted set-up is started again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Tarry needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$*]"
	@touch $@
