"""Ahead, proved and retired: what goes each way, and what traffic sees meanwhile."""

import pytest

from guards import GUARD, RELEASE, start_waiting
from harness import PATIENCE, Database, raises, wait_until
from online_ddl import (BLOCK, CHECK, GATE, INDEX, KEY, NO_WORKERS, PHASES, TOO_LONG, WRITE,
                        assert_done, create_tables, hold_jobs, jobs, migrator, stopped_at,
                        unfinished, wait_behind, wait_done, wait_idle, workers)
from pacing import DDL_TIMEOUT, Traffic, open_transaction, start_blocked

UNIQUE = INDEX.replace("INDEX", "UNIQUE INDEX")
BLOCKED = """SELECT DISTINCT relation::regclass::text FROM pg_locks JOIN pg_class ON oid = relation
             WHERE pid = %s AND relkind IN ('r', 'p')
               AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'AccessExclusiveLock')"""


@pytest.fixture
def db(db):
    return create_tables(db)


def scans_while_blocking(db, *statements):
    """Does the last statement read a table in full while it blocks that? Nothing is kept.

    Event triggers count the rows that the last run of the statement has read.
    """
    db.admin.run("""
        CREATE OR REPLACE FUNCTION count_rows() RETURNS event_trigger LANGUAGE plpgsql AS $$BEGIN
            RAISE WARNING '% %', tg_event, (SELECT sum(seq_tup_read) FROM pg_stat_xact_user_tables
                                            WHERE relname IN ('orders', 'early', 'late')); END$$;
        CREATE EVENT TRIGGER a ON ddl_command_start EXECUTE FUNCTION count_rows();
        CREATE EVENT TRIGGER b ON ddl_command_end EXECUTE FUNCTION count_rows()""")
    session = migrator(db)
    session.run("BEGIN")
    for statement in statements:
        session.notices.clear()
        session.run(statement)
    counts = [int(notice.split()[-1]) for notice in session.notices if "ddl_command" in notice]
    session.run("ROLLBACK")
    return counts[-1] > counts[-2]


@pytest.mark.parametrize("script", [
    "CREATE INDEX ON orders USING hash (day)", "CREATE UNIQUE INDEX ON events (day)",
    "ALTER TABLE orders ADD UNIQUE (day)", "ALTER TABLE events ADD PRIMARY KEY (day)",
    "ALTER TABLE orders ADD CHECK (day > 0), ALTER day SET NOT NULL, ADD UNIQUE (day)",
    "ALTER TABLE events ADD CHECK (day < extract(year FROM now()))", KEY,
    "SELECT count(*) FROM orders | ALTER TABLE orders ADD CHECK (day > 0)",
    "COMMENT ON TABLE orders IS '' | CREATE TABLE new (n int) | " + UNIQUE,
    "CREATE INDEX ON orders (day) | CREATE UNIQUE INDEX ON orders (gated(day)) | " + KEY,
    "CREATE UNIQUE INDEX u ON orders (day) | ALTER TABLE orders DROP CONSTRAINT orders_pkey,"
    " ADD PRIMARY KEY USING INDEX u",
    "ALTER TABLE orders ADD n int CHECK (n > 0) REFERENCES customers",
    "ALTER TABLE orders ADD n int DEFAULT 1 | ALTER TABLE orders ALTER n SET NOT NULL,"
    " ADD CHECK (n > 0 OR day < 0), ADD FOREIGN KEY (n) REFERENCES customers",
    "ALTER TABLE events ADD n int | ALTER TABLE events ADD FOREIGN KEY (n) REFERENCES customers",
    "ALTER TABLE orders DROP CONSTRAINT old_key | " + KEY,
    "ALTER TABLE orders DROP CONSTRAINT old_check | ALTER TABLE orders ADD CHECK (id > -5)",
    "ALTER TABLE orders DROP CONSTRAINT orders_pkey, ALTER id DROP NOT NULL"
    " | ALTER TABLE orders ALTER id SET NOT NULL",
    f"{BLOCK} | CREATE INDEX ON orders (lower(note)) WHERE day > 3",
])
def test_what_is_online(db, script):
    if "old_" in script:
        db.admin.run(f"{KEY.replace('later', 'old_key')}, ADD CONSTRAINT old_check CHECK (id > 0)")
    assert not scans_while_blocking(db, *script.split(" | "))


