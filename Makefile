# Every target sets up what it needs in .venv first.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PROTO := proto/midplan/proto/v1/runner.proto
MINIMAL := examples/minimal
UNIT := controller/tests runner/tests e2e/tests/unit
# These start a command or a browser for each test.
SLOW := e2e/tests/unit/test_commands.py e2e/tests/unit/test_report_page.py
CLUSTERED := e2e/tests/cluster e2e/tests/e2e examples
protoc = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto -I$(MINIMAL) \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(2)

.PHONY: help demo test check lint unit go clustered e2e e2e-all zoo matrix soak bench proto clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / {printf "  make %-8s %s\n", $$1, $$2}' Makefile

demo: $(READY) ## Show the wedge and the cure side by side
	@$(BIN)/midplan demo

test: lint ## Run every check and test that needs no Docker
	MIDPLAN_CLUSTER=local $(BIN)/python e2e/run.py $(UNIT) e2e/tests/go $(CLUSTERED) $(ARGS)

check: lint ## Run lint and the quick tests, in about a minute
	$(BIN)/pytest -q -n 4 --dist worksteal controller/tests e2e/tests/unit $(addprefix --ignore=,$(SLOW))

unit: $(READY) ## Run the tests that need no cluster
	$(BIN)/pytest -q $(UNIT)

go: $(READY) ## Run the Go example against real faults. On Debian it fetches Go itself
	$(BIN)/pytest -q -rs e2e/tests/go

clustered: $(READY)
	MIDPLAN_CLUSTER=local $(BIN)/python e2e/run.py $(CLUSTERED)

e2e: $(READY) ## Run the core e2e tests, on kind if it works. MIDPLAN_* names one experiment; ARGS go to pytest
	@$(BIN)/python e2e/run.py $(ARGS)

e2e-all: $(READY) ## Run every e2e test, the zoo and the real operators, on kind
	@MIDPLAN_CLUSTER=kind $(BIN)/python e2e/run.py --all $(ARGS)

zoo: $(READY) ## Run the zoo on kind, and record afresh the histories that `make check` judges
	@MIDPLAN_CLUSTER=kind $(BIN)/python e2e/run.py e2e/tests/kind/test_zoo.py --record-zoo

matrix: $(READY) ## Run every policy against every fault, into artifacts/matrix.html
	@mkdir -p artifacts
	@$(BIN)/midplan matrix --json artifacts/matrix.json --html artifacts/matrix.html

soak: $(READY) ## Run five minutes of random faults over 20 objects
	@$(BIN)/midplan soak

lint: $(READY) ## Run ruff, mypy, import-linter and the stub check
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && \
	$(call protoc,$$out,$(PROTO) $(MINIMAL)/worker.proto) && \
	diff --from-file=$(MINIMAL) $$out/worker_pb2* && \
	diff -r -x __pycache__ -x __init__.py -x '*.proto' $$out/midplan/proto/v1 $(dir $(PROTO)) || \
	{ echo "The gRPC stubs are out of date: run 'make proto'."; exit 1; }

bench: $(READY) ## Measure each figure beside its baseline. ARGS='--json FILE' saves them
	@$(BIN)/python e2e/benchmarks/run.py $(ARGS)

proto: $(READY) ## Regenerate the gRPC stubs
	$(call protoc,proto,$(PROTO))
	$(call protoc,$(MINIMAL),$(MINIMAL)/worker.proto)

clean: ## Remove .venv and saved test artifacts
	rm -rf .venv artifacts

$(READY): pyproject.toml constraints.txt
	@[ "$(OS)" != Windows_NT ] || \
	{ echo "Windows is not supported. Run midplan in WSL 2, where it works as on Linux."; exit 1; }
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	{ echo "midplan needs Python 3.11 or later: try 'make PYTHON=python3.11 $(MAKECMDGOALS)'."; exit 1; }
	@echo "Installing into .venv (about a minute, once)" >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	@$(BIN)/python -m compileall -q proto controller/src runner/src e2e/src
	@touch $@
