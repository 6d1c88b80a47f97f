"""What keeps the extension's tables closed, and what a policy may do to a superuser."""

import psycopg
import pytest

from harness import raises
from stored import OPEN_TO_GRANTS, opened

TRIGGERS = "SELECT tgrelid::regclass::text, tgname, tgenabled FROM pg_trigger ORDER BY 1, 2"


@pytest.mark.parametrize("before", ["", "SET session_replication_role = replica;"])
def test_a_superusers_grant_on_all_tables_opens_only_steps_and_schedules(db, before):
    role = db.role()
    db.admin.run(f"""{before} CREATE TABLE mine ();
                     GRANT ALL ON ALL TABLES IN SCHEMA public TO {role} WITH GRANT OPTION""")
    assert opened(db, role, but="MAINTAIN") == OPEN_TO_GRANTS
    [warning] = db.admin.notices
    assert f"taken back from {role}" in warning
    assert db.admin.one("SELECT has_table_privilege(%s, 'mine', 'TRIGGER')", role)


def test_nor_does_a_grant_on_columns_or_on_a_later_table(db, roles):
    db.admin.run("CREATE TABLE coord_later (n int); ALTER EXTENSION dbcoord ADD TABLE coord_later")
    db.admin.run(f"""GRANT UPDATE (owner), REFERENCES (token) ON coord_lease_store TO {roles[1]};
                     GRANT ALL ON coord_later TO PUBLIC;
                     GRANT TRIGGER ON coord_steps TO {roles[0]}""")
    assert opened(db, roles[1], but="MAINTAIN") == set()
    assert ("coord_steps", "TRIGGER") not in opened(db, roles[0])


def test_the_right_to_write_all_data_is_none_to_edit_policy_or_grants(db):
    writer = db.connect(db.role("IN ROLE pg_write_all_data"))
    for table, values in [("coord_policy", "'job', 0"), ("coord_grants", "'job', current_user")]:
        with raises("42501"):
            writer.run(f"INSERT INTO {table} VALUES ({values})")


def test_enabling_all_triggers_leaves_ours_as_they_were(db):
    before = db.admin.all(TRIGGERS)
    for table in {row[0] for row in before}:
        db.admin.run(f"ALTER TABLE {table} DISABLE TRIGGER ALL")
    assert {row.tgenabled for row in db.admin.all(TRIGGERS)} == {"D"}
    for table in {row[0] for row in before}:
        db.admin.run(f"ALTER TABLE {table} ENABLE TRIGGER ALL")
    assert db.admin.all(TRIGGERS) == before and {row.tgenabled for row in before} == {"A", "R"}


def test_a_plain_owners_hold_limit_spares_superusers(db, roles):
    owner, app = map(db.connect, roles)
    owner.run("INSERT INTO coord_policy (scope, max_hold_ms) VALUES ('job', 10)")
    dba = db.connect()
    dba.run(f"SET ROLE {roles[1]}; SELECT coord_lock('job', 1, session => true)")
    with pytest.raises(psycopg.OperationalError):
        app.run("SELECT coord_lock('job', 2, session => true), pg_sleep(60)")
    assert dba.one("SELECT coord_held('job', 1)")


def test_it_cannot_be_moved_where_no_dump_could_be_restored(db):
    with raises("0A000"):
        db.admin.run("ALTER EXTENSION dbcoord SET SCHEMA pg_catalog")


def test_anyone_can_grant_on_all_tables_and_that_shows_no_jobs_error(db, roles):
    db.admin.run("INSERT INTO coord_ddl_job_errors VALUES (gen_random_uuid(), 'secret')")
    reader = db.role("IN ROLE pg_read_all_data")
    for grantor in db.admin, *map(db.connect, roles):
        grantor.run(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {reader}")
    assert db.connect(reader).all("TABLE coord_ddl_job_errors") == []
    assert "secret" not in db.server.run("pg_dump", dbname=db.name, role=reader)
