PYTHON ?= python3
VENV ?= .venv
OLDEST_VENV ?= .venv-oldest
BIN := $(VENV)/bin

CORE := tests/released/test_format_1.py tests/released/test_format_2.py tests/ipld tests/test_store.py \
	tests/test_concurrency.py tests/runtime/test_workers.py tests/values/test_trees.py tests/history/test_refs.py \
	tests/transfer/test_car_files.py tests/cli/test_retention.py tests/cli/test_transfer.py
OLDEST := tests/released/test_old_ml_dtypes.py tests/codecs/lossy tests/torch/test_record.py tests/torch/test_trainers.py \
	tests/torch/test_compat.py tests/released/test_tape.py tests/torch/device/test_tape.py tests/torch/device/test_runs.py tests/runtime/test_jit.py

.PHONY: demo test test-slow test-core test-oldest test-gpu lint bench stress

demo: $(VENV)/has-torch
	$(BIN)/gradstore demo

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow" $(ARGS)

test-slow: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(ARGS)

test-core: $(VENV)/has-test-core
	$(BIN)/pytest -q -n auto --maxprocesses 4 $(CORE) $(ARGS)

# The format-1 files hold dtypes that need a newer ml_dtypes; test_old_ml_dtypes.py reads all the rest of them.
test-oldest: | $(OLDEST_VENV)/bin/python
	$(PYTHON) .ci/floors.py > $(OLDEST_VENV)/floors.txt
	$(OLDEST_VENV)/bin/pip install --quiet --constraint $(OLDEST_VENV)/floors.txt --editable '.[test-core,torch,transformers,lightning]'
	$(OLDEST_VENV)/bin/pytest -q -n auto --maxprocesses 4 $(filter-out tests/released/%,$(CORE)) $(OLDEST) $(ARGS)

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

.PRECIOUS: %/bin/python  # or make would delete it as an intermediate file
%/bin/python:
	$(PYTHON) -m venv $*

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	$(BIN)/python -m compileall -q gradstore
	touch $@
