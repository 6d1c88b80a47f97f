--
-- The migration guard
--
-- A waiter polls.  In the server's queue it could deadlock with the holder's concurrent build,
-- and the holder might be the victim.
--

CREATE FUNCTION coord_setting(what text, ms double precision, if_null integer) RETURNS integer
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF ms NOT BETWEEN 0 AND 2147483647 AND ms <> 'Infinity' THEN
        RAISE invalid_parameter_value USING MESSAGE = what || ' must be between 0 and 2147483647',
            HINT = '0 means no limit.';
    END IF;
    RETURN CASE WHEN ms = 'Infinity' THEN 0 ELSE COALESCE(ceil(ms)::integer, if_null) END;
END $$;

-- The connection check and the TCP settings free the guard of a client that is gone.  For those,
-- a lower value that is in force stays.  The earlier values roll back with the new ones.
CREATE FUNCTION coord_apply_settings(lock_ms integer, statement_ms integer, session boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    earlier jsonb;
BEGIN
    SELECT jsonb_object_agg(name, setting) INTO earlier
    FROM pg_settings JOIN (VALUES
        ('lock_timeout', lock_ms, false), ('statement_timeout', statement_ms, false),
        ('idle_session_timeout', 0, false), ('transaction_timeout', 0, false),
        ('client_connection_check_interval', 1000, true), ('tcp_keepalives_idle', 30, true),
        ('tcp_keepalives_interval', 10, true), ('tcp_keepalives_count', 3, true),
        ('tcp_user_timeout', 60000, true)) AS wanted (name, value, is_ceiling) USING (name),
        set_config(name,
                   LEAST(value, CASE WHEN is_ceiling THEN NULLIF(setting::integer, 0) END)::text,
                   NOT session);
    IF session AND COALESCE(current_setting('dbcoord_portable.earlier', true), '') = '' THEN
        PERFORM set_config('dbcoord_portable.earlier', earlier::text, false);
    END IF;
END $$;

-- Any name can be set here, so refuse the extension's settings if they ask for something.  A
-- ddl_max_stall above its default only permits.
CREATE FUNCTION coord_refuse_settings() RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    unkept text;
BEGIN
    SELECT format('dbcoord.%s = %s', name, value) INTO unkept
    FROM (VALUES ('online_ddl', 'auto|off|false'), ('pace_ddl', 'off|false|no|0'),
                 ('ddl_background', 'off|false|no|0'), ('max_waiters', '-1'), ('max_locks', '-1'),
                 ('log_events', ''), ('ddl_max_stall', NULL)) AS settings (name, harmless),
         lower(NULLIF(current_setting('dbcoord.' || name, true), '') COLLATE "C") AS value
    WHERE CASE WHEN harmless IS NOT NULL THEN value !~ format('^(%s)$', harmless)
               ELSE (value || CASE WHEN value ~ '[a-z]' THEN '' ELSE 'ms' END)::interval < '500ms'
          END;
    IF FOUND THEN
        RAISE feature_not_supported USING MESSAGE = 'the portable edition cannot keep ' || unkept,
            HINT = 'Reset that setting, or use the extension.';
    END IF;
END $$;

-- The invalid indexes that nobody is building or dropping.  An index is "in the way" if we could
-- have built it, and it still has the name for which IF NOT EXISTS would accept it.
CREATE FUNCTION coord_leftovers() RETURNS TABLE (leftover regclass, aside name, in_the_way boolean)
LANGUAGE sql AS $$
    SELECT indexrelid::regclass, format('invalid_%s_%s', indexrelid, relname)::name,
           relname !~ format('^invalid_%s_|_cc(new|old)[0-9]*$', indexrelid)
           AND pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'CREATE')
           AND NOT current_setting('transaction_read_only')::boolean
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE NOT indisvalid AND relkind = 'i' AND NOT EXISTS (
        SELECT FROM pg_locks l JOIN pg_database d ON d.oid = l.database
        LEFT JOIN pg_stat_progress_create_index p USING (pid)
        WHERE d.datname = current_database() AND mode = 'ShareUpdateExclusiveLock'
          AND pid <> pg_backend_pid() AND (relation = indexrelid OR (
              relation = indrelid AND COALESCE(p.index_relid, 0) IN (0, indexrelid)
              AND (p.pid IS NOT NULL OR NOT current_setting('track_activities')::boolean))))
