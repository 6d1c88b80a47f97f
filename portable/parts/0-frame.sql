-- dbcoord's portable edition, for servers that take no C extensions: see docs/portable.md.
-- Run it as the database's owner.  It installs in the current schema, and may be run again.
--
-- tools/assemble.py makes this file from portable/parts and the extension's scripts.
--
-- It is one statement, so that it is atomic from any client.  Our own names are written with
-- their schema.  The functions that users call set search_path, for their helpers too.

DO $install$
DECLARE
    version CONSTANT pg_catalog.text := '@version@';
    schema CONSTANT pg_catalog.text := pg_catalog.quote_ident(pg_catalog.current_schema());
    callers_path CONSTANT pg_catalog.text := pg_catalog.current_setting('search_path');
    callers_timeout CONSTANT pg_catalog.text := pg_catalog.current_setting('lock_timeout');
    began CONSTANT pg_catalog.timestamptz := pg_catalog.clock_timestamp();
    installed pg_catalog.text := '0';
    missing pg_catalog.text[];
    opened record;
    script CONSTANT pg_catalog.text := $script$

@parts@
CREATE FUNCTION coord_portable_version() RETURNS text LANGUAGE sql STABLE RETURN '@version@';

$script$;
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    PERFORM pg_advisory_xact_lock(hashtextextended('dbcoord.install:portable', 0));

    IF schema IS NULL OR schema ~ '[$''\\]' OR schema LIKE 'pg\_%' THEN
        RAISE invalid_schema_name USING
            MESSAGE = 'dbcoord cannot be installed in the current schema',
            HINT = 'Set search_path to a schema of your own with no $, '' or \ in its name.';
    ELSIF EXISTS (SELECT FROM pg_extension WHERE extname = 'dbcoord') THEN
        RAISE duplicate_object USING MESSAGE = 'this database has the dbcoord extension',
            DETAIL = 'The locks of the two editions would not always exclude each other.';
    ELSIF EXISTS (SELECT FROM pg_proc WHERE proname = 'coord_portable_version'
                  AND pronamespace <> schema::regnamespace) THEN
        RAISE duplicate_object USING MESSAGE = 'this database has dbcoord in another schema',
            HINT = 'To upgrade it, put that schema first in search_path.';
    ELSIF to_regprocedure(schema || '.coord_portable_version()') IS NOT NULL THEN
        EXECUTE format('SELECT %s.coord_portable_version()', schema) INTO installed;
    END IF;

    -- A replica that boots must not lock our tables for nothing, or undo a later version.
    missing := ARRAY(SELECT name FROM unnest('{@relations@}'::text[]) name
                     WHERE to_regclass(schema || '.' || name) IS NULL);
    IF string_to_array(installed, '.')::integer[] < string_to_array(version, '.')::integer[]
       OR (installed = version AND missing <> '{}')
    THEN
        -- While we wait for a table, renewals wait behind us.  So we wait a little at a time.
        PERFORM set_config('lock_timeout', '100ms', true);
        LOOP
            BEGIN
                EXECUTE replace(script, '@schema@', schema);
                EXIT;
            EXCEPTION WHEN lock_not_available THEN
                IF clock_timestamp() > began + NULLIF(callers_timeout, '0')::interval THEN
                    RAISE;
                END IF;
                PERFORM pg_sleep(0.4);
            END;
        END LOOP;
        IF installed = '1.1' THEN
            EXECUTE format('DROP FUNCTION IF EXISTS %s.coord_warn_of_leftovers', schema);
        END IF;

        -- Take back what default privileges have granted.  Before 1.2 the file left that.
        FOR opened IN
            SELECT c.oid::regclass AS relation, relname = ANY (missing) AS is_new,
                   COALESCE(NULLIF(grantee, 0)::regrole::text, 'PUBLIC') AS role,
                   string_agg(DISTINCT privilege_type, ', ') AS privileges
            FROM pg_class c JOIN pg_default_acl
                 ON defaclrole = relowner AND defaclnamespace IN (0, relnamespace)
                    AND defaclobjtype = CASE relkind WHEN 'S' THEN 'S' ELSE 'r' END::"char",
                 aclexplode(defaclacl)
            WHERE relnamespace = schema::regnamespace AND grantee <> relowner
              AND relname = ANY (CASE WHEN installed = '1.1' THEN '{@relations@}' ELSE missing END)
              AND relacl @> makeaclitem(grantee, grantor, privilege_type, false)
              AND (grantee, privilege_type) <> (0, 'SELECT')
            GROUP BY 1, 2, 3
        LOOP
            EXECUTE format('REVOKE %s ON %s FROM %s CASCADE',
                           opened.privileges, opened.relation, opened.role);
            IF NOT opened.is_new AND opened.privileges ~ 'INSERT'
               AND opened.relation::text ~ '[.]coord_(steps|schedules)$' THEN
                RAISE WARNING 'default privileges no longer let % write %',
                    opened.role, opened.relation USING
                    HINT = format('If it calls coord_once or coord_due, GRANT INSERT ON %s TO %s.',
                                  opened.relation, opened.role);
            END IF;
        END LOOP;
    END IF;
    PERFORM set_config('search_path', callers_path, true),
            set_config('lock_timeout', callers_timeout, true);
END $install$;
