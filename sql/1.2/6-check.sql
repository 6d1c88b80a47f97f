
--
-- dbcoord-run's command
--

CREATE FUNCTION coord_run_open(mode integer, first_new oid) RETURNS text
LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_run_open';
CREATE FUNCTION coord_run_close() RETURNS text
LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_run_close';
CREATE FUNCTION coord_run_note(tag text, loaded boolean) RETURNS boolean
LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_run_note';
COMMENT ON FUNCTION coord_run_open IS 'for dbcoord-run: begin a log of its command';
COMMENT ON FUNCTION coord_run_close IS 'for dbcoord-run: end that log, and return it';
COMMENT ON FUNCTION coord_run_note IS 'for dbcoord-run: log the DDL of another connection';

-- The server has begun the statement, so loading the library now would not protect it.  This is
-- not in C, or whoever does not use dbcoord would need the library too.
CREATE FUNCTION coord_cover() RETURNS event_trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- The library defines all of its settings, and nobody sets both of these by hand.
    loaded CONSTANT boolean :=
        current_setting('dbcoord.run', true) || current_setting('dbcoord.step_aside', true) IS NOT NULL;
BEGIN
    IF NOT loaded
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
            EXECUTE format('SELECT %s.coord_run_note($1, $2)', (
                SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'dbcoord'))
            USING TG_TAG, loaded;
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

    IF EXISTS (SELECT FROM unnest(lines) line WHERE line->>'job_elsewhere' IS NOT NULL) THEN
        status := 69;
        words := concat_ws(E'\n', NULLIF(words, ''), 'the command migrated another database, whose'
            || E' jobs were not waited for\nHINT:  Give dbcoord-run that database with -d.');
    END IF;
END $$;
COMMENT ON FUNCTION coord_run_report IS 'for dbcoord-run: what to say of its command';

-- Have new connections join the check, or with NULL no longer.  The library is named twice, to tell
-- our setting from the user's own, which stays.
CREATE FUNCTION coord_run_preload(run text) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    whose text;
    libraries text;
BEGIN
    IF NOT current_setting('track_counts')::boolean THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = 'the check needs track_counts on';
    END IF;
    SELECT CASE WHEN owned THEN '' ELSE 'ROLE SESSION_USER IN ' END || format('DATABASE %I', datname),
           (SELECT item FROM pg_db_role_setting, unnest(setconfig) item
            WHERE setdatabase = d.oid AND item ^@ 'local_preload_libraries='
              AND setrole = CASE WHEN owned THEN 0 ELSE quote_ident(SESSION_USER)::regrole::oid END)
    INTO whose, libraries
    FROM pg_database d, pg_has_role(datdba, 'USAGE') owned WHERE datname = current_database();

    IF run IS NULL THEN
        EXECUTE format('ALTER %s RESET dbcoord.run', whose);
        IF libraries = 'local_preload_libraries=dbcoord, dbcoord' THEN
            EXECUTE format('ALTER %s RESET local_preload_libraries', whose);
        END IF;
    ELSE
        EXECUTE format('ALTER %s SET dbcoord.run = %L', whose, run);
        IF libraries IS NULL THEN
            EXECUTE format('ALTER %s SET local_preload_libraries = dbcoord, dbcoord', whose);
        END IF;
    END IF;
    RETURN true;
END $$;
COMMENT ON FUNCTION coord_run_preload IS 'for dbcoord-run: let new connections join a check';

CREATE FUNCTION coord_run_check(log text, OUT status integer, OUT words text, OUT report text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
WITH lines AS (
    SELECT text::json AS line, min(place) AS place, count(*) AS times
    FROM string_to_table(log, E'\n') WITH ORDINALITY AS l (text, place)
    WHERE text <> '' GROUP BY text
), hazards AS (
    SELECT line, row_number() OVER (ORDER BY place) AS number, h.*
    FROM lines, json_to_record(line) AS h (statement text, "table" text, lock text, work text,
                                           advice text, online_sql text[], accepted boolean)
    WHERE work IS NOT NULL
), found AS (
    SELECT count(*) FILTER (WHERE NOT accepted) AS open, count(*) FILTER (WHERE accepted) AS accepted,
           string_agg(concat_ws(E'\n\n',
               format('%s %s: blocks %s %s (%s) while it %s',
                      CASE WHEN accepted THEN 'Accepted hazard' ELSE 'Hazard' END, number,
                      CASE lock WHEN 'AccessExclusiveLock' THEN 'reads and writes of'
                                ELSE 'writes to' END, "table", lock, work),
               regexp_replace(btrim(statement, E' \t\r\n;') || ';', '^', '    ', 'gn'),
               rtrim(regexp_replace(advice, '(.{1,94})(\s+|$)', E'  \\1\n', 'g'), E'\n'),
               E'  Instead, run each of these in a transaction of its own:\n\n'
               || regexp_replace(array_to_string(online_sql, E';\n') || ';', '^', '    ', 'gn')),
               E'\n\n' ORDER BY number) AS listing,
           COALESCE(E'[\n' || string_agg(line::text, E',\n' ORDER BY number) || E'\n]\n', E'[]\n')
               AS array
    FROM hazards
), seen AS (
    SELECT COALESCE(sum(times) FILTER (WHERE line->>'ddl' IS NOT NULL), 0) AS statements,
           NULLIF(concat_ws(E'\n', string_agg(DISTINCT line->>'blind', E'\n'),
               'DDL went unseen, as ' || string_agg(DISTINCT 'role ' || (line->>'role')
                   || ', application ' || (line->'application')::text, '; ')
               || E'.\nA connection is seen if it begins after the check, so do without a pooler.'
                  '\nIf its driver ignores PGOPTIONS, run the check as the database''s owner.',
               CASE WHEN count(line->>'joined') = 0
                    THEN format('No connection of the command was seen in database "%s".',
                                current_database()) END), '') AS blind
    FROM lines
)
SELECT CASE WHEN open > 0 THEN 65 WHEN blind IS NOT NULL THEN 69 ELSE 0 END,
       concat(E'the check has found:\n\n' || listing || E'\n\ndbcoord-run: ',
              E'the check is incomplete:\n' || blind || E'\ndbcoord-run: ',
              format('%s %s and %s accepted, after %s DDL %s', open,
                     CASE open WHEN 1 THEN 'hazard' ELSE 'hazards' END, accepted, statements,
                     CASE statements WHEN 1 THEN 'statement' ELSE 'statements' END)),
       found.array
FROM found, seen
$$;
COMMENT ON FUNCTION coord_run_check IS 'for dbcoord-run: the result of a check';
