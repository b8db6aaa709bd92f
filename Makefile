PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The torch of the tests. With no version, pip would take the newest: a CUDA build of several GB.
TORCH ?= torch==2.13.0
comma := ,
# The tests start many interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test campaign lint bench wheel-check test-all golden

demo: $(VENV)/.has-davsim
	@rm -rf .demo && cp -r docs/examples .demo
	@cd .demo && PATH="$(BIN):$$PATH" sh demo.sh

test: $(VENV)/.has-test
	"$(BIN)/python" -m pytest -q -rs -n auto

# ARGS="--seed 1" tries other cases and other changes.
campaign: $(VENV)/.has-test
	PYTHONPATH=tests "$(BIN)/python" -m campaign $(ARGS)

lint: $(VENV)/.has-lint
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: $(VENV)/.has-test
	@for script in tests/benchmarks/bench_*.py; do "$(BIN)/python" $$script || exit; done

# The wheel, and a git URL, each in a clean environment outside the checkout.
wheel-check:
	PYTHON="$(PYTHON)" sh tests/install_check.sh

# The oldest and the newest that we support.
test-all:
	$(MAKE) test PYTHON=python3.10 VENV=.venv-3.10 PINS="'numpy==1.26.*'"
	$(MAKE) test PYTHON=python3.13 VENV=.venv-3.13 PINS="--upgrade numpy"

# After a deliberate change to an op's bytes, its rules or the trace format.
golden: $(VENV)/.has-test
	"$(BIN)/davsim" rules > docs/rules.md
	DAVSIM_UPDATE_GOLDEN=1 "$(BIN)/python" -m pytest -q -k golden

EXTRAS_test = [test$(EXTRAS:%=$(comma)%)]
EXTRAS_lint = [lint,torch,dask]

$(VENV)/.has-%: pyproject.toml
	test -d "$(VENV)" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install -q -e ".$(EXTRAS_$*)" $(if $(findstring torch,$(EXTRAS_$*)),"$(TORCH)") $(PINS)
	@touch "$@"
