"""Each way to get dbcoord: it installs, does the main job and uninstalls cleanly.

All of it happens outside the checkout, on a private copy of the server.
"""

import json
import os
import re
import shutil
import subprocess

import pytest

import releases
from cluster import Cluster
from harness import Database
from installation import CHECKOUT, PORTABLE, Installation
from stored import Stored

META = json.loads((CHECKOUT / "META.json").read_text())
RELEASE = f"dbcoord-{META['version']}"
VERSION = "SELECT extversion FROM pg_extension WHERE extname = 'dbcoord'"


class BareServer(Installation):
    def install(self):
        """Leave that to the test."""


def run(*command, cwd=None, **env):
    inherited = {name: value for name, value in os.environ.items()
                 if not name.startswith(("MAKE", "MFLAGS", "GIT_"))}
    return subprocess.check_output(command, cwd=cwd, env={**inherited, **env}, text=True)


def files(top):
    return {path for path in top.rglob("*") if path.is_symlink() or not path.is_dir()}


@pytest.fixture
def bare():
    with BareServer() as installation:
        yield installation


def make_clone(directory):
    """A clone of the working tree, with its uncommitted changes."""
    origin = directory / "origin.git"
    git = ["git", f"--git-dir={origin}", f"--work-tree={CHECKOUT}", "-c", "user.name=test",
           "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run("git", "init", "-q", "--bare", origin)
    run(*git, "add", "--all", cwd=CHECKOUT)
    run(*git, "commit", "-q", "--no-verify", "-m", "The working tree", cwd=CHECKOUT)
    run("git", "clone", "-q", origin.as_uri(), directory / "clone")
    return directory / "clone"


def make_tarball(directory):
    """The unpacked result of `make dist`."""
    clone = make_clone(directory)
    run("make", "dist", cwd=clone)
    run("tar", "-xf", clone / "build" / f"{RELEASE}.tar.gz", cwd=directory)
    return directory / RELEASE


@pytest.fixture
def tarball(tmp_path):
    return make_tarball(tmp_path)


def check_main_job(installation, dbcoord_run):
    with Cluster(installation) as server:
        db = Database(server)
        attempt = [dbcoord_run, "-d", db.dsn(), "--timeout", "0", "--guard", "default", "true"]
        assert db.admin.one("SELECT coord_migrate_guard()")
        assert db.admin.one("SELECT coord_lock('account', 42, session => true)")
        assert not db.connect().one("SELECT coord_try_lock('account', 42, session => true)")
        assert db.admin.one("SELECT busy FROM coord_stats WHERE scope = 'account'") == 1
        assert subprocess.call(attempt, env=db.env()) == 75
        assert db.admin.one("SELECT coord_migrate_release()")
        assert subprocess.call(attempt, env=db.env()) == 0
        plain = db.connect(db.role(), options="-c local_preload_libraries=dbcoord")
        assert plain.one("SHOW dbcoord.pace_ddl") == "off"
        assert plain.one("SELECT coord_key('account', 42)") == 4097093253131737194
        db.drop()


def test_make_install(bare, tarball):
    bare.build_dir = tarball
    sources, server = files(bare.build_dir), files(bare.root)

    bare.make(f"-j{os.cpu_count()}", "COPT=-O0")
    bare.make("install", f"DESTDIR={bare.root}")
    assert {path.name for path in files(bare.root) - server} == {
        "dbcoord.so", "dbcoord.control", "dbcoord-run", "dbcoord-run.1", "dbcoord--1.1--1.2.sql",
        *(script.name for script in CHECKOUT.glob("sql/dbcoord--*.sql"))}
    check_main_job(bare, bare.bindir / "dbcoord-run")

    bare.make("uninstall", "clean", f"DESTDIR={bare.root}")
    assert (files(bare.build_dir), files(bare.root)) == (sources, server)


def build_debs(tree, major):
    """Build for one server, so without the headers of every version."""
    run("dpkg-buildpackage", "--build=binary", "--no-sign", "--no-check-builddeps", cwd=tree,
        PG_SUPPORTED_VERSIONS=str(major), PG_UPDATECONTROL="yes",
        DEB_BUILD_OPTIONS="noautodbgsym", COPT="-O0")
    version = json.loads((tree / "META.json").read_text())["version"]
    [extension] = tree.parent.glob(f"postgresql-{major}-dbcoord_{version}-*.deb")
    [program] = tree.parent.glob(f"dbcoord-run_{version}-*.deb")
    return extension, program


@pytest.fixture(scope="module")
def debs(tmp_path_factory):
    with BareServer() as bare:
        if not shutil.which("dh") or bare.bindir != (
                bare.root / f"usr/lib/postgresql/{bare.major}/bin"):
            pytest.skip("the server is not Debian's")
    directory = tmp_path_factory.mktemp("debs")
    return build_debs(make_tarball(directory), bare.major)


@pytest.fixture
def dpkg(bare, tmp_path):
    """A dpkg with a database of its own, which knows of no dependencies."""
    (tmp_path / "dpkg" / "updates").mkdir(parents=True)
    (tmp_path / "dpkg" / "status").touch()
    return ["dpkg", f"--instdir={bare.root}", f"--admindir={tmp_path / 'dpkg'}", "--log=/dev/null",
            "--force-depends", "--force-not-root", "--force-bad-path"]


def test_debian_packages(bare, debs, dpkg):
    extension, program = debs
    assert f"postgresql-{bare.major}" in run("dpkg-deb", "--field", extension, "Depends")
    assert "libpq5" in run("dpkg-deb", "--field", program, "Depends")
    assert "/usr/share/man/man1/dbcoord-run.1.gz" in run("dpkg-deb", "--contents", program)

    server = files(bare.root)
    run(*dpkg, "--install", extension, program)
    check_main_job(bare, bare.root / "usr/bin/dbcoord-run")
    run(*dpkg, "--remove", f"postgresql-{bare.major}-dbcoord", "dbcoord-run")
    assert files(bare.root) == server


def test_debian_packages_over_those_of_1_0(bare, debs, dpkg, tmp_path):
    """The server runs throughout, as it does under apt."""
    old = shutil.copytree(releases.sources("1.0"), tmp_path / "old",
                          ignore=shutil.ignore_patterns("build"))
    run(*dpkg, "--install", *build_debs(old, bare.major))
    with Cluster(bare) as server:
        db, updated = Database(server), Database(server)
        assert db.admin.one(VERSION) == updated.admin.one(VERSION) == "1.0"
        roles = {each: (each.owner(), each.role()) for each in (db, updated)}
        stored = {each: Stored(*map(each.connect, roles[each])) for each in roles}

        run(*dpkg, "--install", *debs)
        session = updated.connect()
        session.run("ALTER EXTENSION dbcoord UPDATE")
        assert META["version"].startswith(session.one(VERSION) + ".")
        assert session.one("SELECT coord_semaphore_acquire('export', 1, 2, session => true)") == 1
        for each in roles:
            stored[each].verify(*map(each.connect, roles[each]))
            each.drop()
    check_main_job(bare, bare.root / "usr/bin/dbcoord-run")


def test_the_tarball_has_the_portable_edition(tarball):
    assert (tarball / "portable" / "dbcoord.sql").read_text() == PORTABLE.read_text()


def test_one_version_everywhere():
    version = META["version"]
    assert f"\nVERSION_STRING = {version}\n" in (CHECKOUT / "Makefile").read_text()
    assert (CHECKOUT / "debian" / "changelog").read_text().startswith(f"dbcoord ({version}-")


def test_meta_json_describes_the_release(tarball):
    extension = META["provides"]["dbcoord"]
    [default] = re.findall(r"default_version = '(.*)'", (tarball / "dbcoord.control").read_text())
    assert {"name", "version", "abstract", "maintainer", "license", "meta-spec"} <= META.keys()
    assert re.fullmatch(re.escape(default) + r"\.\d+", extension["version"])
    assert extension["version"] == META["version"]
    assert (tarball / extension["file"]).is_file()
