"""coord_policy: when it applies, default timeouts, and caps on waiters."""

import pytest

from harness import raises, wait_until

CLOSE_QUEUE = "INSERT INTO coord_policy (scope, max_waiters) VALUES ('account', 0)"


def refusal(session, arguments="'account', 42, 1"):
    """Why a call for a held lock fails, without ending the transaction."""
    session.run(f"""DO $$ DECLARE reason text; BEGIN PERFORM coord_lock({arguments});
        EXCEPTION WHEN lock_not_available THEN
            GET STACKED DIAGNOSTICS reason = CONSTRAINT_NAME; RAISE NOTICE '%', reason;
        END $$""")
    return session.notices.pop().removeprefix("NOTICE: coord_")


def queue_up(db, arguments, session=None):
    session = session or db.connect()
    waiting = session.start(f"SELECT coord_lock({arguments})")
    db.wait_blocked(session)
    return session, waiting


def test_a_timeout_comes_from_the_call_or_the_policy_or_the_setting(db, holder):
    db.admin.run("SET dbcoord.default_timeout = 3")
    for policy, argument, used in ("NULL", "NULL", 3), (5, "NULL", 5), (5, 7, 7), (-1, 7, 7):
        db.admin.run("DELETE FROM coord_policy")
        db.admin.run(f"INSERT INTO coord_policy VALUES ('account', {policy})")
        with raises("55P03", "coord_lock_timeout") as caught:
            db.admin.run(f"SELECT coord_lock('account', 42, {argument})")
        assert f"after {used}.0 ms" in str(caught.value)

    db.admin.run("SET statement_timeout = 100")
    with raises("57014"):
        db.admin.run("SELECT coord_lock('account', 42)")


@pytest.mark.parametrize("begin", ["SELECT", "BEGIN", "BEGIN ISOLATION LEVEL SERIALIZABLE"])
def test_changes_reach_open_connections_and_transactions(db, holder, begin):
    caller = db.connect(db.role())
    caller.run(begin)
    assert refusal(caller) == "lock_timeout"
    for change, reason in [
            (CLOSE_QUEUE, "queue_full"),
            ("UPDATE coord_policy SET max_waiters = 1", "lock_timeout"),
            ("UPDATE coord_policy SET max_waiters = 0", "queue_full"),
            ("DELETE FROM coord_policy", "lock_timeout"),
            (f"SET session_replication_role = replica; {CLOSE_QUEUE}", "queue_full"),
            ("TRUNCATE coord_policy", "lock_timeout")]:
        db.admin.run(change)
        assert refusal(caller) == reason, change
        assert db.admin.all("SELECT FROM pg_locks WHERE relation = 'coord_policy'::regclass") == []


def test_an_uncommitted_change_applies_only_to_its_author(db, holder):
    db.admin.run(f"BEGIN; {CLOSE_QUEUE}")
    assert (refusal(db.admin), refusal(db.connect())) == ("queue_full", "lock_timeout")
    db.admin.run("ROLLBACK")
    assert refusal(db.admin) == "lock_timeout"


def test_a_locked_table_makes_nobody_wait(db, holder):
    old = db.connect()
    db.admin.run(CLOSE_QUEUE)
    assert refusal(old) == "queue_full"
    db.admin.run("INSERT INTO coord_policy (scope) VALUES ('voids the cached copy')")
    db.admin.run("BEGIN; LOCK coord_policy")
    new = db.connect()
    assert (refusal(old), refusal(new)) == ("queue_full", "lock_timeout")
    db.admin.run("COMMIT")
    assert refusal(new) == "queue_full"


def test_a_policy_belongs_to_one_scope_of_one_database(db, make_db, holder):
    make_db().admin.run(CLOSE_QUEUE)
    db.admin.run("INSERT INTO coord_policy (scope, max_waiters)"
                 " SELECT 'account' || i, 0 FROM generate_series(1, 500) i")
    holder.run("SELECT coord_lock('account77', 1, session => true)")
    assert refusal(db.admin) == "lock_timeout"
    assert refusal(db.admin, "'account77', 1, 1") == "queue_full"


def test_max_waiters_is_for_each_lock(db, holder):
    db.admin.run("INSERT INTO coord_policy (scope, max_waiters) VALUES ('account', 2)")
    holder.run("SELECT coord_lock('account', 2, session => true)")
    first, waiting = queue_up(db, "'account', 42, -1")
    queue_up(db, "'account', 42, -1")
    with raises("55P03", "coord_queue_full"):
        db.admin.run("SELECT coord_lock('account', 42, -1) WHERE random() < 1")
    assert not db.admin.one("SELECT coord_try_lock('account', 42, -1) WHERE random() < 1")
    assert refusal(db.admin, "'child', 1, -1, within => '{account:42}'") == "queue_full"
    assert refusal(db.admin, "'account', 2, 1") == "lock_timeout"
    assert holder.one("SELECT coord_lock('account', 42) WHERE random() < 1")

    db.admin.run("SELECT pg_terminate_backend(%s)", first.pid)
    db.wait_gone(first)
    assert refusal(db.admin) == "lock_timeout"


def test_a_rush_fills_the_queue_exactly(db, holder):
    db.admin.run("INSERT INTO coord_policy (scope, max_waiters) VALUES ('account', 3)")
    sessions = [db.connect() for _ in range(12)]
    calls = [session.start("SELECT coord_try_lock('account', 42, -1) WHERE random() < 1")
             for session in sessions]
    wait_until(lambda: sum(call.done() for call in calls) == 9)
    holder.run("SELECT coord_unlock_all()")
    assert sum(call.result() for call in calls) == 3
