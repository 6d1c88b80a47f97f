"""Who excludes whom: keys, hierarchies, legacy keys, poolers and standbys."""

import itertools
import random

import pytest

from harness import Database, Session, background, raises, wait_until
from locking import held, key, pg_locks, workers

GLOBAL = ("global:fleet",)
PATHS = [GLOBAL, (*GLOBAL, "workspace:1"), (*GLOBAL, "workspace:2"),
         (*GLOBAL, "workspace:1", "sandbox:a"), (*GLOBAL, "workspace:1", "sandbox:b"),
         (*GLOBAL, "workspace:2", "sandbox:c")]
CALLS = list(itertools.product(PATHS, ["exclusive", "shared"]))


def try_lock(session, path, mode, for_session):
    return session.one("SELECT coord_try_lock(%s, %s, 0, %s, %s, %s)",
                       *path[-1].split(":"), mode, for_session, list(path[:-1]))


@pytest.mark.parametrize("for_session", [
    False, pytest.param(True, marks=pytest.mark.native("Session locks"))])
def test_every_pair_in_a_hierarchy(db, for_session):
    """Two calls conflict if one's lock is, or contains, the other's, and one is exclusive."""
    first, second = db.connect(), db.connect()
    for path, mode in CALLS:
        first.run("BEGIN")
        assert try_lock(first, path, mode, for_session)
        for other_path, other_mode in CALLS:
            overlap = all(a == b for a, b in zip(path, other_path))
            conflict = overlap and "exclusive" in (mode, other_mode)
            second.run("BEGIN")
            granted = try_lock(second, other_path, other_mode, for_session)
            assert granted != conflict, (path, mode, other_path, other_mode)
            assert len(held(db, second)) == (len(other_path) if granted else 0)
            second.run("ROLLBACK; SELECT coord_unlock_all()")
        first.run("ROLLBACK; SELECT coord_unlock_all()")
    assert pg_locks(db) == set()


@pytest.mark.parametrize("stock_key, call", [
    ("77", "'account', 1, legacy_key => 77"),
    ("-5, -6", "'account', 1, legacy_key => -6, legacy_class => -5"),
    (key("account:1"), "'account', 1"),
    (key("bank:b"), "'account', 1, within => '{bank:b}'"),
    (key("account:1"), f"'account', 1, legacy_key => {key('account:1')}"),
])
def test_stock_locks_and_ours_exclude_each_other(db, stock_key, call):
    old, new = db.connect(), db.connect()
    for (stock_mode, suffix), mode in itertools.product(
            [("exclusive", ""), ("shared", "_shared")], ["exclusive", "shared"]):
        take_old = old, f"SELECT pg_try_advisory_xact_lock{suffix}({stock_key})"
        take_new = new, f"SELECT coord_try_lock({call}, mode => '{mode}') WHERE random() < 1"
        for (first, take), (second, ask) in itertools.permutations([take_old, take_new]):
            first.run("BEGIN")
            assert first.one(take)
            apart = "within" in call and db.differs("Stock shared locks")
            assert second.one(ask) == (stock_mode == "shared" and (mode == "shared" or apart))
            first.run("COMMIT")


def test_new_replicas_share_a_legacy_key_and_an_old_one_waits_for_them_all(db):
    old, *replicas = db.connect(), db.connect(), db.connect()
    if db.differs("Legacy keys"):
        db.admin.run("INSERT INTO coord_exclusive_keys VALUES (77)")
    for number, replica in enumerate(replicas):
        replica.run("BEGIN")
        assert replica.one("SELECT coord_lock('account', %s, 0, legacy_key => 77)", number)
    assert old.one("SELECT pg_try_advisory_xact_lock(0, 77)")  # The other form is another key.

    waiting = old.start("SELECT pg_advisory_xact_lock(77)")
    db.wait_blocked(old)
    replicas[0].run("COMMIT")
    assert db.admin.one("SELECT pg_blocking_pids(%s)", old.pid) == [replicas[1].pid]
    replicas[1].run("COMMIT")
    waiting.result()


@pytest.mark.parametrize("encoding, alphabet", [
    ("UTF8", "az:09 'éßÿ日本😀"), ("LATIN1", "az:09 'éßÿ"), ("EUC_JP", "az:09 '日本"),
    ("SQL_ASCII", "az:09 'é日")])
def test_keys_are_sha256_of_utf8_in_any_encoding(make_db, encoding, alphabet):
    db = make_db(f"ENCODING '{encoding}'")
    session = db.admin = db.connect(client_encoding="UTF8")
    choices = random.Random(0).choices
    scope = "s" + alphabet[-1]
    ids = ["".join(choices(alphabet, k=length)) for length in range(256)]

    assert session.one("SELECT coord_key('account', 42)") == 4097093253131737194
    assert session.one("SELECT array_agg(coord_key(%s, id)) FROM unnest(%s::text[]) id",
                       scope, ids) == [key(f"{scope}:{id}") for id in ids]

    session.run("BEGIN")
    session.run("SELECT coord_lock_many(%s, %s::text[], within => %s)",
                scope, ids[:9], [f"{scope}:{ids[50]}"])
    assert held(db, session) == {(key(f"{scope}:{ids[50]}"), "intent exclusive"),
                                 *((key(f"{scope}:{id}"), "exclusive") for id in ids[:9])}


