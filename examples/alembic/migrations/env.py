import os
import sys

from alembic import context
from sqlalchemy import MetaData, create_engine, exc, pool, text  # type: ignore[import]

ATTEMPTS = 3
metadata = MetaData()  # Your models' metadata.

# With no pool, an error closes the connection, which frees the guard.
engine = create_engine(os.environ["DATABASE_URL"], poolclass=pool.NullPool, future=True)
with engine.connect() as connection:
    # Traffic passes a migration that waits for a table, so it may wait for a minute.
    connection.execute(text("SELECT coord.coord_migrate_guard(lock_timeout_ms => 60000)"))
    connection.commit()  # Alembic commits nothing in a transaction that it finds open.

    for attempt in range(1, ATTEMPTS + 1):
        # A transaction for each migration frees its table locks before the next one starts.
        context.configure(connection=connection, target_metadata=metadata,
                          transaction_per_migration=True)
        try:
            with context.begin_transaction():
                context.run_migrations()
            break
        except exc.OperationalError as error:
            if error.orig.diag.sqlstate not in ("55P03", "40P01", "40001") or attempt == ATTEMPTS:
                raise
            print(f"Trying again after: {error.orig}", file=sys.stderr)
            connection.rollback()

    # The release waits for the indexes, and fails if one does.
    connection.execute(text("SELECT coord.coord_migrate_release()"))
