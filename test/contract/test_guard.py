"""The migration guard: its forms, its wait, its errors and its legacy key."""

import psycopg
import pytest

from guards import (BOUND_GUARD, CALL, FORMS, GUARD, OLD_KEY, RELEASE, TRY, advisory_locks, holding,
                    start_waiting)
from harness import PATIENCE, Database, Session, background, raises


def test_connections_take_turns_in_every_form(db):
    holder, waiter = holding(db), db.connect(db.role())
    for form in [*FORMS, "SELECT coord_try_migrate_guard(timeout_ms => -1)"]:
        assert waiter.one(TRY) is False
        turn = start_waiting(waiter, form.format(""))
        db.wait_blocked(waiter)
        assert holder.one(RELEASE) is True
        assert turn.result(PATIENCE) is (None if form.startswith("CALL") else True)
        assert holder.one(TRY) is False
        holder, waiter = waiter, holder


def test_databases_have_guards_of_their_own(make_db):
    holding(make_db())
    assert make_db().admin.one(TRY)


def test_try_leaves_the_transaction_usable(db):
    holding(db)
    waiter = db.connect()
    waiter.run("BEGIN")
    assert waiter.one(TRY) is False
    assert waiter.notices == []
    assert waiter.one("SELECT coord_try_migrate_guard(timeout_ms => 50)") is False
    assert waiter.one("SELECT clock_timestamp() - now() >= '50 ms'")


def test_bad_arguments_take_nothing(db):
    for arguments, sqlstate in [
            ("NULL", "22004"), ("''", "22023"), ("repeat('x', 1025)", "54000"),
            ("timeout_ms => -2", "22023"), ("timeout_ms => 'NaN'", "22023"),
            ("lock_timeout_ms => -1", "22023"), ("lock_timeout_ms => 1e10", "22023"),
            ("statement_timeout_ms => 'NaN'", "22023"), ("legacy_class => 1", "22023"),
            ("legacy_key => 1e10::bigint, legacy_class => 1", "22023")]:
        for form in [*FORMS, "SELECT coord_try_migrate_guard({})"]:
            with raises(sqlstate):
                db.admin.run(form.format(arguments))
    with raises("22004"):
        db.admin.run("SELECT coord_migrate_guard(session => NULL)")
    assert advisory_locks(db, db.admin) == 0


def test_second_session_guard_is_an_error(db):
    holder = holding(db)
    for query in [GUARD, TRY, CALL]:
        with raises("55006", "coord_guard_held") as caught:
            holder.run(query)
        assert "session => false" in caught.value.diag.message_hint
    assert holder.one(RELEASE)
    assert advisory_locks(db, holder) == 0
    holder.run(GUARD)
    assert holder.row("SELECT pg_advisory_unlock_all(), coord_migrate_guard()")[1]


def test_release_of_what_is_not_held_warns(db):
    session = db.connect()
    assert session.one(RELEASE) is False
    holder = holding(db, application_name="api")
    assert session.one(RELEASE) is False
    holder.run(RELEASE)
    session.run("BEGIN")
    session.run(BOUND_GUARD)
    assert session.one(RELEASE) is False
    assert not holder.one(TRY)
    start = 'WARNING: migration guard "default" was not released: it is '
    nobody, another, bound = session.notices
    assert nobody == start + "not held by anyone"
    assert another.startswith(f'{start}held by process {holder.pid} (application "api")')
    assert bound == start + "held by this connection until its transaction ends"


def test_transaction_guard_ends_with_its_transaction(db):
    session, other = db.connect(), db.connect()
    for end in ["COMMIT", "ROLLBACK", "ROLLBACK TO s"]:
        session.run("BEGIN; SAVEPOINT s")
        assert session.one(BOUND_GUARD) and session.one(BOUND_GUARD)
        turn = start_waiting(other)
        session.run(end)
        assert turn.result(PATIENCE)
        other.run(RELEASE)
    assert session.notices == []