def test_limits_count_utf8_bytes_and_messages_use_the_clients_encoding(make_db):
    db = make_db("ENCODING 'LATIN1'")
    holder, other = db.connect(), db.connect()
    holder.run("SELECT coord_lock('größe', %s, session => true)", "é" * 512)
    with raises("54000"):
        holder.run("SELECT coord_key('s', %s)", "é" * 513)
    with raises("55P03") as error:
        other.run("SELECT coord_lock('größe', %s, 0)", "é" * 512)
    assert f'"größe:{"é" * 64}"' in error.value.diag.message_primary


def test_one_call_takes_the_legacy_key_then_within_then_keys_ascending(db):
    parents = sorted(["p:1", "p:2", "p:3"], key=key, reverse=True)
    order = [77, *map(key, parents), *sorted(key(f"s:{id}") for id in range(8))]
    assert order[4] < 0 < order[-1]
    holder, caller = db.connect(), db.connect()
    holder.run("SELECT pg_advisory_lock(k) FROM unnest(%s::bigint[]) k", order)

    call = caller.start(
        "SELECT coord_lock_many('s', %s::int[], -1, within => %s, legacy_key => 77)"
        " WHERE random() < 1",
        list(range(8)), parents)
    for position, awaited in enumerate(order):
        db.wait_blocked(caller)
        assert {(k, granted) for pid, k, _, granted in pg_locks(db) if pid == caller.pid} == {
            (awaited, False), *((k, True) for k in order[:position])}
        holder.run("SELECT pg_advisory_unlock(%s)", awaited)
    assert call.result()


def test_untyped_parameters_are_text(db):
    session = db.connect()
    session.run("BEGIN")
    for function, value in [(b"coord_lock", b"42"), (b"coord_lock_many", b"{42,x}")]:
        result = session.conn.pgconn.exec_params(
            b"SELECT %b($1, $2, $3)" % function, [b"account", value, b"10.5"])
        assert result.get_value(0, 0) == b"t", result.error_message
    assert held(db, session) == {(key("account:42"), "exclusive"), (key("account:x"), "exclusive")}


def test_any_role_may_lock_and_so_may_a_read_only_transaction(db):
    session = db.connect(db.role())
    session.run("BEGIN READ ONLY")
    assert session.one("SELECT coord_lock('account', 1)")
    assert session.one("SELECT pg_current_xact_id_if_assigned()") is None
    assert not db.admin.one("SELECT coord_try_lock('account', 1)")


def test_transaction_locks_exclude_through_pgbouncer(db, pgbouncer):
    db.admin.run("CREATE TABLE counter AS SELECT 0 AS n")

    def increment():
        client, pids = Session(pgbouncer), set()
        for _ in range(25):
            client.run("BEGIN")
            client.run("SELECT coord_lock('counter', 1, -1, within => '{global:fleet}')")
            n, pid = client.row("SELECT n, pg_backend_pid() FROM counter")
            client.run("UPDATE counter SET n = %s", n + 1)
            client.run("COMMIT")
            pids.add(pid)
        client.close()
        return pids

    db.admin.run("SELECT coord_lock('counter', 1, session => true)")
    clients = [background(increment) for _ in range(8)]
    wait_until(lambda: db.admin.one("SELECT count(*) FROM coord_locks WHERE NOT granted") == 4)
    db.admin.run("SELECT coord_unlock_all()")

    assert len(set().union(*(client.result() for client in clients))) == 4
    assert db.admin.one("SELECT n FROM counter") == 200
    assert pg_locks(db) == set()


def test_a_standby_refuses_until_it_is_promoted(make_server):
    db = Database(make_server())
    session = Session(make_server(primary=db.server).dsn(db.name))
    for call in ["coord_lock('s', 1)", "coord_try_lock('s', 1, mode => 'shared')",
                 "coord_lock_many('s', '{1}', session => true)", "coord_try_lock_many('s', '{1}')",
                 "coord_migrate_guard()", "coord_lease_acquire('s', 1, 'me', 1000)"]:
        with raises("25006"):
            session.run(f"SELECT {call}")
    assert session.row("""SELECT coord_key('s', 1), coord_held('s', 1), coord_unlock('s', 1),
                                 coord_unlock_all()""") == (key("s:1"), False, False, 0)
    assert session.all("TABLE coord_locks") == []

    assert session.one("SELECT pg_promote()")
    assert session.one("SELECT coord_lock('s', 1, session => true)")


def test_a_query_that_locks_is_not_parallel(db, parallel):
    parallel.run("BEGIN")
    assert workers(parallel, "SELECT count(*) FROM t WHERE coord_lock('s', id)") == 0
    assert held(db, parallel) == {(key(f"s:{id}"), "exclusive") for id in range(1, 51)}
