"""Running the portable file over release 1.1's, and the limits that it cannot keep."""

import pytest

import releases
from harness import PATIENCE, raises, wait_until
from installation import PORTABLE
from leasing import acquire, check, renew
from permits import lease
from stored import DEFAULTS, DUE, contents, opened

SCRIPT = PORTABLE.read_text()
TABLES = ["coord_steps", "coord_schedules", "coord_policy", "coord_lease_store",
          "coord_exclusive_keys"]


@pytest.fixture
def old(make_db):
    """A database with 1.1, its owner, and a role that default privileges have opened it to."""
    db = make_db(extension=False)
    role, default = db.owner(), db.role()
    db.admin.run(f"GRANT CREATE ON SCHEMA public TO {role}")
    owner = db.connect(role)
    owner.run(DEFAULTS.format(scope="", roles=default))
    owner.run((releases.sources("1.1") / "portable" / "dbcoord.sql").read_text())
    return db, role, default


def definitions(db):
    dump = db.server.run("pg_dump", "--schema-only", "--no-owner", "--no-acl", dbname=db.name)
    return [line for line in dump.splitlines() if not line.startswith("\\")]


def test_stored_rows_and_held_locks_outlast_the_upgrade(old, make_db):
    (db, role, default), named = old, old[0].role()
    owner, app = db.connect(role), db.connect(named)
    owner.run(f"""GRANT INSERT ON coord_steps TO {named};
                  INSERT INTO coord_policy VALUES ('report', 15, 3, 60000, 1000);
                  INSERT INTO coord_exclusive_keys VALUES (7);
                  SELECT coord_once('seed'); {DUE}""")
    token, permit, stored = acquire(app, "a"), lease(app, 1, "a"), contents(app, TABLES)
    app.run("SELECT coord_migrate_guard()")
    app.run("BEGIN; SELECT coord_lock('report', 1)")
    replica = db.connect()
    waiting = replica.start("CALL coord_migrate_acquire()")
    db.wait_blocked(replica)

    owner.start(SCRIPT).result(PATIENCE)
    assert owner.one("SELECT coord_portable_version()") != "1.1"
    warnings = [notice for notice in owner.notices if notice.startswith("WARNING")]
    assert len(warnings) == 3 and "limits" in warnings[0] and default in warnings[1]
    assert contents(owner, TABLES) == stored and all(stored.values())
    assert opened(db, default) == set() and opened(db, named) == {("coord_steps", "INSERT")}
    assert definitions(db) == definitions(make_db())

    assert not owner.one("SELECT coord_try_migrate_guard()")
    with raises("55P03"):
        owner.run("SELECT coord_lock('report', 1, session => true)")
    assert app.row("SELECT coord_once('seed'), coord_once('next') AS next") == (False, True)
    assert check(app, token) and check(app, permit) and acquire(app, "a", id=2) > permit
    app.run("COMMIT")
    assert app.one("SELECT coord_migrate_release()") and not owner.one(DUE)
    waiting.result(PATIENCE)
    assert replica.one("SELECT coord_migrate_release()")

    owner.run("UPDATE coord_policy SET timeout_ms = 20, max_waiters = NULL")
    copy = make_db(f"OWNER {role}", extension=False)
    db.server.run("psql", "-Xv", "ON_ERROR_STOP=1", dbname=copy.name,
                  input=db.server.run("pg_dump", dbname=db.name))
    assert copy.admin.all("TABLE coord_policy") == [("report", 20, None, 60000, 1000)]


def test_renewals_go_on_while_the_upgrade_waits_for_a_checked_transaction(old):
    db, role, _ = old
    owner, worker = db.connect(role), db.connect()
    token = acquire(worker, "a")
    worker.run("BEGIN")
    assert check(worker, token)

    owner.run("SET lock_timeout = 10")
    with raises("55P03"):
        owner.run(SCRIPT)
    owner.run("RESET lock_timeout")
    upgrade = owner.start(SCRIPT)
    wait_until(lambda: db.admin.one("SELECT pg_blocking_pids(%s)", owner.pid))
    assert renew(db.admin, token) and not upgrade.done()
    worker.run("COMMIT")
    upgrade.result(PATIENCE)
    assert owner.one("SHOW lock_timeout") == "0"


@pytest.mark.parametrize("limit", ["max_waiters", "max_hold_ms", "log_hold_ms"])
def test_a_limit_that_it_cannot_keep_is_refused(db, limit):
    db.admin.run("INSERT INTO coord_policy VALUES ('kept', 5)")
    for write in [f"INSERT INTO coord_policy (scope, {limit}) VALUES ('s', 1)",
                  f"UPDATE coord_policy SET {limit} = 1"]:
        with raises("0A000") as error:
            db.admin.run(write)
        assert limit in error.value.diag.message_primary