@pytest.mark.native("Mistakes")
def test_guard_under_a_serializable_snapshot_warns(session):
    session.run("SET default_transaction_isolation = serializable")
    for query in [GUARD, RELEASE, CALL, RELEASE, "BEGIN", BOUND_GUARD]:
        session.run(query)
    [warning] = session.notices
    assert "after this transaction's snapshot" in warning


def test_call_needs_a_transaction_of_its_own(db):
    db.admin.run(f"CREATE FUNCTION f() RETURNS void LANGUAGE plpgsql AS $$BEGIN {CALL}; END$$")
    for query in [f"BEGIN; {CALL}", f"{CALL}; SELECT", "SELECT f()",
                  f"DO $$BEGIN {CALL}; EXCEPTION WHEN no_data_found THEN END$$"]:
        with raises("2D000" if db.differs("Mistakes") else "25001") as caught:
            db.admin.run(query)
        assert db.portable or "SELECT coord_migrate_guard()" in caught.value.diag.message_hint
        db.admin.run("ROLLBACK")
    assert advisory_locks(db, db.admin) == 0


def test_call_in_a_do_block_commits_whether_or_not_it_waits(db):
    db.admin.run("CREATE TABLE t (n int)")
    block = f"""DO $$BEGIN INSERT INTO t VALUES (1); {CALL};
                           INSERT INTO t VALUES (2); ROLLBACK; END$$"""
    holder = holding(db, block)
    turn = start_waiting(db.connect(), block)
    holder.run(RELEASE)
    turn.result(PATIENCE)
    assert db.admin.all("SELECT n FROM t") == [(1,), (1,)]


def test_statement_timeout_runs_on_after_a_failed_try(db):
    holding(db)
    waiter = db.connect()
    waiter.run("SET statement_timeout = '200ms'")
    with raises("57014"):
        waiter.run("SELECT coord_try_migrate_guard(timeout_ms => 10), pg_sleep(%s)", PATIENCE)


def test_cancel_ends_a_wait(db):
    holder, waiter = holding(db), db.connect()
    for form in [*FORMS, "SELECT coord_migrate_guard({}), 1"]:
        turn = start_waiting(waiter, form.format(""))
        db.admin.run("SELECT pg_cancel_backend(%s)", waiter.pid)
        with raises("57014"):
            turn.result(PATIENCE)
        assert advisory_locks(db, waiter) == 0
    holder.run(RELEASE)
    assert waiter.one(TRY)


@pytest.mark.parametrize("key, arguments", [
    (OLD_KEY, f"legacy_key => {OLD_KEY}"), ("7, -9", "legacy_key => -9, legacy_class => 7")])
def test_old_and_new_replicas_take_turns(db, key, arguments):
    old, new = db.connect(), db.connect()
    old.run(f"SELECT pg_advisory_lock({key})")
    for form in FORMS:
        turn = start_waiting(new, form.format(arguments))
        assert "waiting for legacy key " in new.notices[0] and str(old.pid) in new.notices[0]
        old.run(f"SELECT pg_advisory_unlock({key})")
        turn.result(PATIENCE)
        assert not old.one(f"SELECT pg_try_advisory_lock_shared({key})")
        turn = old.start(f"SELECT pg_advisory_lock({key})")
        db.wait_blocked(old)
        new.run(RELEASE)
        turn.result(PATIENCE)
        assert advisory_locks(db, new) == 0


def test_holders_tool_can_take_its_own_key_while_others_wait(db):
    guard = f"SELECT coord_migrate_guard(legacy_key => {OLD_KEY})"
    holder, waiter = holding(db, guard), db.connect()
    turn = start_waiting(waiter, guard)
    assert holder.one("SELECT pg_try_advisory_lock(%s)", OLD_KEY)
    assert holder.one("SELECT pg_advisory_unlock(%s)", OLD_KEY)
    assert not db.admin.one("SELECT pg_try_advisory_lock(%s)", OLD_KEY)
    holder.run(RELEASE)
    assert turn.result(PATIENCE)


