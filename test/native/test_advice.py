"""The SQL in a hint, run under writes, ends as the plain statement does."""

import json
import re
import subprocess

import pytest

from installation import CHECKOUT
from pacing import Traffic, paced
from rewrites import assert_same, statements_in

TABLES = """
    CREATE TYPE mood AS ENUM ('sad', 'ok'); CREATE TYPE mood2 AS ENUM ('sad', 'ok', 'glad');
    CREATE TABLE other (id int PRIMARY KEY); INSERT INTO other VALUES (1);
    CREATE TABLE t (id int PRIMARY KEY, n int NOT NULL DEFAULT 5, ref int DEFAULT 1, u int,
                    text text DEFAULT '7', "A b" timestamp, m mood);
    CREATE INDEX by_n ON t (n DESC, lower(text)) INCLUDE (ref) WITH (fillfactor = 80) WHERE n > 0;
    CREATE UNIQUE INDEX ON t (id, n); CREATE INDEX ON t ((text::text || 'text'));
    COMMENT ON COLUMN t.n IS 'it''s $$';
    CREATE TABLE p (id int, ref int DEFAULT 1, u int) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (100);
    CREATE TABLE p2 PARTITION OF p DEFAULT PARTITION BY HASH (id);
    CREATE TABLE p21 (u int, ref int DEFAULT 1, id int);
    ALTER TABLE p2 ATTACH PARTITION p21 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
    CREATE TABLE t_u_key ();
    INSERT INTO t (id, u, "A b") SELECT i, i, '2020-01-01' FROM generate_series(1, 2100) i;
    INSERT INTO p (id, u) SELECT i, i FROM generate_series(1, 200) i"""

# Each call makes one write, the same in both schemas, from a session with odd settings.
WRITES = """
    CREATE FUNCTION seven() RETURNS int VOLATILE LANGUAGE plpgsql AS 'BEGIN RETURN 7; END';
    CREATE SEQUENCE calls START 10000;
    CREATE FUNCTION write() RETURNS void LANGUAGE plpgsql SET TimeZone = 'Asia/Tokyo' AS $$
    DECLARE i int := nextval('calls'); s text; BEGIN FOREACH s IN ARRAY '{online,plain}'::text[]
    LOOP EXECUTE format((ARRAY[
        'INSERT INTO %I.t (id, n, u, text) VALUES ($1, $1, $1, %L)',
        'UPDATE %I.t SET n = $1, text = %L WHERE id = $1 * 37 %% 2100',
        'DELETE FROM %I.t WHERE id = $1 * 41 %% 2100',
        'INSERT INTO %I.p (id, u) VALUES ($1, $1)'])[i % 4 + 1], s, i) USING i;
    END LOOP; END$$"""

LONG = "x" * 60
BY_HAND = [
    "create /* INDEX */ unique index on t (u) include (n) where u > 0 -- why",
    "CREATE INDEX IF NOT EXISTS i ON t USING hash (u)",
    "CREATE INDEX ON p (u, (ref + 1))", "CREATE UNIQUE INDEX i ON p (id)",
    "ALTER TABLE t ADD UNIQUE (u) INCLUDE (n) WITH (fillfactor = 70) DEFERRABLE INITIALLY DEFERRED",
    "ALTER TABLE ONLY t ADD UNIQUE (u) USING INDEX TABLESPACE pg_default NOT DEFERRABLE",
    "ALTER TABLE t ADD UNIQUE NULLS NOT DISTINCT (u, \"A b\")",
    "ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (u, id)",
    "ALTER TABLE p ADD PRIMARY KEY (id) INCLUDE (u)",
    "ALTER TABLE p ADD CONSTRAINT k UNIQUE (id, u) DEFERRABLE",
    "ALTER TABLE t ADD CHECK (u > 0 AND t.u <> -1), ADD CHECK (u <> ALL (ARRAY[-n, -2])) -- why",
    f"ALTER TABLE t ADD CHECK (text <> '; ,''{LONG * 80}')",
    "ALTER TABLE p ADD CHECK (u > 0), ALTER u SET NOT NULL, ALTER u SET DEFAULT 1",
    "ALTER TABLE t ADD FOREIGN KEY (ref) REFERENCES other ON DELETE CASCADE DEFERRABLE",
    "ALTER TABLE p ADD FOREIGN KEY (ref) REFERENCES other",
    f"ALTER TABLE t ADD {LONG} text COLLATE \"C\" NULL UNIQUE DEFERRABLE CHECK ({LONG} > '')",
    "ALTER TABLE t ADD x int DEFAULT 1 NOT NULL CONSTRAINT f REFERENCES other INITIALLY DEFERRED"]
