"""Replicas of real migration tools, as examples/ sets them up."""

import shutil
import tempfile
import zlib
from pathlib import Path

import pytest

from harness import raises, wait_until
from migration_tools import (ACTIVERECORD, ALEMBIC, DBMATE, DJANGO, DRIZZLE, KNEX, NODE,
                             OLD_ALEMBIC, OLD_DJANGO, TYPEORM, current_python, install, tools)
from online_ddl import TOO_LONG, create_tables, queue, resume
from programs import Program, guard_waiters, indexes, old_snapshot, record_ddl, stalled_build

pytestmark = pytest.mark.server(tcp=True)


@pytest.fixture
def make_db(make_db):
    return lambda schema="coord": install(make_db(extension=False), schema)


@pytest.fixture
def owner(db):
    return db.owner()


@pytest.fixture
def replica(owner, start):
    """Start a tool as the database's owner, who is no superuser."""
    return lambda tool: start(tool.directory, tool.command, user=owner)


def assert_migrated(db, tool):
    assert sorted(version for [version] in db.admin.all(tool.versions_query)) == tool.versions
    assert db.admin.all("SELECT name FROM widgets") == [("first",)]
    assert indexes(db, "widgets_name") == {"widgets_name": True}
    wait_until(lambda: not db.admin.all("SELECT FROM coord_locks"))


@tools(ALEMBIC, OLD_ALEMBIC, ACTIVERECORD, NODE, DBMATE, DJANGO, OLD_DJANGO, KNEX, TYPEORM)
def test_replicas_migrate_once_although_the_first_is_killed(db, owner, replica, tool):
    """Drizzle cannot build an index concurrently. Its replicas race in test_online_tools.py."""
    db.admin.run(f"""ALTER ROLE {owner} SET statement_timeout = '1h';
                     ALTER ROLE {owner} SET client_connection_check_interval = 50""")
    record_ddl(db)
    snapshot = old_snapshot(db)
    db.admin.run("SELECT coord_migrate_guard()")
    first = replica(tool)
    wait_until(lambda: guard_waiters(db) == 1)
    if tool.directory not in ("alembic", "activerecord"):
        wait_until(lambda: f"held by process {db.admin.pid}" in first.log())
    raced_elsewhere = tool in (ACTIVERECORD, DJANGO, OLD_DJANGO, OLD_ALEMBIC)
    others = [replica(tool) for _ in range(1 if raced_elsewhere else 2)]
    db.admin.run("SELECT coord_migrate_release()")

    build = stalled_build(db, snapshot)
    wait_until(lambda: guard_waiters(db) == len(others))
    invalid = db.admin.one("SELECT indexrelid FROM pg_index WHERE NOT indisvalid")
    first.kill()
    db.wait_gone(build)
    snapshot.run("COMMIT")

    assert {each.status() for each in others} == {0}
    assert_migrated(db, tool)
    assert db.admin.one("SELECT 'widgets_name'::regclass::oid") != invalid
    assert db.admin.all("SELECT object, statement_timeout FROM ddl"
                        " WHERE object IN ('public.widgets', 'public.widgets_name') ORDER BY n") \
        == [("public.widgets", "0"), ("public.widgets_name", "0")]


@tools(ALEMBIC, ACTIVERECORD, NODE, DBMATE, DJANGO, DRIZZLE, KNEX, TYPEORM)
def test_what_is_retried_and_what_fails_the_replica(db, owner, replica, tool):
    """The first migration's INSERT raises each of these errors in turn, and then succeeds.

    By then a replica that died has left a job that is going to fail.
    """
    create_tables(db, owner).admin.run(TOO_LONG)
    db.admin.run("""
        CREATE SEQUENCE attempts;
        CREATE FUNCTION attempt() RETURNS boolean SECURITY DEFINER LANGUAGE plpgsql AS $$
        DECLARE
            code text := ('{55P03,55006,40P01,40001}'::text[])[nextval('attempts')];
        BEGIN
            ASSERT current_setting('lock_timeout') = '1min', 'impatient, or without the guard';
            IF code IS NOT NULL THEN RAISE 'not this time' USING ERRCODE = code; END IF;
            RETURN true;
        END $$;
        CREATE FUNCTION add_check() RETURNS event_trigger LANGUAGE plpgsql AS $$
        BEGIN
            ALTER TABLE IF EXISTS public.widgets ADD CHECK (public.attempt());
        END $$;
        CREATE EVENT TRIGGER add_check ON ddl_command_end WHEN TAG IN ('CREATE TABLE')
            EXECUTE FUNCTION add_check()""")

    failing = replica(tool)
    assert failing.status() != 0
    assert "not this time" in failing.log()
    assert db.admin.row("SELECT last_value, to_regclass('widgets') FROM attempts") == (2, None)

    db.admin.run(f"ALTER DATABASE {db.name} SET search_path = public, coord")
    queue(db, "CREATE INDEX doomed ON orders (note)", user=owner).close()
    db.admin.run(f"ALTER DATABASE {db.name} RESET search_path")
    last = replica(tool)
    wait_until(lambda: last.poll() is not None or db.admin.all(
        "SELECT FROM pg_stat_activity WHERE usename = %s AND state = 'active'"
        " AND query ~ 'coord_migrate_release'", owner))
    resume(db)
    assert last.status() != 0
    assert "index row size" in last.log()
    assert_migrated(db, tool)


