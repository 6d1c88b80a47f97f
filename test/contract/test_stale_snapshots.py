"""Under a lock, no table is read on a snapshot that hides what an earlier holder wrote."""

import contextlib
import random

import psycopg
import pytest

from harness import PATIENCE, background, raises, wait_until
from locking import held

LOCK = "coord_lock('seat', 1)"
FREE = "SELECT NOT EXISTS (SELECT FROM bookings WHERE seat = 1)"
BOOK = "INSERT INTO bookings VALUES (1)"
OLD = "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT"

pytestmark = pytest.mark.server({"autovacuum": "off"})  # Its commits can be false alarms.


@pytest.fixture
def first(db):
    db.admin.run("CREATE TABLE bookings (seat int); CREATE TABLE seats AS SELECT 1 id, 0 sold")
    return db.connect()


def stale(db, certain=False):
    return raises("0A000" if db.differs("Old snapshots") and not certain else "40001",
                  "coord_stale_snapshot")


def hold_and_book(session, call=LOCK):
    session.run(f"BEGIN; SELECT {call}; {BOOK}")


def after_wait(db, first, session, query):
    """Run a query that waits for the first session's commit."""
    future = session.start(query)
    wait_until(lambda: future.done() or db.is_polling(session) or db.admin.all(
        "SELECT FROM coord_locks WHERE pid = %s AND NOT granted", session.pid))
    first.run("COMMIT")
    return future.result(PATIENCE)


@pytest.mark.parametrize("call", [LOCK, "coord_try_lock('seat', 1, -1)",
                                  "coord_lock_many('seat', ARRAY[1, 2])",
                                  "coord_migrate_guard(session => false)"])
def test_a_seat_is_not_booked_twice(db, first, session, call):
    hold_and_book(first, call)
    session.run("BEGIN ISOLATION LEVEL REPEATABLE READ")
    with stale(db, certain=True):
        after_wait(db, first, session, f"SELECT {call}")
        session.run(FREE)
    session.run(f"ROLLBACK; {OLD} {call}")
    assert not session.one(FREE)
    assert not any(notice.startswith("WARNING") for notice in session.notices)


@pytest.mark.parametrize("earlier, later, conflict", [
    (LOCK, LOCK, True),
    (LOCK, "coord_lock('seat', 1, mode => 'shared')", True),
    ("coord_lock('seat', 1, mode => 'shared')", LOCK, True),
    ("coord_lock('leg', 1, within => '{seat:1}')", LOCK, True),
    (LOCK, "coord_lock('leg', 1, within => '{seat:1}')", True),
    ("coord_semaphore_acquire('seat', 1, 2)", LOCK, True),
    (LOCK, "coord_lock('seat', 2)", False),
    ("coord_lock('seat', 1, mode => 'shared')", "coord_lock('seat', 1, mode => 'shared')", False),
    ("coord_lock('leg', 1, within => '{seat:1}')", "coord_lock('leg', 2, within => '{seat:1}')",
     False)])
def test_a_holder_that_came_and_went_counts_if_it_conflicts(
        db, first, session, earlier, later, conflict):
    session.run(OLD)
    hold_and_book(first, earlier)
    first.run("COMMIT")
    with stale(db) if conflict or db.differs("Old snapshots") else contextlib.nullcontext():
        session.run(f"SELECT {later}")
        assert session.one(FREE)


@pytest.mark.parametrize("end", ["COMMIT", f"{BOOK}; ROLLBACK"])
def test_a_holder_that_changed_nothing_does_not_count(db, first, session, end):
    session.run(OLD)
    first.run(f"BEGIN; SELECT {LOCK}; {end}")
    assert session.one(f"SELECT {LOCK}") and session.one(FREE)


def test_what_counts_is_the_snapshot_and_not_the_begin(db, first, session):
    exporter = db.connect()
    exporter.run(OLD)
    snapshot = exporter.one("SELECT pg_export_snapshot()")
    session.run("BEGIN ISOLATION LEVEL REPEATABLE READ")
    hold_and_book(first)
    first.run("COMMIT")
    assert session.one(f"SELECT {LOCK}") and not session.one(FREE)

    session.run("COMMIT; BEGIN ISOLATION LEVEL REPEATABLE READ")
    session.run(f"SET TRANSACTION SNAPSHOT '{snapshot}'")
    with stale(db):
        session.run(f"SELECT {LOCK}; {FREE}")


