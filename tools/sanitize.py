"""Run pytest with dbcoord built for AddressSanitizer and UBSan; fail on any report."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from installation import Installation

# Undefined behaviour traps, and ASan reports the line as an illegal instruction. UBSan's
# own runtime would write to the server's log: beside ASan's, it ignores log_path.
FLAGS = ("-g -O1 -fno-omit-frame-pointer -fsanitize=address,undefined"
         " -fsanitize-undefined-trap-on-error")


def libraries_to_preload(directory: str) -> str:
    """ASan's runtime, and an empty library whose constructor starts it before all others.

    Otherwise it starts in the first malloc, which p11-kit's constructor calls under
    glibc's locale lock, and the server hangs.
    """
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    starter = f"{directory}/starter.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-fsanitize=address", "-Wl,-z,initfirst",
                    "-x", "c", os.devnull, "-o", starter], check=True, umask=0o022)
    return f"{runtime}:{starter}"


def main() -> int:
    os.environ["MAKE_ARGS"] = f"{os.environ.get('MAKE_ARGS', '')} CC=gcc COPT='{FLAGS}'"
    with Installation():
        pass  # Build now, outside the first test's time limit.

    # Reports go to files, as one may come from a process that no test watches.
    with tempfile.TemporaryDirectory(prefix="dbcoord-sanitize-") as directory:
        os.chmod(directory, 0o1777)
        env = {
            **os.environ,
            # The server is not instrumented, and ASan must be in place before it starts.
            "SERVER_WRAPPER": shlex.join(["env", f"LD_PRELOAD={libraries_to_preload(directory)}"]),
            # PostgreSQL frees nothing at exit.
            "ASAN_OPTIONS": f"detect_leaks=0:handle_sigill=1:abort_on_error=1"
                            f":log_path={directory}/report",
        }
        status = subprocess.call([sys.executable, "-m", "pytest", *sys.argv[1:]], env=env)
        reports = [path.read_text(errors="replace") for path in Path(directory).glob("report.*")]

    # Many backends can meet one fault. A report's summary names its kind and line.
    for report in {report.partition("SUMMARY")[2].partition("\n")[0]: report
                   for report in reports}.values():
        print(report)
    print(f"sanitize: {len(reports)} processes wrote a report")
    return 1 if reports else status


if __name__ == "__main__":
    sys.exit(main())
