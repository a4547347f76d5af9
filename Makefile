# Each target installs what it needs into $(VENV), at the versions of constraints.txt.
VENV ?= .venv
PYTHON ?= python3
ARGS ?=

RUN := "$(VENV)/bin/python"

.PHONY: demo test lint bench

demo: $(VENV)/.installed-examples
	$(RUN) examples/train.py fit --config configs/digits.yaml $(ARGS)

test: $(VENV)/.installed-dev
	$(RUN) -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(VENV)/.installed-bench
	$(RUN) -m benchmarks $(ARGS)

# pip, not python: a `venv` that fails for want of ensurepip leaves a python behind.
$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or newer is needed: set PYTHON.")'
	$(PYTHON) -m venv "$(VENV)"

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(RUN) -m pip install --constraint constraints.txt --editable ".[$*]"
	@touch "$@"