@pytest.mark.parametrize("script", [
    f"{BLOCK} | {UNIQUE}", f"{BLOCK} | CREATE INDEX ON orders ((1 / day))", f"{BLOCK} | {KEY}",
    f"DELETE FROM orders WHERE id = 1 | {CHECK}", "ALTER TABLE orders ADD UNIQUE (day) DEFERRABLE",
    "ALTER TABLE orders ADD n int UNIQUE", "ALTER TABLE orders ADD EXCLUDE (day WITH =)",
    "ALTER TABLE orders ADD n int | UPDATE orders SET n = 1 WHERE id = 1"
    " | ALTER TABLE orders ADD CHECK (n > 0)",
    "ALTER TABLE orders ADD n float DEFAULT random() | ALTER TABLE orders ADD CHECK (n < 2)",
    "ALTER TABLE orders DROP CONSTRAINT old_check | ALTER TABLE orders ADD CHECK (id < 999)",
    "ALTER TABLE orders DROP CONSTRAINT old_key | INSERT INTO customers VALUES (2) | " + KEY,
    "CREATE OR REPLACE FUNCTION gated(n int) RETURNS int IMMUTABLE RETURN -n | " + UNIQUE,
])
def test_what_is_on_the_spot(db, script):
    if "old_" in script:
        db.admin.run(f"{KEY.replace('later', 'old_key')}, ADD CONSTRAINT old_check CHECK (id > 0)")
    assert scans_while_blocking(db, *script.split(" | "))


def test_small_tables_and_other_modes_are_on_the_spot(db):
    size = db.admin.one("SELECT pg_relation_size('orders') / 1024 + 8")  # And its TOAST table.
    session = migrator(db)
    for setting, blocked in [(f"online_ddl_min_size = {size + 8}", [("orders",)]),
                             ("online_ddl_min_size = 8", []), ("online_ddl = on", []),
                             ("online_ddl = 'limit'", [("orders",)]),
                             ("online_ddl = off", [("orders",)])]:
        session.run(f"SET dbcoord.{setting}")
        session.run("BEGIN; CREATE INDEX ON orders (day)")
        assert db.admin.all(BLOCKED, session.pid) == blocked, setting
        session.run("ROLLBACK")


def test_any_number_of_indexes_block_nothing(db):
    db.admin.run("CREATE INDEX old ON orders (customer)")
    session = migrator(db)
    session.run(f"BEGIN; {UNIQUE}; DROP INDEX old; CREATE INDEX parts ON events (day);"
                " CREATE INDEX old ON orders (customer, day)")
    assert db.admin.all(BLOCKED, session.pid) == []
    db.admin.run("INSERT INTO orders (day) VALUES (999); INSERT INTO events VALUES (1)")
    session.run("COMMIT")
    session.run(RELEASE)
    assert_done(db, "later", "old", "parts", "early_day_idx", "late_day_idx")


@pytest.mark.parametrize("phase", PHASES[1:])
@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
def test_writes_go_on_in_every_phase_and_reach_the_index(db, phase, isolation):
    session, calls = migrator(db), []
    if isolation != "READ COMMITTED":  # There the index is ready throughout.
        phase = "build"
    session.run(f"BEGIN ISOLATION LEVEL {isolation}; SELECT 1")
    db.admin.run("UPDATE orders SET day = day + 300 WHERE id < 30")
    with stopped_at(db, phase, lambda: calls.append(session.start(UNIQUE))) as pid:
        assert workers(db) == [pid]
        assert jobs(db, "name, kind, state") == [("later", "index", "running")]
        db.admin.run("DELETE FROM orders WHERE id = 3; UPDATE orders SET note = '' WHERE id < 9")
    calls[0].result(PATIENCE)
    session.run("COMMIT")
    session.run(RELEASE)
    wait_done(db, "later")


