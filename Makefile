PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# pip would compile on one core. Some packages have files that are not meant to compile.
COMPILE := $(BIN)/python -m compileall -qq -j0 -x '/site-packages/.*/tests/' .venv/lib 2> /dev/null || true
# tests/support/schedule.py chooses the number of processes, and the order of the files.
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=loadgroup --no-loadscope-reorder

.PHONY: install quickstart test test-fast test-servers lint docs

install: .venv/installed

quickstart: .venv/installed
	@$(BIN)/rlctl submit quickstart --follow
	@echo 'To have `rlctl` in this shell, first type: source .venv/bin/activate'

test: .venv/installed-dev
	$(PYTEST)

# The tests that need no daemon and no Ray.
test-fast: .venv/installed-dev
	$(PYTEST) -m 'not daemon'

# With the real vLLM and SGLang: make test-servers VLLM_PYTHON=... SGLANG_PYTHON=...
test-servers: .venv/installed-dev
	$(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --local-dir .venv/quickstart-model \
		--include '*.json' --include '*.txt' --include 'model.safetensors'
	$(BIN)/pytest -rP tests/engine/inference/servers

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the generated pages.
docs: .venv/installed-dev
	$(BIN)/python -m tests.support.manual

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rlctl needs Python 3.11 or later: make PYTHON=python3.12")'
	@echo "Installing into .venv, which takes some minutes."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	@$(COMPILE)
	@touch $@

.venv/installed-dev: .venv/installed .venv/openenv/installed
	$(PIP) --editable '.[dev]'
	@$(COMPILE)
	@touch $@

# The tests' OpenEnv server needs an older mcp than rlctl does, so it has a folder of its own.
.venv/openenv/installed: tests/support/openenv.txt | .venv/installed
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-deps --target $(@D) --requirement $<
	@touch $@
