"""Logical replication of our tables, between two servers that both have the extension."""

import re

import pytest

from cluster import Cluster
from harness import SETTINGS, Database, raises, wait_until
from installation import PORTABLE
from leasing import ACQUIRE, HOUR, TOKEN_CALLS, acquire, check, live, release, renew
from permits import lease
from stored import ALL_TABLES, DUE, contents

ONCE = "SELECT coord_once(%s) WHERE random() < 1"
STOPS = {"disabled": "ALTER SUBSCRIPTION feed DISABLE", "dropped": "DROP SUBSCRIPTION feed"}


class Pair:
    """A publisher's database and a subscriber's, and a superuser's connection to each."""

    def __init__(self, publisher, subscriber):
        self.publisher, self.subscriber = Database(publisher), Database(subscriber)
        self.source, self.target = self.publisher.admin, self.subscriber.admin
        self.log_start = len(subscriber.log())
        for session in (self.source, self.target):
            session.run("CREATE TABLE marks (n serial PRIMARY KEY)")

    def subscribe(self, tables="ALL TABLES"):
        self.source.run(f"CREATE PUBLICATION feed FOR {tables}")
        self.target.run(f"CREATE SUBSCRIPTION feed CONNECTION '{self.publisher.dsn()}'"
                        f" PUBLICATION feed WITH (slot_name = {self.publisher.name})")
        self.catch_up()

    def disable(self):
        self.target.run(STOPS["disabled"])
        wait_until(lambda: not self.target.all("SELECT FROM pg_stat_subscription WHERE pid > 0"))

    def enable(self):
        self.target.run("ALTER SUBSCRIPTION feed ENABLE")
        self.catch_up()

    def catch_up(self):
        def reached(query, *params):
            log = self.subscriber.server.log()[self.log_start:]
            assert "duplicate key" not in log, log
            return self.target.one(query, *params)

        wait_until(lambda: reached("SELECT every(srsubstate = 'r') FROM pg_subscription_rel"))
        mark = self.source.one("INSERT INTO marks DEFAULT VALUES RETURNING n")
        wait_until(lambda: reached("SELECT count(*) FROM marks WHERE n = %s", mark))


@pytest.fixture(scope="module")
def servers(installation):
    settings = {**SETTINGS, "wal_level": "logical", "wal_retrieve_retry_interval": "20ms",
                "wal_writer_delay": "10ms", "max_replication_slots": 20,
                "max_logical_replication_workers": 12, "max_sync_workers_per_subscription": 10,
                "max_worker_processes": 16, "max_wal_senders": 20}
    with Cluster(installation, settings) as first, Cluster(installation, settings) as second:
        yield first, second


@pytest.fixture
def pair(servers):
    pair = Pair(*servers)
    yield pair
    pair.subscriber.connect().run("DROP SUBSCRIPTION IF EXISTS feed")
    pair.subscriber.drop()
    pair.publisher.drop()
    assert "terminated by signal" not in pair.subscriber.server.log()


def fill(session, number):
    """Write a row of each table. The keys are the same each time, and the rows are not."""
    assert session.one(ONCE, "migration")
    session.run("INSERT INTO coord_policy VALUES ('report', %s)", number)
    session.run("INSERT INTO coord_grants VALUES ('report', 'one'), ('report', 'another')")
    assert acquire(session, f"owner {number}") == 1
    assert lease(session, 1, f"owner {number}") == 2
    assert session.one(DUE)


@pytest.mark.parametrize("phase", ["initial copy", "stream"])
def test_a_replicated_row_replaces_a_local_one(pair, phase):
    for table in ALL_TABLES:  # As test fixtures and restores do.
        pair.target.run(f"""ALTER TABLE {table} DISABLE TRIGGER ALL;
                            ALTER TABLE {table} ENABLE TRIGGER ALL""")
    if phase == "stream":
        pair.subscribe()
        pair.disable()
    fill(pair.target, 10)
    fill(pair.source, 20)
    if phase == "stream":
        pair.enable()
    else:
        pair.subscribe()
    assert contents(pair.target) == contents(pair.source)

    holder = pair.subscriber.connect()
    holder.run("SELECT coord_lock('report', 1, session => true)")
    with raises("55P03") as error:
        pair.target.run("SELECT coord_lock('report', 1, session => true)")
    assert "after 20.0 ms" in error.value.diag.message_primary


