# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test test-bounds test-install lint bench

demo: .venv-demo/.installed
	.venv-demo/bin/packhorse demo

test: .venv/.installed
	.venv/bin/pytest -q -n 2

# Kernels check no array bounds, so the tests that reach them run once more with the checks on.
test-bounds: .venv/.installed
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(CURDIR)/.venv/checked-kernels .venv/bin/pytest -q -n 2 \
		tests/plan tests/sources tests/store/test_store.py tests/text tests/collate tests/testing

test-install:
	PYTHON=$(PYTHON) .ci/install-check

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv/.installed: GROUPS = --group test --group lint
.venv-bench/.installed: GROUPS = --group peers
%/.installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet "pip>=25.1"
	$*/bin/python -m pip install --quiet --editable . $(GROUPS)
	touch $@
