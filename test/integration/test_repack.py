"""pg_repack copies a table, and learns of the writes made meanwhile from a trigger."""

import contextlib
import itertools
import subprocess
import threading

import pytest

from harness import PATIENCE, background, raises
from leasing import HOUR, acquire, check, release, renew
from stored import DUE, contents


@pytest.fixture(autouse=True)
def pg_repack(db):
    if not db.admin.all("SELECT FROM pg_available_extensions WHERE name = 'pg_repack'"):
        pytest.skip("this server does not have pg_repack")
    db.admin.run("CREATE EXTENSION pg_repack")


def file_of(db, table):
    return db.admin.one("SELECT pg_relation_filenode(%s)", table)


@contextlib.contextmanager
def catching_up(db, table):
    """In the block, pg_repack has copied the table and waits for an older transaction."""
    old_file, older = file_of(db, table), db.connect()
    older.run("BEGIN; SELECT 1")
    with subprocess.Popen([db.server.program("pg_repack"), "--table", table], env=db.env(),
                          stderr=subprocess.PIPE, text=True) as repack:
        try:
            assert any("Waiting for" in line for line in repack.stderr)
            yield
            older.run("COMMIT")
            assert repack.wait(PATIENCE) == 0, repack.stderr.read()
        finally:
            repack.kill()
    assert file_of(db, table) != old_file


@pytest.mark.both_editions
def test_leases_that_change_during_a_repack_are_kept(db):
    db.admin.run("GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC")
    app = db.connect(db.role())
    handed_over, renewed = acquire(app, "a", id="handed over"), acquire(app, "a", id="renewed")
    acquire(app, "a", 0.001, id="swept")
    with catching_up(db, "coord_lease_store"):
        acquired = acquire(app, "a", id="acquired")
        assert release(app, handed_over) and acquire(app, "b", id="handed over")
        assert renew(app, renewed, 48 * HOUR)
        written = contents(app, ["coord_lease_store"])

    assert contents(app, ["coord_lease_store"]) == written
    assert acquire(app, "b", id="acquired") is None and check(app, acquired)
    with raises("55000", "coord_lease_lost"):
        check(app, handed_over)


def test_a_step_done_during_a_repack_stays_done(db):
    once = "SELECT coord_once('seed') WHERE random() < 1"
    with catching_up(db, "coord_steps"):
        assert db.admin.one(once)
    assert not db.admin.one(once)


def test_a_period_claimed_during_a_repack_stays_claimed(db):
    db.admin.run("INSERT INTO coord_schedules VALUES ('report', '2001-01-01')")
    with catching_up(db, "coord_schedules"):
        assert db.admin.one(DUE)
    assert not db.admin.one(DUE)


def test_nothing_is_lost_under_traffic(db):
    """Each worker keeps every second lease. The rows from before make the copies take a while."""
    db.admin.run("""
        INSERT INTO coord_steps SELECT 'old ' || n FROM generate_series(1, 20000) n;
        INSERT INTO coord_lease_store SELECT -n, 'old', n, 'a', 'postgres', now(), 'infinity'
        FROM generate_series(1, 20000) n""")
    old_files = {file_of(db, table) for table in ["coord_steps", "coord_lease_store"]}
    done = threading.Event()

    def work(session):
        steps, tokens = set(), set()
        for n in itertools.takewhile(lambda _: not done.wait(0.002), itertools.count()):
            name = f"new {session.pid} {n}"
            assert session.one("SELECT coord_once(%s) WHERE random() < 1", name)
            steps.add(name)
            tokens.add(token := acquire(session, "a", id=name, timeout=-1))
            assert renew(session, token)
            if n % 2:
                assert release(session, token)
                tokens.remove(token)
        return steps, tokens

    workers = [background(work, db.connect()) for _ in range(2)]
    try:
        db.server.run("pg_repack", dbname=db.name)
    finally:
        done.set()
    steps, tokens = (set().union(*sets) for sets in zip(*(w.result(PATIENCE) for w in workers)))

    assert not old_files & {file_of(db, table) for table in ["coord_steps", "coord_lease_store"]}
    assert {*db.admin.one("SELECT array_agg(step) FROM coord_steps WHERE step ~ '^new'")} == steps
    assert {*db.admin.one("SELECT array_agg(token) FROM coord_leases WHERE token > 0")} == tokens
