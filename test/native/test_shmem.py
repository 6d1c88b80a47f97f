"""The shared segment: who creates it, and locks where it is new, foreign or not to be had."""

import contextlib
import os
import shutil
import signal

import pytest

from harness import Database, raises, wait_until
from locking import held, key, pg_locks, shown


@pytest.fixture
def db(make_server):
    """Its server keeps each dynamic segment in a file, and each backend loads the library."""
    return Database(make_server({"dynamic_shared_memory_type": "mmap",
                                 "shared_preload_libraries": ""}))


def acquired(session):
    return session.one("SELECT COALESCE(sum(acquired), 0) AS acquired FROM coord_stats")


def test_racing_first_callers_share_one_segment_after_each_crash(db):
    for crashes in range(1, 4):
        racers = [db.connect() for _ in range(8)]
        db.admin.run("SELECT pg_advisory_lock(0)")
        calls = []
        for racer in racers:
            racer.run("LOAD 'dbcoord'")
            calls.append(racer.start("""SELECT pg_advisory_xact_lock_shared(0) IS NOT NULL
                                        AND coord_lock('s', 1, 0, 'shared', true)"""))
            db.wait_blocked(racer)
        db.admin.run("SELECT pg_advisory_unlock(0)")

        assert all(call.result() for call in calls)
        assert shown(db) == {("s:1", "shared"): 8}
        assert [acquired(racer) for racer in racers] == [8] * 8

        os.kill(racers[0].pid, signal.SIGKILL)
        wait_until(lambda: db.server.log().count("ready to accept connections") > crashes)
        db.admin = db.connect()


def test_the_segment_outlasts_all_connections(db):
    db.admin.run("SELECT coord_lock('s', 1) WHERE random() < 1")
    first, db.admin = db.admin, db.connect()
    first.close()
    db.wait_gone(first)
    assert acquired(db.admin) == 1


@contextlib.contextmanager
def other_layout_installed(installation, scratch):
    """Replace the library as a package upgrade does, with one for another layout."""
    build = shutil.copytree(installation.build_dir, scratch / "build")
    installation.make("-C", str(build), "--assume-new=src/server/shmem.c",
                      "PROFILE=-DSHMEM_LAYOUT=9999 -O0", "dbcoord.so")

    library = installation.pkglibdir / "dbcoord.so"
    original = library.rename(library.with_suffix(".original"))
    try:
        shutil.copy(build / "dbcoord.so", library)
        library.chmod(0o755)
        yield
    finally:
        original.replace(library)


def test_libraries_of_two_layouts_exclude_each_other_and_keep_apart(db, installation, tmp_path):
    old, new = db.connect(), db.connect()
    old.run("SELECT coord_lock('old', 1, session => true)")
    with other_layout_installed(installation, tmp_path):
        new.run("SELECT coord_lock('new', 1, session => true)")

    for session, own, other, holder in [(old, "old", "new", new), (new, "new", "old", old)]:
        assert session.all("SELECT scope, acquired FROM coord_stats") == [(own, 1)]
        assert set(session.all("SELECT scope, key FROM coord_locks")) == {
            (own, key(f"{own}:1")), (None, key(f"{other}:1"))}
        with raises("55P03") as error:
            session.run("SELECT coord_lock(%s, 1, 1)", other)
        assert f"held by process {holder.pid}" in error.value.diag.message_detail


def test_locks_work_without_shared_memory(db):
    directory = db.server.datadir / "pg_dynshmem"
    holder, waiter = db.connect(), db.connect()
    directory.chmod(0o500)
    try:
        holder.run("BEGIN; CREATE TABLE work ()")
        assert holder.one("SELECT coord_lock('s', 1, session => true, within => '{p:1}')")
        assert holder.one("SELECT coord_migrate_guard()")
        assert holder.one("SELECT coord_once('step')")
        assert holder.one("SELECT coord_lease_acquire('s', 1, 'me', 3600000)")
        holder.run("COMMIT")

        with raises("55P03", "coord_lock_timeout") as error:
            waiter.run("SELECT coord_lock('p', 1, 1)")
        assert f"held by process {holder.pid}" in error.value.diag.message_detail
        assert waiter.one("SELECT coord_try_migrate_guard(timeout_ms => 1)") is False
        assert waiter.one("SELECT coord_lease_acquire('s', 1, 'you', 1000, 1)") is None
        waiting = waiter.start("SELECT coord_lock('p', 1, -1, session => true)")
        db.wait_blocked(waiter)
        assert holder.one("SELECT coord_unlock('s', 1)") is True
        assert waiting.result() is True
        assert holder.one("SELECT coord_migrate_release()") is True

        assert waiter.all("TABLE work") == []
        assert db.server.log().count("dbcoord could not get shared memory") == 2
        with raises("42501"):
            waiter.run("TABLE coord_stats")
    finally:
        directory.chmod(0o700)

    # A view tries again, and what was taken before can still be released.
    assert waiter.all("SELECT scope, key FROM coord_locks") == [(None, key("p:1"))]
    assert waiter.one("SELECT coord_lock('s', 2, session => true)") is True
    assert waiter.one("SELECT coord_unlock('p', 1)") is True
    assert shown(db) == {("s:2", "exclusive"): 1}
    assert held(db, holder) == set()
    for session in (holder, waiter):
        session.close()
        db.wait_gone(session)
    assert pg_locks(db) == set()
