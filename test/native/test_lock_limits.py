"""Lock calls under dbcoord's settings and limits, and what the views show after a failed one."""

import pytest

from harness import Database, raises
from locking import held, key, refusal, shown


def test_the_timeout_is_the_calls_then_the_policys_then_the_default(db, holder):
    caller = db.connect()

    def limit(timeout):
        return refusal(caller, f"coord_lock('account', 42, {timeout})").message_primary

    assert limit(0).endswith("without waiting")
    assert caller.one("SHOW dbcoord.default_timeout") == "10s"
    caller.run("SET dbcoord.default_timeout = 3")
    assert limit("NULL").endswith("after 3.0 ms")
    db.admin.run("INSERT INTO coord_policy (scope, timeout_ms) VALUES ('account', 2)")
    assert limit("NULL").endswith("after 2.0 ms")
    assert limit(0.5).endswith("after 0.5 ms")


def test_a_try_form_waits_only_if_asked_to(db, holder):
    caller = db.connect()
    caller.run("SET dbcoord.default_timeout = -1; BEGIN")
    assert caller.one("SELECT coord_try_lock('account', 42)") is False
    assert caller.one("SELECT coord_try_lock_many('account', '{42}')") is False
    assert caller.one("SELECT coord_try_lock('account', 42, 5)") is False
    waiting = caller.start("SELECT coord_try_lock('account', 42, NULL)")
    db.wait_blocked(caller)
    holder.run("SELECT coord_unlock_all()")
    assert waiting.result() is True


def test_a_full_queue_is_a_55P03_of_its_own(db, holder):
    db.admin.run("INSERT INTO coord_policy (scope, max_waiters) VALUES ('account', 0)")
    caller = db.connect()
    with raises("55P03", "coord_queue_full"):
        caller.run("SELECT coord_lock('account', 42, -1, session => true, within => '{bank:b}')")
    assert caller.one("SELECT coord_try_lock('account', 42, -1)") is False
    assert held(db, caller) == set()


@pytest.mark.parametrize("function", ["coord_lock_many", "coord_try_lock_many"])
@pytest.mark.parametrize("timeout", [-1, 3600000])
def test_an_interrupted_call_holds_what_it_held_before(db, function, timeout):
    first, *_, last = ids = sorted(range(4), key=lambda id: key(f"s:{id}"))
    call = (f"SELECT {function}('s', ARRAY{ids}, {timeout}, session => true,"
            " within => '{p:old,p:new}', legacy_key => 77)")
    holder, caller = db.connect(), db.connect()
    holder.run("SELECT coord_lock('s', %s, session => true)", last)
    caller.run("SELECT coord_lock('s', %s, session => true, within => '{p:old}')", first)
    before = shown(db)

    waiting = caller.start(call)
    db.wait_blocked(caller)
    db.admin.run("SELECT pg_cancel_backend(%s)", caller.pid)
    with raises("57014") as error:
        waiting.result()
    assert error.value.diag.context.endswith(f'while waiting for lock "s:{last}"')
    assert shown(db) == before

    with raises("57014") as error:
        caller.run(f"SET statement_timeout = 20; {call}")
    assert "statement timeout" in error.value.diag.message_primary
    assert shown(db) == before

    assert caller.one("SELECT coord_unlock_all()") == 1
    assert held(db, caller) == set()


def test_a_call_for_too_many_locks_takes_none(make_server):
    """First the budget refuses it, and then the server's full lock table."""
    db = Database(make_server())
    for max_locks, sqlstate in [(-1, "54000"), (1000000, "53200")]:
        db.admin.run(f"SET dbcoord.max_locks = {max_locks}")
        with raises(sqlstate):
            db.admin.run("""SELECT coord_try_lock_many('s', array_agg(id), session => true)
                            FROM generate_series(1, 100000) id""")
        assert shown(db) == {}
