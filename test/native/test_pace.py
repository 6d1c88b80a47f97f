"""Paced DDL: stepping back, the budget, and how a wait can end."""

import contextlib
import random
import re
import threading
import time

import psycopg
import pytest

from harness import PATIENCE, Database, background, raises, wait_until
from pacing import (DDL_TIMEOUT, Traffic, columns, create_tables, has_waited, open_transaction,
                    paced, retries, start_blocked, start_queued)

ALTER = "ALTER TABLE a ADD x int"
SPEND_SUBTRANSACTIONS = """LOCK b; DO $$BEGIN FOR i IN 2..50 LOOP
    BEGIN INSERT INTO b VALUES (i); EXCEPTION WHEN raise_exception THEN END; END LOOP; END$$"""


@pytest.fixture
def db(db):
    return create_tables(db)


def stats(db):
    return db.admin.row("SELECT * FROM coord_stats"
                        " WHERE scope = 'dbcoord.ddl' AND datname = current_database()")


def test_traffic_passes_while_ddl_backs_off(db):
    blocker, session = open_transaction(db, "TABLE a"), paced(db)
    future = start_blocked(db, session, ALTER)
    for number in range(2, 50):
        db.admin.run(f"LOCK a IN ROW EXCLUSIVE MODE NOWAIT; INSERT INTO a VALUES ({number})")
    has_waited(db, session, "700ms")
    assert retries(db, session) == 1
    blocker.run("COMMIT")
    future.result(PATIENCE)
    assert columns(db, "a") == ["id", "x"]
    assert re.match(rf'NOTICE: waiting for AccessExclusiveLock on "public.a", held by process'
                    rf' {blocker.pid} \(application "report"\) in a transaction that began',
                    session.notices[0])


def test_without_pacing_ddl_queues_ahead_of_traffic(db):
    blocker, session = open_transaction(db, "TABLE a"), paced(db)
    session.run("SET dbcoord.pace_ddl = off")
    future = start_queued(db, session, ALTER)
    has_waited(db, session, "100ms")
    with raises("55P03"):
        db.admin.run("SELECT; LOCK a IN ROW EXCLUSIVE MODE NOWAIT")
    blocker.run("COMMIT")
    future.result(PATIENCE)
    assert retries(db, session) == 0


def test_guard_turns_pacing_on_and_off(db):
    open_transaction(db, "TABLE a")
    session = db.connect()
    session.run("SET lock_timeout = 20; SELECT coord_migrate_guard(lock_timeout_ms => 100)")
    session.run("ALTER TABLE b ADD x serial UNIQUE")
    assert session.one("SHOW lock_timeout") == "100ms"
    with raises(*DDL_TIMEOUT):
        session.run(ALTER)
    session.run("SELECT coord_migrate_release()")
    with raises("55P03") as caught:
        session.run(ALTER)
    assert caught.value.diag.message_primary == "canceling statement due to lock timeout"


def test_settings_of_a_guard_survive_attempts(db):
    session = db.connect()
    session.run("SET lock_timeout = '7s'")
    session.run("SELECT coord_migrate_guard()")
    session.run("SET lock_timeout = '9s'")
    with raises("42P01"):
        session.run("CREATE TABLE n (id serial PRIMARY KEY REFERENCES missing)")
    assert session.one("SHOW lock_timeout") == "9s"
    session.run("SELECT coord_migrate_release()")
    assert session.one("SHOW lock_timeout") == "7s"


@pytest.mark.parametrize("command, after", [("SET LOCAL", ("7s", "1s")), ("SET", ("2s", "3s"))])
def test_settings_that_a_trigger_changes(db, command, after):
    db.admin.run(f"""CREATE FUNCTION change() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN
            {command} lock_timeout = '2s'; {command} deadlock_timeout = '3s'; END$$;
        CREATE EVENT TRIGGER change ON ddl_command_end EXECUTE FUNCTION change()""")
    for statement in (ALTER, "CREATE INDEX CONCURRENTLY ON a (x)"):
        session = paced(db, "7s")
        session.run(statement)
        assert (session.one("SHOW lock_timeout"), session.one("SHOW deadlock_timeout")) == after