def test_the_same_migration_runs_on_the_subscriber_and_then_on_the_publisher(pair):
    pair.subscribe()
    for session in (pair.target, pair.source):
        assert session.one(ONCE, "migration")
    pair.catch_up()
    assert contents(pair.target) == contents(pair.source)
    assert not pair.target.one(ONCE, "migration")


def test_a_replicated_step_counts_as_done(pair):
    assert pair.source.one(ONCE, "copied")
    pair.subscribe()
    assert pair.source.one(ONCE, "streamed")
    pair.catch_up()
    for step in ["copied", "streamed"]:
        assert pair.target.one("SELECT coord_step_done(%s)", step)
        assert not pair.target.one(ONCE, step)

    pair.source.run("DELETE FROM coord_steps")
    pair.catch_up()
    assert pair.target.one(ONCE, "streamed")


def test_a_replicated_period_counts_as_claimed(pair):
    pair.source.run("INSERT INTO coord_schedules VALUES ('report', '2001-01-01')")
    pair.subscribe()
    assert pair.source.one(DUE)
    pair.catch_up()
    assert not pair.target.one(DUE)


def test_a_replicated_step_waits_for_an_open_claim_of_the_subscriber(pair):
    pair.subscribe()
    doer = pair.subscriber.connect()
    doer.run("BEGIN")
    assert doer.one(ONCE, "migration") and pair.source.one(ONCE, "migration")
    wait_until(lambda: pair.target.all(
        "SELECT FROM pg_stat_subscription WHERE %s = ANY (pg_blocking_pids(pid))", doer.pid))
    doer.run("COMMIT")
    pair.catch_up()
    assert contents(pair.target) == contents(pair.source)


def test_a_replicated_lease_is_the_only_live_one_of_its_name(pair):
    local = acquire(pair.target, "local")
    assert release(pair.source, acquire(pair.source, "uses up that token"))
    replicated = acquire(pair.source, "replicated")
    pair.subscribe()
    pair.disable()
    assert check(pair.target, replicated)
    with raises("55000", "coord_lease_lost"):
        check(pair.target, local)


def test_leases_are_refused_while_a_subscription_feeds_them(pair):
    app = pair.subscriber.connect(pair.subscriber.role())
    assert release(app, acquire(app, "before the subscription"))
    token = acquire(pair.source, "a")
    pair.subscribe()
    for query, *params in [(ACQUIRE, 2, "b", HOUR, 0), *((q, token) for q in TOKEN_CALLS.values())]:
        with raises("25006") as error:
            app.run(query, *params)
        assert "subscription" in str(error.value)
    assert live(app) == [("a", token)]
    assert app.one("SELECT coord_lock('job', 1, session => true)")

    pair.disable()
    assert acquire(app, "b", id=2)
    pair.enable()
    with raises("25006"):
        acquire(app, "b", id=3)


def test_a_subscription_to_other_tables_leaves_leases_alone(pair):
    pair.subscribe("TABLE marks, coord_steps, coord_policy")
    token = acquire(pair.target, "a")
    assert check(pair.target, token) and renew(pair.target, token) and release(pair.target, token)


@pytest.mark.parametrize("stop", STOPS)
def test_the_subscriber_takes_over_the_leases_once_it_is_no_longer_fed(pair, stop):
    copied = acquire(pair.source, "a", id="copied")
    pair.subscribe()
    streamed, last = acquire(pair.source, "a", id="streamed"), acquire(pair.source, "a", id="last")
    assert renew(pair.source, streamed) and release(pair.source, last)
    pair.catch_up()
    with raises("25006"):
        check(pair.target, copied)
    pair.subscriber.connect().run(STOPS[stop])

    for id, token in [("copied", copied), ("streamed", streamed)]:
        assert acquire(pair.target, "b", id=id) is None
        assert acquire(pair.target, "a", id=id) == token
        assert check(pair.target, token) and renew(pair.target, token)
        assert release(pair.target, token)
    assert acquire(pair.target, "b", id="last") > last


