# Every target sets up what it needs, in $(VENV), from the pins in requirements/.
VENV ?= .venv
PYTHON ?= $(shell PYENV_VERSION=3.12 python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null)
BIN := $(VENV)/bin
UV := $(BIN)/uv pip
HAS_GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)

RUNTIME := $(VENV)/.package $(if $(HAS_GPU),$(VENV)/.cuda12)
COMPILERS := $(VENV)/.package $(VENV)/.cuda12
TEST_TOOLS := $(COMPILERS) $(VENV)/.dev
PYTEST := $(BIN)/pytest -n 2 --dist worksteal

# The tests install the CUDA and TPU plugins, which would otherwise look for their chips.
ifndef HAS_GPU
export JAX_PLATFORMS ?= cpu
endif

# Importing Praxis without cached bytecode takes several times as long.
unexport PYTHONDONTWRITEBYTECODE

define need-python
	@test -n "$(PYTHON)" || { echo "Python 3.12 was not found. Install it, or set PYTHON=/path/to/python3.12." >&2; exit 1; }
endef

.PHONY: train test test-fast test-gpu gpu-run test-long test-install test-tpu test-old-jax test-praxis lint bench profile ask-cudnn offline-bundle tables docs pins

train: $(RUNTIME)
	$(BIN)/praxis-cudnn-attn train $(ARGS)

test: lint
	$(PYTEST) -m "not long" $(ARGS)

QUICK := tests/attention/test_selection.py tests/attention/test_bad_input.py tests/attention/masks \
	tests/conformance/test_masks.py tests/conformance/test_options.py tests/layers/test_conversion.py
test-fast: $(TEST_TOOLS)
	$(PYTEST) -m "not long" $(QUICK) $(ARGS)

define set-up-for-a-gpu
	@test -n "$(HAS_GPU)" || { echo "make $@ needs an NVIDIA GPU, and nvidia-smi lists none." >&2; exit 1; }
	$(MAKE) $(TEST_TOOLS)
endef

test-gpu:
	$(set-up-for-a-gpu)
	$(BIN)/pytest --gpu -n 8 $(ARGS)

gpu-run:
	$(set-up-for-a-gpu)
	$(BIN)/python -m scripts.gpu_run $(ARGS)

test-long: $(TEST_TOOLS)
	$(PYTEST) $(ARGS)

# The README's install, with no pins, in a temporary folder. It uses nothing in $(VENV).
test-install:
	$(need-python)
	"$(PYTHON)" -m scripts.first_job

# Apart from the rest, since some package indexes do not serve libtpu.
test-tpu: $(TEST_TOOLS) $(VENV)/.tpu
	$(PYTEST) -m libtpu $(ARGS)

# The same tests on the oldest JAX that is supported, in an environment of its own.
OLD_VENV := .venv-jax0.11
test-old-jax:
	$(MAKE) VENV=$(OLD_VENV) OVERRIDES=requirements/old-jax.txt $(TEST_TOOLS:$(VENV)/%=$(OLD_VENV)/%)
	$(PYTEST:$(VENV)/%=$(OLD_VENV)/%) -m "not long" $(ARGS)

test-praxis: $(TEST_TOOLS)
	JAX_PLATFORMS=cpu $(BIN)/python -m scripts.praxis_tests $(ARGS)

lint: $(TEST_TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(COMPILERS)
	$(BIN)/praxis-cudnn-attn bench $(ARGS)

profile: $(COMPILERS)
	JAX_PLATFORMS=cpu $(BIN)/python -m scripts.profile_triton $(ARGS)

ask-cudnn: $(COMPILERS)
	$(BIN)/python -m scripts.ask_cudnn $(ARGS)

offline-bundle: $(BIN)/uv
	$(BIN)/python -m scripts.offline_bundle

tables: $(COMPILERS)
	JAX_PLATFORMS=cpu $(BIN)/python -m scripts.tables

docs: $(VENV)/.docs
	$(BIN)/mkdocs build $(ARGS)

pins: $(BIN)/uv
	$(BIN)/python -m scripts.pins

$(BIN)/uv:
	$(need-python)
	"$(PYTHON)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.package: pyproject.toml setup.py praxis_cudnn_attn/compat/start_up_hook.py $(VENV)/.pax
	$(UV) install --quiet --python $(BIN)/python --no-deps --editable .
	$(BIN)/praxis-cudnn-attn install-pax
	touch $@

.PRECIOUS: $(VENV)/.%
$(VENV)/.%: requirements/%.txt | $(BIN)/uv
	$(UV) install --quiet --python $(BIN)/python --no-deps --requirement $< $(OVERRIDES:%=--overrides %)
	touch $@
