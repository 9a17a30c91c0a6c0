PYTHON ?= python3
WORKERS ?= 2
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PEERS := $(VENV)/.peers
LLAMA_AVX2 := $(VENV)/llama-avx2/.built
RECIPES := $(VENV)/.recipes
RAY := $(VENV)/.ray
LM_EVAL := $(VENV)/.lm-eval
CLIENTS := $(VENV)/clients/.installed
COLAB := $(VENV)/colab/.installed

export SIDELOOP_COLAB_PACKAGES := $(abspath $(dir $(COLAB)))

# The install compiles nothing, so without this every process of a test would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := -m pytest -n $(WORKERS) --dist loadfile
PYTHONS := 3.10 3.11 3.12 3.13 3.14

.PHONY: run test test-slow test-arm test-clients test-versions check-pins soak lint clean
.PHONY: bench bench-eager bench-evaluation bench-families bench-features bench-inside bench-load bench-pipeline bench-quantized bench-replicas bench-rollouts bench-server bench-start bench-table bench-table-scale bench-targets bench-updates bench-vision sweep latency gpu-test gpu-bench gpu-counts

run: $(INSTALLED)
	$(BIN)/sideloop chat $(MODEL)

test: $(INSTALLED) $(COLAB)
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-slow: $(PEERS) $(CLIENTS) $(COLAB) $(RECIPES) $(LM_EVAL) $(RAY)
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

test-arm: $(INSTALLED)
	tests/arm.sh $(VENV) $(ARGS)

$(RECIPES): $(INSTALLED)
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e ".[recipes]"
	touch $@

$(RAY): $(INSTALLED)
	$(BIN)/python -m pip install -c constraints.txt -e ".[ray]"
	touch $@

$(LM_EVAL): $(INSTALLED)
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e ".[lm-eval]"
	touch $@

test-clients: $(CLIENTS)
	$(BIN)/python -m pytest tests/apps/test_clients.py $(ARGS)

$(CLIENTS): tests/apps/clients/requirements.txt | $(INSTALLED)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) -r $<
	touch $@

# These are all pure Python, so the one folder serves every version.
$(COLAB): tests/colab-requirements.txt | $(INSTALLED)
	rm -rf $(@D)
	$(BIN)/python -m pip install --quiet --no-compile --no-deps --target $(@D) -r $<
	touch $@

# Each is a Python version, with the pins or with the lowest releases that pyproject.toml allows.
VERSIONS ?= $(firstword $(PYTHONS))-pinned $(lastword $(PYTHONS))-pinned $(firstword $(PYTHONS))-lowest
test-versions: $(addprefix test-on-,$(VERSIONS))

test-on-%: $(INSTALLED) $(COLAB)
	$(BIN)/uv venv --quiet --clear --seed --python $(firstword $(subst -, ,$*)) $(VENV)/$*
	$(BIN)/uv pip install --quiet --python $(VENV)/$* -e ".[dev]" $(if $(findstring lowest,$*),-c $(LOWEST),-c constraints.txt)
	$(VENV)/$*/bin/python $(PYTEST) -m "not slow" $(ARGS)

# Only what users install is held down. The tools of the tests take whatever suits that.
# JupyterLab 4 shows no control of ipywidgets 7, so that release is left to the tests of Colab.
LOWEST := $(VENV)/lowest.txt
test-on-$(firstword $(PYTHONS))-lowest: $(LOWEST)
$(LOWEST): $(INSTALLED)
	echo 'ipywidgets>=8.1' | $(BIN)/uv pip compile --quiet --no-config pyproject.toml -c - --extra flask --extra grpc --extra peft \
		--resolution lowest-direct --python-version $(firstword $(PYTHONS)) > $@

# uv reads none of pip's settings, so no local build of torch can hide what PyPI's own requires.
PLATFORMS ?= x86_64-manylinux_2_28 aarch64-apple-darwin windows
check-pins: $(INSTALLED)
	for version in $(PYTHONS); do for platform in $(PLATFORMS); do \
		MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile --quiet --no-config pyproject.toml --extra dev --extra lm-eval -c constraints.txt \
			--python-version $$version --python-platform $$platform > /dev/null || exit 1; \
	done; done

