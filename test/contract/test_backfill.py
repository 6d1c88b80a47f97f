"""coord_backfill. test_backfill_model.py compares it with one UPDATE at random."""

import pytest

from harness import PATIENCE, raises, wait_until

ADD_ONE = "CALL coord_backfill('t', 'n = n + 1', 'n % 10 = 0')"
REPEATS, DEPENDS = "coord_backfill_repeats", "coord_backfill_depends"


def create(db, rows=3000):
    db.admin.run(f"""CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0);
                     INSERT INTO t SELECT generate_series(1, {rows})""")


def counts(db):
    return dict(db.admin.all("SELECT n, count(*) FROM t GROUP BY n"))


def batch_sizes(db):
    return [size for [size] in db.admin.all(
        "SELECT count(*) FROM t WHERE n > 0 GROUP BY xmin::text ORDER BY min(id)")]


def trigger(when, body, table="t"):
    return f"""CREATE FUNCTION fire() RETURNS trigger LANGUAGE plpgsql
                   AS $$ BEGIN {body}; RETURN NEW; END $$;
               CREATE TRIGGER fire {when} ON {table} FOR EACH ROW EXECUTE FUNCTION fire()"""


def function(query, volatility="STABLE"):
    return f"""CREATE FUNCTION f(i int) RETURNS int {volatility} LANGUAGE plpgsql
               AS $$ BEGIN RETURN ({query}); END $$"""


@pytest.fixture
def shop(db):
    """A table with many kinds of column, and another for it to read."""
    db.admin.run("""
        CREATE TYPE pair AS (a int, b int);
        CREATE TABLE t (id int PRIMARY KEY, parent int, n int, m int, s text, j json, a int[],
                        p pair, x numeric(6, 1), at timestamptz DEFAULT now(),
                        twice int GENERATED ALWAYS AS (n * 2) STORED);
        INSERT INTO t SELECT i, nullif(i / 2, 0), i, NULL, 'A' || i, json_build_array(i), ARRAY[i],
                             (i, i)::pair, i, NULL FROM generate_series(1, 40) i;
        CREATE TABLE other AS SELECT id, id * 7 AS m FROM t""")

    def rows(columns="t"):
        return db.admin.all(f"SELECT ROW({columns})::text FROM t ORDER BY id")
    return rows


KEEP = {
    "from another column": ("", "m = n * 2", "true"),
    "from itself": ("", "s = lower(s), x = least(x * 1000, 0.26)", "true"),
    "left by the condition": ("", "n = n * 100, m = 1", "m IS NULL"),
    "from another table": ("", "m = (SELECT m FROM other WHERE id = t.id)", "true"),
    "several from a subquery": ("", "(m, n) = (SELECT m, -m FROM other WHERE id = t.id)", "true"),
    "chosen by another table": ("", "m = 1", "id IN (SELECT m FROM other)"),
    "from the parent": ("", "m = (SELECT n FROM t up WHERE up.id = t.parent)", "true"),
    "from the children": ("", "m = (SELECT count(*) FROM t c WHERE c.parent = t.id)", "m IS NULL"),
    "from the ancestors": ("", """m = (
        WITH RECURSIVE up (id) AS (SELECT parent UNION SELECT p.parent FROM t p JOIN up USING (id))
        SELECT count(*) FROM up)""", "true"),
    "from a view": ("CREATE VIEW v AS SELECT * FROM t", "m = (SELECT max(n) FROM v)", "true"),
    "json": ("", "j = json_build_array(j->>0)", "true"),
    "subscript and field": ("", "a[2] = a[1], p.b = (p).a + 1", "true"),
    "volatile function": (function("SELECT m FROM other WHERE id = i", "VOLATILE"), "m = f(id)",
                          "true"),
    "function in the condition": (function("i % 9"), "m = 1", "f(id) = 0"),
    "guarded by the condition": ("", "s = s::json->>0", "s LIKE '[%'"),
    "time in the condition": ("", "m = 1", "now() > '2000-01-01'"),
    "time in a string": ("", "s = 'use now()'", "s <> 'or now()'"),
    "by a trigger": (trigger("BEFORE UPDATE", "NEW.m := NEW.n"), "n = n", "true"),
    "skipped by a trigger": (trigger("BEFORE UPDATE", "IF NEW.id % 2 = 0 THEN RETURN NULL; END IF"),
                             "m = 1", "true"),
    "read by a later trigger": (
        trigger("AFTER UPDATE", "UPDATE other SET m = (SELECT count(m) FROM t)"), "m = 1", "true"),
    "logged by a trigger": ("CREATE TABLE log (id int REFERENCES t);" + trigger(
        "BEFORE UPDATE", "INSERT INTO log VALUES (NEW.id)"), "m = 1", "true"),
    "foreign key to itself": ("ALTER TABLE t ADD FOREIGN KEY (m) REFERENCES t", "m = parent",
                              "true"),
    "along another key": ("ALTER TABLE t ADD UNIQUE (n)", "id = n + 100", "true"),
}


