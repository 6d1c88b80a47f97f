"""The migration tools of examples/."""

import functools
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from installation import CHECKOUT, exclusively

CURRENT_RELEASES = ["django=6.0", "alembic=1.18", "psycopg=3.3", "psycopg2"]


@functools.lru_cache(maxsize=None)
def current_python():
    """A Python with today's Django and Alembic. The distribution's are years older."""
    if not shutil.which("micromamba"):
        pytest.skip("the current releases of Django and Alembic need micromamba")
    with exclusively(CHECKOUT / "build" / "conda"):
        return subprocess.check_output([CHECKOUT / "tools" / "conda-prefix", *CURRENT_RELEASES],
                                       text=True).strip() + "/bin/python"


class Tool(NamedTuple):
    name: str
    words: list
    versions_query: str
    versions: list

    @property
    def directory(self):
        return self.name.removeprefix("old ")

    @property
    def command(self):
        if self.words[0] != "python":
            return self.words
        return [sys.executable if self.name.startswith("old ") else current_python(),
                *self.words[1:]]


ALEMBIC = Tool("alembic", ["python", "-m", "alembic", "upgrade", "head"],
               "SELECT version_num FROM alembic_version", ["2"])
ACTIVERECORD = Tool("activerecord", ["ruby", "migrate.rb"],
                    "SELECT version FROM schema_migrations", ["1", "2"])
NODE = Tool("node-pg-migrate", ["node", "migrate.mjs"], "SELECT name FROM pgmigrations",
            ["1700000000001_create-widgets", "1700000000002_index-widgets"])
DBMATE = Tool("dbmate", ["./migrate"], "SELECT version FROM schema_migrations", ["1", "2"])
DJANGO = Tool("django", ["python", "manage.py", "guarded_migrate"],
              "SELECT name FROM django_migrations",
              ["0001_dbcoord", "0002_create_widgets", "0003_index_widgets"])
DRIZZLE = Tool("drizzle", ["node", "migrate.mjs"],
               "SELECT count(*) FROM drizzle.__drizzle_migrations", [2])
KNEX = Tool("knex", ["node", "migrate.mjs"], "SELECT name FROM knex_migrations",
            ["1_create_widgets.mjs", "2_index_widgets.mjs"])
TYPEORM = Tool("typeorm", ["node", "migrate.mjs"], "SELECT name FROM migrations",
               ["CreateWidgets1700000000001", "IndexWidgets1700000000002"])
OLD_ALEMBIC, OLD_DJANGO = ALEMBIC._replace(name="old alembic"), DJANGO._replace(name="old django")


def tools(*some):
    return pytest.mark.parametrize("tool", some, ids=lambda tool: tool.name)


def install(db, schema="coord"):
    """Install as the manual recommends. Only `admin` has the schema on its search_path."""
    db.admin.run(f"""CREATE SCHEMA coord; GRANT USAGE ON SCHEMA coord TO PUBLIC;
                     CREATE EXTENSION dbcoord SCHEMA {schema};
                     SET search_path = public, coord""")
    return db
