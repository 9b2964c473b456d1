PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test quick demo bench vm image releases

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

vm image: .venv/.e2e
	$(BIN)/pytest -x -v -s tests/install/test_$@.py

releases: .venv/.e2e
	HSGATE_RELEASES="0.8.6 0.9.2 0.10.3 1.0.0 1.1.0 1.2.0" $(BIN)/pytest -q tests/e2e/test_contract.py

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
