"""What is attached to coord_steps or coord_lease_store binds our writes as it does SQL's.

Or else the call is refused, with the cause.
"""

import re
from typing import NamedTuple

import pytest

from harness import raises
from leasing import HOUR, acquire


class Kind(NamedTuple):
    operations: list  # What the equivalent SQL would do.
    call: str
    before: tuple = ()  # The id and ttl_ms of a lease that is there already, with token 1.


ACQUIRE = f"SELECT coord_lease_acquire('job', 1, 'a', {48 * HOUR})"
KINDS = {
    "claim": Kind(["INSERT"], "SELECT coord_once('seed') WHERE random() < 1"),
    "acquire": Kind(["INSERT"], ACQUIRE),
    "extend": Kind(["UPDATE"], ACQUIRE, (1, HOUR)),
    "renew": Kind(["UPDATE"], f"SELECT coord_lease_renew(1, {48 * HOUR})", (1, HOUR)),
    "release": Kind(["DELETE"], "SELECT coord_lease_release(1)", (1, HOUR)),
    "takeover": Kind(["DELETE", "INSERT"], ACQUIRE, (1, 0.001)),
    "sweep": Kind(["DELETE", "INSERT"], ACQUIRE, ("other", 0.001)),
}
EVENTS = "INSERT OR UPDATE OR DELETE"


def kinds(*operations):
    """Run a test only for the kinds of write that do one of these."""
    return pytest.mark.parametrize("write", [
        name for name, kind in KINDS.items() if {*operations} & {*kind.operations}], indirect=True)


class Write:
    """A call that an ordinary role is about to make.

    In the SQL given to it, {table} is the table that the call writes, {key} its primary key,
    {role} the column with the caller's name, and {time} a column that every call sets.
    {late} is true of a row that the call has written, and of none that was there before.
    """

    def __init__(self, db, name):
        self.db, self.name, self.role = db, name, db.role()
        self.operations, self.call, before = KINDS[name]
        self.caller = db.connect(self.role)
        tomorrow = db.admin.one("SELECT (now() + '1 day')::text")
        if name == "claim":
            self.words = dict(table="coord_steps", key="step", role="done_by", time="done_at",
                              late="(done_at > '2000-01-01 00:00+00')",
                              rival="'rival', 'infinity', 'rival'")
        else:
            self.words = dict(table="coord_lease_store", key="token", role="rolname",
                              time="expires_at", late=f"(expires_at > '{tomorrow}')",
                              rival="-1, 'rival', '', 'rival', 'rival', now(), 'infinity'")
        if before:
            assert acquire(self.caller, "a", before[1], id=before[0]) == 1
        self.sql(f"""
            GRANT INSERT ON coord_steps TO {self.role};
            CREATE TABLE fired (n int GENERATED ALWAYS AS IDENTITY, name text, operation text,
                                role text, old jsonb, new jsonb);
            GRANT INSERT, SELECT ON fired TO PUBLIC;
            CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN
                INSERT INTO fired VALUES (DEFAULT, TG_NAME, TG_OP, current_user,
                                          to_jsonb(OLD), to_jsonb(NEW));
                IF TG_OP = 'DELETE' THEN RETURN OLD; ELSE RETURN NEW; END IF;
            END$$;
            CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'""")

    def sql(self, statements):
        return self.db.admin.run(statements.format(**self.words))

    def rows(self, table="{table}"):
        return [row for [row] in self.sql(f"SELECT to_jsonb(t) FROM {table} t ORDER BY 1")]

    def fired(self):
        """Which triggers have fired, for each operation in turn."""
        return self.caller.all("SELECT operation, name FROM fired ORDER BY operation, n")

    def succeeds(self):
        assert self.caller.one(self.call)

    def fails(self, sqlstate):
        """The call raises, changes nothing and leaves nothing held. The error is returned."""
        before = self.rows()
        self.caller.run("BEGIN; SAVEPOINT s")
        with raises(sqlstate) as error:
            self.caller.run(self.call)
        self.caller.run("ROLLBACK TO s")
        # A sequence stays locked until the transaction ends, as after any nextval().
        assert self.db.admin.all("""
            SELECT locktype, relation::regclass::text, mode FROM pg_locks
            WHERE pid = %s AND locktype NOT IN ('virtualxid', 'transactionid')
              AND NOT EXISTS (SELECT FROM pg_sequence WHERE seqrelid = relation)""",
                                 self.caller.pid) == []
        assert self.db.admin.all("SELECT FROM coord_locks WHERE pid = %s", self.caller.pid) == []
        self.caller.run("COMMIT")
        assert self.rows() == before
        return error.value.diag


