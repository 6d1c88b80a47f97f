"""Whatever befalls a job, it ends in the right valid object or a listed failure."""

import contextlib
import os
import signal
import subprocess

import pytest

from cluster import Cluster
from guards import CALL, GUARD, RELEASE, start_waiting
from harness import PATIENCE, SETTINGS, Database, raises, wait_until
from online_ddl import (BLOCK, CHECK, FINISH, INDEX, KEY, NO_WORKERS, PHASES, REMOVALS, TABLES,
                        TOO_LONG, WRITE, assert_done, boot, create_tables, jobs, migrator, queue,
                        restart, restore, resume, running, stopped_at, unfinished, wait_done,
                        wait_failed, wait_idle, workers)
from pacing import DDL_TIMEOUT, open_transaction, paced, start_blocked, start_queued

UNIQUE = "CREATE UNIQUE INDEX later ON orders (gated(day))"
# In the validation, gated_ops waits where the server takes no signal.
STOPPABLE = PHASES[:3]
AHEAD = [*((UNIQUE, phase) for phase in PHASES[1:]), (CHECK, "build"), (UNIQUE, "open")]
AHEAD_IDS = [*PHASES[1:], "check", "before the commit"]

# One of each thing that a dump has to carry, and the objects that come of them.
MIGRATION = [KEY.replace("later", "key"), "DROP INDEX old", "CREATE INDEX parts ON events (day)",
             "CREATE INDEX later ON orders (lower(note)); COMMENT ON INDEX later IS 'it''s new'",
             "ALTER INDEX later ALTER 1 SET STATISTICS 7", 'ALTER TABLE orders RENAME note TO "No"']
OBJECTS = ["later", "key", "parts", "early_day_idx", "late_day_idx"]


@pytest.fixture
def db(db):
    return create_tables(db)


@pytest.fixture(scope="module")
def full_server(installation):
    with Cluster(installation, {**SETTINGS, **NO_WORKERS}) as server:
        yield server


@pytest.fixture
def full(full_server):
    """A database whose server has no slot for a worker, and the job of INDEX from a dump."""
    db = create_tables(Database(full_server))
    db.admin.run("INSERT INTO coord_ddl_job_store (table_name, name, kind, definition)"
                 " VALUES ('public.orders', 'later', 'index', %s)",
                 INDEX.replace("gated_ops", "public.gated_ops"))
    db.admin.run("LOAD 'dbcoord'; SET dbcoord.pace_ddl = on; COMMENT ON INDEX later IS ''")
    yield db
    db.drop()
    assert "terminated by signal" not in full_server.log()


def queue_migration(db, user="postgres"):
    db.connect(user).run("CREATE INDEX old ON orders (day)")
    queue(db, *MIGRATION, user=user)
    assert {job.kind for job in jobs(db, "kind")} == {"index", "constraint", "retired index"}


def close_all(db):
    for session in db.sessions:
        session.close()


def elsewhere(db, server, name=None):
    """The same database on another server, or a copy of it under another name."""
    other = Database.__new__(Database)
    other.server, other.name, other.sessions = server, name or db.name, []
    other.admin = other.connect()
    return other


def wait_migrated(db):
    wait_done(db, *OBJECTS)
    assert db.admin.row("""
        SELECT pg_get_indexdef(attrelid), obj_description(attrelid), attstattarget,
               (SELECT count(*) FROM pg_partition_tree('parts'))
        FROM pg_attribute WHERE attrelid = 'later'::regclass""") == (
        'CREATE INDEX later ON public.orders USING btree (lower("No"))', "it's new", 7, 3)


# Work ahead


@contextlib.contextmanager
def working_ahead(db, statement, phase):
    """Yield a migration that is held in that phase, and its statement's Future."""
    migration, calls = migrator(db), []
    migration.run("BEGIN")
    if phase == "open":
        migration.run(statement)
        yield migration, None
        return
    with stopped_at(db, phase, lambda: calls.append(migration.start(statement))):
        yield migration, calls[0]


