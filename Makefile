PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

# Third-party data, which only some results and benchmarks need; see docs/development.md.
H100_DATA ?= ../shared/h100
MODERN_DATA ?= ../shared/modern
DEPLOYMENTS ?= ../shared/deployments
TRACES ?= ../shared/traces
MOONCAKE ?= $(TRACES)/mooncake/conversation_trace.jsonl

.PHONY: install demo lint test pins doc-examples lock install-check test-oldest notebooks

install: .venv/.compiled

# Every extra but those that need PyTorch or Jupyter.
.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	KVSIM_COMPILED=0 $(PIP) --editable ".[dask,live,parquet,text]"
	$(BIN)/python -m compileall -q traces sim validate
	touch $@

# After an edit to one of these, kvsim runs as plain Python until it is compiled again.
CORE := $(wildcard sim/kvsim/*.py) $(shell find $(addprefix sim/kvsim/,cache engines experiments fleet hardware policies tiers) -name '*.py')

.venv/.compiled: .venv/.installed $(CORE)
	$(PIP) --no-deps --editable .
	touch $@

.venv/.dev: .venv/.installed
	KVSIM_COMPILED=0 $(PIP) --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/kvsim compare w1-c --policy no-cache --policy stock --policy peek --policy smith

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

test: lint install
	$(BIN)/pytest -n 2 --dist worksteal

pins: install
	PYTHONPATH=tests $(BIN)/python -m pins.cases

doc-examples: install
	$(BIN)/python tests/test_doc_examples.py

lock:
	$(PYTHON) -m venv --clear build/lock-venv
	build/lock-venv/bin/pip install --quiet --no-compile ".[dev]"
	echo "# The versions that development and CI use. \`make lock\` writes this file." > constraints.txt
	build/lock-venv/bin/pip freeze --exclude kvsim | sed 's/+cpu$$//' >> constraints.txt

install-check:
	PYTHON=$(PYTHON) tests/check_install.sh

test-oldest:
	$(PYTHON) -m venv --clear build/oldest-venv
	grep -v '^requires' pyproject.toml | grep -oE '[a-z0-9-]+>=[0-9.]+' | sed 's/>=/==/' > build/oldest.txt
	build/oldest-venv/bin/pip install --quiet --no-compile --constraint build/oldest.txt \
		--editable ".[dask,live,parquet,text]" hypothesis pytest pytest-xdist
	build/oldest-venv/bin/pytest -n 2 --dist worksteal $(ARGS) --ignore tests/report/test_browser.py \
		--ignore tests/calibration/test_profiler.py --ignore tests/segments/test_segment_check.py

# A new environment holds only what a user would install. The executed copies stay in build/notebooks.
notebooks:
	rm -rf build/notebooks
	$(PYTHON) -m venv --clear build/notebooks-venv
	build/notebooks-venv/bin/pip install --quiet --no-compile --constraint constraints.txt ".[notebooks]"
	cp -R notebooks build/notebooks
	build/notebooks-venv/bin/jupyter-execute --inplace build/notebooks/*.ipynb

# Real engines: docs/conformance.md and docs/validation.md.

.PHONY: engines follow conformance replay-check confirm-cpu confirm-agents confirm-h100

TP ?= 1

engines: install
	$(BIN)/python -m kvsim_validate.engines.install

# As in `make follow ENGINE=vllm RELEASE=0.37.0`.
follow: install
	$(BIN)/python -m kvsim_validate.follow $(ENGINE) $(RELEASE) $(ARGS)

conformance: engines
	$(BIN)/python -m kvsim_validate.conformance $(ARGS)

replay-check: engines
	$(BIN)/python -m kvsim_validate.replay_check $(ARGS)

# A rerun resumes from build/. VLLM_FLAGS and SGLANG_FLAGS are appended to the launch commands.
confirm-cpu confirm-agents confirm-h100: confirm-%: engines
	$(BIN)/python -m kvsim_validate.confirm $* --out build/$@ --report results/$@ $(ARGS) \
		--vllm-flags="--tensor-parallel-size $(TP) $(VLLM_FLAGS)" --sglang-flags="--tp-size $(TP) $(SGLANG_FLAGS)"

# A GPU host with no network: docs/offline.md. There, nothing is installed, so these use no venv.

.PHONY: offline-pack offline-run offline-rehearsal

HOST_PYTHON ?= python3.12

offline-pack:
	$(PYTHON) validate/kvsim_validate/offline pack

offline-run:
	$(PYTHON) validate/kvsim_validate/offline run --out "$(or $(OUT),build/offline-run)" $(ARGS)

offline-rehearsal: install offline-pack
	PYTHONPATH=tools $(BIN)/python -m rehearsal --python $(HOST_PYTHON) --report results/$@

# Results that need no engine: results/README.md.

.PHONY: results accuracy peer coverage checks paper scenarios segment-reuse smith profiles

results: accuracy peer checks paper scenarios segment-reuse smith

accuracy: install
	PYTHONPATH=tools $(BIN)/python -m accuracy.attention results/accuracy
	PYTHONPATH=tools $(BIN)/python -m accuracy.replicas $(H100_DATA) results/accuracy
	PYTHONPATH=tools $(BIN)/python -m accuracy.replicas $(MODERN_DATA) results/accuracy-modern
	PYTHONPATH=tools $(BIN)/python -m accuracy.replicas $(MODERN_DATA) results/accuracy-deployments --deployments
	PYTHONPATH=tools $(BIN)/python -m accuracy.fleets $(H100_DATA) results/accuracy-fleet
	PYTHONPATH=tools $(BIN)/python -m accuracy.unseen_models $(H100_DATA) $(MODERN_DATA) results/accuracy-models
	PYTHONPATH=tools $(BIN)/python -m accuracy.ranges $(H100_DATA) $(MODERN_DATA) results
	PYTHONPATH=tools $(BIN)/python -m accuracy.distributions $(MODERN_DATA) results/accuracy

peer: install
	PYTHONPATH=tools $(BIN)/python -m accuracy.peer $(H100_DATA) $(MODERN_DATA) results

coverage: install
	$(BIN)/python tools/coverage_of_commands.py $(DEPLOYMENTS)

checks: install
	$(BIN)/python results/check/generate.py
	$(BIN)/python results/check/generate.py $(MODERN_DATA)/truth/requests

paper: install
	$(BIN)/python results/paper/reproduce.py --mooncake $(MOONCAKE) $(ARGS)

scenarios segment-reuse: install
	$(BIN)/python results/$@/generate.py

smith: install
	$(BIN)/python results/smith/generate.py $(TRACES)
	$(BIN)/python results/smith/presets.py $(MOONCAKE)
	$(BIN)/python results/smith/agents.py $(TRACES)/weka_claude_code

profiles: install
	PYTHONPATH=tools $(BIN)/python -m accuracy.refit $(H100_DATA) $(MODERN_DATA)

# Speed and memory: docs/speed.md.

.PHONY: peer-runs bench bench-all bench-engines

PEERS := build/peers-venv

$(PEERS)/.installed: benchmarks/peers.txt
	$(PYTHON) -m venv --clear $(PEERS)
	$(PEERS)/bin/pip install --quiet --pre --only-binary :all: --requirement $<
	touch $@

peer-runs: install $(PEERS)/.installed
	PYTHONPATH=tools $(BIN)/python -m accuracy.peer $(H100_DATA) $(MODERN_DATA) results $(PEERS)

bench: install $(PEERS)/.installed
	$(BIN)/python benchmarks/peers.py $(MOONCAKE) $(PEERS) $(ARGS)

bench-engines: engines
	$(BIN)/python benchmarks/eviction_engines.py $(MOONCAKE) $(ARGS)

bench-all: bench
	$(BIN)/python benchmarks/mooncake.py $(MOONCAKE)
	$(BIN)/python benchmarks/hybrid.py $(MOONCAKE)
	$(BIN)/python benchmarks/deployments.py $(MOONCAKE)
	$(BIN)/python benchmarks/hitrate.py $(MOONCAKE)
	$(BIN)/python benchmarks/routing.py $(MOONCAKE)
	$(BIN)/python benchmarks/read_traces.py $(MOONCAKE)
	$(BIN)/python benchmarks/scale.py $(MOONCAKE)
	$(BIN)/python benchmarks/eviction.py $(MOONCAKE)
	$(BIN)/python benchmarks/policies.py
	$(BIN)/python benchmarks/smith.py
	$(BIN)/python benchmarks/sweep.py
	$(BIN)/python benchmarks/plan.py $(MOONCAKE)
	$(BIN)/python benchmarks/record.py
	$(BIN)/python benchmarks/growth.py
