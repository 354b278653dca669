PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint bench

demo: $(VENV)/.all
	$(VENV)/bin/python examples/train_char_lm.py $(ARGS)

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.lint $(VENV)/.all
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.bench
	$(VENV)/bin/python -m benchmarks $(ARGS)

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# One marker file for each extra that is installed.
$(addprefix $(VENV)/.,all test lint bench): $(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
