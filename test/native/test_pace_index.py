"""Statements with CONCURRENTLY under pacing, and their next run after a failure."""

import pytest

from harness import PATIENCE, raises, wait_until
from pacing import (create_tables, has_waited, open_transaction, paced, start_blocked,
                    start_queued)

CREATE = "CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS i ON t (x)"
REPAIRED = 'NOTICE: index "i" exists but is invalid, rebuilding it'
SKIPPED = 'NOTICE: relation "i" already exists, skipping'


@pytest.fixture
def db(db):
    db.admin.run("CREATE TABLE t AS SELECT 1 AS x")
    return create_tables(db)


@pytest.fixture
def leftover(db):
    """An invalid index i, from a build that met a duplicate."""
    db.admin.run("INSERT INTO t VALUES (1)")
    with raises("23505"):
        db.admin.run(CREATE)
    db.admin.run("DELETE FROM t; INSERT INTO t VALUES (1)")


def indexes(db):
    return dict(db.admin.all("SELECT indexrelid::regclass::text, indisvalid FROM pg_index"
                             " WHERE indrelid = 't'::regclass"))


def oid(db):
    return db.admin.one("SELECT 'i'::regclass::oid")


@pytest.mark.parametrize("statement, after", [
    ("CREATE INDEX CONCURRENTLY i ON t (x)", {"old": True, "i": True}),
    (CREATE, {"old": True, "i": True}),
    ("REINDEX INDEX CONCURRENTLY old", {"old": True}),
    ("REINDEX (CONCURRENTLY) TABLE t", {"old": True}),
    ("DROP INDEX CONCURRENTLY old", {})])
def test_outlasts_lock_timeout(db, statement, after):
    db.admin.run("CREATE INDEX old ON t (x)")
    blocker, session = open_transaction(db, "INSERT INTO t VALUES (2)"), paced(db, "10ms")
    future = start_queued(db, session, statement)
    has_waited(db, session, "150ms")
    db.admin.run("INSERT INTO t VALUES (3)")
    blocker.run("COMMIT")
    future.result(PATIENCE)
    assert indexes(db) == after
    assert session.one("SHOW lock_timeout") == "10ms"


DETACH = "ALTER TABLE p DETACH PARTITION t CONCURRENTLY"


@pytest.fixture
def partitioned(db):
    db.admin.run("CREATE TABLE p (x int) PARTITION BY LIST (x);"
                 " ALTER TABLE p ATTACH PARTITION t FOR VALUES IN (1)")


def assert_detached(db):
    assert db.admin.all("SELECT FROM pg_inherits") == []
    if db.server.installation.major < 19:  # A constraint then takes the bound's place.
        with raises("23514"):
            db.admin.run("INSERT INTO t VALUES (2)")


@pytest.mark.parametrize("read", ["p", "t"])
def test_detach_outlasts_lock_timeout_and_holds_up_nobody(db, partitioned, read):
    reader, session = open_transaction(db, f"TABLE {read}"), paced(db, "10ms")
    future = start_queued(db, session, DETACH)
    has_waited(db, session, "150ms")
    db.admin.run("SELECT; LOCK p, t IN ROW EXCLUSIVE MODE NOWAIT")
    reader.run("COMMIT")
    future.result(PATIENCE)
    assert_detached(db)


def test_interrupted_detach_is_finished_by_its_next_run(db, partitioned):
    reader, session = open_transaction(db, "TABLE p"), paced(db, "10ms")
    with raises("55P03"):
        db.connect(options="-c lock_timeout=10").run(DETACH)
    with raises("55000"):
        db.admin.run(DETACH)
    with raises("25001"):
        session.run(f"SELECT; {DETACH}")
    with raises("55P03", "coord_ddl_timeout"):
        session.run("ALTER TABLE p DETACH PARTITION t FINALIZE")

    future = start_blocked(db, session, DETACH)
    has_waited(db, session, "150ms")
    reader.run("COMMIT")
    future.result(PATIENCE)
    assert_detached(db)


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_leftover_is_repaired(db, leftover, isolation):
    session = paced(db)
    session.run(f"SET default_transaction_isolation = '{isolation}'")
    assert session.run(CREATE).statusmessage == "CREATE INDEX"
    assert session.notices == [REPAIRED]
    assert indexes(db) == {"i": True}
    with raises("23505"):
        session.run("INSERT INTO t VALUES (1)")

    repaired = oid(db)
    session.run(CREATE)
    assert (session.notices, oid(db)) == ([REPAIRED, SKIPPED], repaired)