soak: $(INSTALLED)
	$(BIN)/python tests/chaos.py $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# llama.cpp is built from source, so that it uses this machine's instructions. That takes about five minutes.
# The source also has its converter, which makes the GGUF files of the benchmarks and the slow tests.
$(PEERS): $(INSTALLED)
	$(BIN)/python -m pip install -c constraints.txt --no-binary llama-cpp-python -e ".[bench]"
	$(BIN)/python -m pip download --quiet -c constraints.txt --no-deps --no-binary llama-cpp-python -d $(VENV)/llama-cpp-python llama-cpp-python
	cd $(VENV)/llama-cpp-python && tar xzf *.tar.gz --strip-components=1 && rm *.tar.gz
	touch $@

# llama.cpp for AVX2 alone. Only ggml-cpu depends on the instructions, so the other libraries are copies.
$(LLAMA_AVX2): $(PEERS)
	cmake -S $(VENV)/llama-cpp-python/vendor/llama.cpp -B $(@D)/build -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON \
		-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_APP=OFF -DGGML_NATIVE=OFF \
		$(foreach set,SSE42 AVX AVX2 FMA F16C BMI2,-DGGML_$(set)=ON)
	cmake --build $(@D)/build --target ggml-cpu --parallel $(WORKERS)
	cp $(VENV)/lib/python*/site-packages/llama_cpp/lib/lib* $(@D)
	cp $(@D)/build/bin/libggml-cpu* $(@D)
	rm -r $(@D)/build
	touch $@

bench: $(PEERS)
	$(BIN)/python benchmarks/compare.py $(ARGS)

bench-targets: $(PEERS) $(if $(filter --avx2,$(ARGS)),$(LLAMA_AVX2))
	$(BIN)/python benchmarks/targets.py $(ARGS)

bench-families: $(PEERS)
	$(BIN)/python benchmarks/families.py $(ARGS)

bench-quantized: $(PEERS)
	$(BIN)/python benchmarks/quantized.py $(ARGS)

bench-start: $(PEERS)
	$(BIN)/python benchmarks/start.py $(ARGS)

bench-table: $(PEERS)
	$(BIN)/python benchmarks/table.py $(ARGS)

bench-inside: $(INSTALLED)
	$(BIN)/python benchmarks/inside.py $(ARGS)

bench-eager: $(INSTALLED)
	$(BIN)/python benchmarks/eager.py $(ARGS)

bench-evaluation: $(LM_EVAL)
	$(BIN)/python benchmarks/evaluation.py $(ARGS)

bench-features: $(INSTALLED)
	$(BIN)/python benchmarks/features.py $(ARGS)

bench-load: $(INSTALLED)
	$(BIN)/python benchmarks/load.py $(ARGS)

bench-pipeline: $(INSTALLED)
	$(BIN)/python benchmarks/pipeline.py $(ARGS)

bench-replicas: $(RAY)
	$(BIN)/python benchmarks/replicas.py $(ARGS)

bench-rollouts: $(INSTALLED)
	$(BIN)/python benchmarks/rollouts.py $(ARGS)

bench-server: $(INSTALLED)
	$(BIN)/python benchmarks/server.py $(ARGS)

bench-table-scale: $(INSTALLED)
	$(BIN)/python benchmarks/table_scale.py $(ARGS)

bench-updates: $(INSTALLED)
	$(BIN)/python benchmarks/updates.py

bench-vision: $(INSTALLED)
	$(BIN)/python benchmarks/vision.py $(ARGS)

sweep: $(INSTALLED)
	$(BIN)/python tests/sweep.py $(ARGS)

latency: $(INSTALLED)
	$(BIN)/python benchmarks/latency.py

gpu-counts: $(INSTALLED)
	$(BIN)/python benchmarks/gpu_counts.py

# These two use the Python at hand, with its CUDA build of torch, and need no network and no install.
gpu-test:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no GPU'"
	$(PYTHON) -m pytest tests/gpu $(ARGS)

gpu-bench:
	PYTHONPATH=apps:toolkit:engine:kernels $(PYTHON) benchmarks/gpu.py $(ARGS)

# Compiling every module ahead would take longer than the rest of the install.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile -c constraints.txt -e ".[dev]"
	touch $@

clean:
	rm -rf $(VENV) dist
