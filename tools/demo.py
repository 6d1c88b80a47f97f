"""`make demo`: a tour of dbcoord. Every connection is a psql, and every answer the server's."""

import contextlib
import itertools
import os
import shlex
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Iterator

from cluster import Cluster
from playground import playground

WIDTH = 100
NAME_WIDTH = 9
WATCHED = sys.stdout.isatty()
BOLD, RED = "1", "31"
COLOURS = itertools.cycle(["36", "35", "32", "33", "34"])
END_OF_ANSWER = "-- end of answer"
screen = threading.Lock()


def paint(style: str, text: str) -> str:
    return f"\033[{style}m{text}\033[0m" if WATCHED and not os.getenv("NO_COLOR") else text


def pause(seconds: float) -> None:
    """Give the reader time, if there is one."""
    if WATCHED:
        time.sleep(seconds)


def heading(title: str) -> None:
    pause(0.6)
    print("\n" + paint(BOLD, f"── {title} ".ljust(WIDTH, "─")), flush=True)


def narrate(text: str) -> None:
    print(f"\n{textwrap.fill(text, WIDTH)}\n", flush=True)
    pause(0.6)


class Client:
    """A connection, with its name in the margin and as its application_name."""

    def __init__(self, server: Cluster, name: str) -> None:
        self.margin = paint(next(COLOURS), f"{name:>{NAME_WIDTH}} │")
        self.psql = subprocess.Popen(
            [server.program("psql"), "-X", "-P", "footer=off", "-P", "linestyle=unicode"],
            env={**server.env(), "PGAPPNAME": name, "PGCLIENTENCODING": "UTF8"},
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            encoding="utf-8", start_new_session=True)
        self.pid = self.ask("SELECT pg_backend_pid()")

    def close(self) -> None:
        self.psql.kill()
        self.psql.wait()

    def say(self, text: str, style: str = "0") -> None:
        with screen:
            for line in text.splitlines():
                print(self.margin, paint(style, line), flush=True)

    def answer(self, sql: str, table: bool = False, may_fail: bool = False) -> Iterator[str]:
        """The lines that psql prints, as it prints them."""
        assert self.psql.stdin and self.psql.stdout
        layout = "" if table else "(format=unaligned tuples_only)"
        print(f"{sql} \\g {layout}\n\\echo {END_OF_ANSWER}", file=self.psql.stdin, flush=True)
        while (line := self.psql.stdout.readline()) != END_OF_ANSWER + "\n":
            if not line or (line.startswith("ERROR:") and not may_fail):
                raise RuntimeError(f"{sql}\n{line or 'psql has quit'}")
            if line.strip():
                yield line.rstrip()

    def ask(self, sql: str) -> str:
        """Run a statement off screen."""
        return "\n".join(self.answer(sql))

    def show(self, sql: str, table: bool = False, may_fail: bool = False) -> None:
        """Run a statement on screen."""
        self.say(sql + ";", BOLD)
        for line in self.answer(sql, table, may_fail):
            if sql.startswith(line):
                continue  # A command tag that only repeats the command.
            if not table:
                line = textwrap.fill(line, WIDTH - NAME_WIDTH - 3, initial_indent="  ",
                                     subsequent_indent="    ")
            self.say(line, RED if "ERROR:" in line else "0")
        pause(0.15)


Connect = Callable[[str], Client]


def wait_until_queued(observer: Client, client: Client) -> None:
    while not observer.ask(f"SELECT 1 FROM coord_locks WHERE pid = {client.pid} AND NOT granted"):
        time.sleep(0.01)


def replicas_take_turns(connect: Connect, pool: ThreadPoolExecutor) -> None:
    def migrate(replica: Client) -> None:
        if replica.ask("SELECT to_regclass('plans') IS NULL") == "t":
            replica.show("CREATE TABLE plans (name text)")
            replica.show("CREATE INDEX CONCURRENTLY ON plans (name)")
        replica.show("INSERT INTO plans SELECT unnest('{free,pro}'::text[])"
                     " WHERE (SELECT coord_once('seed'))")
        replica.say("SELECT coord_migrate_release();", BOLD)
        replica.ask("SELECT coord_migrate_release()")

    def boot(replica: Client) -> None:
        replica.show("SELECT coord_migrate_guard()")
        migrate(replica)

    heading("1. Replicas take turns at the migration guard")
    narrate("Three replicas boot on an empty database. One migrates and seeds it."
            " The others are told whom they wait for, and then find the work done.")
    first, *others = (connect(f"replica-{n}") for n in (1, 2, 3))
    first.show("SELECT coord_migrate_guard()")
    boots = []
    for replica in others:
        boots.append(pool.submit(boot, replica))
        wait_until_queued(first, replica)
        pause(0.4)
    migrate(first)
    for booted in boots:
        booted.result()


