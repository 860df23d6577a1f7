PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

CORE := tests/released/test_format_1.py tests/ipld tests/test_store.py tests/test_concurrency.py tests/values/test_trees.py \
	tests/history/test_refs.py tests/history/transfer/test_car_files.py tests/cli/test_retention.py tests/cli/test_transfer.py

.PHONY: demo test test-core test-gpu lint bench stress

demo: $(VENV)/has-base
	$(BIN)/gradstore demo

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(ARGS)

test-core: $(VENV)/has-test-core
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(CORE) $(ARGS)

test-gpu: $(VENV)/has-test
	$(BIN)/pytest -q -n 4 tests/torch/device --device=cuda $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

stress: $(VENV)/has-test
	$(BIN)/python -m stress $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
