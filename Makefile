# Every target does its own set-up, in .venv. `make run EXTRAS=cuda13` adds GPU support.
PYTHON ?= python3
JOB ?= digits
EXTRAS ?=
BIN := .venv/bin
RUN_READY := .venv/.ready-run-$(EXTRAS)
DEV_READY := .venv/.ready-dev-$(EXTRAS)
DOCS_READY := .venv/.ready-docs
# The manual's pages, and the files that they link to.
PAGES := README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples configs/data/README.md deploy/slurm/train.sbatch
comma := ,

# Modules are compiled once, on first use: pip would take a minute over all of PyTorch's, and with this variable
# set each of the tests' hundreds of processes would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test compiled test-slow lint docs

run: $(RUN_READY)
	$(BIN)/ps-launch $(JOB) $(ARGS)

test: compiled
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

# Bytecode and kernels, which each of pytest's processes would otherwise compile at the same time.
compiled: $(DEV_READY)
	@test -e .venv/.compiled || { $(BIN)/pytest --collect-only --quiet >/dev/null; touch .venv/.compiled; }

test-slow: $(DEV_READY)
	$(BIN)/pytest -m slow $(ARGS)

lint: $(DEV_READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# A broken link or anchor fails the build.
docs: $(DOCS_READY)
	@rm -rf build/pages; mkdir -p $(addprefix build/pages/,$(dir $(PAGES)))
	@for page in $(PAGES); do ln -sr $$page build/pages/$$page; done
	$(BIN)/python -m mkdocs build
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory build/manual"

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "pscluster needs Python 3.11 or newer; try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(RUN_READY): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.$(if $(EXTRAS),[$(EXTRAS)])'
	@touch $@

$(DEV_READY): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev$(if $(EXTRAS),$(comma)$(EXTRAS))]'
	@touch $@

$(DOCS_READY): pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[docs]'
	@touch $@
