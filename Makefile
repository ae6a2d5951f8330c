# Each target sets up .venv first, so a machine needs only Python and make.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest

.PHONY: example test test-oldest lint examples packaging

example: .venv/installed
	$(BIN)/python examples/keras/digits.py

test: .venv/installed
	$(BIN)/pytest -n 2

# The Keras tests on the oldest TensorFlow and Keras that pyproject.toml allows, in a venv of their own.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest -n 2 $$(grep -lE '^import (keras|tensorflow)' tests/test_*.py)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

examples: example
	$(BIN)/python examples/keras/fake_quant.py
	$(BIN)/python examples/keras/text_classifier.py
	$(BIN)/python examples/keras/gestures.py
	$(BIN)/python examples/keras/detector.py

packaging: .venv/installed
	bash .ci/check-packaging $(abspath $(BIN)/python)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --editable ".[tflm,ethos-u]" || echo "No tflite-micro or Vela here: their tests will be skipped."
	touch $@

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --editable ".[dev]" \
		$$(sed -nE 's/^ *"(keras|tensorflow)>=([0-9.]+)",$$/\1==\2/p' pyproject.toml)
	touch $@
