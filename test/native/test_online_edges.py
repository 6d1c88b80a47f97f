"""Where an unfinished job or a shortcut could show, the result is still the plain one."""

import psycopg
import pytest

from guards import RELEASE
from harness import PATIENCE, Session, raises, wait_until
from online_ddl import (BLOCK, FINISH, GATE, INDEX, KEY, TABLES, TOO_LONG, assert_done,
                        create_tables, hold_jobs, jobs, migrator, queue, restart, resume, schema,
                        unfinished, wait_behind, wait_done)

RULE = "CREATE OR REPLACE FUNCTION ok(int) RETURNS bool IMMUTABLE LANGUAGE sql AS 'SELECT $1 > {}'"
DEFERRED = f"{KEY} DEFERRABLE INITIALLY DEFERRED"
MID = """
    CREATE TABLE mid PARTITION OF events FOR VALUES FROM (100) TO (200) PARTITION BY LIST (day);
    CREATE TABLE leaf PARTITION OF mid DEFAULT"""

# What is there before, and the migration's statements.
CASES = {
    "a check whose function is replaced": [
        f"{RULE.format(0)}; ALTER TABLE orders ADD CHECK (ok(day))",
        RULE.format(100), "ALTER TABLE orders ADD CHECK (ok(day))"],
    "a check that fails before it is found true": [
        "UPDATE orders SET note = 'x'",
        "ALTER TABLE orders ADD n int, ADD CHECK (note::int > 0 OR n IS NULL)"],
    "definitions that do not read back as they were": [
        "ALTER TABLE orders ADD status varchar(10)",
        "CREATE INDEX ON orders (day) WHERE status IN ('a', 'b')",
        "CREATE UNIQUE INDEX ON orders (id, (day BETWEEN 1 AND 5 AND id > 0))"],
    "BRIN under an old snapshot": [
        "INSERT INTO orders (day) SELECT generate_series(1, 5000)",
        "BEGIN ISOLATION LEVEL REPEATABLE READ",
        "CREATE INDEX b ON orders USING brin (day) WITH (pages_per_range = 4)", "COMMIT",
        FINISH, "SELECT brin_summarize_new_values('b')"],
    "a loop that reads a retired index": [
        "INSERT INTO orders (note) SELECT generate_series(1, 5000);"
        " CREATE INDEX i ON orders (note); ANALYZE orders", "BEGIN", "DROP INDEX i",
        """DO $$ DECLARE r record; BEGIN FOR r IN SELECT id FROM orders WHERE note = '77' LOOP
           UPDATE orders SET day = 0 WHERE id = r.id; END LOOP; END $$""", "COMMIT"],
    "a deferred key whose parent comes last": [
        "SELECT", "BEGIN", DEFERRED, "INSERT INTO orders (customer) VALUES (2)",
        "SELECT count(*) > 0 FROM pg_constraint", "INSERT INTO customers VALUES (2)", "COMMIT"],
    "a change to what a new key refers to": [
        "SELECT", "BEGIN", KEY, "ALTER TABLE customers ALTER id TYPE int USING id + 1", "COMMIT"],
    "a partition of a retired index": [
        f"{MID}; CREATE INDEX k ON events (day); CREATE INDEX l ON events ((1 / (day + 1)))",
        "BEGIN; DROP INDEX k, l", "CREATE TABLE copy (LIKE early INCLUDING ALL)",
        "ALTER TABLE mid DETACH PARTITION leaf", "COMMIT"],
    "a row that a partition of a retired index would refuse": [
        "TRUNCATE events; CREATE INDEX k ON events ((1 / (day - 3)))",
        "BEGIN; DROP INDEX k", "INSERT INTO early VALUES (3)", "COMMIT"],
    "an invalid part that is adopted": [
        f"{MID}; CREATE INDEX ON ONLY mid (day)", f"{BLOCK}; CREATE INDEX ON events (day)"],
}


def outcome(session, statement):
    try:
        cursor = session.run(statement)
        return cursor.description and cursor.fetchall()
    except psycopg.Error as error:
        return error.sqlstate


@pytest.mark.parametrize("name", CASES)
def test_same_outcome_as_plain(db, name):
    before, *statements = CASES[name]
    results = []
    for mode in ("off", "auto"):
        db.admin.run(f"DROP SCHEMA IF EXISTS s CASCADE; CREATE SCHEMA s;"
                     f" SET LOCAL search_path = s; {TABLES}; {before}")
        session = migrator(db, options=f"-c search_path=s,public -c dbcoord.online_ddl={mode}")
        results.append(([outcome(session, each) for each in [*statements, RELEASE]],
                        schema(db, "s"), jobs(db)))
    assert results[1] == results[0]


def test_a_release_in_a_transaction_that_wrote_does_not_wait_for_itself(db):
    session = queue(create_tables(db), INDEX)
    session.run("BEGIN; UPDATE customers SET id = id")
    resume(db)
    assert session.one(RELEASE) and unfinished(db) == []
    session.run("COMMIT")
    wait_done(db, "later")


def test_a_release_waits_for_a_locked_store(db):
    session, holder = queue(create_tables(db), INDEX), db.connect()
    holder.run("BEGIN; LOCK coord_ddl_job_store")
    release = session.start(RELEASE)
    db.wait_blocked(session)
    holder.run("COMMIT")
    resume(db)
    release.result(PATIENCE)
    assert unfinished(db) == []


