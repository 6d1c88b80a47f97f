"""coord_locks: what is held and awaited now."""

import os
import threading
from datetime import timedelta

import pytest

from harness import Database, Session, background, wait_until

HERE = "FROM coord_locks WHERE datname = current_database()"
CHURN_READINGS = int(os.environ.get("CHURN_READINGS", 300))


def locks(session, columns):
    return session.all(f"SELECT {columns} {HERE} ORDER BY {columns}")


def test_a_holder_and_a_waiter(db):
    role = db.role()
    holder, waiter = db.connect(role, application_name="api"), db.connect(application_name="job")
    before = db.admin.one("SELECT now()")
    holder.run("BEGIN; SELECT coord_lock('account', 42), coord_lock('account', 42)")
    waiting = waiter.start("SELECT coord_lock('account', 42, -1, 'shared', true)")
    db.wait_blocked(waiter)

    awaited, held = db.admin.all(f"SELECT *, clock_timestamp() AS now {HERE} ORDER BY granted")
    name = ("account", "42", 4097093253131737194, None)
    assert held[:13] == (holder.pid, db.name, role, "api", "idle in transaction", *name,
                         "exclusive", False, True, 2)
    assert awaited[:13] == (waiter.pid, db.name, "postgres", "job", "active", *name,
                            "shared", True, False, 0)
    assert (held.blocked_by, awaited.blocked_by) == ([], [holder.pid])
    assert before < held.since < awaited.since
    assert timedelta(0) < awaited.duration < held.duration <= held.now - held.since

    holder.run("COMMIT")
    assert waiting.result()
    assert locks(db.admin, "pid, granted, hold_count") == [(waiter.pid, True, 1)]
    assert db.admin.one(f"SELECT since {HERE}") > awaited.now


def test_modes_levels_intents_and_legacy_keys(db):
    db.admin.run("""BEGIN;
        SELECT coord_lock('a', 1, within => '{p:x}', legacy_key => 7);
        SELECT coord_lock('a', 1, session => true);
        SELECT coord_lock('b', '', mode => 'shared', within => '{p:x}')""")
    assert locks(db.admin, "scope, id, mode, session") == [
        ("a", "1", "exclusive", False), ("a", "1", "exclusive", True), ("b", "", "shared", False),
        ("dbcoord.legacy", "7", "intent exclusive", False),
        ("p", "x", "intent exclusive", False), ("p", "x", "intent shared", False)]


def test_a_waiter_shows_the_lock_in_its_way_and_those_ahead_of_it(db):
    child, parent, late = db.connect(), db.connect(), db.connect()
    child.run("BEGIN; SELECT coord_lock('c', 1, within => '{p:x}')")
    parent.start("SELECT coord_lock('p', 'x', -1)")
    db.wait_blocked(parent)
    late.start("SELECT coord_lock('c', 2, -1, within => '{p:x}')")
    db.wait_blocked(late)
    assert db.admin.all(f"SELECT scope, mode, blocked_by {HERE} AND NOT granted ORDER BY since") \
        == [("p", "exclusive", [child.pid]), ("p", "intent exclusive", [parent.pid])]


def test_stock_and_prepared_locks_have_no_scope(db):
    stock, waiter = db.connect(), db.connect()
    stock.run("SELECT pg_advisory_lock(-5), pg_advisory_lock_shared(-1, -2)")
    waiter.start("SELECT pg_advisory_lock(-5)")
    db.wait_blocked(waiter)
    db.admin.run("BEGIN; SELECT coord_lock('account', 42); PREPARE TRANSACTION 'in the view'")
    rows = locks(db.admin, "key, granted, key_class, scope, pid, mode, blocked_by")
    db.admin.run("ROLLBACK PREPARED 'in the view'")
    assert rows == [(-5, False, None, None, waiter.pid, "exclusive", [stock.pid]),
                    (-5, True, None, None, stock.pid, "exclusive", []),
                    (-2, True, -1, None, stock.pid, "shared", []),
                    (4097093253131737194, True, None, None, None, "exclusive", [])]


def test_guards_and_paced_ddl_appear(db):
    reader, migrator, replica = db.connect(), db.connect(), db.connect()
    db.admin.run("CREATE TABLE t (a int)")
    reader.run("BEGIN; TABLE t")
    migrator.run("SELECT coord_migrate_guard('app', lock_timeout_ms => 0)")
    migrator.start("ALTER TABLE t ADD b int")
    replica.start("SELECT coord_migrate_guard('app')")
    expected = [("dbcoord.ddl", False, migrator.pid, "AccessExclusiveLock", [reader.pid]),
                ("dbcoord.migrate", False, replica.pid, "exclusive", [migrator.pid]),
                ("dbcoord.migrate", True, migrator.pid, "exclusive", [])]
    wait_until(lambda: locks(db.admin, "scope, granted, pid, mode, blocked_by") == expected)


def test_paced_ddl_names_its_table_during_its_first_wait(db):
    """A transaction with no subtransaction to spare waits in one piece."""
    reader, migrator = db.connect(), db.connect()
    db.admin.run("CREATE TABLE t (); CREATE TABLE u ()")
    reader.run("BEGIN; TABLE u")
    migrator.run("LOAD 'dbcoord'; SET dbcoord.pace_ddl = on; SET dbcoord.ddl_max_stall = '1h'")
    migrator.run("BEGIN;" + "SAVEPOINT s; INSERT INTO t DEFAULT VALUES; RELEASE s;" * 60)
    migrator.start("ALTER TABLE u ADD a int")
    db.wait_blocked(migrator)
    assert locks(db.admin, "scope, id") == [("dbcoord.ddl", "public.u")]


