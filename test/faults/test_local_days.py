"""Schedules that follow a time zone, on a server whose clock is set to the days of its changes."""

import time
from datetime import datetime, timedelta, timezone
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

import running
from cluster import SERVER_WRAPPER, private_directory
from conftest import cluster
from harness import raises

start = running.start
pytestmark = pytest.mark.both_editions
UTC, HOUR, DAY = timezone.utc, timedelta(hours=1), timedelta(days=1)

# Changes at midnight and near midnight UTC, of 30 minutes and of two hours, and at odd offsets.
ZONES = ["Europe/London", "Europe/Berlin", "America/New_York", "America/Santiago",
         "America/Havana", "Atlantic/Azores", "Australia/Lord_Howe", "Pacific/Chatham",
         "Antarctica/Troll"]


@pytest.fixture(scope="module")
def offset():
    file = private_directory() / "offset"
    file.write_text("+0")
    file.chmod(0o644)
    yield file
    file.unlink()
    file.parent.rmdir()


@pytest.fixture(scope="module")
def server(request, edition, offset):
    if SERVER_WRAPPER:
        pytest.skip("libfaketime would replace the same functions as the server's wrapper")
    library = next(library for place in ["lib*", "lib/*", "local/lib"]
                   for library in Path("/usr").glob(f"{place}/faketime/libfaketime.so.1"))
    with cluster(request, edition, {"autovacuum": "off"}, wrapper=[
            "env", f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={offset}",
            "FAKETIME_NO_CACHE=1", "FAKETIME_DONT_FAKE_MONOTONIC=1"]) as server:
        yield server


@pytest.fixture
def set_clock(offset):
    def set_clock(when):
        with offset.open("r+") as file:  # In place, so that it is never empty.
            file.write(f"{round(when.timestamp() - time.time()) + 1:+012}")
    return set_clock


@pytest.fixture
def runs(session, set_clock):
    """Make calls of (time, name, zone) in order, and return those that were due."""
    def runs(every, calls):
        due = []
        for when, name, zone in sorted(calls):
            set_clock(when)
            if session.one("SELECT coord_due(%s, %s, coord_local_origin(%s))", name, every, zone):
                due.append((when, name, zone))
        return due
    return runs


def changes(zone):
    """Noon UTC before each of the zone's two changes in 2023."""
    days = [datetime(2023, 1, 1, 12, tzinfo=UTC) + n * DAY for n in range(365)]
    found = [day for day in days if day.astimezone(ZoneInfo(zone)).utcoffset()
             != (day + DAY).astimezone(ZoneInfo(zone)).utcoffset()]
    assert len(found) == 2
    return found


def cron(zone, first, days, hours, minute):
    """When a crontab entry fires. It makes up for a time that the clock skips."""
    return sorted({datetime(*(first + n * DAY).timetuple()[:3], hour, minute, tzinfo=ZoneInfo(zone))
                   .astimezone(UTC) for n in days for hour in hours})


@pytest.mark.parametrize("zone", ZONES)
def test_a_daily_entry_runs_once_on_each_day_at_any_hour(runs, zone):
    for change in changes(zone):
        calls = [(when, f"{hour}:{minute}", zone) for hour in range(24) for minute in (0, 59)
                 for when in cron(zone, change, range(-1, 3), [hour], minute)]
        late_replica = [(when + HOUR / 120, *rest) for when, *rest in calls]
        assert runs(DAY, calls + late_replica) == sorted(calls)


@pytest.mark.parametrize("zone", [zone for zone in ZONES if zone != "Atlantic/Azores"])
def test_calls_at_all_hours_run_at_the_start_of_each_day(runs, zone):
    """Where summer time is UTC, the last hour of the long day looks like a move to local time."""
    for change in changes(zone):
        times = [change + n * HOUR / 2 for n in range(-48, 144)]
        firsts = {when.astimezone(ZoneInfo(zone)).date(): when for when in reversed(times)}
        due = runs(DAY, [(when, "often", zone) for when in times])
        assert [when for when, *_ in due] == sorted(firsts.values())