@pytest.fixture
def write(db, request):
    return Write(db, request.param)


every_kind = kinds("INSERT", "UPDATE", "DELETE")


@every_kind
def test_triggers_fire_in_order_as_the_caller_and_see_the_rows(write):
    order = ["BEFORE STATEMENT", "BEFORE ROW", "AFTER ROW", "AFTER STATEMENT"]
    for name in order:
        when, level = name.split()
        write.sql(f"""CREATE TRIGGER "{name}" {when} {EVENTS} ON {{table}}
                      FOR EACH {level} EXECUTE FUNCTION log()""")
    before = write.rows()
    write.succeeds()

    assert write.fired() == [(operation, name) for operation in write.operations for name in order]
    assert {row["role"] for row in write.rows("fired")} == {write.role}
    for name in ["BEFORE ROW", "AFTER ROW"]:
        seen = [row for row in write.rows("fired") if row["name"] == name]
        assert [row["old"] for row in seen if row["old"]] == before
        assert [row["new"] for row in seen if row["new"]] == write.rows()


@every_kind
def test_a_trigger_fires_only_if_its_columns_and_condition_say_so(write):
    for name, event, condition in [
            ("INSERT", "INSERT", "NEW.{time} IS NOT NULL"),
            ("UPDATE", "UPDATE OF {time}", "NEW.{time} > OLD.{time}"),
            ("DELETE", "DELETE", "OLD.{time} IS NOT NULL"),
            ("other column", "UPDATE OF {key}, {role}", "true"), ("never", EVENTS, "false")]:
        for when in ["BEFORE", "AFTER"]:
            write.sql(f"""CREATE TRIGGER "{when} {name}" {when} {event} ON {{table}}
                          FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION log()""")
    write.succeeds()
    assert write.fired() == [(operation, f"{when} {operation}") for operation in write.operations
                             for when in ["BEFORE", "AFTER"]]


@kinds("INSERT", "UPDATE")
def test_a_before_trigger_can_change_the_row(write):
    write.sql("""
        CREATE FUNCTION change() RETURNS trigger LANGUAGE plpgsql
            AS $$BEGIN NEW.{time} = '2999-01-01'; RETURN NEW; END$$;
        CREATE TRIGGER change BEFORE INSERT OR UPDATE ON {table}
            FOR EACH ROW EXECUTE FUNCTION change()""")
    write.succeeds()
    assert write.sql("SELECT {time} = '2999-01-01' AS changed FROM {table}").fetchall() == [(True,)]


@every_kind
def test_a_triggers_error_is_the_calls(write):
    write.sql("""CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql
                 AS $$BEGIN RAISE 'no'; END$$""")
    for when in ["BEFORE", "AFTER"]:
        write.sql(f"CREATE TRIGGER veto {when} {write.operations[0]} ON {{table}}"
                  " FOR EACH ROW EXECUTE FUNCTION veto()")
        assert write.fails("P0001").message_primary == "no"
        write.sql("DROP TRIGGER veto ON {table}")
    write.succeeds()


@every_kind
def test_a_deferred_trigger_fires_at_the_commit(write):
    write.sql(f"""CREATE CONSTRAINT TRIGGER late AFTER {EVENTS} ON {{table}} INITIALLY DEFERRED
                  FOR EACH ROW EXECUTE FUNCTION log()""")
    write.caller.run("BEGIN")
    write.succeeds()
    assert write.fired() == []
    write.caller.run("COMMIT")
    assert write.fired() == [(operation, "late") for operation in write.operations]


