# make run ARGS="--device mps"      make test TORCH=2.9.1      make run PYTHON=python3.12
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# A torch that was asked for must install. The default gives way to the newest where it has no wheel.
ifdef TORCH
INSTALL_TORCH := $(BIN)/pip install "torch==$(TORCH)"
else
INSTALL_TORCH := $(BIN)/pip install torch==2.13.0 || $(BIN)/pip install --upgrade torch
endif
TORCH_STAMP := $(VENV)/.torch-$(or $(TORCH),default)

.PHONY: run test test-slow lint intel-opencl actionlint llama-cpp

run: $(VENV)/.installed
	$(BIN)/crosscheck run $(ARGS)

# The tests run side by side, so each gets one thread. They start many processes, which need cached bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest tests -n auto --maxprocesses 4 --dist worksteal

test: $(VENV)/.installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.installed-dev
	$(PYTEST) -m slow $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For the tests of native half (0.9 GB). It has an environment of its own, so nothing else sees its libraries.
intel-opencl: .venv/intel/lib/libintelocl.so
.venv/intel/lib/libintelocl.so:
	$(PYTHON) -m venv .venv/intel
	.venv/intel/bin/pip install --quiet intel-opencl-rt intel-cmplr-lib-rt

# For the test of the GitHub workflows. With shellcheck beside it, it checks their scripts too.
actionlint: .venv/actionlint/bin/actionlint
.venv/actionlint/bin/actionlint:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/actionlint" --channel conda-forge actionlint shellcheck

# For the tests of the llama.cpp backend (1.2 GB), with a Vulkan driver that runs on the CPU.
llama-cpp: .venv/llama.cpp/bin/llama-cli
.venv/llama.cpp/bin/llama-cli:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/llama.cpp" --channel conda-forge "llama.cpp=9222=cpu*" mesa-lavapipe

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Crosscheck needs Python 3.10 or newer. Name one, as in: make run PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(TORCH_STAMP): | $(BIN)/pip
	$(INSTALL_TORCH)
	rm -f $(VENV)/.torch-*
	touch $@

# Where pyopencl cannot be installed, the torch devices are still checked.
$(VENV)/.installed: pyproject.toml $(TORCH_STAMP)
	$(BIN)/pip install --quiet --editable ".[opencl]" || $(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(TORCH_STAMP)
	$(BIN)/pip install --quiet --editable ".[dev,opencl,mlx]"
	touch $@ $(VENV)/.installed
