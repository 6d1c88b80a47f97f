"""However a lock goes, coord_locks agrees with pg_locks and no intent is left behind."""

import pytest

from harness import raises, wait_until
from locking import key, pg_locks, shown

X, S, IX, IS = "exclusive", "shared", "intent exclusive", "intent shared"


def lock(id, options=""):
    return f"coord_lock('s', {id}, within => '{{p:1}}'{options})"


def session_lock(id, options=""):
    return lock(id, ", session => true" + options)


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK", "COMMIT AND CHAIN", "ROLLBACK AND CHAIN"])
def test_the_end_of_a_transaction(db, session, end):
    session.run(f"BEGIN; SELECT {lock(1)}, {lock(2)}, {session_lock(2)}")
    assert shown(db) == {("s:1", X): 1, ("s:2", X): 2, ("p:1", IX): 3}
    session.run(end)
    assert shown(db) == {("s:2", X): 1, ("p:1", IX): 1}


def test_an_error_frees_transaction_locks_and_not_a_session_lock_of_its_statement(db, session):
    session.run(f"BEGIN; SELECT {lock(1)}")
    with raises("22012"):
        session.run(f"SELECT 1 / (NOT {session_lock(2)})::int")
    assert shown(db) == {("s:2", X): 1, ("p:1", IX): 1}


def test_nested_savepoints(db, session):
    session.run("BEGIN")
    for depth in range(1, 21):  # More owners than the server first makes room for.
        session.run(f"SAVEPOINT s{depth}; SELECT {lock(0)}, {lock(depth)}")
    session.run("RELEASE s15")
    for depth in (14, 13, 9, 1):
        session.run(f"ROLLBACK TO s{depth}")
        left = depth - 1
        expected = {("s:0", X): left, ("p:1", IX): 2 * left,
                    **{(f"s:{id}", X): 1 for id in range(1, depth)}}
        assert shown(db) == (expected if left else {})


def test_an_unlock_is_not_undone_by_a_rollback(db, session):
    session.run(f"SELECT {session_lock(1)}; BEGIN; SAVEPOINT s; SELECT coord_unlock('s', 1)")
    session.run("ROLLBACK TO s; ROLLBACK")
    assert shown(db) == {}


def test_a_plpgsql_exception(db, session):
    session.run(f"""BEGIN; DO $$ BEGIN
        PERFORM {lock(1)};
        BEGIN
            PERFORM {lock(1)}, {lock(2)}, {session_lock(3)};
            RAISE division_by_zero;
        EXCEPTION WHEN division_by_zero THEN
            PERFORM {lock(4)};
        END;
    END $$""")
    assert shown(db) == {("s:1", X): 1, ("s:3", X): 1, ("s:4", X): 1, ("p:1", IX): 3}


def test_a_commit_inside_a_procedure(db, session):
    session.run(f"""DO $$ BEGIN
        FOR i IN 1..3 LOOP
            PERFORM {lock(1)}, {session_lock(2)};
            COMMIT;
            ASSERT NOT coord_held('s', 1);
            ASSERT pg_advisory_unlock(coord_key('s', 2));
        END LOOP;
        PERFORM {session_lock(3)};
    END $$""")
    assert shown(db) == {("s:3", X): 1, ("p:1", IX): 1}


def test_a_deferred_trigger_as_a_connections_first_call(db, session):
    db.admin.run(f"""
        CREATE TABLE t ();
        CREATE FUNCTION take() RETURNS trigger LANGUAGE plpgsql AS
            $$ BEGIN PERFORM {lock(1)}, {session_lock(2)}; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER take AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION take()""")
    session.run("INSERT INTO t DEFAULT VALUES")
    assert shown(db) == {("s:2", X): 1, ("p:1", IX): 1}


def test_a_cursor_that_fails_keeps_its_locks_from_before_the_savepoint(db, session):
    session.run(f"""BEGIN;
        DECLARE c CURSOR FOR SELECT {lock('1 / n')} FROM generate_series(1, 0, -1) n;
        FETCH c; SELECT coord_lock('later', 1); SAVEPOINT s""")
    with raises("22012"):
        session.run("FETCH c")
    session.run("ROLLBACK TO s")
    assert shown(db) == {("later:1", X): 1, ("s:1", X): 1, ("p:1", IX): 1}


def test_locks_last_as_long_as_the_cursor_that_may_yet_return_their_rows(db, session):
    """The sort takes both locks in the first FETCH."""
    session.run(f"""BEGIN; SAVEPOINT declared;
        DECLARE c CURSOR FOR SELECT n FROM generate_series(1, 2) n WHERE {lock('n')} ORDER BY -n;
        SAVEPOINT fetched; FETCH c; ROLLBACK TO fetched""")
    assert session.one("FETCH c") == 1
    assert shown(db) == {("s:1", X): 1, ("s:2", X): 1, ("p:1", IX): 2}
    session.run("ROLLBACK TO declared")
    assert shown(db) == {}


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_prepare_transaction(db, session, end):
    session.run("SELECT coord_lock('own', 1, session => true)")
    session.run(f"BEGIN; SELECT {lock(1)}; PREPARE TRANSACTION 'handed over'")
    try:
        assert shown(db) == {("own:1", X): 1}
        assert {row[1:3] for row in pg_locks(db) if row[0] is None} == {
            (key("s:1"), X), (key("p:1"), IX)}
        assert session.row("SELECT coord_held('s', 1), coord_try_lock('p', 1)") == (False, False)
    finally:
        db.admin.run(f"{end} PREPARED 'handed over'")
    assert session.one(f"SELECT {session_lock(1)}")
    assert shown(db) == {("own:1", X): 1, ("s:1", X): 1, ("p:1", IX): 1}


