PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --editable
SOURCES := pyproject.toml constraints.txt $(wildcard src/headway/kernels/*.[ch])
BENCHMARKS ?= embeddings flood shares capacity decisions lanes rerank generic generation streams \
	speech buckets overload neighbors telemetry bulk simulator planning upstreams near_misses \
	pools fleet quantized busy_host everything soak

.PHONY: serve demo test faults lint bench

# make serve ARGS="--config headway.toml"
# make serve EXTRAS=speech ARGS="rhasspy/piper-voices:en_US-ljspeech-medium"
serve: $(VENV)/.serve$(EXTRAS)
	@exec $(BIN)/headway serve $(ARGS)

demo: $(VENV)/.servespeech
	@exec $(BIN)/python -m examples.everything $(ARGS)

# Two files at a time: each gets a thread, and no idle one may spin. Servers start from bytecode.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= \
		$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# The suite's sweep of faults in batch jobs, with more seeds.
faults: $(VENV)/.dev
	FAULT_SEEDS=5000 $(BIN)/pytest tests/test_batch_faults.py --timeout 0 -k seeded

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Headway needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(sort $(VENV)/.serve$(EXTRAS) $(VENV)/.servespeech): $(VENV)/.serve%: $(SOURCES) | $(BIN)/python
	$(INSTALL) '.$(if $*,[$*])'
	@touch $@

$(VENV)/.dev: $(SOURCES) | $(BIN)/python
	$(INSTALL) '.[dev]' --no-compile
	@touch $@ $(addprefix $(VENV)/.serve,speech cluster compressed all) $(VENV)/.serve
