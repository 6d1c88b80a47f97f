"""dbcoord-run behind a pooler."""

import os
import signal
import socket
import struct

import pytest

import running
from harness import Session, background, wait_until
from running import GUARD, LOCK, WORKER, alive, stat

start = running.start
pytestmark = pytest.mark.both_editions
PERMIT = (*LOCK, "--permits", "1")
all_kinds = pytest.mark.parametrize("kind", [GUARD, LOCK, PERMIT], ids=["guard", "lock", "permit"])
ADVISORY = ("SELECT DISTINCT pid FROM pg_locks JOIN pg_stat_activity USING (pid)"
            " WHERE locktype = 'advisory' AND datname = current_database() AND granted")
STATE = ("SELECT pg_backend_pid(), array_agg(name || '=' || setting ORDER BY name)"
         " FROM pg_settings WHERE name !~ '^(dbcoord|plpgsql)' OR source = 'session'")


@all_kinds
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_runs_exclude_each_other(db, make_pgbouncer, start, kind, mode):
    through = ("-d", make_pgbouncer(mode).dsn, *kind)
    first = start(*through, *WORKER, env={"PGAPPNAME": "replica-1"})
    first.number()
    for others in through, kind:
        for timeout in "0", "50":
            run = start(*others, "--timeout", timeout, "echo", "ran")
            assert (run.status(), run.stdout.read()) == (75, "")
    second = start(*through, *WORKER)
    second.await_message("replica-1")
    assert first.finish() == 0
    second.number()
    assert (second.finish(), second.stderr.read()) == (0, "")
    assert db.admin.all(ADVISORY) == []


@all_kinds
def test_statement_pooling_is_refused(db, make_pgbouncer, start, kind):
    pooler = make_pgbouncer("statement", {"default_pool_size": 1})
    run = start("-d", pooler.dsn, *kind, "echo", "ran")
    assert (run.status(), run.stdout.read()) == (69, "")
    assert "statement pooling" in run.stderr.read()
    assert db.admin.all(ADVISORY) == []


class RollingBackPooler:
    """Lends `session` to one client. When that goes, it only rolls back, as some poolers do."""

    def __init__(self, session, directory):
        self.server = socket.socket(fileno=os.dup(session.conn.fileno()))
        self.version = session.conn.info.parameter_status("server_version")
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"{directory}/.s.PGSQL.5432")
        self.listener.listen()
        self.dsn = f"host={directory} port=5432"
        self.roll_back_next = False
        self.served = background(self.serve)

    @staticmethod
    def message(kind, body):
        return kind + struct.pack("!i", len(body) + 4) + body

    @staticmethod
    def read(stream):
        head = stream.read(5)
        return head + stream.read(struct.unpack("!i", head[1:])[0] - 4) if head else b""

    def ask(self, answers, question):
        self.server.sendall(question)
        answer = b""
        while not (last := self.read(answers)).startswith(b"Z"):
            answer += last
        return answer + last

    def serve(self):
        self.server.settimeout(60)
        rollback = self.message(b"Q", b"ROLLBACK\0")
        with self.listener, self.server, self.listener.accept()[0] as client, \
                client.makefile("rb") as questions, self.server.makefile("rb") as answers:
            questions.read(struct.unpack("!i", questions.read(4))[0] - 4)
            client.sendall(b"".join(self.message(*each) for each in [
                (b"R", bytes(4)), (b"S", f"server_version\0{self.version}\0".encode()),
                (b"K", struct.pack("!ii", -1, 0)), (b"Z", b"I")]))
            question = b""
            while (last := self.read(questions))[:1] not in b"X":
                question += last
                if last[:1] in b"QS":
                    if self.roll_back_next:
                        self.ask(answers, rollback)
                    client.sendall(self.ask(answers, question))
                    question = b""
            self.ask(answers, rollback)


@all_kinds
@pytest.mark.parametrize("end", ["exit", "killed", "rolled back"])
def test_nothing_stays_on_the_servers_connection(db, start, tmp_path_factory, kind, end):
    session = db.connect(options="-c statement_timeout=1min -c lock_timeout=7s")
    before = session.row(STATE)
    pooler = RollingBackPooler(session, tmp_path_factory.mktemp("p"))
    run = start("-d", pooler.dsn, "--heartbeat", "500", *kind, *WORKER)
    program = run.number()
    assert db.admin.all(ADVISORY) == [(session.pid,)]
    if end == "exit":
        assert run.finish() == 0
    elif end == "killed":
        os.killpg(run.pid, signal.SIGKILL)
    else:
        pooler.roll_back_next = True
        assert run.status() == 69 and not alive(program)
        assert "no longer holds the lock" in run.stderr.read()
    pooler.served.result(60)
    assert db.admin.all(ADVISORY) == []
    assert session.row(STATE) == before