def assert_nothing_is_left(db):
    wait_done(db)
    db.admin.run("INSERT INTO orders (day) VALUES (-1), (-1)")


@pytest.mark.parametrize("statement, phase", AHEAD, ids=AHEAD_IDS)
def test_a_killed_client_leaves_nothing(db, statement, phase):
    with working_ahead(db, statement, phase) as (migration, _):
        db.admin.run("SELECT pg_terminate_backend(%s)", migration.pid)
        db.wait_gone(migration)
    assert_nothing_is_left(db)


@pytest.mark.parametrize("statement, phase", AHEAD, ids=AHEAD_IDS)
def test_a_killed_helper_leaves_all_or_nothing(db, statement, phase):
    with working_ahead(db, statement, phase) as (migration, call):
        [helper] = workers(db)
        db.admin.run("SELECT pg_terminate_backend(%s)", helper)
        wait_until(lambda: helper not in workers(db))
    error = call and call.exception(PATIENCE)
    migration.run("COMMIT")
    migration.run(RELEASE)
    assert (error and error.sqlstate) == (call and "57014")
    assert_nothing_is_left(db) if error else wait_done(db, "later")


@pytest.mark.parametrize("end", ["COMMIT", "SELECT"], ids=["committed", "open"])
def test_a_migration_that_disconnects_exits_after_its_helper(make_server, end):
    """In the other order, older servers lose a worker's slot until they are restarted."""
    server = make_server({"max_worker_processes": 2, "max_logical_replication_workers": 0})
    db = create_tables(Database(server))
    for name in "abc":
        migration = migrator(db)
        migration.run(f"BEGIN; CREATE UNIQUE INDEX {name} ON orders (day)")
        assert migration.notices == []
        [helper] = workers(db)
        os.kill(helper, signal.SIGSTOP)
        try:
            migration.run(end)
            migration.close()
            wait_until(lambda: db.admin.all(
                "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'Extension'",
                migration.pid))
        finally:
            os.kill(helper, signal.SIGCONT)
        db.wait_gone(migration)
        wait_idle(db)
    wait_done(db, *("abc" if end == "COMMIT" else ""))


def test_a_crash_of_the_server_leaves_nothing_after_the_first_use(make_server):
    server = make_server({"max_worker_processes": 16})
    dbs = [create_tables(Database(server)) for _ in AHEAD]
    with contextlib.ExitStack() as stack:
        for db, (statement, phase) in zip(dbs, AHEAD):
            stack.enter_context(working_ahead(db, statement, phase))
        dbs[0].admin.run("CHECKPOINT")
        server.stop("immediate")
    server.start()
    for db in dbs:
        db = elsewhere(db, server)
        assert len(unfinished(db)) == 1
        db.admin.run("SELECT coord_lock('any', 1, session => true)")
        assert_nothing_is_left(db)


# The worker's end


@pytest.mark.parametrize("phase", STOPPABLE)
def test_a_killed_worker_comes_back_by_itself(db, phase):
    with running(db, phase=phase) as pid:
        db.admin.run("SELECT pg_terminate_backend(%s)", pid)
        wait_until(lambda: pid not in workers(db))
    db.admin.run("UPDATE orders SET day = day + 1 WHERE id < 50")
    wait_until(lambda: not db.admin.all("TABLE coord_ddl_job_store"))
    assert_done(db, "later")


def test_a_job_whose_process_keeps_dying_is_failed(db):
    queue(db, INDEX)
    db.admin.run("UPDATE coord_ddl_job_store SET interruptions = 5")
    restart(db)
    assert wait_failed(db) == "its process has died 5 times"
    db.admin.run(FINISH)
    assert_done(db, "later")


