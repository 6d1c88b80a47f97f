--
-- Locks
--

-- A stock shared lock cannot be kept out by another shared one.  So an exclusive call takes its
-- legacy key exclusively, unless the owner says here that old code never takes that key shared.
CREATE TABLE coord_exclusive_keys (
    legacy_key   bigint,
    legacy_class integer,
    id           uuid PRIMARY KEY DEFAULT gen_random_uuid()
);
COMMENT ON TABLE coord_exclusive_keys IS
    'legacy keys that old code only takes exclusively, and that new code can therefore share';

CREATE FUNCTION coord_legacy(legacy_key bigint, legacy_class integer) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF legacy_class IS NULL THEN
        RETURN legacy_key;
    ELSIF legacy_key IS NULL OR legacy_key <> coord_low(legacy_key) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'legacy_class needs a legacy_key that fits in an integer';
    END IF;
    RETURN (legacy_class::bigint << 32) | (legacy_key & 4294967295);
END $$;

-- The names of "within", once checked.  Nothing here could record them for a session.
CREATE FUNCTION coord_within(within text[], session boolean, legacy_key bigint = NULL)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := '{}'::text[];
    name text COLLATE "C";
BEGIN
    FOREACH name IN ARRAY coord_list('within', COALESCE(within, names), 8) LOOP
        IF strpos(coord_required('an element of within', name), ':') = 0 THEN
            RAISE invalid_parameter_value USING MESSAGE = 'an element of within has no colon',
                HINT = 'Name each lock as scope:id.';
        END IF;
        names := names || (coord_scope(split_part(name, ':', 1)) || ':'
                           || coord_word('an id in within',
                                         substr(name, strpos(name, ':') + 1), 0));
    END LOOP;
    IF coord_required('session', session) AND (names <> '{}' OR legacy_key IS NOT NULL) THEN
        RAISE feature_not_supported USING
            MESSAGE = 'the portable edition has no session locks with within or legacy_key',
            HINT = 'Take the lock for a transaction, or take a session lock on the outer name.';
    END IF;
    RETURN names;
END $$;

