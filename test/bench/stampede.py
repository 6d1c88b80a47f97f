"""What must not cost more than the work: crowds of waiters, and long runs."""

import contextlib
import re
from functools import partial
from pathlib import Path

from cluster import Cluster
from measure import Result, connect, cpu_seconds, interleave, loop, seconds
from rivals import TABLE
from semaphores import idle_percent, median_handoff

SETTINGS = {"max_connections": 420, "max_locks_per_transaction": 1024, "autovacuum": "off",
            "client_min_messages": "error"}
GUARD = ("coord_migrate_guard()", "coord_migrate_release()")
LEASE = ("set_config('my.token', coord_lease_acquire('job', 1, pg_backend_pid()::text,"
         " 3600000, -1)::text, false) IS NULL",
         "coord_lease_release(current_setting('my.token')::bigint)")


@contextlib.contextmanager
def crowd(server, size):
    """Connections to a new server that has room for them."""
    with Cluster(server.installation, SETTINGS) as roomy, contextlib.ExitStack() as stack:
        conns = [stack.enter_context(connect(roomy)) for _ in range(size)]
        conns[0].execute("CREATE EXTENSION dbcoord")
        yield conns


def time_out_together(conns, query):
    """Microseconds of CPU for each waiter."""
    before = cpu_seconds(conns)
    for conn in conns:
        conn.pgconn.send_query(query.encode())
    for conn in conns:
        assert conn.pgconn.get_result().error_field(ord("C")) == b"55P03"
        conn.pgconn.get_result()
    return (cpu_seconds(conns) - before) / len(conns) * 1e6


def timeouts(server):
    with crowd(server, 401) as (holder, *conns):
        holder.execute("SELECT coord_lock('hot', 1, session => true), pg_advisory_lock(1)")
        for conn in conns:
            conn.execute("SET lock_timeout = 400")
        yield Result("400 waiters time out together, CPU of each, against stock", "µs", *interleave(
            "timeouts", 9, *(partial(time_out_together, conns, f"SELECT {call}") for call in (
                "coord_lock('hot', 1, 400)", "pg_advisory_xact_lock(1)"))), at_most=2)


def waiters(server):
    with crowd(server, 201) as conns:
        yield Result("200 idle guard waiters", "% of a core", [idle_percent(conns, GUARD)],
                     at_most=2)
        for conn in conns:
            conn.execute("SET dbcoord.step_aside = off")
        yield Result("The same, if they cannot step aside", "% of a core",
                     [idle_percent(conns, GUARD)], at_most=2)
        yield Result("Lease hand-off with 200 waiters, against 20", "µs", *interleave(
            "lease hand-off", 3, *(partial(median_handoff, conns[:size + 1], LEASE)
                                   for size in (200, 20))), at_most=1.5)


def renewals(server):
    def renew(conn, reader, acquire, statement):
        conn.execute("TRUNCATE coord_lease_store, leases")
        [token] = conn.execute(acquire).fetchone()
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        took = seconds(conn, loop(statement.format(token), 8640))
        reader.execute("COMMIT")
        return took * 1e3

    with crowd(server, 2) as conns:
        conns[0].execute(TABLE)
        yield Result("8,640 renewals under an old snapshot, against a plain UPDATE", "ms",
                     *interleave("renewals", 5, partial(
                         renew, *conns, "SELECT coord_lease_acquire('job', 1, 'me', 30000)",
                         "PERFORM coord_lease_renew({}, 30000)"), partial(
                         renew, *conns, "INSERT INTO leases VALUES ('job') RETURNING token",
                         "UPDATE leases SET expires_at = clock_timestamp() + '30 s'"
                         " WHERE name = 'job' AND token = {}")), at_most=1.5)


def many_leases(server):
    with crowd(server, 2) as (loader, conn):
        def peak_kilobytes():
            """The open cursor keeps what the call has allocated."""
            conn.execute("BEGIN; DECLARE c CURSOR FOR SELECT coord_metrics(); FETCH c")
            status = Path(f"/proc/{conn.info.backend_pid}/status").read_text()
            conn.execute("COMMIT")
            return int(re.search(r"RssAnon:\s*(\d+)", status)[1])

        conn.execute("SET max_parallel_workers_per_gather = 0")
        before = peak_kilobytes()
        loader.execute("""
            INSERT INTO coord_lease_store SELECT n, 'scope' || n % 10, n, 'me', 'postgres', now(),
                now() + '1 day' FROM generate_series(1, 1000000) n""")
        loader.execute("VACUUM ANALYZE coord_lease_store")
        yield Result("Memory of coord_metrics() with a million leases, against none", "kB",
                     [peak_kilobytes()], [before], at_most=1.2)
        yield Result("Its time, against a GROUP BY", "ms", *interleave("metrics", 5, *(
            lambda query=query: seconds(conn, query) * 1e3 for query in (
                "SELECT coord_metrics()", "SELECT scope, count(*), min(acquired_at)"
                " FROM coord_lease_store WHERE expires_at > now() GROUP BY scope"))), at_most=1)


def long_migrations(server):
    def each(statement, count):
        return (f"DO $$ BEGIN FOR i IN 1..{count} LOOP EXECUTE format('{statement}', i);"
                " END LOOP; END $$")

    def migrate(conn, guarded, first, timed):
        conn.execute("BEGIN")
        conn.execute("SELECT coord_migrate_guard(session => false)" if guarded else "SELECT")
        conn.execute(first)
        took = seconds(conn, timed)
        conn.execute("ROLLBACK")
        conn.execute("VACUUM pg_class, pg_attribute, pg_type, pg_depend")
        return took * 1e3

    with crowd(server, 1) as [conn]:
        conn.execute("CREATE TABLE log (n int); CREATE TABLE p (n int) PARTITION BY LIST (n)")
        conn.execute(each("CREATE TABLE p%1$s PARTITION OF p FOR VALUES IN (%1$s)", 2000))
        for name, *work in [
                ("4,000 CREATE TABLE in one transaction", "SELECT",
                 each("CREATE TABLE t%s (n int)", 4000)),
                ("20,000 INSERT after altering 2,000 partitions", "ALTER TABLE p ADD m int",
                 each("INSERT INTO log VALUES (%s)", 20_000))]:
            yield Result(f"{name}, against no guard", "ms", *interleave(name, 5, *(
                partial(migrate, conn, guarded, *work) for guarded in (True, False))), at_most=1.2)


def many_holds(server):
    def stock_pair(conn):
        """Not counting the commit, at which the server itself goes through every lock."""
        conn.execute("BEGIN")
        took = seconds(conn, "DO $$ BEGIN FOR i IN 1..1000 LOOP PERFORM pg_advisory_lock(1);"
                             " PERFORM pg_advisory_unlock(1); END LOOP; END $$")
        conn.execute("COMMIT")
        return took * 1e3

    with crowd(server, 2) as conns:
        for conn, holds in zip(conns, (100_000, 1000)):
            conn.execute(f"SELECT count(coord_lock('s{holds}', n, session => true))"
                         f" FROM generate_series(1, {holds}) n")
        yield Result("A stock lock and unlock among 100,000 session holds, against 1,000", "µs",
                     *interleave("holds", 3, *(partial(stock_pair, conn) for conn in conns)),
                     at_most=2)
