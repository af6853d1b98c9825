PYTHON ?= $(shell command -v python3.11 || command -v python3)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

.PHONY: install run test test-slow lint settings bench gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev,mlflow]"
	touch $@

run: install
	$(BIN)/scope-flwr run $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST) $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

settings: install
	$(BIN)/python -m scripts.write_settings

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# In .venv if there is one, and else in the Python that is there: it installs nothing.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