def test_repair_through_a_prepared_statement(db, leftover):
    session = paced(db)
    assert session.conn.execute(CREATE, binary=True).statusmessage == "CREATE INDEX"
    assert (session.notices, indexes(db)) == ([REPAIRED], {"i": True})


@pytest.mark.parametrize("statement, name", [
    (CREATE, "i"), ("CREATE UNIQUE INDEX CONCURRENTLY i ON t (x)", "i"),
    ("CREATE UNIQUE INDEX CONCURRENTLY ON t (x)", "t_x_idx"),
    ("CREATE UNIQUE INDEX CONCURRENTLY ON t (abs(x), (x + 1), (x + 2)) INCLUDE (x)",
     "t_abs_expr_expr1_x_idx")])
def test_failures_do_not_pile_up(db, statement, name):
    db.admin.run("INSERT INTO t VALUES (1)")
    session = paced(db, "1h")
    for _ in range(4):
        with raises("23505"):
            session.run(statement)
        assert indexes(db) == {name: False}
    assert session.one("SHOW lock_timeout") == "1h"
    db.admin.run("DELETE FROM t")
    session.run(statement)
    assert indexes(db) == {name: True}


def test_the_statement_decides_the_definition(db, leftover):
    paced(db).run("CREATE INDEX CONCURRENTLY IF NOT EXISTS i ON t (x DESC)")
    assert db.admin.one("SELECT pg_get_indexdef('i'::regclass)") \
        == "CREATE INDEX i ON public.t USING btree (x DESC)"


def interrupt(db, statement, blocker):
    """Kill a statement's backend when it waits for a transaction."""
    holder, session = open_transaction(db, blocker), db.connect()
    session.start(statement)
    wait_until(lambda: holder.pid in db.admin.one("SELECT pg_blocking_pids(%s)", session.pid))
    db.admin.run("SELECT pg_terminate_backend(%s)", session.pid)
    db.wait_gone(session)
    holder.run("ROLLBACK")


INVALID = "SELECT indexrelid::regclass::text FROM pg_index WHERE NOT indisvalid ORDER BY 1"


@pytest.mark.parametrize("blocker", [
    "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; TABLE wide", "TABLE wide"
], ids=["before the swap", "after it"])
@pytest.mark.parametrize("statement", [
    "REINDEX INDEX CONCURRENTLY wide_pkey", "REINDEX TABLE CONCURRENTLY wide",
    "REINDEX TABLE CONCURRENTLY parent", "REINDEX SCHEMA CONCURRENTLY public",
    "DROP INDEX CONCURRENTLY wide_body_idx"])
def test_killed_statement_leaves_nothing_after_its_next_run(db, leftover, statement, blocker):
    owner = db.role()
    db.admin.run(f"""CREATE TABLE parent (id int, body text) PARTITION BY LIST (id);
        CREATE TABLE wide PARTITION OF parent (PRIMARY KEY (id)) DEFAULT;
        CREATE INDEX ON wide (body); ALTER SCHEMA public OWNER TO {owner};
        ALTER TABLE wide OWNER TO {owner}; ALTER TABLE parent OWNER TO {owner}""")
    interrupt(db, statement, blocker)
    assert len(db.admin.all(INVALID)) > 1
    session = paced(db)
    session.run(f"SET ROLE {owner}")
    session.run(statement)
    assert db.admin.all(INVALID) == [("i",)]  # Which is another statement's.


def test_index_that_was_half_dropped_is_made_again(db):
    db.admin.run(CREATE)
    interrupt(db, "DROP INDEX CONCURRENTLY i", "TABLE t")
    paced(db).run(CREATE)
    assert indexes(db) == {"i": True}


def test_leftover_that_cannot_be_dropped_is_named(db, partitioned, leftover):
    db.admin.run("CREATE UNIQUE INDEX whole ON ONLY p (x); ALTER INDEX whole ATTACH PARTITION i")
    session = paced(db)
    with raises("55000") as caught:
        session.run(CREATE)
    assert caught.value.diag.message_primary == 'index "i" exists but is invalid'
    assert "REINDEX INDEX CONCURRENTLY" in caught.value.diag.message_hint
    session.run("REINDEX INDEX CONCURRENTLY i")
    assert indexes(db) == {"i": True}


