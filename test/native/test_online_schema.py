"""Straight after the release, the schema is what the plain statements would have made."""

import pytest

from guards import RELEASE
from harness import PATIENCE, raises
from online_ddl import FINISH, hold_jobs, migrator, schema
from pacing import open_transaction, start_blocked

TABLES = """
    CREATE SCHEMA s;
    CREATE TABLE r (id int PRIMARY KEY);
    CREATE TABLE t (id int PRIMARY KEY, n int, code varchar(9), tags int[], at point);
    CREATE TABLE p (id int, n int) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
    CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20) PARTITION BY LIST (n);
    CREATE TABLE p21 PARTITION OF p2 DEFAULT;
    CREATE TABLE loose (id int, n int);
    CREATE TABLE base (id int, n int);
    CREATE TABLE heir () INHERITS (base);
    INSERT INTO r SELECT generate_series(1, 30);
    INSERT INTO t SELECT id, id, id, ARRAY[id], point(id, id) FROM r;
    INSERT INTO p SELECT id, id FROM r WHERE id < 20;
    INSERT INTO loose VALUES (20, 20);
    INSERT INTO heir VALUES (1, 1)"""
ATTACH = "ALTER TABLE p ATTACH PARTITION loose FOR VALUES FROM (20) TO (30)"

# A transaction a line.
SCRIPTS = {
    "generated names": """
        CREATE INDEX ON t (n); CREATE INDEX ON t (n); CREATE INDEX ON t (lower(code), (n + 1))
        ALTER TABLE t ADD CHECK (n > 0); ALTER TABLE t ADD CHECK (n < 99)
        ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES r
        """,
    "methods and options": """
        CREATE INDEX a ON t USING hash (n); CREATE INDEX b ON t USING gin (tags)
        CREATE INDEX c ON t USING gist (at); CREATE INDEX d ON t USING spgist (at)
        CREATE INDEX e ON t USING brin (n int4_bloom_ops (false_positive_rate = 0.1))
        CREATE INDEX f ON t (code COLLATE "C" text_pattern_ops DESC NULLS LAST) INCLUDE (n)
        CREATE INDEX g ON t (n) WITH (fillfactor = 50) WHERE code <> 'it''s'
        """,
    "other kinds of table": """
        CREATE UNLOGGED TABLE u AS TABLE r; CREATE MATERIALIZED VIEW m AS TABLE r
        CREATE INDEX a ON u (id); CREATE INDEX b ON m (id); CREATE INDEX c ON base (n)
        CREATE TABLE fresh AS TABLE r; CREATE INDEX ON fresh (id); CREATE UNIQUE INDEX ON t (n)
        CREATE TEMP TABLE mine AS TABLE r
        CREATE INDEX ON mine (id); DROP TABLE mine""",
    "comments and renames": """
        CREATE INDEX a ON t ((n + 1)); ALTER TABLE t ADD CONSTRAINT c CHECK (n > 0)
        COMMENT ON INDEX a IS 'one'; COMMENT ON CONSTRAINT c ON t IS 'two'
        ALTER INDEX a ALTER 1 SET STATISTICS 5; ALTER INDEX a SET (fillfactor = 60)
        ALTER INDEX a RENAME TO b; ALTER TABLE t RENAME CONSTRAINT c TO d
        ALTER TABLE t RENAME n TO m; ALTER TABLE t RENAME TO u""",
    "if not exists": """
        CREATE INDEX IF NOT EXISTS a ON t (n)
        CREATE INDEX IF NOT EXISTS a ON t (code)
        CREATE INDEX CONCURRENTLY IF NOT EXISTS a ON t (code)
        ALTER TABLE t ADD IF NOT EXISTS n int CHECK (n < 0)
        ALTER TABLE IF EXISTS nothing ADD CHECK (false)""",
    "several subcommands": """
        ALTER TABLE t ADD a int DEFAULT 1 CHECK (a > 0) REFERENCES r, ADD UNIQUE (n), DROP at
        ALTER TABLE t ADD b int REFERENCES r
        ALTER TABLE t ADD c serial CHECK (c > 0) NO INHERIT
        ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES t DEFERRABLE, ALTER n SET NOT NULL
        """,
    "meant to stay not valid": """
        ALTER TABLE t ADD CONSTRAINT a CHECK (n < 0) NOT VALID, ADD CHECK (n > 0)
        ALTER TABLE t ALTER n TYPE bigint, ADD CHECK (id > 0)
        ALTER TABLE t ADD CONSTRAINT b CHECK (n > 0); ALTER TABLE t ADD CONSTRAINT c CHECK (n > 0)
        ALTER TABLE t DROP CONSTRAINT b, ADD CONSTRAINT b CHECK (n > 0) NOT VALID
        ALTER TABLE t DROP CONSTRAINT c, ADD CONSTRAINT c CHECK (n < 99)""",
    "partitions": """
        CREATE INDEX a ON p (n)
        CREATE TABLE p22 PARTITION OF p2 FOR VALUES IN (99)
        CREATE TABLE p4 PARTITION OF p FOR VALUES FROM (40) TO (50) PARTITION BY LIST (n)
        ALTER TABLE p DETACH PARTITION p1
        """ + ATTACH,
    "a dropped partition": """
        CREATE INDEX a ON p (n)
        DROP TABLE p21""",
    "partitions first": """
        CREATE INDEX a ON p21 (n); CREATE INDEX b ON p2 (id); CREATE INDEX c ON p1 (id)
        CREATE INDEX d ON p (n)
        CREATE INDEX e ON ONLY p (id); CREATE INDEX incomplete ON ONLY p (id, n)
        ALTER INDEX e ATTACH PARTITION b; ALTER INDEX e ATTACH PARTITION c
        """,
    "an adopted index that a rewrite builds": """
        CREATE INDEX a ON p21 (n); CREATE INDEX b ON ONLY p2 (n); ALTER INDEX b ATTACH PARTITION a
        CREATE INDEX c ON p21 (id); SET dbcoord.online_ddl = off; CREATE INDEX d ON p (id)
        ALTER TABLE p21 SET UNLOGGED""",
    "attach": """
        ALTER TABLE p ADD CONSTRAINT c CHECK (n > 0), ADD FOREIGN KEY (n) REFERENCES r
        ALTER TABLE loose ADD CONSTRAINT c CHECK (n > 0), ADD FOREIGN KEY (n) REFERENCES r
        CREATE INDEX a ON p1 (n); CREATE INDEX b ON loose (n); CREATE INDEX d ON p (n)
        """ + ATTACH,
    "attach a partitioned table": """
        ALTER TABLE p DETACH PARTITION p2; CREATE INDEX a ON p2 (n); CREATE INDEX b ON p (n)
        ALTER TABLE p ATTACH PARTITION p2 FOR VALUES FROM (10) TO (20)""",
    "detach concurrently": """
        ALTER TABLE p1 ADD CONSTRAINT c CHECK (id IS NOT NULL AND id >= 0 AND id < 10)
        ALTER TABLE p DETACH PARTITION p1 CONCURRENTLY""",
    "a parent's constraint after its child's": """
        ALTER TABLE heir ADD CONSTRAINT a CHECK (n > 0); CREATE INDEX i ON heir (n)
        ALTER TABLE base ADD CONSTRAINT a CHECK (n > 0)
        ALTER TABLE p21 ADD CONSTRAINT b CHECK (n > 0)
        ALTER TABLE p ADD CONSTRAINT b CHECK (n > 0)""",
    "a parent's foreign key after its partition's": """
        ALTER TABLE p21 ADD FOREIGN KEY (n) REFERENCES r
        ALTER TABLE p ADD FOREIGN KEY (n) REFERENCES r""",
    "inherit": """
        ALTER TABLE base ADD CONSTRAINT a CHECK (n > 0)
        ALTER TABLE loose ADD CONSTRAINT a CHECK (n > 0); CREATE INDEX i ON loose (n)
        ALTER TABLE loose INHERIT base
        ALTER TABLE t ADD CONSTRAINT a CHECK (n > 0), INHERIT base
        ALTER TABLE heir ADD CONSTRAINT b CHECK (n < 99)
        CREATE TABLE last () INHERITS (heir)""",
    "like": """
        CREATE INDEX a ON t (n); COMMENT ON INDEX a IS 'one'; ALTER TABLE t ADD CHECK (n > 0)
        CREATE TABLE u (LIKE t INCLUDING ALL)""",
    "cluster on and replica identity": """
        CREATE INDEX a ON t (n); CREATE INDEX b ON t (code); ALTER TABLE t ADD CHECK (n > 0)
        ALTER TABLE t CLUSTER ON a; ALTER TABLE t REPLICA IDENTITY USING INDEX t_pkey
        CREATE INDEX c ON loose (n); CLUSTER loose USING c""",
    "type changes": """
        CREATE INDEX a ON t (n); CREATE INDEX b ON t (code)
        ALTER TABLE t ADD CHECK (code <> ''), ADD FOREIGN KEY (n) REFERENCES r
        ALTER TABLE t ALTER code TYPE text
        ALTER TABLE t ALTER n TYPE bigint
        ALTER TABLE r ALTER id TYPE bigint
        ALTER TABLE p ADD m int; CREATE INDEX c ON p (m)
        ALTER TABLE p ALTER m TYPE bigint""",
    "set not null and validate": """
        ALTER TABLE t ADD CONSTRAINT a CHECK (n IS NOT NULL), ADD CONSTRAINT b CHECK (n > 0)
        ALTER TABLE t ALTER n SET NOT NULL; ALTER TABLE t VALIDATE CONSTRAINT b""",
    "rebuilds": """
        CREATE INDEX a ON t (n); CREATE INDEX b ON t (code); CREATE INDEX c ON p (n)
        CREATE INDEX d ON loose (n); CREATE INDEX e ON heir (n); CREATE INDEX f ON r (id)
        REINDEX INDEX a
        REINDEX INDEX CONCURRENTLY b
        REINDEX TABLE p
        VACUUM FULL loose
        TRUNCATE heir
        REINDEX TABLE CONCURRENTLY r""",
    "procedural code": """
        DO $$BEGIN FOR i IN 1..2 LOOP CREATE INDEX ON t (n); COMMIT; END LOOP; END$$
        DO $$BEGIN EXECUTE 'ALTER TABLE t ADD CHECK (n > 0)'; END$$
        DO $$BEGIN CREATE INDEX ON t (code); RAISE 'undo'; EXCEPTION WHEN OTHERS THEN END$$
        BEGIN; SAVEPOINT a; CREATE INDEX ON t (id); ROLLBACK TO a; COMMIT
        """,
    "inside another statement": f"""
        ALTER TABLE loose ADD CHECK (n > 0)
        CREATE FUNCTION attach() RETURNS int LANGUAGE sql AS '{ATTACH}; SELECT 1'
        CREATE TABLE u AS SELECT attach()""",
}