IN_BATCHES = [
    "ALTER TABLE t ADD x int NOT NULL DEFAULT public.seven() CHECK (x > 0)",
    "ALTER TABLE t ALTER n TYPE bigint",
    "ALTER TABLE t ALTER n SET DATA TYPE numeric(12) USING t.n::numeric, ALTER u SET NOT NULL",
    'ALTER TABLE t ALTER text TYPE varchar(9) COLLATE "C"',
    "ALTER TABLE t ALTER \"A b\" TYPE timestamptz",
    "ALTER TABLE t ALTER ref TYPE boolean USING nullif(ref, 1) > 0, ALTER ref DROP DEFAULT",
    "ALTER TABLE t ALTER n TYPE bigint USING nullif(n, 5), ALTER n DROP NOT NULL",
    "ALTER TABLE t ALTER text TYPE varchar, ALTER u SET NOT NULL",
    "LOCK t; UPDATE t SET ref = length('$$ WHERE') + u WHERE id < 2000 -- why",
    "LOCK t; UPDATE t SET m = coalesce(m, 'ok') WHERE t.m IS NULL AND id IN (TABLE other)"]
FIRST = ["LOCK other; CREATE UNIQUE INDEX ON t (u)", "LOCK t; ALTER TABLE t ALTER u SET NOT NULL",
         "LOCK t; ALTER TABLE t ADD UNIQUE (u) DEFERRABLE",
         "LOCK t; ALTER TABLE p ADD FOREIGN KEY (ref) REFERENCES other"]


def in_both(db, sql):
    for schema in "online", "plain":
        db.admin.run(f"CREATE SCHEMA IF NOT EXISTS {schema}; SET search_path = {schema}; {sql}")
    db.admin.run("RESET search_path")


def migration(db, online="limit"):
    session = paced(db, max_stall="1min", online=online)
    session.hints = []
    session.conn.add_notice_handler(
        lambda n: n.constraint_name == "coord_ddl_hazard" and session.hints.append(n.message_hint))
    session.run("SET search_path = online; SET TimeZone = 'America/Lima'")
    return session


def hint_for(session, statement):
    session.run(f"BEGIN; {statement}\n; ROLLBACK")
    [hint] = session.hints
    session.hints.clear()
    return hint


def run_under(traffic, session, steps):
    """None of the steps may draw a warning."""
    with traffic:
        for step in steps:
            traffic.flows()
            session.run(step)
        traffic.flows()
    assert steps and session.hints == []


@pytest.mark.parametrize("statement, online, extension", [
    *[(statement, "limit", True) for statement in BY_HAND + IN_BATCHES],
    *[(statement, "limit", False) for statement in IN_BATCHES],
    *[(statement, "on", True) for statement in FIRST + IN_BATCHES[:2]]],
    ids=lambda value: str(value)[:70])
def test_the_sql_ends_as_the_statement_does(make_db, statement, online, extension):
    db = make_db(extension=extension)
    if "NULLS NOT" in statement and db.admin.conn.info.server_version < 150000:
        pytest.skip("new in 15")
    in_both(db, TABLES)
    db.admin.run(WRITES)
    session = migration(db, online)
    steps = statements_in(hint_for(session, statement))
    assert ("coord_backfill" in str(steps)) == (extension and statement in IN_BATCHES)
    assert (steps == [statement.split("; ")[-1]]) == (statement in FIRST[:2])

    run_under(Traffic(db, "SELECT write()"), session, steps)
    db.admin.run(f"SET search_path = plain; SET TimeZone = 'America/Lima'; {statement}")
    assert_same(db, "t", "p")


