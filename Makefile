PYTHON ?= python3
BIN := .venv/bin
# Two workers, since many tests wait for one process. Each takes whole files, whose tests share their models.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: setup demo lint test test-full

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/install_torch.py '$(TORCH)'
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,qlora,tensorboard,torchtune]'
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(PYTEST)

test-full: lint
	$(PYTEST) -m ''
