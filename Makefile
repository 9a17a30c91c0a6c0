PYTHON ?= python3
WORKERS ?= 2
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: run test soak lint bench bench-eager bench-features bench-pipeline bench-server bench-vision sweep latency gpu-test gpu-bench clean

run: $(INSTALLED)
	$(BIN)/sideloop chat $(MODEL)

test: $(INSTALLED)
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile $(ARGS)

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

bench-eager: $(INSTALLED)
	$(BIN)/python benchmarks/eager.py $(ARGS)

bench-features: $(INSTALLED)
	$(BIN)/python benchmarks/features.py $(ARGS)

bench-pipeline: $(INSTALLED)
	$(BIN)/python benchmarks/pipeline.py $(ARGS)

bench-server: $(INSTALLED)
	$(BIN)/python benchmarks/server.py $(ARGS)

bench-vision: $(INSTALLED)
	$(BIN)/python benchmarks/vision.py $(ARGS)

sweep: $(INSTALLED)
	$(BIN)/python tests/sweep.py $(ARGS)

latency: $(INSTALLED)
	$(BIN)/python benchmarks/latency.py

# These two use the Python at hand, with its CUDA build of torch, and need no network and no install.
gpu-test:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(PYTHON) -m pytest tests/gpu $(ARGS)

gpu-bench:
	PYTHONPATH=toolkit:engine:kernels $(PYTHON) benchmarks/gpu.py $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -c constraints.txt -e ".[dev]"
	touch $@

clean:
	rm -rf $(VENV) dist