def test_it_does_what_one_update_does(db, session, shop):
    db.admin.run("UPDATE t SET s = json_build_array(s) WHERE id % 2 = 0;"
                 "ALTER TABLE t RENAME TO original")
    for case, (setup, assignments, condition) in KEEP.items():
        if db.server.installation.major >= 19:  # Its check of a key locks like a read of the log.
            setup = setup.replace("log (id int REFERENCES t)", "log (id int)")
        db.admin.run(f"""DROP TABLE IF EXISTS t CASCADE; DROP FUNCTION IF EXISTS f, fire;
            CREATE TABLE t (LIKE original INCLUDING ALL);
            INSERT INTO t SELECT id, parent, n, m, s, j, a, p, x, at FROM original; {setup}""")
        before = shop()
        db.admin.run(f"BEGIN; UPDATE t SET {assignments} WHERE {condition}")
        expected = shop()
        db.admin.run("ROLLBACK")
        for _ in range(2):
            session.run("CALL coord_backfill('t', %s, %s)", assignments, condition)
            assert shop() == expected != before, case


MINIMUM = "SELECT min(n) FROM t"
REFUSE = {
    REPEATS: [
        ("", "n = n * 100", "true"), ("", "n = n + 1", "n < 1000"), ("", "n = twice", "true"),
        ("", "n = n * 100000", "true"), ("", "(n, m) = (m, n)", "true"),
        ("", "j = json_build_array(j)", "true"), ("", "a[1] = a[1] + 1", "true"),
        ("", "p.a = (p).a + 1", "true"), ("", "s = t::text", "true"), ("", "s = ctid", "true"),
        ("", "s = xmin", "true"), ("", "s = gen_random_uuid()", "true"), ("", "at = now()", "true"),
        ("", "at = DEFAULT", "true"), ("", "a[1] = 1, at = CURRENT_TIMESTAMP(0)", "true"),
        ("", "n = (SELECT m + t.n FROM other WHERE id = t.id)", "true"),
        ("", "n = (n NOT IN (SELECT id FROM other))::int", "true"),
        ("", "n = (SELECT max(v) FROM (VALUES (t.n + 1), (0)) x (v))", "true"),
        ("", "n = (SELECT max(v) FROM (VALUES (n + 1), (0)) x (v))", "true"),
        ("", "n = n * 100, at = now()", "at IS NULL OR at < now()"),
        ("", "n = n * 100", "length('is now()') = 8"),
        ("ALTER TABLE t ALTER s TYPE varchar(3)", "s = s || 'x'", "id = 1"),
        ("ALTER TABLE t ALTER x TYPE numeric", "x = x * 1.0", "true"),
        (trigger("BEFORE UPDATE", "NEW.n := NEW.n + 1"), "m = 1", "true")],
    DEPENDS: [
        ("", f"n = n - ({MINIMUM}), m = 1", "m IS NULL"),
        ("", "n = 100", "n < (SELECT avg(n) FROM t)"), ("", "m = 1", "random() < 0.5"),
        ("", "n = (SELECT twice FROM t up WHERE up.id = t.parent)", "true"),
        ("", "s = (SELECT up::text FROM t up WHERE up.id = t.parent)", "true"),
        ("", "m = (SELECT r FROM (SELECT id, row_number() OVER () r FROM t) o WHERE o.id = t.id)",
         "m IS NULL"),
        ("", "m = 1", "s IN (SELECT s FROM t LIMIT 10)"),
        ("", "m = (SELECT count(*) FROM t c WHERE c.m NOT IN (SELECT m FROM other))", "m IS NULL"),
        ("CREATE INDEX ON t (id) WHERE m IS NULL; SET enable_seqscan = off",
         "m = (SELECT count(*) FROM t WHERE m IS NULL)", "m IS NULL"),
        ("", "s = (SELECT gen_random_uuid()), m = 1", "m IS NULL"),
        ("CREATE VIEW v (z) AS SELECT n FROM t", "n = n - (SELECT min(z) FROM v), m = 1",
         "m IS NULL"),
        (function(MINIMUM), "n = n - f(0), m = 1", "m IS NULL"),
        (function("SELECT n FROM t WHERE id = 1 FOR SHARE", "VOLATILE"), "n = n - f(0)", "n > 0"),
        (function(MINIMUM, "IMMUTABLE"), "n = n - f(0), m = 1", "m IS NULL"),
        (function(MINIMUM), "n = n - f(0), m = (SELECT count(*) FROM t)", "m IS NULL"),
        (function("SELECT count(m) FROM t"), "m = 1", "f(id) = 0"),
        (trigger("BEFORE UPDATE", f"NEW.n := ({MINIMUM}) - 1"), "m = 1", "m IS NULL"),
        (trigger("BEFORE UPDATE", "NEW.id := NEW.id + 1000"), "m = 1", "true"),
        (trigger("AFTER UPDATE OF m", "UPDATE t SET n = 0 WHERE parent = NEW.id"), "m = n", "true"),
        (trigger("AFTER UPDATE", "UPDATE other SET m = m + 1"),
         "m = (SELECT max(m) FROM other)", "m IS NULL"),
        (trigger("AFTER UPDATE OF m", "DELETE FROM t WHERE id = 40").replace(
            "CREATE TRIGGER", "CREATE CONSTRAINT TRIGGER").replace(
            "FOR EACH", "INITIALLY DEFERRED FOR EACH"), "m = 1", "true")]}


