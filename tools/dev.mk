# Goals for working on dbcoord; docs/testing.md describes them.  Each installs
# what it needs (see packages.txt), and uses only private, throwaway servers.

DEV_GOALS = demo psql test test-versions failover sanitize coverage cross bench lint format dist
.DEFAULT_GOAL = all
.PHONY: $(DEV_GOALS)

# Debian's modules are installed for Debian's Python, whichever is on PATH.
PYTHON ?= /usr/bin/python3
$(DEV_GOALS): export PYTHON := $(PYTHON)
$(DEV_GOALS): export PG_CONFIG := $(PG_CONFIG)

demo:
	@tools/provide build server
	@$(PYTHON) tools/demo.py

psql:
	@tools/provide build server
	@$(PYTHON) tools/psql.py $(PSQL_ARGS)

test:
	@tools/provide build server test $(if $(wildcard /etc/debian_version),deb)
	$(PYTHON) -m pytest $(PYTEST_ARGS)

test-versions:
	@tools/provide build server test
	@tools/test-versions

# Its file is not named test_*.py, so that pytest runs it only when told to.
failover:
	@tools/provide build server failover
	$(PYTHON) -m pytest -n 0 test/faults/patroni_failover.py $(PYTEST_ARGS)

sanitize:
	@tools/provide build server test
	$(PYTHON) tools/sanitize.py --ignore=test/integration/test_packages.py $(PYTEST_ARGS)

coverage:
	@tools/provide build server test coverage
	$(PYTHON) tools/line_coverage.py --ignore=test/integration/test_packages.py $(PYTEST_ARGS)

cross:
	@tools/provide build cross
	@tools/cross-compile

bench:
	@tools/provide build server bench
	PYTHONPATH=tools $(PYTHON) test/bench/main.py $(BENCH_ARGS)

lint:
	@tools/provide build format lint
	@tools/lint

format:
	@tools/provide format
	clang-format -i $(wildcard src/*.[ch] src/*/*.[ch] src/*/*/*.[ch])
	$(PYTHON) tools/assemble.py

# The last commit, as a source release for PGXN.
dist:
	@tools/provide dist
	mkdir -p build
	git archive --prefix=dbcoord-$(VERSION_STRING)/ -o build/dbcoord-$(VERSION_STRING).tar.gz HEAD
