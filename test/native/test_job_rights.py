"""No role gains another's rights through a job."""

import pytest

from guards import RELEASE
from harness import raises, wait_until
from online_ddl import (BLOCK, FINISH, INDEX, KEY, REMOVALS, TOO_LONG, assert_done, boot,
                        create_tables, hold_jobs, jobs, migrator, queue, restore, resume,
                        unfinished, wait_done, wait_failed)

ADD_JOB = ("INSERT INTO coord_ddl_job_store (table_name, name, kind, definition, extras)"
           " VALUES (%s, 'later', 'index', %s, %s)")
PROBE = "CREATE INDEX later ON public.orders (public.probe(day))"


@pytest.fixture
def owner(db):
    """It owns the database and the tables, but not the superuser's table `secrets`."""
    owner = db.owner()
    create_tables(db, owner).admin.run("CREATE TABLE secrets AS SELECT 1 AS day")
    return owner


def probe(db, role, body):
    """Make probe(), which does what it likes although an index can use it."""
    db.connect(role).run(f"""
        CREATE FUNCTION act() RETURNS void LANGUAGE plpgsql AS $$ BEGIN {body}; END $$;
        CREATE FUNCTION probe(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql
            AS 'BEGIN PERFORM public.act(); RETURN n; END'""")


@pytest.mark.parametrize("way", ["ahead", "job"])
@pytest.mark.parametrize("body, error", [
    ("PERFORM FROM public.secrets", "permission denied for table secrets"),
    ("RESET ROLE", "within security-restricted operation"),
    ("SET SESSION AUTHORIZATION DEFAULT", "within security-restricted operation"),
    ("CREATE TEMP TABLE pg_class ()", "within security-restricted operation"),
], ids=["read", "role", "authorization", "temporary table"])
def test_functions_have_only_the_owners_rights_though_a_superuser_migrates(db, owner, way, body,
                                                                           error):
    probe(db, owner, body)
    if way == "ahead":
        with pytest.raises(Exception, match=error):
            migrator(db).run(PROBE)
    else:
        db.admin.run(ADD_JOB, "public.orders", PROBE, "")
        boot(db)
        assert error in wait_failed(db)


def test_a_job_done_on_the_spot_has_the_same_rights_and_leaves_no_setting(db, owner):
    probe(db, owner, f"ASSERT current_user = '{owner}'; SET search_path = planted")
    hold_jobs(db)
    db.admin.run(ADD_JOB, "public.orders", PROBE, "")
    migration = migrator(db)
    before = migration.one("SHOW search_path")
    migration.run(f"{BLOCK}; ALTER TABLE orders CLUSTER ON later")
    assert_done(db, "later")
    assert migration.row("SELECT current_user, current_setting('search_path')") == (
        "postgres", before)


@pytest.mark.parametrize("setting", [
    "role = {owner}", "exit_on_error = on", "default_transaction_isolation = serializable",
    "default_transaction_read_only = on", "search_path = planted"])
def test_the_databases_settings_do_not_rule_the_workers(db, owner, setting):
    db.admin.run(TOO_LONG)
    migration = migrator(db)
    db.connect(owner).run(f"ALTER DATABASE {db.name} SET {setting.format(owner=owner)}")
    migration.run(f"CREATE UNIQUE INDEX ON secrets (day); {BLOCK};"
                  " CREATE INDEX ON orders (note); CREATE INDEX ON secrets (day)")
    assert "index row size" in wait_failed(db) and unfinished(db) == []
    db.admin.run(f"ALTER DATABASE {db.name} RESET ALL")


def test_forced_row_security_hides_no_row_from_a_keys_job(db, owner):
    """It does from ALTER TABLE, online or not."""
    db.admin.run("""INSERT INTO orders (customer) VALUES (2);
                    ALTER TABLE orders ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY""")
    migration = migrator(db, owner)
    migration.run(KEY)
    with raises("23503"):
        migration.run(RELEASE)


def test_a_key_to_anothers_table_needs_only_the_right_to_refer_to_it(db, owner):
    db.admin.run(f"ALTER TABLE secrets ADD UNIQUE (day); GRANT REFERENCES ON secrets TO {owner}")
    migration, key = migrator(db, owner), KEY.replace("customers", "secrets (day)")
    with raises("23503"):
        migration.run(key.replace("(customer)", "(day)"))
    migration.run(key)
    migration.run(RELEASE)
    assert_done(db, "later", "secrets_day_key")