@pytest.mark.parametrize("reason", REFUSE)
def test_it_refuses_what_batches_would_get_wrong(db, session, shop, reason):
    for setup, assignments, condition in REFUSE[reason]:
        session.run(f"RESET ALL; DROP FUNCTION IF EXISTS f, fire CASCADE; {setup}")
        before = shop()
        print(setup, assignments, condition)  # Shown if it fails.
        with raises("22023", reason):
            session.run("CALL coord_backfill('t', %s, %s)", assignments, condition)
        assert shop() == before


def test_a_refusal_may_come_with_any_batch(db, session):
    create(db, 100)
    db.admin.run("UPDATE t SET n = 7 WHERE id = 90;" + function("SELECT max(n) FROM t"))
    with raises("22023", REPEATS):
        session.run("CALL coord_backfill('t', 'n = n * 100')")
    assert counts(db) == {0: 99, 7: 1}

    # After the first row, the function hides the others that met the condition.
    with raises("22023", DEPENDS):
        session.run("CALL coord_backfill('t', 'n = 8', 'CASE id WHEN 5 THEN true"
                    " ELSE id > 80 AND f(id) = 7 END')")
    assert counts(db) == {0: 98, 7: 1, 8: 1}


def test_values_that_differ_each_time_are_set_once(db, session, shop):
    db.admin.run("CREATE SEQUENCE serial; ALTER TABLE t ALTER m SET DEFAULT nextval('serial');"
                 + trigger("BEFORE UPDATE", "NEW.s := now()"))
    results = []
    for _ in range(2):
        session.run("CALL coord_backfill('t', 'm = DEFAULT', 'm IS NULL')")
        session.run("CALL coord_backfill('t', 'at = COALESCE(at, now())')")
        results.append(shop("m, at"))
    assert results[0] == results[1]
    assert db.admin.row("SELECT count(DISTINCT m), max(m), count(at) FROM t") == (40, 40, 40)


