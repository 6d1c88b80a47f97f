"""Permits: never more holders than there are permits, for transactions, sessions and leases."""

import pytest

from harness import PATIENCE, Session, raises
from leasing import HOUR, LEVELS, acquire, check, expire, release, renew
from locking import pg_locks
from permits import ACQUIRE, LEASE, RELEASE, lease, pair, take, wait_asleep, waiter


def test_each_call_takes_one_more_permit(db, session):
    assert [take(session, 3), take(db.admin, 3), take(session, 3)] == [1, 2, 3]
    assert take(session, 3) is None and take(db.admin, 3, 1) is None
    assert take(db.admin, 4) == 4
    assert session.one("SELECT coord_semaphore_acquire('export', 8, 1, session => true)") == 1

    assert session.one(RELEASE) and take(db.admin, 3) == 3
    assert session.one("SELECT coord_unlock_all()") == 2
    assert db.admin.one("SELECT coord_unlock_all()") == 3
    assert pg_locks(db) == set()


def test_all_1024_permits_and_no_more(session):
    session.run("BEGIN")
    assert session.one("""SELECT array_agg(coord_try_semaphore_acquire('export', 7, 1024))
                          FROM generate_series(1, 1025)""") == [*range(1, 1025), None]


def test_a_permit_is_the_documented_advisory_lock(db, session):
    assert db.admin.one("SELECT pg_try_advisory_lock(%s::int, %s::int)", *pair(1))
    assert take(session, 2) == 2
    assert not db.admin.one("SELECT pg_try_advisory_lock(%s::int, %s::int)", *pair(2))
    patient = waiter(db, 2, session=db.connect(options="-c deadlock_timeout=20ms"))
    db.admin.run("SELECT pg_advisory_unlock_all()")
    assert patient.call.result(PATIENCE) == 1


def test_a_refusal_names_a_holder_and_keeps_nothing(db, session):
    assert take(db.admin, 1)
    before = pg_locks(db)
    for timeout in (0, 5):
        with raises("55P03", "coord_lock_timeout") as error:
            session.run("SELECT coord_semaphore_acquire('export', 7, 1, %s, %s, '{tenant:1}')",
                        timeout, not db.differs("Session locks"))
        assert 'a permit of "export:7"' in error.value.diag.message_primary
        assert f"held by process {db.admin.pid}" in error.value.diag.message_detail
        assert pg_locks(db) == before


def test_only_session_permits_are_released(session):
    held = "SELECT coord_semaphore_held('export', 7)"
    assert session.row(f"{RELEASE}, coord_semaphore_held('export', 7)") == (False, False)
    session.run("BEGIN")
    assert take(session, 2, for_session=False) and session.one(held)
    assert not session.one(RELEASE)
    assert not session.one("SELECT coord_held('export', 7)")
    session.run("COMMIT")
    assert not session.one(held)
    assert "holds none" in session.notices[0] and "until its transaction" in session.notices[1]


def test_a_permit_lies_within_its_name_and_its_parents(db, session):
    for_session = not db.differs("Session locks")
    session.run("BEGIN")
    assert session.one("SELECT coord_semaphore_acquire('export', 7, 2, 0, %s, '{tenant:1}')",
                       for_session)
    for lock in ["'export', 7", "'export', 7, mode => 'shared'", "'tenant', 1"]:
        assert not db.admin.one(f"SELECT coord_try_lock({lock})")
    session.run("COMMIT")
    assert session.one(RELEASE) == for_session
    assert db.admin.one("SELECT coord_lock('export', 7, session => true)")
    assert take(session, 2) is None and take(db.admin, 2) == 1
    with raises("22023"):
        session.run("SELECT coord_semaphore_acquire('a', 1, 2, within => '{a:1}')")


def test_callers_that_disagree_use_their_own_ranges(db, session):
    assert [take(session, 2), take(session, 2)] == [1, 2]
    narrow, wide = waiter(db, 1), waiter(db, 2)
    assert take(db.admin, 3) == 3
    assert session.one(RELEASE) and wide.call.result(PATIENCE) == 2
    assert session.one(RELEASE) and narrow.call.result(PATIENCE) == 1


def test_transaction_permits_and_leased_ones_through_pgbouncer(pgbouncer):
    clients = [Session(pgbouncer) for _ in range(3)]
    for client in clients:
        client.run("BEGIN")
    assert [take(client, 2, for_session=False) for client in clients] == [1, 2, None]
    last = clients[2].start(ACQUIRE, 2, -1, False)
    clients[1].run("COMMIT")
    assert last.result(PATIENCE) == 2
    for client in clients[0], clients[2]:
        client.run("COMMIT")

    first, second, third = (lease(client, 2, f"owner {n}") for n, client in enumerate(clients))
    assert first and second and third is None
    assert renew(clients[1], first) and release(clients[2], first)
    assert lease(clients[0], 2, "owner 2") > second
    for client in clients:
        client.close()


def test_leased_permits_are_leases_of_their_own(db, session):
    plain = session.one("SELECT coord_lease_acquire('export', 7, 'a', %s)", HOUR)
    a, b = lease(session, 2, "a"), lease(session, 2, "b")
    assert plain < a < b and lease(session, 2, "c") is None and take(session, 1) == 1
    assert lease(session, 2, "b") == b
    assert session.all("SELECT scope, id, owner, permit FROM coord_leases ORDER BY token") == [
        ("export", "7", "a", None), ("export", "7", "a", 1), ("export", "7", "b", 2)]

    assert check(session, a)
    expire(session, a)
    assert lease(session, 2, "c") > b
    with raises("55000", "coord_lease_lost") as error:
        check(session, a)
    assert db.differs("Messages") or 'taken over by owner "c"' in error.value.diag.message_primary
    assert release(session, b) and lease(session, 1, "d") is None and lease(session, 2, "d")


def test_the_longest_name_can_be_leased(session):
    token = session.one(
        "SELECT coord_semaphore_lease(repeat('s', 63), repeat('i', 1024), 1, 'a', %s)", HOUR)
    assert check(session, token) and renew(session, token) and release(session, token)


@pytest.mark.parametrize("level", [
    LEVELS[0], *(pytest.param(level, marks=pytest.mark.native("Old snapshots"))
                 for level in LEVELS[1:])])
def test_open_transactions_lease_different_permits(db, level):
    first, second, third = sessions = [db.connect() for _ in range(3)]
    for session in sessions:
        session.run(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
    assert lease(first, 2, "a") and lease(second, 2, "b") and not lease(third, 2, "c")
    first.run("COMMIT")
    waiting = third.start(LEASE, 2, "c", HOUR, -1)
    wait_asleep(db, third)
    second.run("ROLLBACK")
    assert waiting.result(PATIENCE)
    third.run("COMMIT")
    assert db.admin.all("SELECT owner, permit FROM coord_leases ORDER BY 2") == [("a", 1), ("c", 2)]


def test_a_checked_permit_is_not_taken_over_and_stops_no_other(db, session):
    token = lease(session, 2, "a")
    session.run("BEGIN")
    assert check(session, token)
    assert release(db.admin, token)
    assert lease(db.admin, 2, "b") and not lease(db.admin, 2, "c") and acquire(db.admin, "c")
    session.run("COMMIT")
    assert lease(db.admin, 2, "c")
