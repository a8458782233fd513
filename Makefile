PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

demo: $(VENV)/.requirements
	$(BIN)/torchrun main.py --cfg configs/vit_naflex.yaml

test: $(VENV)/.requirements-dev
	$(BIN)/python -m pytest -n 2

lint: $(VENV)/.requirements-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/.%: %.txt requirements.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r $<
	touch $@
