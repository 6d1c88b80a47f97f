"""Real tools change a table that is in use, with the migrations that they generate."""

import contextlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import psycopg
import pytest

from cluster import Cluster
from harness import PATIENCE, Database, Session, background, wait_until
from installation import Installation
from migration_tools import ACTIVERECORD, DJANGO, DRIZZLE, current_python, install, tools
from online_ddl import (GATE, GATES, assert_done, check_indexes, jobs, schema, unfinished,
                        wait_behind)
from pacing import Traffic
from programs import Program, guard_waiters

pytestmark = pytest.mark.server(tcp=True)

# Each tool's files are a table, five changes that go online, and then some that cannot.
GENERATED = Path(__file__).parent / "generated"
MIGRATIONS = {"django": "shop/migrations", "activerecord": "db/migrate", "drizzle": "drizzle"}
HAZARDS = {"django": ["NULL UNIQUE", "UPDATE", "SET NOT NULL"],
           "activerecord": ["CREATE UNIQUE INDEX"], "drizzle": ["UNIQUE"]}

TRAFFIC = """
    INSERT INTO orders (code, note) VALUES (md5(random()::text), 'new');
    UPDATE orders SET note = md5(note) WHERE id = (SELECT (random() * 2000)::int);
    SELECT count(*) FROM orders WHERE note = 'new'"""


@pytest.fixture
def project(examples, tool):
    """A copy of the tool's example."""
    with tempfile.TemporaryDirectory(dir=examples) as directory:
        yield Path(shutil.copytree(examples / tool.directory, directory, dirs_exist_ok=True))


def add_migrations(tool, project, files):
    for file in files:
        shutil.copy(file, project / MIGRATIONS[tool.directory])
        if tool is DRIZZLE:
            path = project / "drizzle/meta/_journal.json"
            journal = json.loads(path.read_text())
            last = journal["entries"][-1]
            journal["entries"].append(
                {**last, "idx": last["idx"] + 1, "when": last["when"] + 1, "tag": file.stem})
            path.write_text(json.dumps(journal))


def deploy(db, tool, project, replicas=1, traffic=None):
    """The replicas all start before any has the guard."""
    db.admin.run("SELECT coord_migrate_guard()")
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(Program(db, tool.command, project, db.migrator))
                   for _ in range(replicas)]
        wait_until(lambda: guard_waiters(db) == replicas)
        if traffic:
            stack.enter_context(traffic).flows()
        db.admin.run("SELECT coord_migrate_release()")
        assert [each.status() for each in running] == [0] * replicas


def with_setting(db, setting):
    install(db).migrator = db.owner()
    db.admin.run(f"ALTER DATABASE {db.name} SET {setting}")
    return db


def hazards(db):
    """How many statements have read or rewritten a table while they blocked it."""
    return db.admin.one("SELECT count(*) FROM coord_events"
                        " WHERE event = 'ddl hazard' AND datname = current_database()")


@tools(DJANGO, ACTIVERECORD, DRIZZLE)
def test_generated_migrations_go_online(make_db, tool, project):
    db = with_setting(make_db(extension=False), "dbcoord.online_ddl_min_size = 0")
    plain = with_setting(make_db(extension=False), "dbcoord.online_ddl = off")
    files = sorted(path for path in (GENERATED / tool.directory).iterdir() if path.is_file())
    add_migrations(tool, project, files[:1])
    deploy(db, tool, project)
    db.admin.run("INSERT INTO orders (code, note) SELECT n, n FROM generate_series(1, 2000) n")

    # Drizzle has one transaction for all that is pending, and a constraint must come first.
    releases = [files[1:3], files[3:4], files[4:6]] if tool is DRIZZLE else [files[1:6]]
    rows = 2000
    for release in releases:
        add_migrations(tool, project, release)
        deploy(db, tool, project, replicas=3, traffic=(traffic := Traffic(db, TRAFFIC)))
        assert (jobs(db), unfinished(db), hazards(db)) == ([], [], 0)
        rows += traffic.done
    assert db.admin.one("SELECT count(*) FROM orders") == rows

    deploy(plain, tool, project)
    assert without_owners(schema(db)) == without_owners(schema(plain))
    check_indexes(db)

    add_migrations(tool, project, files[6:])
    check = ["dbcoord-run", "--check", "--report=report.json", "--", *tool.command]
    with Program(db, check, project, db.migrator) as run:
        assert run.status() == 65
    report = json.loads((project / "report.json").read_text())
    for hazard, words in zip(report, HAZARDS[tool.name], strict=True):
        assert words in hazard["statement"] and hazard["online_sql"]

    # The count of hazards does rise for a statement that is not online.
    db.admin.run("SELECT coord_migrate_guard()")
    db.admin.run("ALTER TABLE orders ADD luck float DEFAULT random()")
    assert hazards(db) == 1


