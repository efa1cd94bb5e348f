PYTHON ?= python3
# `make run MODEL=... ARGS="--port 9000"`
MODEL ?=
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/installed
CPP := $(wildcard kernels/csrc/* bench/*.cpp tests/kernels/neon/*.cpp)

.PHONY: run test test-models lint install compare

run: $(INSTALLED)
	$(BIN)/microengine serve $(MODEL) $(ARGS)

# Two processes share the cores, so torch's idle threads must not spin.
test: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

# One process, since SmolLM3 in float32 takes 12 GB.
test-models: $(INSTALLED)
	$(BIN)/pytest -q tests/real --large-models $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy

install: $(INSTALLED)

compare: $(INSTALLED) .peers/installed
	$(BIN)/python bench/compare.py $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt kernels/CMakeLists.txt $(wildcard kernels/csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --no-deps trl==1.20.0  # for the real chat templates that it holds
	touch $@

# The torchvision that optimum brings does not import beside a CPU build of torch.
.peers/installed: bench/peers.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install --requirement bench/peers.txt
	.peers/bin/pip uninstall --yes torchvision
	touch $@
