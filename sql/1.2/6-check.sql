
--
-- dbcoord-run's command
--

CREATE FUNCTION coord_run_open(mode integer, first_new oid) RETURNS text
LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_run_open';
CREATE FUNCTION coord_run_close() RETURNS text
LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_run_close';
CREATE FUNCTION coord_run_note(tag text) RETURNS boolean
LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_run_note';
COMMENT ON FUNCTION coord_run_open IS 'for dbcoord-run: begin a log of its command';
COMMENT ON FUNCTION coord_run_close IS 'for dbcoord-run: end that log, and return it';
COMMENT ON FUNCTION coord_run_note IS 'for dbcoord-run: log the DDL of another connection';

-- The server has begun the statement, so loading the library now would not protect it.  This is
-- not in C, or whoever does not use dbcoord would need the library too.
CREATE FUNCTION coord_cover() RETURNS event_trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- The library defines all of its settings, and nobody sets both of these by hand.
    IF current_setting('dbcoord.run', true) || current_setting('dbcoord.step_aside', true) IS NULL
       AND (current_setting('dbcoord.online_ddl', true) ~* '^(on|limit|true)$'
            OR current_setting('dbcoord.pace_ddl', true) ~* '^(on|t|y|1)')
    THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'this connection has not loaded dbcoord, so its DDL would not be protected',
            DETAIL = 'dbcoord.online_ddl or dbcoord.pace_ddl is set.',
            HINT = 'Take the migration guard or run LOAD ''$libdir/plugins/dbcoord'' first, or '
                   'add dbcoord to local_preload_libraries.';
    END IF;

    -- dbcoord-run shares this lock while its command runs.  The rollback frees it at once, and
    -- nothing here may fail the statement, which can be anybody's.
    BEGIN
        IF NOT pg_try_advisory_xact_lock(1684169586, 1) THEN
            EXECUTE format('SELECT %s.coord_run_note($1)', (
                SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'dbcoord'))
            USING TG_TAG;
        END IF;
        RAISE no_data_found;
    EXCEPTION WHEN OTHERS THEN
    END;
END $$;
COMMENT ON FUNCTION coord_cover IS 'event trigger that keeps protection from being silently absent';
REVOKE ALL ON FUNCTION coord_cover FROM PUBLIC;

-- Its name puts it before the triggers that load the library.
CREATE EVENT TRIGGER coord_cover ON ddl_command_start
    WHEN TAG IN ('ALTER DOMAIN', 'ALTER INDEX', 'ALTER MATERIALIZED VIEW', 'ALTER POLICY',
                 'ALTER SEQUENCE', 'ALTER TABLE', 'ALTER TRIGGER', 'ALTER VIEW', 'CREATE INDEX',
                 'CREATE POLICY', 'CREATE RULE', 'CREATE TABLE', 'CREATE TRIGGER', 'CREATE VIEW',
                 'DROP INDEX', 'DROP MATERIALIZED VIEW', 'DROP POLICY', 'DROP RULE', 'DROP TABLE',
                 'DROP TRIGGER', 'DROP VIEW', 'REFRESH MATERIALIZED VIEW')
    EXECUTE FUNCTION coord_cover();
ALTER EVENT TRIGGER coord_cover ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER coord_cover IS 'refuses or reports DDL that lacks the protection asked for';

-- Nothing tells the command's connections from an application's, if they lack its settings.  DDL is
-- taken for the command's if nothing else can have been, and the role and the time fit.
CREATE FUNCTION coord_run_report(log text, failed boolean, given boolean, pooled boolean,
                                 OUT status integer, OUT words text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    lines CONSTANT json[] := ARRAY(SELECT line::json FROM string_to_table(log, E'\n') line
                                   WHERE line <> '');
    strangers text;
    is_command boolean;
BEGIN
    SELECT concat(line->>'error', E'\nDETAIL:  ' || (line->>'detail'),
                  E'\nHINT:  ' || (line->>'hint')) INTO words
    FROM unnest(lines) WITH ORDINALITY AS l (line, place)
    WHERE failed AND line->>'error' IS NOT NULL ORDER BY place DESC LIMIT 1;

    SELECT string_agg(DISTINCT format('role %I, application %s', line->>'role',
                                      line->'application'), '; '),
           bool_or(line->>'role' = SESSION_USER AND (pooled OR (line->>'since')::timestamptz > (
               SELECT backend_start FROM pg_stat_get_activity(pg_backend_pid()))))
    INTO strangers, is_command FROM unnest(lines) line
    WHERE line->>'paced' = '0' AND line->>'unseen' ~ 'ALTER TABLE|INDEX|TRIGGER';
    is_command := is_command AND given AND NOT EXISTS (
        SELECT FROM unnest(lines) line WHERE line->>'joined' IS NOT NULL OR line->>'paced' = '1');

    status := CASE WHEN is_command THEN 69 ELSE 0 END;
    words := concat_ws(E'\n', words, 'DDL ran without protection, as ' || strangers || E'\n'
        || CASE WHEN is_command THEN 'The' ELSE 'If that was the command, the' END
        || E' guard''s settings did not reach its connection, as with JDBC or a pooler.\nHINT:  '
        || CASE WHEN given THEN 'Put $PGOPTIONS in the "options" of its connection string'
                ELSE 'Pass --pace-ddl if the command connects directly' END
        || '; or give its role local_preload_libraries = dbcoord and dbcoord.online_ddl = on; or'
           ' pass --no-pacing.');
END $$;
COMMENT ON FUNCTION coord_run_report IS 'for dbcoord-run: what to say of its command';
