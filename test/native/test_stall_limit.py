"""dbcoord.online_ddl: what becomes of a migration that holds up traffic."""

import random
import re

import psycopg
import pytest

from harness import PATIENCE, raises, wait_until
from pacing import (DDL_BLOCKING, DDL_TIMEOUT, Traffic, columns, create_tables, has_waited,
                    open_transaction, paced, start_blocked, start_queued)
from rewrites import dump, rows, statements_in

ALTER = "ALTER TABLE a ADD x int"

# Any work on table t waits at a gate, so that it lasts until something ends it.
SLOW_TABLE = """
    CREATE TABLE t (id int NOT NULL, n int, ref int); INSERT INTO t VALUES (1, 1, 1);
    CREATE SEQUENCE gate;
    CREATE FUNCTION pause(n int) RETURNS int LANGUAGE plpgsql AS $$BEGIN
        WHILE NOT (SELECT is_called FROM public.gate) LOOP PERFORM pg_sleep(0.005); END LOOP;
        RETURN n; END$$;
    CREATE FUNCTION slow(n int) RETURNS int IMMUTABLE COST 1e6 LANGUAGE plpgsql
        AS 'BEGIN RETURN public.pause(n); END';
    CREATE FUNCTION pause_ddl() RETURNS event_trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM public.pause(1); END'"""
WRITE_T = "SELECT; LOCK t IN ROW EXCLUSIVE MODE"


@pytest.fixture
def db(db):
    return create_tables(db)


def limited(db, online="limit", max_stall="250ms"):
    session = paced(db, max_stall=max_stall, online=online)
    session.run("RESET dbcoord.pace_ddl")  # The limit implies it.
    return session


def events(db):
    return db.admin.all("SELECT event, id FROM coord_events WHERE datname = current_database()"
                        " AND event IN ('ddl blocking', 'ddl hazard')")


KINDS = {
    "index": "CREATE INDEX i ON t (slow(n))",
    "update": "ALTER TABLE t ADD m int; UPDATE t SET m = slow(n)",
    "unique": "ALTER TABLE t ADD UNIQUE (n)",
    "primary key": "ALTER TABLE t ADD PRIMARY KEY (id)",
    "not null": "ALTER TABLE t ALTER n SET NOT NULL",
    "foreign key": "ALTER TABLE t ADD FOREIGN KEY (ref) REFERENCES b",
    "check": "ALTER TABLE t ADD CHECK (slow(n) > 0)",
    "type": "ALTER TABLE t ALTER n TYPE bigint USING slow(n)",
    "volatile default": "ALTER TABLE t ADD m int DEFAULT pause(1)"}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_rolled_back_and_its_hint_works(db, make_db, kind):
    statement = KINDS[kind]
    tables = SLOW_TABLE + ("" if kind == "primary key" else "; ALTER TABLE t ADD PRIMARY KEY (id)")
    db.admin.run(tables)
    if "slow(" not in statement and "pause(" not in statement:
        db.admin.run("CREATE EVENT TRIGGER slow ON ddl_command_end EXECUTE FUNCTION pause_ddl()")
    before, session = (dump(db, "public"), rows(db, "t")), limited(db)

    # Traffic begins at the gate, or a slow machine could reach the limit in an earlier statement.
    migration = session.start(f"INSERT INTO t VALUES (2, 2, 1); {statement}")
    wait_until(lambda: db.admin.all(
        "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'PgSleep'", session.pid))
    with Traffic(db, WRITE_T, clients=2) as traffic:
        with raises(*DDL_BLOCKING) as caught:
            migration.result(PATIENCE)
        traffic.flows()
        error = caught.value.diag
        assert error.message_primary.startswith(
            'canceling migration because it held up traffic on table "public.t" for ')
        assert error.message_detail.startswith("2 connections waited for it")
        assert (dump(db, "public"), rows(db, "t")) == before
        assert events(db) == [("ddl blocking", "public.t")]

        db.admin.run("SELECT nextval('gate')")
        assert statements_in(error.message_hint), error.message_hint
        for step in statement.split("; ")[:-1] + statements_in(error.message_hint):
            session.run(step)
    assert events(db) == [("ddl blocking", "public.t")]  # So no step drew an early warning.

    plain = create_tables(make_db())
    plain.admin.run(f"{tables}; SELECT nextval('gate'); {statement}")
    assert (dump(db, "public"), rows(db, "t")) == (dump(plain, "public"), rows(plain, "t"))


