"""Jobs in ordinary use: the release, the view, pausing, and coord_ddl_finish."""

import pytest

from guards import BOUND_GUARD, CALL, GUARD, RELEASE, start_waiting
from harness import PATIENCE, raises, wait_until
from online_ddl import (BLOCK, FINISH, GATE, INDEX, KEY, PHASES, TOO_LONG, WRITE, assert_done, boot,
                        create_tables, hold_jobs, jobs, migrator, queue, restart, resume, running,
                        unfinished, wait_behind, wait_done, wait_failed, wait_idle, workers)
from pacing import DDL_TIMEOUT, Traffic, has_waited, open_transaction, paced

BEHIND = f"{BLOCK}; {INDEX}"
FOLLOWING = "SELECT FROM pg_event_trigger WHERE evtname ~ 'jobs' AND evtenabled <> 'D'"
DOOMED = f"{BLOCK}; CREATE INDEX later ON orders (note)"


@pytest.fixture
def db(db):
    return create_tables(db)


def events(db):
    return [detail for [detail] in db.admin.all(
        "SELECT detail FROM coord_events WHERE event = 'ddl job' AND datname = current_database()"
        " AND scope = 'dbcoord.lane' AND id = 'public.orders' ORDER BY occurred_at")]


def metric(db, state):
    series = f'dbcoord_ddl_jobs{{database="{db.name}",state="{state}"}} '
    return int(db.admin.one("SELECT coord_metrics()").split(series)[1].split()[0])


def gated(db):
    gate = db.connect()
    gate.run(GATE)
    return gate


def test_the_commit_does_not_wait_and_the_release_does(db):
    gate, migration = gated(db), migrator(db)
    migration.run(BEHIND)
    assert migration.notices == [
        'NOTICE: index "later" on "public.orders" will be built after the commit']
    migration.run("SET statement_timeout = '200ms'")
    releasing = migration.start(RELEASE)
    wait_until(lambda: len(migration.notices) > 1)
    assert migration.notices[1].startswith(
        'NOTICE: waiting for index "later" on "public.orders": waiting for other transactions,'
        f" for a lock that is held by process {gate.pid}")
    assert [row.pid for row in db.admin.all("SELECT pid FROM coord_blockers")] == [gate.pid]
    assert metric(db, "running") == 1 and not db.admin.one("SELECT coord_try_migrate_guard()")
    gate.close()
    assert releasing.result(PATIENCE)
    assert_done(db, "later")
    assert not db.admin.one("SELECT bool_or(indcheckxmin) FROM pg_index")
    wait_until(lambda: events(db) == ['index "later" is finished'])


@pytest.mark.parametrize("end", ["cancel", "disconnect"])
def test_the_work_outlives_the_wait_and_the_next_holder_waits_for_it(db, end):
    gate, migration, replica = gated(db), migrator(db), db.connect()
    migration.run(BEHIND)
    releasing = migration.start(RELEASE)
    pid = wait_behind(db, gate)
    has_waited(db, migration, "20ms")
    db.admin.run(f"SELECT pg_{'cancel' if end == 'cancel' else 'terminate'}_backend(%s)",
                 migration.pid)
    assert releasing.exception(PATIENCE)
    assert db.admin.one("SELECT coord_migrate_guard('other') AND coord_migrate_release('other')")
    replica.run(GUARD)
    releasing = replica.start(RELEASE)
    has_waited(db, replica, "100ms")
    assert not releasing.done() and jobs(db, "pid, attempts") == [(pid, 1)]
    gate.close()
    assert releasing.result(PATIENCE)
    assert_done(db, "later")


def test_a_release_before_the_commit_completes_the_work_on_the_spot(db):
    migrator(db).run(f"{BEHIND}; {RELEASE}")
    assert_done(db, "later")


def test_nobody_waits_for_a_background_index(db):
    db.admin.run("CREATE INDEX old ON orders (day)")
    gate, migration = gated(db), migrator(db)
    migration.run(f"SET dbcoord.ddl_background = on; DROP INDEX old; {INDEX}")
    assert migration.one(RELEASE) and boot(db) == []
    wait_behind(db, gate)
    assert jobs(db) == [("later", "running"), ("old", "pending")]
    gate.close()
    wait_done(db, "later")