@pytest.mark.parametrize("zone", ["Europe/London", "America/New_York", "Australia/Lord_Howe"])
@pytest.mark.parametrize("hours", [1, 2, 3, 6, 12])
def test_an_entry_for_every_few_hours_runs_each_time(runs, zone, hours):
    for change in changes(zone):
        times = [change + n * HOUR / 2 for n in range(-12, 60)]
        calls = [(when, f"{local.hour % hours}:{local.minute}", zone) for when in times
                 for local in [when.astimezone(ZoneInfo(zone))] if hours == 1 or not local.fold]
        assert runs(hours * HOUR, calls) == calls


@pytest.mark.parametrize("zone", ["Europe/London", "America/New_York"])
def test_a_weekly_entry_runs_once_in_each_week(runs, zone):
    for change in changes(zone):
        calls = [(when, f"{day} {hour}", zone) for day in range(7) for hour in (0, 19, 23)
                 for when in cron(zone, change, range(day - 14, 14, 7), [hour], 30)]
        late_replica = [(when + HOUR / 4, *rest) for when, *rest in calls]
        assert runs(7 * DAY, calls + late_replica) == sorted(calls)


JULY = datetime(2023, 7, 3, tzinfo=UTC)


@pytest.mark.parametrize("zones", [
    ["UTC", "America/New_York"], ["UTC", "America/Sao_Paulo"], ["UTC", "Europe/Berlin"],
    ["Europe/London", "Europe/Berlin"], ["America/Los_Angeles", "Europe/Berlin", "Asia/Tokyo"]],
    ids=" ".join)
def test_replicas_in_several_zones_share_one_run_a_day(runs, zones):
    entries = {"0": [0], "12": [12], "22": [22], "hourly": range(24)}
    due = runs(DAY, [(when, name, zone) for name, hours in entries.items() for zone in zones
                     for when in cron(zone, JULY, range(7), hours, 0)])
    for entry in entries:
        settled = [when for when, name, _ in due if name == entry][2:7]
        assert [b - a for a, b in zip(settled, settled[1:])] == [DAY] * 4


@pytest.mark.parametrize("zone", ["America/Los_Angeles", "Atlantic/Cape_Verde", "Europe/Berlin",
                                  "Asia/Kathmandu", "Pacific/Auckland"])
@pytest.mark.parametrize("days", [1, 7])
def test_a_move_from_utc_to_local_time_neither_skips_nor_repeats_a_run(runs, zone, days):
    def calls(period, zone_passed, delay=0 * HOUR):
        return sorted((when + delay, f"{day} {hour}", zone_passed)
                      for day in range(days) for hour in range(24)
                      for when in cron(zone, JULY, [period * days + day], [hour], 0))

    assert runs(days * DAY, calls(0, "UTC")) == calls(0, "UTC")
    assert runs(days * DAY, calls(0, zone, HOUR / 2)) == []
    for period in 1, 2:
        assert runs(days * DAY, calls(period, zone) + calls(period, "UTC", HOUR / 60)) == calls(
            period, zone)


@pytest.mark.parametrize("env", [{"TZ": "Europe/London"}, {"CRON_TZ": "Europe/London"},
                                 {"CRON_TZ": "Europe/London", "TZ": "UTC"}], ids=" ".join)
def test_dbcoord_run_goes_by_crons_zone(start, set_clock, env):
    for change in changes("Europe/London"):
        for when in cron("Europe/London", change, range(3), [0], 30):
            for delay, output in (0 * HOUR, env.get("TZ", "") + "\n"), (22 * HOUR, ""):
                set_clock(when + delay)
                run = start("--lock", "report:nightly", "--every", "1 day", "sh", "-c", "echo $TZ",
                            wrapper=["env", "-u", "TZ", *map("=".join, env.items())])
                assert (run.status(), run.stdout.read()) == (0, output)


def test_a_zone_must_exist(session):
    for zone, sqlstate in ("Mars/Olympus", "22023"), (None, "22004"):
        with raises(sqlstate):
            session.run("SELECT coord_due('report', '1 day', coord_local_origin(%s))", zone)