@pytest.mark.parametrize("settings", ["off", "on; SET dbcoord.online_ddl_min_size = 0"])
def test_a_retry_without_concurrently_repairs_it_too(db, leftover, settings):
    session = paced(db)
    session.run(f"SET dbcoord.online_ddl = {settings}")
    session.run(CREATE.replace("CONCURRENTLY", ""))
    session.run("CALL coord_ddl_finish()")
    assert indexes(db) == {"i": True} and "rebuilding it" in session.notices[0]


def test_what_is_not_repaired(db, leftover):
    session = paced(db)
    session.run("CREATE INDEX CONCURRENTLY IF NOT EXISTS i ON a (id)")
    for statement, sqlstate in [("CREATE INDEX CONCURRENTLY i ON a (id)", "42P07"),
                                (f"SELECT; {CREATE}", "25001"),
                                (f"DO $$BEGIN {CREATE}; END$$", "25001")]:
        with raises(sqlstate):
            session.run(statement)
    session.run(f"SET ROLE {db.role()}")
    with raises("42501"):
        session.run(CREATE)
    session.run("RESET ROLE; SET default_transaction_read_only = on")
    with raises("25006"):
        session.run(CREATE)
    session.run("RESET default_transaction_read_only; SET dbcoord.pace_ddl = off")
    session.run(CREATE)
    assert (session.notices, indexes(db)) == ([SKIPPED] * 2, {"i": False})


def test_build_in_progress_is_left_alone(db):
    blocker, builder, session = (open_transaction(db, "INSERT INTO t VALUES (2)"),
                                 db.connect(), paced(db, "10ms"))
    build = start_queued(db, builder, CREATE)
    built = oid(db)
    second = start_queued(db, session, CREATE)
    blocker.run("COMMIT")
    build.result(PATIENCE)
    second.result(PATIENCE)
    assert (session.notices, indexes(db), oid(db)) == ([SKIPPED], {"i": True}, built)


@pytest.mark.parametrize("commits", [True, False])
def test_build_that_has_unlocked_the_table_but_not_yet_committed(db, commits):
    db.admin.run("""
        CREATE FUNCTION pause() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN
            PERFORM pg_advisory_xact_lock(1) WHERE current_setting('application_name') = 'builder';
        END$$;
        CREATE EVENT TRIGGER pause ON ddl_command_end EXECUTE FUNCTION pause();
        SELECT pg_advisory_lock(1)""")
    builder, session = db.connect(application_name="builder"), paced(db, "10ms")
    start_queued(db, builder, CREATE)
    built = oid(db)
    second = start_queued(db, session, CREATE)
    db.admin.run("SELECT pg_advisory_unlock(1)" if commits
                 else f"SELECT pg_cancel_backend({builder.pid})")
    second.result(PATIENCE)
    assert indexes(db) == {"i": True}
    assert (session.notices == [SKIPPED], oid(db) == built) == (commits, commits)


def test_build_of_another_index_is_unharmed(db):
    blocker, session = open_transaction(db, "INSERT INTO t VALUES (2)"), paced(db)
    build = start_queued(db, db.connect(), "CREATE INDEX CONCURRENTLY other ON t (x)")
    second = start_queued(db, session, CREATE)
    blocker.run("COMMIT")
    build.result(PATIENCE)
    second.result(PATIENCE)
    assert (session.notices, indexes(db)) == ([], {"i": True, "other": True})


def test_build_that_fails_meanwhile_is_repaired(db):
    blocker, builder, session = (open_transaction(db, "INSERT INTO t VALUES (2)"),
                                 db.connect(), paced(db))
    build = start_queued(db, builder, CREATE)
    second = start_queued(db, session, CREATE)
    builder.conn.cancel()
    with raises("57014"):
        build.result(PATIENCE)
    blocker.run("COMMIT")
    second.result(PATIENCE)
    assert (session.notices, indexes(db)) == ([REPAIRED], {"i": True})


def test_table_replaced_meanwhile(db, leftover):
    blocker, session = open_transaction(db, "LOCK t"), paced(db)
    future = start_queued(db, session, CREATE)
    blocker.run("CREATE SCHEMA attic; ALTER TABLE t SET SCHEMA attic;"
                " CREATE TABLE t (x int); COMMIT")
    future.result(PATIENCE)
    assert (session.notices, indexes(db)) == ([], {"i": True})
