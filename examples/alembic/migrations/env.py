import os

from alembic import context
from sqlalchemy import MetaData, create_engine, pool, text  # type: ignore[import]

metadata = MetaData()  # Your models' metadata.


def include_name(name: str | None, kind: str, parents: object) -> bool:
    """Autogenerate would propose to drop dbcoord's tables."""
    return not (kind == "table" and name and name.startswith("coord_"))


# With no pool, the end of the block closes the connection, which releases the guard.
engine = create_engine(os.environ["DATABASE_URL"], poolclass=pool.NullPool, future=True)
with engine.connect() as connection:
    connection.execute(text("SELECT coord_migrate_guard()"))
    connection.commit()  # Alembic commits nothing in a transaction that it finds open.

    context.configure(connection=connection, target_metadata=metadata,
                      include_name=include_name, transaction_per_migration=True)
    with context.begin_transaction():
        context.run_migrations()
