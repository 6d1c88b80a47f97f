"""The table of leases as a member of the extension, the cost of its sweep, and its gauges."""

import re

import pytest

from harness import raises
from leasing import HOUR, acquire, add_expired, check, expire, live, release, renew, stored


def test_search_path_changes_nothing(make_db):
    db = make_db(extension=False)
    db.admin.run("""
        CREATE SCHEMA first; CREATE SCHEMA ext; CREATE SCHEMA decoy;
        CREATE EXTENSION dbcoord SCHEMA first;
        ALTER EXTENSION dbcoord SET SCHEMA ext;
        CREATE TABLE decoy.coord_lease_store (LIKE ext.coord_lease_store);
        CREATE TEMP TABLE coord_lease_store (LIKE ext.coord_lease_store);
        CREATE SEQUENCE decoy.coord_lease_tokens START 1000;
        CREATE FUNCTION decoy.clock_timestamp() RETURNS timestamptz RETURN 'infinity'::timestamptz;
        CREATE FUNCTION decoy.always(text, text) RETURNS boolean RETURN true;
        CREATE OPERATOR decoy.= (FUNCTION = decoy.always, LEFTARG = text, RIGHTARG = text);
        SET search_path = pg_temp, decoy, pg_catalog, ext""")
    assert [acquire(db.admin, owner) for owner in "aba"] == [1, None, 1]
    assert check(db.admin, 1) and renew(db.admin, 1)
    assert live(db.admin) == [("a", 1)]
    assert db.admin.all("TABLE pg_temp.coord_lease_store UNION TABLE decoy.coord_lease_store") == []
    assert release(db.admin, 1)


@pytest.mark.parametrize("change", [
    "ALTER EXTENSION dbcoord DROP VIEW coord_leases; DROP VIEW coord_leases;"
    " ALTER TABLE coord_lease_store DROP COLUMN owner CASCADE",
])
def test_an_altered_table_gives_an_error(db, change):
    db.admin.run(change)
    with raises("55000"):
        acquire(db.admin, "a")


def test_sweeps_stay_short_behind_an_old_snapshot(db):
    add_expired(db.admin, 2080)
    per_page = db.admin.one("SELECT count(*) FROM coord_lease_store WHERE ctid < '(1,0)'")
    reader = db.connect()
    reader.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    db.admin.run("DELETE FROM coord_lease_store WHERE id::int <= 2000")

    session = db.connect()
    session.run("BEGIN")
    read = "SELECT pg_stat_get_xact_tuples_returned('coord_lease_store'::regclass)"
    session.run(f"SELECT coord_lease_acquire('job', n, 'a', {HOUR}) FROM generate_series(1, 40) n")
    assert session.one(read) <= 40 * per_page and stored(session) == 40


def test_a_renewal_is_a_hot_update(db):
    token = acquire(db.admin, "a")
    db.admin.run("BEGIN")
    assert renew(db.admin, token) and db.admin.one(
        "SELECT pg_stat_get_xact_tuples_hot_updated('coord_lease_store'::regclass)") == 1


def test_gauges(db):
    def gauge(name):
        text = db.admin.one("SELECT coord_metrics()")
        assert f"# TYPE dbcoord_{name} gauge\n" in text
        return {scope: float(value) for scope, value in re.findall(
            rf'^dbcoord_{name}{{database="{db.name}",scope="(.*)"}} (.*)$', text, re.M)}

    assert gauge("leases") == {}
    tokens = [acquire(db.admin, "a", id=n) for n in range(4)]
    db.admin.run(f"SELECT coord_lease_acquire('leader', '', 'a', {HOUR})")
    permits = db.admin.all(f"SELECT coord_semaphore_lease('job', 1, 2, o, {HOUR})"
                           " FROM unnest('{a,b}'::text[]) o")
    assert gauge("leases") == {"job": 6, "leader": 1}
    assert all(release(db.admin, token) for [token] in permits)

    db.admin.run("UPDATE coord_lease_store SET acquired_at = now() - token * interval '1 day'")
    expire(db.admin, tokens[3])
    release(db.admin, tokens[2])
    assert gauge("leases") == {"job": 2, "leader": 1}
    assert {scope: age // 86400 for scope, age in gauge("oldest_lease_seconds").items()} \
        == {"job": 2, "leader": 5}

    db.connect().run("BEGIN; LOCK coord_lease_store")
    assert gauge("leases") == {}
