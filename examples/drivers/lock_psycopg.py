import random
import time
from typing import Any, Callable, TypeVar

import psycopg

T = TypeVar("T")


def with_lock(conn: psycopg.Connection[Any], scope: str, id: object, timeout_ms: float,
              work: Callable[[], T], attempts: int = 3) -> T:
    function = "coord_lock_many" if isinstance(id, list) else "coord_lock"
    while True:
        try:
            with conn.transaction():
                conn.execute(f"SELECT coord.{function}(%s, %s, %s)", [scope, id, timeout_ms])
                return work()
        except psycopg.Error as error:
            retry = (error.diag.constraint_name == "coord_lock_timeout"
                     or error.sqlstate in ("40001", "40P01"))
            attempts -= 1
            if not retry or attempts <= 0:
                raise
        time.sleep(random.uniform(0, 0.1))
