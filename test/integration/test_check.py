"""dbcoord-run --check finds, on empty tables, what would stall a big one."""

import json
import subprocess

import pytest

from harness import SETTINGS, Database

TABLES = """
    CREATE DOMAIN amount AS int;
    CREATE TABLE a (id int PRIMARY KEY, n int, code varchar(9) UNIQUE, total amount);
    CREATE TABLE b (id int PRIMARY KEY, a_id int, n int); CREATE INDEX b_n ON b (n);
    CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE rest PARTITION OF p DEFAULT;
    CREATE MATERIALIZED VIEW m AS SELECT id FROM b; CREATE UNIQUE INDEX ON m (id);
    CREATE VIEW v AS SELECT id FROM a;
    CREATE TABLE coord_points (n int); CREATE TABLE schema_migrations (version text)"""
LOCKED = "ALTER TABLE a ADD x int"
NEW = "CREATE TABLE fresh (id int, a_id int)"
DEAF = ("env", "-u", "PGOPTIONS")  # As a driver that ignores it.

# A string is one transaction, and a tuple several.
ONLINE = [
    "CREATE INDEX ON a (n)", "CREATE INDEX ON p (id)", "ALTER TABLE a ADD UNIQUE (n)",
    "ALTER TABLE a ALTER n SET NOT NULL", "ALTER TABLE a ADD CHECK (n > 0)",
    "ALTER TABLE b ADD FOREIGN KEY (a_id) REFERENCES a", f"{LOCKED}; CREATE INDEX ON a (x)",
    "CREATE UNIQUE INDEX ON a (n); CREATE UNIQUE INDEX ON b (a_id); UPDATE a SET n = 1",
    "SELECT count(*) FROM a WHERE n IS NULL; ALTER TABLE a ALTER n SET NOT NULL",
    "DROP INDEX b_n; UPDATE b SET n = 1",
    "DO $$BEGIN ALTER TABLE b ADD FOREIGN KEY (a_id) REFERENCES a; END$$"]
HAZARDS = [
    f"{LOCKED}; UPDATE b SET n = 1", f"{LOCKED}; UPDATE b SET n = 1 WHERE n = 2",
    f"{LOCKED}; UPDATE a SET x = 1 WHERE id > 5", f"{LOCKED}; DELETE FROM a WHERE id = n",
    f"{NEW}; {LOCKED}; UPDATE fresh SET id = n FROM a WHERE a.n = a_id",
    f"{LOCKED}; SELECT * FROM b ORDER BY id LIMIT 1000",
    f"{LOCKED}; DECLARE c CURSOR FOR TABLE b; FETCH 100 FROM c",
    f"{LOCKED}; DO $$DECLARE r b; BEGIN FOR r IN TABLE b LOOP NULL; END LOOP; END$$",
    f"{LOCKED}; WITH w AS (DELETE FROM b) SELECT 1", f"{LOCKED}; COPY b TO STDOUT",
    f"{LOCKED}; REFRESH MATERIALIZED VIEW CONCURRENTLY m", "REFRESH MATERIALIZED VIEW m",
    f"CREATE MATERIALIZED VIEW n AS TABLE b WITH NO DATA; {LOCKED}; REFRESH MATERIALIZED VIEW n",
    f"{LOCKED}; CREATE TABLE copy AS TABLE b", "DROP VIEW v; UPDATE b SET n = 1",
    "CREATE TABLE n (id int REFERENCES a); INSERT INTO n SELECT a_id FROM b",
    "ALTER TABLE a ADD x float DEFAULT random(), ADD CHECK (n > 0)",
    "ALTER TABLE a ALTER n TYPE bigint", f"{LOCKED}; ALTER TABLE b ADD UNIQUE (n)",
    f"{LOCKED}; ALTER TABLE b ADD FOREIGN KEY (a_id) REFERENCES a",
    f"{LOCKED}; CREATE INDEX i ON a (n); SELECT count(*) FROM pg_index",
    ("CREATE TABLE copy AS TABLE b", f"{LOCKED}; ALTER TABLE copy ADD UNIQUE (n)"),
    (NEW, "INSERT INTO fresh SELECT id FROM b", f"{LOCKED}; UPDATE fresh SET id = 1"),
    "SELECT * FROM a; ALTER TABLE a ALTER n SET NOT NULL",
    f"{NEW}; SELECT * FROM a; ALTER TABLE fresh ADD FOREIGN KEY (a_id) REFERENCES a",
    "ALTER TABLE coord_points ALTER n TYPE bigint",
    "ALTER DOMAIN amount ADD CHECK (VALUE > 0)", "VACUUM FULL a",
    ("CREATE INDEX CONCURRENTLY ON rest (id)", "REINDEX TABLE p")]
