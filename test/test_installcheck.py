"""The pg_regress and isolation suites, as `make installcheck` runs them."""

import pytest


def test_installcheck(installation, server):
    diffs = [installation.build_dir / name
             for name in ("regression.diffs", "output_iso/regression.diffs")]
    try:
        output = installation.make("installcheck", env=server.env())
    except RuntimeError as error:
        pytest.fail("\n".join([str(error), *(d.read_text() for d in diffs if d.exists())]))
    assert output.count("tests passed") == 2
