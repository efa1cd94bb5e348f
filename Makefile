PYTHON ?= python3
# `make run MODEL=... ARGS="--port 9000"`
MODEL ?=
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/installed
CPP := $(wildcard kernels/csrc/* bench/support/*.cpp tests/kernels/emulated/*.cpp tests/kernels/emulated/*.h)
# Two processes share the cores, so torch's idle threads must not spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile
# `make check-cuda TRITONS=oldest` does not compile on the Triton of the dev extra.
TRITONS ?= oldest newest
OLDEST_TRITON := .venv/oldest-triton
STRICT_TESTS := $(addprefix tests/kernels/test_,triton.py triton_attention.py triton_linear.py \
	blocks.py layer_ops.py loras.py) tests/core/sampling/test_sampler.py
# These have the kernels that the files above leave out.
STRICT_FAMILIES := triton and (gemma4_edge or lfm3 or nemotron_h or qwen4_exp)

.PHONY: run test test-all test-models check-cuda lint install compare

run: $(INSTALLED)
	$(BIN)/microengine serve $(MODEL) $(ARGS)

test: $(INSTALLED)
	$(PYTEST) -m "not slow" $(ARGS)

test-all: $(INSTALLED)
	$(PYTEST) $(ARGS)

# One process, since SmolLM3 in float32 takes 12 GB.
test-models: $(INSTALLED)
	$(BIN)/pytest -q tests/real --large-models $(ARGS)

# The oldest Triton only compiles, since its interpreter fails with today's NumPy.
check-cuda: $(addprefix check-cuda-,$(TRITONS))
	$(PYTEST) -p strict_interpreter -m "not slow" -k triton $(STRICT_TESTS)
	$(PYTEST) --dist load -p strict_interpreter tests/models/test_families.py -k "$(STRICT_FAMILIES)"

check-cuda-oldest: export PYTHONPATH := $(abspath $(OLDEST_TRITON))
check-cuda-oldest: $(OLDEST_TRITON)
check-cuda-oldest check-cuda-newest: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --compile tests/kernels/test_compilation.py

$(OLDEST_TRITON): | $(INSTALLED)
	$(BIN)/pip install --no-deps --target $@ triton==3.6.0

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy

install: $(INSTALLED)

compare: $(INSTALLED) .peers/installed
	$(BIN)/python -m bench.peers.compare $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt kernels/CMakeLists.txt $(wildcard kernels/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --no-deps trl==1.20.0  # for the real chat templates that it holds
	touch $@

# The torchvision that optimum brings does not import beside a CPU build of torch.
.peers/installed: bench/peers/requirements.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --requirement bench/peers/requirements.txt
	.peers/bin/pip uninstall --yes torchvision
	touch $@