def test_a_crash_and_a_promotion_in_the_middle_of_a_build(make_server):
    primary = make_server()
    db = create_tables(Database(primary))
    standby = make_server(primary=primary)
    with running(db, phase="second writers") as pid:
        written = db.admin.one("SELECT pg_current_wal_flush_lsn()")
        copy = elsewhere(db, standby)
        wait_until(lambda: copy.admin.one("SELECT pg_last_wal_replay_lsn() >= %s", written))
        assert jobs(copy) == [("later", "pending")]
        with raises("25006"):
            copy.admin.run(FINISH)
        assert copy.admin.one("SELECT pg_promote()")
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: primary.log().count("ready to accept connections") == 2)

    boot(copy)
    assert_done(copy, "later")
    db = elsewhere(db, primary)
    wait_until(lambda: not db.admin.all("TABLE coord_ddl_job_store"))
    assert_done(db, "later")

    # The second build emptied the first one's file, and recovery does that again.
    primary.stop("immediate")
    primary.start()
    assert_done(elsewhere(db, primary), "later")


def test_a_prepared_migration_that_commits_after_a_restart(make_server):
    server = make_server()
    db = create_tables(Database(server))
    migrator(db).run(f"BEGIN; {BLOCK}; {INDEX}; PREPARE TRANSACTION 'job'")
    server.stop()
    server.start()
    db = elsewhere(db, server)
    db.admin.run("SELECT coord_lock('any', 1, session => true)")
    db.admin.run("COMMIT PREPARED 'job'")
    wait_until(lambda: not db.admin.all("TABLE coord_ddl_job_store"))
    assert_done(db, "later")


@pytest.mark.parametrize("command", [
    "DROP DATABASE {}", "CREATE DATABASE copy_of_{0} TEMPLATE {0}"])
def test_the_worker_leaves_for_a_command_on_its_database(db, make_db, command):
    other = make_db()
    db.oid = db.admin.one("SELECT oid FROM pg_database WHERE datname = current_database()")
    db.admin.run("""CREATE OR REPLACE FUNCTION gated(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
                    AS 'BEGIN PERFORM pg_sleep(3600) FROM public.spare; RETURN n; END';
                    INSERT INTO spare DEFAULT VALUES""")
    migrator(db).run(f"{BLOCK}; {INDEX}")
    wait_until(lambda: jobs(db, "phase") == [("building",)])
    close_all(db)
    other.admin.run(command.format(db.name))

    if "DROP" in command:  # It comes back once, to find the database gone.
        wait_until(lambda: f"database {db.oid} does not exist" in db.server.log())
        return
    original, copy = (elsewhere(db, db.server, name) for name in (db.name, f"copy_of_{db.name}"))
    wait_until(lambda: workers(original))
    copy.admin.run("DROP INDEX CONCURRENTLY later")
    assert_done(copy)
    copy.drop()


def test_a_worker_that_is_connecting_leaves_for_drop_database(make_server):
    """The delay is within the server's own lock on the database, so DROP gets it next."""
    server = make_server({"post_auth_delay": 1})
    db, other = create_tables(Database(server)), Database(server, extension=False)
    migrator(db).run(f"{BLOCK}; {INDEX}")
    close_all(db)
    wait_until(lambda: other.admin.all(
        "SELECT FROM pg_locks WHERE classid = 'pg_database'::regclass"))
    other.admin.run(f"DROP DATABASE {db.name}")
    assert other.admin.all("SELECT FROM pg_database WHERE datname = %s", db.name) == []


# No free slot

def test_with_no_free_slot_finish_does_the_jobs_itself(full):
    caller = full.connect()
    caller.run("SET default_transaction_isolation = serializable")
    caller.run(FINISH)
    wait_done(full, "later")


@pytest.mark.parametrize("phase", STOPPABLE)
def test_a_cancelled_caller_keeps_no_lock_role_or_setting(full, phase):
    caller, calls = full.connect(), []
    state = "SELECT current_user, current_setting('search_path')"
    before = caller.row(state)
    with stopped_at(full, phase, lambda: calls.append(caller.start(FINISH))) as pid:
        assert pid == caller.pid
        caller.conn.cancel()
        with raises("57014"):
            calls[0].result(PATIENCE)
    caller.run("SELECT pg_advisory_unlock_shared(1)")
    wait_idle(full)
    assert caller.row(state) == before and jobs(full) == [("later", "pending")]
    caller.run(FINISH)
    wait_done(full, "later")


