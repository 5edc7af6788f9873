# Each target sets up what it needs in .venv. PYTHON is the interpreter to make it from (3.11 or later).
PYTHON ?= python3
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
LOCAL_ENV ?= .venv-local
CONDA ?= micromamba
CUDA_VENV ?= .venv-cuda
BIN := $(VENV)/bin
MODEL_TESTS := $(wildcard tests/engines/test_*.py)
LANGCHAIN_TESTS := tests/engines/langchain_standard
FILES_SERVER_VERSION := 2026.8.31
FILES_SERVER := build/mcp-filesystem
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check torch==2.13.0

# What the rest stands on, and the public API from end to end, in the files that cost least.
QUICK_TESTS := $(addprefix tests/, test_guide.py test_promise.py test_structure.py \
	spec/test_choice.py spec/test_tools.py schema/test_schema_keywords.py schema/test_schema_unenforced.py \
	compiler/test_invariants.py tokens/test_plain.py formats/test_formats.py parser/test_parsing.py \
	prompts/test_messages.py runtime/test_matcher.py runtime/test_modes.py runtime/test_values.py \
	agent/test_policy.py hosts/test_serve.py)

.PHONY: demo test-quick test test-engines test-models test-langchain test-mcp test-local test-vllm lint bench bench-llama bench-gpu gpu-kit cuda-kernels

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test-quick: $(VENV)/.test
	$(BIN)/python -m pytest $(QUICK_TESTS) $(ARGS)

# A file's tests stay on one worker, so that its fixtures are built once.
test: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# The slow tests, of real engines on real models. An engine that needs its own environment has its own target.
test-engines: test-models test-langchain test-mcp test-local test-vllm

test-models: $(VENV)/.test
	$(if $(MODEL_TESTS),$(BIN)/python -m pytest $(MODEL_TESTS) $(ARGS))

test-langchain: $(VENV)/langchain-tests
	PYTHONPATH=$< $(BIN)/python -m pytest $(LANGCHAIN_TESTS) --asyncio-mode=auto --benchmark-disable $(ARGS)

# An agent on the real MCP filesystem server, which needs Node and npm.
test-mcp: $(VENV)/.test $(FILES_SERVER)/.installed-$(FILES_SERVER_VERSION)
	$(BIN)/python -m pytest tests/engines/mcp_filesystem $(ARGS)

# llama.cpp and mlx-lm. PyPI has llama.cpp only as source, so this environment is made from conda-forge.
test-local: $(LOCAL_ENV)/.converted
	$(LOCAL_ENV)/bin/python -m pytest tests/engines/local_cpu $(ARGS)

# vLLM pins its own numba and transformers, so it gets an environment of its own (about 3 GB).
test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/python -m pytest tests/engines/vllm_cpu $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.bench
	$(BIN)/python -m bench $(ARGS)

bench-llama: $(LOCAL_ENV)/.converted
	$(LOCAL_ENV)/bin/python -m bench.agent.llama_grammar $(LOCAL_ENV)/gguf/smollm2.gguf \
		"$${MASKDECODE_DATA:-../shared/data}/bfcl" $(ARGS)

ifeq ($(filter --rehearse,$(ARGS)),)
# Runs in PYTHON's own environment, which needs a CUDA build of torch, this project and pytest.
bench-gpu:
	$(PYTHON) -m bench.gpu $(ARGS)
else
bench-gpu: $(VENV)/.test
	$(BIN)/python -m bench.gpu $(ARGS)
endif

gpu-kit: $(VENV)/.test
	$(BIN)/python -m bench.gpu.kit --data "$${MASKDECODE_DATA:-../shared/data}" $(ARGS)

# Run it after a change to what the CUDA kernels are compiled from, and commit the archive that it writes.
cuda-kernels: $(CUDA_VENV)/.installed
	PYTHONPATH=kernels $(CUDA_VENV)/bin/python -m maskdecode_kernels.cuda.build

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

$(VENV)/.test: pyproject.toml tests/without-dependencies.txt | $(BIN)/python
	$(INSTALL) -e '.[test]'
	$(INSTALL) --no-deps -r tests/without-dependencies.txt
	touch $@

$(VENV)/langchain-tests: $(LANGCHAIN_TESTS)/requirements.txt $(VENV)/.test
	$(BIN)/python -m pip install --disable-pip-version-check --no-deps --upgrade --target $@ -r $<
	touch $@

$(FILES_SERVER)/.installed-%:
	npm install --prefix $(FILES_SERVER) --ignore-scripts --no-audit --no-fund \
		@modelcontextprotocol/server-filesystem@$*
	touch $@

$(VENV)/.bench: pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[bench]'
	touch $@

$(VLLM_VENV)/.installed: pyproject.toml tests/engines/vllm_cpu/install.py
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/python tests/engines/vllm_cpu/install.py
	touch $@

$(LOCAL_ENV)/bin/python:
	@command -v $(CONDA) > /dev/null || { echo "Install micromamba, or set CONDA to mamba or conda." >&2; exit 1; }
	$(CONDA) create -y -p $(abspath $(LOCAL_ENV)) --override-channels -c conda-forge \
		python=3.11 pip llama-cpp-python=0.3.16 'llama.cpp=*=cpu*'

$(LOCAL_ENV)/.installed: pyproject.toml tests/engines/local_cpu/requirements.txt | $(LOCAL_ENV)/bin/python
	$(LOCAL_ENV)/bin/python -m pip install --disable-pip-version-check --no-compile torch==2.13.0 \
		-e '.[langchain,llama-cpp,mlx-lm,pydantic-ai,smolagents]' -r tests/engines/local_cpu/requirements.txt
	touch $@

$(LOCAL_ENV)/.converted: tests/engines/local_cpu/gguf_files.py | $(LOCAL_ENV)/.installed
	$(LOCAL_ENV)/bin/python $<
	touch $@

$(CUDA_VENV)/.installed: kernels/cuda-toolchain.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --disable-pip-version-check -r $<
	touch $@
