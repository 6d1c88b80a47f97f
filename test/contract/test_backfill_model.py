"""A backfill that is interrupted and called again gives one UPDATE's result, or refuses.

BACKFILL_ROUNDS makes it longer, and BACKFILL_SEED different.
"""

import os
import random

import psycopg
import pytest

ROUNDS = int(os.environ.get("BACKFILL_ROUNDS", 40))
SEED = int(os.environ.get("BACKFILL_SEED", 1))

SETUP = """
    CREATE TYPE mood AS ENUM ('z', 'a', 'm', 'b', 'y', 'c', 'x');
    CREATE DOMAIN feeling AS mood;
    CREATE TYPE pair AS (a int, b text);
    DO $$ BEGIN
        CREATE COLLATION swedish (provider = icu, locale = 'sv');
        CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level1', deterministic = false);
    EXCEPTION WHEN feature_not_supported THEN
        CREATE COLLATION swedish FROM "POSIX";
        CREATE COLLATION loose FROM "POSIX";
    END $$;

    CREATE SCHEMA far;
    CREATE FUNCTION far.cmp(a int, b int) RETURNS int IMMUTABLE RETURN btint4cmp(a # 85, b # 85);
    CREATE FUNCTION far.lt(a int, b int) RETURNS bool IMMUTABLE RETURN far.cmp(a, b) < 0;
    CREATE FUNCTION far.le(a int, b int) RETURNS bool IMMUTABLE RETURN far.cmp(a, b) <= 0;
    CREATE FUNCTION far.ge(a int, b int) RETURNS bool IMMUTABLE RETURN far.cmp(a, b) >= 0;
    CREATE FUNCTION far.gt(a int, b int) RETURNS bool IMMUTABLE RETURN far.cmp(a, b) > 0;
    CREATE OPERATOR far.<# (LEFTARG = int, RIGHTARG = int, FUNCTION = far.lt);
    CREATE OPERATOR far.<=# (LEFTARG = int, RIGHTARG = int, FUNCTION = far.le);
    CREATE OPERATOR far.>=# (LEFTARG = int, RIGHTARG = int, FUNCTION = far.ge);
    CREATE OPERATOR far.># (LEFTARG = int, RIGHTARG = int, FUNCTION = far.gt);
    CREATE OPERATOR CLASS far.mixed FOR TYPE int USING btree AS
        OPERATOR 1 far.<#, OPERATOR 2 far.<=#, OPERATOR 3 =, OPERATOR 4 far.>=#, OPERATOR 5 far.>#,
        FUNCTION 1 far.cmp(int, int);

    CREATE TABLE other AS SELECT i AS id, i % 11 AS v FROM generate_series(1, 200) i;
    CREATE FUNCTION lowest() RETURNS int STABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN (SELECT min(n) FROM t); END';

    CREATE SEQUENCE fuse;
    CREATE FUNCTION burn() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF nextval('fuse') = 1000 THEN RAISE query_canceled; END IF;
        RETURN NULL;
    END $$"""

WORD = """(ARRAY['a', 'B', 'é', 'E', '', ' ', '''', '"', chr(92), '(%s,'])[i % 10 + 1] || i / 10"""
TEXT_ORDERS = ["", 'COLLATE "C"', "COLLATE swedish", "COLLATE loose", "text_pattern_ops"]

# A type, a value for each i, and what the index may say of it.
TYPES = [
    ("int", "i", ["", "far.mixed"]), ("uuid", "md5(i::text)::uuid", [""]),
    ("bytea", "int4send(i)", [""]), ("text", WORD, TEXT_ORDERS),
    ("varchar(9) COLLATE swedish", WORD, TEXT_ORDERS), ("char(9)", WORD, [""]),
    ("name", WORD, [""]), ("float8", "CASE i WHEN 3 THEN 'NaN' ELSE 1 + i * 1e-15 END", [""]),
    ("numeric", "round(i / 2, i % 3)", [""]), ("date", "date '0001-01-20' - i", [""]),
    ("timestamptz", "now() + i * interval '1 hour 1 microsecond'", [""]),
    ("interval", "make_interval(days => -i, hours => i % 30)", [""]),
    ("int[]", "ARRAY[nullif(i % 7, 0), i]", [""]), ("bit(9)", "i::bit(9)", [""]),
    ("cidr", "'10.0.0.0'::inet + i", [""]), ("bool", "i % 2 = 0", [""]),
    ("feeling", "(enum_range(NULL::mood))[i % 7 + 1]", [""]), ("jsonb", f"to_jsonb({WORD})", [""]),
    ("pair", f"(nullif(i % 3, 0), {WORD})::pair", ["", "record_image_ops"]),
    ("tstzrange", "tstzrange(now() - i * interval '1 day', NULL)", [""])]

