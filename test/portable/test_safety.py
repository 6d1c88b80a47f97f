"""What only the portable edition could get wrong: names, callers, snapshots and timers."""

import threading

import pytest

from guards import CALL, GUARD, RELEASE, holding, start_waiting
from harness import PATIENCE, background, raises, wait_until
from installation import PORTABLE
from leasing import HOUR, LEVELS, acquire, check, expire, release, renew
from locking import pg_locks
from programs import old_snapshot, stalled_build
from running import GUARD as RUN_GUARD
from running import LOCK, WORKER, start  # noqa: F401 (a fixture)

# Before pg_catalog, something that fails for each name and operator in the script.
SHADOWS = r"""
    CREATE SCHEMA evil;
    CREATE VIEW operators AS
        SELECT * FROM pg_operator WHERE oprname ~ '^([-+*/=<>#&]|<>|<=|>=|\|\|)$' AND oprleft <> 0;
    DO $$ DECLARE statement text; BEGIN FOR statement IN
        SELECT format('CREATE FUNCTION evil.%I(%s) RETURNS bool LANGUAGE plpgsql AS %L',
                      proname, oidvectortypes(proargtypes), 'BEGIN RAISE ''captured''; END')
        FROM pg_proc WHERE (proname IN (TABLE words) OR oid IN (SELECT oprcode FROM operators))
          AND oidvectortypes(proargtypes) !~ '"any"|internal|cstring'
        UNION ALL
        SELECT format('CREATE OPERATOR evil.%s (LEFTARG = %s, RIGHTARG = %s, FUNCTION = evil.%I)',
                      oprname, oprleft::regtype, oprright::regtype, proname)
        FROM operators JOIN pg_proc p ON p.oid = oprcode
        UNION ALL
        SELECT format('CREATE TABLE evil.%I ()', typname) FROM pg_type
        WHERE typname IN (TABLE words)
    LOOP EXECUTE statement; END LOOP; END $$"""

CALLS = [
    "SELECT public.coord_lock('s', 1) AND public.coord_try_lock('s', 2, within => '{p:1}')"
    " FROM public.words LIMIT 1",
    "SELECT public.coord_lock('s', 1, within => '{p:1}', legacy_key => 7), pg_catalog.pg_sleep(0)",
    "SELECT public.coord_try_lock_many('s', '{1,2}', 5, 'shared', true)",
    "SELECT public.coord_held('s', 1, 'shared') AND public.coord_unlock('s', 1, 'shared')",
    "CALL public.coord_lock_acquire('s', 3)", "CALL public.coord_permit_acquire('u', 1, 2)",
    "SELECT public.coord_semaphore_held('u', 1) AND public.coord_semaphore_release('u', 1)",
    "SELECT public.coord_unlock_all()", "SELECT public.coord_key('s', 1.0)",
    "CALL public.coord_migrate_acquire(legacy_key => 7)", "SELECT public.coord_migrate_release()",
    "SELECT public.coord_migrate_guard() AND public.coord_migrate_release()",
    "SELECT public.coord_once('seed') AND public.coord_due('report', '1 day')",
    "SELECT public.coord_step_done('seed')",
    f"SELECT public.coord_semaphore_lease('u', 1, 2, 'a', {HOUR})",
    f"""SELECT public.coord_lease_check(t) AND public.coord_lease_renew(t, {HOUR})
               AND public.coord_lease_release(t)
        FROM public.coord_lease_acquire('j', 1, 'a', {HOUR}) t""",
    "SELECT public.coord_ddl('CREATE TABLE public.t (id int PRIMARY KEY, n int)')",
    "INSERT INTO public.t VALUES (1), (2) RETURNING id",
    "CALL public.coord_backfill('public.t', 'n = id')",
    "SELECT true FROM (SELECT) one LEFT JOIN public.coord_locks ON true"
    " LEFT JOIN public.coord_blockers ON true LEFT JOIN public.coord_leases ON true",
]


def test_a_hostile_search_path_changes_nothing(db):
    db.admin.run("CREATE TABLE words (word text)")
    db.admin.run(r"INSERT INTO words SELECT DISTINCT regexp_split_to_table(%s, '\W+')",
                 PORTABLE.read_text())
    db.admin.run(SHADOWS)
    session = db.connect(options="-c search_path=evil,pg_catalog")
    with raises("P0001"):
        session.run("SELECT 1 = 1")
    session.run("CREATE TEMP TABLE pg_locks (); CREATE TEMP TABLE coord_steps ()")
    for call in CALLS:
        assert session.start(call).result(PATIENCE) or call.startswith("CALL"), call
    assert pg_locks(db) == set() and db.admin.one("SELECT sum(n) FROM t") == 3


