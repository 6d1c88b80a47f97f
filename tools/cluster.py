"""A throwaway PostgreSQL server on a socket of its own."""

import ctypes
import os
import pwd
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Mapping, Optional, Sequence, Union

from installation import Installation

PR_SET_PDEATHSIG = 1
STOP_SIGNALS = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}
Argument = Union[str, Path]

# For instrumented builds: a command to run every server under, and how to stop the last time.
SERVER_WRAPPER = shlex.split(os.environ.get("SERVER_WRAPPER", ""))
SERVER_STOP = os.environ.get("SERVER_STOP", "immediate")


def unprivileged() -> dict[str, Any]:
    """Popen arguments for programs that refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def private_directory() -> Path:
    """A new directory that only the server's user can enter."""
    path = Path(tempfile.mkdtemp(prefix="dbcoord-"))
    if owner := unprivileged():
        os.chown(path, owner["user"], owner["group"])
    return path


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def spawn(command: Sequence[Argument], log: Path,
          env: Optional[Mapping[str, str]] = None) -> "subprocess.Popen[bytes]":
    """Start a server process that cannot outlive this one, however this one ends."""
    prctl = ctypes.CDLL(None).prctl
    with log.open("ab") as output:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=env,
            cwd=log.parent, start_new_session=True,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGQUIT), **unprivileged())


class Cluster:
    """With tcp, it also listens on loopback. With primary, it is a streaming standby."""

    def __init__(self, installation: Installation,
                 settings: Optional[Mapping[str, object]] = None, *, tcp: bool = False,
                 primary: Optional["Cluster"] = None,
                 wrapper: Sequence[str] = SERVER_WRAPPER) -> None:
        self.installation = installation
        self.directory = private_directory()
        self.datadir = self.directory / "data"
        self.log_file = self.directory / "server.log"
        self.host = str(self.directory)
        self.port = free_port() if tcp else 5432
        self.settings: dict[str, object] = {
            "listen_addresses": "127.0.0.1" if tcp else "",
            "unix_socket_directories": self.host,
            "port": self.port,
            "fsync": "off",
            **(settings or {}),
        }
        self.primary = primary
        self.wrapper = wrapper
        self.process: Optional["subprocess.Popen[bytes]"] = None

    def __enter__(self) -> "Cluster":
        try:
            if self.primary:
                self.run_as_owner("pg_basebackup", "-D", self.datadir, "-R", "-c", "fast",
                                  "--no-sync", "-d", self.primary.dsn())
            else:
                self.run_as_owner("initdb", "-D", self.datadir, "-U", "postgres", "-A", "trust",
                                  "-E", "UTF8", "--no-locale", "--no-sync")
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(SERVER_STOP)
        shutil.rmtree(self.directory)

    def start(self) -> None:
        with (self.datadir / "postgresql.conf").open("a") as conf:
            conf.writelines(f"{name} = '{value}'\n" for name, value in self.settings.items())
        self.process = spawn([*self.wrapper, self.program("postgres"), "-D", self.datadir],
                             self.log_file, self.env())
        deadline = time.monotonic() + 120
        while subprocess.call([self.program("pg_isready"), "-q"], env=self.env()) != 0:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{self.log()}")
            time.sleep(0.02)

    def stop(self, mode: str = "fast") -> None:
        if self.process:
            self.process.send_signal(STOP_SIGNALS[mode])
            self.process.wait()
            self.process = None

    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def program(self, name: str) -> Path:
        return self.installation.bindir / name

    def dsn(self, dbname: str = "postgres", user: str = "postgres") -> str:
        return f"host={self.host} port={self.port} dbname={dbname} user={user}"

    def env(self, dbname: str = "postgres", user: str = "postgres") -> dict[str, str]:
        """An environment in which libpq reaches this server and no other."""
        env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        env.update(PGHOST=self.host, PGPORT=str(self.port), PGDATABASE=dbname, PGUSER=user,
                   PATH=f"{self.installation.bindir}{os.pathsep}{env['PATH']}")
        return env

    def run(self, program: str, *args: Argument, dbname: str = "postgres",
            role: str = "postgres", **popen: Any) -> str:
        """Run one of PostgreSQL's programs against this server, and return its output."""
        wrapper = SERVER_WRAPPER if program in ("pg_ctl", "pg_upgrade", "postgres") else []
        result = subprocess.run([*wrapper, self.program(program), *args],
                                env=self.env(dbname, role),
                                capture_output=True, text=True, **popen)
        if result.returncode != 0:
            raise RuntimeError(f"{program} failed:\n{result.stdout}{result.stderr}")
        return str(result.stdout)

    def run_as_owner(self, program: str, *args: Argument) -> str:
        """The same, for programs that work on the data directory."""
        return self.run(program, *args, cwd=self.directory, **unprivileged())
