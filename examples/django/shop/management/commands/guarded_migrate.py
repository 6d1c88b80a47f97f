"""`migrate` under the migration guard. Copy this file into any installed app."""

from typing import Any

from django.core.management.commands import migrate  # type: ignore[import]
from django.db import OperationalError, connections  # type: ignore[import]

ATTEMPTS = 3
LOCK_TIMEOUT_MS = 60_000  # Traffic passes a migration that waits for a table.


def sqlstate(error: Exception) -> object:
    """Django wraps the driver's error. Both psycopg 2 and 3 have `diag`."""
    diagnostics = getattr(error.__cause__, "diag", None)
    return diagnostics and diagnostics.sqlstate


class Command(migrate.Command):  # type: ignore[misc]
    help = "Runs migrate on one replica at a time."

    def handle(self, *args: Any, **options: Any) -> None:
        connection = connections[options["database"]]
        try:
            with connection.cursor() as cursor:
                self.take_guard(cursor)
                self.migrate_with_retry(*args, **options)
                # The release waits for the indexes, and fails if one does.
                cursor.execute("SELECT coord.coord_migrate_release()")
        except BaseException:
            connection.close()  # Frees the guard, and cannot hide the error.
            raise

    def take_guard(self, cursor: Any) -> None:
        cursor.execute("SELECT coord.coord_try_migrate_guard(lock_timeout_ms => %s)",
                       [LOCK_TIMEOUT_MS])
        if cursor.fetchone()[0]:
            return

        # Django does not show the server's notices, which would say this.
        cursor.execute("""
            SELECT pid FROM coord.coord_locks WHERE granted AND datname = current_database()
               AND key = coord.coord_key('dbcoord.migrate', 'default')""")
        for [pid] in cursor.fetchall():
            self.stderr.write(f"Waiting for the migration guard, held by process {pid}.")
        cursor.execute("SELECT coord.coord_migrate_guard(lock_timeout_ms => %s)", [LOCK_TIMEOUT_MS])

    def migrate_with_retry(self, *args: Any, **options: Any) -> None:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                super().handle(*args, **options)
                return
            except OperationalError as error:
                if sqlstate(error) not in ("55P03", "40P01", "40001") or attempt == ATTEMPTS:
                    raise
                self.stderr.write(f"Trying again after: {error}")
