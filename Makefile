PYTHON ?= python3
# The torch that the tests run on. kvloom itself takes whichever one the engine brought.
TORCH ?= torch==2.13.0
BIN := .venv/bin
VLLM ?= 0.36.0
VLLM_ENV := .venv-vllm-$(VLLM)
# One worker more than a small machine has cores, because many tests wait.
WORKERS ?= 3
FILES_IN_PARALLEL := --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: setup services environments demo test test-vllm vllm-scheduler-cost vllm-pool-sizes test-sglang soak gpu-check gpu-rehearsal gpu-host-cost test-dry-gpu lint bench

setup: .venv/ready

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install '$(TORCH)'
	$(BIN)/python -m pip install --editable '.[fleet,transformers]' --group dev
	touch $@

# Real Valkey and a real S3 server for the fleet's tests, which skip without them. It needs micromamba.
services: .services/bin/weed

.services/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.services --channel conda-forge valkey-server seaweedfs=4.18

# All that CI needs before its tests. With `--jobs 2`, one is built while another downloads.
environments: $(VLLM_ENV)/ready .venv-dry-gpu/ready setup services

demo: setup
	$(BIN)/kvloom demo

# By default, torch's idle threads spin, and so starve the other workers.
test: setup
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest $(FILES_IN_PARALLEL)

# Real vLLM, built for the CPU from its source package. It needs g++ and an x86-64 machine.
$(VLLM_ENV)/ready: pyproject.toml tools/make_vllm_env.py
	$(PYTHON) tools/make_vllm_env.py $(VLLM_ENV) --vllm $(VLLM)
	$(VLLM_ENV)/bin/python -m pip install --quiet --editable '.[fleet]' hypothesis peft pytest pytest-timeout pytest-xdist
	$(VLLM_ENV)/bin/python -m pip install --quiet --no-deps nixl==1.5.2 nixl-cu12==1.5.2
	$(VLLM_ENV)/bin/python -m pip install --quiet runai-model-streamer runai-model-streamer-s3
	touch $@

test-vllm: $(VLLM_ENV)/ready
	$(VLLM_ENV)/bin/pytest tests/engines/vllm $(FILES_IN_PARALLEL)

# What the connector costs vLLM's scheduler. docs/benchmarks.md has the method.
vllm-scheduler-cost: $(VLLM_ENV)/ready
	$(VLLM_ENV)/bin/python tests/vllm_scheduler_cost.py

# Whether vLLM's own KV cache and kvloom's RAM add up. docs/benchmarks.md has the method.
vllm-pool-sizes: $(VLLM_ENV)/ready
	$(VLLM_ENV)/bin/python tests/vllm_pool_sizes.py

# Real SGLang on a CPU. It borrows vLLM's packages, and needs g++, ninja and OpenSSL's headers for its page hash.
.venv-sglang/ready: $(VLLM_ENV)/ready
	$(PYTHON) -m venv .venv-sglang
	$(VLLM_ENV)/bin/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$(.venv-sglang/bin/python -c 'import site; print(site.getsitepackages()[0])')/vllm-packages.pth"
	.venv-sglang/bin/python -m pip install --quiet --no-deps sglang==1.0.1
	.venv-sglang/bin/python -m pip install --quiet triton meteorjson orjson IPython gguf zstandard uvloop ninja
	touch $@

test-sglang: .venv-sglang/ready
	PATH="$(CURDIR)/.venv-sglang/bin:$$PATH" .venv-sglang/bin/python -m pytest tests/engines/sglang --numprocesses 2

# vLLM's CUDA wheel on a faked GPU. Its own code decides backends, specs, groups and layouts, and when it polls.
.venv-dry-gpu/ready: pyproject.toml tools/make_dry_gpu_env.py
	$(PYTHON) tools/make_dry_gpu_env.py .venv-dry-gpu
	.venv-dry-gpu/bin/python -m pip install --quiet --no-warn-conflicts --editable '.[zstd]' hypothesis pytest pytest-timeout pytest-xdist
	touch $@

test-dry-gpu: .venv-dry-gpu/ready
	.venv-dry-gpu/bin/pytest tests/dry_gpu --numprocesses 2 --dist loadgroup --gpu h100
	.venv-dry-gpu/bin/pytest tests/dry_gpu/test_families.py --numprocesses 2 --gpu b200

# docs/soak.md says what it does. SOAK takes flags, such as `--seed 2`.
soak: setup
	cd tests && ../$(BIN)/python -m soak $(SOAK)

# CHECKS names some of the checks that docs/reference/gpu.md lists; by default, all run.
GPU_CHECK := PYTHONPATH="$(CURDIR)/src:$(CURDIR)/tests$${PYTHONPATH:+:$$PYTHONPATH}"

# It installs nothing. docs/reference/gpu.md lists the packages that $(PYTHON) needs.
gpu-check:
	$(GPU_CHECK) $(PYTHON) -m gpu_check $(CHECKS)

gpu-rehearsal: setup
	$(GPU_CHECK) $(BIN)/python -m gpu_check --rehearse $(CHECKS)

gpu-host-cost: setup
	$(GPU_CHECK) $(BIN)/python -m gpu_check --no-gpu

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/kvloom bench
