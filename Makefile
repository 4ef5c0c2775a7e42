PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=worksteal
BUILD_INPUTS := pyproject.toml CMakeLists.txt packaging/backend.py $(wildcard csrc/*.* csrc/*/*.* csrc/*/*/*.py)

.PHONY: demo test lint install test-simulations test-neon test-clang test-threads test-sanitizers \
  wheels test-wheels

demo: install
	@$(BIN)/draftline bench --limit 4 --max-tokens 64 --show-answers

test: .venv/with-test
	$(PYTEST) -m 'not simulation'

test-simulations: .venv/with-test
	$(PYTEST) -m simulation

lint: .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(wildcard csrc/*.cpp csrc/*/*.h csrc/*/*.cpp tests/kernels/*.*)
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

install: .venv/installed

# Builds tests/kernels in build/TARGET, with further options for CMake.
kernel_tests = $(BIN)/cmake -S . -B build/$@ -G Ninja -DCMAKE_MAKE_PROGRAM=$(CURDIR)/$(BIN)/ninja \
  -DDRAFTLINE_KERNEL_TESTS=ON --log-level=WARNING $(1) && $(BIN)/cmake --build build/$@

test-neon: .venv/with-test
	$(call kernel_tests,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
	qemu-aarch64 -cpu neoverse-n1 build/$@/kernel_tests neon

test-clang: .venv/with-test
	$(call kernel_tests,-DCMAKE_CXX_COMPILER=clang++)
	build/$@/kernel_tests

test-threads: .venv/with-test
	$(call kernel_tests,-DDRAFTLINE_SANITIZE=thread)
	setarch --addr-no-randomize build/$@/kernel_tests

test-sanitizers: .venv/with-test
	.ci/sanitizers

wheels: .venv/with-wheels
	$(BIN)/python packaging/wheels.py

# A GGUF file, and the answers that every system must give. It needs llama-quantize.
build/reference: .venv/installed | .venv/with-systems
	$(BIN)/python benchmarks/gguf_export.py HuggingFaceTB/SmolLM2-135M-Instruct Q4_K_M --folder $@ >/dev/null
	$(BIN)/python tests/systems/test_same_answers.py $@
	touch $@

test-wheels: wheels build/reference
	.ci/wheel dist/*-$(if $(wildcard $(BIN)/python3.11),cp311,abi3)-manylinux*x86_64.whl
	.ci/qemu
	.ci/wine

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "draftline needs Python 3.11 or newer; run make with PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# Each stamp is older than a changed source, so the extension is rebuilt when it has to be.
.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	@echo "installing draftline into .venv and compiling its kernels, which takes a minute or two"
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

# draftline is installed by now, so pip adds only the extra's packages, and compiles nothing.
# speculators is the reference for DSpark and DFlash 2. Its own requirements would downgrade transformers.
.venv/with-%: .venv/installed
	$(BIN)/pip install 'draftline[$*]'
	$(if $(filter lint test,$*),$(BIN)/pip install --no-deps speculators==0.9.0 hs-connectors==0.9.0)
	touch $@ $(if $(filter lint,$*),.venv/with-test)
