
--
-- Jobs
--

-- A later release may add kinds, which this one then leaves alone.  Nobody was
-- promised a wait for the jobs of release 1.1.
ALTER TABLE coord_ddl_job_store
    DROP CONSTRAINT coord_ddl_job_store_kind_check,
    ADD xid           bigint NOT NULL DEFAULT 0,
    ADD guard         bigint NOT NULL DEFAULT 0,
    ADD background    boolean NOT NULL DEFAULT true,
    ADD interruptions integer NOT NULL DEFAULT 0;
COMMENT ON TABLE coord_ddl_job_store IS 'indexes and constraints that are yet to be finished';

-- An error can quote a row.  No dump and no publication takes this table.
CREATE UNLOGGED TABLE coord_ddl_job_errors (
    id      uuid NOT NULL,
    message text NOT NULL,
    detail  text
);
COMMENT ON TABLE coord_ddl_job_errors IS 'why jobs have failed; read it through coord_ddl_jobs';
DO $$
DECLARE
    reader pg_catalog.text;
BEGIN
    FOR reader IN
        SELECT DISTINCT CASE WHEN grantee OPERATOR(pg_catalog.=) 0::pg_catalog.oid THEN 'PUBLIC'
                             ELSE grantee::pg_catalog.regrole::pg_catalog.text END
        FROM pg_catalog.pg_class, pg_catalog.aclexplode(relacl)
        WHERE oid OPERATOR(pg_catalog.=) 'coord_ddl_job_errors'::pg_catalog.regclass::pg_catalog.oid
          AND grantee OPERATOR(pg_catalog.<>) relowner
    LOOP
        EXECUTE pg_catalog.concat('REVOKE ALL ON coord_ddl_job_errors FROM ', reader);
    END LOOP;
END $$;

INSERT INTO coord_ddl_job_errors SELECT id, error FROM coord_ddl_job_store WHERE error IS NOT NULL;
ALTER TABLE coord_ddl_job_store DISABLE TRIGGER changed;
UPDATE coord_ddl_job_store SET error = 'see coord_ddl_jobs' WHERE error IS NOT NULL;
ALTER TABLE coord_ddl_job_store ENABLE ALWAYS TRIGGER changed;

CREATE FUNCTION coord_ddl_jobs(
    OUT table_name text, OUT name text, OUT kind text, OUT definition text, OUT state text,
    OUT attempts integer, OUT error text, OUT queued_at timestamptz, OUT pid integer,
    OUT phase text, OUT progress double precision, OUT blocked_by integer[])
RETURNS SETOF record LANGUAGE C ROWS 10 AS 'MODULE_PATHNAME', 'dbcoord_ddl_jobs_1_2';
CREATE OR REPLACE VIEW coord_ddl_jobs AS SELECT * FROM coord_ddl_jobs();
COMMENT ON FUNCTION coord_ddl_jobs() IS 'the rows of the view coord_ddl_jobs';
COMMENT ON VIEW coord_ddl_jobs IS 'online DDL that is not yet finished';
COMMENT ON PROCEDURE coord_ddl_finish IS 'retry failed and paused jobs, and wait for all';

-- They are enabled only while there are jobs, and never fire for DROP EXTENSION.
DROP EVENT TRIGGER coord_ddl_jobs_before;
DROP EVENT TRIGGER coord_ddl_jobs_after;
CREATE EVENT TRIGGER coord_ddl_jobs_before ON ddl_command_start
    WHEN TAG IN ('ALTER INDEX', 'ALTER MATERIALIZED VIEW', 'ALTER SCHEMA', 'ALTER TABLE',
                 'CREATE FUNCTION', 'CREATE INDEX', 'DROP FUNCTION', 'DROP INDEX')
    EXECUTE FUNCTION coord_ddl_jobs_follow();
CREATE EVENT TRIGGER coord_ddl_jobs_after ON ddl_command_end
    WHEN TAG IN ('ALTER COLLATION', 'ALTER FUNCTION', 'ALTER INDEX', 'ALTER MATERIALIZED VIEW',
                 'ALTER SCHEMA', 'ALTER TABLE', 'ALTER TYPE', 'COMMENT', 'CREATE INDEX',
                 'DROP FUNCTION', 'DROP INDEX', 'DROP MATERIALIZED VIEW', 'DROP SCHEMA',
                 'DROP TABLE')
    EXECUTE FUNCTION coord_ddl_jobs_follow();
COMMENT ON EVENT TRIGGER coord_ddl_jobs_before IS 'finishes the jobs that a statement needs';
COMMENT ON EVENT TRIGGER coord_ddl_jobs_after IS 'follows renames and drops';
DO $$
BEGIN
    IF EXISTS (SELECT FROM coord_ddl_job_store) THEN
        ALTER EVENT TRIGGER coord_ddl_jobs_before ENABLE ALWAYS;
        ALTER EVENT TRIGGER coord_ddl_jobs_after ENABLE ALWAYS;
    ELSE
        ALTER EVENT TRIGGER coord_ddl_jobs_before DISABLE;
        ALTER EVENT TRIGGER coord_ddl_jobs_after DISABLE;
    END IF;
END $$;
