"""Statements that would stall a big table draw a warning on a tiny one, with no traffic."""

import pytest

from pacing import paced

TABLES = """
    CREATE DOMAIN amount AS int;
    CREATE TABLE other (id int PRIMARY KEY);
    CREATE TABLE t (id int PRIMARY KEY, n int, code varchar(9) CHECK (code <> ''), note varchar(9),
                    total amount);
    CREATE TABLE p (id int) PARTITION BY LIST (id);
    CREATE TABLE rest PARTITION OF p DEFAULT; CREATE TABLE loose (id int);
    CREATE MATERIALIZED VIEW m AS TABLE other"""

ONLINE = [
    "CREATE INDEX ON t (n)", "CREATE INDEX ON p (id)", "ALTER TABLE t ADD CHECK (n > 0)",
    "ALTER TABLE t ADD FOREIGN KEY (n) REFERENCES other", "CREATE UNIQUE INDEX ON t (n)",
    "ALTER TABLE t ADD UNIQUE (n)", "ALTER TABLE t ALTER n SET NOT NULL",
    "ALTER TABLE t ADD CHECK (n > 0), ALTER n SET NOT NULL", "ALTER TABLE p ADD CHECK (id > 0)",
    "ALTER TABLE t ADD m int CHECK (m > 0)", "LOCK t; CREATE INDEX ON t (n)"]
HAZARDS = [
    "LOCK other; CREATE UNIQUE INDEX ON t (n)", "LOCK t; ALTER TABLE t ALTER n SET NOT NULL",
    "ALTER TABLE t ADD m float DEFAULT random(), ADD CHECK (n > 0)",
    "ALTER TABLE t ALTER n TYPE bigint",
    "ALTER TABLE t ALTER code TYPE text", "ALTER TABLE t ADD m float DEFAULT random()",
    "ALTER TABLE t ADD m serial", "ALTER TABLE t ADD m int GENERATED ALWAYS AS (n) STORED",
    "ALTER TABLE t ADD m int; UPDATE t SET m = 1", "LOCK t; CREATE TABLE copy AS TABLE t",
    "LOCK t; DO $$BEGIN FOR i IN 1..9 LOOP DELETE FROM t WHERE n = i; END LOOP; END$$",
    "ALTER TABLE t ADD CONSTRAINT c CHECK (n > 0) NOT VALID; ALTER TABLE t VALIDATE CONSTRAINT c",
    "ALTER TABLE p ATTACH PARTITION loose FOR VALUES IN (1)",
    "CREATE TABLE one PARTITION OF p FOR VALUES IN (1)",
    "ALTER DOMAIN amount ADD CHECK (VALUE > 0)",
    "ALTER TABLE t SET UNLOGGED", "CLUSTER t USING t_pkey", "VACUUM FULL t", "REINDEX INDEX t_pkey",
    "REFRESH MATERIALIZED VIEW m", "LOCK t; TABLE other"]
HARMLESS = [
    "ALTER TABLE t ADD m int DEFAULT 1", "ALTER TABLE t ADD m int REFERENCES other",
    "ALTER TABLE t ALTER note TYPE text", "ALTER TABLE t ADD CHECK (n > 0) NOT VALID",
    "ALTER TABLE t RENAME n TO m", "ALTER TABLE t DROP n", "TRUNCATE t", "DROP TABLE t",
    "UPDATE t SET n = 1", "LOCK t; INSERT INTO t VALUES (1)",
    "CREATE INDEX CONCURRENTLY ON t (n)", "VACUUM ANALYZE t",
    "CREATE TABLE n (id int); CREATE UNIQUE INDEX ON n (id); UPDATE n SET id = 1",
    "CREATE TABLE n (id int REFERENCES t)", "LOCK t; UPDATE t SET n = 1 WHERE id = 1"]


@pytest.mark.parametrize("online, expected", [
    ("off", []), ("limit", ONLINE + HAZARDS), ("on", HAZARDS)])
def test_which_statements_draw_it(db, online, expected):
    session, warned = paced(db, online=online), []
    for number, statement in enumerate(ONLINE + HAZARDS + HARMLESS):
        for connection in (db.admin, session):
            connection.run(f"CREATE SCHEMA IF NOT EXISTS s{number}; SET search_path = s{number}")
        db.admin.run(TABLES)
        session.notices.clear()
        session.run(statement)
        warned += [statement for notice in session.notices if notice.startswith("WARNING")]
    assert warned == expected
    assert db.admin.one("SELECT count(*) FROM public.coord_events WHERE event = 'ddl hazard'"
                        " AND datname = current_database()") == len(expected)


def test_it_names_the_table_and_the_online_way(db):
    db.admin.run('CREATE TABLE "Odd one" ("a b" int)')
    session, warnings = paced(db, online="limit"), []
    session.conn.add_notice_handler(
        lambda n: warnings.append((n.message_primary, n.constraint_name, n.message_hint)))
    session.run('ALTER TABLE "Odd one" ADD UNIQUE ("a b")')
    assert warnings == [(
        'this statement read all of table "public.Odd one" while blocking it', "coord_ddl_hazard",
        "Build the index CONCURRENTLY, and add the key USING INDEX. The columns of a primary key"
        " must be NOT NULL by then.\nRun each of these in a transaction of its own:\n"
        'CREATE UNIQUE INDEX CONCURRENTLY "Odd one_a b_key" ON "Odd one" ("a b");\n'
        'ALTER TABLE "Odd one" ADD CONSTRAINT "Odd one_a b_key" UNIQUE'
        ' USING INDEX "Odd one_a b_key";')]