def test_prepare_refuses_a_key_held_at_both_levels_as_for_stock_locks(db, session):
    session.run(f"BEGIN; SELECT {lock(1)}, {session_lock(2)}")
    with raises("0A000"):
        session.run("PREPARE TRANSACTION 'both'")
    assert shown(db) == {("s:2", X): 1, ("p:1", IX): 1}


@pytest.mark.parametrize("statement", [
    "DISCARD ALL", "SELECT pg_advisory_unlock_all()",
    "DO $$ BEGIN PERFORM pg_advisory_unlock_all(); END $$"])
def test_releasing_all_session_locks_the_stock_way(db, session, statement):
    shared = session_lock(2, ", mode => 'shared', legacy_key => 77")
    session.run(f"SELECT {session_lock(1)} AND {session_lock(1)} AND {shared}")
    assert shown(db) == {("s:1", X): 2, ("s:2", S): 1, ("p:1", IX): 2, ("p:1", IS): 1,
                         ("dbcoord.legacy:77", IS): 1}
    session.run(statement)
    assert shown(db) == {}
    assert session.one("SELECT coord_unlock_all()") == 0
    session.run(f"SELECT {session_lock(1)}")
    assert shown(db) == {("s:1", X): 1, ("p:1", IX): 1}


def test_pg_advisory_unlock_all_leaves_transaction_locks(db, session):
    session.run(f"BEGIN; SELECT {lock(1)}, {session_lock(1)}, pg_advisory_unlock_all()")
    assert shown(db) == {("s:1", X): 1, ("p:1", IX): 1}


@pytest.mark.parametrize("mode, intent, unlock", [
    (X, IX, "pg_advisory_unlock"), (S, IS, "pg_advisory_unlock_shared")])
def test_a_stock_unlock_frees_one_hold_and_its_intents_at_once(db, session, mode, intent, unlock):
    take = session_lock(1, f", mode => '{mode}'")
    session.run(f"SELECT {take} AND {take}; PREPARE u AS SELECT {unlock}({key('s:1')})")
    session.run("BEGIN; EXECUTE u")
    assert shown(db) == {("s:1", mode): 1, ("p:1", intent): 1}
    session.run("COMMIT; BEGIN; EXECUTE u")
    assert shown(db) == {}


def test_a_stock_unlock_in_a_statement_that_fails(db, session):
    session.run(f"SELECT {session_lock(1)}")
    with raises("22012"):
        session.run(f"SELECT 1 / (NOT pg_advisory_unlock({key('s:1')}))::int")
    wait_until(lambda: not pg_locks(db))
    assert shown(db) == {}


def test_stock_and_own_calls_alternate_in_one_statement(db, session):
    session.run(f"""SELECT ROW({session_lock(1)}, pg_advisory_unlock({key('s:1')}),
                               {session_lock(1)}, pg_advisory_unlock_all()::text,
                               {session_lock(2)})""")
    assert shown(db) == {("s:2", X): 1, ("p:1", IX): 1}


def test_a_stock_hold_on_the_same_key_is_not_ours_to_release(db, session):
    session.run(f"SELECT pg_advisory_lock({key('s:1')}), {session_lock(1)}")
    assert session.row("SELECT coord_unlock('s', 1) AS ours, coord_unlock('s', 1) AS stock") == (
        True, False)
    assert shown(db) == {}
    assert pg_locks(db) == {(session.pid, key("s:1"), X, True)}


@pytest.mark.parametrize("ending", ["disconnect", "terminate", "terminate while waiting"])
def test_the_end_of_a_connection(db, session, ending):
    db.admin.run("SELECT coord_lock('busy', 1, session => true)")
    session.run(f"SELECT {session_lock('id')} FROM generate_series(1, 100) id")
    session.run(f"BEGIN; SELECT {lock(1)}; SAVEPOINT s; SELECT {lock(0)}")
    assert len(shown(db)) == 103

    if ending == "terminate while waiting":
        session.start("SELECT coord_lock('busy', 1, 3600000, session => true, within => '{p:2}')")
        db.wait_blocked(session)
    if ending == "disconnect":
        session.close()
    else:
        db.admin.run("SELECT pg_terminate_backend(%s)", session.pid)
    db.wait_gone(session)

    assert shown(db) == {("busy:1", X): 1}
    assert db.admin.one("SELECT sum(waiting) FROM coord_stats WHERE datname = %s", db.name) == 0


def test_a_stock_unlock_among_many_holds_frees_intents_at_once(db, session):
    session.run("""SELECT coord_lock('s', n, session => true) FROM generate_series(1, 1500) n;
                   SELECT coord_lock('child', 1, session => true, within => '{p:1}')""")
    session.run("SELECT pg_advisory_unlock(coord_key('child', 1))")
    assert db.admin.one("SELECT coord_try_lock('p', 1) WHERE random() < 1")

    # The view is exact at once, and the statistics by the next call that meets the hold.
    session.run("SELECT pg_advisory_unlock(coord_key('s', 1000))")
    assert db.admin.one("SELECT count(*) FROM coord_locks WHERE pid = %s", session.pid) == 1499
    assert not session.one("SELECT coord_unlock('s', 1000)")
    assert len(shown(db)) == 1499
    session.run("SELECT pg_advisory_unlock(coord_key('s', 1400))")
    assert session.one("SELECT coord_unlock_all()") == 1498
    assert shown(db) == {}