def test_pgbouncer_gets_its_connection_back_unchanged(db, make_pgbouncer, start):
    db.admin.run(f"ALTER DATABASE {db.name} SET statement_timeout = '1min'")
    pooler = make_pgbouncer("transaction", {"default_pool_size": 1})
    other = Session(pooler.dsn, application_name="other")
    db.sessions.append(other)
    before = other.row(STATE)
    db.admin.run("SELECT coord_lock('busy', 1, session => true)")
    for args, status in [(GUARD, 0), (LOCK, 0), (PERMIT, 0), (("-t50", "--lock", "busy:1"), 75)]:
        assert start("-d", pooler.dsn, *args, "true").status() == status
        assert other.row(STATE) == before


@all_kinds
def test_the_command_can_vacuum_and_build_beside_waiters_that_could_fill_the_pool(
        db, make_pgbouncer, start, kind):
    db.admin.run(f"""CREATE TABLE t AS SELECT generate_series(1, 1000) AS n;
                     ALTER DATABASE {db.name} SET default_transaction_isolation = serializable""")
    dsn = make_pgbouncer("transaction", {"default_pool_size": 2}).dsn
    holder = start("-d", dsn, "--heartbeat", "1000", *kind,
                   "sh", "-c", 'echo $$; exec psql -XAtq -v ON_ERROR_STOP=1 "$0"', dsn)
    holder.number()
    assert db.admin.all("SELECT backend_xmin, backend_xid FROM pg_stat_activity"
                        f" WHERE pid IN ({ADVISORY})") == [(None, None)]
    waiters = [start("-d", dsn, *kind, "true") for _ in range(2)]
    for waiter in waiters:
        waiter.await_message("waiting for")
    holder.stdin.write("DELETE FROM t; CREATE INDEX CONCURRENTLY i ON t (n); VACUUM t;"
                       "SELECT pg_relation_size('t');")
    assert (holder.finish(), holder.stdout.read()) == (0, "0\n")
    assert [waiter.status() for waiter in waiters] == [0, 0]
    assert db.admin.one("SELECT indisvalid FROM pg_index WHERE indexrelid = 'i'::regclass")


@all_kinds
def test_the_command_can_rewrite_every_table(db, pgbouncer, start, kind):
    if kind != LOCK and db.portable:
        pytest.skip("the transaction keeps the catalogs that it has read")
    run = start("-d", pgbouncer, *kind, "psql", "-Xq", "-c", "SET lock_timeout = '10s'",
                "-c", "VACUUM FULL")
    assert (run.status(), run.stderr.read()) == (0, "")


def test_a_build_that_saw_the_wait_need_not_outwait_the_command(db, session, pgbouncer, start):
    db.admin.run("CREATE TABLE t (n int)")
    session.run("SELECT coord_lock('job', 7, session => true)")
    run = start("-d", pgbouncer, *LOCK, *WORKER)
    run.await_message("waiting for")

    def freeze_in_the_wait():
        for [pid] in db.admin.all("SELECT pid FROM pg_stat_activity WHERE query ~ 'coord_try'"
                                  " AND wait_event IN ('advisory', 'PgSleep')"
                                  " AND datname = current_database()"):
            os.kill(pid, signal.SIGSTOP)
            wait_until(lambda: stat(pid)[0] == "T")
            if db.admin.one("SELECT backend_xmin FROM pg_stat_activity WHERE pid = %s", pid):
                return pid
            os.kill(pid, signal.SIGCONT)

    waiter, builder = wait_until(freeze_in_the_wait), db.connect()
    try:
        build = builder.start("CREATE INDEX CONCURRENTLY ON t (n)")
        db.wait_blocked(builder)
        session.run("SELECT coord_unlock_all()")
    finally:
        os.kill(waiter, signal.SIGCONT)
    run.number()
    build.result(60)
    assert run.finish() == 0


@all_kinds
def test_timeouts_of_the_database_and_cancels_do_not_end_the_hold(
        db, installation, make_pgbouncer, start, kind):
    names = ["idle_in_transaction_session_timeout"]
    for name in names + ["transaction_timeout"] * (installation.major >= 17):
        db.admin.run(f"ALTER DATABASE {db.name} SET {name} = 500")
    run = start("-d", make_pgbouncer().dsn, "--heartbeat", "1000", *kind, *WORKER)
    run.number()
    db.admin.run(f"SELECT pg_cancel_backend(pid) FROM ({ADVISORY}) holder")
    wait_until(lambda: db.admin.one("SELECT query_start - xact_start > '0.9 s'"
                                    f" FROM pg_stat_activity WHERE pid IN ({ADVISORY})"))
    assert (run.finish(), run.stderr.read()) == (0, "")


def test_the_loss_of_the_servers_connection_ends_the_command(db, pgbouncer, start):
    run = start("-d", pgbouncer, *LOCK, *WORKER)
    program = run.number()
    db.admin.run(f"SELECT pg_terminate_backend(pid) FROM ({ADVISORY}) holder")
    assert run.status() == 69 and not alive(program)