def test_an_error_shows_only_to_those_who_may_read_the_table(db, owner):
    db.admin.run("INSERT INTO orders (note) VALUES ('hunter2 &')")
    db.admin.run(ADD_JOB, "public.orders",
                 "CREATE INDEX later ON public.orders (to_tsquery('simple', note))", "")
    boot(db)
    assert "hunter2" in wait_failed(db) and "hunter2" in db.server.log()

    reader, stranger = db.role(), db.role("IN ROLE pg_read_all_stats")
    db.connect(owner).run(f"GRANT SELECT ON orders TO {reader}")
    assert "hunter2" in str(boot(db, reader))
    assert "hunter2" in db.connect(reader).one("SELECT error FROM coord_ddl_jobs")
    db.admin.run("ALTER TABLE orders ENABLE ROW LEVEL SECURITY")
    for role in (reader, stranger):
        session = db.connect(role)
        assert session.all("SELECT state, error, definition FROM coord_ddl_jobs") == [
            ("failed", None, None)]
        assert "hunter2" not in str([boot(db, role), session.all("TABLE coord_ddl_job_store"),
                                     session.all("TABLE coord_events")])
        assert session.all("TABLE coord_ddl_job_errors") == []
    assert "hunter2" not in db.server.run("pg_dump", "--table=coord_*", dbname=db.name)


def test_an_error_from_an_older_dump_is_hidden_too(db, owner):
    db.admin.run("INSERT INTO coord_ddl_job_store (table_name, name, kind, definition, error)"
                 " VALUES ('public.secrets', 'later', 'index', '', 'hunter2')")
    assert jobs(db, "error") == [("hunter2",)]
    assert "hunter2" not in str(db.admin.all("TABLE coord_ddl_job_store"))


def test_only_a_tables_owner_writes_its_jobs(db, owner):
    queue(db, "CREATE INDEX theirs ON secrets (day)")
    as_owner, as_app = db.connect(owner), db.connect(db.role())
    with raises("42501"):
        as_app.run(ADD_JOB, "public.orders", INDEX, "")
    with raises("42501"):
        as_owner.run(ADD_JOB, "public.secrets", "CREATE INDEX later ON public.secrets (day)", "")
    as_owner.run(ADD_JOB, "public.orders", "CREATE INDEX later ON public.orders (day)", "")

    for change in ["search_path = 'planted' WHERE name = 'theirs'",
                   "table_name = 'public.orders' WHERE name = 'theirs'",
                   "table_name = 'public.secrets' WHERE name = 'later'"]:
        with raises("42501"):
            as_owner.run(f"UPDATE coord_ddl_job_store SET {change}")
    as_owner.run("UPDATE coord_ddl_job_store SET relid = 'secrets'::regclass, attempts = 2147483647"
                 " WHERE name = 'later'")
    for removal in REMOVALS:
        with raises("42501"):
            as_owner.run(removal)
    assert jobs(db, "table_name, name") == [("secrets", "theirs"), ("orders", "later")]
    resume(db)
    as_owner.run(FINISH)
    assert jobs(db) == [] and unfinished(db) == []


def test_only_a_tables_owner_retries_deletes_or_is_failed_by_its_job(db, owner):
    db.admin.run(ADD_JOB, "public.secrets", "CREATE INDEX later ON public.secrets (nothing)", "")
    boot(db)
    wait_failed(db)
    as_owner = db.connect(owner)
    as_owner.run(FINISH)
    for removal in REMOVALS:
        with raises("42501"):
            as_owner.run(removal)
    assert jobs(db, "state, attempts") == [("failed", 1)]


@pytest.mark.parametrize("definition, extras, error", [
    ("ALTER ROLE {owner} SUPERUSER", "", "not that of a plain index"),
    ("CREATE INDEX later ON public.orders (day)", "RESET ROLE", "not that of a plain index"),
    ("CREATE INDEX later ON public.orders (day)", "COMMENT ON TABLE public.secrets IS ''",
     "must be owner"),
    ("CREATE INDEX later ON public.orders ((day + public.probe(1)))", "", "permission denied"),
], ids=["statement", "extra statement", "comment", "function"])
def test_a_job_written_by_hand_can_do_no_more_than_its_writer(db, owner, definition, extras, error):
    probe(db, owner, "PERFORM FROM public.secrets")
    db.connect(owner).run(ADD_JOB, "public.orders", definition.format(owner=owner), extras)
    boot(db)
    assert error in wait_failed(db)
    assert db.admin.one("SELECT to_regclass('later')") is None