def test_stepping_back_frees_every_table_of_the_statement(db):
    blocker = open_transaction(db, "INSERT INTO b VALUES (2)")
    future = start_blocked(db, paced(db), "ALTER TABLE a ADD x int REFERENCES b")
    db.admin.run("SELECT; LOCK a, b IN ROW EXCLUSIVE MODE NOWAIT")
    blocker.run("COMMIT")
    future.result(PATIENCE)
    assert columns(db, "a") == ["id", "x"]


def test_past_the_budget(db):
    blocker, session = open_transaction(db, "INSERT INTO b VALUES (2)"), paced(db, "300ms")
    started = time.monotonic()
    with raises(*DDL_TIMEOUT) as caught:
        session.run("ALTER TABLE a ADD x int REFERENCES b")
    assert time.monotonic() - started >= 0.3
    error = caught.value.diag
    assert error.message_primary.startswith(
        'could not get ShareRowExclusiveLock on "public.b": timed out after ')
    assert f'held by process {blocker.pid} (application "report")' in error.message_detail
    assert error.message_hint.startswith("Nothing was changed.")
    assert columns(db, "a") == ["id"]
    assert session.row("SELECT current_setting('lock_timeout') a,"
                       " current_setting('deadlock_timeout') b") == ("300ms", "1s")
    assert db.admin.all("SELECT event, id, blocked_by FROM coord_events WHERE pid = %s"
                        " ORDER BY occurred_at", session.pid)[-1] == (
        "timeout", "public.b", [blocker.pid])
    counts = stats(db)
    assert (counts.acquired, counts.timeouts, counts.waiting) == (0, 1, 0)
    assert counts.total_wait_time >= 300


def test_timeout_can_be_caught(db):
    open_transaction(db, "TABLE a")
    paced(db, "50ms").run(f"""DO $$BEGIN {ALTER};
        EXCEPTION WHEN lock_not_available THEN ALTER TABLE b ADD x int; END$$""")
    assert (columns(db, "a"), columns(db, "b")) == (["id"], ["id", "x"])


def test_work_does_not_count_against_lock_timeout(db):
    db.admin.run("CREATE FUNCTION slow() RETURNS int LANGUAGE sql"
                 " AS 'SELECT 7 FROM pg_sleep(0.2)'")
    paced(db, "10ms", max_stall="10ms").run("ALTER TABLE a ADD x int DEFAULT slow()")
    assert db.admin.one("SELECT x FROM a") == 7


def test_renaming_a_database_waits_for_its_users_as_ever(db):
    """The server counts its sleeps there, and every signal would end one."""
    db.admin.run(f"CREATE DATABASE {db.name}_old")
    user = psycopg.connect(db.server.dsn(f"{db.name}_old"))
    session = paced(db)
    future = session.start(f"ALTER DATABASE {db.name}_old RENAME TO {db.name}_new")
    wait_until(lambda: future.done() or db.admin.all(
        "SELECT FROM pg_locks WHERE pid = %s AND classid = 'pg_database'::regclass"
        " AND mode = 'AccessExclusiveLock'", session.pid))
    has_waited(db, session, "500ms")
    user.close()
    future.result(PATIENCE)
    db.admin.run(f"DROP DATABASE {db.name}_new")


def test_patience_grows_under_overlapping_transactions(db):
    """The table is never free, and no transaction ends within the first attempt."""
    stop = threading.Event()

    def traffic(client, seconds):
        while not stop.is_set():
            client.run(f"SELECT pg_sleep({seconds}) FROM a")

    clients = [background(traffic, db.connect(), s) for s in (0.13, 0.17, 0.23, 0.29)]
    wait_until(lambda: db.admin.one("SELECT count(*) = 4 FROM pg_locks l JOIN pg_database d"
                                    " ON d.oid = database AND datname = current_database()"
                                    " WHERE relation = 'a'::regclass"))
    try:
        paced(db).start(ALTER).result(PATIENCE)
    finally:
        stop.set()
    for client in clients:
        client.result(PATIENCE)
    assert columns(db, "a") == ["id", "x"]