def test_indexes_of_every_shape_are_sound_under_traffic(db):
    db.admin.run("CREATE UNLOGGED TABLE scratch AS TABLE orders")
    shapes = {"plain": "orders (day)", "partial": "orders (day) INCLUDE (id) WHERE day > 9",
              "unlogged": "scratch (day)", "hash": "orders USING hash (day)",
              "brin": "orders USING brin (day)", "gin": "orders USING gin ((ARRAY[day]))",
              "gist": "orders USING gist (point(day, id))", "parts": "events (day)"}
    session = migrator(db)
    session.run("SET min_parallel_table_scan_size = 0")
    with Traffic(db, "UPDATE orders SET day = day + 1 WHERE id = (SELECT random() * 200)::int;"
                     "INSERT INTO orders (day) VALUES (1)") as traffic:
        for name, on in shapes.items():
            traffic.flows()
            session.run(f"CREATE INDEX {name} ON {on}")
    session.run(RELEASE)
    wait_done(db, *shapes, "early_day_idx", "late_day_idx")
    ones = db.admin.one("SELECT count(*) FROM orders WHERE day + 0 = 1")
    db.admin.run("SET enable_seqscan = off")
    for condition in ["ARRAY[day] @> '{1}'", "point(day, id) <@ box '(1,0),(1,1e9)'"]:
        assert db.admin.one(f"SELECT count(*) FROM orders WHERE {condition}") == ones


