PYTHON ?= python3
DEVICE ?= cpu
BIN := .venv/bin
# Development is pinned to one torch. The package itself admits more: see test-matrix.
TORCH := torch==2.13.0

.PHONY: demo test test-gpu bench sweep programs test-matrix

demo: .venv/demo.ready
	$(BIN)/python docs/examples/quickstart.py

test: .venv/test.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

# The whole suite with the accelerator as torch's default device, then the benchmarks there.
GPU ?= $(shell $(BIN)/python -c "import torch; print(torch.accelerator.current_accelerator(True) or '')")
test-gpu: .venv/test.ready .venv/bench.ready
	@test -n "$(GPU)" || { echo "The torch in .venv finds no accelerator. Install a build for yours."; exit 1; }
	TEST_DEVICE=$(GPU) $(BIN)/pytest -q
	$(BIN)/python -m benchmarks --device $(GPU)

# Runs all of PyTorch's op samples against a loop, and rewrites the list in tests/sweep.md.
# Then compares their higher derivatives with autograd's, and their native kernels with eager torch.
sweep: .venv/test.ready
	$(BIN)/python tests/sweep.py
	$(BIN)/python tests/derivative_sweep.py
	$(BIN)/python tests/lowering_sweep.py

# Compares auto mode and strict mode with a loop on 20,000 generated programs.
programs: .venv/test.ready
	$(BIN)/python tests/programs.py

bench: .venv/bench.ready
	$(BIN)/python -m benchmarks --device $(DEVICE) $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv .venv

EXTRAS_test := [test,lint]
EXTRAS_bench := [bench]
.venv/%.ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(TORCH) --editable ".$(EXTRAS_$*)"
	touch $@

# uv finds or fetches each Python. $(1): name, $(2): Python, $(3): requirements
define test_on
	$(BIN)/uv venv --quiet --allow-existing --python $(2) .matrix/$(1)
	$(BIN)/uv pip install --quiet --python .matrix/$(1) $(3) --editable ".[test]"
	.matrix/$(1)/bin/python -c "import sys, torch, tensordict, optree; \
	print(sys.version.split()[0], torch.__version__, tensordict.__version__, optree.__version__)"
	.matrix/$(1)/bin/pytest -q -n 2
endef

PYTHON_OLDEST ?= 3.11
PYTHON_NEWEST ?= 3.13
test-matrix: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(call test_on,oldest,$(PYTHON_OLDEST),torch==2.11.0 tensordict==0.15.2 optree==0.17.0 llvmlite==0.45.0)
	$(call test_on,newest,$(PYTHON_NEWEST),--upgrade torch tensordict optree llvmlite)
