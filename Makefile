PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

BIN := .venv/bin
# Two more virtual environments: the lowest supported versions, and the generator of the gRPC stubs.
LOWEST := .venv/lowest
PROTO := .venv/proto

# The checkout is tested with one torch; the package accepts others.
TORCH := torch==2.13.0
# The tests read the real chat templates in this package, and run the GRPO example with it.
CHAT_TEMPLATES := trl==1.20.0
PYTEST := $(BIN)/python -m pytest --numprocesses 2

# Compiling only the modules that get imported halves the installation time, but their bytecode must then be kept.
INSTALL := pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Python 3.11 comes with a pip that takes twice as long to search an index.
NEWER_PIP := "pip>=26"

# The tests that depend most on the versions of Ray, transformers, protobuf and llguidance.
LOWEST_TESTS := \
	tests/api/openai/test_chat.py \
	tests/api/server/test_grpc.py \
	tests/api/text \
	tests/cluster/runtime/test_private_ray.py \
	tests/cluster/supervision/test_failover.py \
	tests/compatibility \
	tests/worker/models/test_families.py \
	tests/worker/test_weight_updates.py

.PHONY: demo test test-slow test-all test-lowest lint proto

demo: .venv/installed
	$(BIN)/shoal generate $(MODEL) "Why do fish swim in shoals?" --max-tokens 120 --temperature 0

test: .venv/dev-installed
	$(PYTEST) -m "not slow"

test-slow: .venv/dev-installed
	$(PYTEST) -m slow

test-all: .venv/dev-installed
	$(PYTEST)

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/python .ci/requirements.py check
	$(LOWEST)/bin/python -m pytest -m "not slow" $(LOWEST_TESTS)

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy --strict

proto: $(PROTO)/installed
	PATH="$(PROTO)/bin:$$PATH" python -m grpc_tools.protoc -I. --python_out=. --mypy_out=. shoal/api/proto/inference.proto

.venv/installed: pyproject.toml setup.py $(wildcard shoal/kernels/cpu/src/*)
	mkdir -p .venv # venv itself fails if a parallel job makes the folder at the same moment
	$(PYTHON) -m venv .venv
	$(BIN)/$(INSTALL) $(NEWER_PIP)
	PYTHONWARNINGS=ignore $(BIN)/$(INSTALL) $(TORCH) --editable .
	$(BIN)/python -c "from shoal import Engine; import shoal.worker.build"
	touch $@

.venv/dev-installed: .venv/installed .ci/requirements.py
	$(BIN)/python .ci/requirements.py dev >.venv/requirements.txt
	$(BIN)/$(INSTALL) $(TORCH) --requirement .venv/requirements.txt
	$(BIN)/$(INSTALL) --no-deps $(CHAT_TEMPLATES)
	touch $@

$(LOWEST)/dependencies-installed: pyproject.toml .ci/requirements.py
	mkdir -p $(LOWEST)
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/$(INSTALL) $(NEWER_PIP)
	$(PYTHON) .ci/requirements.py lowest >$(LOWEST)/requirements.txt
	$(LOWEST)/bin/$(INSTALL) $(TORCH) --requirement $(LOWEST)/requirements.txt
	touch $@

# .venv/installed has built the CPU kernels in the source tree, so CC=false skips a second, optional build.
$(LOWEST)/installed: $(LOWEST)/dependencies-installed .venv/installed
	PYTHONWARNINGS=ignore CC=false $(LOWEST)/bin/$(INSTALL) --no-deps --editable .
	touch $@

$(PROTO)/installed: pyproject.toml .ci/requirements.py
	$(PYTHON) -m venv $(PROTO)
	$(PYTHON) .ci/requirements.py proto >$(PROTO)/requirements.txt
	$(PROTO)/bin/$(INSTALL) --requirement $(PROTO)/requirements.txt
	touch $@
