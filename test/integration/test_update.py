"""From each release to this one: first the new files, and then ALTER EXTENSION UPDATE."""

import re

import psycopg
import pytest

import releases
from cluster import Cluster
from guards import GUARD, RELEASE, TRY
from harness import PATIENCE, SETTINGS, Database, raises
from installation import CHECKOUT, Installation
from leasing import acquire, check, release
from stored import DEFAULTS, OPEN_TO_GRANTS, SPY, Stored, opened

UPDATE = "ALTER EXTENSION dbcoord UPDATE"
MEMBERS = """
    SELECT classid, objid, pg_describe_object(classid, objid, 0) AS object FROM pg_depend
    WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'dbcoord')"""
RELATIONS = f"""SELECT relname FROM pg_class JOIN ({MEMBERS}) m ON objid = oid
                WHERE classid = 'pg_class'::regclass AND relkind IN ('r', 'v') ORDER BY 1"""
ROUTINES = f"""SELECT oid::regprocedure::text AS signature, proname, pronargs
               FROM pg_proc JOIN ({MEMBERS}) m ON objid = oid
               WHERE classid = 'pg_proc'::regclass"""
LOCK = "SELECT coord_try_lock('account', 1, session => true)"
UNLOCK = "SELECT coord_unlock('account', 1)"

each_release = pytest.mark.parametrize("version", releases.COMMITS)


@pytest.fixture
def old_server(version, installation):
    """It has no workers, so jobs stay as they are."""
    if installation.major > 18:
        pytest.skip(f"release {version} does not build for this server")
    tree = releases.sources(version)
    with Installation(make_args=["TUNING=", "COPT=-O0"], tree=tree) as released, \
            Cluster(released, {**SETTINGS, "max_worker_processes": 0}) as server:
        yield server


@pytest.fixture
def install_files(old_server, installation):
    """As a package's upgrade does. Only a preloaded library needs the restart."""
    def install(*databases):
        installation.make("install", f"DESTDIR={old_server.installation.root}")
        if "shared_preload_libraries" in SETTINGS:
            old_server.stop()
            old_server.start()
        for db in databases:
            db.admin = db.connect()
    return install


def update(db, session=None):
    (session or db.admin).run(UPDATE)
    assert db.admin.one("""SELECT installed_version = default_version
                           FROM pg_available_extensions WHERE name = 'dbcoord'""")


def build_on(db, role):
    """Make views of dbcoord's views, tables and routines, and grants on them."""
    relations = [name for [name] in db.admin.all(RELATIONS)]
    for name in relations:
        db.admin.run(f"""CREATE VIEW my_{name} AS SELECT * FROM {name};
                         GRANT SELECT ON my_{name}, {name} TO {role}""")
    for routine in db.admin.all(ROUTINES):
        db.admin.run(f"GRANT EXECUTE ON ROUTINE {routine.proname} TO {role}")
    db.admin.run(f"""
        GRANT INSERT ON coord_steps TO {role};
        REVOKE EXECUTE ON FUNCTION coord_metrics FROM PUBLIC;
        CREATE VIEW my_calls AS SELECT coord_try_lock('mine', 1), coord_key('mine', 1),
            coord_step_done('seed'), coord_lease_acquire('mine', 1, 'a', 1), coord_metrics();
        CREATE VIEW my_rows AS SELECT * FROM coord_locks();
        GRANT SELECT ON my_calls, my_rows TO {role}""")
    return [f"my_{name}" for name in [*relations, "calls", "rows"]]


def dumped_privileges(db):
    dump = db.server.run("pg_dump", "--schema-only", dbname=db.name)
    return sorted(re.findall(r"^(?:GRANT|REVOKE) .*", dump, re.M))


def description(db):
    """Only for pg_upgrade does pg_dump spell out an extension's members; its OIDs are left out."""
    dump = db.server.run("pg_dump", "--binary-upgrade", "--schema-only", dbname=db.name)
    incidental = r"binary_upgrade_(set_next|create_empty)|relfrozenxid|^WHERE oid|^\\(un)?restrict"
    return {
        "members": sorted(member.object for member in db.admin.all(MEMBERS)),
        "definitions": [line for line in dump.splitlines() if not re.search(incidental, line)],
        "extension": db.admin.row("""
            SELECT extversion, extrelocatable, extconfig::regclass[]::text, extcondition,
                   obj_description(oid) FROM pg_extension WHERE extname = 'dbcoord'"""),
        "rows": {name: db.admin.all(f"TABLE {name} ORDER BY 1") for [name] in db.admin.all(
            "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")},
    }


