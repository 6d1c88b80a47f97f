"""dbcoord-run. Its heartbeat, poolers and schedules have files of their own."""

import contextlib
import json
import os
import re
import signal
import subprocess

import pytest

import running
from harness import Database, wait_until
from installation import CHECKOUT
from running import (FORWARDED, GUARD, LOCK, REPORTER, WORKER, WRAPPED, alive, await_waiter,
                     both_kinds, cut_connection, held, reset_signals, skip_unless_permitted, stat)

start = running.start


def test_each_file_uses_only_those_before_it():
    source = CHECKOUT / "src/run"
    _, *parts = re.split(r"^/\* (\w+\.c) \*/$", (source / "run.h").read_text(), flags=re.M)
    files = parts[::2]
    assert {*files, "main.c"} == {path.name for path in source.glob("*.c")}
    for place, file in enumerate(files):
        later = re.findall(r"^extern [^(;]*?(\w+)[(;]", "".join(parts[2 * place + 3::2]), re.M)
        code = re.sub(r"/\*.*?\*/", "", (source / file).read_text(), flags=re.S)
        assert set(later) & set(re.findall(r"\w+", code)) == set(), file


# The command line

def test_version_is_the_release(start):
    version = json.loads((CHECKOUT / "META.json").read_text())["version"]
    assert start("--version").stdout.read() == f"dbcoord-run {version}\n"


def test_help_and_manual_list_the_same_options(start):
    run = start("--help")
    options = set(re.findall(r"--[a-z]+", run.stdout.read()))
    manual = (CHECKOUT / "docs/dbcoord-run.1").read_text().replace("\\-", "-")
    assert run.status() == 0
    assert "--guard" in options
    assert options == set(re.findall(r"--[a-z]+", manual))


@pytest.mark.parametrize("args, message", [
    ([], "exactly one"),
    ([*GUARD, *LOCK], "exactly one"),
    ([*LOCK, *LOCK], "exactly one"),
    ([*GUARD, "--shared"], "with --lock only"),
    ([*GUARD, "--within", "a:b"], "with --lock only"),
    ([*LOCK, *["--within", "a:b"] * 9], "too many"),
    ([*LOCK, "--frobnicate"], "frobnicate"),
    (["--lock", "job"], "SCOPE:ID"),
    (["--lock", ":7"], "scope"),
    (["--lock", "job:" + "x" * 1025], "too long"),
    (["--lock", "dbcoord.migrate:app"], "reserved"),
    ([*LOCK, "--within", "job:7"], "within"),
    *(([*LOCK, "--timeout", bad], "milliseconds") for bad in ("", "5s", "-2", "9" * 30)),
    *(([*LOCK, "--heartbeat", bad], "milliseconds") for bad in ("", "-1", "99", "3600001")),
    ([*LOCK, "--dbname", ""], "--dbname is empty"),
])
def test_bad_arguments(start, args, message):
    run = start(*args, "echo", "ran")
    assert (run.status(), run.stdout.read()) == (64, "")
    assert message in run.stderr.read()


def test_no_command(start):
    assert start(*LOCK, "--").status() == 64


def test_arguments_reach_the_command_untouched(start):
    args = ["$HOME", "*", "a b", "", "; exit 1", "--help"]
    run = start(*LOCK, "printf", "%s\n", *args)
    assert run.stdout.read().splitlines() == args
    assert (run.status(), run.stderr.read()) == (0, "")


# Exit statuses

@both_kinds
@pytest.mark.parametrize("command, status", [
    (["true"], 0),
    (["sh", "-c", "exit 3"], 3),
    (["sh", "-c", "kill -TERM $$"], 128 + signal.SIGTERM),
    (["sh", "-c", "kill -KILL $$"], 128 + signal.SIGKILL),
    (["/dev/null"], 126),
    (["dbcoord-no-such-command"], 127),
])
def test_exit_status(db, start, kind, command, status):
    assert start(*kind, "--", *command).status() == status
    assert held(db) == []


def test_status_when_started_with_sigchld_ignored(start):
    run = start(*LOCK, "sh", "-c", "exit 3",
                preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))
    assert run.status() == 3


