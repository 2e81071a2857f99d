PYTHON ?= $(firstword $(shell command -v python$$(cat .python-version)) python3)
# The torch requirement that pip installs, for example TORCH=torch==2.11.0.
TORCH ?= torch
BIN := .venv/bin

# Before Python 3.15, poll() overflows on a timeout of more than 24 days, which fails every model download.
ifeq ($(shell test "$${HF_HUB_ETAG_TIMEOUT:-0}" -gt 86400 2>/dev/null && echo too-long),too-long)
export HF_HUB_ETAG_TIMEOUT := 86400
endif

.PHONY: serve test test-extended lint bench-install

# make serve MODEL=HuggingFaceTB/SmolLM3-3B ARGS="--port 9000"
serve: .venv/installed-serve
	$(BIN)/gramserve serve $(MODEL) $(ARGS)

test: .venv/installed-test
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-extended: .venv/installed-test .venv/installed-ray .venv/installed-fuzz
	$(BIN)/pytest -m extended $(ARGS)

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-install: .venv/installed-bench

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install "$(TORCH)" --editable "$(if $(filter serve,$*),.,.[$*])"
	touch $@