def test_the_warning_is_about_the_statement_and_not_the_queries_that_it_runs(db):
    db.admin.run(f"{SLOW_TABLE}; ALTER TABLE t ADD PRIMARY KEY (id)")
    session, hints = limited(db, online="auto"), []
    session.run("SELECT coord_migrate_guard()")
    session.conn.add_notice_handler(
        lambda n: n.constraint_name == "coord_ddl_blocking" and hints.append(n.message_hint))
    migration = session.start(KINDS["update"])
    wait_until(lambda: db.admin.all(
        "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'PgSleep'", session.pid))
    with Traffic(db, WRITE_T):
        [hint] = wait_until(lambda: hints)
        db.admin.run("SELECT nextval('gate')")
        migration.exception(PATIENCE)
    assert "coord_backfill" in str(statements_in(hint))


def test_a_repeated_error_gives_all_of_the_sql_or_none(db):
    db.admin.run(SLOW_TABLE)
    for length, repeated in (600, 2), (5000, 0):
        statement, hints = f"ALTER TABLE t ADD CHECK (slow(n)::text <> '{'x' * length}')", []
        for _ in range(2):
            with Traffic(db, WRITE_T), raises(*DDL_BLOCKING) as caught:
                limited(db).run(statement)
            hints.append(caught.value.diag.message_hint)
        assert [len(statements_in(hint)) for hint in hints] == [2, repeated]
        assert "x" * length in hints[0] and hints[0].startswith(hints[1])


def test_with_nobody_waiting_a_long_rewrite_completes(db):
    session = limited(db, max_stall="20ms")
    session.run(f"{ALTER} DEFAULT length(pg_sleep(0.2)::text)")
    assert columns(db, "a") == ["id", "x"]


def test_under_off_it_goes_on_with_one_warning(db):
    session = paced(db, max_stall="50ms")
    with Traffic(db):
        session.run(f"BEGIN; {ALTER}")
        wait_until(lambda: session.run("SELECT") and session.notices)
        session.run("SELECT pg_sleep(0.15); COMMIT")
    [warning] = session.notices
    assert warning.startswith('WARNING: this migration has held up traffic on table "public.a"')
    assert columns(db, "a") == ["id", "x"] and events(db) == [("ddl blocking", "public.a")]


@pytest.mark.parametrize("online", ["limit", "on"])
@pytest.mark.parametrize("work", [
    "DO $$BEGIN LOOP PERFORM 1; END LOOP; END$$",
    "DO $$BEGIN LOOP BEGIN PERFORM pg_sleep(1); EXCEPTION WHEN OTHERS THEN END; END LOOP; END$$",
    "DO $$BEGIN PERFORM pg_sleep(60); EXCEPTION WHEN query_canceled THEN END$$; COMMIT",
    "SELECT coord_lease_acquire('job', 1, 'me', 1000, -1)"])
def test_whatever_the_transaction_does_meanwhile(db, online, work):
    db.admin.run("SELECT coord_lease_acquire('job', 1, 'other', 1e6)")
    session = limited(db, online)
    with Traffic(db), raises(*DDL_BLOCKING):
        session.start(f"{ALTER}; {work}").result(PATIENCE)
    assert columns(db, "a") == ["id"]
    session.run("ALTER TABLE b ADD x int")


def test_many_short_statements(db):
    session = limited(db)
    with Traffic(db):
        with raises(*DDL_BLOCKING) as caught:
            session.run(f"BEGIN; {ALTER}")
            wait_until(lambda: not session.run("INSERT INTO b SELECT max(id) + 1 FROM b"))
        assert caught.value.diag.message_hint.startswith("A transaction keeps its locks")
    assert columns(db, "a") == ["id"] and db.admin.all("TABLE b") == [(1,)]


