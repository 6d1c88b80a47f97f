"""Online DDL on two million rows, under steady reads and writes."""

import contextlib
import random
import time
from functools import partial

import psycopg

from ddl import repeating
from measure import Result, connect, interleave, seconds

ROWS = 2_000_000
LIMIT = 100  # ms
BATCH = 100

# The plain statement, its online form by hand, and what undoes either.
ALTER = "ALTER TABLE big "
VALIDATE = ALTER + "VALIDATE CONSTRAINT c"
ONLINE = {
    "index": ("CREATE INDEX i ON big (n)", ["CREATE INDEX CONCURRENTLY i ON big (n)"],
              "DROP INDEX i"),
    "index after a lock": (ALTER + "ADD m int; CREATE INDEX i ON big (n)",
                           [ALTER + "ADD m int", "CREATE INDEX CONCURRENTLY i ON big (n)"],
                           ALTER + "DROP m; DROP INDEX i"),
    "unique key": (ALTER + "ADD CONSTRAINT c UNIQUE (n, id)",
                   ["CREATE UNIQUE INDEX CONCURRENTLY c ON big (n, id)",
                    ALTER + "ADD CONSTRAINT c UNIQUE USING INDEX c"], ALTER + "DROP CONSTRAINT c"),
    "NOT NULL": (ALTER + "ALTER n SET NOT NULL",
                 [ALTER + "ADD CONSTRAINT c CHECK (n IS NOT NULL) NOT VALID", VALIDATE,
                  ALTER + "ALTER n SET NOT NULL", ALTER + "DROP CONSTRAINT c"],
                 ALTER + "ALTER n DROP NOT NULL"),
    **{kind: (ALTER + f"ADD CONSTRAINT c {clause}",
              [ALTER + f"ADD CONSTRAINT c {clause} NOT VALID", VALIDATE],
              ALTER + "DROP CONSTRAINT c")
       for kind, clause in [("check", "CHECK (n >= 0)"),
                            ("foreign key", "FOREIGN KEY (parent) REFERENCES parent")]}}

FOR_THE_LIMIT = {
    "type change": "ALTER TABLE big ALTER n TYPE bigint",
    "volatile default": "ALTER TABLE big ADD m float DEFAULT random()",
    "generated column": "ALTER TABLE big ADD m int GENERATED ALWAYS AS (n + 1) STORED",
    "UPDATE after a table lock": "ALTER TABLE big ADD m int; UPDATE big SET m = n"}


def create(server):
    with connect(server) as conn:
        conn.execute(f"""DROP TABLE IF EXISTS big, parent;
            CREATE TABLE parent AS SELECT generate_series(0, 999) AS id;
            CREATE TABLE big WITH (autovacuum_enabled = off) AS
                SELECT id, hashint4(id) & 16777215 AS n, id % 1000 AS parent, md5(id::text) AS note
                FROM generate_series(1, {ROWS}) id;
            ALTER TABLE parent ADD PRIMARY KEY (id); ALTER TABLE big ADD PRIMARY KEY (id)""")
        conn.execute("VACUUM ANALYZE parent, big")
        conn.execute("CHECKPOINT")


def read_and_write(conn):
    conn.execute(random.choice(["SELECT note FROM big WHERE id = %s",
                                "UPDATE big SET note = md5(note) WHERE id = %s"]),
                 [random.randint(1, ROWS)])


def under_traffic(server, online, work):
    """The seconds that work(conn) takes under the guard, and the worst stall in ms."""
    with connect(server) as conn, repeating(server, read_and_write, threads=2) as times:
        conn.execute(f"SET dbcoord.online_ddl = '{online}'; SELECT coord_migrate_guard()")
        times.clear()
        started = time.perf_counter()
        work(conn)
        took, count = time.perf_counter() - started, len(times)
        while len(times) < count + 10:
            time.sleep(0.01)
    return took, max(times)


def running(*statements):
    return lambda conn: [conn.execute(statement) for statement in statements]


def column(rounds, number):
    return [figures[number] for figures in rounds]


