# Each target makes the virtual environment that it needs.
PYTHON ?= python3

.PHONY: demo test test-slow test-bounds test-install test-vision test-no-torch lint docs bench bench-images

demo: .venv-demo/.installed
	.venv-demo/bin/packhorse demo

test: .venv/.installed
	.venv/bin/pytest -q -n 3 -m "not slow and not processes"

test-slow: .venv/.slow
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

lint: .venv/.lint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# The source is read and not imported, so this needs neither Packhorse nor torch.
# The pages are copied with the files that they link to, so that links work as in the repository.
docs: .venv-docs/.installed
	rm -rf build/pages && mkdir -p build/pages
	cp -R README.md CHANGELOG.md LICENSE docs examples build/pages
	.venv-docs/bin/zensical build --clean --strict
	.venv-docs/bin/python .ci/check_reference.py

# LitData brings a torchvision that does not load beside this torch, and does not need it.
bench: .venv-bench/.installed
	.venv-bench/bin/python -m pip uninstall --quiet --yes torchvision
	.venv-bench/bin/python -m benchmarks $(ARGS)

bench-images: .venv-vision/.installed
	.venv-vision/bin/python -m pip install --quiet spdl
	.venv-vision/bin/python -m benchmarks images $(ARGS)

.venv-demo/.installed: PACKAGES = --editable .
.venv/.installed: PACKAGES = --editable . --group test
.venv-no-torch/.installed: PACKAGES = --editable . --group no-torch
.venv-vision/.installed: PACKAGES = --editable . --group vision
.venv-bench/.installed: PACKAGES = --editable . --group peers
.venv-docs/.installed: PACKAGES = --group docs
%/.installed: pyproject.toml Makefile
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet "pip>=25.1"
	$*/bin/python -m pip install --quiet $(PACKAGES)
	touch $@

# These add a group to the tests' environment, and do so again whenever that is installed again.
.venv/.slow .venv/.lint: .venv/.%: .venv/.installed
	.venv/bin/python -m pip install --quiet --editable . --group test --group $*
	touch $@
