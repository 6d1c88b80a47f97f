"""Random migrations mean online what they mean on plain PostgreSQL.

ONLINE_ROUNDS sets how many there are, and ONLINE_SEED the first one's seed.
"""

import collections
import os
import random

import psycopg
import pytest

from guards import GUARD, RELEASE
from online_ddl import check_indexes, jobs, schema

ROUNDS = int(os.environ.get("ONLINE_ROUNDS", 40))
SEED = int(os.environ.get("ONLINE_SEED", 0))

TABLES = """
    DROP SCHEMA IF EXISTS s CASCADE; CREATE SCHEMA s;
    CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1 + 0';
    CREATE TABLE r (id int PRIMARY KEY, a int, b int, c text);
    CREATE TABLE t (id int, a int CONSTRAINT k1 CHECK (a > 0), b int, c varchar(20));
    CREATE TABLE p (id int, a int, b int, c varchar(20)) PARTITION BY RANGE (id);
    CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
    CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (40) PARTITION BY RANGE (id);
    CREATE TABLE p21 PARTITION OF p2 DEFAULT;
    CREATE TABLE loose (LIKE p);
    CREATE TABLE base (LIKE p);
    CREATE TABLE heir () INHERITS (base);
    INSERT INTO r SELECT id, id, id, id FROM generate_series(1, 60) id;
    INSERT INTO t SELECT id, id % 9 + 1, nullif(id, 7), c FROM r;
    INSERT INTO p SELECT * FROM t WHERE id < 30;
    INSERT INTO loose SELECT * FROM t WHERE id BETWEEN 40 AND 49;
    INSERT INTO heir TABLE t;
    ALTER TABLE t ADD CONSTRAINT k2 FOREIGN KEY (a) REFERENCES r ON DELETE CASCADE;
    CREATE INDEX i1 ON t (c); CREATE INDEX i2 ON p (a); CREATE INDEX i3 ON t (f(a))"""

CHOICES = {
    "table": "t t t t t p p p1 p2 p21 loose base heir r".split(),
    "column": "id id a a b c x y".split(),
    "int": "id a a b x y".split(),
    "index": "i1 i2 i3 i4 i5 t_a_idx p_id_idx".split(),
    "name": "k1 k2 k3 k4".split(),
    "named": ["", "", "CONSTRAINT {name}"],
    "value": ["NULL", "0", "1", "3", "99"],
    "key": ["{column}", "id, {column}", "{column} DESC", "lower(c)", "f({int})",
            "(10 / ({int} - 3))"],
    "tail": ["", "", "", "WHERE {int} > 3", "INCLUDE (b)", "WITH (fillfactor = 50)"],
    "test": ["{int} > 0", "{int} >= 0", "{int} > 3", "{int} IS NOT NULL", "f({int}) > 0",
             "{int} IS NULL OR {int} < 70", "c <> ''", "10 / ({int} - 3) < 99"],
    "later": ["", "", "", "", "NOT VALID"],
    "default": ["", "", "DEFAULT {value}", "DEFAULT {value}", "DEFAULT 1 + (random() * 0)::int"],
    "inline": ["", "", "CHECK ({test})", "REFERENCES r", "NOT NULL", "UNIQUE"],
    "command": [
        *["ADD {named} CHECK ({test}) {later}", "ALTER {column} SET NOT NULL",
          "ADD {named} FOREIGN KEY ({int}) REFERENCES r {later}", "ADD x int {default} {inline}",
          "ADD y int {default} {inline}", "DROP CONSTRAINT IF EXISTS {name}"] * 2,
        "ADD {named} UNIQUE (id, {column})", "ADD {named} UNIQUE ({column})",
        "ADD {named} UNIQUE (id) DEFERRABLE", "ADD {named} PRIMARY KEY (id)",
        "ADD PRIMARY KEY (id, {column})", "ADD PRIMARY KEY USING INDEX {index}",
        "ALTER {column} DROP NOT NULL", "ALTER {int} SET DEFAULT {value}", "DROP IF EXISTS {int}",
        "ALTER c TYPE varchar(30)", "ALTER {int} TYPE bigint", "VALIDATE CONSTRAINT {name}",
        "CLUSTER ON {index}"],
    "statement": [
        *["ALTER TABLE {table} {command}"] * 10, *["ALTER TABLE {table} {command}, {command}"] * 3,
        *["CREATE INDEX ON {table} ({key}) {tail}", "DROP INDEX IF EXISTS {index}",
          "CREATE INDEX IF NOT EXISTS {index} ON {table} ({key}) {tail}"] * 3,
        *["CREATE UNIQUE INDEX {index} ON {table} (id, {key})"] * 2, "DROP INDEX {index}, {index}",
        "CREATE UNIQUE INDEX ON {table} ({key}) {tail}", "CREATE INDEX ON ONLY p ({column})",
        "ALTER INDEX IF EXISTS {index} RENAME TO {index}", "COMMENT ON INDEX {index} IS 'it''s'",
        "ALTER TABLE {table} RENAME {column} TO y", "ALTER TABLE loose INHERIT base",
        "ALTER TABLE p ATTACH PARTITION loose FOR VALUES FROM (40) TO (50)",
        "ALTER TABLE p DETACH PARTITION p1", "CREATE TABLE copy (LIKE {table} INCLUDING ALL)",
        "CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (50) TO (60)",
        *["INSERT INTO {table} (id, a) VALUES ({value}, {value})",
          "UPDATE {table} SET {int} = {value} WHERE id = 5"] * 2,
        "DELETE FROM {table} WHERE id = {value}", "UPDATE {table} SET b = id WHERE b IS NULL",
        "TRUNCATE {table}", "ANALYZE {table}", "CLUSTER t USING {index}", "DROP FUNCTION f",
        "CREATE OR REPLACE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT -$1'",
        "SELECT indexrelid::regclass::text, indisvalid FROM pg_index"
        " WHERE indrelid = '{table}'::regclass ORDER BY 1",
        "SELECT conname, convalidated FROM pg_constraint"
        " WHERE conrelid = '{table}'::regclass ORDER BY 1"],
}