def online_ddl(server):
    def run(online, statements, undo):
        figures = under_traffic(server, online, running(*statements))
        with connect(server) as conn:
            assert conn.execute("SELECT FROM coord_ddl_jobs").fetchall() == []
            conn.execute(undo)
        return figures

    create(server)
    for kind, (plain, by_hand, undo) in ONLINE.items():
        ours, hand, stalled = interleave(
            f"online: {kind}", 5,
            partial(run, "auto", [plain, "SELECT coord_migrate_release()"], undo),
            partial(run, "off", by_hand, undo), partial(run, "off", [plain], undo))
        yield Result(f"Worst stall, {kind}", "ms", column(ours, 1), at_most=50)
        yield Result(f"Worst stall, {kind}, against the plain statement", "ms",
                     column(ours, 1), column(stalled, 1), headline=kind == "index")
        yield Result(f"Time, {kind}, against the online form by hand", "s",
                     column(ours, 0), column(hand, 0), at_most=1.3)


def partitions(server):
    def run(count):
        def write(conn):
            conn.execute(f"INSERT INTO parts{count} VALUES (%s)", [random.randrange(count)])

        with connect(server) as conn, repeating(server, write, threads=1) as times:
            conn.execute("SELECT coord_migrate_guard(); SET dbcoord.online_ddl_min_size = 0")
            took = seconds(conn, f"CREATE INDEX i ON parts{count} (n)")
            worst = max(times)
        with connect(server) as conn:
            conn.execute("DROP INDEX i")
        return took, worst

    with connect(server) as conn:
        for count in (100, 1000):
            conn.execute(f"CREATE TABLE parts{count} (n int) PARTITION BY LIST (n);" + "".join(
                f"CREATE TABLE parts{count}_{n} PARTITION OF parts{count} FOR VALUES IN ({n});"
                for n in range(count)))
    many, few = interleave("partitions", 3, partial(run, 1000), partial(run, 100))
    yield Result("Time, index on 1,000 partitions, against 100", "s", column(many, 0),
                 column(few, 0), at_most=13)
    yield Result("Worst stall, index on 1,000 partitions", "ms", column(many, 1), at_most=50)


def limit(server):
    def prepare(conn):
        """Under another search_path it is another migration, which does not fail at once."""
        conn.execute(f"SET dbcoord.ddl_max_stall = {LIMIT};"
                     f" SET search_path = public, s{conn.info.backend_pid}")

    def rolled_back(statement, conn):
        prepare(conn)
        with contextlib.suppress(psycopg.errors.ObjectInUse):
            conn.execute(f"BEGIN; {statement}")
        conn.execute("ROLLBACK")

    def idle(conn):
        prepare(conn)
        conn.execute("BEGIN; LOCK big")
        time.sleep(4 * LIMIT / 1000)
        conn.close()

    def stall(online, work):
        return under_traffic(server, online, work)[1]

    create(server)
    for kind, statement in FOR_THE_LIMIT.items():
        work = partial(rolled_back, statement)
        [ours] = interleave(f"limit: {kind}", 5, partial(stall, "limit", work))
        yield Result(f"Worst stall at a limit of {LIMIT} ms, {kind}", "ms", ours,
                     at_most=1.2 * LIMIT)
    yield Result(f"Worst stall at a limit of {LIMIT} ms, idle in transaction", "ms",
                 *interleave("limit: idle", 5, partial(stall, "limit", idle)), at_most=2 * LIMIT)


def backfill(server):
    def run(statement):
        create(server)
        return under_traffic(server, "off", running(statement))

    ours, one = interleave(
        "backfill", 3, partial(run, f"CALL coord_backfill('big', 'n = -id', 'true', {BATCH})"),
        partial(run, "UPDATE big SET n = -id"))
    yield Result(f"Worst stall, backfill in batches of {BATCH} ms", "ms", column(ours, 1),
                 at_most=2 * BATCH)
    yield Result("The same, against one UPDATE", "ms", column(ours, 1), column(one, 1))
    yield Result("Time of the backfill, against one UPDATE", "s", column(ours, 0), column(one, 0),
                 at_most=1.5)


def watching(server):
    """Many short rounds, since the difference is far below the noise of one."""
    rewrite = "BEGIN; ALTER TABLE quiet ALTER n TYPE bigint; ROLLBACK"
    with connect(server) as watched, connect(server) as plain:
        plain.execute("CREATE UNLOGGED TABLE quiet AS SELECT generate_series(1, 200000) AS n")
        watched.execute("SET dbcoord.online_ddl = 'limit'; SELECT coord_migrate_guard()")
        ours, theirs = interleave("watching", 200, *(
            partial(seconds, conn, rewrite) for conn in (watched, plain)))
    yield Result("A rewrite with nobody waiting, watched, against no guard", "s", ours, theirs,
                 at_most=1.02)
