PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu

demo: $(VENV)/.requirements
	$(BIN)/torchrun main.py --cfg configs/vit_naflex.yaml

test: $(VENV)/.requirements-dev
	$(BIN)/python -m pytest -n 3 --dist worksteal

# The GPU tests, then training speed against timm. PHOTOS is a folder of class folders of JPEGs.
gpu: $(VENV)/.requirements-dev
	$(if $(PHOTOS),,$(error Pass PHOTOS=FOLDER))
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python benchmarks/training.py "$(PHOTOS)"

lint: $(VENV)/.requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.%: %.txt requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r $<
	touch $@
