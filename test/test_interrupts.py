"""Interrupts of the server's own that reach a waiter together with its deadline."""

import os
import signal
import time

from harness import PATIENCE, wait_until


def test_a_barrier_that_comes_with_the_deadline_is_served(db):
    """From 15 on, DROP DATABASE waits until every backend has served a barrier."""
    holder, waiter = db.connect(), db.connect()
    db.admin.run(f"CREATE DATABASE {db.name}_other")
    holder.run("SELECT coord_lock('job', 1, session => true)")
    waiter.run("SET deadlock_timeout = '1h'")
    waiter.start("SELECT coord_try_lock('job', 1, 1000), coord_lock('job', 1, -1)")
    db.wait_blocked(waiter)

    os.kill(waiter.pid, signal.SIGSTOP)
    try:
        drop = db.admin.start(f"DROP DATABASE {db.name}_other")
        wait_until(lambda: drop.done() or holder.one(
            "SELECT wait_event = 'ProcSignalBarrier' FROM pg_stat_activity WHERE pid = %s",
            db.admin.pid))
        time.sleep(1)  # Past the waiter's deadline.
    finally:
        os.kill(waiter.pid, signal.SIGCONT)

    try:
        drop.result(PATIENCE)
    finally:
        holder.close()
