--
-- Steps
--
-- The statement that claims one is told so for each of its rows.  It is the only statement that
-- cannot see its own transaction's claim.  Only a STABLE function has the caller's snapshot, but
-- a planner may call those at will.  So coord_once and coord_due are SQL that the server puts in
-- the caller's place: a STABLE look, which hands what it saw to a VOLATILE claim.
--

-- Shared: CREATE TABLE coord_steps

-- Whether this transaction has made that claim; "made" adds it.
CREATE FUNCTION coord_claimed(key bigint, made boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    claims text := COALESCE(current_setting('dbcoord_portable.claims', true), '');
BEGIN
    IF made THEN
        claims := set_config('dbcoord_portable.claims', format('%s<%s>', claims, key), true);
    END IF;
    RETURN strpos(claims, format('<%s>', key)) > 0;
END $$;

CREATE FUNCTION coord_step_done(step text) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    name text COLLATE "C" := coord_word('step', step);
BEGIN
    RETURN EXISTS (SELECT FROM coord_steps s WHERE s.step = name);
END $$;

-- NULL if the step is done.
CREATE FUNCTION coord_open_step(step text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN CASE WHEN NOT coord_step_done(step) THEN coord_word('step', step) END;
END $$;

-- In the extended protocol, only the commit shows whether a claim was alone: it then comes with
-- no statement of its own.
CREATE FUNCTION coord_step_alone() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF current_query() IS NULL THEN
        PERFORM coord_refuse_alone(
            'a step', NULLIF(current_setting('dbcoord_portable.alone', true), '')::numeric);
    END IF;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER dbcoord_alone AFTER INSERT ON coord_steps DEFERRABLE
    FOR EACH ROW EXECUTE FUNCTION coord_step_alone();

CREATE FUNCTION coord_claim_step(name text, timeout_ms double precision) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = 0 AS $$
DECLARE
    deadline timestamptz := coord_deadline(COALESCE(timeout_ms, -1));
    key bigint := coord_hash('dbcoord.once:' || name);
    began numeric := extract(epoch FROM statement_timestamp());
    stack text;
BEGIN
    PERFORM coord_require_primary('a step');
    IF NOT has_table_privilege('@schema@.coord_steps', 'INSERT') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for table coord_steps';
    END IF;

    GET DIAGNOSTICS stack = PG_CONTEXT;
    IF pg_current_xact_id_if_assigned() IS NULL AND coord_is_idle(stack) THEN
        IF statement_timestamp() = now() THEN
            PERFORM coord_refuse_alone('a step', began);
        ELSIF EXISTS (SELECT FROM pg_cursors WHERE statement = current_query()) THEN
            PERFORM set_config('dbcoord_portable.alone', began::text, true);
            SET CONSTRAINTS @schema@.dbcoord_alone DEFERRED;
        END IF;
    END IF;
    IF name IS NULL THEN
        RETURN false;
    END IF;

    -- Above READ COMMITTED, a conflict with a row that the snapshot hides raises 40001.
    BEGIN
        PERFORM coord_queue(key, 'exclusive', deadline), coord_limit_wait(deadline);
        PERFORM coord_check_triggers('@schema@.coord_steps');
        INSERT INTO coord_steps (step) VALUES (name) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            PERFORM set_config('dbcoord_portable.step', coord_quoted(name), true);
            RETURN coord_claimed(key, true);
        END IF;
        RAISE SQLSTATE 'DC000';
    EXCEPTION
        WHEN SQLSTATE 'DC000' THEN
        WHEN lock_not_available THEN
            PERFORM coord_refuse('lock ' || coord_quoted('dbcoord.once:' || name), timeout_ms,
                                 'The step is ' || coord_holders(key, 'exclusive'));
    END;
    RETURN coord_claimed(key, false);
END $$;

CREATE FUNCTION coord_once(step text, timeout_ms double precision DEFAULT -1) RETURNS boolean
LANGUAGE sql RETURN coord_claim_step(coord_open_step(step), timeout_ms);
