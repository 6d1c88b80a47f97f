"""Connections, databases and waits, as the tests use them."""

import collections
import contextlib
import functools
import itertools
import os
import threading
import time
from concurrent.futures import Future

import psycopg
import pytest

from installation import PORTABLE

PATIENCE = int(os.environ.get("PATIENCE", 60))  # Seconds. Only a failing test waits this long.
_serial = itertools.count()

# Of every server that the fixtures make.
SETTINGS = {"max_prepared_transactions": 10, "log_line_prefix": "%m [%p] "}
if os.environ.get("PRELOAD") == "1":
    SETTINGS["shared_preload_libraries"] = "dbcoord"


def wait_until(condition, patience=PATIENCE):
    """Poll until condition() is true, and return its value."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def background(function, *args):
    """Call a function in a thread of its own, and return a Future."""
    future = Future()

    def work():
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


@contextlib.contextmanager
def raises(sqlstate, reason=None):
    """Expect an SQL error. The pytest ExceptionInfo is yielded."""
    with pytest.raises(psycopg.Error) as caught:
        yield caught
    assert caught.value.sqlstate == sqlstate, caught.value
    if reason:
        assert caught.value.diag.constraint_name == reason


@functools.lru_cache(maxsize=None)
def _row_type(names):
    return collections.namedtuple("Row", names, rename=True)


def _rows(cursor):
    """Named tuples that, unlike psycopg's, allow two columns of one name."""
    return _row_type(tuple(column.name for column in cursor.description or ()))._make


class Session:
    """An autocommit connection that keeps its notices: tests write BEGIN themselves.

    A lock that is all of its transaction is refused. "WHERE random() < 1" counts as more.
    """

    def __init__(self, dsn, **options):
        self.conn = psycopg.connect(dsn, autocommit=True, prepare_threshold=None,
                                    row_factory=_rows, **options)
        self.pid = self.conn.info.backend_pid
        self.notices = []
        self.conn.add_notice_handler(lambda n: self.notices.append(
            f"{n.severity_nonlocalized}: {n.message_primary} {n.message_detail or ''}".strip()))

    def run(self, query, *params):
        return self.conn.execute(query, params or None)

    def all(self, query, *params):
        return self.run(query, *params).fetchall()

    def row(self, query, *params):
        [row] = self.all(query, *params)
        return row

    def one(self, query, *params):
        [value] = self.row(query, *params)
        return value

    def start(self, query, *params):
        """Run a query that may block. The Future has its first value, if it has one."""
        def work():
            cursor = self.run(query, *params)
            return cursor.fetchone()[0] if cursor.description else None
        return background(work)

    def close(self):
        self.conn.close()


class Database:
    """A new database with dbcoord, and a superuser's connection as `admin`.

    On a server without the library, a plain owner installs the portable edition.
    """

    def __init__(self, server, options="", extension=True, template=None):
        """`template` is a Database from `as_template`, which is cheaper to copy than to repeat."""
        self.server = server
        self.name = f"test_{next(_serial)}"
        self.sessions = []
        with psycopg.connect(server.dsn(), autocommit=True) as conn:
            conn.execute(f"CREATE DATABASE {self.name}"
                         f" TEMPLATE {template.name if template else 'template0'} {options}")
        self.admin = self.connect()
        self.portable, self.installer = not server.installation.has_library, None
        if extension and self.portable:
            self.installer = self.owner()
            if template:
                self.admin.run(f"REASSIGN OWNED BY {template.installer} TO {self.installer}")
            else:
                with psycopg.connect(self.dsn(self.installer), client_encoding="UTF8") as conn:
                    conn.execute(PORTABLE.read_text())
        elif extension and not template:
            self.admin.run("CREATE EXTENSION dbcoord")

    def as_template(self):
        self.admin.run(f"ALTER DATABASE {self.name} OWNER TO postgres")
        self.admin.close()
        return self

    def differs(self, row):
        """Does this row of the portable edition's table of differences apply?"""
        return self.portable

    def dsn(self, user="postgres"):
        return self.server.dsn(self.name, user)

    def env(self, user="postgres"):
        return self.server.env(self.name, user)

    def connect(self, user="postgres", **options):
        self.sessions.append(Session(self.dsn(user), **options))
        return self.sessions[-1]

    def role(self, attributes=""):
        """Create a role that can log in, and return its name."""
        name = f"role_{next(_serial)}"
        self.admin.run(f"CREATE ROLE {name} LOGIN {attributes}")
        return name

    def owner(self):
        """Give the database to a plain role, and return its name."""
        if self.installer:
            return self.installer
        name = self.role()
        self.admin.run(f"ALTER DATABASE {self.name} OWNER TO {name}")
        return name

    def wait_blocked(self, session):
        """Wait until a session sleeps in the lock queue or, in the portable edition, polls."""
        wait_until(lambda: self.admin.one("SELECT pg_blocking_pids(%s)", session.pid)
                   or self.is_polling(session))

    def is_polling(self, session):
        return self.portable and self.admin.all(
            "SELECT FROM pg_stat_activity WHERE pid = %s AND wait_event = 'PgSleep'", session.pid)

    def wait_gone(self, session):
        wait_until(lambda: not self.admin.all(
            "SELECT FROM pg_stat_activity WHERE pid = %s", session.pid))

    def drop(self):
        """The reset frees its statistics, which would fill the server's over a run."""
        with contextlib.suppress(psycopg.Error):
            self.connect().run("SELECT coord_stats_reset()")
        try:
            with psycopg.connect(self.server.dsn(), autocommit=True) as conn:
                conn.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                             " WHERE datname = %s", [self.name])
                for session in self.sessions:
                    with session.conn.lock:  # Let a query in another thread end first.
                        session.close()
                conn.execute(f"DROP DATABASE IF EXISTS {self.name} WITH (FORCE)")
        finally:
            self.sessions.clear()