CREATE FUNCTION coord_refuse_within_itself(name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_parameter_value USING
        MESSAGE = format('lock %s cannot be within itself', coord_quoted(name));
END $$;

-- The scope and the ids have been checked, and the ids are in the order of their keys.
CREATE FUNCTION coord_lock_ids(
    raising boolean, scope text, ids text[], timeout_ms double precision, mode text,
    session boolean, within text[], legacy_key bigint, legacy_class integer)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    names text[] COLLATE "C" := coord_within(within, session, legacy_key);
    legacy bigint := coord_legacy(legacy_key, legacy_class);
    implied integer := cardinality(names);
    keys bigint[] := '{}'::bigint[];
    modes text[] := array_fill('intent ' || mode, ARRAY[implied]);
    marks bigint[];
    name text COLLATE "C";
    deadline timestamptz;
    obstacle integer;
BEGIN
    IF pg_is_in_recovery() OR timeout_ms NOT BETWEEN 0 AND 1e12 THEN
        PERFORM coord_deadline(timeout_ms), coord_require_primary('a lock');
    END IF;
    IF ids = '{}' THEN
        RETURN true;
    END IF;

    FOREACH name IN ARRAY names LOOP
        keys := keys || coord_hash(name);
    END LOOP;
    FOREACH name IN ARRAY ids LOOP
        name := scope || ':' || name;
        IF name = ANY (names[:implied]) THEN
            PERFORM coord_refuse_within_itself(name);
        END IF;
        names := names || name;
        keys := keys || coord_hash(name);
        modes := modes || mode;
        IF session THEN
            marks := marks || coord_pair(coord_hash(name),
                                         CASE mode WHEN 'shared' THEN 4 ELSE 3 END);
        END IF;
    END LOOP;

    -- If old code used this very key, an intent on it would only deadlock.
    IF legacy IS NOT NULL AND (legacy_class IS NOT NULL OR legacy <> ALL (keys[implied + 1:])) THEN
        names := concat('dbcoord.legacy:', legacy_class || ',', legacy_key) || names;
        keys := legacy || keys;
        modes := CASE WHEN mode = 'shared' OR EXISTS (
                          SELECT FROM coord_exclusive_keys k
                          WHERE k.legacy_key = coord_lock_ids.legacy_key
                            AND k.legacy_class IS NOT DISTINCT FROM coord_lock_ids.legacy_class)
                      THEN CASE WHEN legacy_class IS NULL THEN 'intent shared'
                           ELSE 'shared pair' END
                      ELSE CASE WHEN legacy_class IS NULL THEN 'exclusive' ELSE 'exclusive pair' END
                 END || modes;
        implied := implied + 1;
    END IF;

    obstacle := coord_attempt(keys, modes, marks);
    IF obstacle = 0 THEN
        RETURN session OR coord_protects('a lock', false, false);
    END IF;

    deadline := coord_deadline(timeout_ms, scope);
    IF NOT raising THEN
        WHILE obstacle <> 0 AND coord_nap(deadline) LOOP
            obstacle := coord_attempt(keys, modes, marks);
        END LOOP;
    ELSIF timeout_ms > 0 OR deadline > clock_timestamp() THEN
        obstacle := coord_attempt(keys, modes, marks, deadline);
    END IF;
    IF raising AND obstacle <> 0 THEN
        PERFORM coord_refuse(
            concat('lock ', CASE WHEN obstacle <= implied
                                 THEN coord_quoted(names[implied + 1]) || ' within ' END,
                   coord_quoted(names[obstacle])),
            timeout_ms, format('Lock %s is %s', coord_quoted(names[obstacle]),
                               coord_holders(keys[obstacle], modes[obstacle])));
    END IF;
    RETURN obstacle = 0 AND (session OR coord_protects('a lock', false, true));
END $$;

CREATE FUNCTION coord_sorted_ids(scope text, ids anyarray) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT id FROM (SELECT DISTINCT coord_id(id) COLLATE "C"
                                 FROM unnest(coord_list('ids', ids, 100000)) id) checked (id)
                 ORDER BY coord_hash(scope || ':' || id))
$$;

CREATE FUNCTION coord_lock_id(
    raising boolean, scope text, id anycompatible, timeout_ms double precision, mode text,
    session boolean, within text[], legacy_key bigint, legacy_class integer)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coord_lock_ids(raising, coord_scope(scope), ARRAY[coord_id(id)], timeout_ms,
                          coord_mode(mode), session, within, legacy_key, legacy_class);
END $$;

-- The commonest call has a short cut: an exclusive transaction lock that is free, with arguments
-- that are plainly right.  It is true or takes nothing.  To save setting search_path, all that
-- it does is in SQL bodies, whose names were resolved when they were created.
CREATE FUNCTION coord_is_plain(name text, colon integer) RETURNS boolean LANGUAGE sql STABLE
RETURN colon BETWEEN 2 AND 16 AND octet_length(name) <= 256
       AND name NOT LIKE 'dbcoord.%' COLLATE "C";

CREATE FUNCTION coord_colon(name text) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN strpos(name COLLATE "C", ':');

CREATE FUNCTION coord_quick_parent(name text, parent bigint, key bigint) RETURNS boolean
LANGUAGE sql RETURN coord_is_plain(name, coord_colon(name)) IS TRUE AND parent <> key
                    AND pg_try_advisory_xact_lock_shared(parent) AND coord_try_flag(parent, 2);

