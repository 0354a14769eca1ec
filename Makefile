PYTHON ?= python3
BIN := .venv/bin
XLA := .venv-xla/bin

# Without this, JAX and torch_xla ask a cloud metadata server whether they are on a TPU.
test test-xla notebooks site: export TPU_SKIP_MDS_QUERY = 1

.PHONY: lab test test-xla lint notebooks site

lab: .venv/ready  ## open the course; as root, or on a server: make lab LAB_FLAGS="--allow-root --no-browser"
	$(BIN)/python -m swiglu.course workbook
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.app_settings_dir=.jupyter \
		--LabApp.default_url=/lab/tree/workbook/01_reference.ipynb $(LAB_FLAGS)

# With a GPU the profile cells measure live, so their text differs from the saved one, and they need the GPU alone.
test: .venv/ready  ## the tests, then the notebooks
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup tests
	if $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"; \
	then $(BIN)/pytest --nbval-lax --nbval-current-env chapters; \
	else JAX_PLATFORMS=cpu $(BIN)/pytest --nbval --nbval-current-env -n auto --maxprocesses 4 --dist loadscope chapters; fi

test-xla: export PJRT_DEVICE = CPU
test-xla: export JAX_PLATFORMS = cpu
test-xla: .venv-xla/ready  ## the torch_xla tests and notebook, in their own environment
	$(XLA)/python -c "import torch_xla"
	$(XLA)/pytest tests/xla
	$(XLA)/pytest --nbval --nbval-current-env chapters/xla/08_torch_xla.ipynb

lint: .venv/ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

notebooks: .venv/ready  ## run the notebooks again, and save their outputs
	$(BIN)/python -m swiglu.course run

site: .venv/ready  ## the chapters and docs as a static site: open build/site/index.html
	rm -rf build/site
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/doctrees . build/site

.venv/ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements.txt
	touch $@

.venv-xla/ready: requirements-xla.txt pyproject.toml
	$(PYTHON) -m venv .venv-xla
	$(XLA)/pip install -r requirements-xla.txt -e .
	touch $@
