PYTHON ?= python3
BIN := .venv/bin
LOWEST := build/lowest

.PHONY: run test test-lowest lint gpu-check

run: .venv/.base
	$(BIN)/python main.py --config=configs/sgg.py

test: .venv/.dev
	$(BIN)/python -m pytest -n 2

# The suite with every declared dependency at its lower bound. PYTHON must be 3.11, the oldest supported.
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct -r pyproject.toml --extra dev
	PIPELINE_TEST_LOWEST=1 $(LOWEST)/bin/python -m pytest -n 2

# For a machine with a GPU: the tests that need one, then whole runs on generated data, as a table for the manual.
gpu-check: .venv/.benchmarks
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch finds no CUDA device.")'
	$(BIN)/python -m pytest -n 4 -m gpu
	$(BIN)/python -m benchmarks.runs --models=transformer,convnet --share=0.25 --config.device=cuda

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ .venv/.base

.venv/.benchmarks: .venv/.dev
	$(BIN)/python -m pip install --quiet --editable '.[benchmarks]'
	touch $@
