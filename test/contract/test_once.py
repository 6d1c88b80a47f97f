"""coord_once, coord_step_done and coord_steps."""

import threading

import pytest

from guards import advisory_locks
from harness import PATIENCE, background, raises

ONCE = "SELECT coord_once('seed')"
DONE = "SELECT coord_step_done('seed')"


def claiming(db):
    session = db.connect()
    session.run("BEGIN")
    assert session.one(ONCE) is True
    return session


def start_claim(db, begin="BEGIN"):
    session = db.connect()
    session.run(begin)
    claim = session.start(ONCE)
    db.wait_blocked(session)
    return session, claim


def test_step_is_recorded_when_its_transaction_commits(db):
    began = db.admin.one("SELECT now()")
    doer = claiming(db)
    assert doer.one(ONCE) is False and doer.one(DONE) is True
    assert db.admin.one(DONE) is False
    assert db.admin.one("SELECT coord_once('Seed') WHERE random() < 1")
    waiters = [start_claim(db) for _ in range(2)]
    doer.run("COMMIT")
    for waiter, claim in waiters:  # The first does not hold up the second.
        assert claim.result(PATIENCE) is False
        assert waiter.one(DONE) and advisory_locks(db, waiter) == 0
    assert db.admin.row("SELECT done_by, done_at BETWEEN %s AND now() AS recent FROM coord_steps"
                        " WHERE step = 'seed'", began) == ("postgres", True)


@pytest.mark.parametrize("undo", ["ROLLBACK", "ROLLBACK TO s",
                                  "SELECT pg_terminate_backend(pg_backend_pid())"])
def test_next_gets_the_step_after_a_rollback(db, undo):
    doer = db.connect()
    doer.run(f"BEGIN; SAVEPOINT s; {ONCE}")
    _, claim = start_claim(db, "BEGIN ISOLATION LEVEL REPEATABLE READ")
    doer.start(undo)
    assert claim.result(PATIENCE) is True


@pytest.mark.parametrize("end, claimed", [("COMMIT", False), ("ROLLBACK", True)])
def test_prepared_transaction_keeps_its_claim(db, end, claimed):
    doer = claiming(db)
    doer.run("PREPARE TRANSACTION 'once'")
    _, claim = start_claim(db)
    doer.run(f"{end} PREPARED 'once'")
    assert claim.result(PATIENCE) is claimed


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_true_throughout_the_claiming_statement_only(db, level):
    db.admin.run(f"BEGIN ISOLATION LEVEL {level}; CREATE TABLE t (n int)")
    for rows in [100, 0]:
        for statement in [
                "INSERT INTO t SELECT n FROM generate_series(1, 100) n WHERE coord_once('a')",
                "SELECT FROM generate_series(1, 100) n WHERE coord_once('b' || n % 3)",
                """WITH first AS (INSERT INTO t SELECT 0 WHERE coord_once('c') RETURNING n)
                   INSERT INTO t SELECT generate_series(1, 100) FROM first WHERE coord_once('c')""",
        ]:
            assert db.admin.conn.execute(statement).rowcount == rows
    db.admin.run("""DO $$BEGIN
        ASSERT coord_once('d');
        ASSERT NOT coord_once('d');
        FOR i IN 1..3 LOOP
            IF coord_once('e') THEN INSERT INTO t VALUES (-1); END IF;
        END LOOP; END$$""")
    assert db.admin.one("SELECT count(*) FROM t WHERE n = -1") == 1


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_step_that_the_snapshot_cannot_see_is_a_serialization_failure(db, level):
    begin = f"BEGIN ISOLATION LEVEL {level}; SELECT"
    doer, late = claiming(db), db.connect()
    _, claim = start_claim(db, begin)
    late.run(begin)
    doer.run("COMMIT")
    with raises("40001"):
        claim.result(PATIENCE)
    assert late.one(DONE) is False
    with raises("40001"):
        late.run(ONCE)
    late.run(f"ROLLBACK; {begin}")
    assert late.one(ONCE) is False


def test_wait_is_bounded_by_its_own_timeout_and_statement_timeout(db):
    doer, waiter = claiming(db), db.connect(options="-c lock_timeout=1")
    for timeout in [0, 20]:
        with raises("55P03", "coord_lock_timeout") as caught:
            waiter.run(f"SELECT coord_once('seed', {timeout}) WHERE random() < 1")
        assert "seed" in caught.value.diag.message_primary
        assert f"process {doer.pid}" in caught.value.diag.message_detail
    waiter.run("SET statement_timeout = 100")
    with raises("57014"):
        waiter.run("SELECT coord_once('seed', NULL) WHERE random() < 1")
    assert advisory_locks(db, waiter) == 0


BY_HAND = "INSERT INTO coord_steps VALUES ('seed')"