def test_busy_partitions_need_a_longer_stall_and_the_hint_says_so(db):
    db.admin.run("CREATE TABLE p (id int) PARTITION BY LIST (id);" + "".join(
        f"CREATE TABLE p{n} PARTITION OF p FOR VALUES IN ({n});" for n in range(12)))
    alter = "ALTER TABLE p ADD x int"

    def timeout():
        """None if the readers happened to pause together."""
        session = paced(db, "1s", max_stall="20ms")
        return session.start(f"BEGIN; {alter}; ROLLBACK").exception(PATIENCE)

    with contextlib.ExitStack() as stack:
        for n in range(12):
            stack.enter_context(Traffic(db, f"TABLE p{n}; SELECT pg_sleep(0.1)")).flows()
        error = wait_until(timeout).diag
        assert (error.sqlstate, error.constraint_name) == DDL_TIMEOUT
        assert "within dbcoord.ddl_max_stall. Raise that" in error.message_hint
        paced(db, max_stall="5s").start(alter).result(PATIENCE)
    assert columns(db, "p") == ["id", "x"]


def test_coord_ddl_paces_one_statement(db):
    blocker, session = open_transaction(db, "LOCK a IN SHARE MODE"), db.connect()
    session.run("SET lock_timeout = '7s'")
    for statement in (ALTER, "COMMENT ON TABLE a IS 'not paced'"):
        for timeout in (0, 50):
            with raises(*DDL_TIMEOUT):
                session.run("SELECT coord_ddl(%s, %s)", statement, timeout)
    for statement, sqlstate in [(None, "22004"), ("", "22023"), (f"{ALTER}; {ALTER}", "22023"),
                                ("COMMIT", "0A000"),
                                ("CREATE INDEX CONCURRENTLY ON b (id)", "25001")]:
        with raises(sqlstate):
            session.run("SELECT coord_ddl(%s)", statement)

    session.run("BEGIN")
    future = start_blocked(db, session, f"SELECT coord_ddl('{ALTER}', -1)")
    blocker.run("COMMIT")
    assert future.result(PATIENCE) is True
    assert session.row("SELECT current_setting('lock_timeout') a,"
                       " current_setting('dbcoord.pace_ddl') b") == ("7s", "off")
    session.run("COMMIT")
    assert columns(db, "a") == ["id", "x"]


def test_views_show_the_wait(db):
    blocker, session = open_transaction(db, "TABLE a"), paced(db)
    future = start_blocked(db, session, ALTER)
    assert db.admin.row("SELECT scope, id, key, mode, granted, blocked_by FROM coord_locks"
                        " WHERE pid = %s", session.pid) == (
        "dbcoord.ddl", "public.a", None, "AccessExclusiveLock", False, [blocker.pid])
    assert db.admin.row("SELECT pid, application_name, state, waiters FROM coord_blockers") == (
        blocker.pid, "report", "idle in transaction", 1)
    assert db.admin.row("SELECT event, scope, id, application_name, blocked_by,"
                        " blocker_application_name FROM coord_events WHERE pid = %s",
                        session.pid) == (
        "ddl retry", "dbcoord.ddl", "public.a", "migration", [blocker.pid], "report")
    assert stats(db).waiting == 1

    blocker.run("COMMIT")
    future.result(PATIENCE)
    session.run("ALTER TABLE b ADD x int")
    counts = stats(db)
    assert (counts.acquired, counts.contended, counts.waiting, counts.holding) == (2, 1, 0, 0)
    assert db.admin.all("SELECT FROM coord_locks UNION ALL SELECT FROM coord_blockers") == []