@pytest.mark.parametrize("then", [
    [], ["SAVEPOINT s", "SELECT pg_sleep(60)"], ["SAVEPOINT s", "SELECT 1 / 0", "SELECT"],
    ["""DO $$BEGIN LOOP BEGIN LOOP END LOOP; EXCEPTION WHEN query_canceled THEN END;
        END LOOP; END$$"""]], ids=["idle", "savepoint", "aborted", "caught"])
def test_where_a_cancel_frees_nothing_the_connection_is_ended(db, then):
    session = limited(db)
    session.run(f"BEGIN; {ALTER}")
    if len(then) < 3:
        insert = start_queued(db, db.connect(), "INSERT INTO a VALUES (2)")
    for statement in then:
        session.start(statement).exception(PATIENCE)
    if len(then) == 3:  # An error stops all of the server's timers, but not ours.
        insert = db.connect().start("INSERT INTO a VALUES (2)")

    insert.result(PATIENCE)
    db.wait_gone(session)
    assert re.search(rf"\[{session.pid}\] FATAL:  terminating connection because its migration"
                     r' held up traffic on table "(public\.)?a"', db.server.log())
    assert columns(db, "a") == ["id"] and [event for event, _ in events(db)] == ["ddl blocking"]


def test_an_ended_client_is_told_why(db):
    told = "(?s)FATAL:  55006: terminating connection.*CONSTRAINT NAME:  coord_ddl_blocking"
    with Traffic(db), pytest.raises(RuntimeError, match=told):
        db.server.run("psql", "-X", "-v", "VERBOSITY=verbose", "-c", f"""
            LOAD 'dbcoord'; SET dbcoord.online_ddl = 'limit'; SET dbcoord.ddl_max_stall = 50;
            {ALTER}; DO $$BEGIN LOOP BEGIN LOOP END LOOP;
            EXCEPTION WHEN query_canceled THEN END; END LOOP; END$$""", dbname=db.name)


def test_rollback_to_a_savepoint_does_not_save_the_rest(db):
    session = limited(db)
    with Traffic(db) as traffic:
        session.run("BEGIN; INSERT INTO b VALUES (2); SAVEPOINT s")
        with raises(*DDL_BLOCKING):
            session.run(f"{ALTER}; SELECT pg_sleep(60)")
        traffic.flows()
    for statement in ["SELECT", "COMMIT"]:
        session.run("ROLLBACK TO s")
        with raises(*DDL_BLOCKING):
            session.run(statement)
    assert session.all("TABLE b") == [(1,)]


def test_row_locks(db):
    session = limited(db)
    with Traffic(db, "UPDATE a SET id = id", clients=3), raises(*DDL_BLOCKING) as caught:
        session.run("UPDATE a SET id = id; SELECT pg_sleep(60)")
    assert '"public.a"' in caught.value.diag.message_primary
    assert caught.value.diag.message_detail.startswith("3 connections")


def test_impatient_traffic(db):
    session = limited(db)
    with Traffic(db, options="-c lock_timeout=20") as traffic, raises(*DDL_BLOCKING):
        session.start(f"{ALTER}; SELECT pg_sleep(120)").result(PATIENCE)
    assert traffic.refused > 1


def test_a_statement_that_cannot_be_paced_is_bounded_in_the_queue(db):
    open_transaction(db, "TABLE a")
    with Traffic(db), raises(*DDL_BLOCKING) as caught:
        limited(db).start("VACUUM FULL a").result(PATIENCE)
    assert "pg_repack" in caught.value.diag.message_hint


def test_a_procedure_is_watched_in_each_of_its_transactions(db):
    session = limited(db)
    with Traffic(db), raises(*DDL_BLOCKING):
        session.start(f"""DO $$BEGIN INSERT INTO b VALUES (2); COMMIT;
                          {ALTER}; LOOP END LOOP; END$$""").result(PATIENCE)
    assert (columns(db, "a"), db.admin.all("TABLE b")) == (["id"], [(1,), (2,)])


