# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test test-slow test-bounds test-install test-vision test-no-torch lint bench bench-images

demo: .venv-demo/.installed
	.venv-demo/bin/packhorse demo

test: .venv/.installed
	.venv/bin/pytest -q -n 3 -m "not slow and not processes"

test-slow: .venv/.installed
	.venv/bin/pytest -q -n 3 --dist loadgroup -m "slow or processes"

# Kernels check no array bounds, so the tests that reach them run once more with the checks on.
test-bounds: .venv/.installed
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(CURDIR)/.venv/checked-kernels .venv/bin/pytest -q -n 2 -m "not slow" \
		tests/plan tests/sources tests/formats tests/store/test_store.py tests/text tests/collate tests/api tests/streams/test_mix.py \
		tests/cleaning tests/media/test_crops.py tests/auditing/test_audit.py tests/testing tests/chat/test_batches.py tests/scans/test_formats.py tests/scans/test_slices.py

# torchvision needs another build of torch than the other tests use.
test-vision: .venv-vision/.installed
	.venv-vision/bin/python -c "import torchvision.transforms.v2"
	.venv-vision/bin/pytest -q tests/vision

# With the newest Python that is at hand: make test-no-torch PYTHON=python3.14
test-no-torch: .venv-no-torch/.installed
	.venv-no-torch/bin/pytest -q -n 3 -m "not slow" -p without_torch tests --ignore tests/integrations --ignore tests/vision

test-install:
	PYTHON=$(PYTHON) .ci/install-check

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# LitData brings a torchvision that does not load beside this torch, and does not need it.
bench: .venv-bench/.installed
	.venv-bench/bin/python -m pip uninstall --quiet --yes torchvision
	.venv-bench/bin/python -m benchmarks $(ARGS)

bench-images: .venv-vision/.installed
	.venv-vision/bin/python -m pip install --quiet spdl
	.venv-vision/bin/python -m benchmarks images $(ARGS)

.venv/.installed: GROUPS = --group test --group lint
.venv-no-torch/.installed: GROUPS = --group no-torch
.venv-vision/.installed: GROUPS = --group vision
.venv-bench/.installed: GROUPS = --group peers
%/.installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet "pip>=25.1"
	$*/bin/python -m pip install --quiet --editable . $(GROUPS)
	touch $@