def test_prepared_transaction_as_blocker(db):
    blocker = open_transaction(db, "INSERT INTO a VALUES (2)")
    xid = blocker.one("SELECT pg_current_xact_id()::text")
    blocker.run("PREPARE TRANSACTION 'pace'")
    try:
        with raises(*DDL_TIMEOUT) as caught:
            paced(db, "50ms").run(ALTER)
        assert f"held by prepared transaction {xid}" in caught.value.diag.message_detail
        future = start_blocked(db, paced(db), ALTER)
        assert db.admin.row("SELECT pid, gid, waiters FROM coord_blockers") == (None, "pace", 1)
    finally:
        blocker.run("COMMIT PREPARED 'pace'")
    future.result(PATIENCE)
    assert columns(db, "a") == ["id", "x"]


def test_autovacuum_gives_way(make_server):
    """Its own deadlock_timeout would never come, for a statement or within a transaction."""
    db = Database(make_server({"autovacuum_naptime": 1, "deadlock_timeout": "1h"}))
    for name in "ab":
        db.admin.run(f"""CREATE TABLE {name} WITH (fillfactor = 10,
                             autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1)
                         AS SELECT generate_series(1, 30000) id""")
    db.admin.run("CREATE FUNCTION alter_b() RETURNS void LANGUAGE sql"
                 " AS 'ALTER TABLE b ADD x int'")
    session = paced(db, max_stall="30s")
    wait_until(lambda: db.admin.one("SELECT count(*) = 2 FROM pg_stat_progress_vacuum"
                                    " WHERE relid IN ('a'::regclass, 'b'::regclass)"))
    session.start(f"BEGIN; {ALTER}; SELECT alter_b(); COMMIT").result(PATIENCE)
    assert columns(db, "a") == columns(db, "b") == ["id", "x"]
    assert db.server.log().count("canceling autovacuum task") >= 2


@pytest.mark.parametrize("closed_by", ["ddl", "other"])
def test_real_deadlock(db, closed_by):
    """The DDL is the victim, even if the cycle closes while it is out of the queue."""
    other, session = open_transaction(db, "SET deadlock_timeout = '1h'; TABLE a"), paced(db)
    session.run("BEGIN; DELETE FROM b")
    if closed_by == "ddl":
        delete = start_queued(db, other, "DELETE FROM b")
        alter = session.start(ALTER)
    else:
        alter = start_blocked(db, session, ALTER)
        delete = other.start("DELETE FROM b")
    with raises("40P01"):
        alter.result(PATIENCE)
    delete.result(PATIENCE)
    assert stats(db).deadlocks == 1


def test_deadlock_of_two_that_both_back_off(db):
    first, second = paced(db), paced(db)
    first.run("BEGIN; TABLE b")
    second.run("BEGIN; TABLE a")
    futures = [start_blocked(db, first, ALTER)]
    has_waited(db, first, "100ms")
    futures.append(second.start("ALTER TABLE b ADD x int"))
    errors = [future.exception(PATIENCE) for future in futures]
    assert [error.sqlstate for error in errors if error] == ["40P01"]


def test_deadlock_that_the_rollback_resolves(db):
    """The statement has a and wants b, whose holder has by then asked for a."""
    db.admin.run("""CREATE FUNCTION await_rival() RETURNS int STABLE LANGUAGE plpgsql AS $$BEGIN
        WHILE currval('runs') = 1 AND NOT EXISTS (SELECT FROM pg_locks WHERE NOT granted) LOOP
            PERFORM pg_sleep(0.005);
        END LOOP;
        RETURN 1; END$$;
        CREATE SEQUENCE runs;
        CREATE FUNCTION count_run() RETURNS event_trigger LANGUAGE plpgsql
        AS $$BEGIN PERFORM nextval('runs'); END$$;
        CREATE EVENT TRIGGER count_run ON ddl_command_start EXECUTE FUNCTION count_run()""")
    other = open_transaction(db, "SET deadlock_timeout = '1h'; INSERT INTO b VALUES (2)")
    session = paced(db)
    alter = session.start("ALTER TABLE a ADD x int DEFAULT await_rival() REFERENCES b")
    wait_until(lambda: db.admin.one("SELECT wait_event = 'PgSleep' FROM pg_stat_activity"
                                    " WHERE pid = %s", session.pid))
    other.start("INSERT INTO a VALUES (2)").result(PATIENCE)
    other.run("COMMIT")
    alter.result(PATIENCE)
    assert db.admin.all("SELECT id, x FROM a ORDER BY id") == [(1, 1), (2, 1)]
    assert retries(db, session) >= 1 and stats(db).deadlocks == 0


