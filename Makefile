PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One thread a process: the test processes already fill the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 3 --dist worksteal

.PHONY: demo test quick guides lint gpu

demo: $(VENV)/.requirements
	$(BIN)/torchrun main.py --cfg configs/vit_naflex.yaml

test: $(VENV)/.requirements-dev
	$(PYTEST) --ignore tests/guides

# Skips each test that trains, saves logits, traces a model or starts a process.
quick: $(VENV)/.requirements-dev
	$(PYTEST) --ignore tests/guides --quick -rfE

# Runs every command and snippet of the README and the guides.
guides: $(VENV)/.requirements-dev
	$(PYTEST) tests/guides

# The GPU tests and training speed against timm, in output/gpu_report.txt. PHOTOS may name class folders of JPEGs.
gpu: $(VENV)/.requirements-dev
	$(BIN)/python benchmarks/gpu_report.py $(if $(PHOTOS),"$(PHOTOS)")

lint: $(VENV)/.requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.%: %.txt requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r $<
	touch $@
