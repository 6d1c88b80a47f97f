"""The snippets of examples/drivers, with their real drivers.

A probe in each language (drivers/) has one connection. For each request it binds the
id of the named case in the language's own types, and runs a query under the lock. It answers
with the query's value, or with the error's SQLSTATE and reason.
"""

import subprocess
import sys

import pytest

import programs
from harness import PATIENCE, Database, background, wait_until
from installation import CHECKOUT

pytestmark = pytest.mark.server(tcp=True)

PROBES = CHECKOUT / "test" / "integration" / "drivers"
JDBC = "/usr/share/java/postgresql.jar"
UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
IDS = {"text": ["it's \"é\", {a}\\"], "integer": ["42"], "bigint": [str(-2**63)], "uuid": [UUID],
       "texts": ["a,b", 'c"', "NULL"], "integers": ["1", str(2**40)], "uuids": [UUID], "empty": []}
HELD_KEYS = ("SELECT concat('keys ', string_agg(key::text, ' ' ORDER BY key))"
             " FROM coord.coord_locks WHERE pid = pg_backend_pid()")


@pytest.fixture(scope="module")
def db(server):
    """Shared, so that each probe starts once."""
    db = Database(server, extension=False)
    db.admin.run("CREATE SCHEMA coord; CREATE EXTENSION dbcoord SCHEMA coord;"
                 " SET search_path = public, coord")
    yield db
    db.drop()


@pytest.fixture(scope="module", params=["psycopg", "asyncpg", "node-postgres", "jdbc", "ruby-pg"])
def probe(request, db, examples, tmp_path_factory):
    directory = examples / "drivers"
    if request.param == "jdbc":
        classes = tmp_path_factory.mktemp("classes")
        subprocess.run(["javac", "-encoding", "UTF-8", "-cp", JDBC, "-d", classes,
                        directory / "LockJdbc.java", PROBES / "Probe.java"], check=True)
        command = ["java", "-cp", f"{JDBC}:{classes}", "Probe",
                   f"jdbc:postgresql://127.0.0.1:{db.server.port}/{db.name}"]
    elif request.param == "node-postgres":
        command = ["node", PROBES / "probe.mjs"]
    elif request.param == "ruby-pg":
        command = ["ruby", PROBES / "probe.rb"]
    else:
        command = [sys.executable, "-u", PROBES / "probe.py", request.param]
    with programs.Program(db, command, directory, PYTHONPATH=str(directory)) as program:
        yield lambda scope, case, timeout_ms=-1, query="SELECT 'done'": program.ask(
            f"{scope}\t{case}\t{timeout_ms}\t{query}")


@pytest.fixture
def holder(db):
    """In place of the common one, which does not look in the schema `coord`."""
    holder = db.connect(options="-c search_path=coord")
    holder.run("SELECT coord_lock('account', 42, session => true)")
    yield holder
    holder.close()
    db.wait_gone(holder)


@pytest.fixture(autouse=True)
def fresh_statistics(db):
    db.admin.run("SELECT coord_stats_reset()")


def stats(db):
    return db.admin.row("SELECT * FROM coord_stats WHERE scope = 'account'")


def test_bound_ids_name_the_right_locks(db, probe):
    for case, ids in IDS.items():
        keys = sorted(db.admin.one("SELECT coord_key('thing', %s)", id) for id in ids)
        # Drivers prepare a statement on the server once they have seen it five times.
        for _ in range(7):
            assert probe("thing", case, 0.5, HELD_KEYS) == "keys " + " ".join(map(str, keys)), case
    assert db.admin.all("SELECT FROM coord_locks") == []


def test_null_id_is_an_error(probe):
    assert probe("thing", "null") == "22004 -"


def test_fractional_timeout_is_tried_three_times(db, probe, holder):
    """A timeout cut to a whole 0 would count as busy."""
    assert probe("account", "integer", 0.75) == "55P03 coord_lock_timeout"
    assert (stats(db).timeouts, stats(db).busy) == (3, 0)
    assert probe("account", "text") == "done"


def test_full_queue_is_not_retried(db, probe, holder):
    db.admin.run("INSERT INTO coord_policy (scope, max_waiters) VALUES ('account', 0)")
    answer = probe("account", "integer")
    db.admin.run("DELETE FROM coord_policy")
    assert answer == "55P03 coord_queue_full"
    assert stats(db).rejected == 1


def test_deadlock_is_retried_and_the_work_commits_once(db, probe, holder):
    db.admin.run("""
        DROP TABLE IF EXISTS done;
        CREATE TABLE done ();
        CREATE OR REPLACE FUNCTION work() RETURNS text SET deadlock_timeout = '10ms'
        LANGUAGE sql AS $$
            INSERT INTO done DEFAULT VALUES;
            SELECT pg_advisory_xact_lock(1);
            SELECT coord.coord_lock('account', 42, -1);
            SELECT 'done' $$""")
    holder.run("SET deadlock_timeout = '1h'")

    # The gate lets the holder start its wait first, so that the probe is the victim.
    db.admin.run("SELECT pg_advisory_lock(1)")
    answer = background(probe, "job", "integer", -1, "SELECT work()")
    wait_until(lambda: db.admin.all("SELECT FROM coord_locks WHERE key = 1 AND NOT granted"))
    crossing = holder.start("SELECT coord_lock('job', 42, -1, session => true)")
    db.wait_blocked(holder)
    db.admin.run("SELECT pg_advisory_unlock(1)")
    assert crossing.result(PATIENCE)
    holder.run("SELECT coord_unlock_all()")

    assert answer.result(PATIENCE) == "done"
    assert stats(db).deadlocks == 1
    assert db.admin.one("SELECT count(*) FROM done") == 1


def test_a_stale_snapshot_is_retried(db, probe, holder):
    db.admin.run("DROP TABLE IF EXISTS seats; CREATE TABLE seats ()")
    isolate = "SELECT set_config('default_transaction_isolation', '{}', false)".format
    probe("job", "text", -1, isolate("repeatable read"))
    answer = background(probe, "account", "integer", -1, "SELECT count(*)::text FROM seats")
    wait_until(lambda: db.admin.all("SELECT FROM coord_locks WHERE NOT granted"))
    holder.run("INSERT INTO public.seats DEFAULT VALUES; SELECT coord_unlock_all()")
    assert answer.result(PATIENCE) == "1"
    probe("job", "text", -1, isolate("read committed"))


def test_active_record_snippet_bypasses_the_query_cache(db, examples):
    """Each line has what a plain select_value gives, and then what the snippet gives."""
    db.admin.run("CREATE TABLE balances AS SELECT 1 AS amount")
    with programs.Program(db, ["ruby", PROBES / "query_cache.rb"], examples / "drivers") as ruby:
        assert ruby.line() == "held at the second call: false true"
        assert ruby.line() == "waiting"
        db.admin.run("UPDATE balances SET amount = 2;"
                     " UPDATE coord_lease_store SET expires_at = clock_timestamp()")
        assert ruby.ask("go on") == "read under the lock: 1 2"
        assert ruby.line() == "expired lease renewed: true false"
        assert ruby.status() == 0
