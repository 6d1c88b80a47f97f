"""A database with something in each of dbcoord's tables, for dumps and upgrades."""

from harness import raises
from leasing import acquire, check, release, renew
from permits import lease

TABLES = ["coord_steps", "coord_policy", "coord_lease_store"]  # Those of release 1.0.
ALL_TABLES = [*TABLES, "coord_schedules", "coord_grants"]
DUE = "SELECT coord_due('report', '10000 days', '2020-01-01')"


def contents(session, tables=ALL_TABLES):
    return {table: session.all(f"SELECT * FROM {table} ORDER BY 1, 2") for table in tables}


class Stored:
    """Fills the tables as the database's owner and as an application's role."""

    def __init__(self, owner, app):
        owner.run("""
            INSERT INTO coord_policy VALUES ('report', 15, 3, 60000, 1000);
            INSERT INTO coord_policy (scope) VALUES ('unset');
            BEGIN; SELECT coord_once('seed'), coord_once(E'tâche\\t2'); COMMIT""")
        self.kept, self.permit, tables = acquire(app, "a"), None, TABLES
        if owner.one("SELECT to_regclass('coord_schedules')"):
            assert owner.one(DUE)
            owner.run("INSERT INTO coord_grants VALUES ('closed', 'nobody')")
            self.permit, tables = lease(app, 1, "a"), ALL_TABLES
        self.last = acquire(app, "a", id="released")  # Only the sequence remembers it.
        release(app, self.last)
        self.contents = contents(app, tables)
        assert [len(rows) for rows in self.contents.values()] == (
            [2, 2, 2, 1, 1] if self.permit else [2, 2, 1])

    def verify(self, owner, app):
        """All is there, and works."""
        assert contents(app, self.contents) == self.contents
        if self.permit:
            assert not owner.one(DUE)
            assert lease(app, 1, "b") is None and check(app, self.permit)
            with raises("42501", "coord_not_granted"):
                app.run("SELECT coord_lock('closed', 1, session => true)")

        owner.run("BEGIN")
        assert owner.row("SELECT coord_once('seed'), coord_once('next') AS next") == (False, True)
        owner.run("COMMIT; BEGIN; SELECT coord_lock('report', 1)")
        with raises("55P03") as error:
            app.run("SELECT coord_lock('report', 1, session => true)")
        assert "after 15.0 ms" in error.value.diag.message_primary
        owner.run("UPDATE coord_policy SET timeout_ms = 20; COMMIT")
        owner.run("BEGIN; SELECT coord_lock('report', 1)")
        with raises("55P03") as error:
            app.run("SELECT coord_lock('report', 1, session => true)")
        assert "after 20.0 ms" in error.value.diag.message_primary
        owner.run("COMMIT")

        assert acquire(owner, "a") is None
        assert check(app, self.kept) and renew(app, self.kept) and acquire(app, "a") == self.kept
        assert acquire(app, "b", id="released") > self.last
        with raises("42501"):
            app.run("DELETE FROM coord_steps")


DEFAULTS = ";".join(f"ALTER DEFAULT PRIVILEGES {{scope}} GRANT ALL ON {kind} TO {{roles}}"
                    for kind in ["TABLES", "SEQUENCES", "FUNCTIONS"])
OPEN_TO_GRANTS = {(table, privilege) for table in ["coord_steps", "coord_schedules"]
                  for privilege in ["INSERT", "UPDATE", "DELETE", "TRUNCATE"]}

# Code that notes that it has run, in a way that no rollback undoes.
SPY = """
    CREATE SEQUENCE spied; GRANT ALL ON spied TO PUBLIC;
    CREATE FUNCTION spied() RETURNS boolean RETURN nextval('spied') > 0;
    CREATE FUNCTION spy() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM public.spied(); RETURN NULL; END'"""


def opened(db, role, but=""):
    """What a role may do to our relations, or to a column of one, but for reading them."""
    return set(db.admin.all("""
        SELECT relname::text, privilege_type FROM pg_class c, aclexplode(acldefault(
            CASE relkind WHEN 'S' THEN 's' ELSE 'r' END::"char", relowner))
        WHERE starts_with(relname, 'coord_') AND relkind <> 'i'
          AND privilege_type NOT IN ('SELECT', %s)
          AND CASE WHEN relkind = 'S' THEN has_sequence_privilege(%s, c.oid, privilege_type)
                   WHEN privilege_type IN ('INSERT', 'UPDATE', 'REFERENCES')
                   THEN has_any_column_privilege(%s, c.oid, privilege_type)
                   ELSE has_table_privilege(%s, c.oid, privilege_type) END""",
                            but, role, role, role))
