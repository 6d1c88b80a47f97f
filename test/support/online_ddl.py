"""What the tests of online DDL share."""

import contextlib
import re

from guards import GUARD, RELEASE
from harness import wait_until

# Comparisons by gated_ops and calls of gated() wait while somebody holds the gate.
GATE = "SELECT pg_advisory_lock(1)"
INDEX = "CREATE INDEX later ON orders (day gated_ops)"
CHECK = "ALTER TABLE orders ADD CONSTRAINT later CHECK (gated(day) > 0)"
KEY = "ALTER TABLE orders ADD CONSTRAINT later FOREIGN KEY (customer) REFERENCES customers"
BLOCK = "LOCK spare IN SHARE MODE"  # What follows this in its transaction cannot go ahead.
FINISH = "CALL coord_ddl_finish()"
WRITE = "LOCK orders IN ROW EXCLUSIVE MODE"
REMOVALS = ["DELETE FROM coord_ddl_job_store", "TRUNCATE coord_ddl_job_store"]
NO_WORKERS = {"max_worker_processes": 0}

GATES = """
    CREATE FUNCTION gated(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS 'BEGIN
        PERFORM pg_advisory_lock_shared(1), pg_advisory_unlock_shared(1); RETURN n; END';
    CREATE FUNCTION gated_order(a int, b int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN btint4cmp(public.gated(a), b); END';
    CREATE OPERATOR CLASS gated_ops FOR TYPE int USING btree AS OPERATOR 1 <, OPERATOR 2 <=,
        OPERATOR 3 =, OPERATOR 4 >=, OPERATOR 5 >, FUNCTION 1 gated_order(int, int)"""
TABLES = """
    CREATE TABLE spare ();
    CREATE TABLE customers (id int PRIMARY KEY);
    INSERT INTO customers VALUES (1);
    CREATE TABLE orders (id serial PRIMARY KEY, day int, customer int DEFAULT 1, note text);
    INSERT INTO orders (day) SELECT generate_series(1, 200);
    CREATE TABLE events (day int) PARTITION BY RANGE (day);
    CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (50);
    CREATE TABLE late PARTITION OF events FOR VALUES FROM (50) TO (100);
    INSERT INTO events SELECT generate_series(0, 99)"""

# No index takes this, and its words must show to nobody who may not read the table.
TOO_LONG = ("INSERT INTO orders (note)"
            " SELECT string_agg(md5(n::text), '') FROM generate_series(1, 200) n")

UNFINISHED = """
    SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE NOT (indisvalid AND indisready) OR relname ~ '^dbcoord_'
    UNION ALL SELECT conname FROM pg_constraint WHERE NOT convalidated ORDER BY 1"""
LOCKS = """
    SELECT l.* FROM pg_locks l JOIN pg_database d ON d.oid IN (database, objid)
    WHERE datname = current_database() AND pid IS DISTINCT FROM pg_backend_pid()"""


def create_tables(db, user="postgres"):
    db.admin.run(f"GRANT CREATE ON SCHEMA public TO {user}; {GATES}")
    db.connect(user).run(TABLES)
    return db


def migrator(db, user="postgres", **options):
    """A connection that holds the guard, and takes every table for a big one."""
    session = db.connect(user, **options)
    session.run(GUARD)
    session.run("SET dbcoord.online_ddl_min_size = 0")
    return session


def hold_jobs(db):
    """Keep all workers from the jobs of today's tables, until the returned session is closed."""
    session = db.connect()
    session.run("SELECT pg_advisory_lock(coord_key('dbcoord.lane', oid::bigint)) FROM pg_class"
                " WHERE oid >= 16384 AND relkind IN ('r', 'p', 'm') AND relname !~ '^coord_'")
    return session


def queue(db, *statements, user="postgres"):
    """Commit a migration whose indexes go behind, and hold up its jobs until `resume`."""
    db.holding = getattr(db, "holding", None) or hold_jobs(db)
    session = migrator(db, user)
    for statement in statements:
        session.run(statement if "FOREIGN KEY" in statement else f"{BLOCK}; {statement}")
    wait_until(lambda: not workers(db))
    return session


def resume(db):
    db.holding.run("SELECT pg_advisory_unlock_all()")
    db.holding.close()
    db.holding = None


def restart(db):
    """Resume, and take a guard so that a worker begins on the jobs.

    A guard leaves them to any worker that it sees, but one that found them held is leaving.
    """
    before = jobs(db, "name, attempts")
    resume(db)
    with contextlib.closing(db.connect()) as session:
        wait_until(lambda: session.run("SELECT coord_migrate_guard('start'),"
                                       " coord_migrate_release('start')")
                   and jobs(db, "name, attempts") != before)


def boot(db, user="postgres", form=GUARD):
    """Take and release the guard, as a replica with nothing to migrate. Returns its notices."""
    session = db.connect(user)
    session.run(form)
    session.run(RELEASE)
    return session.notices


