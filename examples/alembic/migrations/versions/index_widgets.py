from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    with op.get_context().autocommit_block():  # type: ignore[no-untyped-call]
        op.execute("CREATE INDEX CONCURRENTLY IF NOT EXISTS widgets_name ON widgets (name)")
