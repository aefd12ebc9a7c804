PYTHON ?= python3
BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

# Compiling only the modules that get imported halves the installation, but then they must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint proto

demo: .venv/installed
	$(BIN)/shoal generate $(MODEL) "Why do fish swim in shoals?" --max-tokens 120 --temperature 0

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

proto:
	PATH="$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -I. --python_out=. --mypy_out=. shoal/api/proto/inference.proto

# The checkout is tested with one torch; the package accepts others.
.venv/installed: pyproject.toml setup.py $(wildcard shoal/kernels/cpu/src/*)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable ".[dev]"
	$(BIN)/python -c "import shoal.api.server.serve, shoal.worker.build"
	touch $@