def migrate(db, script, way, before_script=lambda: None):
    """In the background, most indexes are still unbuilt when the next line meets them."""
    db.admin.run(f"DROP SCHEMA IF EXISTS s CASCADE; SET LOCAL search_path = s; {TABLES}")
    session = (db.connect if way == "plain" else lambda **options: migrator(db, **options))(
        options="-c search_path=s,public")
    session.run(f"SET dbcoord.ddl_background = {way == 'background'}")
    before_script()
    for line in script.strip().splitlines():
        session.run(line)
    return session


def compare(db, script):
    migrate(db, script, "plain")
    plain = schema(db, "s")
    migrate(db, script, "online").run(RELEASE)
    assert schema(db, "s") == plain
    session = migrate(db, script, "background")
    session.run(RELEASE)
    session.run(FINISH)
    assert schema(db, "s") == plain


@pytest.mark.parametrize("name", SCRIPTS)
def test_same_schema_as_plain(db, name):
    compare(db, SCRIPTS[name])


def test_cluster_of_a_partitioned_table(db, installation):
    if installation.major < 15:
        pytest.skip("it cannot be clustered")
    compare(db, "CREATE INDEX a ON p (n); CREATE UNIQUE INDEX ON p (id, n) NULLS NOT DISTINCT\n"
                "CLUSTER p USING a")


