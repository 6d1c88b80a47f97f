"""The manual's SQL runs, and the reference leaves nothing out."""

import re

import pytest

from installation import CHECKOUT

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
REFERENCE = CHECKOUT / "docs" / "reference.md"


def sql_blocks(page):
    return re.findall(r"^```sql\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if p.exists() and sql_blocks(p)],
                         ids=lambda p: p.name)
def test_sql_examples_run(make_db, page):
    """A page's blocks run in order, in one session on a new database."""
    script = "".join(sql_blocks(page))
    db = make_db(extension="CREATE EXTENSION" not in script)
    output = db.server.run("psql", "-XAt", "-v", "ON_ERROR_STOP=1",
                           dbname=db.name, input=f"{script}SELECT 'the end';")
    assert output.splitlines()[-1] == "the end"


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-"))
            for heading in re.findall(r"^#+ (.*)", target.read_text(), re.M)], anchor


def test_reference_is_complete(db):
    db.admin.run("LOAD 'dbcoord'")
    names = {name for [name] in db.admin.all("""
        SELECT regexp_replace(proname, '(?<=^coord_backfill_|^coord_run_).*', '')
              FROM pg_proc WHERE proname LIKE 'coord\\_%'
        UNION SELECT unnest(proargnames) FROM pg_proc
              WHERE proname LIKE 'coord\\_%' AND proname !~ '^coord_run_' AND proargmodes IS NULL
        UNION SELECT unnest(ARRAY[table_name, column_name]::text[])
              FROM information_schema.columns WHERE table_name LIKE 'coord\\_%'
        UNION SELECT relname::text FROM pg_class WHERE relname LIKE 'coord\\_%' AND relkind = 'S'
        UNION SELECT name FROM pg_settings WHERE name LIKE 'dbcoord.%'""")}
    for source in (CHECKOUT / "src").rglob("*.c"):
        names.update(re.findall(r'"(coord_\w+)(?<!_pkey)(?<!_name)(?<!_expiry)"',
                                source.read_text()))
    assert {"coord_lock", "dbcoord.pace_ddl", "coord_queue_full", "blocked_by"} <= names
    assert names - set(re.findall(r"\w+(?:\.\w+)?", REFERENCE.read_text())) == set()
