PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*.* csrc/kernels/*.*)

.PHONY: demo test lint install

demo: install
	$(BIN)/draftline bench --limit 1 --show-answers

test: .venv/with-test
	$(BIN)/pytest -q

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "draftline needs Python 3.11 or newer; run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# Each stamp is older than a changed source, so the extension is rebuilt when it has to be.
.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/with-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --editable '.[$*]'
	touch $@ .venv/installed