def test_a_definition_cannot_reach_another_table(db, owner):
    db.connect(owner).run(ADD_JOB, "public.orders", "CREATE INDEX ON public.secrets (day)", "")
    boot(db)
    wait_done(db, "later")
    assert db.admin.all("SELECT FROM pg_index WHERE indrelid = 'secrets'::regclass") == []


def test_a_restore_cannot_bring_a_job_for_anothers_table(db, owner, make_db, tmp_path):
    queue(db, "CREATE INDEX later ON secrets (day)")
    db.server.run("pg_dump", "--data-only", "--table=coord_ddl_job_store", "-f", tmp_path / "dump",
                  dbname=db.name)
    target = make_db(f"OWNER {owner}")
    target.admin.run("CREATE TABLE secrets (day int)")
    with pytest.raises(RuntimeError, match="permission denied for the job"):
        db.server.run("psql", "-X", "-v", "ON_ERROR_STOP=1", "-f", tmp_path / "dump",
                      dbname=target.name, role=owner)
    assert jobs(target) == []


@pytest.mark.parametrize("route", ["dump", "template"])
def test_a_job_does_not_pass_to_a_table_that_has_taken_its_name(db, owner, make_db, route,
                                                                tmp_path):
    as_owner, locker = db.connect(owner), db.connect(owner)
    as_owner.run("CREATE SCHEMA a; CREATE TABLE a.t (day int); CREATE SCHEMA b")
    db.admin.run("CREATE TABLE b.t (day int)")
    as_owner.run(ADD_JOB, "a.t", "CREATE INDEX later ON a.t (day)", "")
    locker.run("BEGIN; LOCK a.t")
    as_owner.run("ALTER SCHEMA a RENAME TO c; ALTER SCHEMA b RENAME TO a")
    locker.run("COMMIT")

    copy = make_db(extension=False)
    if route == "dump":
        restore(db, copy, directory=tmp_path)
    else:
        for session in db.sessions + copy.sessions:
            session.close()
        make_db().admin.run(f"DROP DATABASE {copy.name}")
        make_db().admin.run(f"CREATE DATABASE {copy.name} TEMPLATE {db.name}")
        copy.admin = copy.connect()
    boot(copy)
    wait_until(lambda: all(job.state == "failed" for job in jobs(copy)))
    assert copy.admin.one("SELECT to_regclass('a.later')") is None


def test_there_are_no_jobs_if_the_installer_brings_its_own_store(db, make_db):
    """A row there would need nobody's rights."""
    columns = db.admin.one("""
        SELECT string_agg(attname || ' ' || atttypid::regtype, ', ' ORDER BY attnum)
        FROM pg_attribute WHERE attrelid = 'coord_ddl_job_store'::regclass AND attnum > 0""")
    old = make_db(extension=False)
    owner = old.owner()
    create_tables(old)
    as_owner = old.connect(owner)
    as_owner.run(f"""
        CREATE EXTENSION dbcoord VERSION '1.0';
        CREATE TABLE coord_ddl_job_store ({columns});
        ALTER EXTENSION dbcoord ADD TABLE coord_ddl_job_store;
        INSERT INTO coord_ddl_job_store
               (id, table_name, name, kind, definition, error, origin, relid)
        SELECT gen_random_uuid(), 'public.orders', 'planted', 'index',
               'CREATE INDEX planted ON public.orders (day)', error,
               (SELECT system_identifier FROM pg_control_system()) || '/' || oid,
               'orders'::regclass
        FROM pg_database, unnest(ARRAY[NULL, 'failed']) error WHERE datname = current_database()""")

    assert boot(old) == []
    migration = migrator(old)
    migration.run(f"{INDEX}; ALTER TABLE orders CLUSTER ON orders_pkey; {RELEASE}")
    assert unfinished(old) == [] and migration.one("SELECT to_regclass('planted')") is None
    assert "dbcoord_ddl_jobs" not in migration.one("SELECT coord_metrics()")


def test_finish_says_that_jobs_are_on_hold(db, owner):
    db.admin.run(f"ALTER TABLE coord_ddl_job_store OWNER TO {owner}")
    migrator(db).run(INDEX)
    assert unfinished(db) == []
    with raises("55000") as error:
        db.admin.run(FINISH)
    assert "on hold" in error.value.diag.message_primary
