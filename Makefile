# With conda, pass VENV=$CONDA_PREFIX.
VENV ?= .venv
PYTHON ?= python3
DATA ?= ../shared/data
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.medlib-installed

.PHONY: book record test bench install

book: install
	$(BIN)/python book/build.py $(if $(OFFLINE),--offline)

record: install
	$(BIN)/python -m medlib.record $(DATA) $(NAMES)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

bench: install
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks $(PARTS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[book,test]'
	touch $@
