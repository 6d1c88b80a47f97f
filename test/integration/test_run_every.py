"""dbcoord-run --every. Clock changes are in faults/test_local_days.py."""

import pytest

import running
from harness import wait_until
from running import LOCK, WORKER

start = running.start
pytestmark = pytest.mark.both_editions
NEXT_PERIOD = ("UPDATE coord_schedules SET period_start = period_start - interval '10000 days'"
               " WHERE period_start > now() - interval '10000 days'")


@pytest.fixture(params=["direct", "pooled"])
def every(request, db):
    """The arguments, for a role that may only insert."""
    role = db.role()
    db.admin.run(f"GRANT INSERT ON coord_schedules TO {role}")
    dsn = db.dsn(role)
    if request.param == "pooled":
        dsn = request.getfixturevalue("make_pgbouncer")(target=dsn).dsn
    return ("-d", dsn, *LOCK, "--every", "10000 days")


def outcome(run):
    return run.status(), run.stdout.read()


def test_one_replica_runs_and_the_others_leave(db, start, every):
    replicas = [start(*every, *WORKER) for _ in range(5)]
    wait_until(lambda: sum(run.poll() is not None for run in replicas) == 4)
    chosen, *others = sorted(replicas, key=lambda run: run.poll() is not None)
    assert chosen.number()
    assert db.admin.all("SELECT FROM pg_stat_activity"
                        " WHERE datname = current_database() AND backend_xid IS NOT NULL") == []
    assert chosen.finish() == 0
    for run in [*others, start(*every, "echo", "ran")]:
        assert outcome(run) == (0, "")
        assert '"job:7" is not due' in run.stderr.read()


def test_only_a_command_that_starts_uses_the_period(db, start, every, tmp_path):
    script = tmp_path / "script"
    script.write_text("#!/bin/sh\r\n")
    script.chmod(0o755)
    for _ in "first period", "next period":
        for command, status in ("no-such-command", 127), ("/dev/null", 126), (script, 127):
            assert start(*every, command).status() == status
        assert start(*every, "sh", "-c", "exit 127").status() == 127
        assert outcome(start(*every, "echo", "ran")) == (0, "")
        db.admin.run(NEXT_PERIOD)


def test_a_sound_replica_stands_in_for_those_that_cannot_start(start, every):
    broken = [start(*every, "no-such-command") for _ in range(3)]
    assert outcome(start(*every, "echo", "ran")) == (0, "ran\n")
    assert {run.status() for run in broken} <= {0, 127}


def test_nobody_queues_behind_a_run_that_outlasts_its_period_unless_asked_to(db, start, every):
    slow = start(*every, *WORKER)
    slow.number()
    wait_until(lambda: db.admin.run(NEXT_PERIOD).rowcount)
    patient = start(*every, "--timeout", "60000", "echo", "ran")
    for run in [start(*every, "echo", "ran") for _ in range(2)]:
        assert outcome(run) == (75, "")
        assert "an earlier run has not ended" in run.stderr.read()
    assert slow.finish() == 0
    assert outcome(patient) == (0, "ran\n")


def test_callers_that_give_the_period_back_do_not_turn_others_away(start, every):
    runs = [start(*every, "--timeout", "60000", "no-such-command") for _ in range(8)]
    assert [run.status() for run in runs] == [127] * 8


def test_runs_overlap_as_far_as_their_permits_allow(db, start, every):
    runs = []
    for _ in range(2):
        runs.append(start(*every, "--permits", "2", *WORKER))
        runs[-1].number()
        wait_until(lambda: db.admin.run(NEXT_PERIOD).rowcount)
    assert [run.finish() for run in runs] == [0, 0]


def test_another_holder_of_the_lock_is_waited_for(session, start, every):
    session.run("SELECT coord_lock('job', 7, session => true)")
    assert outcome(start(*every, "--timeout", "0", "echo", "ran")) == (75, "")
    run = start(*every, "echo", "ran")
    run.await_message("waiting for")
    session.run("SELECT coord_unlock_all()")
    assert outcome(run) == (0, "ran\n")


def test_a_command_whose_period_cannot_be_recorded_is_ended(db, start, every):
    db.admin.run("""CREATE TABLE names (name text COLLATE "C" PRIMARY KEY);
                    ALTER TABLE coord_schedules ADD FOREIGN KEY (name) REFERENCES names
                        DEFERRABLE INITIALLY DEFERRED""")
    run = start(*every, *WORKER)
    assert run.status() == 69 and "could not record the period" in run.stderr.read()
