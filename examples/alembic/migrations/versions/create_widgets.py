from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.execute("CREATE TABLE widgets (id bigserial PRIMARY KEY, name text NOT NULL)")
    op.execute("INSERT INTO widgets (name) VALUES ('first')")