def test_ids_show_their_first_128_bytes(db):
    db.admin.run("SELECT coord_lock_many('s', %s::text[], session => true)",
                 ["a" * 1024, "b" + "é" * 100])
    assert locks(db.admin, "id") == [("a" * 128,), ("b" + "é" * 63,)]


def test_the_view_is_fresh_within_a_transaction(db):
    db.admin.run("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE pg_stat_activity")
    assert locks(db.admin, "pid") == []
    db.connect(application_name="new").run("SELECT coord_lock('s', 1, session => true)")
    assert locks(db.admin, "application_name") == [("new",)]


@pytest.mark.parametrize("encoding, latin, japanese", [
    ("UTF8", "é", "鍵"), ("LATIN1", "é", r"\xe9\x8d\xb5"), ("SQL_ASCII", "é", "鍵")])
def test_names_from_databases_of_other_encodings(make_db, encoding, latin, japanese):
    sources = [make_db("ENCODING LATIN1"), make_db("ENCODING EUC_JP")]
    for source, name in zip(sources, "é鍵"):
        holder, other = (source.connect(client_encoding="UTF8") for _ in range(2))
        holder.run("SELECT coord_lock(%s, %s::text, session => true)", name, name)
        assert not other.one("SELECT coord_try_lock(%s, %s::text, 1)", name, name)

    reader = make_db(f"ENCODING {encoding}").connect(client_encoding="UTF8")
    for source, shown in zip(sources, (latin, japanese)):
        where = f"WHERE datname = '{source.name}'"
        for view in ("coord_locks", "coord_events", "coord_hot_locks"):
            assert reader.all(f"SELECT scope, id FROM {view} {where}") == [(shown, shown)]
        assert reader.all(f"SELECT scope FROM coord_stats {where}") == [(shown,)]


def test_under_churn_every_lock_has_its_name(db):
    """Connections come and go too, and some outgrow their home page of hold infos."""
    stop = threading.Event()
    work = ["""DO $$ BEGIN FOR i IN 1..3000 LOOP
                   PERFORM coord_lock('turn', i / 2, -1, within => ARRAY['top:' || i]); COMMIT;
               END LOOP; END $$""",
            """DO $$ BEGIN FOR i IN 1..100 LOOP
                   PERFORM coord_lock('many', gen_random_uuid()) FROM generate_series(1, 100);
                   COMMIT;
               END LOOP; END $$""",
            "SELECT coord_lock('brief', 1, -1, session => true), pg_advisory_lock_shared(1)"]

    def churn(query):
        while not stop.is_set():
            session = Session(db.dsn())
            session.run(query)
            session.close()

    db.admin.run("SELECT pg_advisory_lock_shared(1)")
    workers = [background(churn, query) for query in work * 2]
    named = readings = 0
    try:
        while readings < CHURN_READINGS or named < 100:
            rows = db.admin.all(f"""
                SELECT pid, scope, key, granted, mode,
                       CASE WHEN scope IS NULL THEN 1 ELSE coord_key(scope, id) END AS its_key
                {HERE}""")
            assert [row for row in rows if row.key != row.its_key] == []
            assert db.admin.pid in [row.pid for row in rows]
            exclusive = [row.key for row in rows if row.granted and row.mode == "exclusive"]
            assert len(exclusive) == len(set(exclusive))
            named += len(exclusive)
            readings += 1
    finally:
        stop.set()
    for worker in workers:
        worker.result()


def test_more_locks_than_there_is_room_to_name(make_server):
    db = Database(make_server({"max_connections": 10, "dbcoord.max_locks": 100000,
                               "max_locks_per_transaction": 2000}))
    greedy, other = db.connect(), db.connect()
    other.run("SELECT coord_lock('other', 1, session => true)")
    greedy.run("BEGIN; SELECT coord_lock_many('s', ARRAY(SELECT generate_series(1, 40000)))")
    total, named = db.admin.row("SELECT count(*), count(scope) AS named FROM coord_locks")
    assert total == 40001 and 30000 < named < total
    assert db.admin.one("SELECT unnamed_locks FROM coord_stats_info") == total - named
    assert not other.one(
        "SELECT bool_or(coord_try_lock('s', i)) FROM generate_series(1, 40000, 40) i")

    waiting = greedy.start("SELECT coord_lock('other', 1, -1)")
    db.wait_blocked(greedy)
    assert db.admin.all("SELECT scope, id FROM coord_locks WHERE NOT granted") == [("other", "1")]
    other.run("SELECT coord_unlock_all()")
    assert waiting.result()

    greedy.run("COMMIT")
    other.run("BEGIN; SELECT coord_lock_many('s', ARRAY(SELECT generate_series(1, 30000)))")
    assert db.admin.one("SELECT count(scope) FROM coord_locks") == 30000
    assert db.admin.row("SELECT acquired, holds FROM coord_stats WHERE scope = 's'") \
        == (70000, 40000)