def test_rewrite_is_not_redone_again_and_again(db):
    """The new column's value comes from b and c, so the statement blocks late."""
    db.admin.run("""CREATE SEQUENCE runs;
        CREATE FUNCTION slow() RETURNS int LANGUAGE plpgsql AS $$BEGIN
            PERFORM nextval('runs'), pg_sleep(0.6); PERFORM FROM b; RETURN (TABLE c); END$$""")
    first = open_transaction(db, "LOCK b")
    open_transaction(db, "LOCK c")
    future = start_blocked(db, paced(db, max_stall="50ms"), f"{ALTER} DEFAULT slow()")
    first.run("COMMIT")
    with raises(*DDL_TIMEOUT) as caught:
        future.result(PATIENCE)
    assert "long work" in caught.value.diag.message_hint
    assert db.admin.one("SELECT last_value FROM runs") == 2
    assert columns(db, "a") == ["id"]


@pytest.fixture(params=["attempt", "back-off"])
def start_waiting(db, request):
    """Start ALTER, to stay in one phase.  Without subtransactions it makes one attempt."""
    open_transaction(db, "TABLE a")

    def start(session):
        if request.param == "back-off":
            return start_blocked(db, session, ALTER)
        return start_queued(db, session, f"{SPEND_SUBTRANSACTIONS}; {ALTER}")
    return start


def test_cancel(db, start_waiting):
    session = paced(db, "1h", max_stall="1h")
    future = start_waiting(session)
    session.conn.cancel()
    with raises("57014") as caught:
        future.result(PATIENCE)
    assert caught.value.diag.message_primary == "canceling statement due to user request"
    assert db.admin.all("SELECT FROM coord_locks") == []
    assert session.one("SELECT current_setting('lock_timeout') FROM pg_sleep(0.05)") == "1h"
    session.run("ALTER TABLE c ADD x int")


@pytest.mark.parametrize("before", ["", f"{SPEND_SUBTRANSACTIONS};"], ids=["back-off", "attempt"])
def test_statement_timeout(db, before):
    open_transaction(db, "TABLE a")
    session = paced(db, max_stall="1h")
    session.run("SET statement_timeout = 200")
    with raises("57014") as caught:
        session.start(before + ALTER).result(PATIENCE)
    assert caught.value.diag.message_primary == "canceling statement due to statement timeout"


def test_terminate(db, start_waiting):
    """The timer that watches an attempt must not fire in a backend that is half gone."""
    for _ in range(20):
        session = paced(db, max_stall="1h")
        future = start_waiting(session)
        db.admin.run("SELECT pg_terminate_backend(%s)", session.pid)
        assert "administrator command" in str(future.exception(PATIENCE))
        db.wait_gone(session)
    assert db.admin.all("SELECT FROM coord_locks") == []
    assert stats(db).waiting == 0


@pytest.mark.parametrize("how", ["cancel", "statement_timeout"])
def test_no_interrupt_is_swallowed(db, how):
    """Attempts end every millisecond or two, by the same flag that these set."""
    open_transaction(db, "TABLE a")
    session = paced(db, "1ms", max_stall="1ms")
    loop = f"""DO $$BEGIN RAISE NOTICE 'running'; LOOP
        BEGIN {ALTER}; EXCEPTION WHEN lock_not_available THEN END; END LOOP; END$$"""
    for _ in range(100):
        session.notices.clear()
        if how == "cancel":
            future = session.start(loop)
            wait_until(lambda: session.notices or future.done())
            db.admin.run("SELECT pg_cancel_backend(%s)", session.pid)
        else:
            future = session.start(f"SET statement_timeout = {random.randint(2, 9)}; {loop}")
        assert isinstance(future.exception(PATIENCE), psycopg.errors.QueryCanceled)
    assert stats(db).timeouts > 0
