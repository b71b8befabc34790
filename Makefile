# `make run` and `make test` work on a fresh clone: each sets up .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST ?= $(VENV)/newest

# With an NVIDIA driver, the GPU extra that suits it. Without, NVRTC alone, to compile the kernels.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
CUDA_EXTRA := $(if $(DRIVER_CUDA),$(if $(filter 12,$(DRIVER_CUDA)),cuda12,cuda13))
CUDA_SOURCES = $(shell find opweld examples tests \( -name '*.cu' -o -name '*.cuh' \) -not -path '*/generated/*' -not -path '*/build/*')

# The packages are installed with no bytecode. Each test process would otherwise compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-end-to-end test-newest-jax lint bench

run: $(VENV)/.runtime
	$(BIN)/opweld check
	$(BIN)/opweld gen
	$(BIN)/python examples/forward_backward.py

test: $(VENV)/.development
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto

# The tutorial, the wheels, several ranks, and caches that outlive a process.
test-end-to-end: $(VENV)/.development
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto -m "end_to_end and not slow"

# The newest JAX needs a later Python than the oldest that opweld supports. This takes micromamba.
test-newest-jax: $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --quiet --no-compile --upgrade jax pytest pytest-xdist ".[nvrtc]"
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest --numprocesses=auto tests/runtime/frameworks/jax

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.development
	$(BIN)/pip install --quiet --editable ".[bench]"
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.training --out benchmarks/results/training.json
	$(BIN)/python -m benchmarks.whole_models --out benchmarks/results/whole_models.json

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(NEWEST)/bin/python:
	micromamba create --quiet --yes --prefix $(abspath $(NEWEST)) --channel conda-forge python=3.13 pip pytorch-cpu

$(VENV)/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".$(if $(CUDA_EXTRA),[$(CUDA_EXTRA)])"
	touch $@

$(VENV)/.development: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --editable ".[dev,$(or $(CUDA_EXTRA),nvrtc)]"
	touch $@
