"""From release 1.0 to this one: first the new library, and then ALTER EXTENSION UPDATE."""

import contextlib
import re

import pytest

import releases
from guards import GUARD, RELEASE, TRY
from harness import Database, raises
from installation import CHECKOUT, Installation
from leasing import acquire, check, release
from stored import Stored

UPDATE = "ALTER EXTENSION dbcoord UPDATE"
MEMBERS = """
    SELECT classid, objid, pg_describe_object(classid, objid, 0) AS object FROM pg_depend
    WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'dbcoord')"""
RELATIONS = f"""SELECT relname FROM pg_class JOIN ({MEMBERS}) m ON objid = oid
                WHERE classid = 'pg_class'::regclass AND relkind IN ('r', 'v') ORDER BY 1"""
ROUTINES = f"""SELECT oid::regprocedure::text AS signature, proname, pronargs
               FROM pg_proc JOIN ({MEMBERS}) m ON objid = oid
               WHERE classid = 'pg_proc'::regclass"""


@pytest.fixture(scope="module")
def released():
    with Installation(make_args=[], tree=releases.sources("1.0")) as released:
        yield released


def version(db):
    return db.admin.one("SELECT extversion FROM pg_extension WHERE extname = 'dbcoord'")


def replace_library(db, installation):
    """Restart the server on its data directory, as after a package's upgrade."""
    db.server.stop()
    db.server.installation = installation
    db.server.start()
    db.admin = db.connect()
    assert version(db) == "1.0"


def update(db):
    db.admin.run(UPDATE)
    assert version(db) == db.admin.one(
        "SELECT default_version FROM pg_available_extensions WHERE name = 'dbcoord'") != "1.0"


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


@pytest.mark.parametrize("updated", [False, True], ids=["before the update", "after it"])
def test_what_1_0_wrote_works_under_this_library(make_server, released, installation, updated):
    db = Database(make_server(installation=released))
    owner, app = db.owner(), db.role()
    stored = Stored(db.connect(owner), db.connect(app))
    views, privileges = build_on(db, app), dumped_privileges(db)

    replace_library(db, installation)
    if updated:
        update(db)

    as_app = db.connect(app)
    stored.verify(db.connect(owner), as_app)
    for view in views:
        as_app.run(f"TABLE {view}")
    assert as_app.one("SELECT coord_once('granted') WHERE random() < 1")
    assert as_app.one("SELECT coord_stats_reset()")
    with raises("42501"):
        db.connect(owner).run("SELECT coord_metrics()")
    assert dumped_privileges(db) == privileges != []


def test_open_connections_go_on_across_the_update(make_server, released, installation):
    db = Database(make_server(installation=released))
    owner, app = db.owner(), db.role()
    stored = Stored(db.connect(owner), db.connect(app))
    views = build_on(db, app)
    replace_library(db, installation)

    as_owner, as_app = db.connect(owner), db.connect(app)
    as_owner.run("BEGIN; SELECT coord_once('undone'), coord_lock('report', 2); ROLLBACK")
    as_app.run(f"SELECT coord_lock('account', 1, session => true); {GUARD}")
    assert check(as_app, stored.kept) and release(as_app, acquire(as_app, "a", id="warm"))
    for view in views:
        as_app.run(f"PREPARE {view} AS TABLE {view}; BEGIN; EXECUTE {view}; ROLLBACK")
    waiter = db.connect()
    waiting = waiter.start("SELECT coord_lock('account', 1, -1, session => true)")
    db.wait_blocked(waiter)

    update(db)

    assert not db.admin.one(TRY) and as_app.one(RELEASE)
    assert not waiting.done() and as_app.one("SELECT coord_unlock('account', 1)")
    assert waiting.result()
    stored.verify(as_owner, as_app)
    for view in views:
        as_app.run(f"EXECUTE {view}")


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


def test_an_updated_database_equals_a_fresh_one(make_server, released, installation):
    db = Database(make_server(installation=released))
    replace_library(db, installation)
    before = description(db)
    update(db)
    fresh = description(Database(db.server))
    assert description(db) == fresh != before
    for kind in ["CREATE FUNCTION", "CREATE TRIGGER", "CREATE INDEX", "COMMENT ON", "GRANT"]:
        assert any(line.startswith(kind) for line in fresh["definitions"]), kind


def test_the_released_script_is_unedited():
    script = "sql/dbcoord--1.0.sql"
    assert (CHECKOUT / script).read_bytes() == (releases.sources("1.0") / script).read_bytes()


# In the expected output of 1.0's tests: what is an id now and was not then.
NEW_IDS = {
    "arguments": [
        ("pg_temp.day) $$), 5);\n42804\n", "pg_temp.day) $$), 5);\naccep\n"),
        ("42804 an id cannot be of type date\n    Use text, an integer or a uuid.", "accepted")],
    "extremes": [
        ("42804 float, boolean, bytea, jsonb", "42804 float, boolean, jsonb"),
        ("least bigint, 1e1023\n", "least bigint, 1e1023, bytea\n")],
}


def without_id_hint(output):
    return re.sub(r"^(42804 an id cannot be of type .*\n)    Use .*\n", r"\1", output, flags=re.M)


@pytest.mark.parametrize("updated", [False, True], ids=["before the update", "after it"])
def test_the_regression_tests_of_1_0_pass(make_server, released, tmp_path, updated):
    db = Database(make_server(), extension=False)
    db.admin.run("CREATE EXTENSION dbcoord VERSION '1.0'")
    old_routines = set(db.admin.all(ROUTINES))
    if updated:
        update(db)
    new_routines = set(db.admin.all(ROUTINES)) - old_routines
    for routine in new_routines:
        if routine.pronargs:  # extremes.sql would try them, if it found them by their prefix.
            db.admin.run(f"ALTER ROUTINE {routine.signature} RENAME TO new_{routine.proname}")

    options = f"--use-existing --dbname={db.name} --outputdir={tmp_path}"
    with contextlib.suppress(RuntimeError):  # The outputs are compared below.
        released.make("installcheck", "ISOLATION=", f"REGRESS_OPTS={options}", env=db.env())
    with contextlib.suppress(RuntimeError):
        released.make("installcheck", "REGRESS=", f"ISOLATION_OPTS={options} --inputdir=test",
                      env=db.env())

    files = sorted([*released.tree.glob("expected/*"), *released.tree.glob("test/expected/*")])
    assert len(files) == 9
    for file in files:
        expected, output = file.read_text(), (tmp_path / "results" / file.name).read_text()
        for old, new in NEW_IDS.get(file.stem, []):
            assert old in expected
            expected = expected.replace(old, new)
        if file.stem == "objects":
            for routine in new_routines:
                output = re.sub(rf"^(new_)?{routine.proname}\(.*\n    .*\n", "", output, flags=re.M)
        assert without_id_hint(output) == without_id_hint(expected), file.name
