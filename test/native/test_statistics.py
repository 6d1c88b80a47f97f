"""coord_stats, coord_histogram, coord_hot_locks, coord_events and their reset."""

import math
import threading

import pytest

from harness import Database, background, raises, wait_until

HERE = "WHERE datname = current_database()"
COUNTERS = ("holding", "waiting", "acquired", "contended", "timeouts", "busy", "rejected",
            "deadlocks", "errors", "waits", "holds")
HISTORY = ("coord_stats", "coord_histogram", "coord_hot_locks", "coord_events")


def stats(db, scope):
    return db.admin.row(f"SELECT * FROM coord_stats {HERE} AND scope = %s", scope)


def counters(db, scope):
    """Those that are not zero."""
    row = stats(db, scope)._asdict()
    return {name: row[name] for name in COUNTERS if row[name]}


def scopes(db, view):
    return {scope for [scope] in db.admin.all(f"SELECT scope FROM {view} {HERE}")}


def time_out(db, scope, ids):
    """Wait in vain for each of these locks, in order."""
    db.connect().run("SELECT coord_lock_many(%s, %s::int[], session => true)", scope, ids)
    assert not db.admin.one("SELECT bool_or(coord_try_lock(%s, i, 0.01)) FROM unnest(%s::int[]) i",
                            scope, ids)


def run_together(db, connections, query):
    sessions = [db.connect() for _ in range(connections)]
    for run in [session.start(query) for session in sessions]:
        run.result()


def test_a_concurrent_run_is_counted_exactly(db):
    holder = db.connect()
    holder.run("SELECT coord_lock('s', 'taken', session => true)")
    db.admin.run("INSERT INTO coord_policy (scope, max_waiters) VALUES ('full', 0)")
    holder.run("SELECT coord_lock('full', 1, session => true)")
    run_together(db, 6, """DO $$ BEGIN FOR i IN 1..1000 LOOP
        PERFORM coord_lock_many('s', ARRAY[pg_backend_pid(), -pg_backend_pid()]);
        PERFORM coord_try_lock('s', 'taken'), coord_try_lock('full', 1, 1000);
        PERFORM coord_try_lock('s', 'taken', 0.1) WHERE i % 20 = 0;
        IF i % 2 = 0 THEN COMMIT; ELSE ROLLBACK; END IF;
    END LOOP; END $$""")
    assert counters(db, "s") == dict(holding=1, acquired=12001, holds=12000, busy=6000,
                                     timeouts=300, waits=300)
    assert counters(db, "full") == dict(holding=1, acquired=1, rejected=6000)


def test_contention_is_counted_while_it_lasts_and_when_it_ends(db):
    holder, waiters = db.connect(), [db.connect() for _ in range(4)]
    holder.run("BEGIN; SELECT coord_lock('s', 1)")
    waits = [waiter.start("SELECT coord_lock('s', 1, -1) WHERE random() < 1") for waiter in waiters]
    for waiter in waiters:
        db.wait_blocked(waiter)
    assert counters(db, "s") == dict(holding=1, acquired=1, waiting=4)
    row = stats(db, "s")
    assert row.oldest_hold_time > row.oldest_wait_time > 0
    assert (row.total_wait_time, row.mean_wait_time, row.p50_hold_time) == (0, None, None)

    db.admin.run("SELECT pg_cancel_backend(%s), pg_terminate_backend(%s)",
                 waiters[0].pid, waiters[1].pid)
    assert waits[0].exception().sqlstate == "57014" and waits[1].exception()
    db.wait_gone(waiters[1])
    holder.run("ROLLBACK")
    assert all(wait.result() for wait in waits[2:])
    assert counters(db, "s") == dict(acquired=3, holds=3, contended=2, errors=2, waits=4)
    assert stats(db, "s").oldest_hold_time is None


def test_a_deadlock_is_counted_and_listed(db):
    first, second = db.connect(), db.connect()
    first.run("SET deadlock_timeout = '1h'; BEGIN; SELECT coord_lock('s', 1)")
    second.run("SET deadlock_timeout = 10; BEGIN; SELECT coord_lock('s', 2)")
    survivor = first.start("SELECT coord_lock('s', 2, -1)")
    db.wait_blocked(first)
    with raises("40P01"):
        second.run("SELECT coord_lock('s', 1, -1)")
    assert survivor.result()
    assert counters(db, "s") == dict(holding=2, acquired=3, holds=1, contended=1, deadlocks=1,
                                     waits=2)
    assert db.admin.all(f"SELECT event, id, pid, blocked_by FROM coord_events {HERE}") \
        == [("deadlock", "1", second.pid, [first.pid])]