@tools(DJANGO, KNEX, TYPEORM)
def test_replica_does_not_go_on_without_the_guard(db, replica, tool):
    """These tools could open another connection."""
    snapshot = old_snapshot(db)
    first = replica(tool)
    db.admin.run("SELECT pg_terminate_backend(%s)", stalled_build(db, snapshot).pid)
    assert first.status() != 0
    assert "coord_migrate_release" not in first.log()  # Its error would hide the real one.
    snapshot.run("COMMIT")
    assert indexes(db, "widgets_name") == {"widgets_name": False}


def test_django_installs_dbcoord_in_its_test_database(db, start):
    django = start("django", [current_python(), "manage.py", "test"], user=db.role("CREATEDB"))
    assert django.status() == 0
    assert "Ran 1 test" in django.log()


@pytest.mark.parametrize("tool, key", [
    (ACTIVERECORD, lambda db: 2053462845 * zlib.crc32(db.name.encode())),
    (NODE, lambda db: 7241865325823964),
], ids=["activerecord", "node-pg-migrate"])
def test_replica_waits_for_the_tools_own_lock(db, replica, tool, key):
    """The previous release, which has no guard, is migrating."""
    old = db.connect()
    old.run("SELECT pg_advisory_lock(%s)", key(db))
    new = replica(tool)
    wait_until(lambda: guard_waiters(db) == 1)
    assert db.admin.one("SELECT to_regclass('widgets')") is None
    old.close()
    assert new.status() == 0
    assert_migrated(db, tool)


@pytest.fixture
def dbmate(db, start, examples):
    """Start the example in a copy with this .env, and with no DATABASE_URL but the given one.

    The PG* variables name `db`, so it is libpq's default database.
    """
    with tempfile.TemporaryDirectory(dir=examples) as directory:
        shutil.copytree(examples / "dbmate", directory, dirs_exist_ok=True)

        def dbmate(url=None, dotenv=None):
            if dotenv is not None:
                Path(directory, ".env").write_text(dotenv)
            setting = ["-u", "DATABASE_URL"] if url is None else [f"DATABASE_URL={url}"]
            return start(directory, ["env", *setting, "./migrate"])
        yield dbmate


def url_of(db, port=None):
    return f"postgres://postgres@127.0.0.1:{port or db.server.port}/{db.name}?sslmode=disable"


def assert_migrates_under_the_guard(db, start_replica):
    db.admin.run("SELECT coord_migrate_guard()")
    replica = start_replica()
    wait_until(lambda: replica.poll() is not None or db.admin.all(
        "SELECT FROM coord_locks WHERE datname = current_database() AND NOT granted"))
    assert replica.poll() is None
    assert db.admin.one("SELECT to_regclass('widgets')") is None
    db.admin.run("SELECT coord_migrate_release()")
    assert replica.status() == 0
    assert_migrated(db, DBMATE)


@pytest.mark.parametrize("dotenv", [
    'DATABASE_URL="{url}"\n',
    "DATABASE_URL=old\n# DATABASE_URL=no\nexport DATABASE_URL = '{url}' # yes\nOTHER=1",
    "DATABASE_URL={url}&search_path=public\r\nTEST_DATABASE_URL=no\r\n",
], ids=["plain", "decorated", "unquoted"])
def test_dbmate_guards_the_database_in_dotenv(make_db, dbmate, dotenv):
    other = make_db()
    assert_migrates_under_the_guard(other, lambda: dbmate(dotenv=dotenv.format(url=url_of(other))))


def test_dbmate_prefers_the_environment_to_dotenv(db, make_db, dbmate):
    other = make_db()
    assert_migrates_under_the_guard(
        other, lambda: dbmate(url_of(other), dotenv=f"DATABASE_URL={url_of(db)}"))


