"""Installing the portable edition, what it has, and moving to the extension and back."""

import re
import subprocess

import pytest

from harness import PATIENCE, Database, background, raises
from installation import CHECKOUT, PORTABLE
from leasing import HOUR, acquire, check, release

SCRIPT = PORTABLE.read_text()
DROP = PORTABLE.with_name("drop.sql").read_text()
MANUAL = (CHECKOUT / "docs" / "portable.md").read_text()

ROUTINES = """
    SELECT proname, (prokind, pg_get_function_arguments(oid), pg_get_function_result(oid))::text
    FROM pg_proc WHERE starts_with(proname, 'coord_')
      AND prorettype <> ALL ('{trigger,event_trigger,record}'::regtype[])"""
RELATIONS = """
    SELECT relname, array_agg((attname, atttypid::regtype, attnotnull)::text ORDER BY attnum)::text
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
    WHERE starts_with(relname, 'coord_') AND relkind <> 'i' AND attnum > 0 GROUP BY 1"""


@pytest.fixture
def c_server(make_server, installation):
    return make_server(installation=installation)


def test_it_has_the_extensions_signatures_or_says_what_it_lacks(db, c_server):
    native = Database(c_server)
    [absent] = re.findall(r"^\| Absent \|.*", MANUAL, re.M)
    for query in (ROUTINES, RELATIONS):
        ours, theirs = dict(db.admin.all(query)), dict(native.admin.all(query))
        for name in theirs:
            assert ours[name] == theirs[name] if name in ours else f"`{name}`" in absent, name
    assert not db.admin.all("SELECT FROM pg_available_extensions WHERE name = 'dbcoord'")


def test_each_difference_in_the_tests_is_a_row_of_the_table():
    named = {row for path in (CHECKOUT / "test").rglob("*.py")
             for row in re.findall(r'(?:differs|mark\.native)\("([^"]+)"\)', path.read_text())}
    assert len(named) > 5 and named <= set(re.findall(r"^\| (.*?) \|", MANUAL, re.M))


def test_plpgsql_check_finds_nothing(db):
    if not db.admin.all("SELECT FROM pg_available_extensions WHERE name = 'plpgsql_check'"):
        pytest.skip("this server does not have plpgsql_check")
    db.admin.run("CREATE EXTENSION plpgsql_check")
    assert db.admin.all("""
        SELECT proname, lineno, message FROM pg_proc p JOIN pg_language l ON l.oid = prolang,
            plpgsql_check_function_tb(
                p.oid, COALESCE((SELECT min(tgrelid) FROM pg_trigger WHERE tgfoid = p.oid), 0),
                extra_warnings => false, fatal_errors => false)
        WHERE lanname = 'plpgsql'""") == []


@pytest.mark.parametrize("level", ["read committed", "serializable"])
def test_racing_replicas_install_it_in_the_current_schema(make_db, level):
    db = make_db(extension=False)
    owner = db.owner()
    db.connect(owner).run('CREATE SCHEMA "my ""coord"""')
    replicas = [db.connect(owner) for _ in range(6)]
    for replica in replicas:
        replica.run(f'''SET search_path = "my ""coord""";
                        SET default_transaction_isolation = '{level}\'''')
    for installing in [background(replica.run, SCRIPT) for replica in replicas]:
        installing.result(PATIENCE)
    assert replicas[0].one("SHOW search_path") == '"my ""coord"""'
    assert check(replicas[1], acquire(replicas[0], "a"))
    assert replicas[0].one("SELECT coord_once('seed') AND coord_due('report', '1 day')")
    with raises("42710"):
        db.connect(owner).run(SCRIPT)


def test_running_it_again_waits_for_nobody_and_mends_what_is_missing(db, session):
    owner, token = db.connect(db.owner()), acquire(session, "a")
    session.run("BEGIN; TABLE coord_leases; SELECT coord_once('seed')")
    assert acquire(session, "a", id=2)
    owner.start(SCRIPT).result(PATIENCE)
    session.run("COMMIT")
    owner.run("DROP VIEW coord_locks; DROP TABLE coord_policy")
    owner.run(SCRIPT)
    assert check(session, token) and session.all("TABLE coord_locks") == []