@pytest.mark.parametrize("obstacle", [WRITE, "ALTER INDEX later RENAME TO renamed"],
                         ids=["writer", "migration"])
def test_a_caller_that_does_the_jobs_keeps_its_timeout_and_no_other(full, obstacle):
    caller, other = full.connect(), open_transaction(full, obstacle)
    caller.run("SET lock_timeout = '100ms'")
    with raises(*DDL_TIMEOUT):
        caller.start("CALL coord_ddl_finish(250)").result(PATIENCE)
    other.run("ROLLBACK")
    wait_idle(full)
    caller.run(FINISH)
    wait_done(full, "later")


def test_a_caller_that_does_the_jobs_gives_way(full):
    caller, calls = full.connect(), []
    with stopped_at(full, "build", lambda: calls.append(caller.start(FINISH))):
        full.admin.run("ALTER TABLE orders ADD COLUMN more text")
    calls[0].result(PATIENCE)
    wait_done(full, "later")


@pytest.mark.parametrize("wait", [GUARD, CALL])
def test_a_holder_does_the_jobs_while_a_replica_waits_for_the_guard(full, wait):
    migration = migrator(full)
    waiting = start_waiting(full.connect(), wait)
    migration.run(FINISH)
    assert unfinished(full) == [] and not waiting.done()


# Dumps and upgrades

@pytest.mark.parametrize("form, go_on", [("plain", boot), ("directory", None)])
def test_the_owner_restores_a_dump_with_jobs_pending(make_db, form, go_on, tmp_path):
    source = make_db()
    owner = source.owner()
    source.admin.run(f"GRANT CREATE ON SCHEMA public TO {owner}")
    source.connect(owner).run(TABLES)
    queue_migration(source, owner)
    target = restore(source, make_db(f"OWNER {owner}"), owner, form, directory=tmp_path)
    listed = "SELECT name, kind FROM coord_ddl_job_store ORDER BY 1"
    assert target.admin.all(listed) == source.admin.all(listed)
    go_on(target, owner) if go_on else target.connect(owner).run(FINISH)
    wait_migrated(target)


def test_a_superuser_restores_a_failed_job_into_an_empty_database(db, make_db, tmp_path):
    db.admin.run(TOO_LONG)
    migrator(db).run(f"{BLOCK}; CREATE INDEX broken ON orders (note)")
    wait_failed(db)
    target = restore(db, make_db(extension=False), directory=tmp_path)
    [warning] = boot(target)
    assert '"broken"' in warning and wait_failed(target) == "SQLSTATE 54000"
    target.admin.run("DELETE FROM orders WHERE note IS NOT NULL")
    target.admin.run(FINISH)
    assert_done(target, "broken")


def test_a_dump_during_work_ahead_has_the_schema_as_it_was(db, make_db, tmp_path):
    with working_ahead(db, f"{CHECK}, ADD UNIQUE (day)", "build"):
        target = restore(db, make_db(extension=False), directory=tmp_path)
    boot(target)
    assert_nothing_is_left(target)


def test_a_dump_of_the_schema_warns_of_an_unbuilt_index_where_it_can(db):
    queue(db, INDEX)
    dump = subprocess.run([db.server.program("pg_dump"), "-sv"], text=True, capture_output=True,
                          env={**db.env(), "PGOPTIONS": "-c session_preload_libraries=dbcoord"})
    assert dump.returncode == 0 and dump.stderr.count('"later" on "public.orders" is not yet') == 1


def test_a_restored_definition_that_has_gone_stale_is_a_listed_failure(db, make_db, tmp_path):
    queue(db, INDEX)
    target = restore(db, make_db(extension=False), directory=tmp_path)
    target.admin.run("ALTER TABLE orders RENAME TO old; ALTER TABLE old DROP day")
    with raises("42703"):
        target.admin.run(FINISH)
    assert "does not exist" in wait_failed(target) and jobs(target, "table_name") == [("old",)]
    assert target.admin.run("DELETE FROM coord_ddl_job_store").rowcount == 1
    wait_done(target)


