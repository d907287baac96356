# Every target but the GPU's sets up what it needs, in a local virtual environment. See docs/development.md.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
CXX_FILES := $(shell find csrc -name '*.cpp' -o -name '*.h')
CXX_TESTS := $(wildcard tests/native/*.cpp tests/native/*.h)
ifeq ($(origin CXX),default)
CXX := c++
endif

PROMPT := Write a Python function that checks whether a number is prime, and explain how it works.
ARGS :=
COMMA := ,

# The prompt travels unexpanded and through the environment, so that neither make nor the shell interprets it.
override PROMPT := $(value PROMPT)
export PROMPT
MAKEOVERRIDES :=

.PHONY: run test test-gpu bench-gpu lint format clean

run: $(VENV)/.built
	@$(BIN)/foredraft generate $(ARGS) -- "$$PROMPT"

test: $(VENV)/.dev
	@$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# These two use $(PYTHON) as it is, and no network. If it lacks Foredraft, its own build tools make a copy in build/gpu.
GPU_SITE := $(CURDIR)/build/gpu/site
ifneq ($(filter test-gpu bench-gpu,$(MAKECMDGOALS)),)
GPU_BUILD := $(shell $(PYTHON) -c 'from foredraft.backends.cpu import CpuBackend' 2>/dev/null || echo gpu-build)
endif
GPU_PYTHON = $(if $(GPU_BUILD),PYTHONPATH="$(GPU_SITE)$${PYTHONPATH:+:$$PYTHONPATH}" )HF_HUB_OFFLINE=1 $(PYTHON)

# Compiling takes most of the time, so each core gets a worker. Each also takes GPU memory, hence the limit.
test-gpu: $(GPU_BUILD)
	$(call require,$(PYTHON) -c 'import hypothesis; import xdist',$(PYTHON) lacks test tools: pip install pytest-xdist hypothesis)
	@$(GPU_PYTHON) -m pytest --gpu --numprocesses logical --maxprocesses 16 --dist loadgroup -rfEs --durations 5 \
		tests/triton_backend tests/transformers_backend $(ARGS)

bench-gpu: $(GPU_BUILD)
	@$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

.PHONY: gpu-build
gpu-build:
	$(call require,$(PYTHON) -c 'import nanobind; import scikit_build_core',$(PYTHON) has neither Foredraft nor its build tools: pip install ".[gpu$(COMMA)transformers]" or set PYTHON)
	$(require_compiler)
	@echo "Building Foredraft in build/gpu" >&2
	@$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --disable-pip-version-check \
		--config-settings build-dir=build/gpu/cmake --upgrade --target "$(GPU_SITE)" . >&2

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@echo clang-format --dry-run
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES) $(CXX_TESTS)

format: $(VENV)/.dev
	@$(BIN)/ruff check --fix-only
	@$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CXX_FILES) $(CXX_TESTS)

clean:
	rm -rf $(VENV) build dist wheelhouse .hypothesis .*_cache
	find src tests benchmarks -name __pycache__ -prune -exec rm -rf {} +

include tests/native/checks.mk

# $(call install,ARGUMENTS) shows pip's output only if it fails.
install = $(BIN)/python -m pip install --quiet $(1) >$(VENV)/pip.log 2>&1 || { cat $(VENV)/pip.log >&2; exit 1; }

# $(call require,COMMAND,MESSAGE) stops make with one line unless the command succeeds.
require = $(if $(shell $(1) >/dev/null 2>&1 && echo ok),,$(error $(2)))
RECENT_PYTHON := import sys; sys.exit(sys.version_info < (3, 10))
COMPLETE_PYTHON := import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")
require_compiler = $(call require,$(CXX) --version,No C++ compiler: install g++ or clang++ or set CXX)

$(VENV)/.created:
	$(call require,$(PYTHON) -c '$(RECENT_PYTHON)',$(PYTHON) is not Python 3.10 or newer: set PYTHON to one that is)
	$(call require,$(PYTHON) -c '$(COMPLETE_PYTHON)',$(PYTHON) lacks venv or its headers: install python3-venv and python3-dev)
	$(require_compiler)
	@echo "Creating $(VENV)" >&2
	@$(PYTHON) -m venv $(VENV) >&2
	@touch $@

$(VENV)/.built: pyproject.toml CMakeLists.txt $(CXX_FILES) $(VENV)/.created
	$(require_compiler)
	@echo "Installing Foredraft and building its kernels (about a minute)" >&2
	@$(call install,--editable .)
	@touch $@

# Without --only-deps, which takes a recent pip, asking for the extra would build the kernels a second time.
$(VENV)/.dev: pyproject.toml | $(VENV)/.built
	@echo "Installing the development tools" >&2
	@$(call install,'pip>=26.3')
	@$(call install,--only-deps '.[dev]')
	@touch $@
