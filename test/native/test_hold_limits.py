"""max_hold_ms and log_hold_ms."""

import re

import psycopg
import pytest

LIMIT = 300
LOCK = "SELECT coord_lock('s', 'x')"
SESSION_LOCK = "SELECT coord_lock('s', 'x', session => true)"


def set_limit(db, ms=LIMIT, scope="s"):
    db.admin.run("INSERT INTO coord_policy (scope, max_hold_ms) VALUES (%s, %s)"
                 " ON CONFLICT (scope) DO UPDATE SET max_hold_ms = excluded.max_hold_ms", scope, ms)


def events(db):
    return db.admin.all("SELECT event, scope, id, pid, duration FROM coord_events"
                        " WHERE datname = current_database()")


def log_of(db, session):
    return "\n".join(re.findall(rf"\[{session.pid}\] (.*)", db.server.log()))


@pytest.mark.parametrize("statements", [
    pytest.param([f"{LOCK}; DO $$ BEGIN LOOP END LOOP; END $$"], id="busy"),
    pytest.param([f"""{LOCK}; DO $$ BEGIN LOOP BEGIN PERFORM pg_sleep(1);
        EXCEPTION WHEN query_canceled OR others THEN END; END LOOP; END $$"""], id="catching"),
    pytest.param([f"{LOCK}; SELECT coord_lock('other', 1, -1)"], id="waiting"),
    pytest.param([SESSION_LOCK], id="idle"),
    pytest.param([f"BEGIN; {LOCK}"], id="idle in transaction"),
    pytest.param([f"BEGIN; {LOCK}; SAVEPOINT a; SELECT 1/0", "SELECT 1"], id="aborted savepoint"),
    pytest.param([f"BEGIN; {SESSION_LOCK}; SELECT 1/0", "SELECT 1"], id="aborted transaction"),
    pytest.param([f"{SESSION_LOCK}; {SESSION_LOCK}; SELECT coord_unlock('s', 'x')"], id="twice")])
def test_a_holder_is_ended(db, statements):
    set_limit(db)
    db.admin.run("SELECT coord_lock('other', 1, session => true)")
    holder = db.connect(db.role())
    for statement in statements:
        holder.start(statement).exception()
    db.wait_gone(holder)

    assert 'FATAL:  terminating connection because it held lock "s:x" for more than 300.0 ms' \
        in log_of(db, holder)
    [event] = events(db)
    assert event[:4] == ("hold limit", "s", "x", holder.pid) and event.duration >= LIMIT
    assert db.admin.one("SELECT coord_try_lock('s', 'x') WHERE random() < 1")


def test_the_client_is_told_why(db):
    set_limit(db, 10)
    with pytest.raises(RuntimeError, match='(?s)57P01: .* "s:x" .*NAME:  coord_hold_limit'):
        db.server.run("psql", "-X", "-v", "VERBOSITY=verbose", "-c",
                      f"{LOCK}, pg_sleep(60)", dbname=db.name)


def test_one_that_has_released_is_never_ended(db):
    """Each takes and releases in one message, and then outlives the limit."""
    set_limit(db, 2000)
    sessions = []
    for script in [
            LOCK, f"BEGIN; {LOCK}; ROLLBACK", f"BEGIN; {LOCK}; SELECT 1/0",
            f"BEGIN; SAVEPOINT a; {LOCK}; ROLLBACK TO a", f"BEGIN; SAVEPOINT a; {LOCK}; SELECT 1/0",
            f"{SESSION_LOCK}; SELECT coord_unlock('s', 'x')",
            f"{SESSION_LOCK}; SELECT coord_unlock_all()",
            f"{SESSION_LOCK}; SELECT pg_advisory_unlock(coord_key('s', 'x'))",
            "SELECT coord_lock('child', 1, session => true, within => '{s:parent}')",
            "BEGIN; SELECT coord_lock('s', 'y'); PREPARE TRANSACTION 'not limited'"]:
        sessions.append(db.connect())
        sessions[-1].start(script).exception()
    db.admin.run("ROLLBACK PREPARED 'not limited'")

    retaking = db.connect().start("""DO $$ BEGIN FOR i IN 1..25 LOOP
        PERFORM coord_lock('s', 'z'), pg_sleep(0.1); COMMIT; END LOOP; END $$""")
    db.admin.run(f"{SESSION_LOCK}, pg_advisory_unlock_all(), pg_sleep(2.5)")
    retaking.result()
    for session in sessions:
        session.run("ROLLBACK")
    assert events(db) == []


def test_the_earliest_live_deadline_counts(db):
    set_limit(db, 3600000, "long")
    set_limit(db, 1000, "released")
    set_limit(db, 1200, "s")
    holder = db.connect()
    holder.run(f"""SELECT coord_lock('long', 1, session => true); {SESSION_LOCK};
        SELECT coord_lock('released', 1, session => true), coord_unlock('released', 1)""")
    db.wait_gone(holder)
    [event] = events(db)
    assert event.scope == "s" and event.duration >= 1200


def test_the_limit_applies_to_locks_taken_after_it_is_set(db):
    early, late = db.connect(), db.connect()
    early.run("SELECT coord_lock('s', 'early', session => true)")
    set_limit(db, 10)
    with pytest.raises(psycopg.OperationalError):
        late.run(f"{LOCK}; SELECT pg_sleep(60)")
    assert early.one("SELECT coord_held('s', 'early')")


def test_a_long_hold_is_logged_when_it_ends(db):
    db.admin.run("INSERT INTO coord_policy (scope, log_hold_ms) VALUES ('s', 20), ('quick', 1e9)")
    holder = db.connect()
    holder.run("BEGIN; SELECT coord_lock('quick', 1), coord_lock('s', E'a\\nb'), pg_sleep(0.03)")
    holder.run("ROLLBACK")
    holder.run(f"{SESSION_LOCK}, pg_sleep(0.03)")
    holder.close()
    db.wait_gone(holder)

    assert [(*event[:4], event.duration >= 30) for event in events(db)] == [
        ("long hold", "s", "a\nb", holder.pid, True), ("long hold", "s", "x", holder.pid, True)]
    assert re.findall(r'LOG:  lock "(.*)" was held for', log_of(db, holder)) == [r"s:a\x0ab", "s:x"]


def test_logging_a_name_that_the_client_cannot_read_does_not_fail_the_commit(db):
    db.admin.run("INSERT INTO coord_policy (scope, log_hold_ms) VALUES ('s', 0)")
    holder = db.connect(client_encoding="LATIN1", options="-c client_min_messages=log")
    holder.run("SELECT coord_lock('s', chr(8364)), pg_current_xact_id(), pg_sleep(0.001)")
    assert 'lock "s:€" was held' in log_of(db, holder)
