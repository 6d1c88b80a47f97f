# Goals that run on a private, throwaway server.

DEV_GOALS = test
PYTHON ?= /usr/bin/python3
.DEFAULT_GOAL = all
.PHONY: $(DEV_GOALS)

test:
	PG_CONFIG='$(PG_CONFIG)' $(PYTHON) -m pytest $(PYTEST_ARGS)
