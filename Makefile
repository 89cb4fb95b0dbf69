PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint ptx installs bench

demo: .venv/installed
	$(BIN)/flowlayers demo

test: .venv/installed-dev build/headers
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# The graph, the compiler and the streams, without the tests that compile for CUDA.
quick: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 tests/compiler tests/net tests/stream tests/test_imports.py tests/test_public_names.py -k "not cuda and not cache and not narrower"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

ptx: .venv/installed-dev
	tests/emulator/run --dry $(BIN)/python -m tests.cuda.machine_code

installs:
	$(PYTHON) tests/check_installs.py

bench: .venv/installed-bench
	$(BIN)/python bench/training/table.py --rounds 3

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# The emulator's tensor cores are checked against CUTLASS, which needs the C++ library of its own time.
build/headers: | $(BIN)/python
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ nvidia-cutlass==4.2.0.0 nvidia-cuda-cccl==13.0.85

.venv/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