def test_a_wait_that_leads_back_to_the_waiter_ends_with_a_warning(db):
    migration, replica = migrator(db), db.connect()
    migration.run("SELECT pg_advisory_lock(7)")
    migration.run(f"BEGIN; {BEHIND}")
    waiting = replica.start(f"BEGIN; {WRITE}; SELECT pg_advisory_lock(7)")
    db.wait_blocked(replica)
    migration.run("COMMIT")
    assert migration.one(RELEASE)
    assert migration.notices[-1].startswith("WARNING: stopped waiting for the migration's jobs")
    migration.close()
    waiting.result(PATIENCE)
    replica.close()
    wait_done(db, "later")


@pytest.mark.parametrize("script, kept", [
    ([f"BEGIN; {BEHIND}", "ROLLBACK"], []),
    ([f"BEGIN; {BLOCK}; SAVEPOINT s; {INDEX}; ROLLBACK TO s; CREATE INDEX a ON orders (day)",
      "COMMIT"], ["a"]),
    ([f"BEGIN; {BOUND_GUARD}; {BEHIND}", "COMMIT"], ["later"]),
    *(([f"BEGIN; {statement}; PREPARE TRANSACTION 'job'", f"{end} PREPARED 'job'"], kept)
      for statement in (BEHIND, INDEX, KEY)
      for end, kept in [("COMMIT", ["later"]), ("ROLLBACK", [])])])
def test_a_job_commits_or_rolls_back_with_its_migration(db, script, kept):
    migration = paced(db, online="on")
    migration.run("SET dbcoord.online_ddl_min_size = 0")
    migration.run(script[0])
    (db.connect() if "PREPARED" in script[1] else migration).run(script[1])
    wait_done(db, *kept)
    wait_idle(db)
    wait_until(lambda: not db.admin.all(FOLLOWING))


def test_event_triggers_that_were_left_enabled_are_disabled_at_the_next_use(db):
    for name in "before", "after":
        db.admin.run(f"ALTER EVENT TRIGGER coord_ddl_jobs_{name} ENABLE ALWAYS")
    boot(db)
    wait_until(lambda: not db.admin.all(FOLLOWING))


def test_the_view_shows_each_job_and_who_runs_it(db):
    with running(db, f"{INDEX}; CREATE INDEX next ON orders (id)", "second writers") as pid:
        rows = db.admin.all("SELECT * FROM coord_ddl_jobs ORDER BY name")
    assert rows[0]._fields == ("table_name", "name", "kind", "definition", "state", "attempts",
                               "error", "queued_at", "pid", "phase", "progress", "blocked_by")
    assert (*rows[0][:7], rows[0].pid, rows[0].phase, len(rows[0].blocked_by)) == (
        "orders", "later", "index",
        "CREATE INDEX later ON public.orders USING btree (day public.gated_ops)",
        "running", 1, None, pid, "waiting for other transactions", 1)
    wait_done(db, "later", "next")


def test_the_view_shows_progress(db):
    db.admin.run("""
        INSERT INTO orders (day) SELECT generate_series(201, 2000);
        CREATE FUNCTION slow(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(3600) WHERE n = 1000; RETURN n; END'""")
    migration = migrator(db)
    for statement, phase in [("CREATE INDEX ON orders (slow(day))", "building"),
                             ("ALTER TABLE orders ADD CHECK (slow(day) > 0)", "checking rows")]:
        work = migration.start(statement)
        wait_until(lambda: db.admin.all(
            "SELECT FROM coord_ddl_jobs WHERE phase = %s AND progress BETWEEN 30 AND 60", phase))
        db.admin.run("SELECT pg_cancel_backend(pid) FROM coord_ddl_jobs WHERE state = 'running'")
        with raises("57014"):
            work.result(PATIENCE)
    migration.run(RELEASE)
    assert_done(db)