def test_the_constraints_of_18(db, installation):
    if installation.major < 18:
        pytest.skip("it has none of these")
    compare(db, """
        ALTER TABLE t ADD CONSTRAINT a NOT NULL n NOT VALID, ADD CHECK (n > 0)
        ALTER TABLE t ADD CHECK (n < 0) NOT ENFORCED
        ALTER TABLE t ADD CONSTRAINT b CHECK (n < 99), ADD NOT NULL code
        ALTER TABLE t ADD v int GENERATED ALWAYS AS (n + 1) VIRTUAL
        ALTER TABLE t ADD CHECK (v > 1)
        ALTER TABLE t ALTER v SET NOT NULL
        ALTER TABLE t ADD CONSTRAINT k FOREIGN KEY (n) REFERENCES r
        ALTER TABLE t ALTER CONSTRAINT k NOT ENFORCED""")


def test_event_triggers_see_the_users_commands_and_no_others(db):
    db.admin.run("""
        CREATE TABLE seen (n serial, event text, tag text, object text);
        CREATE FUNCTION see() RETURNS event_trigger LANGUAGE plpgsql AS $$
        BEGIN
            INSERT INTO public.seen (event, tag) VALUES (tg_event, tg_tag);
            IF tg_event = 'ddl_command_end' THEN
                INSERT INTO public.seen (tag, object)
                SELECT command_tag, object_identity FROM pg_event_trigger_ddl_commands();
            ELSIF tg_event = 'sql_drop' THEN
                INSERT INTO public.seen (tag, object)
                SELECT original, object_identity FROM pg_event_trigger_dropped_objects() ORDER BY 2;
            END IF;
        END $$;
        CREATE EVENT TRIGGER a ON ddl_command_start EXECUTE FUNCTION see();
        CREATE EVENT TRIGGER b ON ddl_command_end EXECUTE FUNCTION see();
        CREATE EVENT TRIGGER c ON sql_drop EXECUTE FUNCTION see()""")
    script = "\n".join([SCRIPTS["generated names"].strip(), SCRIPTS["attach"].strip(),
                        "ALTER TABLE t ADD UNIQUE (n), ALTER code SET NOT NULL",
                        "DROP INDEX t_n_idx, d"])
    seen = []
    for way in ("plain", "online"):
        migrate(db, script, way, lambda: db.admin.run("TRUNCATE seen")).run(RELEASE)
        seen.append(db.admin.all("SELECT event, tag, object FROM seen"
                                 " WHERE concat(object) !~ 'RI_Constraint' ORDER BY n"))
    assert seen[0] == seen[1]
    assert {(None, "CREATE INDEX", "s.t_n_idx1"), (None, "true", "s.t_n_idx")} <= set(seen[0])


