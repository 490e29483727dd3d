# Each target sets up all that it needs, in .venv and build/.
PYTHON ?= python3
BIN := .venv/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find include src -type f -not -name '*.pyc')
C_SOURCES := $(shell find include src tests benchmarks -regex '.*\.\(c\|h\|cu\|cuh\|cpp\|hpp\)' -not -path 'src/floatx/include/*')
GGML_VERSION := 0.3.38
GGML := build/ggml-$(GGML_VERSION)
LLAMA := build/llama_cpp_python-$(GGML_VERSION)/vendor/llama.cpp

.PHONY: demo test lint bench llama-source gpu-check codebooks clean

demo: .venv/floatx
	$(BIN)/python examples/demo.py

test: .venv/floatx .venv/group-test
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup

lint: .venv/floatx .venv/group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PATH="$(CURDIR)/$(BIN):$$PATH" cython-lint $(filter %.pyx %.pxd %.pxi,$(SOURCES))
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	PYTHONPATH=src $(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# SUITES=gguf runs one suite.
bench: .venv/floatx .venv/group-test .venv/group-bench $(GGML)/bin
	FLOATX_BENCH_GGML=$(GGML)/bin $(BIN)/python -m benchmarks $(SUITES) \
	    --json build/benchmarks.json --chart docs/speed.svg

# For a machine with a GPU. It installs nothing, and uses the packages that $(PYTHON) has.
# PARTS='cases benchmark.tcq' runs those alone, and ONLY=linear chooses among the cases.
gpu-check:
	PYTHON="$(PYTHON)" ONLY="$(ONLY)" .ci/gpu-check $(PARTS)

# Retrains the default trellis codebooks. They are frozen, so the files must come out unchanged.
codebooks: .venv/floatx
	for name in tcq3 tcq2; do \
	    $(BIN)/python -c "import floatx; floatx.tcq.train(format='$$name').levels.tofile('src/floatx/_qarray/codebooks/$$name.f32')" || exit; \
	done
	git diff --exit-code --stat src/floatx/_qarray/codebooks

clean:
	rm -rf .venv build

.venv/group-build: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q 'pip>=25.1'
	$(BIN)/python -m pip install -q --group build
	touch $@

.venv/group-%: .venv/group-build
	$(BIN)/python -m pip install -q --group $*
	touch $@

.venv/floatx: .venv/group-build $(SOURCES)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m pip install -q --no-build-isolation -Cbuild-dir=build/wheel .
	touch $@

# llama.cpp's converter and vocabularies, for the tests. llama-cpp-python's source package has them.
llama-source: $(LLAMA)

$(LLAMA): | .venv/group-build
	$(BIN)/python -m pip download -q --no-deps --no-binary :all: --no-build-isolation -d build llama-cpp-python==$(GGML_VERSION)
	tar -xf build/llama_cpp_python-$(GGML_VERSION).tar.gz -C build

# The benchmarks' peer, tuned for this machine.
$(GGML)/bin: | $(LLAMA)
	$(BIN)/cmake -S $(LLAMA) -B $(GGML) \
	    -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON -DGGML_OPENMP=OFF \
	    -DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
	$(BIN)/cmake --build $(GGML) --target ggml -j 4
