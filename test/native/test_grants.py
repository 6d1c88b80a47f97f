"""coord_grants: which roles may use a scope."""

import pytest

from harness import PATIENCE, raises
from leasing import HOUR, acquire, check, release, renew
from running import start  # noqa: F401 (a fixture)

LOCK = "SELECT coord_lock('job', 1, session => true)"

# Each way to take a name, by the scope whose rows cover it.
WAYS = {
    "job": [
        LOCK, "SELECT coord_try_lock('job', 1, mode => 'shared')",
        "SELECT coord_lock_many('job', '{1,2}')", "SELECT coord_try_lock_many('job', '{1,2}')",
        "CALL coord_lock_acquire('job', 1)", "CALL coord_permit_acquire('job', 1, 2)",
        "SELECT coord_semaphore_acquire('job', 1, 2)",
        "SELECT coord_try_semaphore_acquire('job', 1, 2)",
        "SELECT coord_lease_acquire('job', 1, 'a', 0.001, -1)",
        "SELECT coord_semaphore_lease('job', 1, 2, 'a', 0.001, -1)"],
    "dbcoord.migrate": [
        "SELECT coord_migrate_guard()", "SELECT coord_try_migrate_guard('other', session => false)",
        "CALL coord_migrate_acquire()"],
    "dbcoord.legacy": [
        "SELECT coord_lock('open', 1, legacy_key => coord_key('job', 1))",
        "SELECT coord_try_lock_many('open', '{1}', legacy_key => 1, legacy_class => 2)",
        "SELECT coord_migrate_guard(legacy_key => 1)",
        "CALL coord_migrate_acquire(legacy_key => 1)"],
}


@pytest.fixture
def granted(db):
    """The one role that may use the scope "job"."""
    role = db.role()
    db.admin.run("INSERT INTO coord_grants VALUES ('job', %s)", role)
    return role


def admitted(session, call=LOCK):
    session.run(call if call.startswith("CALL") else f"{call} WHERE random() < 1")
    session.run("SELECT pg_advisory_unlock_all()")


def refused(session, call=LOCK):
    with raises("42501", "coord_not_granted") as error:
        session.run(call)
    assert session.all("SELECT FROM pg_locks WHERE locktype = 'advisory'"
                       " AND pid = pg_backend_pid()") == []
    return error.value.diag


@pytest.mark.parametrize("scope", WAYS)
def test_every_way_to_take_a_restricted_name_is_refused(db, roles, scope):
    owner, app = roles
    member = db.role(f"IN ROLE {app}")
    db.connect(owner).run("INSERT INTO coord_grants VALUES (%s, %s), (%s, 'no such role')",
                          scope, app, scope)
    stranger, others = db.connect(owner), [db.connect(app), db.connect(member), db.admin]
    for call in WAYS[scope]:
        assert refused(stranger, call).message_primary == f'permission denied for scope "{scope}"'
        for session in others:
            admitted(session, call)
    admitted(stranger, "SELECT coord_lock('other', 1, session => true)")


@pytest.mark.parametrize("options", [
    ["--guard", "app"], ["--lock", "job:1"], ["--lock", "job:1", "--permits", "2"]], ids=str)
def test_dbcoord_run_is_refused(db, granted, start, options):  # noqa: F811
    db.admin.run("INSERT INTO coord_grants VALUES ('dbcoord.migrate', %s)", granted)
    run = start(*options, "--", "echo", "ran", env=db.env(db.role()))
    assert run.status() == 69 and run.stdout.read() == ""
    run.await_message("permission denied for scope")
    assert start(*options, "--", "true", env=db.env(granted)).status() == 0


def test_many_scopes_each_have_their_own_roles(db, granted):
    db.admin.run("""INSERT INTO coord_grants
                    SELECT 's' || n, CASE n %% 2 WHEN 0 THEN %s ELSE 'nobody' END
                    FROM generate_series(1, 40) n ORDER BY md5(n::text)""", granted)
    session = db.connect(granted)
    for n in range(45):
        (refused if n % 2 and n <= 40 else admitted)(session, LOCK.replace("job", f"s{n}"))


def test_the_current_role_counts(db, granted):
    stranger = db.role()
    db.admin.run(f"""
        CREATE FUNCTION as_granted() RETURNS bool SECURITY DEFINER RETURN ({LOCK});
        CREATE FUNCTION as_stranger() RETURNS bool SECURITY DEFINER RETURN ({LOCK});
        ALTER FUNCTION as_granted OWNER TO {granted};
        ALTER FUNCTION as_stranger OWNER TO {stranger}""")
    session = db.connect()
    admitted(session)
    refused(session, "SELECT as_stranger()")
    session.run(f"SET ROLE {stranger}")
    assert stranger in refused(session).message_detail
    admitted(session, "SELECT as_granted()")
    session.run(f"SET ROLE {granted}")
    admitted(session)


@pytest.mark.parametrize("begin", ["SELECT", "BEGIN", "BEGIN ISOLATION LEVEL SERIALIZABLE"])
@pytest.mark.parametrize("change", [
    "REVOKE {granted} FROM {member}", "ALTER ROLE {granted} RENAME TO old_{granted}",
    "UPDATE coord_grants SET rolname = 'another'",
    "SET session_replication_role = replica; UPDATE coord_grants SET rolname = 'another'"])
