# grain, array-record and ale-py have no builds for Python 3.15 yet.
PYTHON ?= python$(shell cat .python-version)
COLAB_PYTHON ?= python3.13
BIN := .venv/bin
PARITY := .venv-parity
COMPILE := .venv-compile
LOWEST := .venv-lowest
# Left to sort files by their count of tests, xdist would start the slowest ones last.
WORKERS := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# With SLOW=1, each target also runs its tests that are marked slow.
PACE := $(if $(SLOW),,and not slow)
MAIN := -m "not parity and not compiled and not colab $(PACE)"

# Without cached bytecode, each command that a test starts spends ten more seconds on its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install train test test-quick docs check parity compiled lowest colab full-size requirements ship

# JAX's build. It is detected for a new .venv, and `make install ACCELERATOR=cpu` overrides it.
# .venv/.installed records it for later commands, and a different value rebuilds the environment.
ACCELERATORS := cpu cuda cuda12 tpu
INSTALLED_ACCELERATOR := $(shell cat .venv/.installed 2>/dev/null)
ACCELERATOR := $(or $(INSTALLED_ACCELERATOR),$(shell $(PYTHON) -m incantation_jax.runtime.accelerators),cpu)
ifeq ($(filter $(ACCELERATOR),$(ACCELERATORS)),)
$(error ACCELERATOR is '$(ACCELERATOR)', and must be one of: $(ACCELERATORS))
endif
ifneq ($(ACCELERATOR),$(INSTALLED_ACCELERATOR))
.PHONY: .venv/.installed
endif

install: .venv/.installed

.venv/.installed: requirements.txt pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements.txt
ifeq ($(ACCELERATOR),cpu)
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
else
	$(BIN)/python -m pip install --quiet --constraint requirements.txt --no-build-isolation --editable ".[$(ACCELERATOR)]"
endif
	echo $(ACCELERATOR) >$@

# Huge pages spare a CPU run the page faults of each step's scratch memory, and AVX-512 is opt-in.
train ship: export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1
train ship: export XLA_FLAGS ?= --xla_cpu_prefer_vector_width=512
train: install
	$(BIN)/python -m incantation_jax.train --config arena --workdir runs/arena

test: install
	$(BIN)/python -m pytest $(WORKERS) $(MAIN)

test-quick: install
	$(BIN)/python -m pytest $(WORKERS) -m "quick $(PACE)"

docs: install
	$(BIN)/python docs/make_reference.py

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck --external-sources launch/*.sh .ci/run

# The references run on PyTorch, which stays out of the main environment.
$(PARITY)/.installed: tests/parity/requirements.txt | install
	$(PYTHON) -m venv --clear $(PARITY)
	$(BIN)/uv pip install --quiet --python $(PARITY) --requirement $<
	touch $@

parity: install $(PARITY)/.installed
	PARITY_PYTHON=$(abspath $(PARITY))/bin/python $(BIN)/python -m pytest -m "parity $(PACE)" -rP --show-capture=stdout tests/parity

# NVIDIA's compiler takes 2 GB, and would look for a card in every command, so it is kept apart too.
$(COMPILE)/.installed: requirements.txt pyproject.toml | install
	$(PYTHON) -m venv --clear $(COMPILE)
	$(BIN)/uv pip install --quiet --python $(COMPILE) --constraint requirements.txt --editable ".[compile]" pytest
	touch $@

compiled: $(COMPILE)/.installed
	$(COMPILE)/bin/python -m pytest -m "compiled $(PACE)" tests/benchmarking/test_compiled.py

# The lowest version that pyproject.toml allows of Python, and of each dependency.
$(LOWEST)/.installed: pyproject.toml .venv/.installed
	$(COLAB_PYTHON) -m venv --clear $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --extra boxing \
		--extra envs --extra judge --extra notebook --requirement pyproject.toml \
		$$(grep -E '^(click|hypothesis|playwright|pytest|pytest-xdist)==' requirements.txt)
	touch $@

# The tests that lean hardest on each library. Old releases warn of their newer neighbours.
RESUMING := training/test_resuming.py::test_files_that_have_only_moved_or_gone_stop_nothing
LEANING := core runtime media data server worlds/test_boxing.py streaming/test_sessions.py \
	streaming/test_envs.py weights/test_sharing.py \
	$(if $(SLOW),training/test_resuming.py commands/test_damage.py,$(RESUMING))
lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/python -m pytest $(WORKERS) $(MAIN) -o filterwarnings= $(LEANING:%=tests/%) \
		--ignore tests/server/test_page.py

# Runs the notebooks' first cell in a temporary environment with Colab's Python and package versions.
colab: install
	COLAB_PYTHON=$(COLAB_PYTHON) $(BIN)/python -m pytest -m "colab $(PACE)" tests/commands/test_colab.py

# Converts a 5B checkpoint of random values and samples from it. Needs 55 GB of disk and 20 GB of memory.
full-size: install $(PARITY)/.installed
	$(PARITY)/bin/python tests/parity/reference.py full-size runs/full-size/source
	$(BIN)/python tests/measure/full_size.py runs/full-size

# Trains one of the package's models again, and copies it in float16.
CONFIG ?= arena_shipped
ship: install
	$(BIN)/python -m incantation_jax.train --config $(CONFIG)
	$(BIN)/python launch/ship.py runs/$(CONFIG)/model runs/$(CONFIG)/shipped

# Pins the dependencies anew, with uv.
requirements: install
	$(BIN)/uv pip compile --universal --upgrade --python-version 3.13 --extra boxing --extra envs --extra judge --extra notebook --extra dev --no-header --no-annotate pyproject.toml --output-file requirements.txt
