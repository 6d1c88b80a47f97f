"""dbcoord.max_waiters and dbcoord.max_locks."""

import psycopg
import pytest

from harness import Database, raises, wait_until

pytestmark = pytest.mark.server({"dbcoord.max_waiters": 2, "max_prepared_transactions": 0,
                                 "max_locks_per_transaction": 64})

TAKE = "SELECT coord_lock_many(%s, ARRAY(SELECT generate_series(1, %s)), session => true)"


def budget(db):
    return db.admin.row("SELECT lock_budget_used, lock_budget FROM coord_stats_info")


def test_waiters_are_capped_across_databases_except_for_guards(db, make_db):
    elsewhere = make_db()
    for database in db, elsewhere:
        database.connect().run("SELECT coord_lock('s', 1, session => true), coord_migrate_guard()")
        database.connect().start("SELECT coord_migrate_guard()")
        wait_until(lambda: database.admin.all(
            "SELECT FROM coord_locks WHERE NOT granted AND datname = current_database()"))
        database.connect().start("SELECT coord_lock('s', 1, -1) WHERE random() < 1")
        database.wait_blocked(database.sessions[-1])

    with raises("55P03", "coord_queue_full") as caught:
        db.admin.run("SELECT coord_lock('s', 1, -1) WHERE random() < 1")
    assert "dbcoord.max_waiters" in caught.value.diag.message_hint
    with raises("55P03", "coord_guard_timeout"):
        db.admin.run("SELECT coord_migrate_guard(timeout_ms => 10)")
    assert db.admin.one("SELECT coord_lock('s', 'free') WHERE random() < 1")

    db.admin.run("SELECT pg_terminate_backend(%s)", elsewhere.sessions[-1].pid)
    db.wait_gone(elsewhere.sessions[-1])
    with raises("55P03", "coord_lock_timeout"):
        db.admin.run("SELECT coord_lock('s', 1, 1) WHERE random() < 1")


@pytest.mark.parametrize("then", ["SHOW dbcoord.max_waiters", "SELECT setting FROM pg_settings"
                                  " WHERE name = 'dbcoord.max_waiters'"])
def test_loading_in_a_parallel_query_keeps_the_limits(db, then):
    db.admin.run("""
        CREATE TABLE t AS SELECT generate_series(1, 50) AS id;
        CREATE FUNCTION key_of(id int) RETURNS bigint LANGUAGE plpgsql PARALLEL RESTRICTED
        AS $$BEGIN RETURN coord_key('s', id); END$$""")
    session = db.connect(options="-c parallel_setup_cost=0 -c parallel_tuple_cost=0"
                                 " -c min_parallel_table_scan_size=0")
    assert "Gather" in str(session.all("EXPLAIN ANALYZE SELECT key_of(id) FROM t"))
    assert session.one(then) == "2" and session.notices == []


def test_an_error_while_the_settings_are_defined_ends_the_connection(make_server):
    """It would otherwise go on with only some of them."""
    db = Database(make_server({"shared_preload_libraries": ""}))
    session = db.connect(client_encoding="LATIN1")
    session.run("SELECT length(set_config('dbcoord.default_timeout', chr(8364), false))")
    with pytest.raises(psycopg.OperationalError, match="no equivalent in encoding"):
        session.run("SELECT coord_lock('s', 1)")
    db.wait_gone(session)


def test_greedy_connections_leave_room_for_a_newcomer(db):
    grabs = [db.connect().start("SELECT count(coord_lock(%s, i, session => true))"
                                " FROM generate_series(1, 50000) i", f"greedy {n}")
             for n in range(12)]
    assert [grab.exception().sqlstate for grab in grabs] == ["54000"] * 12
    used, limit = budget(db)
    assert limit - 12 <= used <= limit

    newcomer = db.connect()
    newcomer.run("CREATE TABLE t AS SELECT 1 AS a")
    assert newcomer.one(TAKE, "newcomer", 64)


def test_with_stock_locks_one_greedy_connection_blocks_logins(db):
    greedy = db.connect()
    with raises("53200"):
        greedy.run("SELECT count(pg_advisory_lock(i)) FROM generate_series(1, 1000000) i")
    try:
        with pytest.raises(psycopg.OperationalError, match="out of shared memory"):
            db.connect()
    finally:
        greedy.close()
        wait_until(lambda: db.admin.start("SELECT FROM pg_locks").exception() is None)


def test_the_budget_is_exact_counts_intents_and_is_returned(db):
    db.admin.run(f"ALTER DATABASE {db.name} SET dbcoord.max_locks = 10")
    first, second = db.connect(), db.connect()
    first.run(TAKE, "a", 70)
    second.run(TAKE, "b", 67)
    assert budget(db)[0] == 9
    with raises("54000"):
        second.run("SELECT coord_try_lock('b', 'child', within => '{p:1}')")
    assert budget(db)[0] == 9

    second.run("BEGIN; SELECT coord_lock('b', 'last'), coord_lock('b', 'last')")
    assert budget(db)[0] == 10
    second.run("COMMIT; SELECT pg_advisory_unlock_all()")
    assert budget(db)[0] == 6
    db.admin.run("SELECT pg_terminate_backend(%s)", first.pid)
    db.wait_gone(first)
    assert budget(db)[0] == 0


@pytest.mark.parametrize("setting, configured", [("max_waiters", "2"), ("max_locks", "7")])
def test_only_superusers_set_them_even_before_the_library_is_loaded(db, setting, configured):
    db.admin.run(f"ALTER DATABASE {db.name} SET dbcoord.max_locks = 7")
    session = db.connect(db.role())
    session.start(f"SET dbcoord.{setting} = 99999").exception()  # Refused if preloaded.
    session.run("SELECT coord_lock('s', 1) WHERE random() < 1")
    assert session.one(f"SHOW dbcoord.{setting}") == configured
    with raises("42501"):
        session.run(f"SET dbcoord.{setting} = 99999")

    superuser = db.connect(options=f"-c dbcoord.{setting}=99999")
    superuser.run("SELECT coord_lock('s', 1) WHERE random() < 1")
    assert superuser.one(f"SHOW dbcoord.{setting}") == "99999"


@pytest.mark.parametrize("setting", ["max_waiters", "max_locks"])
def test_a_connection_option_does_not_lift_them(db, setting):
    """The option displaces the configured value, so ignoring it would not be enough."""
    with pytest.raises(psycopg.Error, match="permission denied to set parameter"):
        session = db.connect(db.role(), options=f"-c dbcoord.{setting}=99999")
        session.run("SELECT coord_lock('s', 1)")