@pytest.mark.parametrize("flag", ["--check", "--check=stock"])
def test_the_sql_of_the_check_passes_it(db, tmp_path, flag):
    def check(commands):
        run = subprocess.run(
            ["dbcoord-run", flag, "--report", tmp_path / "report", "--", "psql", "-Xq",
             "-v", "ON_ERROR_STOP=1", *(f"--command={command}" for command in commands)],
            env=db.env(), capture_output=True, text=True)
        return run, json.loads((tmp_path / "report").read_text())

    in_both(db, TABLES.replace("2100", "0").replace("200", "0"))
    db.admin.run(WRITES)
    statements = [IN_BATCHES[1], IN_BATCHES[0], IN_BATCHES[-1], *FIRST,
                  "LOCK t; ALTER TABLE p ADD PRIMARY KEY (id)"]
    for statement in statements:
        run, hazards = check(["SET search_path = online", f"BEGIN; {statement}; ROLLBACK"])
        assert run.returncode == 65, run.stderr
        [hazard] = hazards
        assert flag == "--check" or "coord_" not in str(hazard["online_sql"])
        run, hazards = check(["SET search_path = online", *hazard["online_sql"]])
        assert (run.returncode, hazards) == (0, []), run.stderr
        db.admin.run(f"SET search_path = plain; {statement}")
    assert_same(db)


TRIGGER = ("CREATE TRIGGER touch BEFORE {} ON t FOR EACH ROW"
           " EXECUTE FUNCTION suppress_redundant_updates_trigger()")
WIDEN = "ALTER TABLE t ALTER u TYPE bigint"
IN_THE_WAY = [
    ("", "ALTER TABLE t ALTER id TYPE bigint", "Running out of integer keys.*constraint t_pkey"),
    ("", "ALTER TABLE t ALTER m TYPE mood2 USING m::text::mood2", "^Change the enum.*ADD VALUE"),
    ("", "ALTER TABLE t ALTER ref TYPE int8, ALTER n TYPE int8", "not the first"),
    ("CREATE STATISTICS s ON u, n FROM t; ALTER TABLE t ADD CHECK (u > 0)",
     WIDEN, "statistics object s.*t_u_check"),
    ("GRANT SELECT (u) ON t TO PUBLIC", WIDEN, "privileges"),
    ("ALTER TABLE t ALTER u SET STATISTICS 5", WIDEN, "settings"),
    ("CREATE INDEX c ON t (u); ALTER TABLE t CLUSTER ON c", WIDEN, "index c"),
    (TRIGGER.format("UPDATE"), WIDEN, "trigger touch"),
    (TRIGGER.format("INSERT"), WIDEN, "trigger touch"),
    ("ALTER TABLE t FORCE ROW LEVEL SECURITY", WIDEN, "row security"),
    ("ALTER TABLE t ADD CHECK (n > 5) NOT VALID", WIDEN, "t_n_check, which is NOT VALID"),
    ("", WIDEN + ", ALTER u DROP DEFAULT, ALTER u SET DEFAULT 1", "replace the default"),
    ("", WIDEN + " USING random()", "volatile"),
    ("", "ALTER TABLE p ALTER u TYPE bigint", "partitions"),
    ("", "ALTER TABLE t ADD x serial", "type serial"),
    ("", "ALTER TABLE t ADD x int GENERATED ALWAYS AS IDENTITY", "no online form"),
    ("", "ALTER TABLE p ADD x float DEFAULT random()", "unique key"),
    ("", "ALTER TABLE t ADD CHECK (u > 0), SET UNLOGGED", "no online form: SET UNLOGGED"),
    ("", "ALTER TABLE t DROP id, ADD PRIMARY KEY (u)", "name its constraints"),
    ("CREATE INDEX own ON p1 (u)", "CREATE INDEX ON p (u)", "similar index, own"),
    ("", "LOCK t; UPDATE t SET u = u + 1", "second run"),
    ("", 'LOCK t; UPDATE t SET "A b" = now()', "second run"),
    ("", "LOCK t; UPDATE t SET id = -u", "unique key"),
    ("", "LOCK t; UPDATE t SET u = (SELECT max(n) FROM t)", "depend on the batches"),
    ("", "LOCK t; UPDATE t SET u = other.id FROM other", "FROM"),
    ("", "LOCK t; DO $$DECLARE x int := 1; BEGIN UPDATE t SET u = x; END$$", "parameters")]


