"""Each tenant's data, locks and leases on one server, and a way to move them to another."""

from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Iterator, Optional

import psycopg
from psycopg.sql import SQL, Identifier

TABLES = ["invoices"]  # Those with a column `tenant`, each after the ones that it references.


class NotHere(Exception):
    """This shard does not serve the tenant. Look it up again, and retry."""


class LeaseLost(Exception):
    """The token is not that of the tenant's live lease."""


@dataclass
class Shard:
    """The connection must be in autocommit mode, at READ COMMITTED."""

    name: str
    conn: psycopg.Connection[Any]

    def value(self, query: str, *params: object) -> Any:
        row = self.conn.execute(query, params).fetchone()
        return row[0] if row else None

    def serves(self, tenant: str) -> bool:
        return bool(self.value("SELECT moved_to IS NULL AND coming_from IS NULL"
                               " FROM tenants WHERE name = %s", tenant))

    @contextmanager
    def locked(self, tenant: str, mode: str) -> Iterator[None]:
        with self.conn.transaction():
            self.value("SELECT coord_lock('tenant.move', %s::text, mode => %s)", tenant, mode)
            yield

    @contextmanager
    def transaction(self, tenant: str) -> Iterator["Tenant"]:
        """Do all of a tenant's work in these. It cannot move while one is open."""
        with self.locked(tenant, "shared"):
            # A statement of its own, so that it sees a move that the lock has waited for.
            if not self.serves(tenant):
                raise NotHere(f"{self.name} does not serve {tenant}")
            yield Tenant(self, f"tenant:{tenant}")


@dataclass
class Tenant:
    """Its locks and leases, which all have this id."""

    shard: Shard
    id: str

    def lock(self, scope: str) -> None:
        self.shard.value("SELECT coord_lock(%s, %s::text)", scope, self.id)

    def acquire(self, scope: str, owner: str, ttl_ms: int) -> Optional[int]:
        token: Optional[int] = self.shard.value(
            "SELECT coord_lease_acquire(%s, %s::text, %s, %s)", scope, self.id, owner, ttl_ms)
        return token

    def check(self, token: int) -> None:
        self._use("coord_lease_check(token)", token)

    def renew(self, token: int, ttl_ms: int) -> None:
        self._use("coord_lease_renew(token, %s)", token, ttl_ms)

    def release(self, token: int) -> None:
        self._use("coord_lease_release(token)", token)

    def _use(self, call: str, token: int, *arguments: int) -> None:
        """Every shard counts from 1, so a token means something only with its tenant."""
        try:
            live = self.shard.value(
                f"SELECT {call} FROM coord_leases WHERE token = %s AND id = %s",
                *arguments, token, self.id)
        except psycopg.errors.ObjectNotInPrerequisiteState as error:
            raise LeaseLost(token) from error
        if not live:
            raise LeaseLost(token)


def move(tenant: str, source: Shard, target: Shard) -> None:
    """Move a tenant, whose work waits meanwhile. If this is interrupted, call it again.

    At no time do both shards serve the tenant. Its leases end, and their next tokens are higher.
    """
    with source.locked(tenant, "exclusive"):
        if source.serves(tenant):
            _copy(tenant, source, target)
            _delete(tenant, source)
            source.conn.execute("UPDATE tenants SET moved_to = %s WHERE name = %s",
                                [target.name, tenant])
    with source.locked(tenant, "exclusive"):
        if source.value("SELECT moved_to FROM tenants WHERE name = %s", tenant) == target.name:
            target.conn.execute("UPDATE tenants SET coming_from = NULL"
                                " WHERE name = %s AND coming_from = %s", [tenant, source.name])
    if not target.serves(tenant):
        raise NotHere(f"{source.name} does not serve {tenant}")


def _copy(tenant: str, source: Shard, target: Shard) -> None:
    with target.locked(tenant, "exclusive"):
        if target.serves(tenant):
            raise ValueError(f"{target.name} already has a tenant {tenant}")
        _delete(tenant, target)  # What an interrupted move has left.
        target.conn.execute(
            "INSERT INTO tenants (name, coming_from) VALUES (%s, %s) ON CONFLICT (name)"
            " DO UPDATE SET moved_to = NULL, coming_from = excluded.coming_from",
            [tenant, source.name])
        for table in map(Identifier, TABLES):
            read = SQL("COPY (SELECT * FROM {} WHERE tenant = {}) TO STDOUT").format(table, tenant)
            with source.conn.cursor().copy(read) as rows, \
                    target.conn.cursor().copy(SQL("COPY {} FROM STDIN").format(table)) as copy:
                for block in rows:
                    copy.write(block)

        # Other tenants draw tokens meanwhile. The margin keeps setval from going back
        # behind them, and the lock from going back behind another move. The portable
        # edition also takes that lock to draw a token.
        highest = source.value("SELECT nextval('coord_lease_tokens')")
        target.value("SELECT pg_advisory_xact_lock(coord_key('dbcoord.lease', 'tokens'))")
        target.value("SELECT setval('coord_lease_tokens', %s::bigint + 1000000)"
                     " WHERE nextval('coord_lease_tokens') < %s", highest, highest)


def _delete(tenant: str, shard: Shard) -> None:
    for table in map(Identifier, reversed(TABLES)):
        shard.conn.execute(SQL("DELETE FROM {} WHERE tenant = %s").format(table), [tenant])
    shard.conn.execute("DELETE FROM coord_lease_store WHERE id = %s", [f"tenant:{tenant}"])
