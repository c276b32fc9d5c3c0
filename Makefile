PYTHON ?= python3
BIN := .venv/bin
PARALLEL := -n 2 --dist worksteal
# These hold the five promises, and the losses and public names of the release.
QUICK := test_exactness engine/test_bitwise engine/test_update engine/test_evaluation run/test_faults test_habits test_pinned test_surface

.PHONY: demo demo-2-ranks same-bits test test-quick test-wheel test-oldest test-gpu gpu-check bench lint

demo: .venv/installed
	$(BIN)/accelerate launch --config_file launch_configs/cpu.yaml train.py digits

demo-2-ranks: .venv/installed
	$(BIN)/accelerate launch --config_file launch_configs/cpu_2_ranks.yaml train.py digits

same-bits: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" bash docs/examples/same_bits.sh

test: .venv/installed
	$(BIN)/pytest $(PARALLEL)

test-quick: .venv/installed
	$(BIN)/pytest $(PARALLEL) $(QUICK:%=tests/%.py) -k "not every_timm_optimizer"

test-wheel: .venv/installed
	PYTHON=$(PYTHON) tests/wheel.sh

test-oldest:
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) tests/oldest.py > .venv-oldest/pins.txt
	.venv-oldest/bin/pip install -e ".[dev]" --constraint .venv-oldest/pins.txt
	.venv-oldest/bin/pytest $(PARALLEL)

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu

# It installs nothing, so that it needs no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py $(if $(STAGES),--stages $(STAGES)) $(if $(OUT),--output $(OUT))

bench: .venv/installed
	$(if $(and $(PHOTOS),$(CIFAR)),,$(error Name the images: make bench PHOTOS=FOLDER CIFAR=FOLDER))
	$(BIN)/pip install -e ".[bench]"
	$(BIN)/python benchmarks/everything.py --photos $(PHOTOS) --cifar $(CIFAR) $(if $(ONLY),--only $(ONLY))

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -e ".[dev]"
	touch $@
