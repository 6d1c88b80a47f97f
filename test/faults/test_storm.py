"""Contended updates under locks, permits, guards and leases, and online DDL,
while backends are mistreated.

The work is in storm.sql. STORM_OPERATIONS sets how much of it there is. STORM_SEED
fixes the choices of work and of faults, though not the scheduler's.
"""

import contextlib
import itertools
import math
import os
import random
import re
import signal
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import psycopg
import pytest

from harness import Database, Session, background, wait_until
from model import CONFLICTS

OPERATIONS = int(os.environ.get("STORM_OPERATIONS", 8000))
SEED = int(os.environ.get("STORM_SEED", 1))
ROUNDS = max(2, math.ceil(OPERATIONS / 25_000))  # Every other one has a crash.
WORKERS = 6
FAULTS = {signal.SIGINT: 7, signal.SIGTERM: 1, signal.SIGSTOP: 2}  # with their weights
CANCELLED, DEADLOCK = "57014", "40P01"


def is_disconnection(error):
    return (isinstance(error, psycopg.OperationalError)
            and error.sqlstate in (None, "57P01", "57P02", "57P03"))


def connect(db):
    """Wait out a crash recovery."""
    def attempt():
        with contextlib.suppress(psycopg.OperationalError):
            return Session(db.dsn(), options="-c client_min_messages=error")
    return wait_until(attempt)


@contextlib.contextmanager
def backend(server, pid):
    """Yield a function that signals this backend, and no process that inherits its pid."""
    with contextlib.ExitStack() as stack:
        try:
            handle = os.pidfd_open(pid)
            stack.callback(os.close, handle)
            ours = f"\nPPid:\t{server.process.pid}\n" in Path(f"/proc/{pid}/status").read_text()
        except (ProcessLookupError, FileNotFoundError):
            ours = False

        def send(signum):
            with contextlib.suppress(ProcessLookupError):
                if ours:
                    signal.pidfd_send_signal(handle, signum)
                return ours
        yield send


class Worker:
    """A client that cleans up after errors, and reconnects, as an application would."""

    def __init__(self, db, seed):
        self.db = db
        self.random = random.Random(seed)
        self.session = connect(db)
        self.errors = Counter()

    def work(self, goal):
        while True:
            try:
                self.session.run("SELECT coord_unlock_all(), coord_migrate_release('storm')")
                self.session.run("CALL check_empty_handed()")
                self.session.run("CALL work(%s, %s)", goal, self.random.random())
                return
            except psycopg.Error as error:
                self.recover(error)

    def recover(self, error):
        if is_disconnection(error):
            self.errors["disconnected"] += 1
            self.session.close()
            self.session = connect(self.db)
            return
        if error.sqlstate not in (CANCELLED, DEADLOCK):
            raise error
        self.errors[error.sqlstate] += 1

        # The call that failed was this worker's only one that could leave a lock.
        if "while waiting for lock" in (error.diag.context or ""):
            try:
                self.session.run("CALL check_empty_handed()")
            except psycopg.Error as error:
                self.recover(error)