def test_a_release_answers_for_what_was_done_under_another_role(db):
    owner, login = db.owner(), db.role("NOINHERIT")
    create_tables(db, owner).admin.run(f"GRANT {owner} TO {login}")
    hold_jobs(db)
    migrator(db, login).run(f"BEGIN; SET ROLE {owner}; {BLOCK}; {INDEX}; RESET ROLE;"
                            f" {RELEASE}; COMMIT")
    assert_done(db, "later")


def test_jobs_are_done_in_a_database_that_is_closed_to_new_connections(db):
    session, outside = migrator(create_tables(db)), Session(db.server.dsn())
    outside.run(f"ALTER DATABASE {db.name} ALLOW_CONNECTIONS false")
    session.run(f"{BLOCK}; {INDEX}")
    session.run(RELEASE)
    outside.run(f"ALTER DATABASE {db.name} ALLOW_CONNECTIONS true")
    outside.close()
    assert unfinished(db) == []


def test_migrations_of_different_tables_do_not_wait_for_each_other(db):
    first, second = migrator(create_tables(db)), db.connect()
    first.run(f"BEGIN; {KEY}")
    second.run("SELECT coord_migrate_guard('other'); SET dbcoord.online_ddl_min_size = 0")
    second.run(f"{BLOCK}; CREATE INDEX other ON early (day)")
    first.run("COMMIT")
    wait_done(db, "later", "other")


def test_an_index_stays_if_the_successor_from_an_earlier_migration_fails(db):
    create_tables(db).admin.run(f"{TOO_LONG}; CREATE INDEX old ON orders (day)")
    session = queue(db, "CREATE INDEX new ON orders (day, note)", "DROP INDEX old")
    resume(db)
    with raises("54000"):
        session.run(RELEASE)
    assert db.admin.one("SELECT count(*) FROM pg_index"
                        " WHERE indrelid = 'orders'::regclass AND indisvalid") == 2


def test_a_failed_index_follows_its_column(db):
    create_tables(db).admin.run(f"{TOO_LONG}; ALTER TABLE orders ADD other text")
    session = migrator(db)
    session.run(f"{BLOCK}; CREATE INDEX i ON orders (note)")
    with raises("54000"):
        session.run(RELEASE)
    session = migrator(db)
    session.run("DELETE FROM orders WHERE note IS NOT NULL;"
                " ALTER TABLE orders RENAME note TO old; ALTER TABLE orders RENAME other TO note")
    session.run(FINISH)
    assert db.admin.one("SELECT pg_get_indexdef('i'::regclass, 1, false)") == "old"


def test_the_index_of_another_connection_does_not_adopt_work_ahead(db):
    gate, session = create_tables(db).connect(), migrator(db)
    gate.run(GATE)
    ours = session.start("CREATE INDEX ours ON early (day gated_ops)")
    wait_behind(db, gate)
    other = db.connect()
    theirs = other.start("CREATE INDEX top ON events (day gated_ops)")
    wait_until(lambda: db.admin.all("SELECT FROM pg_locks WHERE pid = %s AND NOT granted"
                                    " AND locktype = 'advisory'", other.pid))
    gate.close()
    theirs.result(PATIENCE)
    ours.result(PATIENCE)
    session.run(RELEASE)
    assert_done(db, "ours", "top", "early_day_idx", "late_day_idx")


def test_a_rolled_back_check_is_not_in_the_way_of_another_connection(db):
    session, reader = migrator(create_tables(db)), db.connect()
    session.run("BEGIN; SAVEPOINT a;"
                " ALTER TABLE orders ADD CHECK (day < extract(year FROM now())); ROLLBACK TO a")
    reader.run("BEGIN; TABLE orders")
    session.run("COMMIT")
    wait_behind(db, reader)
    reader.run("ALTER TABLE orders ALTER day TYPE bigint; COMMIT")
    wait_done(db)


def test_pausing_a_restarted_build_takes_no_pages_from_a_writer(db):
    queue(create_tables(db), INDEX).close()
    gate, first, second = db.connect(), db.connect(), db.connect()
    gate.run(f"{GATE}, pg_advisory_lock(2)")
    restart(db)
    pid = wait_behind(db, gate)
    first.run("BEGIN; INSERT INTO orders (day) VALUES (777)")
    gate.run("SELECT pg_advisory_unlock(1)")
    wait_behind(db, first)
    insert = second.start("INSERT INTO orders (day) SELECT n FROM generate_series(1, 5) n"
                          " WHERE n < 3 OR pg_advisory_lock_shared(2)::text = ''")
    db.wait_blocked(second)
    db.admin.run("SELECT pg_terminate_backend(%s)", pid)
    wait_until(lambda: db.admin.one("SELECT NOT indisready FROM pg_index"
                                    " WHERE indexrelid = 'later'::regclass"))
    db.admin.run("SELECT pg_cancel_backend(%s)", wait_behind(db, second))
    wait_until(lambda: db.admin.all("SELECT FROM pg_index WHERE NOT indislive"))
    gate.close()
    assert insert.exception(PATIENCE) is None
