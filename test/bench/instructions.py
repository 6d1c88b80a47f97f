"""Instruction counts from callgrind, which a noisy machine cannot disturb."""

import re
import shutil
import time

from cluster import Cluster, private_directory
from cost import OURS, STOCK
from measure import Result, connect, loop, progress

COUNT = 2000


def instructions(server, profiles, work):
    """What one more repetition adds to the count of a backend that does work(conn, count)."""
    totals = []
    for count in (1, COUNT, 2 * COUNT):  # The first run pays for what is done once.
        with connect(server) as conn:
            profile = profiles / str(conn.info.backend_pid)
            work(conn, count)
        while not (found := profile.exists()
                   and re.search(r"^totals: (\d+)\n", profile.read_text(), re.M)):
            time.sleep(0.05)
        totals.append(int(found[1]))
    return (totals[2] - totals[1]) / COUNT


def lookups(first):
    def work(conn, count):
        conn.execute(first)
        conn.prepare_threshold = 0
        for i in range(count):
            conn.execute("SELECT * FROM plain WHERE id = %s", [40_000 + i % 100])
    return work


def locks(call):
    return lambda conn, count: conn.execute(loop(f"PERFORM {call.format('i + 100000')}", count))


def counted(server):
    progress("callgrind")
    profiles = private_directory()
    callgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={profiles}/%p"]
    try:
        with Cluster(server.installation, {"autovacuum": "off"}, wrapper=callgrind) as slow:
            with connect(slow) as conn:
                conn.execute("CREATE EXTENSION dbcoord; CREATE TABLE plain (id int PRIMARY KEY);"
                             "INSERT INTO plain SELECT generate_series(40000, 40099)")
            yield Result("A prepared lookup with dbcoord loaded, beside without", "instructions",
                         *([instructions(slow, profiles, lookups(f"SELECT {first}"))]
                           for first in (OURS.format(1), 1)), at_most=1.01)
            yield Result("Lock and commit in a server-side loop, beside stock", "instructions",
                         *([instructions(slow, profiles, locks(call))] for call in (OURS, STOCK)))
    finally:
        shutil.rmtree(profiles)
