"""What a guard alone does about a migration that holds up traffic, and about its replicas."""

import pytest

from guards import GUARD, RELEASE
from harness import PATIENCE, raises
from pacing import DDL_BLOCKING, Traffic, columns, create_tables, has_waited, paced

STALL = "ALTER TABLE a ADD x int; SELECT pg_sleep({})"


@pytest.fixture
def db(db):
    return create_tables(db)


def stall(session, seconds):
    """The SQLSTATEs and reasons of the warnings that the migration draws."""
    warnings = []
    session.conn.add_notice_handler(lambda n: warnings.append((n.sqlstate, n.constraint_name)))
    session.run(STALL.format(seconds))
    return warnings


def test_a_guard_alone_warns_and_then_rolls_back(db):
    session = db.connect()
    session.run(GUARD)
    with Traffic(db) as traffic:
        traffic.flows()
        assert stall(session, 0.8) == [DDL_BLOCKING]
        session.run("ALTER TABLE a DROP x")
        with raises(*DDL_BLOCKING) as error:
            session.run(STALL.format(3600))
    assert " for 3." in error.value.diag.message_primary and columns(db, "a") == ["id"]


@pytest.mark.parametrize("setup", [
    f"{GUARD}; SET dbcoord.online_ddl = off", f"{GUARD}; SET dbcoord.ddl_max_stall = '1min'",
    f"{GUARD}; {RELEASE}; SET dbcoord.pace_ddl = on"], ids=["off", "raised", "no guard"])
def test_where_auto_does_not_roll_back(db, setup):
    session = db.connect()
    session.run(setup)
    with Traffic(db) as traffic:
        traffic.flows()
        stall(session, 3.2)
    assert columns(db, "a") == ["id", "x"]


def test_one_rollback_serves_all_replicas(db):
    def replica(max_stall="100ms", online="limit", first="SELECT 1"):
        session = paced(db, max_stall=max_stall, online=online)
        session.run(f"BEGIN; {first}")
        session.run("ALTER TABLE a ADD x int")
        try:
            session.run("SELECT pg_sleep(0.15)")
        finally:
            session.run("ROLLBACK")

    with Traffic(db) as traffic, raises(*DDL_BLOCKING) as original:
        traffic.flows()
        replica()
    for same in [{}, {"max_stall": "50ms"}, {"first": "TABLE b"}]:
        with raises(*DDL_BLOCKING) as repeat:  # With no traffic, only the memory can fail it.
            replica(**same)
        assert [(error.value.diag.message_primary, error.value.diag.message_hint)
                for error in (original, repeat)] == [
            (original.value.diag.message_primary, original.value.diag.message_hint)] * 2
    for other in [{"max_stall": "101ms"}, {"online": "off"}, {"online": "on"},
                  {"first": "DELETE FROM b"}, {"first": "SET LOCAL search_path = public, other"}]:
        replica(**other)


def test_analyze_is_not_traffic(db):
    db.admin.run("ALTER TABLE a ADD CONSTRAINT c CHECK (id > 0) NOT VALID")
    session, analyzer = paced(db, max_stall="20ms", online="on"), db.connect()
    session.run("BEGIN; ALTER TABLE a VALIDATE CONSTRAINT c")
    analyzing = analyzer.start("ANALYZE a")
    db.wait_blocked(analyzer)
    has_waited(db, analyzer, "200ms")
    session.run("COMMIT")
    analyzing.result(PATIENCE)
    assert session.notices == []
