"""Installing, moving and dropping the extension and its databases, with locks held."""

import pytest
from psycopg import sql

from harness import raises
from locking import held, key, pg_locks, shown, workers

ODD_SCHEMA = 'Odd "name"; %s.é'


def exercise(session, schema):
    """Use every table, view and kind of function, naming nothing but by its schema."""
    def one(query):
        return session.one(sql.SQL(query).format(s=sql.Identifier(schema)))

    session.run("BEGIN")
    one("INSERT INTO {s}.coord_policy VALUES ('limited', NULL, 0) RETURNING scope")
    assert one("SELECT {s}.coord_lock('s', 1, within => '{{p:1}}')") is True
    assert one("SELECT {s}.coord_try_lock_many('s', ARRAY[2, 3], session => true)") is True
    with raises("55P03", "coord_queue_full"), session.conn.transaction():
        one("SELECT {s}.coord_lock('limited', 1, 1)")
    assert one("SELECT {s}.coord_unlock_all()") == 2

    assert one("SELECT {s}.coord_migrate_guard()") is True
    assert one("SELECT {s}.coord_once('step')") is True
    assert one("SELECT step FROM {s}.coord_steps") == "step"
    assert one("SELECT {s}.coord_step_done('step')") is True
    assert one("SELECT {s}.coord_migrate_release()") is True

    token = one("SELECT {s}.coord_lease_acquire('s', 1, 'me', 3600000)")
    assert one("SELECT token FROM {s}.coord_leases") == token
    assert one(f"SELECT {{s}}.coord_lease_renew({token}, 3600000)") is True
    assert one(f"SELECT {{s}}.coord_lease_check({token})") is True
    assert one(f"SELECT {{s}}.coord_lease_release({token})") is True

    for view in ("locks", "stats", "histogram", "events", "stats_info"):
        assert one(f"SELECT EXISTS (TABLE {{s}}.coord_{view})") is True
    for view in ("blockers", "hot_locks"):
        one(f"SELECT EXISTS (TABLE {{s}}.coord_{view})")
    assert 'scope="limited"' in one("SELECT {s}.coord_metrics()")
    session.run("ROLLBACK")


def occupy(db):
    """Hold the lock that exercise() is to be refused."""
    db.admin.run("SELECT pg_advisory_lock(%s)", key("limited:1"))


def test_a_schema_with_an_odd_name_and_a_move_to_another(make_db):
    db = make_db(extension=False)
    occupy(db)
    db.admin.run(sql.SQL("CREATE SCHEMA {0}; CREATE EXTENSION dbcoord SCHEMA {0}").format(
        sql.Identifier(ODD_SCHEMA)))
    session = db.connect()
    exercise(session, ODD_SCHEMA)

    db.admin.run("CREATE SCHEMA moved; ALTER EXTENSION dbcoord SET SCHEMA moved")
    db.admin.run(sql.SQL("DROP SCHEMA {}").format(sql.Identifier(ODD_SCHEMA)))
    exercise(session, "moved")

    session.run("SELECT moved.coord_lock('s', 1, session => true, within => '{p:1}')")
    db.admin.run("ALTER SCHEMA moved RENAME TO renamed")
    assert session.one("SELECT renamed.coord_unlock('s', 1)") is True
    assert held(db, session) == set()
    exercise(session, "renamed")


def test_namesakes_earlier_in_the_search_path_are_never_used(make_db):
    db = make_db(extension=False)
    occupy(db)
    session = db.connect()
    session.run("CREATE SCHEMA own; CREATE SCHEMA decoy")
    for schema in ("own", "decoy"):
        for function in ("clock_timestamp()", "octet_length(text)", "strpos(text, text)",
                         "starts_with(text, text)", "sum(bigint)", "pg_stat_get_activity(int)"):
            session.run(f"CREATE FUNCTION {schema}.{function} RETURNS int RETURN 1 / 0")
        for type in ("text", "integer", "bigint", "float8", "timestamptz", "oid", "xid"):
            session.run(f"CREATE FUNCTION {schema}.trap({type}, {type}) RETURNS bool"
                        " RETURN 1 / 0 = 1")
            for operator in ("=", "<", ">", "<=", ">="):
                session.run(f"CREATE OPERATOR {schema}.{operator} (FUNCTION = {schema}.trap,"
                            f" LEFTARG = {type}, RIGHTARG = {type})")
    for schema in ("decoy", "pg_temp"):
        for table in ("coord_policy", "coord_steps", "coord_lease_store", "coord_lease_tokens"):
            session.run(f"CREATE TABLE {schema}.{table} ()")

    session.run("SET search_path = pg_temp, decoy, pg_catalog")
    session.run("CREATE EXTENSION dbcoord SCHEMA own")
    with raises("22012"):
        session.run("SELECT 1 = 1")
    exercise(session, "own")


def test_it_takes_the_right_to_create_in_the_database(make_db):
    db = make_db(extension=False)
    with raises("42501"):
        db.connect(db.role()).run("CREATE EXTENSION dbcoord")
    db.connect(db.owner()).run("CREATE EXTENSION dbcoord")


