"""A throwaway server with dbcoord, for a person at a terminal."""

import contextlib
import signal
import sys
from typing import Iterator

from cluster import Cluster
from installation import Installation


@contextlib.contextmanager
def playground() -> Iterator[Cluster]:
    # Leave by an exception, so that the temporary directories are removed.
    for signo in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signo, lambda signo, _: sys.exit(128 + signo))
    print("Building dbcoord and starting a throwaway server...", flush=True)
    with Installation() as installation, Cluster(installation) as server:
        server.run("psql", "-Xc", "CREATE EXTENSION dbcoord")
        yield server
