"""What must not grow: time with the number of locks, memory with the number of ids."""

import contextlib
import re
from functools import partial
from pathlib import Path

from cost import microseconds_per_lock
from measure import Result, connect, interleave, loop, pgbench, progress, seconds

FLAT = 1.15


@contextlib.contextmanager
def holders(server, connections, locks_each):
    with contextlib.ExitStack() as stack:
        for number in range(connections):
            conn = stack.enter_context(connect(server))
            conn.execute("SELECT coord_lock_many('held', %s::text[], session => true)",
                         [[f"{number}-{i}" for i in range(locks_each)]])
            stack.callback(conn.execute, "SELECT coord_unlock_all()")
        yield


def crowded(server, conn, size):
    with holders(server, size, 10):
        return microseconds_per_lock(
            conn, f"coord_lock('scope' || 1000 + i % {size}, i)", 30_000)


def in_one_transaction(server, locks):
    many = f"PERFORM coord_lock('account', j) FROM generate_series(1, {locks}) j"
    with connect(server) as conn:
        return seconds(conn, loop(many, 100_000 // locks)) / 100_000 * 1e6


def flat_time(server):
    with connect(server) as conn:
        yield Result("100 connections, 1,000 locks and 100 scopes, against a tenth", "µs",
                     *interleave("crowd", 21, *(partial(crowded, server, conn, size)
                                                for size in (100, 10))), at_most=FLAT)
        yield Result("A lock among 1,000 in its transaction, against 100", "µs",
                     *interleave("many", 41, *(partial(in_one_transaction, server, locks)
                                               for locks in (1000, 100))), at_most=FLAT)


def flat_memory(server):
    progress("10 million locks")
    with connect(server) as conn:
        def kilobytes_after(count):
            conn.execute(loop("PERFORM coord_lock('account', i)", count))
            status = Path(f"/proc/{conn.info.backend_pid}/status").read_text()
            return int(re.search(r"RssAnon:\s*(\d+)", status)[1])

        before = kilobytes_after(10_000)
        yield Result("Backend memory after 10 million ids, against after 10,000", "kB",
                     [kilobytes_after(10_000_000)], [before], at_most=1.01)


def views(server):
    for locks in (500, 5000):
        with holders(server, 10, locks // 10):
            yield Result(f"Reading coord_locks at {locks:,} locks, against pg_locks", "ms",
                         *interleave("views", 9, *(
                             lambda view=view: 1000 / pgbench(server, f"SELECT * FROM {view}")
                             for view in ("coord_locks", "pg_locks"))), at_most=3)