def test_a_prepared_holder(db, first, session):
    hold_and_book(first)
    first.run("PREPARE TRANSACTION 'booking'; INSERT INTO seats VALUES (2, 0)")
    session.run(OLD)
    first.run("COMMIT PREPARED 'booking'")
    with stale(db):
        session.run(f"SELECT {LOCK}; {FREE}")


def test_a_session_holder_that_disconnects(db, first, session):
    session.run(OLD)
    first.run("SELECT coord_migrate_guard()")
    first.run(BOOK)
    first.close()
    db.wait_gone(first)
    with stale(db):
        session.run(f"SELECT coord_migrate_guard(); {FREE}")


def test_a_refused_call_holds_nothing(db, first, session):
    session.run(OLD)
    hold_and_book(first)
    first.run("COMMIT")
    with stale(db):
        session.run("SELECT coord_lock('seat', id, session => true) FROM seats")
    assert held(db, session) == set()


def test_a_wait_for_old_code(db, first, session):
    hold_and_book(first, "pg_advisory_xact_lock(7)")
    session.run(OLD)
    with stale(db, certain=True):
        after_wait(db, first, session, "SELECT coord_lock('seat', 1, legacy_key => 7)")
        session.run(FREE)


def test_a_lease_that_is_taken_over(db, first, session):
    token = first.one("SELECT coord_lease_acquire('seat', 1, 'a', 3600000)")
    first.run(f"BEGIN; SELECT coord_lease_check({token}); {BOOK}")
    db.admin.run("UPDATE coord_lease_store SET expires_at = now()")
    session.run(OLD)
    first.run("COMMIT")
    with stale(db, certain=True):
        session.run(f"SELECT coord_lease_acquire('seat', 1, 'b', 3600000); {FREE}")


@pytest.mark.native("Old snapshots")
@pytest.mark.parametrize("read", ["FETCH early", "COPY bookings TO STDOUT", "DELETE FROM bookings",
                                  "SELECT coord_step_done('x')", f"DO $$ BEGIN IF ({FREE}) THEN"
                                  " END IF; END $$"])
def test_every_way_to_read_is_refused(db, first, session, read):
    session.run(f"{OLD}; DECLARE early CURSOR FOR TABLE bookings")
    hold_and_book(first)
    first.run("COMMIT")
    session.run(f"SELECT {LOCK}; INSERT INTO bookings VALUES (2)")
    with stale(db):
        session.run(read)


