"""What coord_policy admits, and from whom."""

import pytest

from harness import raises

SET_POLICY = "INSERT INTO coord_policy (scope, timeout_ms) VALUES ('s', 0)"


@pytest.mark.parametrize("values", [
    "'dbcoord.migrate'", "''", "'a:b'", "'s', -2", "'s', 'NaN'", "'s', NULL, -1",
    "'s', NULL, NULL, 0", "'s', NULL, NULL, 'Infinity'", "'s', NULL, NULL, NULL, -1"])
def test_senseless_policies_are_refused(db, values):
    with raises("23514"):
        db.admin.run(f"INSERT INTO coord_policy VALUES ({values})")


def test_only_the_databases_owner_sets_policy(db):
    session = db.connect(db.role())
    for change in SET_POLICY, "UPDATE coord_policy SET timeout_ms = 9", "TRUNCATE coord_policy":
        with raises("42501"):
            session.run(change)
    assert db.connect(db.owner()).run(SET_POLICY).rowcount == 1


def test_a_call_with_no_timeout_takes_the_policys_and_then_the_default(db, holder, session):
    lock = "SELECT coord_lock('account', 42)"
    session.run("SET dbcoord.default_timeout = '20ms'; SET statement_timeout = '5s'")
    with raises("55P03", "coord_lock_timeout"):
        session.run(lock)
    db.admin.run("INSERT INTO coord_policy (scope, timeout_ms) VALUES ('account', -1)")
    session.run("SET statement_timeout = '100ms'")
    with raises("57014"):
        session.run(lock)