# Whether each is safe under any condition, only if finished rows leave it, or never.
ASSIGNMENTS = {
    "n = id % 5": "always", "n = least(n, 3)": "always", "j = json_build_array(id)": "always",
    "n = (SELECT v FROM other WHERE other.id = t.id)": "always",
    "n = (SELECT count(*) FROM t o WHERE o.id < t.id)": "always",
    "n = n * 100": "once", "n = n + 1": "once", "n = -n": "once", "n = n / 2": "once",
    "j = json_build_array(j)": "once", "n = n + (SELECT v FROM other WHERE id = t.id)": "once",
    "n = n - (SELECT min(n) FROM t)": "never", "n = n - lowest()": "never"}
CONDITIONS = ["true", "id % 3 = 0", "id % 50 = 1", "id IN (SELECT v * 3 FROM other)", "n < 4"]
SETTINGS = ["extra_float_digits = -3", "datestyle = 'SQL, DMY'", "timezone = 'Asia/Kolkata'",
            "intervalstyle = sql_standard", "default_transaction_isolation = serializable",
            "standard_conforming_strings = off", "enable_indexscan = off"]


def make_table(pick):
    """The statements for a table with one to three columns in its key."""
    parts = [pick.choice(TYPES) for _ in range(pick.randint(1, 3))]
    columns = ", ".join(f"k{k} {type} NOT NULL" for k, (type, _, _) in enumerate(parts))
    index = ", ".join(f"k{k} {pick.choice(orders)} {pick.choice(['', 'DESC'])}"
                      f" {pick.choice(['', 'NULLS FIRST', 'NULLS LAST'])}"
                      for k, (_, _, orders) in enumerate(parts))
    spreads = [pick.choice([2, 9, 200]) for _ in parts[1:]] + [200]
    values = ", ".join(f"(SELECT {value} FROM (SELECT id % {spread}) s (i))"
                       for (_, value, _), spread in zip(parts, spreads))
    rows = f"SELECT id, id % 7 + 1, NULL, false, {values} FROM other LIMIT {pick.randint(1, 120)}"
    child = "CREATE TABLE child () INHERITS (t); INSERT INTO child SELECT * FROM t WHERE id % 4 = 0"
    return f"""DROP TABLE IF EXISTS t CASCADE;
        CREATE TABLE t (id int, n int, j json, done bool, {columns});
        CREATE UNIQUE INDEX ON t ({index}); INSERT INTO t {rows} ON CONFLICT DO NOTHING;
        CREATE TRIGGER burn AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION burn();
        {child if pick.random() < 0.2 else ""}"""


def contents(db):
    return db.admin.all("SELECT n, j::text, done FROM t ORDER BY id, tableoid")


@pytest.mark.timeout(0 if "BACKFILL_ROUNDS" in os.environ else 300)
def test_one_update_or_a_refusal(make_db):
    db = make_db("ENCODING UTF8")
    db.admin.run(SETUP)
    session, pick = db.connect(), random.Random(SEED)
    for _ in range(ROUNDS):
        table, marks = make_table(pick), pick.random() < 0.5
        assignments, safe = pick.choice(list(ASSIGNMENTS.items()))
        condition = pick.choice(CONDITIONS)
        if marks:
            assignments, condition = f"{assignments}, done = true", f"{condition} AND NOT done"
        settings = "".join(f"; SET {setting}" for setting in pick.sample(SETTINGS, 3)
                           if db.server.installation.major < 19 or "conforming" not in setting)
        case = f"{table}{settings}; UPDATE t SET {assignments} WHERE {condition}"
        db.admin.run(table)
        session.run(f"RESET ALL {settings}")

        before = contents(db)
        db.admin.run("SELECT setval('fuse', 1000)")
        db.admin.run(f"BEGIN; UPDATE t SET {assignments} WHERE {condition}")
        expected = contents(db)
        db.admin.run("ROLLBACK")

        # Two calls that may be interrupted, one that is not, and one too many.
        for fuse in [1000 - pick.randint(1, 40), 1000 - pick.randint(1, 40), 1000, 1000]:
            db.admin.run("SELECT setval('fuse', %s)", fuse)
            try:
                session.run("CALL coord_backfill('t', %s, %s, %s)", assignments, condition,
                            pick.choice([5, 100]))
            except psycopg.Error as error:
                refusable = safe == "never" or (safe == "once" and not marks)
                assert {"57014": fuse < 1000, "22023": refusable}.get(error.sqlstate), (error, case)
                for row, old, new in zip(contents(db), before, expected):
                    assert row in (old, new), case
            else:
                assert contents(db) == expected, case
