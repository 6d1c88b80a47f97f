"""Default privileges and grants on all tables open nothing of ours, and lend nobody's rights."""

import psycopg
import pytest

from harness import raises
from installation import PORTABLE
from leasing import HOUR, LEVELS, acquire, check, live, release, renew
from stored import DEFAULTS, DUE, SPY, opened

ONCE = "SELECT coord_once('seed') WHERE random() < 1"


@pytest.fixture
def app(db, roles):
    """A role that has had all that the owner and a superuser can grant, and may create objects."""
    db.admin.run(f"GRANT CREATE ON SCHEMA public TO {roles[1]}")
    for grantor in db.connect(roles[0]), db.admin:
        grantor.run(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {roles[1]}")
    return db.connect(roles[1])


@pytest.mark.parametrize("scope", ["", "IN SCHEMA public"])
def test_default_privileges_open_nothing(make_db, scope):
    db = make_db(extension=False)
    owner, role = db.owner(), db.role()
    db.admin.run(f"GRANT CREATE ON SCHEMA public TO {owner}")
    for session in db.admin, db.connect(owner):
        session.run(DEFAULTS.format(scope=scope, roles=f"{role}, PUBLIC"))
    session.run(PORTABLE.read_text() if db.portable else "CREATE EXTENSION dbcoord")

    assert opened(db, role) == set()
    as_app = db.connect(role)
    assert as_app.all("TABLE coord_steps") == [] and check(as_app, acquire(as_app, "a"))
    if not db.portable:
        with raises("42501"):
            as_app.run("SELECT coord_stats_reset()")
        dump = db.server.run("pg_dump", "--schema-only", dbname=db.name)
        assert "ON TABLE public" not in dump and "ON SEQUENCE public" not in dump


def test_a_grant_on_all_tables_opens_no_lease_and_no_policy(db, app):
    holder = db.connect(db.role())
    token = acquire(holder, "a")
    holder.run("BEGIN")
    assert check(holder, token)
    for write in ["UPDATE coord_lease_store SET expires_at = 'infinity'",
                  "UPDATE coord_lease_store SET owner = 'b', rolname = current_user",
                  "UPDATE coord_leases SET owner = 'b', rolname = current_user",
                  "INSERT INTO coord_lease_store VALUES (7, 'job', '2', 'b', '', now(), now())",
                  "INSERT INTO coord_policy VALUES ('job', 0)", "TRUNCATE coord_policy",
                  "INSERT INTO coord_exclusive_keys VALUES (1)" if db.portable
                  else "INSERT INTO coord_grants VALUES ('job', current_user)"]:
        with pytest.raises(psycopg.Error) as error:
            app.run(write)
        assert error.value.sqlstate == "42501", write
    assert acquire(app, "b") is None and live(app) == [("a", token)]


@pytest.mark.parametrize("level", LEVELS)
def test_calls_work_after_a_grant_on_all_tables(app, level):
    app.run(f"BEGIN ISOLATION LEVEL {level}")
    token = acquire(app, "a")
    assert check(app, token) and renew(app, token) and release(app, token)
    assert app.one(ONCE) and app.one(DUE)
    app.run("COMMIT")


@pytest.mark.parametrize("change", ["owner = 'b'", "token = 9, owner = 'b'", "id = '2'"])
def test_not_even_the_owner_hands_a_lease_over_with_update(db, change):
    token, owner = acquire(db.admin, "a"), db.connect(db.owner())
    with raises("0A000"):
        owner.run(f"UPDATE coord_lease_store SET {change}")
    owner.run("UPDATE coord_lease_store SET owner = owner, expires_at = 'infinity'")
    assert live(owner) == [("a", token)]


EVENTS = "INSERT OR UPDATE OR DELETE"
ATTACHMENTS = {
    "function": f"CREATE TRIGGER spy BEFORE {EVENTS} ON {{}} EXECUTE FUNCTION spy()",
    "condition": f"""CREATE TRIGGER spy BEFORE {EVENTS} ON {{}} WHEN (spied())
                     EXECUTE FUNCTION suppress_redundant_updates_trigger()""",
    "key": """CREATE TABLE child (k bigint REFERENCES {} ON DELETE CASCADE);
              CREATE TRIGGER spy AFTER DELETE ON child EXECUTE FUNCTION spy()""",
}
WRITES = {
    "coord_lease_store": [f"SELECT coord_lease_acquire('job', 2, 'a', {HOUR})",
                          f"SELECT coord_lease_renew(1, {HOUR})", "SELECT coord_lease_release(1)"],
    "coord_steps": [ONCE], "coord_schedules": [DUE],
    "coord_policy": ["INSERT INTO coord_policy VALUES ('job', 0)"],
}


@pytest.mark.parametrize("kind", ATTACHMENTS)
def test_what_a_role_attaches_does_not_run(db, app, kind):
    """The extension lets it attach nothing, and the portable edition then writes nothing."""
    acquire(db.admin, "a")
    app.run(SPY)
    for table in ["coord_lease_store"] if kind == "key" else WRITES:
        if not db.portable:
            with raises("42501"):
                app.run(ATTACHMENTS[kind].format(table))
            continue
        app.run(ATTACHMENTS[kind].format(table))
        for write in WRITES[table]:
            with raises("55000"):
                db.admin.run(write)
    assert not app.one("SELECT is_called FROM spied")


@pytest.mark.parametrize("earlier, sqlstate", [(False, "40001"), (True, "55000")])
def test_an_old_snapshot_hides_no_trigger(db, app, earlier, sqlstate):
    if not db.portable:
        pytest.skip("no other role can make a trigger")
    app.run(SPY)
    if earlier:
        db.admin.run("""CREATE TRIGGER t BEFORE UPDATE ON coord_lease_store EXECUTE FUNCTION spy();
                        DROP TRIGGER t ON coord_lease_store""")
    caller = db.connect(db.role())
    caller.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    app.run(ATTACHMENTS["function"].format("coord_lease_store"))
    for call in [acquire, lambda session, _: check(session, 99)]:
        caller.run("SAVEPOINT s")
        with raises(sqlstate):
            call(caller, "a")
        caller.run("ROLLBACK TO s")
    assert not app.one("SELECT is_called FROM spied")


def test_the_trigger_of_a_repack_fires_after_a_grant_on_all_tables(db, app):
    db.admin.run("""
        CREATE TABLE log (operation text);
        CREATE FUNCTION log() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO public.log VALUES (TG_OP); RETURN NULL; END';
        CREATE TRIGGER log AFTER INSERT OR DELETE ON coord_lease_store
            FOR EACH ROW EXECUTE FUNCTION log()""")
    assert release(app, acquire(app, "a"))
    assert db.admin.all("TABLE log") == [("INSERT",), ("DELETE",)]