def test_a_row_inserted_by_hand_is_waited_for_like_a_claim(db):
    dba = db.connect()
    dba.run(f"BEGIN; {BY_HAND}")
    waiter, claim = start_claim(db)
    _, stale_claim = start_claim(db, "BEGIN ISOLATION LEVEL REPEATABLE READ")
    dba.run("COMMIT")
    assert claim.result(PATIENCE) is False
    with raises("40001"):
        stale_claim.result(PATIENCE)
    kept = ["virtualxid", *["relation"] * db.differs("Our tables")]
    assert db.admin.all("SELECT FROM pg_locks WHERE pid = %s AND locktype <> ALL (%s)",
                        waiter.pid, kept) == []


def test_a_second_claim_passes_ddl_that_waits_for_the_first(db):
    doer, dba = claiming(db), db.connect()
    truncation = dba.start("TRUNCATE coord_steps")
    db.wait_blocked(dba)
    assert doer.one("SELECT coord_once('other', 0)") is True
    doer.run("COMMIT")
    truncation.result(PATIENCE)


def test_a_subquery_decides_once_for_any_number_of_rows(db):
    db.admin.run("""CREATE TABLE t (n int);
        CREATE FUNCTION wrapped(text) RETURNS bool SECURITY DEFINER RETURN coord_once($1)""")
    db.admin.run("UPDATE t SET n = 0 WHERE (SELECT coord_once('seed'))")
    assert db.admin.one(DONE)
    db.admin.run("INSERT INTO t SELECT n FROM generate_series(1, 5) n WHERE (SELECT wrapped('w'))")
    assert db.admin.one("SELECT count(*) FROM t") == 5


@pytest.mark.native("Our tables")
def test_waiter_keeps_no_lock_on_the_table(db):
    claiming(db)
    waiter, _ = start_claim(db)
    assert db.admin.all("SELECT FROM pg_locks WHERE pid = %s AND locktype = 'relation'",
                        waiter.pid) == []


def test_opposite_orders_deadlock(db):
    first, second = claiming(db), db.connect(options="-c deadlock_timeout=1ms")
    first.run("SET deadlock_timeout = '1h'")
    second.run("BEGIN; SELECT coord_once('other')")
    claim = first.start("SELECT coord_once('other')")
    db.wait_blocked(first)
    with raises("40P01"):
        second.run(ONCE)
    assert claim.result(PATIENCE) is True


def test_deleting_the_row_opens_the_step_again(db):
    claiming(db).run("COMMIT")
    db.admin.run("DELETE FROM coord_steps")
    assert not db.admin.one(DONE)
    claiming(db)
    db.admin.run("INSERT INTO coord_steps (step) VALUES ('by hand')")
    assert db.admin.one("SELECT coord_once('by hand') WHERE random() < 1") is False


def test_caller_needs_insert_and_a_probe_nothing(db):
    owner, user = db.owner(), db.role()
    assert db.connect(owner).one(f"{ONCE} WHERE random() < 1")
    session = db.connect(user)
    assert session.one(DONE)
    for step in ["seed", "new"]:
        with raises("42501"):
            session.run("SELECT coord_once(%s) WHERE random() < 1", step)
    db.admin.run(f"GRANT INSERT ON coord_steps TO {user}")
    assert session.one("SELECT coord_once('new') WHERE random() < 1")
    assert session.all("SELECT done_by FROM coord_steps ORDER BY done_at") == [(owner,), (user,)]


def test_read_only_transaction_cannot_claim(db):
    claiming(db).run("COMMIT")
    db.admin.run("BEGIN READ ONLY")
    assert db.admin.one(ONCE) is False
    with raises("25006"):
        db.admin.run("SELECT coord_once('new')")


def test_step_names(db):
    for step, sqlstate in [(None, "22004"), ("", "22023"), ("x" * 1025, "54000")]:
        for function in ["coord_once", "coord_step_done"]:
            with raises(sqlstate):
                db.admin.run(f"SELECT {function}(%s) IS TRUE", step)
    for step in ["é" * 512, "a:b", " "]:
        for first in (True, False):
            assert db.admin.one("SELECT coord_once(%s) WHERE random() < 1", step) == first
        assert db.admin.one("SELECT coord_step_done(%s)", step)


def test_racing_transactions_do_each_step_once(db):
    db.admin.run("CREATE TABLE done (step int)")
    barrier = threading.Barrier(8)

    def work(session, commits):
        for step in range(20):
            barrier.wait(PATIENCE)
            session.run("BEGIN")
            session.run("INSERT INTO done SELECT %s WHERE coord_once(%s)", step, str(step))
            session.run("COMMIT" if commits else "ROLLBACK")

    for worker in [background(work, db.connect(), n % 2) for n in range(8)]:
        worker.result(PATIENCE)
    assert db.admin.one("SELECT array_agg(step ORDER BY step) FROM done") == list(range(20))


def test_a_cursor_that_fails_later_keeps_its_claim(db):
    doer = db.connect()
    doer.run("""BEGIN; DECLARE c CURSOR FOR SELECT 1 / n, coord_once('seed')
                FROM generate_series(1, 0, -1) n; FETCH c; SAVEPOINT s""")
    with raises("22012"):
        doer.run("FETCH c")
    doer.run("ROLLBACK TO s")
    _, claim = start_claim(db)
    doer.run("COMMIT")
    assert claim.result(PATIENCE) is False
