PYTHON ?= python3
# Take pyenv's if there is one; otherwise uv finds or fetches it.
python = $(or $(lastword $(wildcard $(shell pyenv root 2>/dev/null)/versions/$(1).*/bin/python)),$(1))
COLAB_PYTHON ?= $(call python,3.13)
KAGGLE_PYTHON ?= $(call python,3.12)
BIN := .venv/bin
PYTEST := -m pytest -q -n 2 --dist worksteal
QUICK := $(PYTEST) -m "not slow"
TEST_TOOLS := pip $(shell grep -E '^(pytest|hypothesis|playwright|prodigyopt)' .ci/dev-pins.txt)
# Compiling every installed module takes minutes, so Python compiles those that are used, and must keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-colab test-kaggle test-newest test-gpu lint colab colab-pins docs demo-model

demo: .venv/ready
	rm -rf build/demo
	$(BIN)/python -m nbkit.demo build/demo

test: .venv/ready
	$(BIN)/python $(QUICK) $(ARGS)

test-all: .venv/ready
	$(BIN)/python $(PYTEST) $(ARGS)

test-colab: .venv-colab/ready
	.venv-colab/bin/python $(QUICK) $(ARGS)

test-kaggle: .venv-kaggle/ready
	.venv-kaggle/bin/python $(QUICK) $(ARGS)

test-newest: .venv-newest/ready
	.venv-newest/bin/python $(QUICK) $(ARGS)

# Colab cannot make a venv, and its torch is the one built for its GPU. So this adds what is missing to the Python at
# hand, and collects only the files that have GPU tests, since the others need more packages. Its kernel has imported
# Pillow and numpy, so those stay too.
PRINT_HELD := from importlib.metadata import distributions; \
	print(*(f"{d.name}=={d.version}" for name in ("torch", "pillow", "numpy") for d in [*distributions(name=name)][:1]))
test-gpu:
	held=$$($(PYTHON) -c '$(PRINT_HELD)') && \
		$(PYTHON) -m pip install --quiet $$held -r requirements.txt pytest hypothesis
	$(PYTHON) -m pytest -q -m gpu $(ARGS) $$(grep -rl --include='test_*.py' pytest.mark.gpu tests)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

colab: .venv/ready
	rm -rf build/lib dist
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .
	$(BIN)/python notebooks/embed_wheel.py dist/*.whl dist/colab

colab-pins:
	$(PYTHON) .ci/refresh_pins.py "$${FREEZE:?give the output of pip freeze, as in make colab-pins FREEZE=freeze.txt}"

docs: .venv/ready
	$(BIN)/python -m nbkit.config.fields > docs/settings.md

demo-model: .venv/ready
	$(BIN)/python -m nbkit.demo.pretrain nbkit/demo/model

# pyenv builds Python without profile-guided optimization, so the system's build of the same version runs the tests up
# to a quarter faster. It serves if it can make a venv and has the headers that torch.compile needs.
VERSIONED = python$(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_python_version())')
IS_COMPLETE = $(and $(wildcard /usr/lib/$(VERSIONED)/ensurepip),$(wildcard /usr/include/$(VERSIONED)/Python.h))
DEV_PYTHON ?= $(if $(IS_COMPLETE),/usr/bin/$(VERSIONED),$(PYTHON))

# uv comes first, so that `make -j` fills the other environments while pip fills this one.
$(BIN)/uv:
	$(DEV_PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(shell grep '^uv=' .ci/dev-pins.txt)

.venv/ready: requirements.txt .ci/dev-pins.txt | $(BIN)/uv
	$(BIN)/pip install --quiet --no-compile -r .ci/dev-pins.txt -r requirements.txt
	touch $@

# Resolving both lists together also proves that Colab and Kaggle meet requirements.txt.
.venv-colab/ready: requirements.txt .ci/colab-pins.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(COLAB_PYTHON) .venv-colab
	$(BIN)/uv pip install --quiet --python .venv-colab -r .ci/colab-pins.txt -r requirements.txt $(TEST_TOOLS)
	touch $@

.venv-kaggle/ready: requirements.txt .ci/kaggle-pins.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(KAGGLE_PYTHON) .venv-kaggle
	$(BIN)/uv pip install --quiet --python .venv-kaggle -r .ci/kaggle-pins.txt -r requirements.txt $(TEST_TOOLS) jupyterlab
	touch $@

# No library is pinned here. Delete the folder to take up later releases.
.venv-newest/ready: requirements.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest -r requirements.txt $(TEST_TOOLS) jupyterlab nbclient tensorboard wandb
	touch $@
