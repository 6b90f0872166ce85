# Each target makes the virtual environment that it needs, with the versions in requirements/.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --constraint requirements/pins.txt
PYTEST := $(BIN)/pytest

.PHONY: demo test lint test-gpu test-doubles gpu-wheels gpu-check test-gpu-check test-compat test-models test-faults test-deploy chaos soak fuzz bench bench-gpu proto clean

demo: .venv-demo/installed
	.venv-demo/bin/rowbank demo $(ARGS)

test: lint
	$(PYTEST) -n 2 --dist loadfile $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: .venv/installed
	ROWBANK_TEST_DEVICE=cuda $(PYTEST) -m trainer tests/devices $(ARGS)
	ROWBANK_TEST_DEVICE=cuda $(PYTEST) $(ARGS)

DOUBLED ?= tests/tiers tests/training tests/recovery tests/core tests/checkpoints tests/follow

test-doubles: .venv/installed
	$(PYTEST) -m trainer tests/devices $(ARGS)
	ROWBANK_TEST_DOUBLES=1 $(PYTEST) -n 2 --dist loadfile $(DOUBLED) $(ARGS)

gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest .whl \
		--python-version $(or $(WHEELS_FOR),3.12) --platform manylinux_2_28_x86_64 \
		--platform manylinux2014_x86_64 --requirement requirements/gpu-check.txt

gpu-check:
	$(PYTHON) -m tests.devices.gpu_check $(ARGS)

test-gpu-check: .venv/installed
	tests/devices/rehearse.sh $(CURDIR)/$(BIN)/python

test-compat: .venv/installed
	$(PYTEST) -m compat tests/compat $(ARGS)

test-models: .venv/installed
	$(PYTEST) -n 2 --dist loadfile -m models tests/public $(ARGS)

FAULTY := tests/security tests/serving tests/moving tests/failures

test-faults: .venv/installed
	$(PYTEST) -n 2 --dist worksteal -m faults -rP --show-capture=stdout $(FAULTY) $(ARGS)

test-deploy: .venv/installed
	deploy/install-tools.sh .tools
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(PYTEST) -m deploy $(ARGS)

TRANSPORTS ?= shm tcp grpc

chaos: .venv/installed
	set -e; for transport in $(TRANSPORTS); do \
		ROWBANK_TRANSPORT=$$transport $(PYTEST) -m long -s tests/recovery/test_chaos.py; done
	$(PYTEST) -m long -s tests/moving

soak: .venv/installed
	set -e; for transport in $(TRANSPORTS); do \
		ROWBANK_TRANSPORT=$$transport $(PYTEST) -m long -s tests/security/test_soak.py; done

fuzz: .venv/installed
	$(PYTEST) -m long tests/security/test_fuzz.py

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)
	$(BIN)/python -m benchmarks.gpu_step $(ARGS)

proto: .venv/installed
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto proto/rowbank_proto/v1/*.proto

clean:
	rm -rf .venv .venv-demo .tools .compat .whl gpu-report.md

.venv-demo/installed: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP_INSTALL) --editable .
	touch $@

.venv/installed: pyproject.toml $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) --editable . --requirement requirements/dev.txt
	$(BIN)/python $(PIP_INSTALL) --no-deps --requirement requirements/no-deps.txt
	touch $@
