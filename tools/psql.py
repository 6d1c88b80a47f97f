"""`make psql`: a prompt on a throwaway server. Arguments go to psql."""

import signal
import subprocess
import sys

from playground import playground


def main() -> int:
    with playground() as server:
        print("It goes, with its data, when you quit. For a second connection:\n"
              f"    {server.program('psql')} '{server.dsn()}'\n", flush=True)
        # Ctrl-C is for psql, which would inherit SIG_IGN.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call([server.program("psql"), *sys.argv[1:]], env=server.env())


if __name__ == "__main__":
    sys.exit(main())
