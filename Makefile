PYTHON ?= python3
MINUTES ?= 10
ARCH ?= 90
VENV := .venv
BIN := $(VENV)/bin
OLDEST := .venvs/oldest
NEWEST := .venvs/newest
TRITONS := .venvs/triton-oldest/triton .venvs/triton-newest/triton
LAYOUTS := tests/compiled/test_dot_layouts.py
PYTEST := -m pytest -n auto --maxprocesses 8 --dist worksteal -q

.PHONY: run test test-slow test-slow-core test-compiled test-layouts test-compiled-core
.PHONY: test-tritons test-transformers test-oldest test-newest test-installs
.PHONY: test-architectures other-versions campaign lint bench clean

run: $(VENV)/installed
	$(BIN)/fastattn compare --dtype bfloat16 --autocast --unpad --fused-loss

test: $(VENV)/installed
	$(BIN)/python $(PYTEST) -m "not slow"

# The rest: compiling for each GPU, torch.compile, pretrained models and the benchmarks' rehearsal.
test-slow: $(VENV)/installed
	$(BIN)/python $(PYTEST) tests -m slow $(ONLY)

# CI's share. It leaves out the benchmark scripts, and compiles for two GPUs of the four.
test-slow-core:
	GPUS="80 90" $(MAKE) test-slow ONLY="--ignore tests/benchmarks --durations 20"

# The kernels' PTX for one GPU, run on the CPU. TRITON=oldest takes Triton 3.6.0.
test-compiled: $(VENV)/installed $(TRITON:%=.venvs/triton-%/triton)
	PTX_ARCH=$(ARCH) PYTHONPATH=$(addprefix .venvs/triton-,$(TRITON)) \
		$(BIN)/python $(PYTEST) tests/compiled --ignore $(LAYOUTS)

# Every tile setting's dot layouts, on four architectures and three Tritons.
test-layouts: $(VENV)/installed $(TRITONS)
	for triton in "" $(dir $(TRITONS)); do \
		PTX_ARCH=80 PYTHONPATH=$$triton $(BIN)/python $(PYTEST) $(LAYOUTS) $(ONLY) || exit; \
	done

# CI's share of those two.
test-compiled-core: $(VENV)/installed
	PTX_ARCH=80 $(BIN)/python $(PYTEST) tests/compiled --ignore $(LAYOUTS) -m core
	PTX_ARCH=90 $(BIN)/python $(PYTEST) tests/compiled --ignore $(LAYOUTS) -m core
	$(MAKE) test-layouts ONLY="-m core"

# The `portable` tests, with each end of the supported Triton range ahead of the pinned one.
test-tritons: $(VENV)/installed $(TRITONS)
	PYTHONPATH=.venvs/triton-oldest $(BIN)/python $(PYTEST) -m portable
	PYTHONPATH=.venvs/triton-newest $(BIN)/python $(PYTEST) -m portable

# The transformers integration on the oldest version that it supports. `ONLY=` adds its slow tests.
test-transformers: ONLY = and not slow
test-transformers: $(VENV)/installed .venvs/transformers-oldest/transformers
	PYTHONPATH=.venvs/transformers-oldest $(BIN)/python $(PYTEST) -p no:huggingface_hub \
		tests/integrations tests/architectures tests/cases/test_transformers_*.py \
		-m "not download $(ONLY)" -k "not register"

# All of transformers' architectures against stock, on its oldest version and on the pinned one.
test-architectures: $(VENV)/installed .venvs/transformers-oldest/transformers
	ALL_ARCHITECTURES=1 $(BIN)/python $(PYTEST) tests/architectures
	ALL_ARCHITECTURES=1 PYTHONPATH=.venvs/transformers-oldest $(BIN)/python $(PYTEST) \
		-p no:huggingface_hub tests/architectures

# Every test on torch 2.11 and its Triton 3.6. The environment takes several GB.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python $(PYTEST)

# The `portable` tests on the newest torch and its Triton, or with `ONLY=` every test. As large.
test-newest: ONLY = -m portable
test-newest: $(NEWEST)/installed
	$(NEWEST)/bin/python $(PYTEST) $(ONLY)

# The last commit as a wheel, an sdist and a git URL, each in an environment of its own.
test-installs: $(VENV)/installed
	$(BIN)/python -m pytest -q tests/installs

# Every operation's properties, on fresh seeds.
campaign: $(VENV)/installed
	$(BIN)/python -m tests.properties.campaign --minutes $(MINUTES)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# A benchmark that fails is in the report, and then fails the target.
bench: $(VENV)/installed
	mkdir -p out && rm -f out/run.json
	$(BIN)/python -m pytest benchmarks --results=out/run.json; status=$$?; \
	$(BIN)/python benchmarks/summary.py out/run.json && \
	$(BIN)/python -m benchmarks.report out/run.json out && exit $$status

clean:
	rm -rf $(VENV) .venvs build dist *.egg-info

other-versions: $(TRITONS) .venvs/transformers-oldest/transformers

# Every build of torch but the CPU's brings a Triton, which pip must not overwrite.
$(VENV)/installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python -c 'import triton' 2>/dev/null || \
		$(BIN)/pip install --quiet --constraint constraints.txt triton
	touch $@

$(OLDEST)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet torch==2.11.0 --editable '.[dev]'
	touch $@

$(NEWEST)/installed: pyproject.toml setup.py
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade torch --editable '.[dev]'
	touch $@

.venvs/triton-oldest/triton: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --target $(@D) triton==3.6.0

.venvs/triton-newest/triton: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --target $(@D) triton

.venvs/transformers-oldest/transformers: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) transformers==5.17.0 \
		'huggingface_hub<2' httpx httpcore certifi