def test_a_call_counts_under_its_own_scope_only(db):
    db.connect().run("SELECT coord_lock('parent', 1, session => true)")
    db.admin.run("BEGIN; SELECT coord_lock('child', 1, within => '{parent:2}', legacy_key => 5)")
    assert not db.admin.one("SELECT coord_try_lock('child', 2, 1, within => '{parent:1}')")
    assert scopes(db, "coord_stats") == {"parent", "child"}
    assert counters(db, "parent") == dict(holding=1, acquired=1)
    assert counters(db, "child") == dict(holding=1, acquired=1, timeouts=1, waits=1)
    assert scopes(db, "coord_hot_locks") == scopes(db, "coord_events") == {"parent"}


@pytest.mark.parametrize("kind, action", [
    ("hold", "coord_lock('s', 2, session => true), pg_sleep(ms / 1000), coord_unlock('s', 2)"),
    ("wait", "coord_try_lock('s', 1, ms)")])
def test_times_and_percentiles(db, kind, action):
    """Each true time lies between what was asked for and what the clock showed."""
    db.connect().run("SELECT coord_lock('s', 1, session => true)")
    db.admin.run(f"""CREATE FUNCTION timed(ms float8) RETURNS float8 LANGUAGE plpgsql AS $$
        DECLARE start timestamptz := clock_timestamp();
        BEGIN PERFORM {action}; RETURN 1000 * extract(epoch FROM clock_timestamp() - start);
        END $$""")
    least = [3] * 30 + [7] * 60 + [25] * 7 + [100] * 2 + [250]
    most = sorted(db.admin.one("SELECT timed(%s)", ms) for ms in least)

    row = stats(db, "s")._asdict()
    for percent in (50, 95, 99):
        assert (0.75 * least[percent - 1] <= row[f"p{percent}_{kind}_time"]
                <= 1.25 * most[percent - 1])
    assert least[-1] <= row[f"max_{kind}_time"] <= most[-1]
    assert sum(least) <= row[f"total_{kind}_time"] <= sum(most)
    assert row[f"mean_{kind}_time"] == pytest.approx(row[f"total_{kind}_time"] / 100)

    buckets = db.admin.all(f"SELECT le, count AS n FROM coord_histogram {HERE} AND kind = %s", kind)
    assert [le for le, _ in buckets] == [2 ** i / 1000 for i in range(6, 33)] + [math.inf]
    for le, count in buckets:
        assert sum(ms <= le for ms in most) <= count <= sum(ms <= le for ms in least)


def test_hot_locks_are_bounded_and_keep_the_hottest(db):
    time_out(db, "s", [id for cold in range(1, 601) for id in (cold, 0)[:1 + (cold % 6 == 0)]])
    hot = db.admin.all(f"SELECT id, waits, total_wait_time FROM coord_hot_locks {HERE}")
    assert hot[0][:2] == ("0", 100) and hot[0].total_wait_time > 0
    assert 100 < len(hot) <= db.admin.one("SELECT hot_lock_capacity FROM coord_stats_info") < 600


def test_events_describe_timeouts_and_rejections(db):
    holder, caller = db.connect(application_name="api"), db.connect(application_name="job")
    holder.run("SELECT coord_lock('s', 1, session => true)")
    before = db.admin.one("SELECT now()")
    assert not caller.one("SELECT coord_try_lock('s', 1) OR coord_try_lock('s', 1, 20)")
    db.admin.run("INSERT INTO coord_policy (scope, max_waiters) VALUES ('s', 0)")
    assert not caller.one("SELECT coord_try_lock('s', 1, 20)")

    timeout, rejection = db.admin.all(f"SELECT * FROM coord_events {HERE}")
    common = (db.name, "s", "1", caller.pid, "job", [holder.pid], "api")
    assert timeout[1:9] == ("timeout", *common) and timeout.duration >= 20
    assert rejection[1:9] == ("rejection", *common)
    assert before < timeout.occurred_at < rejection.occurred_at


def test_ddl_retries_are_events(db):
    reader = db.connect(application_name="report")
    db.admin.run("CREATE TABLE t (a int)")
    reader.run("BEGIN; TABLE t")
    db.connect().start("LOAD 'dbcoord'; SET dbcoord.pace_ddl = on; ALTER TABLE t ADD b int")
    events = wait_until(lambda: db.admin.all(
        f"SELECT event, scope, blocked_by, blocker_application_name FROM coord_events {HERE}"))
    assert events[0] == ("ddl retry", "dbcoord.ddl", [reader.pid], "report")