@kinds("INSERT", "UPDATE")
def test_constraints_are_checked(write):
    write.sql(f"""CREATE TABLE times (time timestamptz PRIMARY KEY);
                  CREATE TABLE roles (name text PRIMARY KEY);
                  INSERT INTO roles VALUES ('{write.role}')""")
    for broken, sqlstate in [("CHECK (NOT {late})", "23514"),
                             ("FOREIGN KEY ({time}) REFERENCES times", "23503")]:
        write.sql(f"ALTER TABLE {{table}} ADD CONSTRAINT broken {broken} NOT VALID")
        assert write.fails(sqlstate).constraint_name == "broken"
        write.sql("ALTER TABLE {table} DROP CONSTRAINT broken")
    write.sql("""ALTER TABLE {table} ADD CHECK ({late}) NOT VALID,
                                     ADD FOREIGN KEY ({role}) REFERENCES roles""")
    write.succeeds()


@kinds("UPDATE", "DELETE")
def test_a_foreign_key_to_the_row_restricts_or_cascades(write):
    refer = "ADD CONSTRAINT refers FOREIGN KEY ({key}, {time}) REFERENCES {table} ({key}, {time})"
    write.sql(f"""ALTER TABLE {{table}} ADD UNIQUE ({{key}}, {{time}});
                  CREATE TABLE child AS SELECT {{key}}, {{time}} FROM {{table}};
                  ALTER TABLE child {refer}""")
    assert write.fails("23503").constraint_name == "refers"
    write.sql(f"""ALTER TABLE child DROP CONSTRAINT refers,
                  {refer} ON UPDATE CASCADE ON DELETE CASCADE""")
    write.succeeds()
    assert write.sql("SELECT {late} AS late FROM child").fetchall() == (
        [(True,)] if write.operations == ["UPDATE"] else [])


@kinds("INSERT", "UPDATE")
def test_added_columns_get_their_values_and_keep_them(write):
    write.sql("""
        ALTER TABLE {table} ADD dropped int, ADD empty text, ADD author text DEFAULT current_user,
            ADD number int GENERATED ALWAYS AS IDENTITY,
            ADD late boolean GENERATED ALWAYS AS ({late}) STORED;
        ALTER TABLE {table} DROP dropped;
        ALTER TABLE {table} ADD unstored int NOT NULL DEFAULT 7""")
    earlier = len(write.rows())
    write.succeeds()
    assert write.sql("SELECT empty, author, number, late, unstored FROM {table}").fetchall() == [
        (None, "postgres", 1, True, 7) if write.operations == ["UPDATE"] else
        (None, write.role, earlier + 1, True, 7)]


@kinds("INSERT")
def test_an_added_column_that_needs_a_value_is_an_error(write):
    write.sql("""ALTER TABLE {table} ADD needed int NOT NULL DEFAULT 0;
                 ALTER TABLE {table} ALTER needed DROP DEFAULT""")
    assert write.fails("23502").column_name == "needed"


@kinds("INSERT", "UPDATE")
def test_added_indexes_find_the_row(write):
    write.sql("""CREATE INDEX expression ON {table} (({time} AT TIME ZONE 'UTC'));
                 CREATE INDEX partial ON {table} ({role}) WHERE {late};
                 SET enable_seqscan = off; SET enable_sort = off""")
    write.succeeds()
    for index, query in [("expression", "SELECT FROM {table} ORDER BY {time} AT TIME ZONE 'UTC'"),
                         ("partial", "SELECT FROM {table} WHERE {late} ORDER BY {role}")]:
        assert f"using {index} on" in str(write.sql(f"EXPLAIN {query}").fetchall())
        assert write.sql(query).rowcount == 1


@kinds("INSERT", "UPDATE")
def test_added_indexes_refuse_a_conflict(write):
    write.sql("INSERT INTO {table} VALUES ({rival})")
    for index, sqlstate in [
            ("CREATE UNIQUE INDEX one ON {table} (NULLIF({late}, false))", "23505"),
            ("CREATE UNIQUE INDEX one ON {table} ((1)) WHERE {late}", "23505"),
            ("ALTER TABLE {table} ADD CONSTRAINT one EXCLUDE (({late}) WITH =)", "23P01")]:
        write.sql(index)
        assert write.fails(sqlstate).constraint_name == "one"
        write.sql("ALTER TABLE {table} DROP CONSTRAINT IF EXISTS one; DROP INDEX IF EXISTS one")
    write.succeeds()


