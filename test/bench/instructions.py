"""Instruction counts from callgrind, which a noisy machine cannot disturb."""

import re
import shutil
import time

from cluster import Cluster, private_directory
from cost import BARE, BOUNDED, DEFINE, IN_FULL, OURS, STOCK, VARIABLES, transaction
from installation import CHECKOUT
from measure import Result, connect, loop, progress
from rivals import ID, LEASE, TABLE, TABLE_LEASE
from scaling import FLAT

COUNT = 1000
KEPT = CHECKOUT / "build" / "callgrind"
SETTINGS = {"autovacuum": "off", "client_min_messages": "error", "log_min_messages": "error"}
SCHEMA = f"""CREATE EXTENSION dbcoord; CREATE ROLE app; {TABLE};
    CREATE TABLE plain (id int PRIMARY KEY); INSERT INTO plain SELECT generate_series(40000, 40099);
    CREATE TABLE last_backend (pid int); INSERT INTO last_backend VALUES (0)"""


def on_connection(work):
    """Each kind of work does count repetitions in a new backend, and returns its pid."""
    def run(server, count):
        with connect(server) as conn:
            work(conn, count)
            return conn.info.backend_pid
    return run


def lookups(first):
    def work(conn, count):
        conn.execute(transaction(first))
        conn.prepare_threshold = 0
        for i in range(count):
            conn.execute("SELECT * FROM plain WHERE id = %s", [40_000 + i % 100])
    return on_connection(work)


def in_loop(call):
    return on_connection(
        lambda conn, count: conn.execute(loop(f"PERFORM {call.format('i + 100000')}", count)))


def session_locks(at_once):
    def work(conn, count):
        for _ in range(max(count // at_once, 1)):
            conn.execute("SELECT count(coord_lock('account', i + 100000, session => true))"
                         f" FROM generate_series(1, {at_once}) i")
            conn.execute("SELECT coord_unlock_all()")
    return on_connection(work)


def by_pgbench(script, protocol="prepared"):
    script = ("\\if :first\nUPDATE last_backend SET pid = pg_backend_pid();\n"
              f"\\set first 0\n\\endif\n{script}")

    def run(server, count):
        server.run("pgbench", "-n", "-M", protocol, "-f", "-", "-t", str(count),
                   "--random-seed=1", "-D", "first=1", *DEFINE, input=script)
        with connect(server) as conn:
            return conn.execute("TABLE last_backend").fetchone()[0]
    return run


def selecting(*calls, protocol="prepared"):
    return by_pgbench(VARIABLES + transaction(", ".join(calls)), protocol)


def with_grant(work):
    """As a role that a grant admits, which each connection finds out once."""
    def run(server, count):
        with connect(server) as conn:
            conn.execute("INSERT INTO coord_grants VALUES ('account', 'app')")
            try:
                return work(server, count)
            finally:
                conn.execute("TRUNCATE coord_grants")
    return run


def as_app(conn, count):
    conn.execute("SET ROLE app")
    conn.execute(loop(f"PERFORM {OURS.format('i + 100000')}", count))


# For each: a short name, what it is, dbcoord's work, the other's, and a target.
COMPARISONS = [
    ("lookup", "A prepared lookup with dbcoord loaded, against not loaded",
     lookups(OURS.format(1)), lookups(1), 1.01),
    ("loop", "Lock and commit in a server-side loop, against a hashed name",
     in_loop(OURS), in_loop(STOCK), None),
    ("grant", "The same in a scope with a grant, against one without",
     with_grant(on_connection(as_app)), on_connection(as_app), 1.01),
    ("wire", "A prepared lock, against a bare key",
     selecting(BOUNDED.format(":id")), selecting(BARE.format(":id")), None),
    ("unprepared", "An unprepared lock, against a bare key",
     *(selecting(call.format(":id"), protocol="simple") for call in (BOUNDED, BARE)), None),
    ("full", "The same with every argument written out",
     *(selecting(call.format(":id"), protocol="simple") for call in (IN_FULL, BARE)), None),
    ("session", "A session lock among 1,000, against 100",
     session_locks(1000), session_locks(100), FLAT),
    ("lease", "Lease acquire and release, against a hand-written table",
     by_pgbench(ID + LEASE), by_pgbench(ID + TABLE_LEASE), None),
]


def instructions(server, profiles, name, work):
    """What one more repetition adds to a backend's count. The last profile is kept."""
    progress(f"callgrind: {name}")
    totals = []
    for count in (1, COUNT, 2 * COUNT):  # The first run pays for what is done once.
        profile = profiles / str(work(server, count))
        while not (found := profile.exists()
                   and re.search(r"^totals: (\d+)\n", profile.read_text(), re.M)):
            time.sleep(0.05)
        totals.append(int(found[1]))
    shutil.copyfile(profile, KEPT / name)
    return (totals[2] - totals[1]) / COUNT


def counted(server):
    KEPT.mkdir(exist_ok=True)
    profiles = private_directory()
    callgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={profiles}/%p"]
    try:
        with Cluster(server.installation, SETTINGS, wrapper=callgrind) as slow:
            with connect(slow) as conn:
                conn.execute(SCHEMA)
            for name, title, ours, theirs, target in COMPARISONS:
                yield Result(title, "instructions", [instructions(slow, profiles, name, ours)],
                             [instructions(slow, profiles, f"{name}-other", theirs)],
                             at_most=target)
    finally:
        shutil.rmtree(profiles)
