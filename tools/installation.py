"""A private copy of a PostgreSQL installation, with dbcoord built into it.

PostgreSQL finds its share and lib directories relative to its executable, so
copied programs beside symbolic links to everything else make a complete
installation that `make install DESTDIR=...` can add to. The original is only
read.
"""

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Iterator, Optional, Sequence

CHECKOUT = Path(__file__).resolve().parent.parent
PORTABLE = CHECKOUT / "portable" / "dbcoord.sql"
SOURCES = ["Makefile", "dbcoord.control", "src", "sql", "expected", "docs",
           "test/specs", "test/expected", "tools/dev.mk"]


@contextlib.contextmanager
def exclusively(directory: Path) -> Iterator[None]:
    """Keep the other processes of a test run out of a directory that they share."""
    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Installation:
    """PG_CONFIG selects the server, and MAKE_ARGS adds arguments to make.

    `tree` has the sources, if they are not those of the checkout.
    """

    has_library = True

    def __init__(self, pg_config: Optional[str] = None,
                 make_args: Optional[Sequence[str]] = None, tree: Path = CHECKOUT) -> None:
        self.tree = tree
        self.pg_config = pg_config or os.environ.get("PG_CONFIG") or "pg_config"
        if make_args is None:
            make_args = shlex.split(os.environ.get("MAKE_ARGS", ""))
        self.make_args = list(make_args)
        self.major = int(self._ask("version").split()[1].split(".")[0].split("beta")[0])
        flavour = repr((self._ask("bindir"), self._ask("version"), self.make_args))
        digest = hashlib.sha256(flavour.encode()).hexdigest()[:8]
        self.build_dir = tree / "build" / f"{self.major}-{digest}"
        # Not in the checkout, which the server's user may be unable to read.
        self.root = Path(tempfile.mkdtemp(prefix="dbcoord-install-"))
        self.root.chmod(0o755)
        self.bindir = self._private("bindir")
        self.pkglibdir = self._private("pkglibdir")
        self.sharedir = self._private("sharedir")

    def __enter__(self) -> "Installation":
        umask = os.umask(0o022)
        try:
            self._mirror_server()
            self.install()
        except BaseException:
            self.__exit__()
            raise
        finally:
            os.umask(umask)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.root)

    def install(self) -> None:
        with exclusively(self.build_dir):
            self._copy_sources()
            self.make(f"-j{os.cpu_count()}", "all")
            self.make("install", f"DESTDIR={self.root}")

    def make(self, *args: str, env: Optional[dict[str, str]] = None) -> str:
        """Run make in the build directory, and return what it printed."""
        outer_make = ("MAKEFLAGS", "MAKELEVEL", "MFLAGS")
        result = subprocess.run(
            ["make", "-s", f"PG_CONFIG={self.pg_config}", *self.make_args, *args],
            cwd=self.build_dir, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            env={k: v for k, v in (env or os.environ).items() if k not in outer_make})
        if result.returncode != 0:
            raise RuntimeError(f"make {' '.join(args)} failed:\n{result.stdout}")
        return result.stdout

    def _ask(self, option: str) -> str:
        return subprocess.check_output([self.pg_config, f"--{option}"], text=True).strip()

    def _private(self, option: str) -> Path:
        return self.root / self._ask(option).lstrip("/")

    def _mirror_server(self) -> None:
        for option in ("bindir", "pkglibdir", "sharedir"):
            _link_contents(Path(self._ask(option)), self._private(option))
        (self.sharedir / "extension").unlink()
        _link_contents(Path(self._ask("sharedir"), "extension"), self.sharedir / "extension")
        # Through this link, the manual page would be installed in the original.
        self._private("mandir").unlink(missing_ok=True)
        # And through this one, an installed dbcoord would be loaded beside ours.
        (self.pkglibdir / "plugins").unlink(missing_ok=True)
        # These resolve links to find their home, so they must be real files.
        for name in ("postgres", "initdb", "pg_ctl", "pg_upgrade"):
            program = self.bindir / name
            if program.exists():
                original = program.resolve()
                program.unlink()
                shutil.copy(original, program)
        self._repoint(self.bindir / "postgres")

    def _repoint(self, program: Path) -> None:
        """Conda's builds go by paths that its installer writes into padding; so do we."""
        code = program.read_bytes()
        for option in ("sharedir", "pkglibdir"):
            private = bytes(self._private(option)) + b"\0"
            code = code.replace(self._ask(option).encode().ljust(len(private), b"\0"), private)
        program.write_bytes(code)

    def _copy_sources(self) -> None:
        """Bring the build directory up to date; make goes by the copied times."""
        wanted = set()
        for name in SOURCES:
            top = self.tree / name
            for source in [top, *top.rglob("*")]:
                if source.is_file() and source.suffix != ".o":
                    copy = self.build_dir / source.relative_to(self.tree)
                    wanted.add(copy)
                    if not copy.exists() or copy.read_bytes() != source.read_bytes():
                        copy.parent.mkdir(parents=True, exist_ok=True)
                        shutil.copy(source, copy)
        for pattern in ("src/**/*.[ch]", "sql/**/*.sql", "expected/*", "test/specs/*"):
            for removed in set(self.build_dir.glob(pattern)) - wanted:
                removed.unlink()


class StockInstallation(Installation):
    """The same with only dbcoord-run: a server for the portable edition."""

    has_library = False

    def install(self) -> None:
        with exclusively(self.build_dir):
            self._copy_sources()
            self.make("install-run", f"DESTDIR={self.root}")


def _link_contents(source: Path, target: Path) -> None:
    """An installed dbcoord is left out: installing over a link would change it."""
    target.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        if not entry.name.startswith("dbcoord") and not (target / entry.name).exists():
            (target / entry.name).symlink_to(entry)
