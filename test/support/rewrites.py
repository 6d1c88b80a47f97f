"""Running advice, with the plain statement in another schema as the oracle."""

import re


def statements_in(hint):
    """The SQL of a hint. The lines inside a DO block are indented, or end it."""
    sql = hint.partition("\nRun each of these in a transaction of its own:\n")[2]
    return re.split(r";\n(?! |END)", sql[:-1]) if sql else []


def dump(db, schema):
    """Without the schema's name, or the order of columns."""
    text = db.server.run("pg_dump", "--schema-only", f"--schema={schema}", dbname=db.name)
    text = re.sub(r"(?m)^(--|\\(un)?restrict).*", "", re.sub(rf"\b{schema}\b", "s", text))
    return sorted(sorted(line.rstrip(",") for line in statement.strip().splitlines())
                  for statement in text.split(";\n"))


def rows(db, table):
    return db.admin.all(f"SELECT to_jsonb(r)::text FROM {table} r ORDER BY 1")


def assert_same(db, *tables):
    """Schema "online" has become what "plain" has."""
    assert dump(db, "online") == dump(db, "plain")
    assert not db.admin.all("SELECT FROM pg_index WHERE NOT indisvalid")
    for table in tables:
        assert rows(db, f"online.{table}") == rows(db, f"plain.{table}")
