# `make qualify` checks the Python that it finds: the one named, else the active environment's, else that of .venv.
ACTIVE := $(if $(VIRTUAL_ENV)$(filter-out base,$(CONDA_DEFAULT_ENV)),python3)
FOUND_PYTHON := $(or $(PYTHON),$(ACTIVE),$(wildcard .venv/bin/python),python3)
PYTHON ?= python3
BIN := .venv/bin
# Two workers, since many tests wait for one process. Each takes whole files, whose tests share their models.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: setup demo lint test test-full qualify offline-wheels

setup: .venv/.ready

.venv/.ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/install_torch.py '$(TORCH)'
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev,optuna,qlora,submitit,tensorboard,torchtune]'
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tests start many Pythons, and each would compile the source again where bytecode is not written on import.
test: lint
	$(BIN)/python -m compileall -q src tests/support
	$(PYTEST)

test-full: lint
	$(PYTEST) -m ''
	$(PYTEST) -m '' --sharded tests/adapters tests/objectives tests/distributed/test_images.py tests/distributed/test_resume_layouts.py

qualify:
	$(FOUND_PYTHON) -m qualify $(if $(OUT),--out '$(OUT)') $(if $(MINUTES),--minutes $(MINUTES)) $(if $(ONLY),--only $(ONLY))

offline-wheels: setup
	$(BIN)/python -m qualify.wheels $(if $(PYTHONS),--python $(PYTHONS))