def test_what_is_in_the_way_is_named(db):
    session = migration(db)
    for before, statement, words in IN_THE_WAY:
        db.admin.run(f"""DROP SCHEMA IF EXISTS online CASCADE; CREATE SCHEMA online;
                         SET search_path = online; {TABLES.replace("2100", "3")}; {before}""")
        hint = hint_for(session, statement)
        assert re.search(words, hint) and statements_in(hint) == [], statement


@pytest.mark.parametrize("copy", ["UPDATE t SET ref = u", "INSERT INTO p SELECT id FROM t"])
def test_the_advice_for_a_copy_says_what_it_misses(db, copy):
    in_both(db, TABLES)
    assert "misses what is written meanwhile" in hint_for(migration(db), f"LOCK t; {copy}")


ORDER = """
    CREATE FUNCTION write() RETURNS void LANGUAGE plpgsql AS $$DECLARE o bigint; i bigint; BEGIN
        INSERT INTO online.orders (note) VALUES ('new') RETURNING id INTO o;
        INSERT INTO plain.orders VALUES (o, 'new');
        INSERT INTO online.items (order_id) VALUES (o) RETURNING id INTO i;
        INSERT INTO plain.items VALUES (i, o);
        UPDATE online.items SET order_id = o WHERE id = o % 500;
        UPDATE plain.items SET order_id = o WHERE id = o % 500;
    END$$"""


@pytest.mark.parametrize("online", ["limit", "on"])
@pytest.mark.parametrize("serial", [False, True])
def test_the_recipe_for_running_out_of_keys(db, serial, online):
    page = (CHECKOUT / "docs" / "rewrites.md").read_text()
    tables, *steps, swap, variant = re.findall(r"(?ms)^```(?:pg)?sql\n(.*?)^```", page)
    swap, analyze = swap.split("\nANALYZE")
    plain = "ALTER TABLE orders ALTER id TYPE bigint; ALTER TABLE items ALTER order_id TYPE bigint"
    if serial:
        tables = tables.replace("int GENERATED BY DEFAULT AS IDENTITY", "serial")
        swap = re.sub(r"(LOCK orders, items;\n)", rf"\1{variant}",
                      re.sub(r".*-- identity\n", "", swap))
        plain += "; ALTER SEQUENCE orders_id_seq AS bigint"
    in_both(db, f"""{tables}; INSERT INTO orders (note) SELECT 'old' FROM generate_series(1, 500);
                    INSERT INTO items (order_id) SELECT id FROM orders ORDER BY id""")
    db.admin.run(ORDER)
    session = migration(db, online)
    session.run("SET search_path = online, public")

    run_under(Traffic(db, "SELECT write()"), session,
              [*"".join(steps).split(";\n")[:-1], swap, f"ANALYZE {analyze}"])
    db.admin.run(f"SET search_path = plain; {plain}; RESET search_path")
    db.admin.run("SELECT setval('online.orders_id_seq', 2147483647), write()")
    assert_same(db, "orders", "items")
    assert db.admin.one("SELECT max(order_id) FROM online.items") == 2 ** 31
