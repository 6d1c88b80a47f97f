"""What the tests of locks share: keys, and the server's own account of who holds what."""

import hashlib

from harness import raises

MODES = {"ExclusiveLock": "exclusive", "ShareLock": "shared",
         "RowExclusiveLock": "intent exclusive", "RowShareLock": "intent shared"}

# A call for each kind of wait, to be given its timeout_ms. obstruct() makes them wait.
WAITS = {
    "lock": "SELECT coord_lock('s', 1, {}) WHERE random() < 1",
    "guard": "SELECT coord_migrate_guard(timeout_ms => {})",
    "step": "SELECT coord_once('seed', {}) WHERE random() < 1",
    "lease": "SELECT coord_lease_acquire('job', 'committed', 'b', 3600000, {})",
    "lease's writer": "SELECT coord_lease_acquire('job', 'open', 'b', 3600000, {})",
}


def obstruct(db):
    """A session that has what each of WAITS asks for, and an open transaction."""
    session = db.connect()
    session.run("SELECT coord_migrate_guard(),"
                " coord_lease_acquire('job', 'committed', 'a', 3600000)")
    session.run("""BEGIN; SELECT coord_lock('s', 1), coord_once('seed'),
                                 coord_lease_acquire('job', 'open', 'a', 3600000)""")
    return session


def key(name):
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big", signed=True)


def pg_locks(db):
    """The database's advisory locks, as a set of (pid, key, mode, granted)."""
    rows = {(pid, lock_key, MODES[mode], granted) for pid, lock_key, mode, granted in db.admin.all(
        """SELECT pid, classid::bigint << 32 | objid::bigint AS key, mode, granted
           FROM pg_locks JOIN pg_database d ON d.oid = database
           WHERE locktype = 'advisory' AND datname = current_database()""")}
    return folded(rows) if db.portable else rows


def folded(rows):
    """The portable edition's locks as the extension would have them. A stray helper stays."""
    result, helpers = set(), set()
    for pid, lock_key, mode, granted in rows:
        tags = {tag: (pid, lock_key & -2048 ^ tag << 32) for tag in range(1, 7)}
        flagged = {name for tag, name in [(1, "shared"), (2, "intent exclusive")]
                   if (*tags[tag], "shared", True) in rows}
        modes = (flagged or {"intent shared"}) if mode == "shared" else {mode}
        result |= {(pid, lock_key, name, granted) for name in modes}
        if lock_key & 2047:
            helpers.update(tags.values())
    return {row for row in result if row[:2] not in helpers or row[2] == "exclusive"}


def held(db, session):
    """The (key, mode) pairs that pg_locks shows as granted to a session."""
    return {(lock_key, mode) for pid, lock_key, mode, granted in pg_locks(db)
            if pid == session.pid and granted}


def shown(db):
    """coord_locks as {(name, mode): holds}, once checked against pg_locks and coord_stats."""
    rows = db.admin.all("SELECT * FROM coord_locks WHERE datname = current_database()")
    assert {(row.pid, row.key, row.mode, row.granted) for row in rows} == pg_locks(db)

    named = [row for row in rows if row.scope and row.granted]
    holds = {}
    for row in named:
        name = f"{row.scope}:{row.id}"
        assert row.key == (int(row.id) if row.scope == "dbcoord.legacy" else key(name))
        holds[name, row.mode] = holds.get((name, row.mode), 0) + row.hold_count

    assert db.admin.one("""SELECT COALESCE(sum(holding), 0) AS holding FROM coord_stats
                           WHERE datname = current_database()""") == sum(
        row.mode in ("shared", "exclusive") for row in named)
    return holds


def refusal(session, call):
    with raises("55P03", "coord_lock_timeout") as error:
        session.run(f"SELECT {call}")
    return error.value.diag


def roots(db):
    return dict(db.admin.all(
        "SELECT pid, waiters FROM coord_blockers WHERE datname = current_database()"))


def blocked(db, query):
    session = db.connect()
    session.start(query)
    db.wait_blocked(session)
    return session


def workers(session, query):
    """Run a query, and count the parallel workers that it used."""
    def count(node):
        return node.get("Workers Launched", 0) + sum(map(count, node.get("Plans", [])))

    return count(session.one(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}")[0]["Plan"])