class Dice(random.Random):
    def __getitem__(self, choice):
        return self.choice(CHOICES[choice]).format_map(self)

    def transaction(self):
        """The strings to send. Most errors are contained, so that what follows them counts."""
        statements = [self["statement"] for _ in range(self.randint(1, 5))]
        form = self.choice(["bare", "block", "block", "string", "do"])
        if form == "bare":
            return statements
        if form == "string":
            return ["; ".join(statements[:3])]
        if form == "do":
            return ["DO $do$BEGIN " + "".join(
                f"BEGIN EXECUTE $s${statement}$s$; EXCEPTION WHEN OTHERS THEN"
                " RAISE WARNING 'caught %', SQLSTATE; END; " for statement in statements)
                + "END$do$"]
        sent = [self.choice(["BEGIN"] * 4 + ["BEGIN ISOLATION LEVEL REPEATABLE READ"])]
        for statement in statements:
            sent += ["SAVEPOINT a", statement, *["ROLLBACK TO a"] * (self.random() < 0.15)]
        return [*sent, self.choice(["COMMIT"] * 5 + ["ROLLBACK"])]


def send(session, statement):
    session.notices.clear()
    try:
        cursor = session.run(statement)
    except psycopg.DatabaseError as error:
        if session.conn.info.transaction_status.name == "INERROR":
            session.run("ROLLBACK TO a")
        return error.sqlstate, error.diag.constraint_name
    return (cursor.statusmessage, cursor.description and cursor.fetchall(),
            [notice for notice in session.notices if "caught" in notice])


def rows(db):
    return [db.admin.all(f"SELECT * FROM ONLY s.{table} AS row ORDER BY row::text")
            for table in "r t p1 p21 loose base heir".split()]


@pytest.mark.timeout(0 if "ONLINE_ROUNDS" in os.environ else 300)
def test_online_is_plain(make_db):
    plain_db, online_db = make_db(extension=False), make_db()
    plain, online = (db.connect(options="-c search_path=s,public") for db in (plain_db, online_db))
    online.run("LOAD 'dbcoord'; SET dbcoord.online_ddl_min_size = 0")
    outcomes = collections.Counter()

    for seed in range(SEED, SEED + ROUNDS):
        dice = Dice(seed)
        script = [sent for _ in range(4) for sent in dice.transaction()]
        plain.run(TABLES)
        online.run(TABLES)
        online.run(GUARD)
        online.run(f"SET dbcoord.ddl_background = {seed % 7 == 6}")
        for number, sent in enumerate(script):
            if seed % 7 == 6 and "pg_index" in sent:  # It may show what is not yet built.
                continue
            expected = send(plain, sent)
            assert send(online, sent) == expected, f"seed {seed}:\n" + "\n".join(
                script[:number + 1])
            outcomes[expected[0]] += 1
        assert online.one(RELEASE)
        if seed % 7 == 6:
            online.run("CALL coord_ddl_finish()")

        where = f"seed {seed}:\n" + "\n".join(script)
        assert schema(online_db, "s") == schema(plain_db, "s"), where
        assert rows(online_db) == rows(plain_db), where
        assert jobs(online_db, "name, phase") in ([], jobs(online_db, "name, text 'waiting for old"
                                                                      " snapshots'")), where
        if not any("REPLACE FUNCTION" in sent for sent in script):
            check_indexes(online_db)

    assert {"ALTER TABLE", "CREATE INDEX", "DROP INDEX", "23505", "23514"} <= set(outcomes)
