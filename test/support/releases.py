"""The sources of earlier releases, from the repository's history."""

import subprocess
import tempfile
from pathlib import Path

import pytest

from installation import CHECKOUT, exclusively

COMMITS = {"1.0": "c013cb6bbd379ecfe407f8fbf57690dd6ac927c0",
           "1.1": "cff357460da5efdf773187381422870655d8dfa4"}


def sources(version):
    """The directory in which a release is unpacked. It is kept between runs, with its builds."""
    if not (CHECKOUT / ".git").exists():
        pytest.skip(f"release {version} comes from git's history, which this tree does not have")
    tree = CHECKOUT / "build" / "releases" / version
    with exclusively(tree.parent):
        if not tree.exists():
            archive = subprocess.run(["git", "archive", COMMITS[version]], cwd=CHECKOUT,
                                     capture_output=True)
            assert archive.returncode == 0, (
                f"git cannot read release {version}; a shallow clone needs"
                f" `git fetch --unshallow`: {archive.stderr.decode()}")
            unpacked = Path(tempfile.mkdtemp(dir=tree.parent))
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=unpacked, check=True)
            unpacked.rename(tree)
    return tree
