# Each target makes the virtual environment that it needs, with the versions in requirements/.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet --constraint requirements/pins.txt
PYTEST := $(BIN)/pytest

.PHONY: demo test lint test-gpu test-doubles gpu-wheels gpu-check test-gpu-check test-compat test-models test-faults test-sample test-programs test-large test-ray test-pairs test-optimizers test-deploy test-install test-oldest test-newest test-containers chaos soak fuzz bench bench-gpu proto clean

demo: .venv-demo/installed
	.venv-demo/bin/rowbank demo $(ARGS)

test: lint
	$(PYTEST) -n 2 --dist loadfile $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(VENV)/installed
	ROWBANK_TEST_DEVICE=cuda $(PYTEST) -m trainer tests/devices $(ARGS)
	ROWBANK_TEST_DEVICE=cuda $(PYTEST) $(ARGS)

DOUBLED ?= tests/tiers tests/training tests/recovery tests/core tests/checkpoints tests/follow

test-doubles: $(VENV)/installed
	$(PYTEST) -m trainer tests/devices $(ARGS)
	ROWBANK_TEST_DOUBLES=1 $(PYTEST) -n 2 --dist loadfile $(DOUBLED) $(ARGS)

gpu-wheels:
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --dest .whl \
		--python-version $(or $(WHEELS_FOR),3.12) --platform manylinux_2_28_x86_64 \
		--platform manylinux2014_x86_64 --requirement requirements/gpu-check.txt

gpu-check:
	$(PYTHON) -m tests.devices.gpu_check $(ARGS)

test-gpu-check: $(VENV)/installed
	tests/devices/rehearse.sh $(abspath $(BIN))/python

test-compat: $(VENV)/installed
	$(PYTEST) -m compat tests/compat $(ARGS)

test-models: $(VENV)/installed
	$(PYTEST) -n 2 --dist loadfile -m models tests/public $(ARGS)

FAULTY := tests/security tests/serving tests/moving tests/failures

test-faults: $(VENV)/installed
	$(PYTEST) -n 2 --dist worksteal -m faults -rP --show-capture=stdout $(FAULTY) $(ARGS)

test-sample: $(VENV)/installed
	ROWBANK_CHAOS_FAULTS=24 $(PYTEST) -n 2 --dist worksteal -m sample -rP --show-capture=stdout \
		tests/security tests/failures tests/recovery tests/follow $(ARGS)

test-programs: $(VENV)/installed
	$(PYTEST) -n 2 --dist worksteal -m programs $(ARGS)

test-large: $(VENV)/installed
	$(PYTEST) -m large -rP --show-capture=stdout $(ARGS)

test-ray: $(VENV)/installed
	$(BIN)/python $(PIP_INSTALL) "ray[train]"
	$(PYTEST) -m ray tests/public/test_restarts.py $(ARGS)

test-optimizers: $(VENV)/installed
	$(PYTEST) -n 2 -m long -rP --show-capture=stdout tests/follow $(ARGS)

test-pairs: $(VENV)/installed
	deploy/install-tools.sh .tools
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(PYTEST) -n 2 --dist worksteal -m pairs tests/pairs $(ARGS)

test-deploy test-containers: test-%: $(VENV)/installed
	deploy/install-tools.sh .tools
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(PYTEST) -m $* $(ARGS)

test-install: $(VENV)/installed
	$(PYTEST) -m install tests/operations/test_install.py $(ARGS)

# The training suites, less the tests against TorchRec and FBGEMM, which are built for one torch.
TRAINING := tests/training tests/follow tests/models tests/core \
	--ignore-glob='*/test_torchrec.py' --ignore=tests/core/test_oracle.py -k 'not fbgemm'
OLDEST_PYTHON ?= $(shell sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)

# These take the lowest or the highest versions that pyproject.toml admits.
test-oldest: INTERPRETER = $(OLDEST_PYTHON)
test-oldest: RESOLUTION = lowest-direct
test-newest: INTERPRETER = $(PYTHON)
test-newest: RESOLUTION = highest
test-oldest test-newest: test-%: $(VENV)/installed
	$(BIN)/uv venv --quiet --clear --python $(INTERPRETER) .venv-$*
	$(BIN)/uv pip install --quiet --python .venv-$* --resolution $(RESOLUTION) --editable .
	$(BIN)/uv pip install --quiet --python .venv-$* pytest pytest-timeout
	.venv-$*/bin/pytest $(TRAINING) $(ARGS)

TRANSPORTS ?= shm tcp grpc

chaos: $(VENV)/installed
	set -e; for transport in $(TRANSPORTS); do \
		ROWBANK_TRANSPORT=$$transport $(PYTEST) -m long -s tests/recovery/test_chaos.py; done
	$(PYTEST) -m long -s tests/moving
	deploy/install-tools.sh .tools
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(PYTEST) -m long -s tests/pairs

soak: $(VENV)/installed
	set -e; for transport in $(TRANSPORTS); do \
		ROWBANK_TRANSPORT=$$transport $(PYTEST) -m long -s tests/security/test_soak.py; done

fuzz: $(VENV)/installed
	$(PYTEST) -m long tests/security/test_fuzz.py

bench: $(VENV)/installed
	deploy/install-tools.sh .tools
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)
	$(BIN)/python -m benchmarks.gpu_step $(ARGS)

proto: $(VENV)/installed
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=proto --pyi_out=proto proto/rowbank_proto/v1/*.proto

clean:
	rm -rf .venv .venv-* .tools .compat .whl gpu-report

.venv-demo/installed: pyproject.toml requirements/pins.txt
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/python $(PIP_INSTALL) --editable .
	touch $@

$(VENV)/installed: pyproject.toml $(wildcard requirements/*.txt)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP_INSTALL) --editable . --requirement requirements/dev.txt
	$(BIN)/python $(PIP_INSTALL) --no-deps --requirement requirements/no-deps.txt
	touch $@