HARMLESS = [
    f"{LOCKED}; UPDATE b SET n = 1 WHERE id = 1", f"{LOCKED}; DELETE FROM b WHERE id IN (1, 2)",
    ("ANALYZE a", f"{LOCKED}; UPDATE a SET x = 1 WHERE 'c' = code AND n > 0"),
    f"{LOCKED}; SET enable_seqscan = off; SELECT id FROM b WHERE id = 1; RESET enable_seqscan",
    f"{LOCKED}; INSERT INTO a VALUES (1)", f"{LOCKED}; SELECT max(id) FROM b",
    f"{LOCKED}; TABLE schema_migrations; SELECT count(*) FROM pg_class",
    (LOCKED, "UPDATE a SET x = 1"), f"UPDATE a SET n = 1; {LOCKED}",
    (NEW, "ALTER TABLE fresh ALTER id TYPE bigint; UPDATE fresh SET id = 1",
     f"{LOCKED}; CREATE UNIQUE INDEX ON fresh (id)",
     "ALTER TABLE fresh ADD FOREIGN KEY (a_id) REFERENCES a"),
    "REFRESH MATERIALIZED VIEW CONCURRENTLY m", "CREATE INDEX CONCURRENTLY ON a (n)",
    ("ALTER TABLE b ADD CONSTRAINT k FOREIGN KEY (a_id) REFERENCES a NOT VALID",
     "ALTER TABLE b VALIDATE CONSTRAINT k"),
    "TRUNCATE a", "DROP TABLE b CASCADE", "VACUUM ANALYZE a"]


def psql(*statements):
    return ("psql", "-Xq", "-o", "/dev/null", "-v", "ON_ERROR_STOP=1",
            *(part for statement in statements for part in ("-c", statement)))


@pytest.fixture
def check(db, tmp_path):
    """Returns the finished process, with the JSON report as `hazards`."""
    def check(*command, flag="--check", user="postgres", **env):
        report = tmp_path / "report.json"
        run = subprocess.run(["dbcoord-run", flag, "--report", report, "--", *command], text=True,
                             env={**db.env(user), **env}, capture_output=True)
        run.hazards = json.loads(report.read_text() or "null")
        return run
    return check


@pytest.mark.parametrize("flag, expected", [("--check", HAZARDS),
                                            ("--check=stock", ONLINE + HAZARDS)])
def test_what_is_a_hazard(db, check, flag, expected):
    found = []
    for number, migration in enumerate(ONLINE + HAZARDS + HARMLESS):
        db.admin.run(f"CREATE SCHEMA s{number}; SET search_path = s{number}; {TABLES}")
        run = check(*psql(*([migration] if isinstance(migration, str) else migration)),
                    flag=flag, PGOPTIONS=f"-c search_path=s{number}")
        assert run.returncode == (65 if run.hazards else 0), (migration, run.stderr)
        found += [migration] * bool(run.hazards)
    assert found == expected


@pytest.mark.parametrize("flag", ["--check", "--check=stock"])
def test_its_online_sql_passes_it(db, check, flag):
    for number, statement in enumerate([
            "ALTER TABLE b ADD UNIQUE (a_id)", "ALTER TABLE b ALTER n SET NOT NULL",
            "ALTER TABLE b ADD FOREIGN KEY (a_id) REFERENCES a", "UPDATE b SET n = id",
            "ALTER TABLE b ADD y float NOT NULL DEFAULT random()", "ALTER TABLE p ADD UNIQUE (id)",
            "ALTER TABLE b ALTER n TYPE bigint"]):
        path = f"s{number},public"
        db.admin.run(f"CREATE SCHEMA s{number}; SET search_path = {path}; {TABLES}")
        options = {"flag": flag, "PGOPTIONS": f"-c search_path={path}"}
        [hazard] = check(*psql(f"BEGIN; {LOCKED}; {statement}; ROLLBACK"), **options).hazards
        run = check(*psql(*hazard["online_sql"]), **options)
        assert run.returncode == 0, run.stderr


def test_the_report(db, check):
    db.admin.run('CREATE TABLE "Odd ""é" (n int); CREATE TABLE b (n int)')
    statement = 'ALTER TABLE "Odd ""é"\n  ADD UNIQUE (n)'
    run = check(*psql(f"{statement}; UPDATE b SET n = 1"), flag="--check=stock")
    first, second = run.hazards
    assert list(first) == ["statement", "table", "lock", "work", "advice", "online_sql", "accepted"]
    assert (first["statement"], first["lock"], first["accepted"]) == (
        statement, "AccessExclusiveLock", False)
    assert [second[key] for key in ("statement", "table", "work")] == [
        "UPDATE b SET n = 1", 'public."Odd ""é"', "scans public.b"]
    assert ('Hazard 2: blocks reads and writes of public."Odd ""é" (AccessExclusiveLock)'
            " while it scans public.b\n\n    UPDATE b SET n = 1;\n") in run.stderr
    assert run.stderr.endswith("dbcoord-run: 2 hazards and 0 accepted, after 1 DDL statement\n")
    assert "WARNING" not in run.stderr


def test_a_hazard_outlasts_a_rollback_and_the_commands_status_comes_first(db, check):
    db.admin.run(TABLES)
    run = check(*psql("ALTER TABLE a ALTER n TYPE bigint; SELECT 1 / 0"))
    assert (run.returncode, [h["work"] for h in run.hazards]) == (1, ["rewrites public.a"])