def sandboxes_run_side_by_side(connect: Connect, pool: ThreadPoolExecutor) -> None:
    def work(worker: Client, sandbox: str, start: float) -> tuple[float, float]:
        worker.ask("BEGIN")
        worker.ask(f"SELECT coord_lock('sandbox', '{sandbox}', within => '{{workspace:ws-1}}')")
        granted = time.monotonic() - start
        worker.ask("SELECT pg_sleep(0.5)")
        worker.ask("COMMIT")
        return granted, time.monotonic() - start

    def race(sandboxes: list[str]) -> None:
        spans = pool.map(work, workers, sandboxes, itertools.repeat(time.monotonic()))
        results = sorted(zip(spans, workers, sandboxes), key=lambda result: result[0])
        for (granted, done), worker, sandbox in results:
            bar = ("·" * round(granted * 24)).ljust(round(done * 24), "█")
            worker.say(f"{sandbox} {bar} {done:.2f} s")

    heading("2. Unrelated sandboxes run side by side")
    workers = [connect(f"worker-{n}") for n in (1, 2, 3, 4)]
    narrate("Four workers each call coord_lock('sandbox', $1, within => '{workspace:ws-1}'),"
            " wait (·) and work for half a second (█). On four sandboxes:")
    race(["sb-1", "sb-2", "sb-3", "sb-4"])
    narrate("And on the same one:")
    race(["sb-1"] * 4)


def a_timeout_names_its_holder(backup: Client, api: Client) -> None:
    heading("3. A timeout names the holder")
    narrate("A backup locks the whole workspace. A request for a sandbox in it gives up"
            " after 300 ms.")
    backup.show("BEGIN")
    backup.show("SELECT coord_lock('workspace', 'ws-1')")
    api.show("BEGIN")
    api.show("SELECT coord_lock('sandbox', 'sb-2', 300, within => '{workspace:ws-1}')",
             may_fail=True)
    api.show("ROLLBACK")


def the_views(backup: Client, api: Client, dba: Client, pool: ThreadPoolExecutor) -> None:
    heading("4. The views")
    narrate("The request tries again, with more patience. Who holds what, and who is in the way?")
    api.ask("BEGIN")
    retry = pool.submit(
        api.show, "SELECT coord_lock('sandbox', 'sb-2', 60000, within => '{workspace:ws-1}')")
    wait_until_queued(dba, api)
    dba.show("SELECT pid, application_name, scope, id, mode, granted, blocked_by FROM coord_locks",
             table=True)
    pause(0.6)
    dba.show("SELECT pid, application_name, state, waiters FROM coord_blockers", table=True)
    pause(0.6)
    backup.show("COMMIT")
    retry.result()
    api.show("COMMIT")
    narrate("All of it was counted. Times are in milliseconds.")
    dba.show("SELECT scope, acquired, contended, timeouts,\n"
             "       round(max_wait_time) AS max_wait, round(mean_hold_time) AS mean_hold\n"
             "FROM coord_stats ORDER BY scope", table=True)


def an_index_under_live_inserts(deploy: Client, api: Client, pool: ThreadPoolExecutor) -> None:
    def insert_until(migration: "Future[None]") -> list[float]:
        times: list[float] = []
        while not (times and migration.done()):
            start = time.monotonic()
            api.ask("INSERT INTO orders VALUES ('new')")
            times.append(time.monotonic() - start)
            time.sleep(0.002)
        return times

    def migrate(guarded: bool) -> None:
        if guarded:
            deploy.show("SELECT coord_migrate_guard()")
        deploy.show("CREATE INDEX orders_code ON orders (code)")
        if guarded:
            deploy.show("SELECT coord_migrate_release()")

    def measure(guarded: bool) -> None:
        migration = pool.submit(migrate, guarded)
        times = insert_until(migration)
        migration.result()
        api.say(f"{len(times)} inserts meanwhile, and the slowest took {max(times) * 1000:.0f} ms")

    heading("5. An index under live inserts")
    narrate("A migration indexes a million rows while the API inserts. A plain CREATE INDEX"
            " blocks inserts for the whole build.")
    deploy.ask("CREATE TABLE orders AS SELECT md5(n::text) code FROM generate_series(1, 1e6) n")
    measure(guarded=False)
    deploy.ask("DROP INDEX orders_code")
    narrate("The same statement under the guard.")
    measure(guarded=True)


def the_check(server: Cluster, ci: Client) -> None:
    heading("6. The check, in CI")
    narrate("Not all can go online unchanged. The check finds that on an empty table.")
    ci.ask("CREATE TABLE users (id int PRIMARY KEY, name text)")
    command = ["dbcoord-run", "--check", "psql", "-Xqc",
               "ALTER TABLE users ADD slug text; UPDATE users SET slug = lower(name)"]
    ci.say("$ " + shlex.join(command), BOLD)
    check = subprocess.run(command, env=server.env(), stderr=subprocess.PIPE, encoding="utf-8")
    ci.say(f"{check.stderr}The exit status is {check.returncode}.")


def main() -> None:
    # The clients are closed first, which frees any thread that waits for one.
    with playground() as server, ThreadPoolExecutor(4) as pool, contextlib.ExitStack() as clients:
        def connect(name: str) -> Client:
            return clients.enter_context(contextlib.closing(Client(server, name)))

        backup, api, dba = connect("backup"), connect("api"), connect("dba")
        print(f"PostgreSQL {dba.ask('SHOW server_version')}."
              " CREATE EXTENSION dbcoord was all the set-up.")
        replicas_take_turns(connect, pool)
        sandboxes_run_side_by_side(connect, pool)
        a_timeout_names_its_holder(backup, api)
        the_views(backup, api, dba, pool)
        an_index_under_live_inserts(connect("deploy"), api, pool)
        the_check(server, connect("ci"))
    print("\nThe server is gone. `make psql` gives you one to try things on.")


if __name__ == "__main__":
    main()
