"""The server's wall clock steps ahead, as when NTP corrects it. Durations do not change."""

import time
from pathlib import Path

import pytest

from cluster import SERVER_WRAPPER, private_directory
from harness import PATIENCE, Database, background, wait_until
from locking import WAITS, obstruct

LIMIT = 2000


@pytest.fixture
def stepped(make_server):
    """A database, and a function that puts its server's clock 5 s ahead."""
    if SERVER_WRAPPER:
        pytest.skip("libfaketime would replace the same functions as the server's wrapper")
    library = next(library for place in ["lib*", "lib/*", "local/lib"]
                   for library in Path("/usr").glob(f"{place}/faketime/libfaketime.so.1"))
    offset = private_directory() / "offset"
    offset.write_text("+0")
    offset.chmod(0o644)
    db = Database(make_server(wrapper=[
        "env", f"LD_PRELOAD={library}", f"FAKETIME_TIMESTAMP_FILE={offset}", "FAKETIME_NO_CACHE=1",
        "FAKETIME_DONT_FAKE_MONOTONIC=1"]))

    def step():
        with offset.open("r+") as file:  # In place, so that it is never empty.
            file.write("+5")
        assert db.admin.one("SELECT clock_timestamp()").timestamp() > time.time() + 2.5

    yield db, step
    db.server.stop("immediate")
    offset.unlink()
    offset.parent.rmdir()


def ms_until(function, *args):
    """A Future of the time from now until a function has returned, and of its result."""
    started = time.monotonic()

    def work():
        result = function(*args)
        return (time.monotonic() - started) * 1000, result
    return background(work)


def test_a_holder_has_all_of_its_time(stepped):
    """The timer of an earlier hold runs out in the middle of this one."""
    db, step = stepped
    db.admin.run("INSERT INTO coord_policy (scope, max_hold_ms) VALUES ('s', %s)", LIMIT)
    holder = db.connect()
    holder.run("SELECT coord_lock('s', 1) WHERE random() < 1")
    holder.run("SELECT pg_sleep(%s)", LIMIT / 2000)

    end = ms_until(db.wait_gone, holder)
    holder.run("SELECT coord_lock('s', 1, session => true)")
    step()
    # A signal that interrupts a sleep would see the real clock, as libfaketime is then off.
    holder.start("DO 'BEGIN LOOP END LOOP; END'")
    assert end.result(PATIENCE)[0] >= LIMIT
    assert db.admin.one("SELECT event FROM coord_events") == "hold limit"


def test_a_waiter_has_all_of_its_time(stepped):
    """Any timer of the server's makes a backend look at the clock."""
    db, step = stepped
    obstruct(db)
    waiters = {kind: db.connect(options="-c client_connection_check_interval=50") for kind in WAITS}

    def wait(kind):
        call = waiters[kind].start(WAITS[kind].format(LIMIT))
        return call.exception().sqlstate if call.exception() else call.result()

    waits = {kind: ms_until(wait, kind) for kind in WAITS}
    for kind, waiter in waiters.items():
        wait_until(lambda: waits[kind].done() or db.admin.all(
            "SELECT FROM coord_locks WHERE pid = %s AND NOT granted", waiter.pid))
    step()

    results = {kind: future.result(PATIENCE) for kind, future in waits.items()}
    assert {kind: ms for kind, (ms, _) in results.items() if ms < LIMIT} == {}
    assert {kind: outcome for kind, (_, outcome) in results.items()} == {
        "lock": "55P03", "guard": "55P03", "step": "55P03", "lease": None, "lease's writer": None}
