PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test sweep sweep-inductor kernel-check triton-check lint bench gpu-check bench-programs bench-gpu

demo: .venv/.base
	$(BIN)/python examples/demo.py

# Hundreds of processes import the package. Two share the cores, so waiting threads must not spin.
test: .venv/.dev
	$(BIN)/python -m compileall -q autolayout
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist loadfile --max-worker-restart 0

# dispatch over torch's operators and modules. Some of them: make sweep ARGS="fft.ifft nn.GRU"
sweep: .venv/.dev
	$(BIN)/python -m tests.sweep $(ARGS)

# What Inductor may compile, in each dtype and vector width. Some: make sweep-inductor ARGS=float64
sweep-inductor: .venv/.dev
	for capability in default avx2 ""; do \
	  echo "== $$capability"; \
	  env $${capability:+ATEN_CPU_CAPABILITY=$$capability} \
	    $(BIN)/python -m tests.sweep.fusible $(ARGS) || exit; \
	done
	$(BIN)/python -m tests.sweep.fusible --dynamic $(ARGS)

# The kernels with each compiler, and with AVX2 on a CPU that has more. Arm needs qemu-user.
KERNEL_TESTS := tests/contraction/lowerings tests/contraction/test_kernel_calls.py \
  tests/targets/cpu/test_*.py tests/operators/table tests/graph/reading \
  tests/graph/test_half_precision.py tests/graph/test_differential.py tests/graph/test_recurrence.py \
  tests/graph/test_decoders.py tests/graph/test_updates.py tests/graph/fused
kernel-check: .venv/.dev
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[compiler]"
	for compiler in g++ clang++ "$(BIN)/python -m ziglang cc -mcpu=baseline -g0"; do \
	  for capability in avx2 ""; do \
	    echo "== $$compiler $$capability"; \
	    env CXX="$$compiler" $${capability:+ATEN_CPU_CAPABILITY=$$capability} \
	      $(BIN)/python -m pytest -q $(KERNEL_TESTS) $(ARGS) || exit; \
	  done; \
	done
	$(BIN)/python -m pytest -q tests/targets/cpu/kernels/test_arm.py

# The kernels for GPUs, without one. In short: make triton-check ARGS=--quick
triton-check: .venv/triton/.done
	PYTHONPATH=.venv/triton $(BIN)/python -m tests.devices.triton_check $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# One case or a few: make bench ARGS="--filter ccsd"
bench: .venv/.dev
	$(BIN)/python -m benchmarks.einsum $(ARGS)

# With the torch and the other packages that PYTHON has, so that it needs no network.
gpu-check:
	PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu $(ARGS)

# Whole programs, cold, warm and in the mode lazy.
bench-programs: .venv/.dev
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks.programs $(ARGS)

bench-gpu: .venv/.dev
	$(BIN)/python -m benchmarks.gpu --parts resident streamed $(ARGS)

# A venv is kept only if its set-up ended, its Python still runs, and PYTHON= names no other.
version_of = $(shell $(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)
KEPT := $(if $(wildcard .venv/.base),$(call version_of,$(BIN)/python))
ifneq ($(origin PYTHON),file)
KEPT := $(filter $(call version_of,$(PYTHON)),$(KEPT))
endif
# Those for which the torch of constraints.txt has wheels.
PYTHONS := 3.10 3.11 3.12 3.13 3.14

.PHONY: new-venv
new-venv:
	$(if $(filter $(PYTHONS),$(call version_of,$(PYTHON))),,$(error \
	  $(PYTHON) is $(or $(addprefix Python ,$(call version_of,$(PYTHON))),not found), \
	  and one of $(PYTHONS) is needed. Name it: make $(MAKECMDGOALS) PYTHON=python3.11))
	$(PYTHON) -m venv --clear .venv

# Torch is installed aloud, since on Linux it can be a download of several GB.
.venv/.base: pyproject.toml constraints.txt $(if $(KEPT),,new-venv)
	$(BIN)/python -m pip install -c constraints.txt torch
	$(BIN)/python -m pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@

# Triton lies apart, so that all other tests run without it. Torch 2.11 comes with this version.
.venv/triton/.done: .venv/.dev
	$(BIN)/python -m pip install -q --no-deps --upgrade --target .venv/triton triton==3.6.0
	touch $@
