PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint types docs installs bench

.venv/installed: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: .venv/installed
	$(BIN)/repertory demo

# Many tests start processes, which would each compile the source if bytecode were not kept. Many also wait, so there
# is one more runner than there are cores.
test: .venv/installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q --dist worksteal -n $$(($$(getconf _NPROCESSORS_ONLN) + 1))

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy finds a package by its folder's name, so the source folders are linked under that name.
types: .venv/installed
	mkdir -p .typecheck/repertory
	for folder in storage actors extensions hosts; do ln -sfn ../../$$folder .typecheck/repertory/$$folder; done
	$(BIN)/mypy

# The test follows every link and anchor of the manual.
docs: .venv/installed
	$(BIN)/pytest -q tests/project/test_docs.py -k "link or lists"
	PYTHONPATH=tests $(BIN)/python -m support.api_reference

# The demo must run outside the checkout with no extras, installed from a wheel and from git.
installs: .venv/installed
	set -e; checkout=$$PWD; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; cd "$$scratch"; \
	git clone --quiet "$$checkout" source; \
	"$$checkout/$(BIN)/python" -m pip wheel --quiet --no-deps ./source; \
	"$$checkout/$(BIN)/python" -m venv bare; \
	for origin in repertory-*.whl "git+file://$$checkout"; do \
		bare/bin/pip install --quiet --disable-pip-version-check "$$origin"; \
		bare/bin/repertory demo >/dev/null; \
		bare/bin/pip uninstall --quiet --yes repertory; \
	done

# With PEERS=FOLDER, the peers' drivers run beside ours.
bench: .venv/installed
	$(BIN)/python tests/benchmarks/compare.py $(if $(PEERS),--peers $(PEERS))
	$(BIN)/python tests/benchmarks/large_requests.py
	$(BIN)/python tests/benchmarks/large_requests.py --conversations 4 --images 10 --pieces 20
