"""A replica that bootstraps its database, and answers readiness probes meanwhile."""

import asyncio
import contextlib
import functools
import os

import asyncpg  # type: ignore[import]

COMMAND_TIMEOUT = float(os.environ.get("COMMAND_TIMEOUT", 30))
STEP_TIMEOUT = 3600  # The guard lifts the server's limit, but cannot lift the driver's.


async def once(conn: asyncpg.Connection, step: str, sql: str) -> None:
    await conn.execute("BEGIN")
    if await conn.fetchval("SELECT coord_once($1)", step):
        await conn.execute(sql, timeout=STEP_TIMEOUT)
    await conn.execute("COMMIT")


async def bootstrap(conn: asyncpg.Connection) -> None:
    # Each try ends well within the command timeout. The steps wait as long as it takes.
    while not await conn.fetchval(
            "SELECT coord_try_migrate_guard(timeout_ms => 1000, lock_timeout_ms => 0)"):
        pass
    try:
        await once(conn, "plans", "CREATE TABLE plans (name text NOT NULL, seats int NOT NULL)")
        await conn.execute("CREATE INDEX CONCURRENTLY IF NOT EXISTS plans_name ON plans (name)",
                           timeout=STEP_TIMEOUT)
        await once(conn, "seed", "INSERT INTO plans VALUES ('free', 1), ('team', 20)")
    except BaseException:
        # An error here must not replace the real one. A lost connection has no guard.
        with contextlib.suppress(Exception):
            if conn.is_in_transaction():
                await conn.execute("ROLLBACK")  # A failed transaction refuses every call.
            await conn.execute("SELECT coord_migrate_release()")
        raise
    await conn.execute("SELECT coord_migrate_release()")  # It raises if an index is not built.


async def probe(pool: asyncpg.Pool, request: asyncio.StreamReader,
                response: asyncio.StreamWriter) -> None:
    with contextlib.closing(response):
        await request.readuntil(b"\r\n\r\n")
        ready = await pool.fetchval("SELECT coord_step_done('seed')")
        response.write(b"HTTP/1.0 200 OK\r\n\r\n" if ready else b"HTTP/1.0 503 Starting\r\n\r\n")


async def main() -> None:
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=1, max_size=5,
                                   command_timeout=COMMAND_TIMEOUT) as pool:
        server = await asyncio.start_server(functools.partial(probe, pool), "127.0.0.1",
                                            int(os.environ.get("PORT", 8080)))
        print("listening on", server.sockets[0].getsockname()[1], flush=True)
        async with pool.acquire() as conn:
            await bootstrap(conn)
        print("booted", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
