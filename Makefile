PYTHON ?= python$(shell cat .python-version)
# The release that the tests run on. To choose a build: make demo TORCH="torch --index-url ..."
TORCH ?= torch==2.16.0
BIN := .venv/bin

TESTS := not slow
# Keeps glibc from returning each freed tensor's pages to the kernel.
ALLOCATOR := MALLOC_TRIM_THRESHOLD_=2000000000 MALLOC_MMAP_THRESHOLD_=1000000000

.PHONY: demo test test-all

demo: .venv/installed
	$(BIN)/calibnet demo

test: .venv/installed
	$(BIN)/pip install --quiet --editable ".[test]"
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(ALLOCATOR) OMP_NUM_THREADS=1 $(BIN)/pytest -m "$(TESTS)" \
		--numprocesses auto --maxprocesses 4 --dist worksteal

test-all: TESTS :=
test-all: test

.venv/installed: pyproject.toml hatch_build.py .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install $(TORCH)
	$(BIN)/pip install --editable .
	touch $@
