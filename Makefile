# Every target does its own set-up, in .venv. `make run EXTRAS=cuda13` adds GPU support.
PYTHON ?= python3
JOB ?= digits
EXTRAS ?=
BIN := .venv/bin
RUN_READY := .venv/.ready-run-$(EXTRAS)
DEV_READY := .venv/.ready-dev-$(EXTRAS)
comma := ,

.PHONY: run test test-slow lint

run: $(RUN_READY)
	$(BIN)/ps-launch $(JOB) $(ARGS)

# The tests start hundreds of processes. With PYTHONDONTWRITEBYTECODE set, each would compile the source again.
test: $(DEV_READY)
	$(BIN)/python -m compileall -q common deploy pscluster psserver worker
	$(BIN)/pytest -n 3 $(ARGS)

test-slow: $(DEV_READY)
	$(BIN)/pytest -m slow $(ARGS)

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pscluster needs Python 3.11 or newer; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(RUN_READY): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	@touch $@

$(DEV_READY): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]'
	@touch $@