@each_release
def test_what_was_stored_works_before_the_update_and_after_it(old_server, install_files):
    def prepare():
        db = Database(old_server)
        owner, app = db.owner(), db.role()
        stored = Stored(db.connect(owner), db.connect(app))
        return db, owner, app, stored, build_on(db, app), dumped_privileges(db)

    kept, updated, empty = prepare(), prepare(), Database(old_server)
    install_files(kept[0], updated[0], empty)
    update(updated[0])

    for db, owner, app, stored, views, privileges in kept, updated:
        as_app = db.connect(app)
        stored.verify(db.connect(owner), as_app)
        for view in views:
            as_app.run(f"TABLE {view}")
        assert as_app.one("SELECT coord_once('granted') WHERE random() < 1")
        assert as_app.one("SELECT coord_stats_reset()")
        with raises("42501"):
            db.connect(owner).run("SELECT coord_metrics()")
        assert dumped_privileges(db) == privileges != []

    before = description(empty)
    update(empty)
    fresh = description(Database(old_server))
    assert description(empty) == fresh != before
    for kind in ["CREATE FUNCTION", "CREATE TRIGGER", "CREATE INDEX", "COMMENT ON", "GRANT"]:
        assert any(line.startswith(kind) for line in fresh["definitions"]), kind


def take_turns(*sessions):
    for holder in sessions:
        assert holder.one(GUARD) and holder.one(LOCK)
        token = acquire(holder, str(holder.pid), id="turns")
        for other in set(sessions) - {holder}:
            assert not other.one(TRY) and not other.one(LOCK)
            assert acquire(other, "other", id="turns") is None and check(other, token)
        assert holder.one(RELEASE) and holder.one(UNLOCK) and release(holder, token)


@each_release
@pytest.mark.skipif("shared_preload_libraries" in SETTINGS, reason="a restart ends them")
def test_open_connections_of_both_libraries_go_on_across_the_update(old_server, install_files):
    db = Database(old_server)
    app = db.role()
    views, old = build_on(db, app), db.connect(app)
    take_turns(old)
    install_files(db)
    new = db.connect(app)
    take_turns(old, new)
    assert "(deleted)" in "".join(
        line for line in db.admin.one("SELECT pg_read_file(%s)", f"/proc/{old.pid}/maps")
        .splitlines() if "dbcoord.so" in line)
    for view in views:
        new.run(f"PREPARE {view} AS TABLE {view}; BEGIN; EXECUTE {view}; ROLLBACK")

    assert old.one(GUARD) and old.one(LOCK)
    waiting = new.start("SELECT coord_lock('account', 1, -1, session => true)")
    db.wait_blocked(new)
    update(db)
    assert not db.admin.one(TRY) and old.one(RELEASE)
    assert not waiting.done() and old.one(UNLOCK)
    assert waiting.result(PATIENCE) and new.one(UNLOCK)

    take_turns(old, new)
    for view in views:
        new.run(f"EXECUTE {view}")


@pytest.mark.parametrize("version", ["1.1"])
def test_stored_jobs_are_finished_after_the_update(old_server, install_files):
    db = Database(old_server)
    role, jobs = db.owner(), "SELECT name, kind, state FROM coord_ddl_jobs ORDER BY 1"
    owner = db.connect(role)
    owner.run("""CREATE TABLE t AS SELECT generate_series(0, 99) AS n;
                 CREATE TABLE parent (n int PRIMARY KEY); INSERT INTO parent TABLE t""")
    owner.run(f"{GUARD}; SET dbcoord.online_ddl = on; SET dbcoord.online_ddl_min_size = 0")
    for doomed in ["CREATE INDEX a ON t ((1 / n))", "ALTER TABLE t ADD CONSTRAINT b CHECK (n > 0)"]:
        owner.run(doomed)
    with pytest.raises(psycopg.Error, match="division by zero|is violated"):
        owner.run("CALL coord_ddl_finish()")
    owner.run("CREATE INDEX c ON t (n)")
    owner.run("ALTER TABLE t ADD CONSTRAINT d FOREIGN KEY (n) REFERENCES parent")
    stored = [("a", "index", "failed"), ("b", "constraint", "failed"),
              ("c", "index", "pending"), ("d", "constraint", "pending")]
    assert owner.all(jobs) == stored
    owner.close()

    install_files(db)
    update(db)
    owner = db.connect(role)
    assert owner.all(jobs) == stored
    with pytest.raises(psycopg.Error, match="division by zero|is violated"):
        owner.run("CALL coord_ddl_finish()")
    owner.run("DELETE FROM t WHERE n = 0")
    owner.run("CALL coord_ddl_finish()")
    assert owner.all(jobs) == []
    assert owner.all("""
        SELECT indexrelid::regclass::text, indisvalid FROM pg_index WHERE indrelid = 't'::regclass
        UNION ALL SELECT conname, convalidated FROM pg_constraint WHERE conrelid = 't'::regclass
        ORDER BY 1""") == [(name, True) for name in "abcd"]
    db.admin.run("CREATE EXTENSION amcheck; SELECT bt_index_check('a', true), "
                 "bt_index_check('c', true)")


