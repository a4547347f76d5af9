# Each target installs what it needs into $(VENV), at the versions of constraints.txt.
VENV ?= .venv
PYTHON ?= python3
ARGS ?=

# The two ends of the supported range, each in an environment of its own. CI runs neither.
OLDEST_VENV ?= .venv-oldest
NEWEST_VENV ?= .venv-newest
OLDEST_PYTHON ?= python3.10
OLDEST := torch==2.10.0 lightning==2.4.0 pytorch-lightning==2.4.0 torchmetrics==1.6.0 numpy==1.24.4 rich==13.9.4
NEWEST := torch==2.14.1 lightning==2.6.6 pytorch-lightning==2.6.6 torchmetrics==1.9.0

RUN := "$(VENV)/bin/python"
PYTEST := $(RUN) -m pytest -n 2 --dist worksteal
# pytest's exit code when ARGS select only tests of the other run.
NONE_SELECTED := 5
GPU_TESTS = tests/simulated_gpu $(shell grep -rl --include='test_*.py' 'mark\.gpu' tests)

.PHONY: demo test test-all test-simulated test-oldest test-newest lint bench gpu-check

demo: $(VENV)/.installed-examples
	$(RUN) examples/train.py fit --config configs/digits.yaml --trainer.callbacks+=slicewise.DryRun $(ARGS)
	$(RUN) examples/train.py fit --config configs/digits.yaml $(ARGS)

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow and not simulated" $(ARGS) || test $$? = $(NONE_SELECTED)
	@$(MAKE) --no-print-directory test-simulated

test-all: $(VENV)/.installed-dev
	$(PYTEST) -m "not simulated" $(ARGS) || test $$? = $(NONE_SELECTED)
	@$(MAKE) --no-print-directory test-simulated

# The simulated GPU is loaded before torch, so it needs processes of its own.
test-simulated: $(VENV)/.installed-dev
	$(PYTEST) -p tests.simulated_gpu.plugin -m "simulated or gpu" -rfEs $(or $(ARGS),$(GPU_TESTS)) || test $$? = $(NONE_SELECTED)

# PYTHONPATH lets one environment serve several checkouts.
test-oldest:
	PYTHONPATH="$(CURDIR)/src" $(MAKE) test-all VENV="$(OLDEST_VENV)" PINS="$(OLDEST)" PYTHON="$(OLDEST_PYTHON)"

test-newest:
	PYTHONPATH="$(CURDIR)/src" $(MAKE) test-all VENV="$(NEWEST_VENV)" PINS="$(NEWEST)"

lint: $(VENV)/.installed-dev
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(VENV)/.installed-bench
	$(RUN) -m benchmarks $(ARGS)

# Looks for a driver (NVIDIA's, WSL's or AMD's) first, so that a machine without one installs nothing.
gpu-check:
	@test -e /dev/nvidiactl -o -e /dev/dxg -o -e /dev/kfd || { echo "This machine has no CUDA device." >&2; exit 1; }
	@$(MAKE) --no-print-directory "$(VENV)/.installed-dev"
	$(RUN) -m benchmarks.gpu_check $(ARGS)

# pip, not python: a `venv` that fails for want of ensurepip leaves a python behind.
$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or newer is needed: set PYTHON.")'
	$(PYTHON) -m venv "$(VENV)"

# PINS, such as "torch==2.12.1 lightning==2.5.6", take the place of their lines in constraints.txt.
$(VENV)/.installed-%: pyproject.toml constraints.txt Makefile | $(VENV)/bin/pip
	sed -e '' $(foreach pin,$(PINS),-e '/^$(firstword $(subst ==, ,$(pin)))==/d') constraints.txt > "$(VENV)/constraints.txt"
	$(RUN) -m pip install --constraint "$(VENV)/constraints.txt" $(PINS) --editable ".[$*]"
	@touch "$@"
