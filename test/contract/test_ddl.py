"""coord_ddl."""

import pytest

from harness import PATIENCE, raises, wait_until
from pacing import start_blocked, start_queued

pytestmark = pytest.mark.server({"autovacuum_naptime": 1, "deadlock_timeout": 100})

ADD = "SELECT coord_ddl('ALTER TABLE t ADD b int', %s)"


def test_traffic_passes_while_it_waits(db, session):
    reader = db.connect()
    db.admin.run('CREATE SCHEMA "A"; CREATE TABLE "A".t (a int)')
    reader.run('BEGIN; TABLE "A".t')
    session.run("""SET search_path = "A", public; SET lock_timeout = '7s'""")
    for timeout in (0, 50):
        with raises("55P03", "coord_ddl_timeout"):
            session.run(ADD, timeout)

    adding = (start_queued if db.portable else start_blocked)(db, session, ADD % -1)
    for _ in range(20):
        db.admin.run('INSERT INTO "A".t VALUES (1)')
    assert not adding.done()
    reader.run("COMMIT")
    assert adding.result(PATIENCE) is True
    assert session.row("SELECT count(b), current_setting('lock_timeout') FROM t") == (0, "7s")


def test_it_gets_past_autovacuum(db, roles):
    db.admin.run(f"""
        CREATE TABLE t WITH (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1)
            AS SELECT generate_series(1, 300000) AS a;
        ALTER TABLE t OWNER TO {roles[0]}""")
    wait_until(lambda: db.admin.all("SELECT FROM pg_locks WHERE relation = 't'::regclass"))
    assert db.connect(roles[0]).one(ADD, PATIENCE * 1000)


def test_what_it_refuses(session):
    session.run("CREATE TABLE t (a int)")
    for statement, sqlstate in [(None, "22004"), ("", "22023"), ("COMMIT", "0A000"),
                                ("CREATE INDEX CONCURRENTLY ON t (a)", "25001"),
                                ("ALTER TABLE missing ADD b int", "42P01")]:
        with raises(sqlstate):
            session.run("SELECT coord_ddl(%s)", statement)