@pytest.mark.parametrize("dbname, message", [
    ("no_such_database", "does not exist"),
    ("nonsense=1", "invalid connection option"),
    ("port=1", "connection to server"),
    ("postgres", "CREATE EXTENSION dbcoord"),
])
def test_unusable_database(start, dbname, message):
    run = start("-d", dbname, *LOCK, "echo", "ran")
    assert (run.status(), run.stdout.read()) == (69, "")
    assert message in run.stderr.read()


# Lists of hosts

def host_list(db, *servers):
    return (f"host={','.join(each.host for each in servers)}"
            f" port={','.join(str(each.port) for each in servers)} dbname={db.name}")


def test_the_primary_is_found_behind_a_standby(make_server, start):
    primary = make_server()
    db = Database(primary)
    standby = make_server(primary=primary)
    both = host_list(db, standby, primary)
    for kind, dbname, env in [
        (GUARD, both, {}),
        (LOCK, both + " target_session_attrs=any", {}),
        (LOCK, both, {"PGTARGETSESSIONATTRS": "prefer-standby"}),
        (LOCK, db.name, {"PGHOST": f"{standby.host},{primary.host}", "PGPORT": "5432"}),
        (LOCK, both + " options=-cdefault_transaction_read_only=on", {}),
    ]:
        run = start("-d", dbname, *kind, *WORKER, env=env)
        run.number()
        assert held(db)
        assert (run.finish(), run.stderr.read()) == (0, "")

    run = start("-d", host_list(db, standby), *LOCK, "echo", "ran")
    assert (run.status(), run.stdout.read()) == (69, "")
    assert "standby" in run.stderr.read()


def test_read_write_still_passes_over_a_fenced_primary(db, make_server, start):
    fenced = make_server()
    fenced.run("psql", "-c", f"CREATE DATABASE {db.name}",
               "-c", f"ALTER DATABASE {db.name} SET default_transaction_read_only = on")
    run = start("-d", host_list(db, fenced, db.server), *LOCK, "true",
                env={"PGTARGETSESSIONATTRS": "read-write"})
    assert run.status() == 0


def test_a_host_that_says_nothing_is_passed_over(db, make_pgbouncer, start):
    frozen = make_pgbouncer("session")
    frozen.process.send_signal(signal.SIGSTOP)
    run = start("-d", host_list(db, frozen, db.server), "--heartbeat", "500", *LOCK, "true")
    assert run.status() == 0


# The lock

@pytest.mark.parametrize("args, locks", [
    (GUARD, [("dbcoord.migrate", "app", "exclusive")]),
    (LOCK, [("job", "7", "exclusive")]),
    (["--guard", "'); --"], [("dbcoord.migrate", "'); --", "exclusive")]),
    (["--lock", "it's:a:\\$1"], [("it's", "a:\\$1", "exclusive")]),
    (["--lock", "job:"], [("job", "", "exclusive")]),
    ([*LOCK, "--shared", "--within", 'a:{",}', "--within", "b:NULL"],
     [("a", '{",}', "intent shared"), ("b", "NULL", "intent shared"), ("job", "7", "shared")]),
])
def test_held_while_the_command_runs(db, start, args, locks):
    run = start(*args, *WORKER)
    run.number()
    assert held(db) == locks
    assert run.finish() == 0
    assert held(db) == []


@both_kinds
def test_extension_in_another_schema_for_an_ordinary_role(make_db, start, kind):
    db = make_db(extension=False)
    db.admin.run('CREATE SCHEMA "Odd ""one"; CREATE EXTENSION dbcoord SCHEMA "Odd ""one";'
                 'GRANT USAGE ON SCHEMA "Odd ""one" TO PUBLIC')
    assert start("-d", db.dsn(db.role()), *kind, "true").status() == 0


def test_names_are_utf8_in_any_locale_and_database(make_db, start):
    db = make_db("ENCODING 'LATIN1'")
    db.admin.run("SELECT coord_lock('job', 'é', session => true)")
    run = start("-d", db.name, "-qt0", "--lock", "job:é".encode(), "true", env={"LC_ALL": "C"})
    assert run.status() == 75