@pytest.mark.parametrize("statement", [
    "ALTER TABLE p RENAME v TO m", "DROP INDEX a", "DROP INDEX b", "CREATE INDEX ON t (n)",
    "COMMENT ON INDEX b IS 'one'", "ALTER TABLE t CLUSTER ON b"])
def test_statements_find_the_indexes_that_a_dump_left_out(make_db, statement):
    db, restored = make_db(), make_db(extension=False)
    script = """
        ALTER TABLE p ADD v int; CREATE INDEX a ON p (v)
        CREATE INDEX b ON t (code); CREATE INDEX ON t (n)"""
    migrate(db, f"{script}\n{statement}", "plain")
    plain = schema(db, "s")

    migrate(db, script, "background", lambda: hold_jobs(db))
    db.server.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", dbname=restored.name,
                  input=db.server.run("pg_dump", dbname=db.name))
    session = restored.connect(options="-c search_path=s,public")
    assert session.one("SELECT to_regclass('b')") is None
    session.run("LOAD 'dbcoord'; SET dbcoord.online_ddl = on")
    session.run(statement)
    # Until this statement commits, no worker can build what it has brought back.
    assert 'waiting for index "b"' not in str(session.notices)
    session.run(FINISH)
    assert schema(restored, "s") == plain


def test_a_table_that_is_swapped_in_during_the_wait_is_the_one_that_is_checked(db):
    session = migrate(db, "SET lock_timeout = 0", "online")
    swap = open_transaction(db, "ALTER TABLE s.t RENAME TO old; ALTER TABLE s.loose RENAME TO t;"
                                " UPDATE s.t SET n = 0")
    adding = start_blocked(db, session, "ALTER TABLE t ADD CHECK (n > 0)")
    swap.run("COMMIT")
    with raises("23514"):
        adding.result(PATIENCE)