def test_a_withdrawal_reaches_open_connections(db, granted, begin, change):
    member = db.role(f"IN ROLE {granted}")
    session = db.connect(member)
    session.run(begin)
    admitted(session)
    db.admin.run(change.format(granted=granted, member=member))
    with raises("42501", "coord_not_granted"):
        session.run(LOCK)


@pytest.mark.parametrize("opening", ["DELETE FROM coord_grants", "TRUNCATE coord_grants"])
def test_the_first_row_closes_a_scope_and_the_last_opens_it(db, opening):
    session = db.connect(db.role())
    admitted(session)
    db.admin.run("BEGIN; INSERT INTO coord_grants VALUES ('job', 'nobody')")
    admitted(session)
    db.admin.run("COMMIT")
    refused(session)
    db.admin.run(opening)
    admitted(session)


def test_a_rolled_back_change_opens_nothing(db, roles, granted):
    owner = db.connect(roles[0])
    owner.run("BEGIN; DELETE FROM coord_grants")
    admitted(owner)
    owner.run("ROLLBACK")
    refused(owner)


def test_within_and_releasing_need_no_grant(db, granted):
    admitted(db.connect(db.role()), "SELECT coord_lock('open', 1, within => '{job:1}')")
    session = db.connect(granted)
    session.run(f"{LOCK}, coord_semaphore_acquire('job', 2, 1, session => true)")
    tokens = [acquire(session, "a"),
              session.one("SELECT coord_semaphore_lease('job', 1, 1, 'a', %s)", HOUR)]
    assert all(renew(session, token) for token in tokens)

    db.admin.run("UPDATE coord_grants SET rolname = 'another'")
    assert session.one("SELECT coord_unlock('job', 1) AND coord_semaphore_release('job', 2)")
    for token in tokens:
        refused(session, f"SELECT coord_lease_renew({token}, {HOUR})")
        assert check(session, token) and release(session, token)


@pytest.mark.parametrize("lock", ["LOCK coord_grants", "TRUNCATE coord_grants"])
def test_a_locked_table_admits_nobody_new(db, granted, lock):
    known, new, stranger = db.connect(granted), db.connect(granted), db.connect(db.role())
    admitted(known)
    dba = db.connect()
    dba.run(f"BEGIN; {lock}")

    admitted(known)
    for session in (new, stranger):
        assert session.row("""SELECT coord_try_lock('job', 1), coord_try_migrate_guard(),
                                     coord_try_semaphore_acquire('job', 1, 1, 5),
                                     coord_lease_acquire('job', 1, 'a', 1000)"""
                           ) == (False, False, None, None)
        with raises("55P03", "coord_lock_timeout") as error:
            session.run("SELECT coord_lock('job', 1, 5) WHERE random() < 1")
        assert f"held by process {dba.pid}" in error.value.diag.message_detail

    waits = [session.start("SELECT coord_lock('job', 1, -1) WHERE random() < 1")
             for session in (new, stranger)]
    db.wait_blocked(new)
    db.wait_blocked(stranger)
    dba.run("ROLLBACK")
    assert waits[0].result(PATIENCE)
    with raises("42501", "coord_not_granted"):
        waits[1].result(PATIENCE)


def test_a_locked_table_that_was_never_used_holds_up_nobody(db):
    dba, session = db.connect(), db.connect(db.role())
    dba.run("BEGIN; LOCK coord_grants")
    assert session.one("SELECT coord_try_lock('job', 1) WHERE random() < 1")
    dba.run("INSERT INTO coord_grants VALUES ('job', 'nobody'); COMMIT")
    refused(session)


def test_grants_reach_connections_from_before_the_update(make_db):
    db = make_db(extension=False)
    db.admin.run("CREATE EXTENSION dbcoord VERSION '1.0'")
    session = db.connect(db.role())
    admitted(session)
    db.admin.run("ALTER EXTENSION dbcoord UPDATE")
    db.admin.run("INSERT INTO coord_grants VALUES ('job', 'nobody')")
    refused(session)


def test_they_hold_in_any_encoding(make_db):
    db = make_db("ENCODING 'LATIN1'")
    db.admin.run("INSERT INTO coord_grants VALUES ('tâche', 'nobody')")
    refused(db.connect(db.role()), LOCK.replace("job", "tâche"))


def test_only_the_owner_writes_them(db, roles):
    owner, app = map(db.connect, roles)
    owner.run(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {roles[1]}")
    assert app.all("TABLE coord_grants") == []
    with raises("42501"):
        app.run("INSERT INTO coord_grants VALUES ('job', current_user)")
    for scope in ["", "a:b", "dbcoord.once", "x" * 64]:
        with raises("23514"):
            owner.run("INSERT INTO coord_grants VALUES (%s, current_user)", scope)


def test_revoking_the_stock_functions_closes_the_way_round(db):
    db.admin.run("""DO $$ DECLARE f regprocedure; BEGIN
        FOR f IN SELECT oid FROM pg_proc WHERE proname ~ '^pg_(try_)?advisory_(xact_)?lock' LOOP
            EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', f);
        END LOOP; END $$""")
    session = db.connect(db.role())
    with raises("42501"):
        session.run("SELECT pg_advisory_lock(coord_key('job', 1))")
    admitted(session)
