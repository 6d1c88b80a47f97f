"""How promptly a wait ends, by a grant or by its deadline."""

from measure import Result, connect, interleave, percentile, progress

OURS = ("coord_lock('handoff', 1, 10000, session => true)", "coord_unlock('handoff', 1)")
STOCK = ("pg_advisory_lock(1)", "pg_advisory_unlock(1)")
NOW = "(extract(epoch FROM clock_timestamp()) * 1e6)::bigint"


def one_handoff(holder, waiter, lock, unlock):
    """Microseconds from just before the release until the waiter's call has returned."""
    holder.execute(f"SELECT {lock}")
    waiter.pgconn.send_query(f"SELECT {lock}, {NOW}".encode())
    asleep = ("SELECT FROM pg_stat_get_activity(%s) WHERE wait_event_type = 'Lock'",
              [waiter.info.backend_pid])
    while not holder.execute(*asleep).rowcount:
        pass
    released = holder.execute(f"SELECT {NOW}, {unlock}").fetchone()[0]
    granted = int(waiter.pgconn.get_result().get_value(0, 1))
    waiter.pgconn.get_result()
    waiter.execute(f"SELECT {unlock}")
    return granted - released


def handoff(server):
    with connect(server) as holder, connect(server) as waiter:
        ours, stock = interleave("hand-off", 9, *(
            lambda calls=calls: [one_handoff(holder, waiter, *calls) for _ in range(500)]
            for calls in (OURS, STOCK)))
    for percent in (50, 99):
        yield Result(f"Hand-off to the next waiter, p{percent}, against stock", "µs",
                     *([percentile(times, percent) for times in side] for side in (ours, stock)),
                     at_most=1.5)


def overshoot(server):
    progress("deadline")
    with connect(server) as holder, connect(server) as waiter:
        holder.execute(f"SELECT {OURS[0]}")
        calls = [waiter.execute(f"SELECT {NOW}, coord_try_lock('handoff', 1, 50), {NOW}").fetchone()
                 for _ in range(500)]
    late = [(ended - started) / 1000 - 50 for started, _, ended in calls]
    yield Result("Overshoot of a 50 ms deadline, p99", "ms", [percentile(late, 99)], at_most=2)