@pytest.mark.parametrize("tables, warned", [
    ("ALL TABLES", True), ("TABLES IN SCHEMA public", True), ("TABLE other", False)])
@pytest.mark.parametrize("way", ["create", "update"])
def test_installing_beside_a_publication_of_our_tables_warns(make_db, way, tables, warned):
    db = make_db(extension=False)
    if "SCHEMA" in tables and db.server.installation.major < 15:
        pytest.skip("publications of schemas are new in PostgreSQL 15")
    if way == "update":
        db.admin.run("CREATE EXTENSION dbcoord VERSION '1.0'")
    db.admin.run(f"CREATE TABLE other (); CREATE PUBLICATION feed FOR {tables}")

    session = db.connect()
    session.run("CREATE EXTENSION dbcoord" if way == "create" else "ALTER EXTENSION dbcoord UPDATE")
    assert [notice.startswith("WARNING") and "feed" in notice and "ubscriber" in notice
            for notice in session.notices] == [True] * warned, session.notices


def give_subscription(pair, role):
    """Only a superuser's subscription may connect with no password, unless it says so."""
    if pair.subscriber.server.installation.major < 16:
        pytest.skip("only a superuser can make a subscription before PostgreSQL 16")
    pair.target.run(f"""GRANT CREATE ON DATABASE {pair.subscriber.name} TO {role};
                        ALTER TABLE marks OWNER TO {role};
                        ALTER SUBSCRIPTION feed SET (password_required = false);
                        ALTER SUBSCRIPTION feed OWNER TO {role}""")


@pytest.mark.parametrize("way", ["create", "update"])
def test_a_plain_roles_subscription_stops_the_installation_until_it_can_flow(pair, way):
    install = "CREATE EXTENSION dbcoord" if way == "create" else "ALTER EXTENSION dbcoord UPDATE"
    pair.target.run("DROP EXTENSION dbcoord")
    if way == "update":
        pair.target.run("CREATE EXTENSION dbcoord VERSION '1.1'")
    pair.subscribe("TABLE marks")
    give_subscription(pair, pair.subscriber.owner())

    with raises("55000") as error:
        pair.target.run(install)
    pair.target.run(re.search(r"ALTER SUB.*?\)", error.value.diag.message_hint)[0])
    pair.target.run(install)

    fill(pair.target, 10)
    fill(pair.source, 20)
    tables = pair.source.one("SELECT string_agg(tablename, ', ') FROM pg_tables"
                             " WHERE tablename ~ '^coord_(?!ddl_job_errors)'")
    pair.source.run(f"ALTER PUBLICATION feed ADD TABLE {tables}")
    pair.target.run("ALTER SUBSCRIPTION feed REFRESH PUBLICATION")
    pair.catch_up()
    assert pair.source.one(ONCE, "streamed") and renew(pair.source, 1) and release(pair.source, 2)
    pair.source.run("UPDATE coord_policy SET timeout_ms = 30; TRUNCATE coord_grants")
    pair.catch_up()
    assert contents(pair.target) == contents(pair.source) and pair.target.notices[1:] == []


def test_a_subscription_that_cannot_write_our_tables_draws_a_warning(pair):
    pair.subscribe()
    role = pair.subscriber.role()
    give_subscription(pair, role)
    pair.target.run("ALTER SUBSCRIPTION feed SET (run_as_owner = true)")
    assert ["cannot write dbcoord's" in notice for notice in pair.target.notices[1:]] == [True] * 2


def test_the_portable_edition_replicates_and_its_tokens_go_on_rising(pair):
    for session in pair.source, pair.target:
        session.run("DROP EXTENSION dbcoord")
        session.run(PORTABLE.read_text())
    copied = acquire(pair.source, "a", id="copied")
    pair.subscribe()
    last = acquire(pair.source, "a")
    assert renew(pair.source, copied) and release(pair.source, last)
    assert pair.source.one(ONCE, "seed") and pair.source.one(DUE)
    pair.source.run("INSERT INTO coord_policy VALUES ('report', 5)")
    pair.catch_up()
    pair.disable()
    assert check(pair.target, copied) and not pair.target.one(ONCE, "seed")
    assert acquire(pair.target, "b") > last
