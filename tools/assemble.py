"""Make portable/dbcoord.sql and portable/drop.sql. With --check, say if they are out of date.

The parts are plain SQL. This adds what it takes to install them in any schema, and again, and
puts the extension's own statement in the place of each line "-- Shared: FIRST WORDS".
"""

import re
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
PORTABLE = CHECKOUT / "portable"
SCRIPTS = "".join(path.read_text() for pattern in ("dbcoord--1.0.sql", "*--*--*", "1.2/*.sql")
                  for path in sorted((CHECKOUT / "sql").glob(pattern)))
STATEMENT = r"(?:--[^\n]*|'[^']*'|\$\$.*?\$\$|[^;])*;"
CREATED = r"^CREATE (?:OR REPLACE )?(FUNCTION|PROCEDURE|TABLE|VIEW|SEQUENCE|DOMAIN) (coord_\w+)"
RELATIONS = ("VIEW", "TABLE", "SEQUENCE")


def shared(beginning: str) -> list[str]:
    return re.findall(rf"^{re.escape(beginning)}\b{STATEMENT}", SCRIPTS, re.M | re.S)


def qualified(sql: str, names: set[str]) -> str:
    """Not in comments or strings, nor where a routine's name qualifies its argument."""
    return re.sub(r"--[^\n]*|'[^']*'|\bcoord_\w+\b(?!\.)",
                  lambda word: f"@schema@.{word[0]}" if word[0] in names else word[0], sql)


def repeatable(sql: str) -> str:
    sql = re.sub(r"^CREATE (FUNCTION|PROCEDURE|VIEW|TRIGGER)", r"CREATE OR REPLACE \1", sql,
                 flags=re.M)
    sql = re.sub(r"^CREATE (TABLE|SEQUENCE|INDEX|UNIQUE INDEX)", r"\g<0> IF NOT EXISTS", sql,
                 flags=re.M)
    return re.sub(r"^(CREATE DOMAIN|CREATE CONSTRAINT|ALTER TABLE \S+ ADD CONSTRAINT)[^;]*;",
                  r"DO $$ BEGIN\n    \g<0>\nEXCEPTION WHEN duplicate_object THEN END $$;", sql,
                  flags=re.M)


def assemble() -> dict[str, str]:
    frame, *parts = (path.read_text() for path in sorted((PORTABLE / "parts").glob("*.sql")))
    body = re.sub(r"^-- Shared: (.*)", lambda line: shared(line[1])[-1], "\n".join(parts),
                  flags=re.M)
    before, script, after = frame.split("$script$")
    objects = re.findall(CREATED, body + script, re.M)
    comments = [comment for kind, name in objects
                for comment in shared(f"COMMENT ON {kind} {name}")[-1:]]
    script = script.replace("@parts@", body + "\n" + "\n".join(comments) + "\n")
    script = repeatable(qualified(script, {name for _, name in objects}))

    def named(*kinds: str) -> list[str]:
        return [name for kind, name in objects if kind in kinds]

    [version] = re.findall(r"^default_version = '(.*)'", (CHECKOUT / "dbcoord.control").read_text(),
                           re.M)
    drops = [("VIEW", named("VIEW")), ("ROUTINE", named("FUNCTION", "PROCEDURE")),
             *((kind, named(kind)) for kind in ("TABLE", "SEQUENCE", "DOMAIN"))]
    # These call our routines, which in turn take the tables' rows and so go before the tables.
    detach = [f"DROP TRIGGER {name} ON {table};\n" for name, table in re.findall(
        r"^CREATE (?:CONSTRAINT )?TRIGGER (\w+) [^;]*? ON (\w+)", body, re.M)]
    detach += [f"ALTER TABLE {table} DROP CONSTRAINT {name};\n" for table, name in re.findall(
        r"^ALTER TABLE (\w+) ADD CONSTRAINT (\w+)", body, re.M)]
    return {
        "dbcoord.sql": "$script$".join([before, script, after]).replace("@version@", version)
                                 .replace("@relations@", ",".join(named(*RELATIONS))),
        "drop.sql": "-- Removes the portable edition that search_path finds, with its data.\n"
                    "-- tools/assemble.py makes this file.\n\nDO $$ BEGIN\n" + "".join(detach)
                    + "".join(f"DROP {kind}\n    " + ",\n    ".join(names) + ";\n"
                              for kind, names in drops) + "END $$;\n",
    }


def main() -> None:
    for name, text in assemble().items():
        if sys.argv[1:] != ["--check"]:
            (PORTABLE / name).write_text(text)
        elif (PORTABLE / name).read_text() != text:
            sys.exit(f"portable/{name} is out of date: run make format")


if __name__ == "__main__":
    main()
