import asyncio
import random
from typing import Awaitable, Callable, TypeVar
from uuid import UUID

import asyncpg  # type: ignore[import]

T = TypeVar("T")


def as_text(id: object) -> object:
    """The parameter is text, and asyncpg does not convert to it. None stays an error."""
    return str(id) if isinstance(id, (int, UUID)) else id


async def with_lock(conn: asyncpg.Connection, scope: str, id: object, timeout_ms: float,
                    work: Callable[[], Awaitable[T]], attempts: int = 3) -> T:
    function = "coord_lock_many" if isinstance(id, list) else "coord_lock"
    text = [as_text(each) for each in id] if isinstance(id, list) else as_text(id)
    while True:
        try:
            async with conn.transaction():
                await conn.execute(f"SELECT coord.{function}($1, $2, $3)", scope, text, timeout_ms)
                return await work()
        except asyncpg.PostgresError as error:
            retry = (error.constraint_name == "coord_lock_timeout"
                     or error.sqlstate in ("40001", "40P01"))
            attempts -= 1
            if not retry or attempts <= 0:
                raise
        await asyncio.sleep(random.uniform(0, 0.1))