def test_nobody_can_pass_for_another_caller(db):
    role, thief = db.role(), db.connect(db.role())
    token = acquire(db.connect(role), "a")
    for caller, sqlstate in [(f"'{role}'", "23514"), ("NULL", "42501")]:
        with raises(sqlstate):
            thief.run(f"SELECT coord_use_token({caller}, 'release', {token})")
    with raises("42501"):
        thief.run("SELECT coord_try_lease((NULL, 'job', '2', 'a', 'postgres', NULL, NULL), '1 h')")
    db.admin.run(f"""CREATE FUNCTION wrapped(t bigint) RETURNS bool SECURITY DEFINER
                     RETURN coord_lease_release(t); ALTER FUNCTION wrapped OWNER TO {role}""")
    assert thief.one("SELECT wrapped(%s)", token)


@pytest.mark.parametrize("level", LEVELS[1:])
def test_an_old_snapshot_gets_the_right_answer_or_40001(db, session, level):
    def after(change, call):
        db.admin.run("DELETE FROM coord_lease_store")
        token = acquire(db.admin, "a")
        session.run(f"ROLLBACK; BEGIN ISOLATION LEVEL {level}; SELECT 1")
        result = change(db.admin, token)
        try:
            return call(session, result if type(result) is int else token)
        finally:
            session.run("ROLLBACK")

    def hand_over(admin, token):
        expire(admin, token)
        return acquire(admin, "b") > token

    def newer(admin, _):
        return acquire(admin, "a", id=2)

    assert after(renew, check)
    for change, call in [(release, check), (hand_over, check), (hand_over, renew), (newer, check),
                         (newer, lambda session, _: acquire(session, "b", id=2)),
                         (hand_over, lambda session, _: acquire(session, "a")),
                         (release, lambda session, _: acquire(session, "b", timeout=-1))]:
        with raises("40001"):
            after(change, call)
    with raises("55000", "coord_lease_lost"):
        after(lambda admin, token: token + 99, check)

    session.run(f"BEGIN ISOLATION LEVEL {level} READ ONLY")
    with raises("0A000"):
        check(session, acquire(db.admin, "a"))


def test_a_session_lock_with_parents_is_refused(db, session):
    for call in ["coord_lock('s', 1, session => true, within => '{p:1}')",
                 "coord_try_lock('s', 1, session => true, legacy_key => 7)",
                 "coord_semaphore_acquire('s', 1, 2, session => true, within => '{p:1}')"]:
        with raises("0A000"):
            session.run(f"SELECT {call}")
    assert pg_locks(db) == set()


def test_eight_replicas_boot_under_a_statement_timeout_beside_a_concurrent_build(db):
    timeout, barrier, first = 0.4, threading.Barrier(8), threading.Lock()
    db.admin.run(f"ALTER DATABASE {db.name} SET statement_timeout = '{timeout}s'")

    def boot(session):
        barrier.wait()
        session.run(CALL)
        session.run("CREATE TABLE IF NOT EXISTS t (n int)")
        session.run("INSERT INTO t SELECT generate_series(1, 100) WHERE coord_once('seed')")
        if first.acquire(blocking=False):
            session.run("SELECT pg_sleep(%s)", 2 * timeout)
        session.run("CREATE INDEX CONCURRENTLY IF NOT EXISTS i ON t (n)")
        assert session.one(RELEASE) and session.one("SHOW statement_timeout") == "400ms"
        return len([notice for notice in session.notices if "waiting for migration" in notice])

    waits = [background(boot, db.connect(db.owner())) for _ in range(8)]
    assert sum(bool(wait.result(PATIENCE)) for wait in waits) == 7
    assert db.admin.row("SELECT (SELECT count(*) FROM t), indisvalid FROM pg_index"
                        " WHERE indrelid = 't'::regclass") == (100, True)


def test_the_function_gives_way_to_the_holders_build(db, session):
    holder = holding(db)
    holder.run("CREATE TABLE t (n int)")
    waiting = start_waiting(session, GUARD)
    holder.run("CREATE INDEX CONCURRENTLY ON t (n)")
    with raises("55P03", "coord_guard_yield"):
        waiting.result(PATIENCE)


