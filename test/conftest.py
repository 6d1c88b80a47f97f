"""Fixtures. PG_CONFIG selects the server, and PRELOAD=1 preloads dbcoord."""

import contextlib
import functools
import shutil
import subprocess

import pytest

from cluster import Cluster
from harness import SETTINGS, Database
from installation import CHECKOUT, Installation, StockInstallation, exclusively
from pooler import PgBouncer
from programs import start  # noqa: F401 (a fixture)


def pytest_configure(config):
    for marker in ["server(settings, tcp): a server for this file alone",
                   "both_editions: run on the portable edition too, as all of contract/ does",
                   "native(row): but not this one, because of that row of docs/portable.md"]:
        config.addinivalue_line("markers", marker)


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    if "edition" not in metafunc.fixturenames:
        return
    if test.path.parent.name == "contract" or test.get_closest_marker("both_editions"):
        metafunc.parametrize("edition", ["c", "portable"], indirect=True, scope="module")
    elif test.path.parent.name == "portable":
        metafunc.parametrize("edition", ["portable"], indirect=True, scope="module")


def pytest_collection_modifyitems(items):
    for item in items:
        mark = item.get_closest_marker("native")
        if mark and item.callspec.params["edition"] == "portable":
            item.add_marker(pytest.mark.skip(f"differs: {mark.args[0]}"))


@pytest.fixture(scope="module")
def edition(request):
    return getattr(request, "param", "c")


@pytest.fixture(scope="session")
def installation():
    with Installation() as installation:
        yield installation


@pytest.fixture(scope="session")
def stock_installation():
    with StockInstallation() as installation:
        yield installation


def cluster(request, edition, settings=None, installation=None, **options):
    installation = installation or request.getfixturevalue(
        "installation" if edition == "c" else "stock_installation")
    preload = {} if installation.has_library else {"shared_preload_libraries": ""}
    return Cluster(installation, {**SETTINGS, **preload, **(settings or {})}, **options)


@pytest.fixture(scope="session")
def shared_c_server(request):
    with cluster(request, "c") as server:
        yield server


@pytest.fixture(scope="session")
def shared_portable_server(request):
    with cluster(request, "portable") as server:
        yield server


@pytest.fixture(scope="module")
def server(request, edition):
    """One server for all tests that neither stop it nor change its configuration.

    A file gets one of its own with `pytestmark = pytest.mark.server(settings, tcp=True)`.
    """
    if mark := request.node.get_closest_marker("server"):
        with cluster(request, edition, *mark.args, **mark.kwargs) as server:
            yield server
    else:
        yield request.getfixturevalue(f"shared_{edition}_server")


@functools.cache
def template(server):
    return Database(server).as_template()


@pytest.fixture
def make_db(server):
    """Make databases on the shared server. The test fails if a backend crashes."""
    log_start = server.log_file.stat().st_size
    with contextlib.ExitStack() as stack:
        def make(options="", extension=True):
            database = Database(server, options, extension,
                                template(server) if extension and not options else None)
            stack.callback(database.drop)
            return database
        yield make
    assert b"terminated by signal" not in server.log_file.read_bytes()[log_start:]


@pytest.fixture
def db(make_db):
    return make_db()


@pytest.fixture
def session(db):
    """A second superuser's connection, beside db.admin."""
    return db.connect()


@pytest.fixture
def holder(db):
    """A connection of the application "billing" that holds account:42 until the test ends."""
    holder = db.connect(application_name="billing")
    holder.run("SELECT coord_lock('account', 42, session => true)")
    yield holder
    db.admin.run("SELECT pg_terminate_backend(%s)", holder.pid)
    db.wait_gone(holder)


@pytest.fixture
def parallel(db):
    """A session that runs all it can in parallel workers."""
    session = db.connect()
    session.run("""
        CREATE TABLE t AS SELECT generate_series(1, 50) AS id;
        SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0;
        SET min_parallel_table_scan_size = 0; SET parallel_leader_participation = off""")
    return session


@pytest.fixture
def roles(db):
    """The owner of `db`, and an application's role. Neither is a superuser."""
    return db.owner(), db.role()


@pytest.fixture
def make_server(request, edition):
    """Make servers for this test alone. Database(server) gives one a database."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(
            cluster(request, edition, *args, **options))


@pytest.fixture
def client(db):
    """Start a psql that runs these commands and then stays idle."""
    with contextlib.ExitStack() as stack:
        def client(*commands):
            process = stack.enter_context(subprocess.Popen(
                [db.server.program("psql"), "-XAtq"], env=db.env(), text=True,
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            process.stdin.write(";\n".join(["SELECT pg_backend_pid()", *commands, ""]))
            process.stdin.flush()
            process.backend = int(process.stdout.readline())
            return process
        yield client


@pytest.fixture
def make_pgbouncer(db):
    """Make PgBouncers in front of `db`. The arguments are those of PgBouncer."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(PgBouncer(db, *args, **options))


@pytest.fixture
def pgbouncer(make_pgbouncer):
    """The connection string of `db` through a PgBouncer in transaction mode."""
    return make_pgbouncer().dsn


@pytest.fixture(scope="session")
def examples(tmp_path_factory):
    """A copy of examples/ with its npm packages, which are kept between runs."""
    copy = shutil.copytree(CHECKOUT / "examples", tmp_path_factory.mktemp("copy") / "examples")
    cache, wanted = CHECKOUT / "build" / "npm", (copy / "package.json").read_text()
    installed = cache / "installed.json"
    with exclusively(cache):
        if not installed.exists() or installed.read_text() != wanted:
            shutil.copy(copy / "package.json", cache)
            subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=cache, check=True)
            installed.write_text(wanted)
    (copy / "node_modules").symlink_to(cache / "node_modules")
    return copy