$$;

-- Free their names, so that a migration that is tried again builds them anew.  Unlike a DROP,
-- this blocks no query.  Of racing replicas, the one that gets the guard does it.
CREATE FUNCTION coord_set_leftovers_aside(guard bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    index record;
BEGIN
    PERFORM pg_stat_clear_snapshot();
    IF EXISTS (SELECT FROM coord_leftovers() WHERE in_the_way) THEN
        IF NOT pg_try_advisory_xact_lock(guard) THEN
            RAISE SQLSTATE 'DC000';
        END IF;
    END IF;
    FOR index IN SELECT * FROM coord_leftovers() LOOP
        IF index.in_the_way THEN
            EXECUTE format('ALTER INDEX %s RENAME TO %I', index.leftover, index.aside);
        END IF;
        RAISE WARNING 'index % is invalid, since a concurrent build failed', index.leftover
        USING HINT = 'Remove it with DROP INDEX CONCURRENTLY.';
    END LOOP;
END $$;

-- statement_timeout fires once.  When it is near, sleep through it, where it can be caught.
CREATE FUNCTION coord_outlast_timeout(deadline timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    due double precision := coord_seconds_left(
        statement_timestamp() + NULLIF(current_setting('statement_timeout'), '0')::interval);
BEGIN
    PERFORM coord_nap(deadline, CASE WHEN due BETWEEN 0 AND 1 THEN due ELSE 0 END + 0.1);
EXCEPTION WHEN query_canceled THEN
    -- The message may be in another language, and then only the clock can tell.
    IF SQLERRM NOT LIKE '%statement timeout' AND (SQLERRM LIKE '%user request'
       OR (coord_seconds_left(statement_timestamp()
                              + current_setting('statement_timeout')::interval)
           NOT BETWEEN -0.2 AND 0.05) OR due IS NULL) THEN
        RAISE;
    END IF;
END $$;

-- One attempt, and then a sleep.  Returns whether the guard was taken, or NULL to go on.
CREATE FUNCTION coord_guard_round(
    form text, round integer, deadline timestamptz, name text, timeout_ms double precision,
    lock_timeout_ms double precision, statement_timeout_ms double precision, session boolean,
    legacy_key bigint, legacy_class integer)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    guard bigint := coord_hash('dbcoord.migrate:' || coord_word('name', name));
    legacy bigint := NULLIF(coord_legacy(legacy_key, legacy_class), guard);
    lock_ms integer := coord_setting('lock_timeout_ms', lock_timeout_ms, 3000);
    statement_ms integer := coord_setting('statement_timeout_ms', statement_timeout_ms, 0);
    keys bigint[] := array_remove(ARRAY[guard, legacy], NULL);
    modes text[] := ARRAY['exclusive', 'exclusive' || CASE WHEN legacy_class IS NULL THEN ''
                                                           ELSE ' pair' END];
    subjects text[] := ARRAY['migration guard ' || coord_quoted(name),
                             concat('legacy key ', legacy_class || ',', legacy_key)];
    obstacle integer;
    holder integer;
BEGIN
    PERFORM coord_require_primary('a migration guard'), coord_refuse_settings();
    IF coord_required('session', session) AND round = 0
       AND coord_have(coord_pair(guard, 5), 'shared pair') THEN
        RAISE object_in_use USING CONSTRAINT = 'coord_guard_held',
            MESSAGE = 'this connection already holds ' || subjects[1],
            DETAIL = 'It was not released, or a pooler gave this connection to another client.',
            HINT = 'Call coord_migrate_release() after migrating. '
                   'Behind a transaction pooler, pass session => false.';
    END IF;

    SELECT i, pid INTO obstacle, holder
    FROM coord_advisory_locks() JOIN generate_subscripts(keys, 1) i ON key = keys[i]
    WHERE granted AND pid <> pg_backend_pid() AND pair = (modes[i] LIKE '%pair') ORDER BY i LIMIT 1;
    IF obstacle IS NULL THEN
        -- The settings come first, since nothing may fail once the guard is held.  A legacy
        -- key's mark says whose it is.
        BEGIN
            obstacle := 1;
            PERFORM coord_set_leftovers_aside(guard),
                    coord_apply_settings(lock_ms, statement_ms, session);
            obstacle := coord_attempt(
                keys, modes,
                CASE WHEN session THEN ARRAY[coord_pair(guard, 5), legacy # guard] END);
            IF obstacle = 0 THEN
                RETURN session OR coord_protects('a migration guard', false, round > 0);
            END IF;
            RAISE SQLSTATE 'DC000';
        EXCEPTION WHEN SQLSTATE 'DC000' THEN
        END;
    END IF;

    IF clock_timestamp() >= deadline THEN
        PERFORM coord_refuse('take ' || subjects[1], timeout_ms,
                             format('The %s is %s', subjects[obstacle],
                                    coord_holders(keys[obstacle], modes[obstacle])),
                             'coord_guard_timeout')
        WHERE form <> 'try';
        RETURN false;
    END IF;
    IF round % 50 = 0 THEN
        RAISE NOTICE 'waiting for %, %', subjects[obstacle],
            coord_holders(keys[obstacle], modes[obstacle]);
    END IF;

    -- Whoever waits for our snapshot or our tables may be the holder, or its tool.  The
    -- procedure is about to commit, which frees both.
    IF round % 5 = 1 AND EXISTS (
        SELECT FROM pg_locks
        WHERE NOT granted AND CASE WHEN locktype = 'advisory' THEN pid = holder
                                   ELSE form <> 'procedure' END
          AND pg_backend_pid() = ANY (pg_blocking_pids(pid)))
    THEN
        IF form = 'try' THEN
            RETURN false;
        END IF;
        RAISE lock_not_available USING CONSTRAINT = 'coord_guard_yield',
            MESSAGE = format('gave up waiting for %s, because another connection is waiting '
                             'for this one', subjects[1]),
            HINT = 'Roll back, and use CALL coord_migrate_acquire() outside a transaction block.';
    END IF;

    PERFORM coord_outlast_timeout(deadline);
    RETURN NULL;
END $$;

CREATE FUNCTION coord_migrate_guard(
    name text DEFAULT 'default', timeout_ms double precision DEFAULT -1,
    lock_timeout_ms double precision DEFAULT 3000, statement_timeout_ms double precision DEFAULT 0,
    session boolean DEFAULT true, legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    deadline timestamptz := coord_deadline(COALESCE(timeout_ms, -1));
BEGIN
    FOR round IN 0..2147483647 LOOP
        EXIT WHEN coord_guard_round('function', round, deadline, name, timeout_ms, lock_timeout_ms,
                                    statement_timeout_ms, session, legacy_key, legacy_class);
    END LOOP;
    RETURN true;
END $$;

CREATE FUNCTION coord_try_migrate_guard(
    name text DEFAULT 'default', timeout_ms double precision DEFAULT 0,
    lock_timeout_ms double precision DEFAULT 3000, statement_timeout_ms double precision DEFAULT 0,
    session boolean DEFAULT true, legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    deadline timestamptz := coord_deadline(COALESCE(timeout_ms, 0));
    taken boolean;
BEGIN
    FOR round IN 0..2147483647 LOOP
        taken := coord_guard_round('try', round, deadline, name, timeout_ms, lock_timeout_ms,
                                   statement_timeout_ms, session, legacy_key, legacy_class);
        EXIT WHEN taken IS NOT NULL;
    END LOOP;
    RETURN taken;
END $$;

CREATE PROCEDURE coord_migrate_acquire(
    name text DEFAULT 'default', timeout_ms double precision DEFAULT -1,
    lock_timeout_ms double precision DEFAULT 3000, statement_timeout_ms double precision DEFAULT 0,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    deadline pg_catalog.timestamptz := coord_deadline(COALESCE(timeout_ms, '-1'));
BEGIN
    PERFORM coord_refuse_claim();
    FOR round IN 0..2147483647 LOOP
        COMMIT;
        EXIT WHEN coord_guard_round('procedure', round, deadline, name, timeout_ms, lock_timeout_ms,
                                    statement_timeout_ms, true, legacy_key, legacy_class);
    END LOOP;
    COMMIT; -- the caller's snapshot must be newer than the guard
END $$;

CREATE FUNCTION coord_migrate_release(name text DEFAULT 'default') RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    guard bigint := coord_hash('dbcoord.migrate:' || coord_word('name', name));
    marks bigint[] := ARRAY(SELECT key FROM coord_my_locks() WHERE pair AND shared);
    unbuilt regclass;
BEGIN
    PERFORM coord_give_up(key, CASE WHEN pair THEN 'exclusive pair' ELSE 'exclusive' END,
                          key # guard, false)
    FROM coord_my_locks() WHERE NOT shared AND key # guard = ANY (marks);

    -- Also if this guard is not held: a rollback after its release brings its settings back.
    IF NOT EXISTS (SELECT FROM coord_my_locks()
                   WHERE NOT pair AND key <> guard AND coord_pair(key, 5) = ANY (marks)) THEN
        PERFORM set_config(key, value, false)
        FROM jsonb_each_text(NULLIF(current_setting('dbcoord_portable.earlier', true), '')::jsonb);
        PERFORM set_config('dbcoord_portable.earlier', '', false);
    END IF;
    IF coord_pair(guard, 5) <> ALL (marks) THEN
        RETURN coord_warn_not_released('migration guard ' || coord_quoted(name), guard,
                                       'exclusive');
    END IF;

    -- A build that failed under this guard may have been tried again, and have seemed to succeed.
    PERFORM pg_stat_clear_snapshot();
    SELECT leftover INTO unbuilt FROM coord_leftovers() WHERE in_the_way;
    PERFORM coord_give_up(guard, 'exclusive', coord_pair(guard, 5), false);
    IF unbuilt IS NOT NULL THEN
        RAISE object_not_in_prerequisite_state USING CONSTRAINT = 'coord_invalid_index',
            MESSAGE = format('index %s is invalid, since a concurrent build failed', unbuilt),
            DETAIL = 'The guard was released. Another call restores the connection''s settings.',
            HINT = 'Use REINDEX INDEX CONCURRENTLY, or run its migration again under a new guard.';
    END IF;
    RETURN true;
END $$;

--
-- Paced DDL
--

-- Autovacuum gives way only to one who has waited for deadlock_timeout.  The lock that we wait
-- for here stops no reader or writer.  It is taken on our own tables that the statement names.
CREATE FUNCTION coord_pass_autovacuum(statement text, deadline timestamptz) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = 0 AS $$
DECLARE
    vacuumed regclass;
BEGIN
    FOR vacuumed IN
        SELECT c.oid FROM pg_locks l JOIN pg_stat_activity a USING (pid)
        JOIN pg_class c ON c.oid = l.relation
        WHERE a.usesysid IS NULL AND a.datname = current_database() AND c.relkind = 'r'
          AND l.mode = 'ShareUpdateExclusiveLock' AND pg_has_role(c.relowner, 'USAGE')
          AND lower(c.relname) = ANY (
              regexp_split_to_array(lower(statement COLLATE "C"), '[^\w$]+'))
    LOOP
        PERFORM coord_limit_wait(deadline);
        EXECUTE format('LOCK ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', vacuumed);
    END LOOP;
END $$;

-- The statement needs the caller's search_path.
CREATE FUNCTION coord_ddl(statement text, timeout_ms double precision DEFAULT 3000)
RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
DECLARE
    deadline pg_catalog.timestamptz := coord_deadline(COALESCE(timeout_ms, '3000'));
BEGIN
    IF statement IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'statement must not be null';
    ELSIF statement OPERATOR(pg_catalog.=) '' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'statement must not be empty';
    END IF;
    PERFORM coord_refuse_settings();
    LOOP
        BEGIN
            PERFORM coord_pass_autovacuum(statement, deadline);
            EXECUTE statement;
            RETURN true;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_catalog.pg_stat_clear_snapshot();
        END;
        IF NOT coord_nap(deadline, 0.1) THEN
            RAISE lock_not_available USING CONSTRAINT = 'coord_ddl_timeout',
                MESSAGE = 'could not get the statement''s locks in time',
                HINT = 'Nothing was changed; try again.';
        END IF;
    END LOOP;
END $$;