def test_a_migration_accepts_its_own_hazard(db, check):
    db.admin.run(TABLES)
    accept = "SET LOCAL dbcoord.ddl_max_stall = '10s'; ALTER TABLE a ALTER n TYPE bigint"
    run = check(*psql(accept))
    assert run.returncode == 0 and "Accepted hazard 1" in run.stderr
    run = check(*psql(accept.replace("bigint", "int"), "ALTER TABLE b ALTER n TYPE bigint"),
                PGOPTIONS="-c dbcoord.ddl_max_stall=5s")
    assert (run.returncode, [h["accepted"] for h in run.hazards]) == (65, [True, False])


@pytest.mark.parametrize("who", ["superuser", "owner", "other"])
def test_it_sees_a_driver_that_ignores_pgoptions_and_leaves_no_setting(db, check, who):
    role = {"superuser": lambda: "postgres", "owner": db.owner, "other": db.role}[who]()
    db.admin.run(f"GRANT CREATE ON SCHEMA public TO {role}")
    db.connect(role).run(TABLES)
    run = check(*DEAF, *psql("CREATE INDEX ON a (n)", "ALTER TABLE a ALTER n TYPE bigint"),
                user=role)
    assert (run.returncode, [h["work"] for h in run.hazards]) == (65, ["rewrites public.a"])
    assert db.admin.all("SELECT FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase"
                        " WHERE datname = current_database()") == []


def test_the_databases_own_setting_stays(db, check):
    db.admin.run(f"ALTER DATABASE {db.name} SET local_preload_libraries = dbcoord")
    assert check(*DEAF, *psql("SELECT")).returncode == 0
    assert db.connect().one("SHOW local_preload_libraries") == "dbcoord"


def test_it_is_not_green_if_that_setting_lacks_the_library(db, check):
    db.admin.run(f"{TABLES}; ALTER DATABASE {db.name} SET local_preload_libraries FROM CURRENT")
    run = check(*DEAF, *psql("ALTER TABLE a ALTER n TYPE bigint"))
    if "shared_preload_libraries" in SETTINGS:
        assert run.returncode == 65
    else:
        assert run.returncode == 69 and "DDL went unseen" in run.stderr


def test_the_command_may_take_a_guard_by_either_route(db, check):
    db.admin.run(TABLES)
    for number, prefix in enumerate([psql("SELECT coord_migrate_guard()"),
                                     ("dbcoord-run", "--guard", "default", *psql())]):
        run = check(*prefix, "-c", f"CREATE INDEX i{number} ON a (n)", flag="--check=stock")
        assert (run.returncode, len(run.hazards)) == (65, 1), run.stderr


def test_it_is_not_green_on_what_it_did_not_see(db, check, make_db, pgbouncer):
    db.admin.run(f"{TABLES}; CREATE TABLE hollow (n int) PARTITION BY LIST (n)")
    other = make_db()
    other.admin.run(TABLES)
    seen_then = ("sh", "-c", 'psql -Xc SELECT && "$@"', "sh")
    for command, words in [
            (["true"], "No connection"),
            ([*DEAF, *psql(LOCKED), other.name], "No connection"),
            ([*seen_then, *psql("ALTER TABLE a ADD y int"), other.name], "another database"),
            ([*seen_then, *DEAF, *psql(LOCKED), pgbouncer], "DDL went unseen"),
            (psql("CREATE INDEX ON hollow (n)"), "needs a partition")]:
        run = check(*command)
        assert run.returncode == 69 and words in run.stderr, run.stderr
    assert check(*psql("SELECT"), PGOPTIONS="-c track_counts=off").returncode == 69


def test_a_killed_check_leaves_connections_as_they_were(db, check):
    db.admin.run(TABLES)
    assert check("sh", "-c", "kill -9 $(ps -o ppid= -p $PPID); sleep 60").returncode == -9
    assert check(*psql("SELECT")).returncode == 0
    assert db.connect().one("SHOW local_preload_libraries") == ""


@pytest.mark.parametrize("arguments", [
    ["--check=rds"], ["--check", "--lock=a:b"], ["--guard=a", "--report=/dev/null"],
    ["--check", "--report=/nonexistent/report"]])
def test_wrong_arguments(db, arguments):
    assert subprocess.call(["dbcoord-run", *arguments, "true"], env=db.env()) == 64


def test_jdbc(make_server, tmp_path):
    db = Database(make_server(tcp=True))
    db.admin.run(TABLES)
    (tmp_path / "Migrate.java").write_text("""
        class Migrate { public static void main(String[] a) throws Exception {
            java.sql.DriverManager.getConnection(a[0]).createStatement().execute(a[1]); } }""")
    java = ["java", "-cp", "/usr/share/java/postgresql.jar", tmp_path / "Migrate.java",
            f"jdbc:postgresql://127.0.0.1:{db.server.port}/{db.name}?user=postgres"]
    for flag, statement, status in (("--check", f"{LOCKED}; UPDATE b SET n = 1", 65),
                                    ("--guard=default", "ALTER TABLE a DROP x", 69)):
        assert subprocess.call(["dbcoord-run", flag, *java, statement], env=db.env()) == status
