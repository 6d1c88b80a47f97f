"""dbcoord-run hears from the server itself, or ends its command.

UNPLUG=1 adds a dropped link with the default heartbeat, which takes a minute.
"""

import contextlib
import os
import signal
import time

import pytest

import running
from faults.test_guard_clients import ip, new_network
from harness import PATIENCE, Database, wait_until
from running import (GUARD, LOCK, REPORTER, WORKER, alive, await_waiter, both_kinds, held,
                     skip_unless_permitted, stat)

start = running.start
BEAT = 0.5  # Seconds.
QUICK = ("--heartbeat", "500")
NO_TCP_TIMEOUTS = " keepalives=0 tcp_user_timeout=0"


def holder_pid(db):
    return db.admin.one("SELECT pid FROM coord_locks"
                        " WHERE granted AND datname = current_database()")


def await_beats(db, count):
    """Wait until the holder has been answered so many times more."""
    pid, seen = holder_pid(db), set()

    def enough():
        seen.update(db.admin.all("SELECT query_start FROM pg_stat_activity"
                                 " WHERE pid = %s AND state ^@ 'idle'", pid))
        return len(seen) > count
    wait_until(enough)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: stat(pid)[0] == "T")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def let_the_silence_pass(db):
    db.admin.run("SELECT pg_sleep(%s)", 5 * BEAT)


@pytest.mark.parametrize("args", [GUARD, LOCK, (*LOCK, "--shared")], ids=" ".join)
def test_a_healthy_run_goes_on_through_a_pooler(db, make_pgbouncer, start, args):
    run = start("-d", make_pgbouncer("session").dsn, *QUICK, *args, *WORKER)
    run.number()
    await_beats(db, 6)
    assert (run.finish(), run.stderr.read()) == (0, "")


@both_kinds
@pytest.mark.parametrize("heartbeat", [
    pytest.param(BEAT, id="quick"),
    pytest.param(None, id="default", marks=pytest.mark.skipif(
        os.environ.get("UNPLUG") != "1", reason="set UNPLUG=1 to run it"))])
def test_the_command_is_gone_before_a_dropped_link_frees_the_lock(
        db, make_server, make_pgbouncer, start, kind, heartbeat):
    """The link is the one from the pooler to the server, and the command ignores SIGTERM."""
    skip_unless_permitted("unshare", "--net")
    with new_network():
        ip("link set lo up")
        far = Database(make_server(tcp=True))
        pooler = make_pgbouncer("session", target=far.dsn() + " host=127.0.0.1")
        run = start("-d", pooler.dsn, *(QUICK if heartbeat else ()), *kind, *REPORTER)
        program = run.number()
        turn = far.connect().start("SELECT coord_migrate_guard('app')" if kind is GUARD
                                   else "SELECT coord_lock('job', '7', -1, session => true)")
        await_waiter(far)
        ip("link set lo down")
        dropped = time.monotonic()
        wait_until(lambda: turn.done() or not alive(program), 2 * PATIENCE)
        ended = time.monotonic() - dropped
        assert not turn.done()
        assert (run.number(), run.status()) == (signal.SIGTERM, 69)
        assert turn.result(PATIENCE)
        freed = time.monotonic() - dropped
        print(f"the command ended after {ended:.1f} s, and the lock was free after {freed:.1f} s")
        assert freed < 24 * (heartbeat or 5)  # The server's patience follows the heartbeat.


@both_kinds
def test_a_frozen_pooler_ends_the_command(db, make_pgbouncer, start, kind):
    pooler = make_pgbouncer("session", tcp=True)
    run = start("-d", pooler.dsn + NO_TCP_TIMEOUTS, *QUICK, *kind, *REPORTER)
    program = run.number()
    with frozen(pooler.process.pid):
        assert run.number() == signal.SIGTERM
        assert run.status() == 69
        assert not alive(program) and held(db)
    assert "stopped confirming the lock" in run.stderr.read()


