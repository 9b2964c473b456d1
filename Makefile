PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test quick demo bench

run: .venv/.gate
	$(BIN)/twistd -n hsgate --config config.yaml

test: .venv/.tox
	$(BIN)/tox

quick: .venv/.test
	$(BIN)/pytest -q

demo: .venv/.e2e
	$(BIN)/python -m bench.demo

bench: .venv/.bench
	$(BIN)/python -m bench $(ONLY)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.gate: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.tox: | $(BIN)/pip
	$(BIN)/pip install --quiet tox
	touch $@

.venv/.test .venv/.e2e .venv/.bench: .venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