@pytest.mark.parametrize("before", ["", f"{BLOCK};"], ids=["ahead", "behind"])
def test_an_old_snapshot_is_not_waited_for_and_not_misled(db, before):
    old = open_transaction(db, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.admin.run("DELETE FROM orders WHERE day = 7")
    session, find = migrator(db), "SELECT count(*) FROM orders WHERE day = 7"
    session.run(f"{before} CREATE INDEX later ON orders (day)")
    session.run(RELEASE)
    for reader in (old, session):
        reader.run("SET enable_seqscan = off")
    assert old.one(find) == 1 and "later" in str(session.all(f"EXPLAIN {find}"))
    assert jobs(db, "phase") == [("waiting for old snapshots",)]
    old.close()
    wait_done(db, "later")
    assert not db.admin.one("SELECT bool_or(indcheckxmin) FROM pg_index")


def test_a_check_refuses_no_write_and_misses_no_row(db):
    """The gate holds the scan. This row does not call it, and has come too late for the scan."""
    check = "ALTER TABLE orders ADD CONSTRAINT later CHECK (note IS NULL AND gated(day) > 0)"
    session, calls = migrator(db), []
    for repair in [None, "DELETE FROM orders WHERE note = 'bad'"]:
        with stopped_at(db, "build", lambda: calls.append(session.start(check))):
            db.admin.run("INSERT INTO orders (note) VALUES ('bad')")
            assert not repair or db.admin.run(repair)
        if not repair:
            with raises("23514", "later"):
                calls[0].result(PATIENCE)
            db.admin.run("DELETE FROM orders WHERE note = 'bad'")
    calls[1].result(PATIENCE)
    session.run(RELEASE)
    assert_done(db, "later")


@pytest.mark.parametrize("statement", [
    "CREATE UNIQUE INDEX ON orders (customer)", "CREATE INDEX ON orders (note)",
    "CREATE INDEX ON orders ((1 / (day - 9)))", "ALTER TABLE orders ADD CHECK (day > 1)",
    "ALTER TABLE orders ALTER day SET NOT NULL", "ALTER TABLE events ADD CHECK (day < 70)",
    "ALTER TABLE orders ADD FOREIGN KEY (day) REFERENCES customers",
    "ALTER TABLE orders ADD n int DEFAULT 2 REFERENCES customers", "CREATE INDEX ON orders (none)"])
def test_the_error_is_the_plain_one(db, statement):
    db.admin.run(TOO_LONG)
    errors, session = [], migrator(db)
    for connection in (db.admin, session):
        with pytest.raises(Exception) as error:
            connection.run(statement)
        diag = error.value.diag
        errors.append((diag.sqlstate, diag.message_primary, diag.constraint_name, diag.table_name))
    assert errors[0] == errors[1]
    session.run(RELEASE)
    assert_done(db)


def test_a_check_is_judged_in_the_migrations_time_zone(db):
    db.admin.run("CREATE TABLE t AS SELECT timestamptz '2020-01-01 23:00+00' AS at")
    session, check = migrator(db), "ALTER TABLE t ADD CHECK (at::date = '2020-01-01')"
    with raises("23514"):
        session.run(f"SET TimeZone = 'Asia/Tokyo'; {check}")
    session.run(f"SET TimeZone = 'America/Lima'; {check}")


def test_a_temporal_key_that_an_old_row_breaks_is_refused(db):
    if db.server.installation.major < 18:
        pytest.skip("temporal keys are new in 18")
    db.admin.run("""
        CREATE TABLE a (id int4range, at int4range, PRIMARY KEY (id, at WITHOUT OVERLAPS));
        CREATE TABLE b (LIKE a);
        INSERT INTO a VALUES ('[1,2)', '[1,5)'); INSERT INTO b VALUES ('[1,2)', '[3,9)')""")
    with raises("23503"):
        migrator(db).run("ALTER TABLE b ADD FOREIGN KEY (id, PERIOD at) REFERENCES a")


@pytest.mark.parametrize("undo", ["ROLLBACK", "ROLLBACK TO s", "SELECT 1 / 0"])
def test_a_rollback_refuses_no_write_from_then_on(db, undo):
    session = migrator(db)
    session.run(f"BEGIN; SAVEPOINT s; {UNIQUE}")
    with raises("23505"):
        db.admin.run("INSERT INTO orders (day) VALUES (1)")
    session.start(undo).exception(PATIENCE)
    db.admin.run("INSERT INTO orders (day) VALUES (1)")
    session.run("COMMIT")
    session.run(RELEASE)
    assert_done(db)


def test_a_rolled_back_key_cascades_no_delete(db):
    session = migrator(db)
    session.run(f"BEGIN; {KEY} ON DELETE CASCADE")
    session.run("ROLLBACK")
    db.admin.run("DELETE FROM customers")
    assert db.admin.one("SELECT count(*) FROM orders") == 200


def test_a_row_that_races_a_key_fails_the_release(db):
    """The second trial's event trigger lets it in, before the statement has its locks."""
    db.admin.run("""
        CREATE FUNCTION pause() RETURNS event_trigger LANGUAGE plpgsql
            AS 'BEGIN IF nextval(''trials'') = 2 THEN PERFORM gated(1); END IF; END';
        CREATE SEQUENCE trials;
        CREATE EVENT TRIGGER pause ON ddl_command_start EXECUTE FUNCTION pause()""")
    session, gate = migrator(db), db.connect()
    gate.run(GATE)
    adding = start_blocked(db, session, KEY)
    db.admin.run("INSERT INTO orders (customer) VALUES (2)")
    gate.close()
    adding.result(PATIENCE)
    with raises("23503") as error:
        session.run(RELEASE)
    assert "(customer)=(2)" in error.value.diag.message_detail
    assert db.connect().one("SELECT coord_try_migrate_guard()")
    db.admin.run("DELETE FROM orders WHERE customer = 2")
    db.admin.run("CALL coord_ddl_finish()")
    assert_done(db, "later")


def test_the_tables_owner_can_cancel_a_superusers_work_ahead(db):
    owner = db.role()
    db.admin.run(f"ALTER TABLE orders OWNER TO {owner}")
    session, calls = migrator(db), []
    with stopped_at(db, "build", lambda: calls.append(session.start(UNIQUE))) as pid:
        db.connect(owner).run("SELECT pg_cancel_backend(%s)", pid)
        with raises("57014"):
            calls[0].result(PATIENCE)
    session.run(RELEASE)
    assert_done(db)


def test_work_ahead_gives_way_to_ddl_and_begins_again(db):
    session, calls = migrator(db), []
    with stopped_at(db, "build", lambda: calls.append(session.start(UNIQUE))):
        db.admin.run("ALTER TABLE orders ADD COLUMN more text")
    calls[0].result(PATIENCE)
    session.run(RELEASE)
    assert_done(db, "later")


def test_a_writer_that_waits_for_the_migration_is_a_deadlock(db):
    session, gate, writer = migrator(db), db.connect(), db.connect()
    session.run("SELECT pg_advisory_lock(7)")
    gate.run(GATE)
    building = session.start(INDEX)
    wait_behind(db, gate)
    waiting = writer.start(f"BEGIN; {WRITE}; SELECT pg_advisory_lock(7)")
    db.wait_blocked(writer)
    gate.close()
    with raises("40P01"):
        building.result(PATIENCE)
    session.close()
    waiting.result(PATIENCE)
    writer.close()
    wait_done(db)


def test_a_replica_that_waits_for_the_guard_is_not_in_the_way(db):
    session, replica = migrator(db), db.connect()
    waiting = start_waiting(replica, GUARD)
    session.run(INDEX)
    assert jobs(db) == [] and not waiting.done()


def test_a_long_writer_times_the_statement_out_and_nothing_is_left(db):
    session = migrator(db)
    session.run("SET lock_timeout = '100ms'")
    writer = open_transaction(db, WRITE)
    with raises(*DDL_TIMEOUT):
        session.run(INDEX)
    writer.close()
    assert_done(db)


def test_a_retired_index_serves_until_its_successor_can(db):
    db.admin.run("CREATE INDEX old ON orders (day); SET enable_seqscan = off")
    session, holding = migrator(db), hold_jobs(db)
    reader = open_transaction(db, "TABLE orders")
    session.run(f"DROP INDEX old; {BLOCK}; CREATE INDEX old ON orders (day, id)")
    assert jobs(db, "kind, phase") == [("index", "waiting to start"),
                                       ("retired index", "waiting for another job")]
    assert "using dbcoord_" in str(db.admin.all("EXPLAIN SELECT * FROM orders WHERE day = 1"))
    holding.close()
    releasing = session.start(RELEASE)
    wait_behind(db, reader)
    assert "using old" in str(db.admin.all("EXPLAIN SELECT * FROM orders WHERE day = 1"))
    wait_until(lambda: any(f"process {reader.pid}" in notice for notice in session.notices))
    reader.run("COMMIT")
    assert releasing.result(PATIENCE)
    assert_done(db, "old")


def test_a_write_that_a_retired_index_would_refuse_is_taken(db):
    db.admin.run("CREATE INDEX old ON orders (note)")
    migrator(db).run(f"DROP INDEX old; {TOO_LONG}")
    wait_done(db)


def test_with_no_free_slot_the_statement_is_done_on_the_spot(make_server):
    db = create_tables(Database(make_server(NO_WORKERS)))
    session = migrator(db)
    session.run(UNIQUE)
    session.run(f"{BLOCK}; CREATE INDEX next ON orders (day)")
    assert_done(db, "later", "next")
    assert [notice.split(" while")[0] for notice in session.notices] == [
        'WARNING: this statement read all of table "public.orders"'] * 2


def test_one_free_slot_is_enough(make_server):
    server = make_server({"max_worker_processes": 1, "max_logical_replication_workers": 0})
    db = create_tables(Database(server))
    session = migrator(db)
    session.run(KEY)
    session.run(RELEASE)
    assert "WARNING" not in str(session.notices)
    assert_done(db, "later")
    wait_idle(db)


def test_a_keyless_subscriber_gets_no_unready_index(make_server):
    server = make_server({"wal_level": "logical"})
    if server.installation.major < 16:
        pytest.skip("its replication uses no other index than a key's")
    source, target = Database(server, extension=False), Database(server)
    for each in (source, target):
        each.admin.run("CREATE TABLE t (n int); ALTER TABLE t REPLICA IDENTITY FULL")
    source.admin.run("CREATE PUBLICATION feed FOR TABLE t")
    source.admin.run("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')")
    target.admin.run(f"CREATE SUBSCRIPTION feed CONNECTION '{source.dsn()}' PUBLICATION feed"
                     " WITH (create_slot = false, copy_data = false)")
    session = migrator(target)
    session.run("BEGIN; CREATE INDEX ON t (n)")
    assert unfinished(target) == [] and target.admin.all(BLOCKED, session.pid) == [("t",)]