@pytest.mark.parametrize("phase", PHASES)
def test_writes_go_on_in_every_phase_and_reach_the_index(db, phase):
    with running(db, phase=phase):
        db.admin.run("DELETE FROM orders WHERE id = 3")
        if phase in PHASES[:2]:  # Later the index is ready, and its comparisons would block.
            db.admin.run("INSERT INTO orders (day) VALUES (9); UPDATE orders SET day = 0"
                         " WHERE id < 9")
        assert jobs(db, "state, attempts") == [("running", 1)]
    wait_done(db, "later")


def test_a_vacuum_does_not_hide_a_tables_first_index_from_its_writers(db):
    db.admin.run("ALTER TABLE orders DROP CONSTRAINT orders_pkey")
    migration, gate = queue(db, INDEX), gated(db)
    db.admin.run("VACUUM orders")
    resume(db)
    releasing = migration.start(RELEASE)
    wait_behind(db, gate)
    db.admin.run("UPDATE orders SET day = -day WHERE id > 195")
    gate.close()
    releasing.result(PATIENCE)
    assert_done(db, "later")


@pytest.mark.parametrize("connect", [paced, lambda db: db.connect()], ids=["paced", "plain"])
def test_the_worker_gives_way_to_ddl(db, connect):
    with running(db):
        connect(db).run("ALTER TABLE orders ADD COLUMN more text")
        wait_until(lambda: jobs(db, "state, attempts") == [("running", 2)])
    wait_done(db, "later")


def test_it_does_not_give_way_to_analyze(db):
    with Traffic(db, "ANALYZE customers") as other, running(db):
        session = db.connect()
        analyzing = session.start("ANALYZE orders")
        db.wait_blocked(session)
        for _ in range(10):
            other.flows()
        assert jobs(db, "state, attempts") == [("running", 1)] and not analyzing.done()
    wait_done(db, "later")


def test_a_blocked_job_holds_up_no_other_table(db):
    migration = queue(db, INDEX, "CREATE INDEX next ON customers (id)")
    writer = open_transaction(db, WRITE)
    writer.run("DECLARE c CURSOR FOR SELECT 1; FETCH c")
    migration.close()
    restart(db)
    wait_until(lambda: unfinished(db) == ["later"])
    writer.close()
    wait_done(db, "later", "next")


def test_no_timeout_of_a_role_or_database_applies(db):
    migration, gate = migrator(db), gated(db)
    timeouts = ["statement_timeout", "lock_timeout", "idle_in_transaction_session_timeout",
                *["transaction_timeout"] * (db.server.installation.major >= 17)]
    for name in timeouts:
        db.admin.run(f"""ALTER DATABASE {db.name} SET {name} = 10;
                         ALTER ROLE postgres IN DATABASE {db.name} SET {name} = 10""")
    db.admin.run(f"ALTER DATABASE {db.name} SET default_transaction_read_only = on")
    try:
        migration.run(f"CREATE INDEX first ON orders (day); {BEHIND}")
        pid = wait_behind(db, gate)
        wait_until(lambda: db.admin.one(
            "SELECT bool_or(clock_timestamp() - waitstart > '200ms') FROM pg_locks WHERE pid = %s",
            pid))
        assert jobs(db, "pid, attempts") == [(pid, 1)]
    finally:
        db.admin.run(f"""ALTER DATABASE {db.name} RESET ALL;
                         ALTER ROLE postgres IN DATABASE {db.name} RESET ALL""")
    gate.close()
    wait_done(db, "first", "later")


@pytest.mark.parametrize("who", ["owner", "pg_signal_backend"])
def test_a_cancel_pauses_a_job_until_finish(db, who):
    owner, other = db.role(), db.role()
    db.admin.run(f"ALTER TABLE orders OWNER TO {owner}")
    canceller = db.connect(owner if who == "owner" else db.role(f"IN ROLE {who}"))
    with running(db, phase="second writers") as pid:
        with raises("42501"):
            db.connect(other).run("SELECT pg_cancel_backend(%s)", pid)
        assert canceller.one("SELECT pg_cancel_backend(%s)", pid)
    wait_until(lambda: jobs(db) == [("later", "paused")] and not workers(db))
    [warning] = boot(db)
    assert "is paused" in warning and unfinished(db) == [] and metric(db, "paused") == 1
    db.connect(other).run(FINISH)
    assert jobs(db) == [("later", "paused")]
    db.connect(owner).run(FINISH)
    assert_done(db, "later")


