"""A failover to a standby on which dbcoord was never installed."""

import psycopg
import pytest

from harness import Database, raises
from installation import StockInstallation

LOCK = "SELECT coord_lock('account', 42, session => true)"


@pytest.fixture
def bare():
    with StockInstallation() as installation:
        yield installation


def test_it_replicates_and_serves_once_it_has_the_files(bare, make_server, installation):
    db = Database(make_server())
    migrator, app = db.role(), db.role()
    db.admin.run(f"ALTER ROLE {migrator} SET session_preload_libraries = dbcoord")
    assert db.connect(migrator).one("SHOW dbcoord.max_waiters") == "-1"

    db.server = make_server(installation=bare, primary=db.server)
    assert db.connect().one("SELECT pg_promote()")
    with pytest.raises(psycopg.OperationalError, match='could not access file "dbcoord"'):
        db.connect(migrator)
    session = db.connect(app)
    with raises("58P01"):
        session.run(LOCK)
    db.connect().run(f"CREATE TABLE t (); ALTER TABLE t ADD n int; GRANT ALL ON t TO {app}")

    installation.make("install", f"DESTDIR={bare.root}")
    assert session.one(LOCK) and db.connect(migrator).one("SELECT coord_migrate_guard()")
