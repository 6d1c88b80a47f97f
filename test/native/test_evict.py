"""coord_evict: ending the holders of a name."""

import os
import signal

import pytest
from psycopg.errors import Diagnostic

from harness import PATIENCE, raises, wait_until

LOCK = "SELECT coord_lock('job', 1, -1, session => true)"
SHARED = "SELECT coord_lock('job', 1, -1, 'shared', session => true)"
PERMIT = "SELECT coord_semaphore_acquire('job', 1, 3, -1, session => true)"
EVICT = "SELECT coord_evict('job', 1)"


def having(db, query, role="postgres", **options):
    session = db.connect(role, **options)
    session.run(query)
    return session


def last_words(db, session):
    """The FATAL that an idle connection was sent."""
    db.wait_gone(session)
    said = []
    session.conn.add_notice_handler(lambda notice: said.append(notice.constraint_name))
    session.conn.pgconn.consume_input()
    session.conn.pgconn.is_busy()
    return said[0], session.notices[-1]


def alive(*sessions):
    return all(session.one("SELECT true") for session in sessions)


def test_a_busy_holder_is_told_who_ended_it_and_why(db):
    victim, dba = having(db, LOCK, application_name="api"), db.connect(application_name="psql")
    victim.conn.pgconn.send_query(b"SELECT pg_sleep(1000)")
    wait_until(lambda: db.admin.one(
        "SELECT wait_event = 'PgSleep' FROM pg_stat_activity WHERE pid = %s", victim.pid))
    waiter = db.connect()
    waiting = waiter.start(LOCK)
    db.wait_blocked(waiter)

    assert dba.one("SELECT coord_evict('job', 1, E'stuck \"again\"\\n')") == 1
    error = Diagnostic(victim.conn.pgconn.get_result())
    detail = r'by role "postgres", with the reason "stuck \"again\"\x0a"'
    assert (error.sqlstate, error.constraint_name) == ("57P01", "coord_evicted")
    assert error.message_primary.endswith('evicted from lock "job:1"')
    assert error.message_detail == f"It was evicted {detail}."
    assert waiting.result(PATIENCE)

    event = db.admin.row("SELECT * FROM coord_events WHERE datname = current_database()")
    assert event[1:9] == ("evicted", db.name, "job", "1", victim.pid, "api", [dba.pid], "psql")
    assert event.detail == detail and event.duration > 0


@pytest.mark.parametrize("calls", [
    [LOCK], ["BEGIN; SELECT coord_lock('job', 1)"], [SHARED] * 3, [PERMIT, f"{PERMIT}; {PERMIT}"],
    [f"{PERMIT}; {LOCK}"]], ids=["idle", "in a transaction", "shared", "permits", "both"])
def test_every_holder_is_ended_once(db, calls):
    victims = [having(db, call) for call in calls]
    assert db.admin.one(EVICT) == len(victims)
    for victim in victims:
        reason, words = last_words(db, victim)
        assert reason == "coord_evicted" and words.endswith('evicted by role "postgres".')
    assert db.admin.one(EVICT) == 0
    assert db.admin.one("SELECT coord_try_lock('job', 1) WHERE random() < 1")


def test_a_guard_and_a_stock_holder_are_ended(db):
    guard = having(db, "SELECT coord_migrate_guard()")
    key = db.admin.one("SELECT coord_key('job', 1)")
    stock = having(db, f"SELECT pg_advisory_lock({key})")
    assert db.admin.one("SELECT coord_evict('dbcoord.migrate', 'default')") == 1
    assert '"dbcoord.migrate:default"' in last_words(db, guard)[1]
    assert db.admin.one(EVICT) == 1
    db.wait_gone(stock)


def test_others_are_spared(db, make_db):
    elsewhere = having(make_db(), LOCK)
    released = having(db, f"{LOCK}; SELECT coord_unlock('job', 1)")
    within = having(db, "SELECT coord_lock('part', 1, session => true, within => '{job:1}')")
    another = having(db, "SELECT coord_lock('job', 2, session => true)")
    db.admin.run("SELECT coord_semaphore_acquire('job', 1, 1, session => true)")
    waiter = db.connect()
    waiting = waiter.start("SELECT coord_semaphore_acquire('job', 1, 1, -1) WHERE random() < 1")
    wait_until(lambda: db.admin.all("SELECT FROM coord_locks WHERE pid = %s AND NOT granted",
                                    waiter.pid))

    assert db.admin.one(EVICT) == 0
    assert db.admin.one("SELECT coord_semaphore_release('job', 1)")
    assert waiting.result(PATIENCE) and alive(elsewhere, released, within, another, waiter)


def test_one_that_releases_after_it_was_found_is_spared(db):
    """The evictor is held up between finding and signalling, by the check of its rights."""
    role = db.role()
    holder, evictor = having(db, LOCK, role), db.connect(db.role(f"IN ROLE {role}"))
    evictor.run("SELECT coord_evict('job', 2)")
    db.admin.run("BEGIN; LOCK pg_auth_members")
    evicting = evictor.start(EVICT)
    db.wait_blocked(evictor)
    assert holder.one("SELECT coord_unlock('job', 1)")
    db.admin.run("COMMIT")
    assert evicting.result(PATIENCE) == 0 and alive(holder)


def test_it_takes_the_rights_of_pg_terminate_backend(db):
    app, other, signaller = db.role(), db.role(), db.role("IN ROLE pg_signal_backend")
    own, foreign, root = (having(db, SHARED, role) for role in (app, other, "postgres"))
    for role in (app, signaller):
        with raises("42501"):
            db.connect(role).run(EVICT)
    assert alive(own, foreign, root)

    root.run("SELECT coord_unlock_all()")
    with raises("42501"):
        db.connect(app).run(EVICT)
    assert db.connect(signaller).one(EVICT) == 2

    having(db, SHARED, app)
    db.admin.run("REVOKE ALL ON FUNCTION pg_terminate_backend FROM PUBLIC")
    with raises("42501"):
        db.connect(app).run(EVICT)
    db.admin.run(f"GRANT ALL ON FUNCTION pg_terminate_backend TO {app}")
    assert db.connect(app).one(EVICT) == 1


@pytest.mark.parametrize("call", ["coord_lock('job', 1, mode => 'shared')",
                                  "coord_semaphore_acquire('job', 1, 3)"])
def test_a_prepared_holder_draws_a_warning(db, call):
    having(db, f"BEGIN; SELECT {call}; PREPARE TRANSACTION 'evict'")
    try:
        victim = having(db, f"BEGIN; SELECT {call}")
        assert db.admin.one(EVICT) == 1
        xid = db.admin.one("SELECT transaction FROM pg_prepared_xacts WHERE gid = 'evict'")
        assert db.admin.notices == [f'WARNING: lock "job:1" is held by prepared transaction {xid},'
                                    " which has no connection to end"]
        db.wait_gone(victim)
    finally:
        db.admin.run("ROLLBACK PREPARED 'evict'")


def test_another_termination_keeps_its_words(db):
    victim, bystander = having(db, LOCK), having(db, "SELECT coord_lock('job', 2, session => true)")
    assert db.admin.one(EVICT) == 1
    db.wait_gone(victim)
    os.kill(bystander.pid, signal.SIGTERM)
    assert last_words(db, bystander) == (
        None, "FATAL: terminating connection due to administrator command")
