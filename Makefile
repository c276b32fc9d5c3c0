PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
INSTALL := $(UV) pip install --compile-bytecode
PARALLEL := -n 2 --dist worksteal
# These hold the five promises, and the losses and public names of the release.
QUICK := test_contract test_exactness step/test_update evaluation/test_evaluation run/test_faults test_pinned test_surface

.PHONY: demo demo-2-ranks same-bits test test-quick test-wheel test-oldest test-gpu gpu-check bench lint docs reference

demo: .venv/installed
	$(BIN)/accelerate launch --config_file launch_configs/cpu.yaml train.py digits

demo-2-ranks: .venv/installed
	$(BIN)/accelerate launch --config_file launch_configs/cpu_2_ranks.yaml train.py digits

same-bits: .venv/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" bash docs/examples/same_bits.sh

test: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL)

test-quick: .venv/installed-dev
	$(BIN)/pytest $(PARALLEL) $(QUICK:%=tests/%.py) -k "not every_timm_optimizer"

test-wheel: .venv/installed-dev
	PYTHON=$(PYTHON) OLDEST=$(OLDEST) tests/wheel.sh

test-oldest: | $(UV)
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) tests/oldest.py > .venv-oldest/pins.txt
	$(INSTALL) --python .venv-oldest -e ".[dev]" --constraint .venv-oldest/pins.txt
	.venv-oldest/bin/pytest $(PARALLEL)

test-gpu: .venv/installed-dev
	$(BIN)/pytest -m gpu

# It installs nothing, so that it needs no network. PART=1 to PART=4 each end within ten minutes.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py \
		$(if $(PART),--part $(PART)) $(if $(STAGES),--stages $(STAGES)) $(if $(OUT),--output $(OUT))

bench: .venv/installed-dev
	$(if $(and $(PHOTOS),$(CIFAR),$(TEXT)),,$(error Name the data: make bench PHOTOS=FOLDER CIFAR=FOLDER TEXT=FILE))
	$(INSTALL) --python .venv -e ".[bench]"
	$(BIN)/python benchmarks/everything.py --photos $(PHOTOS) --cifar $(CIFAR) --text $(TEXT) $(if $(ONLY),--only $(ONLY))

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

reference: .venv/installed-dev
	$(BIN)/python tests/reference_pages.py

# uv installs in half a minute what takes pip several.
$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv

.venv/installed: pyproject.toml | $(UV)
	$(INSTALL) --python .venv -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(UV)
	$(INSTALL) --python .venv -e ".[dev]"
	touch $@ .venv/installed