def test_a_left_job_that_fails_under_the_next_guard_fails_its_release(db):
    db.admin.run(TOO_LONG)
    queue(db, "CREATE INDEX later ON orders (note)").close()
    heir = migrator(db)
    restart(db)
    wait_failed(db)
    with raises("54000"):
        heir.run(RELEASE)
    for form in GUARD, CALL:
        assert "could not be finished" in "".join(boot(db, form=form))
    run = subprocess.run(["dbcoord-run", "--guard", "default", "true"], env=db.env(),
                         capture_output=True, text=True)
    assert run.returncode == 0 and "could not be finished" in run.stderr


def test_a_copy_of_the_database_finishes_its_own_jobs_at_first_use(db, make_db):
    queue_migration(db)
    close_all(db)
    make_db().admin.run(f"CREATE DATABASE copy_of_{db.name} TEMPLATE {db.name}")
    copy = elsewhere(db, db.server, f"copy_of_{db.name}")
    copy.admin.run("SELECT coord_lock('any', 1, session => true)")
    wait_until(lambda: not copy.admin.all("TABLE coord_ddl_job_store"))
    wait_migrated(copy)
    copy.drop()


@pytest.mark.timeout(600)
def test_pg_upgrade_keeps_pending_jobs(make_server):
    old, new = make_server(), make_server()
    db = create_tables(Database(old))
    queue_migration(db)
    old.stop()
    new.stop()
    new.run_as_owner("pg_upgrade", "-U", "postgres", "--socketdir", new.host,
                     "-b", old.installation.bindir, "-d", old.datadir,
                     "-B", new.installation.bindir, "-D", new.datadir,
                     *(["--no-sync"] if new.installation.major >= 15 else []))
    new.start()
    db = elsewhere(db, new)
    db.admin.run("CREATE INDEX gone ON customers (id)")
    db.admin.run("DROP INDEX CONCURRENTLY gone")
    db.admin.run("ALTER TABLE orders RENAME CONSTRAINT key TO other")
    assert ("other",) in db.admin.all("SELECT name FROM coord_ddl_job_store")
    db.admin.run("ALTER TABLE orders RENAME CONSTRAINT other TO key")
    boot(db)
    wait_migrated(db)


# Later migrations

LATER = {
    "rename": ("ALTER INDEX i RENAME TO j; ALTER TABLE orders RENAME CONSTRAINT k TO d", "jd"),
    "rename the rest": ("ALTER TABLE orders RENAME day TO d; ALTER TABLE orders RENAME TO o;"
                        "ALTER TABLE customers RENAME TO u", "ik"),
    "move": ("CREATE SCHEMA s; ALTER TABLE orders SET SCHEMA s; ALTER SCHEMA s RENAME TO t", "ik"),
    "alter": ("ALTER INDEX i SET (fillfactor = 50);"
              "ALTER TABLE orders ALTER CONSTRAINT k DEFERRABLE", "ik"),
    "change types": (f"{BLOCK}; ALTER TABLE customers ALTER id TYPE bigint;"
                     "ALTER TABLE orders ALTER note TYPE varchar(9)", "ik"),
    "finish by hand": ("REINDEX INDEX i; ALTER TABLE orders VALIDATE CONSTRAINT k", "ik"),
    "drop": ("DROP INDEX i; ALTER TABLE orders DROP CONSTRAINT k", ""),
    "drop concurrently": ("DROP INDEX CONCURRENTLY i", "k"),
    "drop the column": ("ALTER TABLE orders DROP day", "k"),
    "drop what they use": ("DROP TABLE customers CASCADE", "i"),
    "drop the table": ("DROP TABLE orders", ""),
}
TWO = [KEY.replace("later", "k"), INDEX.replace("later", "i"),
       # Too long to be stored in the job's row.
       "DO $$BEGIN EXECUTE format('COMMENT ON INDEX i IS %L', (SELECT string_agg(md5(n::text),"
       " '') FROM generate_series(1, 500) n)); END$$"]


