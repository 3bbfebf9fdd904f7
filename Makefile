# `make serve` and `make test` are the only set-up commands: each installs what it needs into .venv.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
PYTHON ?= python3
PIP_ARGS ?=

VENV := .venv
BIN := $(VENV)/bin
LOCK := constraints.txt
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check --constraint $(LOCK) $(PIP_ARGS)
BUILD_TOOLS := scikit-build-core nanobind cmake ninja
# Tests use only their model code and packers. Their own pins would bring a dataset stack, so they are not in the lock.
ORACLES := dflash==0.1.0 auto-round==0.16.1 peft==0.22.0 accelerate==1.16.0
CPP_FILES := $(shell find csrc src -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
STUB := src/longstride/kernels/cpu/_native.pyi
BUILD_INPUTS := $(VENV)/.tools CMakeLists.txt $(shell find csrc)

# The tools and the build folder persist, so an edit to the C++ recompiles only what it touches.
INSTALL_PROJECT := SKBUILD_BUILD_DIR=$(VENV)/build $(PIP_INSTALL) --no-build-isolation --editable

.PHONY: serve install install-dev test test-gpu lint stubs lock

serve: install
	@exec $(BIN)/longstride serve "$(MODEL)" $(ARGS)

install: $(VENV)/.installed

install-dev: $(VENV)/.installed-dev

test: install-dev
	$(BIN)/pytest -n logical --maxprocesses 4 --dist worksteal $(ARGS)

test-gpu: install-dev
	$(BIN)/pytest -m gpu $(ARGS)

lint: install-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	@$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the extension's type stub, after a change to csrc/runtime/module.cpp. A test fails if it is stale.
stubs: install-dev
	$(BIN)/python -m nanobind.stubgen --quiet --module longstride.kernels.cpu._native --output-file $(STUB)
	$(BIN)/ruff format --quiet $(STUB)

# Follows pyproject.toml and keeps the pins that still fit; ARGS=--upgrade moves them all. Needs uv.
lock:
	printf '%s\n' torch==2.13.0 $(BUILD_TOOLS) | uv pip compile pyproject.toml - --extra dev --universal \
		--python-version 3.11 --no-annotate --custom-compile-command 'make lock' --quiet --output-file $(LOCK) $(ARGS)

$(VENV)/.installed: $(BUILD_INPUTS)
	$(INSTALL_PROJECT) .
	@touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) Makefile
	$(INSTALL_PROJECT) '.[dev]'
	$(PIP_INSTALL) --no-deps $(ORACLES)
	@touch $@ $(VENV)/.installed

$(VENV)/.tools: pyproject.toml $(LOCK) | $(BIN)/pip
	@command -v $(firstword $(CXX)) >/dev/null || \
		$(call fail,no C++ compiler named $(CXX); install one (Debian: apt install g++) or name yours with CXX=...)
	$(PIP_INSTALL) $(BUILD_TOOLS)
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
		$(call fail,$(PYTHON) is not Python 3.11 or newer; install one and name it with PYTHON=...)
	@$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null || \
		$(call fail,$(PYTHON) lacks venv or its headers; install them (Debian: apt install python3-venv python3-dev))
	$(PYTHON) -m venv $(VENV)

fail = { echo "error: $(1)" >&2; exit 1; }