def test_the_search_path_does_not_change_the_walk(db, session):
    create(db, 100)
    db.admin.run("CREATE FUNCTION never(int, int) RETURNS bool RETURN false")
    for name in ["<", "<=", ">=", ">"]:
        db.admin.run(f"CREATE OPERATOR {name} (LEFTARG = int, RIGHTARG = int, FUNCTION = never)")
    session.run("SET search_path = public, pg_catalog")
    session.run("CALL coord_backfill('t', 'n = CASE WHEN id > 0 THEN 1 ELSE 2 END')")
    assert counts(db) == {2: 100}


def test_the_text_sees_the_callers_settings(db, session):
    db.admin.run("""CREATE TABLE t (day date PRIMARY KEY, n int DEFAULT 0);
                    INSERT INTO t SELECT date '2024-01-01' + generate_series(0, 365)""")
    session.run("SET datestyle = German")
    if db.server.installation.major < 19:
        session.run("SET standard_conforming_strings = off")
    session.run("CALL coord_backfill('t', 'n = left(day::text, 2)::int', 'day::text ^@ ''13.''')")
    assert counts(db) == {0: 354, 13: 12}
    assert session.one("SHOW datestyle") == "German, DMY"


def test_partitions_odd_names_and_comments(db, session):
    db.admin.run('''CREATE SCHEMA "A b"; CREATE TABLE "A b"."t%" ("Key%" int PRIMARY KEY, "'" text)
                        PARTITION BY HASH ("Key%")''')
    for n in range(2):
        db.admin.run(f'CREATE TABLE t{n} PARTITION OF "A b"."t%"'
                     f" FOR VALUES WITH (MODULUS 2, REMAINDER {n})")
    db.admin.run('INSERT INTO "A b"."t%" SELECT generate_series(1, 100)')
    call = "CALL coord_backfill(%s, %s, %s)"
    session.run(call, '"A b"."t%"', """"'" = '100%' -- why""",
                '"t%"."Key%" % 2 = 0 OR "Key%" = 1 -- which')
    with raises("22023", REPEATS):
        session.run(call, '"A b"."t%"', """"'" = "'" || 'x'""", "true")
    with raises("22023", DEPENDS):
        session.run(call, "t0", """"'" = (SELECT max("'") FROM "A b"."t%")""", "true")
    assert db.admin.one('''SELECT count(*) FROM "A b"."t%" WHERE "'" = '100%' ''') == 51


def test_a_key_must_have_no_nulls(db, session):
    db.admin.run("""CREATE TABLE t (id int UNIQUE, n int DEFAULT 0); INSERT INTO t VALUES (1), (2);
                    CREATE TABLE child () INHERITS (t); INSERT INTO child VALUES (1), (NULL);
                    CREATE UNIQUE INDEX ON t (n) WHERE n > 9""")
    with raises("55000"):
        session.run(ADD_ONE)
    db.admin.run("UPDATE child SET id = 1")
    session.run(ADD_ONE)
    assert counts(db) == {1: 4}


def test_nothing_to_do(db, session):
    db.admin.run("CREATE TABLE t (id int, n int DEFAULT 0)")
    session.run(ADD_ONE)
    db.admin.run("ALTER TABLE t ADD PRIMARY KEY (id)")
    session.run(ADD_ONE)
    db.admin.run("INSERT INTO t VALUES (1)")
    session.run("CALL coord_backfill('t', 'n = 1', 'false')")
    assert counts(db) == {0: 1}
    assert session.notices == ["NOTICE: backfill of t has updated 0 rows, and is done"] * 3


