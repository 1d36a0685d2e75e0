# A target works in a fresh clone: it makes .venv, installs what it needs, and builds the kernels.
PYTHON ?= python3
TORCH ?= torch==2.13.0
SUITES ?= step
PROGRAMS ?= 2000
SCRIPTS ?= 1000
SIGNALS ?= 50
TRANSPORTS := shared_memory sockets process_group
DEVICE ?= cuda
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
BUILD_INPUTS := pyproject.toml setup.py $(wildcard kernels/*)

.PHONY: demo quick test sweep $(addprefix sweep-,$(TRANSPORTS)) sweep-interruptions sweep-scripts sweep-signals sweep-optimizers lint bench clean
.PHONY: sweep-operators sweep-programs sweep-trainer
.PHONY: gpu-check gpu-bench oldest sanitize recipes

demo: .venv/has-examples
	$(BIN)/torchrun --standalone --nproc-per-node 2 -m examples.gpt --device cpu --steps 1500

quick: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses 2 -m quick

test: .venv/has-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

sweep: $(addprefix sweep-,$(TRANSPORTS))

$(addprefix sweep-,$(TRANSPORTS)): sweep-%: .venv/has-dev
	ZERORNG_PROGRAMS=$(PROGRAMS) ZERORNG_PROGRAMS_TRANSPORT=$* $(BIN)/python -m pytest -s tests/programs/test_machine.py

sweep-interruptions: .venv/has-dev
	ZERORNG_INTERRUPTIONS=lines ZERORNG_SIGNALS=2000 $(BIN)/python -m pytest -s --timeout=0 tests/interruptions/test_one_process.py

sweep-operators: .venv/has-dev
	ZERORNG_OPERATOR_STRIDE=1 $(BIN)/python -m pytest -s tests/gradient/test_operators.py

sweep-programs: .venv/has-dev
	ZERORNG_PROGRAMS=1000 $(BIN)/python -m pytest --timeout 0 tests/gradient/test_programs.py

sweep-trainer: .venv/has-dev
	$(PIP) --no-deps --upgrade --target .venv/optims apollo-torch galore-torch grokadamw lomo-optim tensorly torch-optimi torchao
	PYTHONPATH=.venv/optims ZERORNG_OPTIMS=all $(BIN)/python -m pytest -s tests/integrations/test_optims.py tests/integrations/test_finetuning.py \
		tests/integrations/test_any_size.py

sweep-scripts: .venv/has-dev
	ZERORNG_SCRIPTS=$(SCRIPTS) $(BIN)/python -m pytest -s tests/differential

sweep-signals: .venv/has-dev
	ZERORNG_SIGNALS=$(SIGNALS) $(BIN)/python -m pytest -s tests/checkpoint/test_preemption.py

# In a folder of their own and without their requirements, since timm's would replace torch.
sweep-optimizers: .venv/has-dev
	$(PIP) --no-deps --upgrade --target .venv/optimizers timm opt_einsum muon-optimizer torchao bitsandbytes
	PYTHONPATH=.venv/optimizers $(BIN)/python -m tests.foreign.sweep $(OPTIMIZERS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-deepspeed
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m benchmarks $(SUITES)

# These two make no .venv: they use the torch that $(PYTHON) has.
gpu-check gpu-bench: gpu-%:
	$(PYTHON) -m gpu.$* --device $(DEVICE)

# The quick tests on the oldest Python and libraries that pyproject.toml admits. From PyPI, that torch takes 3 GB.
oldest: OLDEST_PYTHON ?= python3.10
oldest:
	test -d .venv-oldest || $(OLDEST_PYTHON) -m venv --system-site-packages .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --constraint .ci/oldest.txt --editable '.[dev]'
	.venv-oldest/bin/python -m pytest --numprocesses 2 -m quick

sanitize: .venv/has-dev
	bash .ci/sanitize $(BIN)/python plain address thread

recipes: .venv/has-dev
	ZERORNG_RECIPES=1 $(BIN)/python -m pytest tests/test_recipes.py

clean:
	rm -rf .venv .venv-oldest build dist *.egg-info zerorng/*.so

# torch goes in first, so that no other package chooses its version.
.venv/has-torch:
	$(PYTHON) -m venv .venv
	$(PIP) '$(TORCH)'
	touch $@

.venv/has-examples .venv/has-dev .venv/has-bench: .venv/has-%: .venv/has-torch $(BUILD_INPUTS)
	$(PIP) --editable '.[$*]'
	touch $@

.venv/has-deepspeed: .venv/has-bench
	DS_ACCELERATOR=cpu $(PIP) --no-build-isolation deepspeed
	touch $@