@pytest.mark.parametrize("change", LATER)
def test_a_later_migration_changes_what_is_pending(db, make_db, change, tmp_path):
    """Not paced, and on a connection that has not loaded the library."""
    script, left = LATER[change]
    migration = queue(db, *TWO)
    db.connect().run(script)
    assert {job.name for job in jobs(db)} == set(unfinished(db))
    copy = restore(db, make_db(extension=False), directory=tmp_path)
    resume(db)
    migration.run(RELEASE)
    boot(copy)
    for each in (db, copy):
        wait_done(each, *left)


@pytest.mark.parametrize("script, left", [
    ("ALTER TABLE orders RENAME day TO d; ALTER TABLE orders RENAME TO o", ["later"]),
    ("DROP INDEX later", []), ("DROP TABLE orders", []), ("TRUNCATE orders", ["later"])])
def test_a_paced_migration_changes_what_is_being_built(db, script, left):
    migration = paced(db)
    with running(db):
        migration.run(script)
    wait_done(db, *left)


def test_a_constraint_that_replaces_a_pending_one_stays_not_valid(db):
    queue(db, KEY).run(f"{BLOCK}; ALTER TABLE orders DROP CONSTRAINT later,"
                       " ADD CONSTRAINT later CHECK (day > 9) NOT VALID")
    assert jobs(db) == [] and unfinished(db) == ["later"]


def test_a_transaction_that_is_older_than_a_job_can_rename(db):
    older = open_transaction(db, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    migration = queue(db, KEY)
    older.run("ALTER TABLE orders RENAME TO renamed; COMMIT")
    assert db.admin.one("SELECT table_name FROM coord_ddl_job_store") == "public.renamed"
    resume(db)
    migration.run(RELEASE)
    assert_done(db, "later")


def test_a_job_waits_for_an_open_migration_that_has_changed_it(db):
    migration = queue(db, INDEX)
    renaming = open_transaction(db, "ALTER INDEX later RENAME TO renamed")
    resume(db)
    releasing = migration.start(RELEASE)
    wait_until(lambda: f"process {renaming.pid}" in str(migration.notices))
    assert jobs(db, "phase, blocked_by") == [("waiting for other transactions", [renaming.pid])]
    renaming.run("COMMIT")
    releasing.result(PATIENCE)
    wait_done(db, "renamed")


def test_only_one_worker_stays_for_a_job_that_cannot_begin(db):
    queue(db, INDEX)
    renaming = open_transaction(db, "ALTER INDEX later RENAME TO renamed")
    resume(db)
    for _ in range(10):
        with raises(*DDL_TIMEOUT):  # Each call leaves a worker behind.
            db.admin.run("CALL coord_ddl_finish(0)")
    wait_until(lambda: len(workers(db)) == 1)
    renaming.run("COMMIT")
    wait_done(db, "renamed")


def test_a_changed_job_does_not_hold_up_the_wait_for_others(db):
    migration = queue(db, INDEX, "CREATE INDEX other ON customers (id)")
    renaming = open_transaction(db, "ALTER INDEX later RENAME TO renamed")
    resume(db)
    releasing = migration.start(RELEASE)
    wait_until(lambda: jobs(db, "name") == [("later",)])
    renaming.run("COMMIT")
    releasing.result(PATIENCE)
    assert_done(db, "renamed", "other")


def test_blocked_jobs_leave_slots_for_others(make_server):
    db = create_tables(Database(make_server()))
    for n in range(10):
        db.admin.run(f"CREATE TABLE t{n} AS SELECT 1 AS a; CREATE INDEX i{n} ON t{n} (a)")
    reader = open_transaction(db, ";".join(f"TABLE t{n}" for n in range(10)))
    migration = migrator(db)
    for n in range(10):
        migration.run(f"DROP INDEX i{n}")
        wait_until(lambda: 0 < len(workers(db)) == sum(
            bool(job.blocked_by) for job in jobs(db, "blocked_by")))
    migration.run(UNIQUE)
    assert "WARNING" not in str(migration.notices)
    reader.run("COMMIT")
    wait_done(db, "later")


ON_PARENT = "CREATE INDEX later ON events (day)"
PARTS = ["later", "early_day_idx", "late_day_idx"]
ATTACH = "ALTER TABLE events ATTACH PARTITION next DEFAULT"
# What there is, what a migration does to it, what waits for that, and the objects in the end.
RACES = {
    "adopt work ahead": ("", "CREATE INDEX x ON events (day)", ON_PARENT, PARTS),
    "adopt a retired index": ("CREATE INDEX x ON early (day)", "DROP INDEX x", ON_PARENT, PARTS),
    "adopt an unbuilt index": ("", f"{BLOCK}; CREATE INDEX x ON early (day)", ON_PARENT,
                               ["later", "x", "late_day_idx"]),
    "attach to a retired index": ("CREATE INDEX x ON events (day); CREATE INDEX own ON next (day)",
                                  "DROP INDEX x", ATTACH, ["own"]),
    "attach an unbuilt index": (ON_PARENT, f"{BLOCK}; CREATE INDEX x ON next (day)", ATTACH,
                                [*PARTS, "x"]),
    "detach from a retired index": ("CREATE INDEX x ON events (day)", "DROP INDEX x",
                                    "ALTER TABLE events DETACH PARTITION early", [])}


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "bare"])
@pytest.mark.parametrize("race", RACES)
def test_jobs_that_are_left_while_a_statement_waits_do_not_change_its_result(db, race, guarded):
    before, migration, statement, objects = RACES[race]
    db.admin.run(f"CREATE TABLE next AS SELECT 100 AS day; {before}")
    first, second = migrator(db), db.connect()
    if guarded:
        second.run("SELECT coord_migrate_guard('other'); SET dbcoord.online_ddl_min_size = 0;"
                   " SET lock_timeout = 0")
    first.run(f"BEGIN; {migration}; LOCK early, next")
    waiting = (start_blocked if guarded else start_queued)(db, second, statement)
    first.close() if "ahead" in race else first.run("COMMIT")
    if error := waiting.exception(PATIENCE):
        assert (error.sqlstate, error.diag.constraint_name) == DDL_TIMEOUT
        second.run(statement)
    wait_done(db, *objects)