def test_finishing_waits_for_a_failed_jobs_row_and_does_not_raise_its_old_error(db):
    db.admin.run(TOO_LONG)
    migrator(db).run(DOOMED)
    wait_failed(db)
    db.admin.run("DELETE FROM orders WHERE note IS NOT NULL")
    user, owner = open_transaction(db, "SELECT FROM coord_ddl_job_store FOR UPDATE"), db.connect()
    with raises("55P03", "coord_ddl_timeout"):
        owner.run("CALL coord_ddl_finish(20)")
    finish = owner.start(FINISH)
    wait_until(lambda: db.admin.all("SELECT FROM coord_locks WHERE pid = %s", owner.pid))
    user.run("COMMIT")
    finish.result(PATIENCE)
    assert_done(db, "later")


def test_a_failed_build_leaves_no_index_and_keeps_the_retired_one(db):
    db.admin.run(f"{TOO_LONG}; CREATE INDEX old ON orders (day); SET enable_seqscan = off")
    migration = migrator(db)
    migration.run(f"DROP INDEX old; {DOOMED}")
    with raises("54000") as error:
        migration.run(RELEASE)
    assert error.value.diag.message_primary.startswith(
        'index "later" on "public.orders" could not be finished: index row size')
    assert jobs(db) == [("later", "failed"), ("old", "pending")] and metric(db, "failed") == 1
    with raises("2BP01"):
        db.admin.run("DROP EXTENSION dbcoord")
    assert db.admin.all("SELECT FROM pg_index WHERE NOT indisvalid") == []
    assert "using dbcoord_" in str(db.admin.all("EXPLAIN SELECT * FROM orders WHERE day = 1"))

    [warning] = boot(db)
    assert warning.startswith("WARNING") and "index row size" in warning
    with raises("54000"):
        db.admin.run(FINISH)
    db.admin.run("DELETE FROM orders WHERE note IS NOT NULL")
    db.admin.run(FINISH)
    assert_done(db, "later")
    assert boot(db) == []


@pytest.mark.parametrize("remedy", [
    "DROP INDEX later", "DROP INDEX CONCURRENTLY IF EXISTS later",
    "DELETE FROM coord_ddl_job_store",
    "CREATE INDEX IF NOT EXISTS later ON orders USING hash (note)"])
def test_a_failed_job_can_be_given_up(db, remedy):
    db.admin.run(TOO_LONG)
    migrator(db).run(DOOMED)
    wait_failed(db)
    session = paced(db, online="on")
    session.run(remedy)
    session.run(FINISH)
    assert_done(db, *["later"] * ("hash" in remedy))
    assert db.admin.all("TABLE coord_ddl_job_errors") == []


def test_a_partitioned_index_is_valid_only_when_every_part_is(db):
    db.admin.run("ALTER TABLE events ADD note text")
    db.admin.run(TOO_LONG.replace("orders (note) SELECT", "events SELECT 70,"))
    migration = migrator(db)
    migration.run(f"{BLOCK}; CREATE INDEX parts ON events (note)")
    with raises("54000"):
        migration.run(RELEASE)
    assert jobs(db) == [("late_note_idx", "failed"), ("parts", "pending")]
    assert unfinished(db) == ["parts"]
    db.admin.run("DELETE FROM events WHERE day = 70")
    db.admin.run(FINISH)
    assert_done(db, "parts", "early_note_idx", "late_note_idx")


@pytest.mark.parametrize("statement", [
    "SELECT bool_and(indisvalid) FROM pg_index", "ALTER TABLE orders CLUSTER ON later"])
def test_a_later_statement_that_could_tell_waits_if_it_blocks_nothing(db, statement):
    gate, migration = gated(db), migrator(db)
    migration.run(BEHIND)
    pid = wait_behind(db, gate)
    migration.run("ALTER TABLE customers ADD name text; SELECT FROM pg_class; TABLE orders")
    later = migration.start(statement)
    has_waited(db, migration, "100ms")
    assert not later.done() and jobs(db, "pid, attempts") == [(pid, 1)]
    gate.close()
    assert later.result(PATIENCE) in (True, None)
    wait_done(db, "later")


