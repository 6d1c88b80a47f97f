"""`make demo` and `make psql`, as a newcomer runs them."""

import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from installation import CHECKOUT


@pytest.fixture
def make():
    """Run a goal. The test fails if it leaves a file or a process behind."""
    directory = tempfile.mkdtemp()
    os.chmod(directory, 0o755)

    def run(goal, stdin=""):
        return subprocess.run(["make", "-s", goal], cwd=CHECKOUT, input=stdin, text=True,
                              env={**os.environ, "TMPDIR": directory},
                              stdout=subprocess.PIPE, check=True).stdout

    yield run
    left = os.listdir(directory)
    shutil.rmtree(directory)
    assert not left
    commands = Path("/proc").glob("[0-9]*/cmdline")
    assert not subprocess.run(["grep", "-lsF", "-f", "-", *commands], input=directory, text=True,
                              stdout=subprocess.PIPE).stdout


def test_demo(make):
    output = make("demo")
    assert re.findall(r"INSERT 0 (\d)", output) == ["2", "0", "0"]
    assert re.search(r"replica-2 │ +NOTICE:", output)
    assert re.search(r"api │ +DETAIL:.*backup", output)
    assert re.search(r"backup +│ idle in transaction +│ +1\n", output)
    assert re.search(r"sandbox +│ +9 │ +\d+ │ +1 │", output)
    plain, online = output.split("The same statement under the guard")
    for part in plain, online:
        assert re.search(r"api │ \d+ inserts meanwhile, and the slowest took \d+ ms", part)
    assert "SET dbcoord" not in output and "Hazard 1: blocks reads and writes of" in online
    assert "coord_backfill" in online and "The exit status is 65" in online


def test_psql(make):
    assert "4097093253131737194" in make("psql", "SELECT coord_key('account', 42);")
