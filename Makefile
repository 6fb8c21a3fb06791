PYTHON ?= python3
VENV := .venv
# Workers take `python` and `torchrun` from PATH, and DeepSpeed takes `ninja` from there.
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
BIN := $(VENV)/bin
TE_VERSIONS := 2.7.0 2.21.0
PIP := $(BIN)/python -m pip install --quiet --constraint requirements/constraints.txt

.PHONY: install dev demo lint stubs test test-slow test-slurm bench

install: $(VENV)/.installed
dev: $(VENV)/.dev

$(VENV)/.installed: pyproject.toml requirements/constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
	$(PIP) --editable ".[llm]"
	touch $@

# Transformer Engine is unpacked, never installed: without CUDA it breaks `import megatron.core.optimizer`.
# The tests run its Python source from that folder.
$(VENV)/.dev: $(VENV)/.installed requirements/test.txt requirements/test-no-deps.txt
	$(PIP) --requirement requirements/test.txt
	$(PIP) --no-deps --no-build-isolation --requirement requirements/test-no-deps.txt
	for version in $(TE_VERSIONS); do \
	    $(PIP) --no-deps --upgrade --target $(VENV)/te-source/$$version transformer-engine==$$version || exit; done
	touch $@

demo: install
	$(BIN)/nemo optim train "optim=adamw(lr=3e-3,clip_grad=1)" "optim.lr_scheduler=cosine_annealing(warmup_steps=20)" -y

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

stubs: dev
	$(BIN)/python tests/support/stubs.py

test: dev
	$(BIN)/pytest -m "not slow and not slurm"

test-slow: dev
	$(BIN)/pytest -m slow

test-slurm: dev
	tests/slurm/with-cluster $(BIN)/pytest -m slurm

bench: dev
	$(BIN)/python benchmarks/step_time.py
	$(BIN)/python benchmarks/start_up.py