def test_a_condition_resumes_it_with_small_batches(db, session):
    create(db)
    with raises("22012"):
        session.run("CALL coord_backfill('t', 'n = n + 1 + 0 / (id - 2500)', 'n = 0')")
    done = len(batch_sizes(db))
    assert 0 < counts(db)[1] < 2500
    session.run("CALL coord_backfill('t', 'n = n + 1', 'n = 0')")
    assert counts(db) == {1: 3000} and batch_sizes(db)[done] == 1


def test_batches_are_sized_by_their_time(db, session):
    create(db, 60)
    session.run("CALL coord_backfill('t', 'n = 1 + length(pg_sleep(0.002)::text)', 'n = 0',"
                " batch_ms => 20, pause_ms => 1)")
    assert counts(db) == {1: 60} and max(batch_sizes(db)) <= 10


@pytest.mark.parametrize("assignments, condition", [
    ("n = id", "true"), ("n = abs(n)", "true"), ("n = n + 1", "n = 0"),
    ("n = COALESCE(n, random())", "true"),
    ("n = (SELECT max(relnatts) FROM pg_class WHERE relpages = t.id)", "true")])
def test_each_row_is_written_once(db, session, assignments, condition):
    create(db, 100)
    db.admin.run("CREATE SEQUENCE writes;" + trigger("AFTER UPDATE", "PERFORM nextval('writes')"))
    session.run("CALL coord_backfill('t', %s, %s)", assignments, condition)
    assert db.admin.one("SELECT last_value FROM writes") == 100


def test_a_locked_row_delays_it_and_nobody_else(db, session):
    create(db)
    locker = db.connect()
    locker.run("BEGIN; UPDATE t SET n = 10 WHERE id = 2000")
    session.run("SET default_transaction_isolation = serializable")
    future = session.start(ADD_ONE)
    wait_until(lambda: counts(db).get(1) == 1999)
    db.wait_blocked(session)
    db.admin.run("SET lock_timeout = '10s'; UPDATE t SET n = n WHERE id <> 2000")
    db.admin.run("INSERT INTO t VALUES (5000)")
    locker.run("COMMIT")
    future.result(PATIENCE)
    assert counts(db) == {1: 2999, 11: 1, 0: 1}
    assert session.one("SHOW lock_timeout") == "0"


@pytest.mark.parametrize("limit", [
    "SET lock_timeout = 30", "CALL coord_migrate_acquire(lock_timeout_ms => 30)"])
def test_lock_timeout_ends_it_and_a_second_call_goes_on(db, session, limit):
    create(db, 100)
    locker = db.connect()
    locker.run("BEGIN; UPDATE t SET n = 10 WHERE id = 60")
    session.run(limit)
    with raises("55P03"):
        session.run(ADD_ONE)
    assert counts(db) == {1: 59, 0: 41}
    locker.run("COMMIT")
    session.run(ADD_ONE)
    assert counts(db) == {1: 99, 11: 1} and session.one("SHOW lock_timeout") == "30ms"


def test_a_row_added_to_a_running_batch_is_no_reason_to_refuse(db, session):
    create(db, 1)
    db.admin.run("INSERT INTO t VALUES (9)")
    db.admin.run("BEGIN; UPDATE t SET n = 0 WHERE id = 1")
    future = session.start(ADD_ONE)
    db.wait_blocked(session)
    db.admin.run("INSERT INTO t VALUES (5); COMMIT")
    future.result(PATIENCE)
    assert counts(db) == {1: 2, 0: 1}


def test_a_cancel_keeps_the_finished_batches(db, session):
    create(db)
    future = session.start("CALL coord_backfill('t', 'n = 1', pause_ms => 1e6)")
    wait_until(lambda: 1 in counts(db))
    session.conn.cancel()
    with raises("57014"):
        future.result(PATIENCE)
    assert counts(db) == {1: 1, 0: 2999}


