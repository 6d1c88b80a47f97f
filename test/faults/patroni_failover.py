"""A failover by Patroni, under load. `make failover` runs this; `make test` passes it by."""

import contextlib
import os
import signal
import threading
import time

import psycopg
import pytest

import online_ddl
from harness import PATIENCE, Database, Session, background, wait_until
from leasing import ACQUIRE, HOUR, acquire, check, release, renew
from patroni_cluster import SETTINGS, PatroniCluster

WRITERS = 3
# The server notes the order of the turns, since replies can overtake each other.
TAKE_TURN = """
    WITH turn AS (
        INSERT INTO turns (token)
        SELECT token FROM coord_lease_acquire('job', 1, %s, 2000, 200) token WHERE token > 0
        RETURNING token)
    SELECT max(token) FROM turn"""
FENCED_WRITE = "INSERT INTO ledger (token) SELECT %s WHERE coord_lease_check(%s) RETURNING n"
UNCONFIRMED = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


class Load:
    """Writers that take turns at one lease, and remember what the server has confirmed."""

    def __init__(self, db):
        self.db, self.tokens, self.writes = db, [], []
        self.stopping = threading.Event()

    def __enter__(self):
        self.db.admin.run("CREATE TABLE ledger (n bigserial PRIMARY KEY, token bigint);"
                          "CREATE TABLE turns (n bigserial PRIMARY KEY, token bigint)")
        self.writers = [background(self.write, writer) for writer in range(WRITERS)]
        return self

    def __exit__(self, failure, *_):
        self.stopping.set()
        if not failure:
            for writer in self.writers:
                writer.result(PATIENCE)

    def write(self, writer):
        turn = 0
        while not self.stopping.is_set():
            try:
                with contextlib.closing(Session(self.db.dsn())) as session:
                    while not self.stopping.is_set():
                        turn += 1
                        self.take_turn(session, f"{writer}/{turn}")
            except psycopg.OperationalError:  # No primary, or the lease is lost.
                self.stopping.wait(0.1)

    def take_turn(self, session, owner):
        if token := session.one(TAKE_TURN, owner):
            self.tokens.append(token)
            for _ in range(5):
                self.writes.append((session.one(FENCED_WRITE, token, token), token))
                session.run("INSERT INTO orders (day) VALUES (1)")
            release(session, token)

    def wait_for_writes(self, count):
        goal = len(self.writes) + count
        wait_until(lambda: len(self.writes) >= goal)


@pytest.fixture
def patroni(installation):
    with PatroniCluster(installation) as patroni:
        yield patroni


def cut_off_standbys(db, load):
    """Let the load run on until a commit waits, or until enough that did not would be lost."""
    for [sender] in db.admin.all("SELECT pid FROM pg_stat_replication"):
        os.kill(sender, signal.SIGSTOP)
    enough = len(load.writes) + 100
    wait_until(lambda: len(load.writes) > enough or db.admin.all(
        UNCONFIRMED + " AND query_start < now() - interval '500 ms'"))


def test_failover_under_load(patroni, capsys):
    db = online_ddl.create_tables(Database(patroni))
    old = patroni.node_of(db.admin)
    kept = acquire(db.admin, "keeper", id="kept")
    db.admin.run("SELECT coord_lock('account', 42, session => true)")

    with online_ddl.running(db), Load(db) as load:
        load.wait_for_writes(500)
        cut_off_standbys(db, load)
        assert online_ddl.jobs(db) == [("later", "running")]
        crashed = time.monotonic()
        old.crash()
        writes_before, last_token = len(load.writes), max(load.tokens)

        # One reply may have been on its way.
        wait_until(lambda: len(load.writes) > writes_before + 1, PATIENCE + SETTINGS["ttl"])
        outage = time.monotonic() - crashed
        db.admin = db.connect()
        assert patroni.node_of(db.admin) is not old

        online_ddl.boot(db)
        wait_until(lambda: not online_ddl.jobs(db))
        load.wait_for_writes(500)

    online_ddl.wait_done(db, "later")
    ledger = db.admin.all("SELECT n, token FROM ledger ORDER BY n")
    assert set(load.writes) - set(ledger) == set()
    assert [row.token for row in ledger] == sorted(row.token for row in ledger)
    turns = db.admin.one("SELECT array_agg(token ORDER BY n) FROM turns")
    assert turns == sorted(set(turns)) and turns[-1] > last_token
    assert len(load.tokens) == len(set(load.tokens) & set(turns))
    assert acquire(db.admin, "rival", id="kept") is None
    assert check(db.admin, kept) and renew(db.admin, kept)
    assert db.admin.one("SELECT coord_try_lock('account', 42, session => true)")

    # Strict mode: with no standby left, no token is handed out.
    [standby] = set(patroni.nodes) - {old, patroni.node_of(db.admin)}
    standby.crash()
    # Patroni drops a standby's slot when it has given it up.
    wait_until(lambda: not db.admin.all("SELECT FROM pg_replication_slots"),
               PATIENCE + SETTINGS["ttl"])
    alone = db.connect()
    token = alone.start(ACQUIRE, "alone", "a", HOUR, 0)
    wait_until(lambda: (alone.pid,) in db.admin.all(UNCONFIRMED))
    assert not token.done()

    with capsys.disabled():
        print(f"\nWrites stopped for {outage:.1f} s. All {len(load.writes)} confirmed writes"
              f" were kept, and {len(load.tokens)} tokens rose.")