def test_the_command_inherits_only_our_own_descriptors(start):
    assert start(*LOCK, "sh", "-c", "ls /proc/$$/fd").stdout.read().split() == ["0", "1", "2"]


def test_a_closed_stderr_stays_closed(start):
    run = start(*LOCK, "sh", "-c", "ls /proc/$$/fd", preexec_fn=lambda: os.close(2))
    assert (run.stdout.read().split(), run.status()) == (["0", "1"], 0)


# Waiting

@both_kinds
def test_runs_take_turns(start, kind, tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")
    increment = 'for i in $(seq 20); do n=$(cat "$0"); echo $((n + 1)) > "$0"; done'
    runs = [start(*kind, "sh", "-c", increment, counter) for _ in range(6)]
    assert [run.status() for run in runs] == [0] * 6
    assert counter.read_text() == "120\n"


@both_kinds
def test_a_waiter_names_the_holder(start, kind):
    holder = start(*kind, *WORKER, env={"PGAPPNAME": "replica-1"})
    holder.number()
    waiter = start(*kind, "echo", "ran")
    waiter.await_message("replica-1")
    assert holder.finish() == 0
    assert (waiter.status(), waiter.stdout.read()) == (0, "ran\n")


@both_kinds
@pytest.mark.parametrize("timeout", ["0", "50"])
def test_timeout(start, kind, timeout):
    start(*kind, *WORKER, env={"PGAPPNAME": "replica-1"}).number()
    run = start(*kind, "--timeout", timeout, "echo", "ran")
    assert (run.status(), run.stdout.read()) == (75, "")
    assert "replica-1" in run.stderr.read()
    quiet = start(*kind, "--timeout", timeout, "--quiet", "true")
    assert (quiet.status(), quiet.stderr.read()) == (75, "")


def test_a_full_queue_ends_the_wait(db, start):
    db.admin.run("INSERT INTO coord_policy (scope, max_waiters) VALUES ('job', 0)")
    start(*LOCK, *WORKER).number()
    assert start(*LOCK, "true").status() == 75


@both_kinds
def test_pool_wide_timeouts_cut_neither_wait_nor_hold(db, start, installation, kind):
    names = ["statement_timeout", "lock_timeout", "idle_session_timeout"]
    names += ["transaction_timeout"] * (installation.major >= 17)
    env = {"PGOPTIONS": " ".join(f"-c {name}=1s" for name in names)}
    holder = start(*kind, *WORKER, env=env)
    holder.number()
    waiter = start(*kind, "true", env=env)
    await_waiter(db)
    # Two connections in turn show that those timeouts have had time to strike.
    for _ in range(2):
        db.wait_gone(db.connect(options="-c idle_session_timeout=750"))
    assert (holder.finish(), waiter.status()) == (0, 0)


def test_lock_waiters_keep_their_places(db, start):
    def waiting():
        return [name for [name] in db.admin.all(
            "SELECT application_name FROM pg_locks JOIN pg_stat_activity USING (pid)"
            " WHERE datname = current_database() AND NOT granted")]

    holder = start(*LOCK, *WORKER)
    holder.number()
    waiters = []
    for name in "abc":
        waiters.append(start(*LOCK, *WORKER, env={"PGAPPNAME": name}))
        wait_until(lambda: name in waiting())
    for waiter in waiters:
        assert holder.finish() == 0
        waiter.number()
        holder = waiter
    assert holder.finish() == 0
    assert db.admin.one("SELECT timeouts FROM coord_stats"
                        " WHERE datname = current_database() AND scope = 'job'") == 0


def test_a_lock_that_was_waited_for_has_its_mode_and_parents(db, start):
    holder = start("--lock", "a:b", *WORKER)
    holder.number()
    waiter = start(*LOCK, "--shared", "--within", "a:b", *WORKER)
    await_waiter(db)
    assert holder.finish() == 0
    waiter.number()
    assert held(db) == [("a", "b", "intent shared"), ("job", "7", "shared")]
    assert waiter.finish() == 0


def test_a_guard_can_protect_the_update_of_the_extension(db, start):
    db.admin.run("DROP EXTENSION dbcoord; CREATE EXTENSION dbcoord VERSION '1.0'")
    run = start(*LOCK, "--permits", "2", "true")
    assert run.status() == 69 and "ALTER EXTENSION dbcoord UPDATE" in run.stderr.read()
    assert start(*GUARD, "psql", "-Xc", "ALTER EXTENSION dbcoord UPDATE").status() == 0
    assert start(*LOCK, "--permits", "2", "true").status() == 0


@both_kinds
def test_a_waiter_lets_the_holder_build_an_index_concurrently(db, start, kind):
    db.admin.run("CREATE TABLE t (n int)")
    holder = start(*kind, "sh", "-c", "echo $$; exec psql -Xq -v ON_ERROR_STOP=1")
    holder.number()
    strict = {"PGOPTIONS": "-c default_transaction_isolation=serializable"}
    waiter = start(*kind, "true", env=strict)
    await_waiter(db)
    holder.stdin.write("CREATE INDEX CONCURRENTLY i ON t (n);")
    assert (holder.finish(), waiter.status()) == (0, 0)
    assert db.admin.one("SELECT indisvalid FROM pg_index WHERE indexrelid = 'i'::regclass")


@both_kinds
@pytest.mark.parametrize("signo", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_wait(db, start, kind, signo):
    start(*kind, *WORKER, env={"PGAPPNAME": "holder"}).number()
    waiter = start(*kind, "echo", "ran")
    await_waiter(db)
    waiter.send_signal(signo)
    assert (waiter.status(), waiter.stdout.read()) == (-signo, "")
    wait_until(lambda: not db.admin.all(
        "SELECT FROM pg_stat_activity"
        " WHERE datname = current_database() AND application_name = 'dbcoord-run'"))


# Signals while the command runs

def test_signals_are_forwarded_and_the_lock_stays(db, start):
    run = start(*LOCK, *REPORTER)
    run.number()
    for signo in FORWARDED:
        run.send_signal(signo)
        assert run.number() == signo
    assert held(db)
    assert run.finish() == 0


@contextlib.contextmanager
def at_terminal(start, *command):
    """Yields the keyboard and the run, once its command has printed a number."""
    def take_terminal():
        reset_signals()
        os.close(os.open(os.ttyname(0), os.O_RDWR))

    keyboard, terminal = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        run = start(*LOCK, *command, stdin=stdin, preexec_fn=take_terminal)
        run.number()
        yield keys, run


def test_ctrl_c_reaches_the_command_once(start):
    with at_terminal(start, *REPORTER) as (keys, run):
        # Stopped, it could send a second SIGINT only after the first was counted.
        run.send_signal(signal.SIGSTOP)
        wait_until(lambda: stat(run.pid)[0] == "T")
        keys.write(b"\x03")
        assert run.number() == signal.SIGINT
        run.send_signal(signal.SIGCONT)
        run.send_signal(signal.SIGUSR1)
        assert run.number() == signal.SIGUSR1
        keys.write(b"\x04")
        assert (run.status(), run.stdout.read()) == (0, "")


def test_ctrl_c_reaches_a_command_in_a_group_of_its_own(start):
    with at_terminal(start, "setsid", *WORKER) as (keys, run):
        keys.write(b"\x03")
        assert run.status() == 128 + signal.SIGINT


def test_nohup_reaches_the_command(start):
    run = start(*LOCK, "sh", "-c", "kill -HUP $$", wrapper=["nohup"])
    assert run.status() == 0


def test_a_killed_script_takes_its_program_along(db, start):
    run = start(*LOCK, *WRAPPED, *REPORTER)
    run.number()
    run.terminate()
    assert run.number() == signal.SIGTERM
    assert held(db)
    assert run.finish() == 128 + signal.SIGTERM


def test_a_daemon_outlives_the_command_without_the_lock(db, start):
    run = start(*LOCK, "setsid", "--fork", *WORKER)
    daemon = run.number()
    assert run.status() == 0
    assert alive(daemon) and held(db) == []


# Losing the lock

@both_kinds
def test_a_lost_connection_ends_the_command_and_its_descendants(db, start, kind):
    run = start(*kind, *WRAPPED, "setsid", *WORKER)
    program = run.number()
    cut_connection(db)
    assert run.status() == 69
    assert not alive(program)
    assert re.search("administrator command.*lost the connection", run.stderr.read(), re.S)


def test_a_full_stderr_does_not_keep_the_command_alive(db, start):
    run = start(*LOCK, "sh", "-c", "echo $$; exec cat /dev/zero >&2")
    program = run.number()
    wait_until(lambda: stat(program)[0] == "S")
    cut_connection(db)
    wait_until(lambda: not alive(program))
    assert "lost the connection" in run.stderr.read()
    assert run.status() == 69


def test_a_command_of_another_user_is_reported_and_awaited(db, start):
    other_user = ("setpriv", "--reuid=65534")
    skip_unless_permitted(*other_user)
    run = start(*LOCK, *other_user, *WORKER, wrapper=["setpriv", "--bounding-set=-kill"])
    program = run.number()
    cut_connection(db)
    run.await_message(f"not permitted to end process {program}")
    assert run.finish() == 69


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer needs /proc")
def test_without_proc_the_command_is_not_run(db, start):
    hide_proc = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh")
    skip_unless_permitted(*hide_proc)
    run = start(*LOCK, "echo", "ran", wrapper=hide_proc)
    assert (run.status(), run.stdout.read()) == (71, "")
    assert "/proc" in run.stderr.read() and held(db) == []


def test_a_command_that_then_exits_0_has_still_failed(db, start):
    run = start(*LOCK, *REPORTER)
    run.number()
    cut_connection(db)
    assert run.number() == signal.SIGTERM
    assert run.finish() == 69


def test_a_command_that_ignores_sigterm_is_killed(db, start):
    run = start(*LOCK, *WRAPPED, *REPORTER)
    program = run.number()
    cut_connection(db)
    assert run.number() == signal.SIGTERM
    assert run.status() == 69
    assert not alive(program)


def test_a_loss_that_shows_only_at_the_end_is_a_failure(db, start):
    run = start(*LOCK, *WORKER)
    keeper = stat(run.number())[1]
    run.send_signal(signal.SIGSTOP)
    wait_until(lambda: stat(run.pid)[0] == "T")
    run.stdin.close()
    wait_until(lambda: not alive(keeper))
    cut_connection(db)
    wait_until(lambda: not held(db))
    run.send_signal(signal.SIGCONT)
    assert run.status() == 69


def test_a_tcp_connection_is_probed_and_its_loss_noticed(make_server, start):
    server = make_server(tcp=True)
    run = start("-d", Database(server).dsn() + " host=127.0.0.1", *LOCK, *WORKER)
    run.number()
    # Without our settings, the first probe would be two hours away.
    wait_until(lambda: re.search(r"timer:\(keepalive,[\d.]+(sec|ms)", subprocess.check_output(
        ["ss", "-tno", "dport", "=", str(server.port)], text=True)))
    server.stop("immediate")
    assert run.status() == 69


@both_kinds
@pytest.mark.parametrize("victim", ["first", "keeper"])
def test_after_a_sigkill_the_lock_outlasts_the_command(db, start, kind, victim):
    run = start(*kind, *WRAPPED, *REPORTER)
    program = run.number()
    keeper = stat(stat(program)[1])[1]
    assert stat(keeper)[1] == run.pid
    os.kill(keeper if victim == "keeper" else run.pid, signal.SIGKILL)
    assert run.number() == signal.SIGTERM
    assert start(*kind, "--timeout", "100", "true").status() == 75
    assert run.finish() != 0
    wait_until(lambda: not held(db))
    assert not alive(program)


def test_the_command_dies_when_both_processes_are_killed(start):
    run = start(*LOCK, *REPORTER)
    program = run.number()
    both = [run.pid, stat(program)[1]]
    for signo in (signal.SIGSTOP, signal.SIGKILL):
        for pid in reversed(both):
            os.kill(pid, signo)
    wait_until(lambda: not alive(program))