@pytest.mark.parametrize("claim", [
    "PERFORM coord_once('fill');",
    "BEGIN PERFORM coord_once('fill'); EXCEPTION WHEN OTHERS THEN END;"])
def test_it_does_not_commit_a_claim(db, session, claim):
    create(db, 10)
    with raises("2D000") as caught:
        session.run(f"DO $$ BEGIN {claim} {ADD_ONE}; END $$")
    assert '"fill"' in caught.value.diag.message_primary
    assert counts(db) == {0: 10} and not session.one("SELECT coord_step_done('fill')")


def test_a_step_is_recorded_after_it(db, session):
    create(db, 10)
    db.admin.run("SELECT pg_advisory_lock(1)")
    future = session.start(f"""DO $$ BEGIN
        INSERT INTO t VALUES (11); PERFORM pg_advisory_lock(1);
        IF NOT coord_step_done('fill') THEN {ADD_ONE}; PERFORM coord_once('fill'); END IF;
        END $$""")
    db.wait_blocked(session)
    db.admin.run("BEGIN; SELECT coord_once('a newer step'); COMMIT; SELECT pg_advisory_unlock(1)")
    future.result(PATIENCE)
    assert counts(db) == {1: 11} and session.one("SELECT coord_step_done('fill')")


def test_it_has_the_callers_rights(db):
    create(db, 10)
    role = db.role()
    session = db.connect(role)
    db.admin.run(f"GRANT SELECT ON t TO {role}")
    with raises("42501"):
        session.run(ADD_ONE)
    db.admin.run(f"GRANT UPDATE (n) ON t TO {role}")
    session.run(ADD_ONE)
    assert counts(db) == {1: 10}


def test_row_security_hides_no_row(db):
    create(db, 10)
    role = db.role()
    session = db.connect(role)
    db.admin.run(f"""ALTER TABLE t OWNER TO {role};
                     ALTER TABLE t ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY""")
    for policy in ["", "CREATE POLICY odd ON t USING (id % 2 = 1)",
                   "CREATE POLICY reads ON t FOR SELECT USING (true)"]:
        db.admin.run(f"SELECT; {policy}")
        with raises("42501"):
            session.run(ADD_ONE)
    assert counts(db) == {0: 10}
    db.admin.run(f"CREATE POLICY migrator ON t TO {role} USING (true)")
    session.run(ADD_ONE)
    assert counts(db) == {1: 10}


def test_bad_calls(db, session):
    create(db, 10)
    db.admin.run("""CREATE TABLE keyless AS SELECT 1 AS n; CREATE VIEW v AS TABLE t;
                    CREATE TABLE ruled (n int); CREATE RULE r AS ON UPDATE TO ruled DO NOTHING""")
    for arguments, sqlstate in [
            ("NULL, 'n = 1'", "22004"), ("'t', NULL", "22004"), ("'t', 'n = 1', NULL", "22004"),
            ("'t', 'n = 1', batch_ms => 0", "22023"), ("'t', 'n = 1', batch_ms => 'NaN'", "22023"),
            ("'t', 'n = 1', pause_ms => -1", "22023"), ("'keyless', 'n = 1'", "55000"),
            ("'v', 'n = 1'", "55000"), ("'ruled', 'n = 1'", "0A000"), ("1, 'n = 1'", "42P01"),
            ("'t', 'id = id + 100'", "22023"), ("'t', 'm = 1'", "42703"), ("'t', ''", "42601"),
            ("'t', 'n = 1', 'false) OR (true'", "42601"), ("'t', 'n = k.n FROM keyless k'", "0A000")
    ]:
        with raises(sqlstate):
            session.run(f"CALL coord_backfill({arguments})")
    with raises("2D000"):
        session.run(f"BEGIN; {ADD_ONE}")
    assert counts(db) == {0: 10}
