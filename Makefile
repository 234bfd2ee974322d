# vLLM 0.36 needs Python 3.11 or later; the package itself needs 3.10.
PYTHON ?= python3
SGLANG ?= 1.0.1
OLDER_SGLANG ?= 0.5.11 0.5.14 0.5.17 0.5.20 0.5.23
OLDER_VLLM ?= 0.26.0 0.28.0 0.30.0 0.32.0 0.34.0 0.35.0
# TORCH-TRITON pairs, besides the one in .venv.
STACKS ?= 2.9.1-3.6.0 2.14.0-3.7.1 2.16.0-3.9.0

BIN := .venv/bin
SGLANG_BIN := .venv-sglang/bin
STACK_ENVIRONMENTS := $(STACKS:%=.venv-stack-%/.requirements)
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
SGLANG_INSTALL := $(SGLANG_BIN)/uv pip install --quiet --python $(SGLANG_BIN)/python
SOURCES := pyproject.toml $(shell find rocm_moe_plugin -type d -not -name __pycache__ -o -name '*.py')
PYTEST := pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder --durations 5
KERNEL_TESTS := $(addprefix tests/,kernels formats topk gemm experts block norm_quant amd \
    test_api_edges.py)

QUICK_TESTS := $(addprefix tests/,runtime planning models aiter_tables measure/tune norm_quant \
    measure/race/test_race.py gemm/linear/test_choose.py test_settings.py test_structure.py)

# Without cached bytecode, each engine process takes a minute longer to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint environments test test-quick test-slow test-sglang test-stacks test-older-vllm \
    test-older-sglang test-trained test-jax

demo: .venv/.plugin
	$(BIN)/python -m examples.demo

lint: .venv/.requirements
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: .venv/.plugin
	$(BIN)/$(PYTEST) -m "not engine and not slow" $(ARGS)

# The rules, the race and the files: little that runs a kernel, and no engine.
test-quick: .venv/.plugin
	$(BIN)/$(PYTEST) -m "not slow" $(QUICK_TESTS) $(ARGS)

# What `test` leaves out: whole vLLM engines, and the builds for gfx90a and Radeons.
test-slow: .venv/.plugin
	$(BIN)/$(PYTEST) -m "engine or slow" $(ARGS)

# ARGS='-m "not slow"' starts fewer servers.
test-sglang: .venv-sglang/.plugin
	$(SGLANG_BIN)/$(PYTEST) tests/engines/sglang $(ARGS)

# The kernels again, interpreted, compiled and emulated, on other releases of torch and Triton.
test-stacks: $(STACK_ENVIRONMENTS)
	for stack in $(STACKS); do \
	    .venv-stack-$$stack/bin/$(PYTEST) -m "not slow" $(KERNEL_TESTS) $(ARGS) || exit; \
	done

# The layer tests again, on each older release's code and this environment's libraries.
test-older-vllm: .venv/.plugin
	for version in $(OLDER_VLLM); do \
	    $(INSTALL) --no-deps --target .venv/vllm-$$version vllm==$$version && \
	    PYTHONPATH=.venv/vllm-$$version $(BIN)/$(PYTEST) tests/engines/vllm \
	        -m "not engine and not slow" $(ARGS) || exit; \
	done

# The layer tests again, on each older release's code and the transformers that it pins.
test-older-sglang: .venv-sglang/.plugin
	for version in $(OLDER_SGLANG); do \
	    older=.venv-sglang/sglang-$$version && \
	    $(SGLANG_INSTALL) --no-deps --target $$older sglang==$$version && \
	    $(SGLANG_INSTALL) --target $$older orjson \
	        $$(grep -o 'transformers==[0-9.]*' $$older/sglang-*/METADATA | head -n 1) && \
	    PYTHONPATH=$$older $(SGLANG_BIN)/$(PYTEST) -p no:huggingface_hub tests/engines/sglang \
	        --ignore tests/engines/sglang/test_server.py $(ARGS) || exit; \
	done

# JAX's tests, with no torch installed.
test-jax: .venv-jax/.requirements
	.venv-jax/bin/pytest --confcutdir tests/jax --durations 5 tests/jax $(ARGS)

# Downloads a model from Hugging Face, so no other target calls it.
test-trained: .venv/.plugin
	$(BIN)/pytest -s tests/trained $(ARGS)

environments: .venv/.requirements .venv-sglang/.requirements .venv-jax/.requirements \
    $(STACK_ENVIRONMENTS)

.venv/.requirements: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) -r requirements-dev.txt
	touch $@

# SGLang and vLLM pin different releases of the same libraries, so each has an environment.
.venv-sglang/.requirements: requirements-sglang.txt
	$(PYTHON) -m venv .venv-sglang
	$(SGLANG_BIN)/python -m pip install --quiet uv
	$(SGLANG_INSTALL) -r requirements-sglang.txt
	$(SGLANG_INSTALL) --no-deps sglang==$(SGLANG)
	touch $@

.venv-jax/.requirements: requirements-jax.txt | .venv/.requirements
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python -r requirements-jax.txt
	touch $@

# ROCm images do not keep torch's own pin of Triton. Triton 3.6's interpreter fails on NumPy 2.4.
.venv-stack-%/.requirements: | .venv/.requirements
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	echo triton==$(lastword $(subst -, ,$*)) > $(@D)/overrides.txt
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --overrides $(@D)/overrides.txt \
	    torch==$(firstword $(subst -, ,$*)) triton 'numpy<2.4' pytest pytest-xdist \
	    charset-normalizer filelock huggingface-hub packaging psutil pyyaml tqdm
	touch $@

# Engines find the plugin as a user's would: installed from its wheel.
.venv/.plugin .venv-sglang/.plugin: %/.plugin: %/.requirements $(SOURCES)
	rm -rf build dist
	$*/bin/uv build --quiet --wheel --python $*/bin/python
	rm -rf build *.egg-info
	$*/bin/uv pip install --quiet --python $*/bin/python --reinstall --no-deps dist/*.whl
	touch $@
