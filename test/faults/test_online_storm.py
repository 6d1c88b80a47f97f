"""Indexes that are built under writers, VACUUM and old snapshots agree with their table.

BUILD_ROUNDS sets how many are built.
"""

import os
import random

import pytest

from guards import RELEASE
from harness import PATIENCE
from online_ddl import BLOCK, create_tables, migrator, queue, restart, unfinished, wait_done
from pacing import Traffic

ROUNDS = int(os.environ.get("BUILD_ROUNDS", 6))
WRITE = """
    UPDATE t SET n = random() * 50 WHERE id = (SELECT random() * 2000)::int;
    UPDATE t SET other = other + 1 WHERE id = (SELECT random() * 2000)::int;
    DELETE FROM t WHERE id = (SELECT random() * 2000)::int;
    INSERT INTO t VALUES (random() * 2000, random() * 50, 0) ON CONFLICT DO NOTHING"""
READ = "SELECT id, n, other FROM t WHERE n >= 0 ORDER BY n, id"
WAYS = ["{}", f"{BLOCK}; {{}}", "DO $$BEGIN {}; END$$",
        "BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE spare; {}; COMMIT"]


def read(session, by_index):
    session.run(f"SET LOCAL enable_seqscan = {not by_index}; SET LOCAL enable_bitmapscan = off;"
                f" SET LOCAL enable_indexscan = {by_index}")
    return session.all(READ)


@pytest.mark.timeout(0 if "BUILD_ROUNDS" in os.environ else 300)
def test_every_snapshot_reads_the_same_by_index(db):
    db.admin.run("""
        CREATE TABLE spare (); CREATE TABLE t (id int PRIMARY KEY, n int, other int)
            WITH (fillfactor = 50);
        INSERT INTO t SELECT id, id % 50, 0 FROM generate_series(1, 2000) id""")
    reader, used = db.connect(), 0
    with Traffic(db, WRITE) as traffic, Traffic(db, "VACUUM (SKIP_LOCKED) t"):
        for number in range(ROUNDS):
            migration, is_old = migrator(db), number % 3 == 1
            reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ" + "; SELECT 1" * is_old)
            traffic.flows()
            unique = "UNIQUE" * (number % 4 != 1 and random.random() < 0.5)
            migration.run(WAYS[number % 4].format(f"CREATE {unique} INDEX i ON t (n, id)"))
            migration.run(RELEASE)
            traffic.flows()

            assert read(reader, by_index=False) == read(reader, by_index=True)
            used += "using i " in str(reader.all(f"EXPLAIN {READ}"))
            reader.run("COMMIT")
            wait_done(db, "i")
            migration.run("DROP INDEX i")
            migration.close()
    assert used > 0


def test_a_migrations_queries_outlive_the_indexes_that_its_jobs_drop(db):
    """Each query looks at the connection's jobs, with no lock on their objects."""
    create_tables(db)
    session = migrator(db)
    drops = [f"DROP INDEX i{n}" for n in range(30)]
    for _ in range(4 * ROUNDS):
        db.admin.run(";".join(f"CREATE INDEX i{n} ON orders (day)" for n in range(30)))
        session.run(";".join(drops))
        while session.all("SELECT FROM coord_ddl_jobs"):
            session.run("INSERT INTO spare SELECT;" * 20)
    assert unfinished(db) == []


def test_a_migration_is_not_failed_by_the_job_that_drops_its_partitioned_index(db):
    """That job keeps asking for an exclusive lock on a table that the migration has."""
    create_tables(db)
    session = migrator(db)
    for n in range(3 * ROUNDS):
        db.admin.run("CREATE INDEX a ON events (day); CREATE INDEX b ON events (day)")
        session.run("DROP INDEX a")
        session.run(f"""DROP INDEX b; CREATE INDEX c ON orders (day); DROP INDEX c;
            CREATE TABLE more_{n} PARTITION OF events FOR VALUES FROM ({100 + n}) TO ({101 + n})""")
        wait_done(db)


# A job queues for only 20 ms, so the migration itself has to look out for that.
ONCE_A_JOB_QUEUES = """DO $$BEGIN
    WHILE NOT EXISTS (
        SELECT FROM pg_locks WHERE relation = 'events'::regclass AND NOT granted UNION ALL
        SELECT FROM coord_events WHERE event = 'ddl retry' AND occurred_at > now())
    LOOP END LOOP;
    {};
END$$"""


def test_a_job_that_queues_behind_its_migration_does_not_deadlock_with_it(db):
    create_tables(db)
    for n in range(ROUNDS // 2):
        db.admin.run("CREATE INDEX a ON events (day)")
        session = queue(db, "DROP INDEX a")
        session.run("BEGIN; LOCK events IN ACCESS SHARE MODE")
        migration = session.start(ONCE_A_JOB_QUEUES.format(f"ALTER TABLE events ADD c{n} int"))
        restart(db)
        migration.result(PATIENCE)
        session.run(f"COMMIT; {RELEASE}")
        wait_done(db)
        session.close()
