"""What a permit costs beside a lock: when it is free, and when many wait for it."""

import contextlib
import statistics
import time
from functools import partial

from cluster import Cluster
from cost import microseconds_per_lock
from measure import Result, connect, cpu_seconds, interleave
from waiting import NOW

CALLS = 30_000
HANDOFFS = 1000
IDLE_SECONDS = 5
PERMIT = ("coord_semaphore_acquire('handoff', 1, 1, -1, true)",
          "coord_semaphore_release('handoff', 1)")
LOCK = ("coord_lock('handoff', 2, -1, session => true)", "coord_unlock('handoff', 2)")


def free_permit(server):
    for permits, taken in ((4, 0), (1024, 1000)):
        with connect(server) as holder, connect(server) as conn:
            call = f"coord_semaphore_acquire('export', {permits}, {permits}"
            holder.execute(f"SELECT {call}, session => true) FROM generate_series(1, {taken})")
            ours, lock = interleave("free permit", 21, *(
                partial(microseconds_per_lock, conn, call, CALLS)
                for call in (f"{call})", f"coord_lock('export', {permits + 1})")))
        yield Result(f"A free permit, with {taken:,} of {permits:,} taken, against a lock", "µs",
                     ours, lock, at_most=1.5)


@contextlib.contextmanager
def queue(conns, take, release):
    """The first connection holds, and the others wait in order. Yields a hand-off's function."""
    conns = list(conns)

    def join(conn):
        conn.pgconn.send_query(f"SELECT {take}, {NOW}".encode())
        while not conns[0].execute(
                "SELECT FROM pg_stat_get_activity(%s) WHERE wait_event_type IN"
                " ('Lock', 'Extension')", [conn.info.backend_pid]).rowcount:
            pass

    def hand_over(rejoin=True):
        """Microseconds from just before the release until the next one's call has returned."""
        last = conns.pop(0)
        released = last.execute(f"SELECT {NOW}, {release}").fetchone()[0]
        granted = int(conns[0].pgconn.get_result().get_value(0, 1))
        conns[0].pgconn.get_result()
        if rejoin:
            join(last)
            conns.append(last)
        return granted - released

    conns[0].execute(f"SELECT {take}")
    for conn in conns[1:]:
        join(conn)
    yield hand_over
    while len(conns) > 1:
        hand_over(rejoin=False)
    conns[0].execute(f"SELECT {release}")


def median_handoff(conns, calls):
    with queue(conns, *calls) as hand_over:
        return statistics.median(hand_over() for _ in range(HANDOFFS))


def idle_percent(conns, calls):
    """Of one core, for all waiters together."""
    with queue(conns, *calls):
        time.sleep(1.5)  # Each has its first deadlock check.
        before = cpu_seconds(conns[1:])
        time.sleep(IDLE_SECONDS)
        return (cpu_seconds(conns[1:]) - before) / IDLE_SECONDS * 100


def permit_handoff(server):
    with Cluster(server.installation, {"max_connections": 220}) as roomy, \
            contextlib.ExitStack() as stack:
        conns = [stack.enter_context(connect(roomy)) for _ in range(201)]
        conns[0].execute("CREATE EXTENSION dbcoord")
        for waiters in (20, 200):
            ours, lock = interleave(f"{waiters} waiters", 5, *(
                partial(median_handoff, conns[:waiters + 1], calls) for calls in (PERMIT, LOCK)))
            yield Result(f"Hand-off of a permit, p50, with {waiters} waiters, against a lock", "µs",
                         ours, lock, at_most=3)
        yield Result("CPU of 200 idle waiters for a permit, against a lock", "% of a core",
                     *([idle_percent(conns, calls)] for calls in (PERMIT, LOCK)))
