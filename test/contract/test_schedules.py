"""coord_due: one caller in each period. Tests move the origin, and so need not wait for one."""

from datetime import timedelta

import pytest

from harness import PATIENCE, background, raises, wait_until
from leasing import LEVELS, old_snapshot_may_fail

DAY = timedelta(days=1)
DUE = "SELECT coord_due('report', %s, %s)"
ROWS = "SELECT name, period_start, run_by FROM coord_schedules"


@pytest.fixture
def now(db):
    return db.admin.one("SELECT clock_timestamp()")


def test_one_caller_gets_the_period(db, session, now):
    origin = now - timedelta(days=400, hours=1)
    assert session.one(DUE, DAY, origin) and not db.admin.one(DUE, DAY, origin)
    assert not session.one(DUE, DAY, origin + 1000 * DAY)
    assert session.all(ROWS) == [("report", origin + 400 * DAY, "postgres")]
    assert session.notices == []

    session.run("UPDATE coord_schedules SET period_start = period_start - interval '72 hours'")
    assert db.admin.one(DUE, DAY, origin) and not db.admin.one(DUE, DAY, origin)
    assert session.all(ROWS) == [("report", origin + 400 * DAY, "postgres")]


@pytest.mark.parametrize("every, ahead, counts", [
    (86400, 4.9, True), (86400, 9, False), (20, 1.9, True), (20, 4.9, False)])
def test_a_call_just_before_a_period_counts_for_it(session, now, every, ahead, counts):
    every, start = timedelta(seconds=every), now + timedelta(seconds=ahead)
    assert session.one(DUE, every, start)
    assert session.row(ROWS).period_start == (start if counts else start - every)


def test_an_origin_that_moves_by_more_than_time_zones_differ_begins_a_period(session, now):
    for days_ago, due in (4, True), (3.5, False), (2, True):
        assert session.one(DUE, 7 * DAY, now - days_ago * DAY) is due


def test_replicas_in_any_time_zone_and_at_any_level_run_once_a_period(db):
    db.admin.run("CREATE TABLE runs (period_start timestamptz)")

    def replica(zone, level):
        session = db.connect(options=f"-c timezone={zone}")
        while db.admin.one("SELECT count(*) FROM runs") < 8:
            session.run(f"BEGIN ISOLATION LEVEL {level}; SELECT pg_sleep(0.002)")
            with old_snapshot_may_fail(db, level):
                if session.one("SELECT coord_due('report', '50 ms')"):
                    session.run("INSERT INTO runs SELECT max(period_start) FROM coord_schedules")
            with old_snapshot_may_fail(db, level):
                session.run("COMMIT")

    zones = ["UTC", "Asia/Kathmandu", "America/St_Johns"]
    for future in [background(replica, *pair) for pair in zip(zones, LEVELS)]:
        future.result(PATIENCE)
    periods = [period for [period] in db.admin.all("TABLE runs")]
    assert len(set(periods)) == len(periods) >= 8
    assert all(period.microsecond % 50_000 == 0 for period in periods)
    assert len(db.admin.all(ROWS)) == 1


def test_a_day_begins_at_the_same_instant_in_every_time_zone(db):
    for zone in ["Pacific/Kiritimati", "America/New_York"]:
        assert db.connect(options=f"-c timezone={zone}").one("SELECT coord_due(%s, '1 day')", zone)
    assert db.admin.one("SELECT every(extract(epoch FROM period_start) % 86400 = 0)"
                        " FROM coord_schedules")


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("first_period", [True, False])
def test_a_claim_commits_with_its_transaction(db, session, now, level, first_period):
    if not first_period:
        db.admin.run("INSERT INTO coord_schedules VALUES ('report', '2001-01-01')")
    late = db.connect()
    for each in session, late:
        each.run(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
    session.run("SAVEPOINT s")
    assert session.one(DUE, DAY, now) and not session.one(DUE, DAY, now)
    assert not db.admin.one(DUE, DAY, now)
    session.run("ROLLBACK TO s")
    assert db.admin.one(DUE, DAY, now)
    for each in session, late:
        with old_snapshot_may_fail(db, level):
            assert not each.one(DUE, DAY, now)
        each.run("COMMIT")


def test_the_claiming_statement_is_told_so_for_every_row(session, now):
    count = "SELECT count(*) FROM generate_series(1, 5) WHERE coord_due('report', %s, %s)"
    assert [session.one(count, DAY, now) for _ in range(2)] == [5, 0]


@pytest.mark.parametrize("work, due", [
    ("LOCK coord_schedules", True),
    ("SELECT FROM coord_schedules FOR UPDATE", True),
    ("DELETE FROM coord_schedules", True),
    ("UPDATE coord_schedules SET period_start = 'infinity'", False),
    ("DELETE FROM coord_schedules; COMMIT; BEGIN;"
     " INSERT INTO coord_schedules VALUES ('report', '2002-01-01')", True)])
def test_a_dbas_work_on_the_table_is_waited_for(db, session, now, work, due):
    dba = db.connect()
    dba.run("INSERT INTO coord_schedules VALUES ('report', '2001-01-01')")
    dba.run(f"BEGIN; {work}")
    with raises("55P03", None if db.differs("Our tables") else "coord_lock_timeout"):
        db.connect(options="-c lock_timeout=5").run(DUE, DAY, now)
    call = session.start(DUE, DAY, now)
    wait_until(lambda: dba.pid in db.admin.one("SELECT pg_blocking_pids(%s)", session.pid))
    dba.run("COMMIT")
    assert call.result(PATIENCE) is due


def test_rights_are_as_for_steps(db, roles, now):
    owner, app = (db.connect(role) for role in roles)
    with raises("42501"):
        app.run(DUE, DAY, now)
    owner.run(f"GRANT INSERT ON coord_schedules TO {roles[1]}")
    owner.run("INSERT INTO coord_schedules VALUES ('report', '2001-01-01')")
    with raises("25006"):
        db.connect(options="-c default_transaction_read_only=on").run(DUE, DAY, now)
    assert app.one(DUE, DAY, now) and app.all(ROWS) == [("report", now, roles[1])]