def test_a_stalled_server_ends_the_command_though_stderr_is_full(db, start):
    """Each heartbeat also brings messages, which must not be written there."""
    run = start(*QUICK, *LOCK, "sh", "-c", "echo $$; exec cat /dev/zero >&2", "sh",
                env={"PGOPTIONS": "-c client_min_messages=log -c log_statement=all"})
    program = run.number()
    wait_until(lambda: stat(program)[0] == "S")
    await_beats(db, 2)
    with frozen(holder_pid(db)):
        wait_until(lambda: not alive(program))
        assert "stopped confirming the lock" in run.stderr.read()
        assert run.status() == 69


def test_signals_are_forwarded_while_the_server_stalls(db, start):
    run = start("--heartbeat", "1000", *LOCK, *REPORTER)
    run.number()
    with frozen(holder_pid(db)):
        db.admin.run("SELECT pg_sleep(1.1)")  # By now a heartbeat is unanswered.
        run.send_signal(signal.SIGUSR1)
        assert run.number() == signal.SIGUSR1
    await_beats(db, 1)
    assert run.finish() == 0


def deny_every_lock(db):
    db.admin.run("""ALTER FUNCTION coord_held RENAME TO held;
                    CREATE FUNCTION coord_held(text, text) RETURNS boolean RETURN false""")


@both_kinds
def test_a_connection_that_answers_without_the_lock_ends_the_command(db, start, kind):
    run = start(*QUICK, *kind, *WORKER)
    program = run.number()
    deny_every_lock(db)
    assert run.status() == 69
    assert not alive(program)
    assert "no longer holds the lock" in run.stderr.read()


def test_the_command_does_not_start_on_a_grant_alone(db, start):
    deny_every_lock(db)
    run = start(*LOCK, "echo", "ran")
    assert (run.status(), run.stdout.read()) == (69, "")
    assert "could not confirm the lock" in run.stderr.read()


def test_errors_are_no_proof_and_no_loss(db, start):
    role = db.role()
    run = start("-d", db.dsn(role), "--heartbeat", "1000", *LOCK, *WORKER)
    run.number()
    errors = db.server.log().count("permission denied for function coord_held")
    db.admin.run("REVOKE EXECUTE ON FUNCTION coord_held FROM PUBLIC")
    wait_until(lambda: db.server.log().count("permission denied for function coord_held") > errors)
    db.admin.run("GRANT EXECUTE ON FUNCTION coord_held TO PUBLIC")
    await_beats(db, 4)
    db.admin.run("REVOKE EXECUTE ON FUNCTION coord_held FROM PUBLIC")
    assert run.status() == 69
    assert "permission denied" in run.stderr.read()


def test_a_heartbeat_does_not_wait_for_serializable_transactions(db, start):
    options = ("-c default_transaction_isolation=serializable"
               " -c default_transaction_read_only=on -c default_transaction_deferrable=on")
    run = start(*QUICK, *LOCK, *WORKER, env={"PGOPTIONS": options})
    run.number()
    db.connect().run("BEGIN ISOLATION LEVEL SERIALIZABLE; CREATE TABLE t ()")
    await_beats(db, 2)
    assert run.finish() == 0


def test_a_run_that_was_stopped_goes_on_if_it_still_has_the_lock(db, start):
    run = start(*QUICK, *LOCK, *WORKER)
    run.number()
    await_beats(db, 1)
    with frozen(run.pid):
        let_the_silence_pass(db)
    await_beats(db, 2)
    assert run.finish() == 0


def test_the_release_does_not_wait_for_a_stalled_server(db, start):
    run = start(*QUICK, *LOCK, *WORKER)
    run.number()
    with frozen(holder_pid(db)):
        assert run.finish() == 69
    assert "may have been lost" in run.stderr.read()


@both_kinds
def test_the_timeout_holds_behind_a_frozen_pooler(db, make_pgbouncer, start, kind):
    start(*kind, *WORKER).number()
    pooler = make_pgbouncer("session")
    run = start("-d", pooler.dsn, *QUICK, "--timeout", "2000", *kind, "echo", "ran")
    await_waiter(db)
    with frozen(pooler.process.pid):
        assert (run.status(), run.stdout.read()) == (69, "")
    assert "does not answer" in run.stderr.read()