def without_owners(dump):
    lines, unfinished = dump
    return [line for line in lines if "OWNER TO" not in line and "Owner:" not in line], unfinished


DJANGO_MIGRATION = """
from django.db import migrations, models

class Migration(migrations.Migration):
    dependencies = [("shop", "{}")]
    operations = [{}]"""
ROWS = """migrations.AddField("widget", "day", models.IntegerField(default=1)),
    migrations.RunSQL("INSERT INTO widgets (name, day) SELECT n, n FROM generate_series(1, 99) n")
"""
INDEX = """migrations.AddIndex(
    "widget", models.Index(fields=["day"], name="gated", opclasses=["gated_ops"]))"""
FIELD = 'migrations.AddField("widget", "rank", models.IntegerField(null=True, db_index=True))'


@tools(DJANGO)
@pytest.mark.parametrize("victim", ["client", "worker", "server"])
@pytest.mark.parametrize("moment", ["ahead", "release"])
def test_django_boots_again_after_a_kill(make_db, tool, project, moment, victim):
    """Django records this migration after its commit, and could not run it twice."""
    db = with_setting(make_db(extension=False), "dbcoord.online_ddl_min_size = 0")
    db.admin.run(GATES)
    operations = f"{INDEX}, {FIELD}" if moment == "ahead" else f"{FIELD}, {INDEX}"
    for name, text in [("0004_rows", DJANGO_MIGRATION.format("0003_index_widgets", ROWS)),
                       ("0005_slow", DJANGO_MIGRATION.format("0004_rows", operations))]:
        (project / f"shop/migrations/{name}.py").write_text(text)
    recorded = "SELECT count(*) FROM django_migrations WHERE name = '0005_slow'"

    gate = db.connect()
    gate.run(GATE)
    with Program(db, tool.command, project, db.migrator) as first:
        worker = wait_behind(db, gate)
        waiting = "CREATE INDEX" if moment == "ahead" else "coord_migrate_release"
        wait_until(lambda: db.admin.all("SELECT FROM pg_stat_activity WHERE usename = %s"
                                        " AND backend_type = 'client backend' AND query ~ %s",
                                        db.migrator, waiting))
        assert db.admin.one(recorded) == (moment == "release")
        if victim == "client":
            first.kill()
        elif victim == "worker":
            assert db.admin.one("SELECT pg_terminate_backend(%s, %s)", worker, PATIENCE * 1000)
        else:
            db.server.stop("immediate")
            db.server.start()
            db.admin = db.connect(options="-c search_path=public,coord")
        gate.close()
        # The release starts another worker. Work ahead fails its statement.
        assert (first.status() == 0) == ((moment, victim) == ("release", "worker"))

    with Program(db, tool.command, project, db.migrator) as second:
        assert second.status() == 0
    assert db.admin.one(recorded) == 1
    assert_done(db, "widgets_name", "gated", "widgets_rank_6a09e765")


ALEMBIC_FILES = {
    "alembic.ini": "[alembic]\nscript_location = .",
    "env.py": """
import os
from alembic import context
from sqlalchemy import create_engine

with create_engine(os.environ["DATABASE_URL"]).connect() as connection:
    context.configure(connection=connection)
    with context.begin_transaction():
        context.run_migrations()""",
    "versions/index.py": """
from alembic import op

revision, down_revision = "1", None

def upgrade():
    op.create_index("widgets_day", "widgets", ["day"], postgresql_ops={"day": "gated_ops"})"""}

INDEX_SQL = "CREATE INDEX widgets_day ON widgets (day gated_ops)"
DBMATE_FILES = {"db/migrations/1_index.sql": f"-- migrate:up\n{INDEX_SQL};\n-- migrate:down\n"}


@pytest.fixture
def owner(db):
    """The owner, and no superuser, of a table above the default dbcoord.online_ddl_min_size."""
    role = db.owner()
    db.admin.run(f"""
        {GATES};
        CREATE TABLE widgets AS
            SELECT day, repeat('x', 1900) AS note FROM generate_series(1, 6000) day;
        ALTER TABLE widgets OWNER TO {role}""")
    return role


