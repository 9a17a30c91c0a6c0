PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test soak lint bench latency clean

run: $(INSTALLED)
	$(BIN)/sideloop chat $(MODEL)

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS)

soak: $(INSTALLED)
	$(BIN)/python tests/chaos.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# llama.cpp is built from source, so that it uses this machine's instructions. That takes about five minutes.
bench: $(INSTALLED)
	$(BIN)/python -m pip install -c constraints.txt --no-binary llama-cpp-python -e ".[bench]"
	$(BIN)/python benchmarks/compare.py $(ARGS)

latency: $(INSTALLED)
	$(BIN)/python benchmarks/latency.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@

clean:
	rm -rf $(VENV) dist
