"""What all benchmarks share: interleaved rounds, pgbench and results."""

import contextlib
import os
import re
import statistics
import sys
import time
from dataclasses import dataclass

import psycopg


@dataclass
class Result:
    """Each round's figure for dbcoord and, if there is one, for what it is compared with."""

    name: str
    unit: str
    ours: list
    theirs: list = None
    at_most: float = None  # Targets: for ours/theirs, or for ours if it stands alone.
    at_least: float = None

    @property
    def scores(self):
        if self.theirs is None:
            return self.ours
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs)]

    @property
    def score(self):
        return statistics.median(self.scores)

    @property
    def met(self):
        if self.at_most is not None:
            return self.score <= self.at_most
        return None if self.at_least is None else self.score >= self.at_least


def progress(text):
    print(f"\r{text:<70}", end="" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)


def interleave(name, rounds, *contenders):
    """Call each contender once a round, in alternating order. Returns a list for each."""
    figures = [[] for _ in contenders]
    for number in range(rounds):
        if sys.stderr.isatty() or number == 0:
            progress(f"{name}: round {number + 1} of {rounds}")
        turns = list(zip(contenders, figures))
        for contender, own in reversed(turns) if number % 2 else turns:
            own.append(contender())
    return figures


@contextlib.contextmanager
def one_core(server):
    """New clients and backends share a core, so that no time goes on waking another."""
    cores = os.sched_getaffinity(0)
    for pid in (0, server.process.pid):
        os.sched_setaffinity(pid, {min(cores)})
    try:
        yield
    finally:
        for pid in (0, server.process.pid):
            os.sched_setaffinity(pid, cores)


def connect(server, **options):
    return psycopg.connect(server.dsn(), autocommit=True, prepare_threshold=None, **options)


def seconds(conn, query):
    started = time.perf_counter()
    conn.execute(query)
    return time.perf_counter() - started


def loop(statement, count):
    """A block that runs a statement and commits, for i from 1 to count."""
    return f"DO $$ BEGIN FOR i IN 1..{count} LOOP {statement}; COMMIT; END LOOP; END $$"


def pgbench(server, script, clients=1, duration=1, args=()):
    """Transactions a second, with prepared statements."""
    output = server.run("pgbench", "-n", "-M", "prepared", "-f", "-", "-T", str(duration),
                        "-c", str(clients), "-j", str(min(clients, 2)), *args, input=script)
    return float(re.search(r"^tps = ([\d.]+)", output, re.M)[1])


def percentile(values, percent):
    return sorted(values)[(len(values) * percent + 99) // 100 - 1]
