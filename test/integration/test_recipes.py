"""The programs of examples/recipes."""

import http.client
import shutil
import sys

import pytest

from harness import PATIENCE, background, wait_until
from programs import guard_waiters, indexes, old_snapshot, record_ddl, stalled_build

pytestmark = pytest.mark.server(tcp=True)

# A trigger function that stops its caller while the test holds the advisory lock 1.
# It polls, so that no lock timeout applies.
GATE = """CREATE FUNCTION gate() RETURNS {} LANGUAGE plpgsql AS $$
    BEGIN
        WHILE NOT pg_try_advisory_xact_lock_shared(1) LOOP PERFORM pg_sleep(0.02); END LOOP;
        {}
    END $$"""


def at_gate(db):
    return db.admin.all("SELECT pid FROM pg_stat_activity"
                        " WHERE wait_event = 'PgSleep' AND datname = current_database()")


def port_of(program):
    return int(program.line().removeprefix("listening on "))


def request(port, method, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    try:
        connection.request(method, path)
        return connection.getresponse()
    finally:
        connection.close()


class TestIngest:
    @pytest.fixture
    def old(self, db, start, examples, tmp_path):
        """A running replica of the release that had only the first migration."""
        record_ddl(db)
        shutil.copy(examples / "recipes" / "ingest-migrations" / "001_events.sql", tmp_path)
        old = start("recipes", ["node", "ingest.mjs", tmp_path])
        assert old.ask("event") == "1"
        return old

    def test_ingest_goes_on_beside_a_blocked_migration(self, db, start, old):
        report = old_snapshot(db)
        report.run("SELECT FROM events")
        new = start("recipes", ["node", "ingest.mjs", "ingest-migrations"])

        def retries():
            return db.admin.all("SELECT FROM coord_events WHERE %s = ANY (blocked_by)", report.pid)
        wait_until(retries)
        assert [int(old.ask("event")) for _ in range(50)] == list(range(2, 52))
        assert db.admin.all("SELECT step FROM coord_steps") == [("001_events.sql",)]

        snapshot = old_snapshot(db)
        report.run("COMMIT")
        stalled_build(db, snapshot)
        assert old.ask("event") == "52"
        snapshot.run("COMMIT")

        assert new.ask("event") == "53"
        assert indexes(db, "events_received_at") == {"events_received_at": True}
        assert db.admin.all("SELECT DISTINCT statement_timeout FROM ddl") == [("0",)]

    def test_connection_returns_to_the_pool_with_its_timeout(self, db, old):
        migrated_on = db.admin.one("SELECT pid FROM pg_stat_activity"
                                   " WHERE starts_with(query, 'INSERT INTO events')")
        db.admin.run("ALTER TABLE events ADD pid int DEFAULT pg_backend_pid(),"
                     " ADD timeout text DEFAULT current_setting('statement_timeout')")
        assert db.admin.row("SELECT pid, timeout FROM events WHERE id = %s",
                            int(old.ask("event"))) == (migrated_on, "1min")
        assert db.admin.all("SELECT FROM coord_locks") == []

    def test_failed_migration_reports_its_error(self, db, start):
        db.admin.run("CREATE TABLE events ()")
        replica = start("recipes", ["node", "ingest.mjs", "ingest-migrations"])
        assert replica.status() == 1
        assert 'relation "events" already exists' in replica.log()
        assert db.admin.all("SELECT FROM coord_steps") == []


@pytest.mark.both_editions
class TestBoot:
    COMMAND_TIMEOUT = 2

    @pytest.fixture
    def boot(self, start):
        def boot(**variables):
            return start("recipes", [sys.executable, "boot.py"], PORT="0", **variables)
        return boot

    def assert_booted(self, db, replicas):
        assert [replica.line() for replica in replicas] == ["booted"] * len(replicas)
        assert db.admin.all("SELECT * FROM plans ORDER BY name") == [("free", 1), ("team", 20)]
        assert indexes(db, "plans_name") == {"plans_name": True}
        assert db.admin.all("SELECT FROM coord_locks") == []

    def test_replicas_outwait_the_command_timeout_and_seed_once(self, db, boot):
        db.admin.run("SELECT coord_migrate_guard()")
        snapshot = old_snapshot(db)
        replicas = [boot(COMMAND_TIMEOUT=str(self.COMMAND_TIMEOUT)) for _ in range(4)]
        ports = [port_of(replica) for replica in replicas]
        db.admin.run("SELECT coord_migrate_release()")

        stalled_build(db, snapshot, seconds=self.COMMAND_TIMEOUT + 0.1)
        assert {request(port, "GET", "/").status for port in ports} == {503}
        snapshot.run("COMMIT")

        self.assert_booted(db, replicas)
        assert {request(port, "GET", "/").status for port in ports} == {200}

    def stop_in_first_step(self, db, boot):
        db.admin.run(GATE.format("event_trigger", ""))
        db.admin.run("CREATE EVENT TRIGGER gate ON ddl_command_end EXECUTE FUNCTION gate()")
        db.admin.run("SELECT pg_advisory_lock(1)")
        replica = boot()
        [backend] = wait_until(lambda: at_gate(db))
        return replica, backend

    def test_crashed_replica_does_not_wedge_the_next(self, db, boot):
        first, backend = self.stop_in_first_step(db, boot)
        second = boot()
        port_of(second)
        wait_until(lambda: len(at_gate(db)) == 2 if db.differs("Order") else guard_waiters(db))
        first.kill()
        db.wait_gone(backend)
        db.admin.run("SELECT pg_advisory_unlock(1)")
        self.assert_booted(db, [second])

    def test_failed_step_reports_its_own_error(self, db, boot):
        db.admin.run("CREATE TABLE plans ()")
        replica = boot()
        assert replica.status() == 1
        assert replica.log().endswith('DuplicateTableError: relation "plans" already exists\n')
        assert db.admin.all("SELECT FROM coord_steps") == []

    def test_failed_release_does_not_hide_the_error(self, db, boot):
        replica, backend = self.stop_in_first_step(db, boot)
        db.admin.run("SELECT pg_terminate_backend(%s)", backend.pid)
        assert replica.status() == 1
        assert "in once" in replica.log()
        assert "coord_migrate_release" not in replica.log()


@pytest.mark.both_editions
class TestGateway:
    LEGACY_KEY = 7421

    @pytest.fixture
    def gateway(self, db, start):
        """Start a replica, and return a function that sends it a change."""
        db.admin.run("CREATE TABLE settings (path text, body text)")
        if db.differs("Legacy keys"):
            db.admin.run("INSERT INTO coord_exclusive_keys VALUES (%s)", self.LEGACY_KEY)
        db.admin.run(GATE.format("trigger", "RETURN NEW;"))
        db.admin.run("CREATE TRIGGER gate BEFORE INSERT ON settings"
                     " FOR EACH ROW EXECUTE FUNCTION gate()")

        def gateway(bound_ms=PATIENCE * 1000, **variables):
            port = port_of(start("recipes", ["node", "gateway.mjs"],
                                 PORT="0", BOUND_MS=str(bound_ms), **variables))
            return lambda path: background(request, port, "PUT", path)
        return gateway

    def waiting(self, db):
        return db.admin.all("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")

    def test_changes_exclude_only_those_above_and_below(self, db, gateway):
        one, other = gateway(), gateway()
        paths = ["/", "/a", "/a/1", "/a/2", "/b", "/b/3"]
        for first, second in [(x, y) for x in paths[:3] for y in paths]:
            db.admin.run("SELECT pg_advisory_lock(1)")
            responses = [one(first)]
            wait_until(lambda: at_gate(db))
            responses.append(other(second))
            wait_until(lambda: len(at_gate(db)) == 2 or self.waiting(db))
            nested = first.startswith(second) or second.startswith(first)
            assert bool(self.waiting(db)) == nested, (first, second)
            db.admin.run("SELECT pg_advisory_unlock(1)")
            assert [response.result().status for response in responses] == [204, 204]

    def test_old_and_new_replicas_take_turns_behind_a_pooler(self, db, gateway, pgbouncer):
        url = f"postgresql:///{db.name}?{'&'.join(pgbouncer.split())}"
        put, old = gateway(DATABASE_URL=url), db.connect()
        for path in ["/", "/a", "/a/1"]:
            old.run("SELECT pg_advisory_lock(%s)", self.LEGACY_KEY)
            db.admin.run("SELECT pg_advisory_lock(1)")
            response = put(path)
            wait_until(lambda: self.waiting(db))
            old.run("SELECT pg_advisory_unlock(%s)", self.LEGACY_KEY)

            wait_until(lambda: at_gate(db))
            assert old.one("SELECT pg_try_advisory_xact_lock(%s)", self.LEGACY_KEY) is False
            db.admin.run("SELECT pg_advisory_unlock(1)")
            assert response.result().status == 204
        assert db.admin.one("SELECT count(*) FROM settings") == 3

    def test_timeout_is_a_retryable_status(self, db, gateway):
        put = gateway(bound_ms=500)
        db.admin.run("SELECT pg_advisory_lock(%s)", self.LEGACY_KEY)
        # More than the pool has connections.
        responses = [future.result() for future in [put(f"/a/{n}") for n in range(15)]]
        assert {(each.status, each.headers["Retry-After"]) for each in responses} == {(503, "1")}
        assert db.differs("Absent") or db.admin.one(
            "SELECT timeouts FROM coord_stats WHERE scope = 'sandbox'") > 0

        db.admin.run("SELECT pg_advisory_unlock(%s)", self.LEGACY_KEY)
        wait_until(lambda: put("/a/1").result().status == 204)
        assert db.admin.all("SELECT path FROM settings") == [("/a/1",)]

    def test_other_errors_are_not_retryable(self, db, gateway):
        put = gateway()
        db.admin.run("SELECT pg_advisory_lock(1)")
        response = put("/a")
        db.admin.run("SELECT pg_terminate_backend(%s)", wait_until(lambda: at_gate(db))[0].pid)
        assert response.result().status == 500
        db.admin.run("SELECT pg_advisory_unlock(1)")
        assert put("/a").result().status == 204
