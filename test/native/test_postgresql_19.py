"""The statements that are new in PostgreSQL 19."""

import subprocess

import pytest

from harness import raises, wait_until
from online_ddl import BLOCK, create_tables, jobs, migrator, unfinished
from pacing import DDL_BLOCKING, Traffic, open_transaction, paced, start_queued

pytestmark = pytest.mark.server({"wal_level": "logical"})

MERGE = "ALTER TABLE events MERGE PARTITIONS (early, late) INTO both_halves"
SPLIT = """ALTER TABLE events SPLIT PARTITION late INTO (
    PARTITION third FOR VALUES FROM (50) TO (75), PARTITION fourth FOR VALUES FROM (75) TO (100))"""


@pytest.fixture
def db(db):
    if db.server.installation.major < 19:
        pytest.skip("they are new in PostgreSQL 19")
    return create_tables(db)


@pytest.mark.parametrize("statement, status", [
    ("REPACK orders", 65), ("REPACK", 65), ("REPACK (CONCURRENTLY) orders", 0), (MERGE, 65),
    (SPLIT, 65), ("ALTER TABLE orders ALTER CONSTRAINT lax ENFORCED", 65)])
def test_the_check_judges_them(db, statement, status):
    db.admin.run("ALTER TABLE orders ADD CONSTRAINT lax CHECK (day > 0) NOT ENFORCED")
    run = subprocess.run(["dbcoord-run", "--check", "psql", "-Xc", statement], env=db.env(),
                         capture_output=True, text=True)
    assert run.returncode == status, run.stderr


def test_a_concurrent_repack_that_queues_for_its_table_is_under_the_limit(db):
    open_transaction(db, "TABLE orders")
    repack = start_queued(db, paced(db, online="limit"), "REPACK (CONCURRENTLY) orders")
    with Traffic(db, "TABLE orders") as traffic:
        with raises(*DDL_BLOCKING):
            repack.result()
        traffic.flows()


@pytest.mark.parametrize("statement", [MERGE, SPLIT], ids=["merge", "split"])
def test_new_partitions_get_the_indexes_that_the_plain_statements_give(db, statement):
    db.admin.run("CREATE INDEX old ON events (day)")
    migrator(db).run(f"{BLOCK}; DROP INDEX old; CREATE INDEX ON events (day DESC); {statement}")
    wait_until(lambda: not jobs(db))
    assert unfinished(db) == []
    assert set(db.admin.all("""
        SELECT (SELECT string_agg(indoption::text, ',') FROM pg_index WHERE indrelid = relid)
        FROM pg_partition_tree('events')""")) == {("3",)}
