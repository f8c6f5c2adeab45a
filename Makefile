# With conda, pass VENV=$CONDA_PREFIX.
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.medlib-installed

.PHONY: book test bench install

book: install
	mkdir -p book/runs
	$(BIN)/papermill notebooks/your_grid.py book/runs/your_grid.ipynb --log-output --no-progress-bar
	$(BIN)/python -m medlib.report.datasets > book/runs/datasets.md
	$(BIN)/jupyter-book build book --config _config.yml --path-output book -W -n --keep-going --all --quiet

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/python -m pytest

bench: install
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks $(PARTS)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[book,test]'
	touch $@
