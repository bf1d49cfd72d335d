# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: docs demo test test-slow test-lowest lint notebooks bench
.NOTPARALLEL:

demo: .venv/.installed-demo
	$(BIN)/python examples/demo.py

test: .venv/.installed-test
	$(BIN)/python -m pytest -n 2

test-slow: .venv/.installed-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

# In an environment of its own, with the oldest releases that pyproject.toml allows.
test-lowest: .venv/.installed-lowest
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --python .venv/lowest --resolution lowest-direct --editable ".[test]"
	.venv/lowest/bin/python -m pytest -n 2

lint: .venv/.installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: .venv/.installed-notebooks
	$(BIN)/python notebooks/run.py

docs: .venv/.installed-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir out/doctrees . out/site
	@echo "The manual is at out/site/index.html"

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.first_call
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.attribution
	$(BIN)/python -m benchmarks.recording
	$(BIN)/python -m benchmarks.language
	$(BIN)/python -m benchmarks.index
	$(BIN)/python -m benchmarks.ranks

# One stamp for each extra of pyproject.toml.
.venv/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv
