PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4

.PHONY: install label demo test test-slow lint

install: .venv/installed

.venv/installed: setup.cfg pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

label: .venv/label-installed

.venv/label-installed: .venv/installed
	$(BIN)/python -m pip install --quiet --editable ".[label]"
	$(BIN)/python -m pip install --quiet --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
	touch $@

demo: install
	$(BIN)/monai-apps demo

test: label
	$(PYTEST) --dist loadgroup

test-slow: label
	$(PYTEST) -m slow

lint: label
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