def test_locks_outlast_dropping_and_creating_the_extension(db):
    holder, waiter = db.connect(), db.connect()
    db.admin.run("INSERT INTO coord_policy (scope, timeout_ms) VALUES ('s', 0)")
    holder.run("SELECT coord_lock_many('s', '{1,2}', session => true, within => '{p:1}')")
    holder.run("BEGIN; SELECT coord_lock('s', 3)")
    waiting = waiter.start("SELECT coord_lock('s', 2, -1, session => true)")
    db.wait_blocked(waiter)
    before = pg_locks(db)

    db.admin.run("DROP EXTENSION dbcoord")
    assert pg_locks(db) == before
    holder.run("COMMIT")
    holder.run("SELECT pg_advisory_unlock(%s)", key("s:2"))
    assert waiting.result() is True

    db.admin.run("CREATE EXTENSION dbcoord")
    assert shown(db) == {("s:1", "exclusive"): 1, ("s:2", "exclusive"): 1,
                         ("p:1", "intent exclusive"): 1}

    # The old table's policy went with it.
    waiting = waiter.start("SELECT coord_lock('s', 1) WHERE random() < 1")
    db.wait_blocked(waiter)
    assert holder.one("SELECT coord_unlock('s', 1)") is True
    assert waiting.result() is True
    assert held(db, holder) == set()


def test_a_guard_outlasts_dropping_the_extension(db):
    session = db.connect()
    session.run("SELECT coord_migrate_guard()")
    session.run("DROP EXTENSION dbcoord")
    assert session.one("SHOW lock_timeout") == "3s"
    session.run("CREATE EXTENSION dbcoord")
    assert session.one("SELECT coord_migrate_release()") is True
    assert session.one("SHOW lock_timeout") == "0"


def test_creating_and_dropping_can_be_rolled_back(make_db):
    db = make_db(extension=False)
    occupy(db)
    session = db.connect()
    session.run("BEGIN; CREATE EXTENSION dbcoord; SELECT coord_lock('s', 9, session => true)")
    session.run("ROLLBACK")
    session.run("CREATE EXTENSION dbcoord")
    assert session.one("SELECT coord_unlock('s', 9)") is True

    # Locking does not wait for the drop to be decided.
    db.admin.run("BEGIN; DROP EXTENSION dbcoord")
    assert session.one("SELECT coord_lock('s', 1) WHERE random() < 1") is True
    db.admin.run("ROLLBACK")
    exercise(session, "public")


def test_databases_have_their_own_locks_and_one_can_be_dropped(make_db):
    kept, dropped = make_db(), make_db()
    for db in (kept, dropped):
        assert db.admin.one("SELECT coord_lock('s', 1, 0, session => true)")
        assert db.admin.one("SELECT coord_try_migrate_guard()")
    waiter = dropped.connect()
    waiter.start("SELECT coord_lock('s', 1, -1)")
    dropped.wait_blocked(waiter)

    def databases(view):
        return {name for [name] in kept.admin.all(f"SELECT datname FROM {view}")}

    assert databases("coord_locks") == {kept.name, dropped.name}
    kept.connect().run(f"DROP DATABASE {dropped.name} WITH (FORCE)")

    assert databases("coord_locks") == {kept.name}
    assert shown(kept) == {("s:1", "exclusive"): 1, ("dbcoord.migrate:default", "exclusive"): 1}
    for view in ("coord_stats", "coord_histogram", "coord_hot_locks", "coord_events"):
        assert dropped.name not in databases(view)
    assert dropped.name not in kept.admin.one("SELECT coord_metrics()")


def test_a_copy_of_a_database_has_its_policy_and_none_of_its_locks(db, make_db):
    db.admin.run("INSERT INTO coord_policy (scope, timeout_ms) VALUES ('s', 0)")
    db.admin.run("SELECT coord_lock('s', 1, session => true)")
    copy = make_db(extension=False)
    copy.admin.close()
    db.admin.run(f"DROP DATABASE {copy.name}")
    db.admin.run(f"CREATE DATABASE {copy.name} TEMPLATE {db.name}")

    assert copy.connect().one("SELECT coord_lock('s', 1, session => true)") is True
    with raises("55P03") as error:
        copy.connect().run("SELECT coord_lock('s', 1)")
    assert error.value.diag.message_primary.endswith("without waiting")


def test_parallel_queries_compute_keys_and_leave_locks_alone(db, parallel):
    parallel.run("SELECT coord_migrate_guard(), coord_lock('s', 1, session => true)")
    parallel.run("BEGIN; SELECT coord_lock('s', 2, within => '{p:1}')")
    before = shown(db)

    for query, expected in [
            (f"SELECT id FROM t WHERE coord_key('s', id) = {key('s:7')}", {7}),
            ("SELECT id FROM (SELECT id, coord_held('s', id) FROM t) t WHERE coord_held", {1, 2}),
            ("SELECT t.id FROM t JOIN coord_locks l ON l.id = t.id::text AND scope = 's'", {1, 2})]:
        assert workers(parallel, query) > 0
        assert {id for [id] in parallel.all(query)} == expected
    assert shown(db) == before


@pytest.mark.parametrize("call", ["coord_lock('s', id)", "coord_try_migrate_guard(id::text)"])
def test_a_function_wrongly_marked_parallel_safe_cannot_lock_in_a_worker(db, parallel, call):
    """The lock would end with the worker, while the transaction relies on it."""
    parallel.run(f"""CREATE FUNCTION take(id int) RETURNS bool LANGUAGE plpgsql PARALLEL SAFE
                     AS $$ BEGIN RETURN {call}; END $$""")
    with raises("25000"):
        parallel.run("SELECT count(*) FROM t WHERE take(id)")
    assert shown(db) == {}


def test_finds_its_table_in_any_schema(make_db):
    session = make_db(extension=False).admin
    session.run("""CREATE SCHEMA "odd one"; CREATE EXTENSION dbcoord SCHEMA "odd one";
                   CREATE TABLE coord_steps AS SELECT 'seed' AS step""")
    assert session.one("""SELECT "odd one".coord_once('seed') WHERE random() < 1""")
    assert session.one('SELECT step FROM "odd one".coord_steps') == "seed"
