"""How a wait for a lock ends, and what the caller is told."""

import re
import time

import pytest

from harness import PATIENCE, raises, wait_until
from locking import held, key, pg_locks, refusal

DURATION = r"\d+\.\d m?s"


def test_a_timeout_names_the_lock_the_time_and_the_holder(db, holder):
    started = time.monotonic()
    diag = refusal(db.connect(db.role()), "coord_lock('account', 42, 50)")
    assert time.monotonic() - started >= 0.05
    assert diag.message_primary == 'could not lock "account:42": timed out after 50.0 ms'
    since = "" if db.differs("Messages") else f" for {DURATION}"
    assert re.fullmatch(rf'Lock "account:42" is held by process {holder.pid}'
                        rf' \(application "billing"\){since}\.', diag.message_detail)
    assert diag.message_hint == "Nothing was taken; try again."


def test_a_refusal_names_the_lock_that_was_in_the_way(db, holder):
    caller = db.connect()
    diag = refusal(caller, "coord_lock('card', 1, 0, within => '{bank:b,account:42}')")
    assert diag.message_primary == 'could not lock "card:1" within "account:42" without waiting'
    assert diag.message_detail.startswith(f'Lock "account:42" is held by process {holder.pid} ')
    diag = refusal(caller, "coord_lock_many('account', '{40,41,42,43}', 0)")
    assert diag.message_primary == 'could not lock "account:42" without waiting'


@pytest.mark.native("Messages")
def test_a_refusal_names_stock_prepared_and_several_holders(db):
    first, second, caller = db.connect(), db.connect(), db.connect()
    first.run("SELECT pg_advisory_lock(77)")
    assert refusal(caller, "coord_lock('s', 1, 0, legacy_key => 77)").message_detail == (
        f'Lock "dbcoord.legacy:77" is held by process {first.pid}.')

    for session in (first, second):
        session.run("SELECT coord_lock('s', 1, mode => 'shared', session => true)")
    assert re.fullmatch(rf'.* process ({first.pid}|{second.pid}) for {DURATION}, and by 1 more\.',
                        refusal(caller, "coord_lock('s', 1, 1)").message_detail)

    first.run("BEGIN; SELECT coord_lock('s', 2); PREPARE TRANSACTION 'named'")
    xid = first.one("SELECT transaction::text FROM pg_prepared_xacts WHERE gid = 'named'")
    detail = refusal(caller, "coord_lock('s', 2, 1)").message_detail
    first.run("ROLLBACK PREPARED 'named'")
    assert detail == f'Lock "s:2" is held by prepared transaction {xid}.'


def test_a_child_behind_a_waiting_parent_is_told_so(db):
    child, parent, caller = db.connect(), db.connect(), db.connect()
    child.run("BEGIN; SELECT coord_lock('card', 1, within => '{account:1}')")
    waiting = parent.start("SELECT coord_lock('account', 1, -1, session => true)")
    db.wait_blocked(parent)
    diag = refusal(caller, "coord_lock('card', 2, 1, within => '{account:1}')")
    assert diag.message_detail == f'Lock "account:1" is promised first to process {parent.pid}.'
    child.run("COMMIT")
    assert waiting.result()


def test_unlocking_anothers_lock_warns_and_names_the_holder(db, holder):
    caller = db.connect()
    assert caller.one("SELECT coord_unlock('account', 42)") is False
    [warning] = caller.notices
    assert warning.startswith('WARNING: lock "account:42" was not released: it is held by'
                              f' process {holder.pid} (application "billing")')
    assert held(db, holder) == {(key("account:42"), "exclusive")}


def test_one_deadline_covers_the_whole_call(db):
    """Each lock comes free after a tenth of the timeout, so none would time out alone."""
    ids = sorted(range(40), key=lambda id: key(f"s:{id}"))
    holder, caller = db.connect(), db.connect()
    holder.run("SELECT coord_lock_many('s', %s::int[], session => true)", ids)
    call = caller.start("SELECT coord_try_lock_many('s', %s::int[], 300, session => true)", ids)
    for id in ids:
        wait_until(lambda: call.done() or db.admin.one("SELECT pg_blocking_pids(%s)", caller.pid))
        if call.done():
            break
        holder.run("SELECT pg_sleep(0.03), coord_unlock('s', %s)", id)
    assert call.result() is False
    assert held(db, caller) == set()


@pytest.mark.parametrize("timeout", ["-1", "'Infinity'", "1e12", "3600000"])
def test_a_waiter_sleeps_in_the_servers_queue_whatever_lock_timeout_says(db, holder, timeout):
    caller = db.connect()
    caller.run("SET lock_timeout = 1; SET deadlock_timeout = 1")
    waiting = caller.start(f"SELECT coord_lock('account', 42, {timeout}) WHERE random() < 1")
    wait_until(lambda: db.admin.all("""
        SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE pid = %s AND wait_event = 'advisory' AND now() - waitstart > '30 ms'""", caller.pid))
    assert db.admin.one("SELECT pg_blocking_pids(%s)", caller.pid) == [holder.pid]
    holder.run("SELECT coord_unlock_all()")
    assert waiting.result() is True


def test_lock_timeout_applies_again_however_a_wait_ended(db, holder):
    caller = db.connect()
    caller.run("SET lock_timeout = 1")
    assert caller.one("SELECT coord_try_lock('account', 42, 5)") is False
    waiting = caller.start("SELECT coord_lock('account', 42, -1)")
    db.wait_blocked(caller)
    db.admin.run("SELECT pg_cancel_backend(%s)", caller.pid)
    with raises("57014"):
        waiting.result()
    with raises("55P03"):
        caller.start("SELECT pg_advisory_lock(%s)", key("account:42")).result(PATIENCE)


def test_a_deadline_ends_with_its_call(db, holder):
    caller = db.connect()
    waiting = caller.start("SELECT coord_try_lock('account', 42, 200), pg_sleep(0.25)")
    wait_until(lambda: waiting.done() or db.admin.one("SELECT pg_blocking_pids(%s)", caller.pid))
    holder.run("SELECT coord_unlock_all()")
    assert waiting.exception() is None


def test_a_deadlock_names_the_lock_and_keeps_earlier_session_locks(db, holder):
    victim = db.connect()
    holder.run("SET deadlock_timeout = '1h'")
    victim.run("SET deadlock_timeout = 1; SELECT coord_lock('account', 7, session => true)")
    waiting = holder.start("SELECT coord_lock('account', 7, -1, session => true)")
    db.wait_blocked(holder)
    with raises("40P01") as error:
        victim.run("SELECT coord_lock('account', 42, 3600000, session => %s, within => '{p:1}')",
                   not db.differs("Session locks"))
    assert db.differs("Messages") or \
        error.value.diag.context == 'while waiting for lock "account:42"'
    assert held(db, victim) == {(key("account:7"), "exclusive")}
    victim.run("SELECT coord_unlock_all()")
    assert waiting.result()


def test_a_transaction_that_timed_out_can_go_on_and_be_prepared(db, holder):
    caller = db.connect()
    caller.run("BEGIN; CREATE TABLE work (); SELECT coord_lock('mine', 1)")
    assert caller.one("SELECT coord_try_lock('account', 42, 1)") is False
    caller.run("PREPARE TRANSACTION 'went on'")
    locks = pg_locks(db)
    caller.run("COMMIT PREPARED 'went on'")
    assert locks == {(None, key("mine:1"), "exclusive", True),
                     (holder.pid, key("account:42"), "exclusive", True)}
    assert caller.all("TABLE work") == []