def assert_built_under_writes(db, migrate):
    gate = db.connect()
    gate.run(GATE)
    with Traffic(db, "INSERT INTO widgets VALUES (0)") as traffic:
        migration = background(migrate)
        wait_behind(db, gate)
        traffic.flows()
        assert not migration.done()
        gate.close()
        migration.result(PATIENCE)
    assert_done(db, "widgets_day")


@pytest.mark.parametrize("name, settings", [("alembic", "role"), ("dbmate", "dbcoord-run")])
def test_a_tool_that_knows_nothing_of_dbcoord(db, owner, examples, name, settings):
    files, command, applied = (
        (DBMATE_FILES, ["dbmate", "--no-dump-schema", "migrate"], "schema_migrations")
        if name == "dbmate" else
        (ALEMBIC_FILES, [current_python(), "-m", "alembic", "upgrade", "head"], "alembic_version"))
    if settings == "role":
        db.admin.run(f"""ALTER ROLE {owner} SET session_preload_libraries = 'dbcoord';
                         ALTER ROLE {owner} SET dbcoord.online_ddl = on""")
    else:
        command = ["dbcoord-run", "--guard", "default", "--", *command]

    with tempfile.TemporaryDirectory(dir=examples) as directory:
        for path, text in files.items():
            Path(directory, path).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, path).write_text(text)

        def migrate():
            with Program(db, command, Path(directory), owner) as tool:
                assert tool.status() == 0
        assert_built_under_writes(db, migrate)
    assert db.admin.one(f"SELECT count(*) FROM {applied}") == 1


def test_the_transaction_guard_through_pgbouncer(db, owner, make_pgbouncer):
    pooler = make_pgbouncer(settings={"default_pool_size": 1}, target=db.dsn(owner))
    statements = ["BEGIN", "SELECT coord_migrate_guard(session => false)", INDEX_SQL, "COMMIT"]
    with contextlib.closing(Session(pooler.dsn)) as client:
        assert_built_under_writes(db, lambda: [client.run(each) for each in statements])
        assert client.row("SELECT current_user, current_setting('dbcoord.pace_ddl')") == (
            owner, "off")


@pytest.mark.parametrize("flags, inherited, expected", [
    (["--pace-ddl"], "-c lock_timeout=1min", "on|auto|1min|0"),
    (["--online-ddl", "--pace-ddl"], "", "off|on|3s|0"),
])
def test_the_settings_that_dbcoord_run_hands_on(db, tmp_path, flags, inherited, expected):
    """The call loads the library by its usual path, which must not load it again."""
    role = db.role()
    db.admin.run(f"ALTER ROLE {role} SET statement_timeout = '7s'")
    command = ["dbcoord-run", "--guard", "default", *flags, "psql", "-XAt",
               "-c", "SELECT coord_key('account', 42)",
               "-c", """SELECT current_setting('dbcoord.pace_ddl'),
                   current_setting('dbcoord.online_ddl'), current_setting('lock_timeout'),
                   current_setting('statement_timeout')"""]
    with Program(db, command, tmp_path, role, PGOPTIONS=inherited) as psql:
        assert psql.status() == 0
        assert psql.stdout.read().split() == ["4097093253131737194", expected]


def test_the_plugin_does_not_let_a_role_lift_a_limit(db):
    with pytest.raises(psycopg.OperationalError, match="permission denied to set parameter"):
        db.connect(db.role(),
                   options="-c local_preload_libraries=dbcoord -c dbcoord.max_waiters=100")


def test_a_replaced_library_never_runs_beside_the_plugin():
    """After an upgrade of the files, the two paths lead to two libraries."""
    with Installation() as installation, Cluster(installation) as server:
        db = Database(server)
        role, options = db.role(), "-c local_preload_libraries=dbcoord"
        old = db.connect(role, options=options)
        [library] = installation.pkglibdir.glob("dbcoord.*")
        os.replace(shutil.copy(library, library.with_name("new")), library)

        with pytest.raises(psycopg.Error, match="attempt to redefine parameter"):
            old.run("SELECT coord_key('account', 42)")
        db.wait_gone(old)
        assert db.connect(role, options=options).one("SELECT coord_migrate_guard()")
        db.drop()
