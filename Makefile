PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable

.PHONY: run test test-all lint quick demo bench vm image upgrade releases servers

run: .venv/.gate
	$(BIN)/twistd -n hsgate --config config.yaml

test: .venv/.dev
	$(MAKE) --no-print-directory --jobs=2 --output-sync lint quick

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

quick: .venv/.dev
	$(BIN)/pytest -q -n auto --dist worksteal -m 'not slow' tests/quick tests/process

test-all: .venv/.dev
	$(BIN)/tox

demo: .venv/.e2e
	$(BIN)/python -m bench.demo

bench: .venv/.bench
	$(BIN)/python -m bench $(ONLY)

vm image upgrade: .venv/.e2e
	$(BIN)/pytest -x -v -s tests/install/test_$@.py

servers: .venv/.dev
	HSGATE_REAL_SERVERS=1 $(BIN)/pytest -q -rP --show-capture=stdout tests/quick/model_proxy/test_servers.py

releases: .venv/.e2e
	HSGATE_RELEASES="0.8.6 0.9.2 0.10.3 1.0.0 1.1.0 1.2.0" $(BIN)/pytest -q tests/e2e -k "test_contract or gets_every_fact or conversations_that or test_long_texts"
	HSGATE_PROXY_SETUPS="$(foreach release,0.8.6 0.9.2 0.10.3 1.0.0 1.1.0 1.2.0,$(release)/openai/32)" $(BIN)/pytest -q tests/e2e/test_model_proxy.py -k "the_marks_tell or outlasts"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

.venv/.gate: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev .venv/.e2e .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/uv
	$(INSTALL) ".[$*]"
	touch $@
