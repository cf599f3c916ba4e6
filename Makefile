VENV ?= .venv
PYTHON ?= python3
RECIPE ?= ming
BIN := $(VENV)/bin
SCRIPT := $(wildcard train_$(RECIPE).py train_$(RECIPE)_fsdp.py)

.PHONY: setup demo test test-all test-gpu test-oldest quick lint

setup: $(VENV)/.installed-requirements

demo: setup
	@test -n "$(SCRIPT)" || { echo "No recipe '$(RECIPE)'. The scripts are: $(wildcard train_*.py)"; exit 2; }
	$(BIN)/python $(SCRIPT) --demo --save runs/demo-$(RECIPE) $(ARGS)

test: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pytest -n 2 -m "not long" $(ARGS)

test-all: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-gpu: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pytest -n 5 -m accelerator $(ARGS)

# The oldest transformers that we support lies apart, ahead of the environment's own on the path.
# The pytest plugins of the packages that it hides would not load.
test-oldest: $(VENV)/oldest/transformers
	PYTHONPATH=$(abspath $(VENV)/oldest) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/python -m pytest -p xdist -n 2 -m "not slow and not long" tests/*/test_reference.py $(ARGS)

quick: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pytest -n 2 -m "not slow and not long" tests/common tests/*/test_reference.py $(ARGS)

lint: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: %.txt requirements.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $<
	touch $@

$(VENV)/oldest/transformers: | $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pip install --upgrade --target $(@D) transformers==5.17.0