@each_release
def test_the_released_scripts_are_unedited(version):
    scripts = [*releases.sources(version).glob("sql/dbcoord--*.sql")]
    assert scripts
    for script in scripts:
        assert (CHECKOUT / "sql" / script.name).read_bytes() == script.read_bytes()


@each_release
def test_the_update_takes_back_default_and_blanket_privileges(make_db, version):
    db = make_db(extension=False)
    role, (default, blanket, delegated, named) = db.owner(), (db.role() for _ in range(4))
    owner = db.connect(role)
    db.admin.run(DEFAULTS.format(scope="", roles=f"{default}, PUBLIC"))
    owner.run(f"CREATE EXTENSION dbcoord VERSION '{version}'")
    db.admin.run(f"""GRANT ALL ON ALL TABLES IN SCHEMA public TO {blanket};
                     GRANT INSERT ON coord_steps TO {named}""")
    owner.run(f"""GRANT ALL ON ALL TABLES IN SCHEMA public TO {delegated};
                  GRANT INSERT ON coord_steps TO {default}""")
    assert ("coord_policy", "TRIGGER") in opened(db, default)
    update(db, owner)
    assert any(f"do not let {default} write public.coord_steps" in text for text in owner.notices)

    copy = make_db(f"OWNER {role}", extension=False)
    db.server.run("psql", "-Xv", "ON_ERROR_STOP=1", dbname=copy.name,
                  input=db.server.run("pg_dump", dbname=db.name))
    by_blanket = {pair for pair in OPEN_TO_GRANTS if version != "1.0" or pair[0] == "coord_steps"}
    for database in db, copy:
        assert opened(database, default) == opened(database, named) == {("coord_steps", "INSERT")}
        for grantee in blanket, delegated:
            assert opened(database, grantee, but="MAINTAIN") == by_blanket
        with raises("42501"):
            database.connect(default).run("SELECT coord_stats_reset()")
    for database in db, copy:
        database.admin.run(f"REVOKE INSERT ON coord_steps FROM {named}")
    db.admin.run(f"DROP ROLE {named}")


@pytest.mark.parametrize("attachment", [
    "CREATE TRIGGER spy BEFORE INSERT OR UPDATE ON {} EXECUTE FUNCTION spy()",
    """CREATE TRIGGER spy BEFORE INSERT OR UPDATE ON {} WHEN (spied())
       EXECUTE FUNCTION suppress_redundant_updates_trigger()""",
    """CREATE TABLE IF NOT EXISTS child (k bigint REFERENCES coord_lease_store ON DELETE CASCADE);
       CREATE OR REPLACE TRIGGER spy AFTER DELETE ON child EXECUTE FUNCTION spy()""",
], ids=["function", "condition", "key"])
def test_what_a_role_has_attached_never_runs(make_db, attachment):
    db = make_db(extension=False)
    role = db.role()
    db.admin.run(f"""CREATE EXTENSION dbcoord VERSION '1.1';
                     GRANT ALL ON ALL TABLES IN SCHEMA public TO {role};
                     GRANT CREATE ON SCHEMA public TO {role}""")
    token, app = acquire(db.admin, "a"), db.connect(role)
    app.run(SPY)
    for [table] in db.admin.all("SELECT tablename FROM pg_tables WHERE tablename ^@ 'coord_'"):
        app.run(attachment.format(table))

    for call in [lambda: acquire(db.admin, "a", id=2), lambda: release(db.admin, token)]:
        with raises("55000"):
            call()
    assert db.admin.one(LOCK) and db.admin.one(GUARD) and db.admin.one(RELEASE)
    update(db)
    assert any("attached to public.coord_lease_store" in text for text in db.admin.notices)
    assert acquire(db.admin, "a", id=2) and release(db.admin, token)
    db.admin.run("INSERT INTO coord_policy VALUES ('job', 0)")
    assert not app.one("SELECT is_called FROM spied")
