VENV ?= .venv
PYTHON ?= python3
RECIPE ?= ming
BIN := $(VENV)/bin
SCRIPT := $(wildcard train_$(RECIPE).py train_$(RECIPE)_fsdp.py)

# A GPU node may have no network, so its targets never run pip. They take PYTHON if you give it, else the
# environment if there is one, else python3. What that interpreter lacks comes from the folder WHEELS.
WHEELS ?= wheels
NODE_VERSION ?= 3.12
NODE_MACHINE ?= x86_64
NODE_PYTHON := $(if $(filter file,$(origin PYTHON)),$(firstword $(wildcard $(BIN)/python) $(PYTHON)),$(PYTHON))
UNPACKED ?= build/unpacked-wheels
ON_NODE := PYTHONPATH=$(abspath $(UNPACKED))$${PYTHONPATH:+:$$PYTHONPATH} $(NODE_PYTHON)

.PHONY: setup demo test test-ci test-all test-cuda-rehearsal test-gpu test-oldest test-newest test-tokenizers
.PHONY: quick lint constraints wheels unpack-wheels gpu-report

setup: $(VENV)/.installed-requirements

demo: setup
	@test -n "$(SCRIPT)" || { echo "No recipe '$(RECIPE)'. The scripts are: $(wildcard train_*.py)"; exit 2; }
	$(BIN)/python $(SCRIPT) --demo --save runs/demo-$(RECIPE) $(ARGS)

test: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pytest -n 2 -m "not ci and not long" --durations 10 $(ARGS)

test-ci: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pytest -n 2 -m "ci and not long" --durations 10 $(ARGS)

test-all: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

# One mode for each family, as in CI. ARGS="-m cuda_rehearsal" runs every mode.
test-cuda-rehearsal: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pytest -n 2 -m "cuda_rehearsal and not long" tests/cuda_rehearsal $(ARGS)

test-gpu: unpack-wheels
	$(ON_NODE) -m pytest -n 5 -m accelerator tests/test_accelerator.py tests/ming/test_family_kernels.py $(ARGS)

gpu-report: unpack-wheels
	$(ON_NODE) -m benchmarks.gpu_report $(ARGS)

unpack-wheels:
	$(ON_NODE) -m benchmarks.unpack_wheels $(WHEELS) $(UNPACKED)

# docopt, which num2words needs, is published only as source.
wheels:
	$(NODE_PYTHON) -m pip download --no-deps --only-binary :all: --dest $(WHEELS) -r benchmarks/wheels.txt \
		--python-version $(NODE_VERSION) $(foreach glibc,2014 _2_17 _2_24 _2_28,--platform manylinux$(glibc)_$(NODE_MACHINE))
	$(NODE_PYTHON) -m pip wheel --no-deps --wheel-dir $(WHEELS) docopt

# Two more environments, each built anew: the oldest packages that requirements.txt allows, and the newest of all.
# A Python is a version, which uv finds or downloads, or the path of an interpreter.
PYTHON_oldest ?= 3.11
PYTHON_newest ?= 3.13
PACKAGES_oldest := torch==2.11.0 transformers==5.17.0 peft==0.19.0 av==18.0.0
PACKAGES_newest := --upgrade

test-oldest test-newest: test-%: $(VENV)/.installed-requirements-dev
	$(BIN)/uv venv --quiet --clear --python $(PYTHON_$*) $(VENV)/$*-environment
	$(BIN)/uv pip install --quiet --python $(VENV)/$*-environment -r requirements.txt $(PACKAGES_$*) \
		pytest pytest-xdist hypothesis datasets torchao
	$(VENV)/$*-environment/bin/python -m pytest -n 2 -m "every_version and not long" $(ARGS)

# Exported tokenizers must load in these releases of transformers. OneGen pins the first and VideoAlign the second.
# Each lies in a folder of its own, without torch. The first has no wheels for Python 3.13 or newer.
READERS := $(addprefix $(VENV)/readers/,4.43.0 4.45.2 4.57.6 5.17.0)

test-tokenizers: $(addsuffix /transformers,$(READERS))
	TOKENIZER_READERS="$(abspath $(READERS))" \
		$(BIN)/python -m pytest -m "not long" tests/exports/test_tokenizers.py $(ARGS)

quick: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pytest -n 2 -m "not ci and not long" tests/common tests/*/test_reference.py $(ARGS)

lint: $(VENV)/.installed-requirements-dev
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy

# One version of each package that serves Python 3.11 to 3.13. To move one: ARGS="--upgrade-package torch"
constraints: $(VENV)/.installed-requirements-dev
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --fork-strategy fewest --no-annotate \
		--custom-compile-command "make constraints" --output-file constraints.txt requirements-dev.txt $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: %.txt requirements.txt constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -r $< -c constraints.txt
	touch $@

$(VENV)/readers/%/transformers: | $(VENV)/.installed-requirements-dev
	$(BIN)/python -m pip install --quiet --no-compile --no-warn-conflicts --upgrade --target $(@D) transformers==$*
