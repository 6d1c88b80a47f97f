"""A session lock that is released before its writes commit goes to others at that commit."""

import pytest

from guards import GUARD, RELEASE, TRY
from harness import PATIENCE
from locking import held, shown

LOCK = "SELECT coord_lock('s', 1, session => true)"
UNLOCK = "SELECT coord_unlock('s', 1)"
TRY_LOCK = "SELECT coord_try_lock('s', 1, session => true)"
WRITE = "INSERT INTO work VALUES (1)"


@pytest.fixture
def writer(db):
    db.admin.run("CREATE TABLE work (n int)")
    return db.connect()


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
@pytest.mark.parametrize("take, release", [
    (LOCK, UNLOCK), (LOCK, "SELECT coord_unlock_all()"), (GUARD, RELEASE)])
def test_the_next_holder_sees_the_writes(db, writer, session, take, release, end):
    writer.run(f"BEGIN; {take}; {WRITE}")
    waiting = session.start(take)
    assert writer.one(release) == 1
    assert held(db, writer) and not waiting.done()
    writer.run(end)
    assert waiting.result(PATIENCE)
    assert session.one("SELECT count(*) FROM work") == (end == "COMMIT")
    assert held(db, writer) == set() and writer.notices == []


def test_a_guards_settings_end_at_once_and_its_legacy_key_does_not(db, writer, session):
    writer.run("SELECT coord_migrate_guard(legacy_key => 7)")
    writer.run(f"BEGIN; {WRITE}; {RELEASE}")
    assert writer.one("SHOW lock_timeout") == "0"
    assert not session.one("SELECT pg_try_advisory_lock(7)")
    assert writer.one(GUARD) and writer.one(RELEASE)
    writer.run("COMMIT")
    assert session.one("SELECT pg_try_advisory_lock(7)") and session.one(TRY)


@pytest.mark.parametrize("script", [
    f"{LOCK}; TABLE work; {UNLOCK}",
    f"SELECT coord_lock('s', 1, 0, 'shared', true); {WRITE}; SELECT coord_unlock('s', 1, 'shared')",
    f"SELECT coord_semaphore_acquire('s', 1, 1, 0, true); {WRITE}; SELECT coord_unlock_all()",
    pytest.param(f"{WRITE}; {LOCK}; {UNLOCK}", marks=pytest.mark.native("Session locks"))])
def test_others_go_at_once(db, writer, script):
    writer.run(f"BEGIN; {script}")
    assert held(db, writer) == set()


@pytest.mark.parametrize("statement", [
    f"{WRITE} RETURNING coord_unlock('s', 1)", "SELECT work(), coord_unlock('s', 1)"])
def test_a_write_in_the_unlocking_statement(writer, session, statement):
    writer.run(f"CREATE FUNCTION work() RETURNS void LANGUAGE sql AS $$ {WRITE} $$")
    writer.run(f"BEGIN; {LOCK}; {statement}")
    assert not session.one(TRY_LOCK)


@pytest.mark.native("Session locks")
def test_it_outlasts_a_savepoint_with_its_intents_and_is_one_hold(db, writer, session):
    writer.run("SELECT coord_lock('s', 1, session => true, within => '{p:1}')")
    writer.run(f"BEGIN; {WRITE}; SAVEPOINT a; {UNLOCK}; ROLLBACK TO a")
    assert shown(db) == {("s:1", "exclusive"): 1, ("p:1", "intent exclusive"): 1}
    assert not writer.one(UNLOCK)
    writer.run("COMMIT")
    assert shown(db) == {}
    assert db.admin.one("SELECT holds FROM coord_stats"
                        " WHERE scope = 's' AND datname = current_database()") == 1


@pytest.mark.native("Absent")
def test_its_hold_limit_runs_on(db, writer):
    db.admin.run("INSERT INTO coord_policy (scope, max_hold_ms) VALUES ('s', 500)")
    writer.run(f"BEGIN; {LOCK}; {WRITE}; {UNLOCK}")
    db.wait_gone(writer)


@pytest.mark.parametrize("times", [1, 2])
def test_prepare_transaction(db, writer, session, times):
    for _ in range(times):
        writer.run(LOCK)
    writer.run(f"BEGIN; {WRITE}; {UNLOCK}; PREPARE TRANSACTION 'early'")
    assert not session.one(TRY_LOCK)
    writer.run("COMMIT PREPARED 'early'")
    assert session.one(TRY_LOCK) == (times == 1)


def test_a_loop_over_thousands_of_ids(db, writer, session):
    writer.run(f"""BEGIN; {GUARD}; DO $$ BEGIN FOR i IN 1..3000 LOOP
                       PERFORM coord_lock('s', i, session => true); {WRITE};
                       ASSERT coord_unlock('s', i); END LOOP; END $$; {RELEASE}""")
    [warning] = writer.notices
    assert "released before this transaction commits" in warning
    assert len(held(db, writer)) == int(writer.one("SHOW max_locks_per_transaction")) + 1
    assert not session.one(TRY)