def test_a_cancel_ends_a_wait_that_has_outlasted_its_statement_timeout(db):
    holding(db)
    session = db.connect(options="-c statement_timeout=300")
    waiting = start_waiting(session, CALL)
    wait_until(lambda: waiting.done() or db.admin.one(
        "SELECT now() - query_start > '0.6 s' FROM pg_stat_activity WHERE pid = %s", session.pid))
    session.conn.cancel()
    with raises("57014") as error:
        waiting.result(PATIENCE)
    assert "user request" in str(error.value)


@pytest.mark.parametrize("kind", [RUN_GUARD, LOCK, (*LOCK, "--permits", "1")])
def test_dbcoord_run_takes_turns(db, start, kind):  # noqa: F811
    first = start(*kind, "--heartbeat", "100", "--", *WORKER)
    first.number()
    assert start(*kind, "--timeout", "0", "--", "true").status() == 75
    second = start(*kind, "--", *WORKER)
    second.await_message("waiting for")
    assert first.finish() == 0
    second.number()
    assert second.finish() == 0 and pg_locks(db) == set()


def test_dbcoord_run_keeps_a_schedule(start):  # noqa: F811
    assert [start(*LOCK, "--every", "1000 days", "--", "false").status() for _ in "12"] == [1, 0]


def test_a_guard_leaves_a_build_that_is_under_way(db):
    """And a partitioned index, which is invalid until it is whole."""
    db.admin.run("""CREATE TABLE t (n int); CREATE TABLE p (n int) PARTITION BY LIST (n);
                    CREATE TABLE p1 PARTITION OF p DEFAULT; CREATE INDEX ON ONLY p (n)""")
    snapshot, builder, replica = old_snapshot(db), db.connect(), db.connect()
    build = builder.start("CREATE INDEX CONCURRENTLY i ON t (n)")
    stalled_build(db, snapshot)
    replica.run(f"{GUARD}; {RELEASE}")
    assert replica.notices == []
    snapshot.run("COMMIT")
    build.result(PATIENCE)
    assert replica.one("SELECT indisvalid FROM pg_index WHERE indexrelid = 'i'::regclass")


UNIQUE = "CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS i ON t (n)"


@pytest.fixture
def timed_out(db):
    """The owner's connection, whose guard has ended a concurrent build."""
    owner, writer = db.connect(db.owner()), db.connect()
    owner.run("CREATE TABLE t (n int)")
    writer.run("BEGIN; INSERT INTO t VALUES (1)")
    owner.run("CALL coord_migrate_acquire(lock_timeout_ms => 50)")
    with raises("55P03"):
        owner.run(UNIQUE)
    writer.run("COMMIT")
    return owner


@pytest.mark.parametrize("guard", [GUARD, "CALL coord_migrate_acquire()"])
def test_the_next_guard_lets_a_failed_build_be_done_again(db, timed_out, guard):
    timed_out.close()
    stranger, replica = db.connect(db.role()), db.connect(db.owner())
    stranger.run(f"{GUARD}; {RELEASE}")
    for _ in range(2):
        replica.run(guard)
        replica.run(UNIQUE)
        assert replica.one(RELEASE)
    with raises("23505"):
        replica.run("INSERT INTO t VALUES (1)")
    assert "index public.invalid_" in replica.notices[0]


def test_a_retry_under_the_same_guard_fails_at_its_release(db, timed_out):
    timed_out.run(UNIQUE)
    with raises("55000", "coord_invalid_index"):
        timed_out.run(RELEASE)
    assert db.admin.one("SELECT coord_try_migrate_guard()")
    assert not timed_out.one(RELEASE) and timed_out.one("SHOW lock_timeout") == "0"


def test_settings_that_it_cannot_keep_are_refused(db, session):
    calls = [GUARD, "CALL coord_migrate_acquire()", "SELECT coord_ddl('SELECT')"]
    for setting in ["online_ddl = on", "online_ddl = 'limit'", "pace_ddl = on", "max_locks = 5",
                    "ddl_background = on", "ddl_max_stall = 100", "ddl_max_stall = '0.1s'"]:
        session.run(f"RESET ALL; SET dbcoord.{setting}")
        for call in calls:
            with raises("0A000"):
                session.run(call)
    for setting in ["online_ddl = AUTO", "online_ddl = off", "ddl_max_stall = '1min'"]:
        session.run(f"RESET ALL; SET dbcoord.{setting}")
        assert session.one(calls[2]) and session.one(GUARD) and session.one(RELEASE)
