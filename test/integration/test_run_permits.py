"""dbcoord-run --permits."""

import pytest

import running
from running import LOCK, WORKER, await_waiter

start = running.start

PERMITS = (*LOCK, "--permits", "2")


@pytest.mark.parametrize("args", [
    [*LOCK, "--permits", "0"], [*LOCK, "--permits", "1025"], [*PERMITS, "--shared"],
    ["--guard", "app", "--permits", "2"], ["--guard", "app", "--every", "1 day"],
    [*LOCK, "--every", "1 month"], [*LOCK, "--every", "often"]])
def test_wrong_arguments(start, args):
    run = start(*args, "echo", "ran")
    assert (run.status(), run.stdout.read()) == (64, "")


def test_at_most_that_many_commands_run(db, start):
    db.admin.run("CREATE TABLE t (n int)")
    first, second = (start(*PERMITS, "--within", "fleet:all", *WORKER) for _ in range(2))
    assert first.number() and second.number()
    assert not db.admin.one("SELECT coord_try_lock('fleet', 'all')")
    assert start(*PERMITS, "--timeout", "0", "true").status() == 75

    third = start(*PERMITS, *WORKER)
    third.await_message('waiting for a permit of "job:7"')
    await_waiter(db)
    db.admin.run("CREATE INDEX CONCURRENTLY ON t (n)")
    assert second.finish() == 0 and third.number()
    assert (first.finish(), third.finish()) == (0, 0)