def test_a_migration_does_not_copy_an_index_that_was_retired_while_it_waited(db):
    db.admin.run("CREATE INDEX x ON orders (day)")
    first, second = migrator(db), paced(db)
    first.run("BEGIN; DROP INDEX x; LOCK orders")
    statement = "CREATE TABLE copy (LIKE orders INCLUDING INDEXES)"
    waiting = start_blocked(db, second, statement)
    first.run("COMMIT")
    if error := waiting.exception(PATIENCE):
        assert (error.sqlstate, error.diag.constraint_name) == DDL_TIMEOUT
        second.run(statement)
    wait_done(db)


def test_a_withdrawn_index_is_dropped_though_its_table_has_moved(db):
    migrator(db).run(f"CREATE SCHEMA s; BEGIN; SAVEPOINT s; {UNIQUE}; ROLLBACK TO s;"
                     " ALTER TABLE orders SET SCHEMA s; COMMIT")
    wait_done(db)


def test_an_event_trigger_can_alter_a_table_that_has_a_job(db):
    migration = queue(db, KEY)
    db.admin.run("""
        CREATE FUNCTION inherit_it() RETURNS event_trigger LANGUAGE plpgsql
            AS 'BEGIN ALTER TABLE orders INHERIT parent; END';
        CREATE TABLE parent ();
        CREATE EVENT TRIGGER inherit_it ON ddl_command_end WHEN TAG IN ('CREATE SCHEMA')
            EXECUTE FUNCTION inherit_it()""")
    migration.run(f"{BLOCK}; CREATE SCHEMA s")
    assert_done(db, "later")


# Other tools


@pytest.mark.parametrize("removal", [*REMOVALS, "DROP EXTENSION dbcoord"])
def test_no_index_is_left_without_its_job(db, removal):
    queue(db, INDEX)
    with raises("2BP01" if "DROP" in removal else "55006"):
        db.admin.run(removal)
    resume(db)
    db.admin.run(FINISH)
    db.admin.run(removal)
    assert unfinished(db) == [] and db.admin.one("SELECT to_regclass('later')")