def test_tries_that_were_rolled_back_do_not_add_up(db):
    open_transaction(db, "TABLE a")
    session = limited(db)
    session.run("BEGIN; SET LOCAL lock_timeout = 20; SAVEPOINT s")
    with Traffic(db):
        for _ in range(40):
            with raises(*DDL_TIMEOUT):
                session.run(ALTER)
            session.run("ROLLBACK TO s")
    session.run("COMMIT")
    assert events(db) == []


@pytest.mark.parametrize("held, waiter", [
    ("SELECT pg_advisory_xact_lock(1)", "SELECT pg_advisory_lock(1)"),
    ("SELECT coord_lock('job', 1)", "SELECT coord_lock('job', 1, -1) WHERE random() < 1"),
    ("SELECT coord_migrate_guard(session => false)", "SELECT coord_migrate_guard()"),
    ("SELECT coord_once('step')", "SELECT coord_once('step'), random()"),
    ("INSERT INTO coord_steps VALUES ('step')", "SELECT coord_once('step'), random()"),
    ("LOCK coord_lease_store", "SELECT coord_lease_acquire('job', 1, 'me', 1000, -1)"),
    (ALTER, "ALTER TABLE a ADD y int"), (ALTER, "CREATE INDEX CONCURRENTLY ON a (id)")])
def test_waits_that_do_not_count(db, held, waiter):
    session, other = limited(db, max_stall="20ms"), paced(db)
    session.run(f"BEGIN; {held}")
    future = other.start(waiter)
    wait_until(lambda: db.admin.all("SELECT FROM pg_stat_activity WHERE pid = %s"
                                    " AND wait_event_type IN ('Lock', 'Extension')", other.pid))
    has_waited(db, other, "100ms")
    session.run("COMMIT")
    future.result(PATIENCE)
    assert events(db) == []


def test_a_concurrent_build_is_not_ended_for_other_ddl(db):
    blocker, session = open_transaction(db, "DELETE FROM a"), limited(db, max_stall="20ms")
    build = start_queued(db, session, "CREATE INDEX CONCURRENTLY ON a (id)")
    other = db.connect(options="-c lock_timeout=100")
    with raises("55P03"):
        other.run("ANALYZE a")
    blocker.run("COMMIT")
    build.result(PATIENCE)


@pytest.mark.parametrize("waiting", [False, True])
def test_coord_blockers_lists_a_migration_that_holds_up_traffic(db, waiting):
    reader, session = open_transaction(db, "TABLE b"), paced(db, max_stall="1h")
    session.run(f"BEGIN; {ALTER}")
    assert db.admin.all("TABLE coord_blockers") == []
    if waiting:
        start_blocked(db, session, "ALTER TABLE b ADD x int")
    for _ in range(2):
        start_queued(db, db.connect(), "TABLE a")
    assert dict(db.admin.all("SELECT pid, waiters FROM coord_blockers")) == {
        session.pid: 2, **({reader.pid: 3} if waiting else {})}


def test_a_real_cancel_keeps_its_error(db):
    session = limited(db, max_stall="1h")
    with Traffic(db):
        future = session.start(f"{ALTER}; SELECT pg_sleep(60)")
        has_waited(db, session, "50ms")
        session.conn.cancel()
        with raises("57014"):
            future.result(PATIENCE)


def test_a_commit_that_races_the_limit_is_whole_or_nothing(db):
    """And no signal of the watch's may strike the next transaction."""
    session, committed, errors = limited(db, max_stall="20ms"), 0, 0
    with Traffic(db):
        for n in range(2, 80):
            try:
                session.run(f"INSERT INTO b VALUES ({n}); LOCK a;"
                            f" SELECT pg_sleep({random.uniform(0.01, 0.035)})")
                committed += 1
            except psycopg.Error as error:
                assert "migration" in str(error) and "held up traffic" in str(error)
                errors += 1
            if session.conn.broken:
                session = limited(db, max_stall="20ms")
            session.run("SELECT pg_sleep(0.002)")
    assert db.admin.one("SELECT count(*) - 1 FROM b") == committed and errors > 0