@pytest.mark.native("Old snapshots")
def test_a_guard_followed_by_commit(db, first, session):
    hold_and_book(first, "coord_migrate_guard(session => false)")
    session.run("BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert after_wait(db, first, session, "SELECT coord_migrate_guard()")
    session.run("COMMIT")
    session.run(OLD)
    assert not session.one(FREE)


@pytest.mark.parametrize("take", [
    "SELECT coord_lock('seat', 1, session => true)", "CALL coord_lock_acquire('seat', 1)",
    f"DO $$ BEGIN CALL coord_lock_acquire('seat', 1); ASSERT NOT ({FREE}); END $$"])
def test_a_session_lock_before_begin(db, first, session, take):
    hold_and_book(first)
    session.run("SET default_transaction_isolation = 'repeatable read'")
    after_wait(db, first, session, take)
    assert not session.one(FREE)


@pytest.mark.parametrize("level, call", [
    ("SERIALIZABLE", LOCK), ("REPEATABLE READ", "coord_semaphore_acquire('seat', 1, 1)")])
def test_permits_and_serializable_are_not_checked(db, first, session, level, call):
    hold_and_book(first, call)
    session.run(f"BEGIN ISOLATION LEVEL {level}")
    assert after_wait(db, first, session, f"SELECT {call}") and session.one(FREE)


IN_CTE = f"WITH l AS (SELECT {LOCK}) INSERT INTO bookings SELECT 1 FROM l WHERE ({FREE})"


@pytest.mark.parametrize("statement", [
    IN_CTE, f"DO $$ BEGIN {IN_CTE}; END $$",
    f"WITH i AS (INSERT INTO bookings SELECT 1 WHERE {LOCK} AND ({FREE})) SELECT 1",
    f"UPDATE seats SET sold = (SELECT count(*) FROM bookings) WHERE {LOCK}",
    f"MERGE INTO bookings USING (SELECT {LOCK}) l ON seat = 1"
    " WHEN NOT MATCHED THEN INSERT VALUES (1)",
    f"INSERT INTO bookings SELECT 1 WHERE CASE WHEN {LOCK} THEN is_free() END",
    f"DO $$ DECLARE r record; BEGIN FOR r IN {IN_CTE} RETURNING seat LOOP END LOOP; END $$",
    "SELECT book()", "DO $$ BEGIN PERFORM book_atomic(); END $$",
    f"DO $$ BEGIN EXECUTE $q$ /* tagged */ {IN_CTE} $q$; END $$"])
def test_a_writing_statement_that_locks_and_reads(db, first, session, statement):
    if statement.startswith("MERGE") and db.server.installation.major < 15:
        pytest.skip("this server has no MERGE")
    session.run(f"""CREATE FUNCTION is_free() RETURNS bool STABLE LANGUAGE sql AS $$ {FREE} $$;
        CREATE FUNCTION book() RETURNS void LANGUAGE sql AS $$ {IN_CTE} $$;
        CREATE FUNCTION book_atomic() RETURNS void LANGUAGE sql BEGIN ATOMIC {IN_CTE}; END""")
    hold_and_book(first)
    with stale(db):
        after_wait(db, first, session, statement)
    if not db.differs("Old snapshots"):
        session.run(statement)
    assert session.one("SELECT count(*) FROM bookings") == 1


@pytest.mark.parametrize("statement", [
    f"UPDATE seats SET sold = sold + 1 WHERE id = 1 AND {LOCK}",
    f"WITH l AS (SELECT {LOCK}) UPDATE seats s SET id = 1, sold = s.sold + 1 FROM l",
    f"WITH u AS (UPDATE seats SET sold = sold + 1 WHERE {LOCK} RETURNING id)"
    " INSERT INTO bookings SELECT id FROM u",
    f"UPDATE seats SET sold = two() WHERE {LOCK}", "SELECT recount()",
    "UPDATE seats SET sold = sell() FROM (SELECT count(*) FROM bookings) b",
    f"""DO $$ DECLARE r record; BEGIN FOR r IN SELECT FROM seats, generate_series(1, 99) LOOP
        UPDATE seats SET sold = 2 WHERE {LOCK}; END LOOP; END $$""",
    f"SELECT {LOCK}; UPDATE seats SET sold = (SELECT count(*) + 1 FROM bookings)"])
def test_statements_that_are_right_under_read_committed(db, first, session, statement):
    session.run(f"""CREATE FUNCTION sell() RETURNS int LANGUAGE plpgsql AS $$ BEGIN
                    PERFORM {LOCK}; RETURN (SELECT count(*) + 1 FROM bookings); END $$;
                    CREATE FUNCTION two() RETURNS int STABLE LANGUAGE sql AS 'SELECT 2';
                    CREATE FUNCTION recount() RETURNS void LANGUAGE sql AS $$ SELECT {LOCK};
                    UPDATE seats SET sold = (SELECT count(*) + 1 FROM bookings) $$""")
    hold_and_book(first)
    first.run("UPDATE seats SET sold = 1")
    session.run("BEGIN; TABLE seats; TABLE bookings")
    after_wait(db, first, session, statement)
    assert session.one("SELECT sold FROM seats") == 2


@pytest.mark.native("Old snapshots")
def test_holders_of_other_locks_are_no_alarm(db, first, session):
    session.run(OLD)
    first.run("""DO $$ BEGIN SET synchronous_commit = off; FOR i IN 1..100 LOOP
                     PERFORM coord_lock('other', i, within => '{all:1}');
                     INSERT INTO bookings VALUES (2); COMMIT; END LOOP; END $$""")
    session.run("SELECT coord_lock('seat', i, within => '{all:1}') FROM generate_series(1, 20) i")
    assert session.one(FREE)


def test_racing_transactions_keep_an_invariant(db, first):
    """Each adds the next number of a seat, holding that seat or the whole train."""
    first.run("ALTER TABLE bookings ADD n int")

    def book(session, done=0):
        while done < 40:
            seat = random.randint(1, 3)
            lock = random.choice([f"'seat', {seat}, within => '{{train:1}}'"] * 3 + ["'train', 1"])
            try:
                session.run(f"""{OLD} coord_lock({lock}); INSERT INTO bookings
                                SELECT {seat}, count(*) FROM bookings WHERE seat = {seat};
                                COMMIT""")
                done += 1
            except psycopg.Error as error:
                assert error.diag.constraint_name == "coord_stale_snapshot"
                session.run("ROLLBACK")

    for future in [background(book, db.connect()) for _ in range(4)]:
        future.result(PATIENCE)
    assert first.one("SELECT count(DISTINCT (seat, n)) FROM bookings") == 160
