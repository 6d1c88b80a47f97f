"""coord_backfill finds the functions that it is made of."""


def test_after_a_move_and_under_closed_default_privileges(make_db):
    db = make_db(extension=False)
    role = db.role()
    db.admin.run(f"""
        ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC;
        CREATE EXTENSION dbcoord; GRANT EXECUTE ON PROCEDURE coord_backfill TO {role};
        CREATE SCHEMA "100% mine" AUTHORIZATION {role};
        ALTER EXTENSION dbcoord SET SCHEMA "100% mine";
        CREATE TABLE t (id int PRIMARY KEY, n int); ALTER TABLE t OWNER TO {role}""")
    db.connect(role).run("""DO $$ BEGIN
        INSERT INTO t SELECT generate_series(1, 10);
        CALL "100% mine".coord_backfill('t', 'n = id', 'n IS NULL');
    END $$""")
    assert db.admin.one("SELECT sum(n) FROM t") == 55
