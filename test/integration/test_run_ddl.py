"""dbcoord-run --guard protects its command's DDL, waits for its jobs, and is never silent."""

import pytest

import running
from harness import raises, wait_until
from online_ddl import (BLOCK, GATE, INDEX, TOO_LONG, assert_done, create_tables, jobs,
                        wait_behind)
from running import GUARD, WORKER, held

start = running.start

BIG = "SET dbcoord.online_ddl_min_size = 0"
DEAF = ("env", "-u", "PGOPTIONS")  # As a driver that ignores it.
ALTER = "ALTER TABLE orders ADD extra int"


def psql(*statements, dsn=None):
    return ("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", *(("-d", dsn) if dsn else ()),
            *(part for statement in statements for part in ("-c", statement)))


@pytest.fixture(params=["direct", "pooled"])
def guard(request, db):
    """The command connects directly in both cases."""
    create_tables(db)
    if request.param == "direct":
        return GUARD
    return (*GUARD, "--pace-ddl", "-d", request.getfixturevalue("pgbouncer"))


def test_the_guard_alone_gives_the_settings(start, db):
    name = "a b\\c -c work_mem=1"
    run = start("--guard", name, *psql("SHOW dbcoord.guard", "SHOW dbcoord.pace_ddl",
                                       "SHOW dbcoord.online_ddl", "SHOW lock_timeout"),
                env=db.env(db.role()))
    assert run.communicate() == (f"{name}\non\nauto\n3s\n", "") and run.status() == 0


@pytest.mark.both_editions
def test_only_the_extension_gives_them(start, db):
    for flags, given in ((), not db.portable), (("--no-pacing",), False):
        run = start(*GUARD, *flags, "sh", "-c", "echo $PGOPTIONS")
        assert ("dbcoord" in run.stdout.read()) == given and run.status() == 0


def test_a_command_behind_a_pooler_can_connect(start, pgbouncer):
    for flags in ("-d", pgbouncer), ("--no-pacing",):
        run = start(*GUARD, *flags, *psql("SELECT 1", dsn=pgbouncer))
        assert run.communicate() == ("1\n", "") and run.status() == 0


def test_it_waits_for_the_jobs_beyond_the_heartbeat(start, db, guard):
    gate = db.connect()
    gate.run(GATE)
    run = start(*guard, "--heartbeat=100", *psql(BIG, f"{BLOCK}; {INDEX}"))
    wait_behind(db, gate)
    run.await_message('waiting for index "later"')  # after a second, or ten heartbeats
    assert ("dbcoord.migrate", "app", "exclusive") in held(db)
    gate.close()
    assert run.status() == 0
    assert_done(db, "later")
    wait_until(lambda: held(db) == [])


def test_it_fails_if_a_job_fails(start, db, guard):
    db.admin.run(TOO_LONG)
    run = start(*guard, *psql(BIG, f"{BLOCK}; CREATE INDEX later ON orders (note)"))
    assert run.status() == 69
    message = run.stderr.read()
    assert "index row" in message and "coord_ddl_finish" in message and "lost" not in message
    assert jobs(db) == [("later", "failed")]


def test_it_answers_for_jobs_under_a_guard_that_the_command_never_releases(start, db):
    create_tables(db).admin.run(TOO_LONG)
    run = start(*GUARD, *psql("SELECT coord_migrate_guard('inner')", BIG,
                              f"{BLOCK}; CREATE INDEX later ON orders (note)"))
    assert run.status() == 69 and "index row" in run.stderr.read()


def test_it_fails_if_the_jobs_are_in_another_database(start, make_db):
    other = create_tables(make_db())
    run = start(*GUARD, *psql(BIG, f"{BLOCK}; {INDEX}", dsn=other.name))
    assert run.status() == 69 and "another database" in run.stderr.read()


def test_it_tells_why_a_silent_command_was_rolled_back(start, db, guard):
    run = start(*guard, "--online-ddl", "sh", "-c", '"$@" 2>/dev/null', "sh", *psql(
        "SET dbcoord.ddl_max_stall = 50", f"{ALTER}; SELECT pg_sleep(60)"))
    wait_until(lambda: db.admin.all("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
    db.admin.run("TABLE orders")
    assert run.status() == 1
    message = run.stderr.read()
    assert 'held up traffic on table "public.orders"' in message and "\nHINT:  " in message


def test_it_tells_of_a_timeout_only_if_the_command_fails(start, db, guard):
    db.connect().run("BEGIN; TABLE orders")
    for status in 0, 3:
        run = start(*guard, "sh", "-c", f'"$@" 2>/dev/null; exit {status}', "sh",
                    *psql("SET lock_timeout = 20", ALTER))
        assert run.status() == status
        assert ("AccessExclusiveLock" in run.stderr.read()) == (status != 0)


def test_a_driver_that_ignores_the_settings_fails_the_run(start, db, guard):
    run = start(*guard, *DEAF, *psql(ALTER))
    assert run.status() == 69
    assert 'without protection, as role postgres, application "psql"' in run.stderr.read()


def test_the_ways_out_for_such_a_driver(start, db):
    role = db.role()
    create_tables(db, role)
    db.admin.run(f"ALTER ROLE {role} SET local_preload_libraries = dbcoord;"
                 f"ALTER ROLE {role} SET dbcoord.online_ddl = on")
    run = start(*GUARD, *DEAF, *psql(BIG, f"{BLOCK}; {INDEX}"), env=db.env(role))
    assert run.status() == 0 and "protection" not in run.stderr.read()
    assert_done(db, "later")
    assert start(*GUARD, "--no-pacing", *psql(ALTER)).status() == 0


def test_an_applications_ddl_fails_neither_itself_nor_the_run(start, db):
    create_tables(db)
    older = db.connect(application_name="shop")
    run = start(*GUARD, *WORKER)
    run.number()
    older.run(ALTER)
    assert run.finish() == 0 and 'application "shop"' in run.stderr.read()

    run = start(*GUARD, "sh", "-c", 'psql -XAtc "SELECT 1"; cat')
    run.number()
    db.connect().run("CREATE INDEX ON orders (day)")
    assert run.finish() == 0
    wait_until(lambda: not db.admin.all(
        "SELECT FROM pg_ls_dir('base/pgsql_tmp/pgsql_tmp_dbcoord')"))


@pytest.mark.parametrize("setting", ["online_ddl = on", "online_ddl = 'limit'", "pace_ddl = true"])
def test_a_setting_without_the_library_is_refused(db, setting):
    role = db.role()
    session = create_tables(db, role).connect(role)
    session.run(f"SET dbcoord.{setting}")
    if not db.admin.one("SHOW shared_preload_libraries"):
        with raises("55000") as error:
            session.run(ALTER)
        assert "LOAD '$libdir/plugins/dbcoord'" in error.value.diag.message_hint
    session.run("LOAD '$libdir/plugins/dbcoord'")
    session.run(ALTER)


def test_other_ddl_does_not_load_the_library(db):
    session = create_tables(db).connect()
    session.run(f"BEGIN; {ALTER}; CREATE TEMP TABLE t ()")
    assert session.all("SELECT FROM pg_locks WHERE locktype = 'advisory'"
                       " AND pid = pg_backend_pid()") == []
    assert (bool(session.all("SELECT FROM pg_settings WHERE name = 'dbcoord.run'"))
            == bool(db.admin.one("SHOW shared_preload_libraries")))