class Storm:
    def __init__(self, server):
        self.server = server
        self.db = Database(server)
        self.db.admin.run("CREATE EXTENSION amcheck")
        self.db.admin.run(Path(__file__).with_name("storm.sql").read_text())
        self.random = random.Random(SEED)
        self.workers = [Worker(self.db, self.random.random()) for _ in range(WORKERS)]
        self.totals = Counter()
        self.killed = []

    def victim(self):
        jobs = self.db.admin.all(
            "SELECT pid FROM pg_stat_activity WHERE backend_type = 'dbcoord job'")
        return backend(self.server, self.random.choice(
            [*(worker.session.pid for worker in self.workers), *(row.pid for row in jobs)]))

    def mistreat(self):
        [signum] = self.random.choices(list(FAULTS), list(FAULTS.values()))
        with self.victim() as send:
            self.totals[signum.name] += bool(send(signum))
            if signum == signal.SIGSTOP:
                time.sleep(self.random.uniform(0, 0.02))
                send(signal.SIGCONT)

    def crash(self):
        """Kill a backend outright, and wait until the server has recovered."""
        pid = self.random.choice(self.workers).session.pid
        with backend(self.server, pid) as send:
            restarts = self.server.log().count("ready to accept connections")
            if not send(signal.SIGKILL):
                return False

        # One that was already exiting causes no crash. The postmaster has logged
        # which it was by the time that it accepts the next connection.
        wait_until(lambda: not Path(f"/proc/{pid}").exists())
        connect(self.db).close()
        if f"(PID {pid}) was terminated by signal" not in self.server.log():
            return False
        self.killed.append(pid)
        assert self.server.log().count("ready to accept connections") > restarts
        self.db.admin.close()
        self.db.admin = connect(self.db)
        return True

    def watch(self, calm):
        """The views must make sense at any moment."""
        session = connect(self.db)
        while not calm.wait(0.02):
            try:
                holders = defaultdict(list)
                for row in session.all("SELECT * FROM coord_locks WHERE granted"):
                    assert row.scope is not None or self.db.differs("Views"), row
                    holders[row.key].append(row)
                assert session.one("SELECT count(*) FROM coord_leases") <= 1
                session.run("TABLE coord_blockers")
                if not self.db.differs("Views"):
                    for rows in holders.values():
                        for a, b in itertools.combinations(rows, 2):
                            assert a.pid == b.pid or a.mode not in CONFLICTS[b.mode], rows
                    for row in session.all("SELECT * FROM coord_stats"):
                        assert row.holding >= 0 and 0 <= row.waiting <= WORKERS, row
                    session.run("SELECT coord_metrics(); TABLE coord_events; TABLE coord_hot_locks")
                self.totals["looks"] += 1
            except psycopg.Error as error:
                assert is_disconnection(error), error
                session.close()
                session = connect(self.db)
        session.close()

    def errors(self):
        return sum((worker.errors for worker in self.workers), Counter())

    def rage(self, operations, crash):
        """One round, which leaves the workers connected and idle."""
        if not self.db.differs("Absent"):
            self.db.admin.run("SELECT coord_stats_reset()")
        self.db.admin.run("""
            ALTER SEQUENCE operations RESTART;
            ALTER SEQUENCE saw_acquired RESTART; ALTER SEQUENCE saw_busy RESTART;
            ALTER SEQUENCE saw_timeouts RESTART""")
        crash_at = self.random.uniform(0.2, 0.6) * operations
        calm = threading.Event()
        watcher = background(self.watch, calm)
        working = [background(worker.work, operations) for worker in self.workers]
        try:
            done, deadline = 0, math.inf
            while not any(future.done() for future in [watcher, *working]):
                time.sleep(self.random.uniform(0, 0.02))
                self.mistreat()
                if (now := self.count("operations")) != done:
                    done, deadline = now, time.monotonic() + 60
                assert time.monotonic() < deadline, "all workers are stuck"
                if crash and done >= crash_at:
                    crash = not self.crash()
            for future in sorted(working, key=lambda future: not future.done()):
                future.result(60)
        finally:
            calm.set()
        watcher.result(60)

        # A signal may have found its worker idle, or not have been served yet.
        for worker in self.workers:
            worker.work(0)

    def count(self, sequence):
        return self.db.admin.one("SELECT coalesce(pg_sequence_last_value(%s), 0)", sequence)

    def check_online_ddl(self):
        """What was asked for is there and valid, and nothing else is."""
        admin = self.db.admin
        admin.run("CALL coord_ddl_finish()")
        assert admin.all("""
            SELECT indexrelid::regclass::text, indisvalid FROM pg_index
            WHERE indrelid = 'shelf'::regclass
            UNION ALL SELECT conname, convalidated FROM pg_constraint
            WHERE conrelid = 'shelf'::regclass ORDER BY 1
            """) == admin.all("SELECT name, true FROM wanted ORDER BY 1")
        admin.run("SELECT bt_index_parent_check(name::regclass, true) FROM wanted"
                  " WHERE name LIKE 'index%'")
        self.totals["jobs"] += admin.one(
            "SELECT count(*) FROM coord_events WHERE detail LIKE '%is finished'")
        wait_until(lambda: not admin.all(
            "SELECT FROM pg_stat_activity WHERE backend_type = 'dbcoord job'"))

    def check_at_rest(self):
        admin = self.db.admin
        if not self.db.differs("Absent"):
            self.check_online_ddl()
        for row in admin.all("SELECT * FROM counters"):
            assert row.naive == row.atomic > 0
        wait_until(lambda: admin.one(
            "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'")
            == WORKERS + 1)
        assert admin.all("SELECT * FROM pg_locks WHERE locktype = 'advisory'") == []
        assert admin.all("SELECT * FROM coord_locks") == []
        assert admin.all("SELECT * FROM coord_blockers") == []

    def check_statistics(self):
        admin = self.db.admin
        assert admin.one("SELECT lock_budget_used FROM coord_stats_info") == 0
        for row in admin.all("SELECT * FROM coord_stats"):
            assert (row.holding, row.waiting, row.rejected) == (0, 0, 0), row
            assert row.waits == row.contended + row.timeouts + row.deadlocks + row.errors, row
            # A lease's locks are taken twice over, and a table's are not ours to time.
            if not row.scope.startswith(("dbcoord.lease", "dbcoord.ddl")):
                assert row.holds == row.acquired, row
            histogram = dict(admin.all(
                "SELECT kind, max(count) FROM coord_histogram WHERE scope = %s GROUP BY 1",
                row.scope))
            assert (histogram.get("wait", 0), histogram.get("hold", 0)) == (row.waits, row.holds)

    def check_counts(self, errors):
        """An interrupted worker can miss the result of one call, for two locks at most."""
        stats = self.db.admin.row("SELECT * FROM coord_stats WHERE scope = 'account'")
        unseen = [getattr(stats, name) - self.count(f"saw_{name}")
                  for name in ("acquired", "busy", "timeouts")]
        interruptions = errors[CANCELLED] + errors["disconnected"]
        assert min(unseen) >= 0 and sum(unseen) + 2 * stats.errors <= 2 * interruptions
        assert stats.contended > 0

        # A cancel that comes with a deadlock's error can take its place.
        deadlocks = self.db.admin.one("SELECT sum(deadlocks) FROM coord_stats")
        assert errors[DEADLOCK] <= deadlocks <= errors[DEADLOCK] + interruptions

    def check_log(self):
        log = re.sub(r'"dbcoord job" \(PID \d+\) exited with exit code 1', "", self.server.log())
        deaths = re.findall(r"\(PID (\d+)\) (?:was terminated by|exited with) (.*)", log)
        assert deaths == [(str(pid), "signal 9: Killed") for pid in self.killed]
        # A statement whose worker is killed is done on the spot, and says so. A job
        # whose worker is cancelled is paused, and the next guard says so.
        expected = (r'WARNING: +(migration guard "storm"|this statement read all of .*shelf'
                    r'|the job of .*shelf" is paused).*')
        assert re.findall(r"(?:PANIC|TRAP|WARNING):.*", re.sub(expected, "", log)) == []


@pytest.mark.both_editions
@pytest.mark.timeout(0 if "STORM_OPERATIONS" in os.environ else 600)
def test_storm(make_server):
    storm = Storm(make_server({"deadlock_timeout": "20ms", "log_min_error_statement": "panic",
                               "log_error_verbosity": "terse"}))
    operations = math.ceil(OPERATIONS / ROUNDS)
    for number in range(ROUNDS):
        before = storm.errors()
        crash = number % 2 == 0
        storm.rage(operations, crash)
        storm.check_at_rest()
        if not storm.db.differs("Absent"):
            storm.check_statistics()
            if not crash:  # which resets the statistics, and makes sequences skip
                storm.check_counts(storm.errors() - before)
        storm.check_log()
        print(f"{(number + 1) * operations} operations,",
              storm.db.admin.one("SELECT sum(atomic) FROM counters"), "committed updates,",
              len(storm.killed), "crashes,", dict(storm.totals), dict(storm.errors()), flush=True)

    assert storm.killed and storm.errors()[CANCELLED] and storm.totals["looks"]
    assert storm.totals["jobs"] or storm.db.differs("Absent")