def test_it_upgrades_an_earlier_copy_and_leaves_a_later_one(db, session):
    owner, token = db.connect(db.owner()), acquire(session, "a")
    for version, replaced in [("1.0.9", True), ("1.10", False)]:
        owner.run(f"""
            CREATE OR REPLACE FUNCTION coord_portable_version() RETURNS text RETURN '{version}';
            CREATE OR REPLACE FUNCTION coord_unlock_all() RETURNS bigint RETURN -1""")
        owner.run(SCRIPT)
        assert owner.one("SELECT coord_unlock_all()") == (0 if replaced else -1)
    assert check(session, token)


def test_each_edition_refuses_the_other(c_server):
    db = Database(c_server)
    with raises("42710"):
        db.admin.run(SCRIPT)
    db.admin.run("DROP EXTENSION dbcoord; CREATE SCHEMA other")
    db.admin.run(SCRIPT)
    with raises("42710"):
        db.admin.run("CREATE EXTENSION dbcoord SCHEMA other")
    db.admin.run(DROP)
    assert db.admin.all(ROUTINES) == db.admin.all(RELATIONS) == []


def test_the_owner_restores_its_dump(db, make_db, tmp_path):
    owner = db.owner()
    token, copy = acquire(db.admin, "a"), make_db(f"OWNER {owner}", extension=False)
    db.server.run("pg_dump", "-f", tmp_path / "dump", dbname=db.name, role=owner)
    db.server.run("psql", "-Xv", "ON_ERROR_STOP=1", "-f", tmp_path / "dump", dbname=copy.name,
                  role=owner)
    assert check(copy.admin, token) and acquire(copy.admin, "a", id=2) > token
    assert copy.admin.one("SELECT coord_once('seed') AND coord_due('report', '1 day')")


def test_the_manuals_commands_move_everything_to_the_extension_and_back(c_server, tmp_path):
    db = Database(c_server, extension=False)
    role = db.owner()
    (tmp_path / "portable").symlink_to(PORTABLE.parent)
    install, save, *moves = re.findall(r"^```sh\n(.*?)^```", MANUAL, re.M | re.S)

    def shell(script):
        subprocess.run(["bash", "-ec", script], env=db.env(role), cwd=tmp_path, check=True,
                       stderr=subprocess.PIPE)

    shell(install)
    assert db.connect(db.role()).one("SELECT coord.coord_lock('s', 1, session => true)")
    owner = db.connect(role, options="-c search_path=coord")
    save = install.splitlines(keepends=True)[0] + save
    kept = acquire(owner, "a", id="kept")
    permit = owner.one("SELECT coord_semaphore_lease('export', 7, 1, 'a', %s)", HOUR)
    owner.run("""SELECT coord_once('seed'), coord_due('report', '1000 days');
                 INSERT INTO coord_policy (scope, timeout_ms) VALUES ('s', 5)""")
    for move, has_extension in zip(moves, [True, False], strict=True):
        last = acquire(owner, "a")
        release(owner, last)
        if not has_extension:
            owner.run("UPDATE coord_policy SET max_waiters = 3")
            with pytest.raises(subprocess.CalledProcessError) as error:
                shell(save + move)
            assert b"cannot keep the limit max_waiters" in error.value.stderr
            owner.run("UPDATE coord_policy SET max_waiters = NULL")
        shell(save + move)
        installed = owner.all("SELECT FROM pg_extension WHERE extname = 'dbcoord'")
        assert bool(installed) == has_extension
        assert check(owner, kept) and check(owner, permit) and not acquire(owner, "b", id="kept")
        assert owner.row("""SELECT coord_once('seed'), coord_due('report', '1000 days'), timeout_ms
                            FROM coord_policy""") == (False, False, 5)
        assert acquire(owner, "b", id=last) > last
