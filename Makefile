# Each target makes the virtual environment that it needs. To use one that exists: make test ENV=/path/to/venv
PYTHON ?= python3
JOBS ?= 2

ifeq ($(origin ENV),command line)
DEV := $(ENV)
DEMO := $(ENV)
else
DEV := .venv/dev
DEMO := .venv/demo
DEV_READY := $(DEV)/ready
DEMO_READY := $(DEMO)/ready
endif

# The workers are the parallelism: threads inside each would only compete.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(DEV)/bin/pytest

.PHONY: demo test lint types layers pytest test-slow fuzz fuzz-torch opinfo architectures bench wheel clean

demo: $(DEMO_READY)
	mkdir -p build
	$(DEMO)/bin/ranvier compile examples/digits/model.pb --output build/digits.rvr
	$(DEMO)/bin/ranvier inspect build/digits.rvr
	$(DEMO)/bin/ranvier run build/digits.rvr --inputs examples/digits/inputs.npz --outputs build/digits.npz
	$(DEMO)/bin/ranvier check examples/digits/model.pb --inputs examples/digits/inputs.npz
	$(DEMO)/bin/python examples/digits/classify.py build/digits.rvr
	$(DEMO)/bin/ranvier profile build/digits.rvr

# The checks run beside the tests, since each of them can use only one core.
test: $(DEV_READY)
	$(MAKE) --no-print-directory --jobs=2 --output-sync=target pytest lint layers types

lint: $(DEV_READY)
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check

types: $(DEV_READY)
	$(DEV)/bin/mypy

layers: $(DEV_READY)
	$(DEV)/bin/lint-imports

pytest: $(DEV_READY)
	$(PYTEST) -q -n $(JOBS) --dist worksteal

test-slow: $(DEV_READY)
	$(DEV)/bin/pytest -m slow

fuzz: $(DEV_READY)
	$(DEV)/bin/python -m tests.fuzz $(ARGS)

fuzz-torch: $(DEV_READY)
	$(DEV)/bin/python -m tests.torch_fuzz $(ARGS)

opinfo: $(DEV_READY)
	$(DEV)/bin/python -m tests.pytorch.opinfo $(ARGS)

architectures: $(DEV_READY)
	$(DEV)/bin/python -m tests.architectures $(ARGS)

bench: $(DEV_READY)
	for script in benchmarks/[a-z]*.py; do $(DEV)/bin/python $$script || exit 1; done

wheel: $(DEV_READY)
	$(DEV)/bin/python -m build --wheel

clean:
	rm -rf .venv build dist

.venv/demo/ready: EXTRAS := jax
.venv/dev/ready: EXTRAS := dev
.venv/%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check --no-compile --editable '.[$(EXTRAS)]'
	@# Unlike pip, this uses every core. A few of the files that packages ship are for a later Python.
	$(@D)/bin/python -m compileall -qq -j0 $(@D)/lib || true
	touch $@