def jobs(db, columns="name, state"):
    return db.admin.all(f"SELECT {columns} FROM coord_ddl_jobs ORDER BY queued_at, 1")


def unfinished(db):
    return [name for [name] in db.admin.all(UNFINISHED)]


def workers(db):
    return [pid for [pid] in db.admin.all(
        "SELECT pid FROM pg_stat_activity"
        " WHERE backend_type = 'dbcoord job' AND datname = current_database()")]


def wait_behind(db, session):
    """Wait until a job waits for that connection, and return the pid that runs it."""
    return wait_until(lambda: db.admin.one(
        "SELECT max(pid) FROM coord_ddl_jobs WHERE %s = ANY (blocked_by)", session.pid))


def wait_idle(db):
    """Wait until no worker is left, and nobody has a lock in the database."""
    wait_until(lambda: not workers(db) and not db.admin.all(LOCKS))


def wait_failed(db):
    """Wait until one job is left, which has failed. Returns its error."""
    wait_until(lambda: [job.state for job in jobs(db)] == ["failed"] and not workers(db))
    return db.admin.one("SELECT error FROM coord_ddl_jobs")


def check_indexes(db):
    db.admin.run("""
        CREATE EXTENSION IF NOT EXISTS amcheck SCHEMA public;
        SELECT public.bt_index_parent_check(c.oid, heapallindexed => true)
        FROM pg_class c JOIN pg_am a ON a.oid = relam
        WHERE relkind = 'i' AND amname = 'btree' AND c.oid >= 16384 AND relname !~ '^coord_'""")


def assert_done(db, *names):
    """No job is left, and besides primary keys there are just these objects, valid and sound."""
    assert jobs(db) == [], jobs(db, "name, error")
    assert unfinished(db) == [], unfinished(db)
    found = {name for [name] in db.admin.all("""
        SELECT name FROM (
            SELECT relname, indrelid FROM pg_index JOIN pg_class c ON c.oid = indexrelid
            WHERE NOT indisprimary
            UNION SELECT conname, conrelid FROM pg_constraint WHERE contype IN ('c', 'f')
        ) AS objects (name, relid) WHERE relid >= 16384 AND relid::regclass::text !~ '^coord_'""")}
    assert found == set(names), found
    check_indexes(db)


def wait_done(db, *names):
    wait_until(lambda: db.admin.one(
        "SELECT count(*) = 0 OR count(error) > 0 AS over FROM coord_ddl_jobs"))
    assert_done(db, *names)


def schema(db, name="public"):
    """A dump does not tell whether a partitioned index is valid, or list an invalid index."""
    dump = db.server.run("pg_dump", "--schema-only", f"--schema={name}", dbname=db.name)
    return re.sub(r"(?m)^\\(un)?restrict.*", "", dump).splitlines(), unfinished(db)


# Where stopped_at can hold the build of INDEX. Work ahead has no first writers to wait for.
PHASES = ["first writers", "build", "second writers", "validation"]


@contextlib.contextmanager
def stopped_at(db, phase, start):
    """Hold the build of INDEX in a phase, and yield its pid. "build" also holds CHECK.

    start() must set the work going. From the build on, rows change behind its back.
    """
    gate, writer = db.connect(), db.connect()
    first = writer if phase == "first writers" else gate
    first.run(f"BEGIN; {WRITE}" if first is writer else GATE)
    start()
    pid = wait_behind(db, first)
    if PHASES.index(phase) > 1:
        db.admin.run("UPDATE orders SET day = day + 1000 WHERE id % 10 = 0")
        writer.run("BEGIN; INSERT INTO orders (day) VALUES (777)")
        gate.run("SELECT pg_advisory_unlock(1)")
        wait_behind(db, writer)
    if phase == "validation":
        gate.run(GATE)
        writer.run("COMMIT")
        wait_behind(db, gate)
    try:
        yield pid
    finally:
        gate.close()
        writer.close()


@contextlib.contextmanager
def running(db, statement=INDEX, phase="build", user="postgres"):
    """Queue a job, and hold its worker as stopped_at does. Its migration has disconnected."""
    migration = queue(db, statement, user=user)
    migration.close()
    db.wait_gone(migration)
    with stopped_at(db, phase, lambda: restart(db)) as pid:
        yield pid


def restore(source, target, role="postgres", form="plain", *, directory):
    """Dump and restore as that role, stopping at the first error."""
    run, dump = source.server.run, directory / "dump"
    run("pg_dump", f"--format={form}", "--no-sync", "-f", dump, dbname=source.name, role=role)
    if form == "plain":
        run("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", dump, dbname=target.name, role=role)
    else:
        run("pg_restore", "--exit-on-error", "--jobs=2", "-d", target.name, dump, role=role)
    return target
