PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint ptx installs bench

demo: .venv/installed
	$(BIN)/flowlayers demo

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ptx: .venv/installed-dev
	NUMBA_ENABLE_CUDASIM=0 $(BIN)/python -m tests.kernels.compile_for_gpu

installs:
	$(PYTHON) tests/check_installs.py

bench: .venv/installed-bench
	$(BIN)/python bench/training/table.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
