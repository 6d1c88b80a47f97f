"""Run pytest with dbcoord built for gcov; fail if too few lines of src/ have run."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from installation import CHECKOUT, Installation

REQUIRED_PERCENT = 95
FLAGS = "--coverage -O0"
REPORT = CHECKOUT / "build" / "coverage" / "index.html"


def run_tests(build_dir: Path) -> int:
    """Leave the counts in the build directory, which the server's user cannot write to."""
    with tempfile.TemporaryDirectory(prefix="dbcoord-coverage-") as prefix:
        mirror = Path(prefix, build_dir.relative_to("/"))
        for notes in build_dir.rglob("*.gcno"):
            notes.with_suffix(".gcda").unlink(missing_ok=True)
            counts = mirror / notes.relative_to(build_dir).with_suffix(".gcda")
            counts.parent.mkdir(parents=True, exist_ok=True)
            counts.touch()
        for path in [Path(prefix), *Path(prefix).rglob("*")]:
            path.chmod(0o777)

        # A process writes its counts in exit(), which an immediate shutdown skips.
        status = subprocess.call([sys.executable, "-m", "pytest", *sys.argv[1:]],
                                 env={**os.environ, "GCOV_PREFIX": prefix, "SERVER_STOP": "fast"})

        for counts in mirror.rglob("*.gcda"):
            if counts.stat().st_size > 0:
                shutil.copy(counts, build_dir / counts.relative_to(mirror))
    return status


def report(build_dir: Path) -> int:
    REPORT.parent.mkdir(exist_ok=True)
    status = subprocess.call(
        [sys.executable, "-m", "gcovr", "--filter", "src/", "--txt", "-",
         "--html-details", REPORT, "--fail-under-line", str(REQUIRED_PERCENT)], cwd=build_dir)
    print(f"coverage: {'less than' if status else 'at least'} {REQUIRED_PERCENT}%; see {REPORT}")
    return status


def main() -> int:
    os.environ["MAKE_ARGS"] = f"{os.environ.get('MAKE_ARGS', '')} CC=gcc COPT='{FLAGS}'"
    with Installation() as installation:
        build_dir = installation.build_dir
    tests = run_tests(build_dir)
    return report(build_dir) or tests


if __name__ == "__main__":
    sys.exit(main())