CREATE FUNCTION coord_quick_within(key bigint, within text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    name pg_catalog.text;
    parent bigint;
BEGIN
    FOREACH name IN ARRAY within LOOP
        parent := coord_hash(name);
        IF NOT coord_quick_parent(name, parent, key) THEN
            RAISE SQLSTATE 'DC000';
        END IF;
    END LOOP;
    IF pg_catalog.pg_try_advisory_xact_lock(key) THEN
        RETURN true;
    END IF;
    RAISE SQLSTATE 'DC000';
EXCEPTION WHEN SQLSTATE 'DC000' THEN
    RETURN false;
END $$;

CREATE FUNCTION coord_quick_lock(
    scope text, id text, type regtype, timeout_ms double precision, mode text, session boolean,
    within text[], legacy_key bigint, legacy_class integer)
RETURNS boolean LANGUAGE sql RETURN CASE
    WHEN (type = ANY ('{text,int4,int8,varchar,uuid}'::regtype[]) AND mode = 'exclusive'
          AND NOT session AND legacy_key IS NULL AND legacy_class IS NULL
          AND (timeout_ms IS NULL OR timeout_ms BETWEEN 0 AND 1e12 OR timeout_ms = -1)
          AND coord_colon(scope) = 0 AND coord_is_plain(scope || id, octet_length(scope) + 1)
          AND NOT pg_is_in_recovery()) IS NOT TRUE THEN false
    WHEN within IS NULL THEN pg_try_advisory_xact_lock(coord_hash(scope || ':' || id))
    WHEN array_ndims(within) = 1 AND cardinality(within) <= 8
        THEN coord_quick_within(coord_hash(scope || ':' || id), within) END;

CREATE FUNCTION coord_lock(
    scope text, id anycompatible, timeout_ms double precision DEFAULT NULL,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false, within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    stack pg_catalog.text;
BEGIN
    IF coord_quick_lock(scope, id::pg_catalog.text, pg_catalog.pg_typeof(id), timeout_ms, mode,
                        session, within, legacy_key, legacy_class) THEN
        GET DIAGNOSTICS stack = PG_CONTEXT;
        PERFORM FROM pg_catalog.pg_cursor()
        WHERE creation_time OPERATOR(pg_catalog.=) pg_catalog.now();
        IF NOT FOUND AND coord_is_plain_call(stack) THEN
            RETURN true;
        END IF;
        RETURN coord_protects('a lock', false, false);
    END IF;
    RETURN coord_lock_id(true, scope, id, timeout_ms, mode, session, within, legacy_key,
                         legacy_class);
END $$;

CREATE FUNCTION coord_try_lock(
    scope text, id anycompatible, timeout_ms double precision DEFAULT 0,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false, within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    stack pg_catalog.text;
BEGIN
    IF coord_quick_lock(scope, id::pg_catalog.text, pg_catalog.pg_typeof(id), timeout_ms, mode,
                        session, within, legacy_key, legacy_class) THEN
        GET DIAGNOSTICS stack = PG_CONTEXT;
        PERFORM FROM pg_catalog.pg_cursor()
        WHERE creation_time OPERATOR(pg_catalog.=) pg_catalog.now();
        IF NOT FOUND AND coord_is_plain_call(stack) THEN
            RETURN true;
        END IF;
        RETURN coord_protects('a lock', false, false);
    END IF;
    RETURN coord_lock_id(false, scope, id, timeout_ms, mode, session, within, legacy_key,
                         legacy_class);
END $$;

CREATE FUNCTION coord_lock_many(
    scope text, ids anycompatiblearray, timeout_ms double precision DEFAULT NULL,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false, within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coord_lock_ids(true, coord_scope(scope), coord_sorted_ids(scope, ids), timeout_ms,
                          coord_mode(mode), session, within, legacy_key, legacy_class);
END $$;

CREATE FUNCTION coord_try_lock_many(
    scope text, ids anycompatiblearray, timeout_ms double precision DEFAULT 0,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false, within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coord_lock_ids(false, coord_scope(scope), coord_sorted_ids(scope, ids), timeout_ms,
                          coord_mode(mode), session, within, legacy_key, legacy_class);
END $$;

-- A procedure that commits can have no SET clause, so these use no name that search_path decides.
CREATE PROCEDURE coord_lock_acquire(
    scope text, id anycompatible, timeout_ms double precision DEFAULT NULL,
    mode text DEFAULT 'exclusive', within text[] DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    deadline pg_catalog.timestamptz := coord_deadline(timeout_ms, scope);
BEGIN
    PERFORM coord_refuse_claim();
    LOOP
        COMMIT;
        EXIT WHEN coord_try_lock(scope, id, 0, mode, true, within);
        EXIT WHEN NOT coord_nap(deadline, 0.02) AND coord_lock(scope, id, 0, mode, true, within);
    END LOOP;
    COMMIT; -- the caller's snapshot must be newer than the lock
END $$;

CREATE FUNCTION coord_warn_not_released(what text, key bigint, mode text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RAISE WARNING '% was not released: it is %', what, CASE
        WHEN coord_have(key, mode) THEN 'held by this connection until its transaction ends'
        ELSE replace(coord_holders(key, 'exclusive'), 'no longer held', 'not held by anyone') END;
    RETURN false;
END $$;

CREATE FUNCTION coord_unlock(scope text, id anycompatible, mode text DEFAULT 'exclusive')
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    name text := coord_scope(scope) || ':' || coord_id(id);
    key bigint := coord_hash(name);
BEGIN
    mode := coord_mode(mode);
    RETURN coord_give_up(key, mode, coord_pair(key, CASE mode WHEN 'shared' THEN 4 ELSE 3 END),
                         true)
        OR coord_warn_not_released('lock ' || coord_quoted(name), key, mode);
END $$;

CREATE FUNCTION coord_held(scope text, id anycompatible, mode text DEFAULT 'exclusive')
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    key bigint := coord_key(scope, id);
BEGIN
    RETURN (coord_mode(mode) = 'shared' AND coord_have(coord_pair(key, 1), 'shared pair'))
        OR coord_have(key, 'exclusive');
END $$;

--
-- Semaphores
--

-- The numbers of this connection's session permits, the newest first.
CREATE FUNCTION coord_session_permits(semaphore bigint) RETURNS integer[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT (key & 2047)::integer FROM coord_my_locks(), coord_high(key # semaphore) tag
                 WHERE pair AND tag BETWEEN 8 AND 2047 AND key & -2048 = coord_pair(semaphore, tag)
                 ORDER BY tag DESC)
$$;

CREATE FUNCTION coord_take_permit(
    raising boolean, scope text, id text, permits integer, timeout_ms double precision,
    session boolean, within text[])
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    name text COLLATE "C" := scope || ':' || id;
    semaphore bigint := coord_hash(name);
    names text[] COLLATE "C" := coord_within(within, session) || name;
    keys bigint[] := ARRAY(SELECT coord_hash(n) FROM unnest(names) n);
    modes text[] := array_fill('intent exclusive'::text, ARRAY[cardinality(names)]);
    tag integer := CASE WHEN session THEN 8 + cardinality(coord_session_permits(semaphore)) END;
    deadline timestamptz := coord_deadline(timeout_ms, scope);
    number integer;
    obstacle integer;
BEGIN
    PERFORM coord_permits(permits), coord_require_primary('a permit');
    IF array_position(names, name) < cardinality(names) THEN
        PERFORM coord_refuse_within_itself(name);
    END IF;

    -- The server would grant a connection its own permit again, so look for free ones first.
    LOOP
        obstacle := NULL;
        FOREACH number IN ARRAY ARRAY(
            SELECT n FROM generate_series(1, permits) n WHERE coord_pair(semaphore, 0, n) NOT IN (
                SELECT key FROM coord_advisory_locks() WHERE pair) ORDER BY n)
        LOOP
            obstacle := coord_attempt(
                keys || coord_pair(semaphore, 0, number), modes || 'exclusive pair'::text,
                CASE WHEN session
                     THEN ARRAY[coord_pair(semaphore, 6), coord_pair(semaphore, tag, number)] END);
            IF obstacle = 0 AND (session OR coord_protects('a permit', false, false)) THEN
                RETURN number;
            END IF;
            EXIT WHEN obstacle <= cardinality(keys);
        END LOOP;
        EXIT WHEN NOT coord_nap(deadline, 0.05);
    END LOOP;

    IF raising THEN
        PERFORM coord_refuse('take a permit of ' || coord_quoted(name), timeout_ms, CASE
            WHEN obstacle <= cardinality(keys)
            THEN format('Lock %s is %s', coord_quoted(names[obstacle]),
                        coord_holders(keys[obstacle], modes[obstacle]))
            ELSE 'Every permit is taken, and the first is '
                 || coord_holders(coord_pair(semaphore, 0, 1), 'exclusive pair') END);
    END IF;
    RETURN NULL;
END $$;

CREATE FUNCTION coord_semaphore_acquire(
    scope text, id anycompatible, permits integer, timeout_ms double precision DEFAULT NULL,
    session boolean DEFAULT false, within text[] DEFAULT NULL)
RETURNS integer LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coord_take_permit(true, coord_scope(scope), coord_id(id), permits, timeout_ms, session,
                             within);
END $$;

CREATE FUNCTION coord_try_semaphore_acquire(
    scope text, id anycompatible, permits integer, timeout_ms double precision DEFAULT 0,
    session boolean DEFAULT false, within text[] DEFAULT NULL)
RETURNS integer LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coord_take_permit(false, coord_scope(scope), coord_id(id), permits, timeout_ms, session,
                             within);
END $$;

CREATE PROCEDURE coord_permit_acquire(
    scope text, id anycompatible, permits integer, timeout_ms double precision DEFAULT NULL,
    within text[] DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    deadline pg_catalog.timestamptz := coord_deadline(timeout_ms, scope);
BEGIN
    PERFORM coord_refuse_claim();
    LOOP
        COMMIT;
        EXIT WHEN coord_try_semaphore_acquire(scope, id, permits, 0, true, within) IS NOT NULL;
        EXIT WHEN NOT coord_nap(deadline, 0.05)
              AND coord_semaphore_acquire(scope, id, permits, 0, true, within) IS NOT NULL;
    END LOOP;
END $$;

CREATE FUNCTION coord_release_permit(semaphore bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    numbers integer[] := coord_session_permits(semaphore);
BEGIN
    RETURN numbers <> '{}'
       AND coord_let_go(coord_pair(semaphore, 0, numbers[1]), 'exclusive pair',
                        coord_pair(semaphore, 7 + cardinality(numbers), numbers[1]))
       AND coord_let_go(semaphore, 'intent exclusive', coord_pair(semaphore, 6));
END $$;

CREATE FUNCTION coord_semaphore_held(scope text, id anycompatible) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    semaphore bigint := coord_key(coord_scope(scope), id);
BEGIN
    RETURN EXISTS (SELECT FROM coord_my_locks() WHERE pair AND key & -2048 = semaphore & -2048);
END $$;

CREATE FUNCTION coord_semaphore_release(scope text, id anycompatible) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF coord_release_permit(coord_key(coord_scope(scope), id)) THEN
        RETURN true;
    END IF;
    RAISE WARNING 'no permit of % was released: this connection holds %',
        coord_quoted(scope || ':' || coord_id(id)),
        CASE WHEN coord_semaphore_held(scope, id) THEN 'one until its transaction ends'
             ELSE 'none' END;
    RETURN false;
END $$;

-- pg_locks does not count holds, so each round releases one of every lock.
CREATE FUNCTION coord_unlock_all() RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    released bigint := 0;
    hold record;
BEGIN
    LOOP
        FOR hold IN
            WITH mine AS MATERIALIZED (SELECT * FROM coord_my_locks())
            SELECT key, tag, mode
            FROM mine JOIN (VALUES (3, 'exclusive', false), (4, 'shared', true), (6, NULL, true))
                      AS marks (tag, mode, shared) USING (shared)
            WHERE NOT pair AND (coord_pair(key, tag) IN (SELECT key FROM mine WHERE pair)) IS TRUE
        LOOP
            released := released + CASE hold.tag
                WHEN 6 THEN coord_release_permit(hold.key)
                            OR coord_let_go(hold.key, 'intent exclusive', coord_pair(hold.key, 6))
                ELSE coord_give_up(hold.key, hold.mode, coord_pair(hold.key, hold.tag), true)
                END::integer;
        END LOOP;
        EXIT WHEN NOT FOUND;
    END LOOP;
    RETURN released;
END $$;
