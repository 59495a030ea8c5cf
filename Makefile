PYTHON ?= python3
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE  # packages are installed without bytecode, and compile as needed
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses 2 --dist loadfile
QUICK := --xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true  # to compile

.PHONY: train test test-slow lint

train: .venv/.base
	$(BIN)/python examples/cartpole.py

test: .venv/.test
	XLA_FLAGS="$$XLA_FLAGS $(QUICK)" $(PYTEST) parity_tests
	$(PYTEST) tests epo_jax

# Craftax asks for pygame, which only its keyboard play needs, and which has no wheel.
test-slow: .venv/.test .venv/.box2d
	$(BIN)/python -m pip install --quiet --no-deps 'craftax>=1.6,<2' imageio
	$(PYTEST) -m slow tests
	$(PYTEST) parity_tests

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test .venv/.lint: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	touch $@

# Box2D has no wheel for this Python, and its build does not ask for the swig that it needs.
.venv/.box2d: .venv/.swig
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pip install --quiet --no-build-isolation box2d-py
	touch $@

.venv/.swig: | $(BIN)/python
	$(BIN)/python -m pip install --quiet swig setuptools
	touch $@