def test_drop_extension_cascade_takes_what_is_unfinished_and_needs_no_library(db):
    db.admin.run("CREATE INDEX old ON orders (day)")
    queue(db, f"DROP INDEX old; {INDEX}")
    session = db.connect()
    session.run("CREATE TEMP TABLE t (); DROP EXTENSION dbcoord CASCADE")
    assert unfinished(db) == []
    assert bool(session.all("SELECT FROM pg_settings WHERE name ~ '^dbcoord'")) == (
        "shared_preload_libraries" in SETTINGS)


@contextlib.contextmanager
def repacking(db, table):
    """In the block, pg_repack has copied the table and waits for an older transaction."""
    if not db.admin.all("SELECT FROM pg_available_extensions WHERE name = 'pg_repack'"):
        pytest.skip("this server does not have pg_repack")
    db.admin.run("CREATE EXTENSION pg_repack")
    older = open_transaction(db, "SELECT 1")
    with subprocess.Popen([db.server.program("pg_repack"), "--table", table], env=db.env(),
                          stderr=subprocess.PIPE, text=True) as repack:
        try:
            assert any("Waiting for" in line for line in repack.stderr)
            yield repack
            older.run("COMMIT")
            repack.wait(PATIENCE)
        finally:
            repack.kill()
    db.admin.run("DROP EXTENSION pg_repack CASCADE")


def test_pg_repack_moves_the_rows_from_under_a_half_built_index(db):
    with running(db, phase="second writers") as pid:
        holding = db.connect()
        held = holding.start(
            "SELECT pg_advisory_lock(coord_key('dbcoord.lane', 'orders'::regclass::oid::bigint))")
        db.wait_blocked(holding)
        db.admin.run("SELECT pg_terminate_backend(%s)", pid)
        held.result(PATIENCE)
    with repacking(db, "orders") as repack:
        db.admin.run("DELETE FROM orders WHERE id < 99")
    assert repack.returncode == 0
    holding.close()
    db.admin.run(FINISH)
    wait_done(db, "later")


@pytest.mark.parametrize("table", ["orders", "coord_ddl_job_store"])
def test_a_job_that_starts_during_pg_repack(db, table):
    migration = queue(db, INDEX)
    with repacking(db, table):
        resume(db)
        migration.start(RELEASE)
        wait_until(lambda: jobs(db, "blocked_by") != [([],)])
    wait_done(db, "later")


def test_logical_replication_brings_no_job_and_takes_none_away(make_server):
    server = make_server({"wal_level": "logical", "wal_writer_delay": "10ms",
                          "wal_retrieve_retry_interval": "20ms", "max_worker_processes": 20,
                          "max_logical_replication_workers": 12, "max_replication_slots": 20,
                          "max_sync_workers_per_subscription": 10, "max_wal_senders": 20})
    source, target = create_tables(Database(server)), create_tables(Database(server))
    target.admin.run("TRUNCATE orders, customers, events")
    theirs, ours = queue(source, INDEX), queue(target, INDEX.replace("later", "ours"))
    source.admin.run("CREATE PUBLICATION feed FOR ALL TABLES")
    source.admin.run("SELECT pg_create_logical_replication_slot('feed', 'pgoutput')")
    target.admin.run(f"CREATE SUBSCRIPTION feed CONNECTION '{source.dsn()}' PUBLICATION feed"
                     " WITH (create_slot = false)")
    wait_until(lambda: target.admin.one("SELECT every(srsubstate = 'r') FROM pg_subscription_rel"))

    resume(source)
    theirs.run(KEY)
    theirs.run(FINISH)
    theirs.run("INSERT INTO customers VALUES (2)")
    wait_until(lambda: target.admin.one("SELECT count(*) FROM customers") == 2)
    assert unfinished(source) == [] and jobs(target) == [("ours", "pending")]
    resume(target)
    ours.run(RELEASE)
    wait_done(target, "ours")
