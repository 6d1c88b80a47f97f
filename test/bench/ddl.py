"""What ALTER TABLE does to steady inserts, paced and under plain lock_timeout = 3s."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psycopg

from measure import Result, connect, interleave

ALTER = "ALTER TABLE ingest ALTER value SET DEFAULT 1"


@contextlib.contextmanager
def repeating(server, work, threads=1):
    """Run work(conn) over and over. Yields the list of how many ms each run took."""
    stop, times = threading.Event(), []

    def repeat():
        with connect(server) as conn:
            conn.execute("SET synchronous_commit = off")
            while not stop.wait(0.002):
                started = time.perf_counter()
                work(conn)
                times.append((time.perf_counter() - started) * 1000)

    with ThreadPoolExecutor(threads) as pool:
        running = [pool.submit(repeat) for _ in range(threads)]
        try:
            while len(times) < 2 * threads:
                time.sleep(0.01)
            yield times
        finally:
            stop.set()
        for future in running:
            future.result()


def insert(conn):
    conn.execute("INSERT INTO ingest VALUES (1)")


def read_slowly(conn):
    conn.execute(f"BEGIN; LOCK ingest IN ACCESS SHARE MODE;"
                 f"SELECT pg_sleep({random.uniform(0.1, 0.3)}); COMMIT")


def alter(server, paced):
    """When it succeeded, or None if it timed out."""
    with connect(server) as conn, contextlib.suppress(psycopg.errors.LockNotAvailable):
        conn.execute("SET lock_timeout = '3s'; SET synchronous_commit = off")
        if paced:
            conn.execute("LOAD 'dbcoord'; SET dbcoord.pace_ddl = on")
        conn.execute(ALTER)
        return time.perf_counter()


@contextlib.contextmanager
def open_transaction(server):
    with connect(server) as blocker:
        blocker.execute("BEGIN; LOCK ingest IN ACCESS SHARE MODE")
        yield blocker


def worst_insert_behind_blocker(server, paced):
    with open_transaction(server), repeating(server, insert) as times:
        assert alter(server, paced) is None
    return max(times)


def delay_after_blocker(server):
    with open_transaction(server) as blocker, ThreadPoolExecutor(1) as pool:
        altering = pool.submit(alter, server, True)
        time.sleep(random.uniform(1, 1.5))
        left = time.perf_counter()
        blocker.execute("COMMIT")
        return (altering.result() - left) * 1000


def among_slow_readers(server):
    with repeating(server, read_slowly, threads=4), repeating(server, insert) as times:
        succeeded = alter(server, True) is not None
    return succeeded, max(times)


def pacing(server):
    with connect(server) as conn:
        conn.execute("CREATE TABLE ingest (value int) WITH (autovacuum_enabled = off)")

    paced, plain = interleave("blocked DDL", 3, *(
        partial(worst_insert_behind_blocker, server, paced) for paced in (True, False)))
    yield Result("Worst insert behind blocked DDL, against plain lock_timeout", "ms", paced, plain,
                 at_most=1 / 50, headline=True)
    yield Result("From the blocker's commit to the DDL's", "ms",
                 *interleave("unblocked DDL", 5, partial(delay_after_blocker, server)))

    [rounds] = interleave("DDL among readers", 10, partial(among_slow_readers, server))
    yield Result("DDL that gets past overlapping 100-300 ms transactions", "of 10",
                 [sum(succeeded for succeeded, _ in rounds)], at_least=10)
    yield Result("Worst insert in those 10 runs", "ms", [max(worst for _, worst in rounds)],
                 at_most=500)