def test_a_prepared_read_of_pg_index_is_not_misled(db):
    migration = migrator(db)
    migration.run("PREPARE valid AS SELECT bool_and(indisvalid) FROM pg_index; EXECUTE valid")
    migration.run(f"BEGIN; {BEHIND}")
    assert migration.conn.execute("SELECT bool_and(indisvalid) FROM pg_index",
                                  prepare=True).fetchone()[0]


def test_analyze_finds_an_expression_index(db):
    migrator(db).run(f"{BLOCK}; CREATE INDEX later ON orders (lower(note)); ANALYZE orders")
    assert db.admin.one("SELECT count(*) FROM pg_stats WHERE tablename = 'later'") == 1


@pytest.mark.parametrize("statement, names", [
    ("ALTER TABLE events ATTACH PARTITION loose FOR VALUES FROM (100) TO (200)", ["loose_day_idx"]),
    ("ALTER TABLE loose ALTER note TYPE varchar(20)", ["loose_day_idx"])])
def test_a_connection_without_the_library_waits_for_what_it_needs(db, statement, names):
    db.admin.run("""ALTER TABLE events ADD note varchar(9); CREATE TABLE loose (LIKE events);
                    CREATE INDEX parts ON events (day) INCLUDE (note)""")
    migration, other = migrator(db), db.connect()
    holding = hold_jobs(db)
    migration.run(f"{BLOCK}; CREATE INDEX loose_day_idx ON loose (day) INCLUDE (note)")
    later = other.start(statement)
    has_waited(db, other, "100ms")
    db.admin.run("INSERT INTO loose VALUES (100)")
    assert not later.done()
    holding.close()
    later.result(PATIENCE)
    wait_done(db, "parts", "early_day_note_idx", "late_day_note_idx", *names)


def test_finish_waits_whatever_the_callers_timeouts(db, session):
    with running(db):
        session.run("SET statement_timeout = '100ms'; SET lock_timeout = '10ms'")
        finish = session.start(FINISH)
        has_waited(db, session, "300ms")
        assert not finish.done(), finish.result()
    finish.result(PATIENCE)
    assert session.one("SHOW statement_timeout") == "100ms"
    wait_done(db, "later")


@pytest.mark.parametrize("timeout", [0, 30])
def test_finish_times_out_and_the_job_goes_on(db, timeout):
    with running(db) as pid:
        with raises(*DDL_TIMEOUT):
            db.admin.run(f"CALL coord_ddl_finish({timeout})")
        assert jobs(db, "pid, attempts") == [(pid, 1)]
    wait_done(db, "later")
    db.admin.run(f"CALL coord_ddl_finish({timeout})")


def test_finish_must_be_able_to_commit(db):
    for call in [f"BEGIN; {FINISH}",
                 f"DO 'BEGIN {FINISH}; EXCEPTION WHEN division_by_zero THEN END'"]:
        with raises("25001"):
            db.admin.run(call)
        db.admin.run("ROLLBACK")
    db.admin.run(f"DO 'BEGIN {FINISH}; END'")


@pytest.mark.parametrize("wait", [GUARD, CALL])
def test_the_release_ends_while_a_replica_waits_for_the_guard(db, wait):
    migration, replica = migrator(db), db.connect()
    waiting = start_waiting(replica, wait)
    migration.run(BEHIND)
    migration.run(RELEASE)
    waiting.result(PATIENCE)
    assert_done(db, "later")


def test_a_job_of_an_unknown_kind_is_left_alone(db):
    db.admin.run("INSERT INTO coord_ddl_job_store (table_name, name, kind, definition)"
                 " VALUES ('public.orders', 'later', 'from 2.0', '')")
    migration = migrator(db)
    migration.run(f"ALTER TABLE orders RENAME day TO d; {BLOCK}; CREATE INDEX a ON orders (d)")
    migration.run(RELEASE)
    migration.run(FINISH)
    assert jobs(db, "kind, state, attempts") == [("from 2.0", "pending", 0)]
