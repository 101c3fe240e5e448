PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint gpu-check install

run: install
	$(BIN)/kvgate serve $(ARGS)

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.src $(BIN)/lint-imports

# For a GPU host that already has torch, triton and pytest: it installs nothing and needs no network.
gpu-check:
	PYTHONPATH=.src $(PYTHON) -m pytest -m gpu
	PYTHONPATH=.src $(PYTHON) benchmarks/gpu.py

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0 --editable '.[serve,dev]'
	touch $@