def test_only_the_newest_events_are_kept(db):
    capacity = db.admin.one("SELECT event_capacity FROM coord_stats_info")
    time_out(db, "s", list(range(capacity + 10)))
    assert db.admin.all("SELECT id::int FROM coord_events") \
        == [(id,) for id in range(10, capacity + 10)]


def test_reset_acts_on_one_scope_or_one_database(make_db):
    db, other = make_db(), make_db()
    for database, scope in (db, "a"), (db, "b"), (other, "a"):
        time_out(database, scope, [1])
        database.sessions[-1].run("SELECT coord_unlock_all()")

    db.admin.run("SELECT coord_stats_reset('a')")
    assert [scopes(db, view) for view in HISTORY] == [{"b"}] * 4
    reset_at = db.admin.one("SELECT coord_stats_reset()")
    assert [scopes(db, view) for view in HISTORY] == [set()] * 4
    assert [scopes(other, view) for view in HISTORY] == [{"a"}] * 4
    assert db.admin.one("SELECT stats_reset FROM coord_stats_info") == reset_at

    db.admin.run("SELECT coord_lock('a', 1) WHERE random() < 1")
    assert counters(db, "a") == dict(acquired=1, holds=1)
    assert stats(db, "a").stats_since > reset_at


def test_reset_leaves_the_gauges_true(db):
    db.admin.run("SELECT coord_lock('s', 1, session => true), coord_stats_reset()")
    assert counters(db, "s") == dict(holding=1)
    db.admin.run("SELECT coord_unlock('s', 1)")
    assert counters(db, "s") == dict(holds=1)


def test_reset_during_load_spares_other_scopes(db):
    stop = threading.Event()
    resetter = db.connect()

    def reset():
        while not stop.is_set():
            resetter.run("SELECT coord_stats_reset('reset'), coord_metrics()")

    resets = background(reset)
    try:
        run_together(db, 4, """DO $$ BEGIN FOR i IN 1..5000 LOOP
            PERFORM coord_lock('kept', 1, mode => 'shared'), coord_lock('reset', i % 2, -1);
            COMMIT;
        END LOOP; END $$""")
    finally:
        stop.set()
    resets.result()
    assert counters(db, "kept") == dict(acquired=20000, holds=20000)
    db.admin.run("SELECT coord_stats_reset('reset'), coord_lock('reset', 1)")
    assert counters(db, "reset") == dict(acquired=1, holds=1)


def test_10000_scopes_overflow_in_bounded_memory(make_server):
    server = make_server({"max_prepared_transactions": 0})
    db = Database(server)
    before = db.admin.row("SELECT * FROM coord_stats_info")
    assert before.scope_capacity >= 1000 and before.shared_memory_bytes < 16 * 2 ** 20
    assert db.admin.all("TABLE coord_stats") == []

    db.admin.run("""DO $$ BEGIN FOR i IN 1..10000 LOOP
        PERFORM coord_lock('scope ' || i, i); COMMIT; END LOOP; END $$""")
    db.connect().run("SELECT coord_lock('one more', 1, session => true)")
    assert not db.admin.one("SELECT coord_try_lock('one more', 1) WHERE random() < 1")
    extra = 10000 - before.scope_capacity
    assert db.admin.all("SELECT scope, acquired, holds, holding, busy FROM coord_stats"
                        " WHERE datname IS NULL") == [("dbcoord.overflow", extra + 1, extra, 1, 1)]
    assert db.admin.all("SELECT scope FROM coord_locks") == [("one more",)]
    assert db.admin.row("SELECT scopes_used, overflow_calls, shared_memory_bytes"
                        " FROM coord_stats_info") \
        == (before.scope_capacity, extra + 2, before.shared_memory_bytes)

    survivor = Database(server)
    survivor.admin.run(f"DROP DATABASE {db.name} WITH (FORCE)")
    assert survivor.admin.one("SELECT scopes_used FROM coord_stats_info") == 0
    survivor.admin.run("SELECT coord_lock('s', 1) WHERE random() < 1")
    assert counters(survivor, "s") == dict(acquired=1, holds=1)


def test_every_object_has_a_comment(db):
    described = db.admin.all("""
        SELECT pg_describe_object(classid, objid, 0) AS object, d.description
        FROM pg_depend LEFT JOIN pg_description d ON (classoid, objoid) = (classid, objid)
        WHERE deptype = 'e' AND classid <> 'pg_type'::regclass
          AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'dbcoord')""")
    assert "view coord_locks" in dict(described)
    assert [name for name, comment in described if not comment] == []