def test_guard_is_given_back_when_the_legacy_key_is_not_had(db):
    db.admin.run("SELECT pg_advisory_lock(%s)", OLD_KEY)
    new = db.connect()
    for form in FORMS:
        with raises("55P03", "coord_guard_timeout") as caught:
            new.run(form.format(f"timeout_ms => 10, legacy_key => {OLD_KEY}"))
        assert f"legacy key {OLD_KEY} is held by process {db.admin.pid}" in str(caught.value)
        assert advisory_locks(db, new) == 0


def test_transaction_guard_through_pgbouncer(db, pgbouncer):
    db.admin.run("CREATE TABLE counter AS SELECT 0 AS n")

    def count():
        session = Session(pgbouncer)
        for _ in range(10):
            session.run("BEGIN")
            session.run(BOUND_GUARD)
            assert session.one("SHOW lock_timeout") == "3s"
            session.run("UPDATE counter SET n = %s", session.one("SELECT n FROM counter") + 1)
            session.run("COMMIT")
            assert session.one("SHOW lock_timeout") == "0"
        session.close()

    for replica in [background(count) for _ in range(8)]:
        replica.result(PATIENCE)
    assert db.admin.one("SELECT n FROM counter") == 80
    assert db.admin.one(TRY)


def test_session_guard_left_in_a_pool_is_noticed(pgbouncer):
    with psycopg.connect(pgbouncer, autocommit=True) as first:
        first.execute(GUARD)
    with psycopg.connect(pgbouncer, autocommit=True) as second, raises("55006", "coord_guard_held"):
        second.execute(GUARD)


def test_standby_refuses_guards_and_steps_but_answers_probes(make_server):
    primary = make_server()
    db = Database(primary)
    db.admin.run("BEGIN; SELECT coord_once('seed'); COMMIT")
    standby = Session(make_server(primary=primary).dsn(db.name))
    for query in [GUARD, BOUND_GUARD, TRY, CALL, "SELECT coord_once('seed'), 1"]:
        with raises("25006"):
            standby.run(query)
    assert standby.one(RELEASE) is False
    assert standby.row("SELECT coord_step_done('seed') a, coord_step_done('x') b") == (True, False)


@pytest.mark.native("Mistakes")
@pytest.mark.parametrize("call", ["coord_migrate_guard(chr(8364))", "in_the_context()"])
def test_a_name_that_the_client_cannot_read_does_not_fail_a_warning(db, call):
    db.admin.run("""CREATE FUNCTION in_the_context() RETURNS bool LANGUAGE plpgsql
                    AS $$BEGIN PERFORM coord_migrate_guard('€'); RETURN true; END$$""")
    session = db.connect(client_encoding="LATIN1")
    session.run("BEGIN ISOLATION LEVEL SERIALIZABLE")
    assert session.one(f"SELECT {call}") and len(session.notices) == 1


def test_null_means_the_default_and_infinity_no_limit(db):
    for value, shown in [("NULL", "3s"), ("'Infinity'", "0"), ("0", "0"), ("0.1", "1ms")]:
        db.admin.run(f"SELECT coord_migrate_guard('default', NULL, {value}, NULL)")
        assert db.admin.one("SHOW lock_timeout") == shown
        db.admin.run(RELEASE)


def test_idle_in_transaction_timeout_still_ends_a_holder(db):
    holder = holding(db)
    holder.run("BEGIN; SET idle_in_transaction_session_timeout = 50")
    assert db.admin.one(GUARD)
    db.wait_gone(holder)


def test_parallel_query_under_the_guard(db):
    holder = holding(db)
    holder.run("SELECT set_config(name, 'on', false) FROM pg_settings"
               " WHERE name IN ('force_parallel_mode', 'debug_parallel_query')")
    assert "Gather" in holder.all("EXPLAIN SELECT current_setting('lock_timeout')")[0][0]
    assert holder.one("SELECT current_setting('lock_timeout')") == "3s"
    assert holder.one(RELEASE) and holder.notices == []