@kinds("INSERT", "UPDATE")
def test_a_deferrable_unique_constraint_is_checked_when_it_is_due(write):
    write.sql("""INSERT INTO {table} VALUES ({rival});
                 ALTER TABLE {table} ADD late boolean GENERATED ALWAYS AS ({late}) STORED,
                                     ADD CONSTRAINT one UNIQUE (late) DEFERRABLE""")
    assert write.fails("23505").constraint_name == "one"
    write.caller.run("BEGIN; SET CONSTRAINTS one DEFERRED")
    write.succeeds()
    with raises("23505", "one"):
        write.caller.run("COMMIT")
    write.sql("DELETE FROM {table} WHERE {role} = 'rival'")
    write.succeeds()


@every_kind
def test_a_published_table_needs_a_replica_identity_for_all_but_inserts(write):
    write.sql("""CREATE PUBLICATION ours FOR TABLE {table};
                 ALTER TABLE {table} REPLICA IDENTITY NOTHING""")
    if write.operations != ["INSERT"]:
        assert "replica identity" in write.fails("55000").message_primary
        write.sql("ALTER TABLE {table} REPLICA IDENTITY DEFAULT")
    write.succeeds()


@every_kind
def test_what_cannot_be_obeyed_is_refused_with_its_cause(write):
    operation = write.operations[-1]
    rows = "OLD" if operation == "DELETE" else "NEW"
    for cause, attach, detach in [
            ("rule", f"CREATE RULE r AS ON {operation} TO {{table}} DO ALSO NOTIFY written",
             "DROP RULE r ON {table}"),
            ("row.level security", "ALTER TABLE {table} ENABLE ROW LEVEL SECURITY",
             "ALTER TABLE {table} DISABLE ROW LEVEL SECURITY"),
            ("transition table", f"""CREATE TRIGGER t AFTER {operation} ON {{table}}
                                     REFERENCING {rows} TABLE AS changed EXECUTE FUNCTION log()""",
             "DROP TRIGGER t ON {table}"),
            ("inherit", "CREATE TABLE child () INHERITS ({table})", "DROP TABLE child"),
            ("trigger", f"""CREATE TRIGGER t BEFORE {operation} ON {{table}}
                            FOR EACH ROW EXECUTE FUNCTION skip()""", "DROP TRIGGER t ON {table}")]:
        write.sql(attach)
        diag = write.fails("55000")
        message = f"{diag.message_primary} {diag.message_detail}"
        assert re.search(cause, message) and write.words["table"] in message
        write.sql(detach)
    write.succeeds()


@every_kind
def test_row_level_security_that_does_not_apply_is_no_obstacle(write):
    write.sql(f"ALTER TABLE {{table}} ENABLE ROW LEVEL SECURITY; ALTER ROLE {write.role} BYPASSRLS")
    before = write.rows()
    write.succeeds()
    assert write.rows() != before


@pytest.mark.parametrize("write", ["takeover", "sweep"], indirect=True)
def test_an_expired_row_that_a_trigger_keeps_bars_only_its_own_name(write):
    write.sql("CREATE TRIGGER keep BEFORE DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION skip()")
    if write.name == "takeover":
        assert "trigger" in write.fails("55000").message_primary
    else:
        write.succeeds()
        assert {row["id"] for row in write.rows()} == {"other", "1"}


@every_kind
def test_a_caller_with_the_role_of_a_replica_fires_only_a_replicas_triggers(write):
    for name in ["origin", "replica"]:
        write.sql(f"CREATE TRIGGER {name} AFTER {EVENTS} ON {{table}}"
                  " FOR EACH ROW EXECUTE FUNCTION log()")
    write.sql(f"""ALTER TABLE {{table}} ENABLE REPLICA TRIGGER replica;
                  ALTER ROLE {write.role} SET session_replication_role = replica""")
    write.caller = write.db.connect(write.role)
    write.succeeds()
    assert write.fired() == [(operation, "replica") for operation in write.operations]


@pytest.mark.parametrize("changes", [["DISABLE"], ["DISABLE", "ENABLE"]], ids=" and ".join)
@every_kind
def test_calls_work_after_a_restore_has_switched_all_triggers(write, changes):
    for change in changes:
        write.sql(f"ALTER TABLE {{table}} {change} TRIGGER ALL")
    write.succeeds()
    assert write.sql("SELECT {late} AS late FROM {table}").fetchall() == (
        [] if write.name == "release" else [(True,)])