@pytest.mark.parametrize("url", [
    "{url}&search_path=app,public&statement_timeout=0&binary_parameters=yes",
    "postgres://postgres@/{db.name}?socket={db.server.host}&port={db.server.port}&search_path=app",
], ids=["settings", "socket"])
def test_dbmate_with_its_own_parameters(db, dbmate, url):
    db.admin.run("SET search_path = app, public, coord")
    assert_migrates_under_the_guard(db, lambda: dbmate(url.format(url=url_of(db), db=db)))


def test_dbmate_through_pgbouncer(db, dbmate, make_pgbouncer):
    """No PGOPTIONS get through, so the settings are the role's."""
    for setting in ("session_preload_libraries = dbcoord", "dbcoord.online_ddl = on"):
        db.admin.run(f"ALTER ROLE postgres IN DATABASE {db.name} SET {setting}")
    pooler = make_pgbouncer("session", tcp=True)
    assert_migrates_under_the_guard(db, lambda: dbmate(url_of(db, pooler.port)))


@pytest.mark.parametrize("url, dotenv", [(None, None), (None, "OTHER=1"), ("", "DATABASE_URL=x")])
def test_dbmate_stops_without_a_url(dbmate, url, dotenv):
    replica = dbmate(url, dotenv)
    assert replica.status() != 0
    assert "set DATABASE_URL" in replica.log()


def test_dbmate_stops_if_it_would_migrate_another_database(db, make_db, dbmate):
    """Only dbmate expands the variable. Someone else's guard there must not satisfy it."""
    other = make_db()
    other.admin.run("SELECT coord_migrate_guard()")
    replica = dbmate(dotenv=f"MORE=dbname={other.name}\nDATABASE_URL={url_of(db)}&${{MORE}}\n")
    assert replica.status() != 0
    assert f"the guard is not in database {other.name}" in replica.log()
    assert [each.admin.one("SELECT to_regclass('schema_migrations')")
            for each in (db, other)] == [None, None]


def test_autogenerate_leaves_our_tables_alone(db, start):
    db.admin.run("CREATE TABLE stray ()")
    alembic = start("alembic", [current_python(), "-c", """
from alembic import command, config
from alembic.autogenerate import render_python_code
def show(context, revision, scripts):
    print(render_python_code(scripts.pop().upgrade_ops))
settings = config.Config("alembic.ini")
command.stamp(settings, "head")
command.revision(settings, autogenerate=True, process_revision_directives=show)
"""])
    assert alembic.status() == 0
    assert [line.strip() for line in alembic.stdout if "op." in line] == ["op.drop_table('stray')"]


def test_qualified_release_works_after_a_migration_made_by_pg_dump(db):
    db.admin.run("CREATE TABLE widgets ()")
    dump = db.server.run("pg_dump", "--schema-only", "--table=widgets", dbname=db.name)
    db.admin.run("DROP TABLE widgets; SELECT coord.coord_migrate_guard()")
    db.admin.run("\n".join(line for line in dump.splitlines() if not line.startswith("\\")))
    with raises("42883"):
        db.admin.run("SELECT coord_migrate_release()")
    assert db.admin.one("SELECT coord.coord_migrate_release()")


@pytest.mark.parametrize("schema", ["public", "coord"])
@pytest.mark.parametrize("directory, command", [
    ("typeorm", ["node", "--input-type=module", "-e", """
        import source from "./data-source.mjs";
        await source.setOptions({ dropSchema: true }).initialize();
        await source.destroy();"""]),
    ("activerecord", ["ruby", "-r", "active_record", "-e", """
        ActiveRecord::Base.establish_connection(ENV.fetch("DATABASE_URL"))
        connection = ActiveRecord::Base.connection
        connection.truncate_tables(*connection.tables)"""]),
    ("dbmate", ["psql", "-Xc", "DROP SCHEMA public CASCADE"]),
], ids=["dropSchema", "truncate_tables", "DROP SCHEMA"])
def test_cleaners_spare_dbcoord_only_in_its_own_schema(make_db, examples, schema,
                                                       directory, command):
    db = make_db(schema)
    db.admin.run("""CREATE TABLE widgets AS SELECT 1;
                    INSERT INTO coord_policy (scope, timeout_ms) VALUES ('account', 5)""")

    def has_rows(table):
        return bool(db.admin.one("SELECT to_regclass(%s)", table)
                    and db.admin.all(f"SELECT FROM {table}"))

    with Program(db, command, examples / directory) as cleaner:
        succeeded = cleaner.status() == 0
    clean = succeeded and not has_rows("widgets") and has_rows("coord_policy")
    assert clean == (schema == "coord")
