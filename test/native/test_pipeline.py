"""In pipeline mode, all statements up to the next Sync are one transaction, with no BEGIN."""

import pytest
from psycopg.errors import error_from_result
from psycopg.pq import ExecStatus

from guards import BOUND_GUARD, TRY
from harness import raises

ONCE = "SELECT coord_once('seed')"
WORK = "INSERT INTO work VALUES (1)"
TRY_LOCK = "SELECT coord_try_lock('s', 1, session => true)"
LOCKS = {"SELECT coord_lock('s', 1)": TRY_LOCK, "SELECT * FROM coord_try_lock('s', 1)": TRY_LOCK,
         "SELECT coord_lock_many('s', '{1}')": TRY_LOCK, BOUND_GUARD: TRY}


@pytest.fixture
def worker(db):
    db.admin.run("CREATE TABLE work (n int CHECK (n > 0))")
    return db.connect()


def alone(session, protocol, query):
    """Run a query as a whole transaction."""
    if protocol == "simple":
        session.run(query)
    elif protocol == "extended":
        session.conn.execute(query, binary=True)
    else:
        # By libpq, since psycopg 3.1 can lose count of the results if a Sync fails.
        link, results = session.conn.pgconn, []
        link.enter_pipeline_mode()
        link.send_query_params(query.encode(), None)
        link.pipeline_sync()
        while not results or results[-1].status != ExecStatus.PIPELINE_SYNC:
            results += filter(None, [link.get_result()])
        link.exit_pipeline_mode()
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise error_from_result(result)


def outcome(db):
    return db.admin.row("SELECT coord_step_done('seed'), count(*) FROM work")


@pytest.mark.parametrize("take", LOCKS)
def test_a_first_lock_is_held_for_the_work(db, worker, take):
    with worker.conn.pipeline():
        assert worker.one(take)
        assert worker.one(f"{WORK} RETURNING n")
        assert not db.admin.one(LOCKS[take])
    assert db.admin.one(LOCKS[take])
    assert worker.notices == []


@pytest.mark.parametrize("statements", [[ONCE, WORK], [WORK, ONCE]], ids=["first", "last"])
def test_a_step_commits_with_the_work_of_its_pipeline(db, worker, statements):
    with worker.conn.pipeline():
        cursors = {statement: worker.run(statement) for statement in statements}
    assert cursors[ONCE].fetchall() == [(True,)]
    assert outcome(db) == (True, 1) and worker.notices == []


def test_a_client_can_read_the_answer_before_it_sends_the_work(db, worker):
    for _ in range(2):
        with worker.conn.pipeline():
            if worker.one(ONCE):
                worker.run(WORK)
            else:
                worker.run("SELECT")
    assert outcome(db) == (True, 1) and worker.notices == []


def test_a_step_is_undone_with_the_work_of_its_pipeline(db, worker):
    with raises("23514"), worker.conn.pipeline():
        assert worker.one(ONCE)
        worker.run("INSERT INTO work VALUES (0)")
    assert outcome(db) == (False, 0)


@pytest.mark.parametrize("protocol", ["simple", "extended", "pipeline"])
def test_a_lock_alone_in_its_transaction_is_refused(worker, protocol):
    for take in LOCKS:
        worker.run(WORK)  # An earlier transaction's work does not count.
        with raises("25P01"):
            alone(worker, protocol, take)


@pytest.mark.parametrize("protocol", ["simple", "extended", "pipeline"])
def test_a_step_alone_in_its_transaction_is_refused(db, worker, protocol):
    worker.run(WORK)
    with raises("25P01"):
        alone(worker, protocol, ONCE)
    assert outcome(db) == (False, 1)
    assert db.admin.one("SELECT coord_once('seed', 0) WHERE random() < 1")
