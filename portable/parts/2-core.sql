--
-- Taking locks
--
-- SQL has only shared and exclusive advisory locks.  So a name has its key and two flags:
--
--   exclusive          the key exclusively
--   intent shared      the key shared
--   shared             the key and flag 1 shared, at a moment when nobody has flag 2
--   intent exclusive   the key and flag 2 shared, at a moment when nobody has flag 1
--
-- Flags, permits and marks are locks on pairs of integers, which are kept here as one bigint.
-- Their modes are "exclusive pair" and "shared pair".
--
-- Every lock is first taken for the transaction, in a block whose rollback releases it.  The
-- error DC000 is only ever raised to roll a block back.  A session lock is a copy of such a
-- lock, and has a mark: a shared lock that tells it from a stock one, and survives a rollback.
--

-- Tags: 0 a permit; 1 and 2 the flags; 3 to 6 the marks of an exclusive lock, a shared one, a
-- guard and a permit's intent; and from 8 those of permits, in the order of their taking.
CREATE FUNCTION coord_pair(key bigint, tag integer, number integer = 0) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN ((key & -2048) # (tag::bigint << 32)) | number;

CREATE FUNCTION coord_high(pair bigint) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN (pair >> 32)::integer;

CREATE FUNCTION coord_low(pair bigint) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN pair::bit(32)::integer;

-- This database's advisory locks.  A prepared transaction has pid 0.
CREATE FUNCTION coord_advisory_locks()
RETURNS TABLE (pid integer, key bigint, pair boolean, shared boolean, granted boolean,
               waitstart timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT COALESCE(pid, 0), (classid::bigint << 32) | objid::bigint, objsubid = 2,
           mode = 'ShareLock', granted, waitstart
    FROM pg_locks
    WHERE locktype = 'advisory'
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

CREATE FUNCTION coord_my_locks() RETURNS TABLE (key bigint, pair boolean, shared boolean)
LANGUAGE sql STABLE AS $$
    SELECT key, pair, shared FROM coord_advisory_locks() WHERE pid = pg_backend_pid()
$$;

CREATE FUNCTION coord_have(wanted bigint, mode text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM coord_my_locks() WHERE key = wanted
                   AND pair = (mode LIKE '%pair') AND shared = (mode LIKE '%shared%'));
END $$;

-- Wait in the server's queue.  At the deadline it raises 55P03.
CREATE FUNCTION coord_queue(key bigint, mode text, deadline timestamptz) RETURNS void
LANGUAGE plpgsql SET lock_timeout = 0 AS $$
BEGIN
    PERFORM coord_limit_wait(deadline);
    PERFORM CASE mode
        WHEN 'exclusive' THEN pg_advisory_xact_lock(key)
        WHEN 'exclusive pair' THEN pg_advisory_xact_lock(coord_high(key), coord_low(key))
        WHEN 'shared pair' THEN pg_advisory_xact_lock_shared(coord_high(key), coord_low(key))
        ELSE pg_advisory_xact_lock_shared(key) END;
END $$;

-- Take one flag, and see that nobody has the other.  If this is false, roll back.  The server
-- serves no cancel within one expression, so the session lock cannot stay.
CREATE FUNCTION coord_try_flag(key bigint, tag integer) RETURNS boolean LANGUAGE sql
RETURN pg_try_advisory_xact_lock_shared(coord_high(key) # tag, coord_low(key) & -2048)
   AND pg_try_advisory_lock(coord_high(key) # (3 - tag), coord_low(key) & -2048)
   AND pg_advisory_unlock(coord_high(key) # (3 - tag), coord_low(key) & -2048);

-- With no deadline it does not queue.
CREATE FUNCTION coord_take_flag(key bigint, tag integer, deadline timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    own bigint := coord_pair(key, tag);
    other bigint := coord_pair(key, 3 - tag);
    carried boolean := false;
BEGIN
    FOR attempt IN 1..100 LOOP
        BEGIN
            IF coord_try_flag(key, tag) THEN
                RETURN true;
            END IF;
            RAISE SQLSTATE 'DC000';
        EXCEPTION WHEN SQLSTATE 'DC000' THEN
        END;

        IF coord_have(own, 'shared pair') THEN
            RETURN pg_try_advisory_xact_lock_shared(coord_high(own), coord_low(own));
        END IF;

        -- Another who was only looking, as we were, is no reason to fail.
        EXIT WHEN deadline IS NOT NULL OR EXISTS (
            SELECT FROM coord_advisory_locks() l WHERE l.pair AND l.pid <> pg_backend_pid()
            AND CASE WHEN l.granted THEN l.key = other AND l.shared ELSE l.key = own END);
        PERFORM pg_sleep(0.001);
    END LOOP;
    IF deadline IS NULL THEN
        RETURN false;
    END IF;

    -- Both sides queue for flag 1 first, so they take turns and cannot deadlock.  Only a
    -- rollback releases the other flag, so flag 2 is carried across it as a session lock.
    IF tag = 1 THEN
        PERFORM coord_queue(own, 'shared pair', deadline);
    END IF;
    BEGIN
        PERFORM coord_queue(other, 'exclusive pair', deadline);
        carried := tag = 2 AND pg_try_advisory_lock_shared(coord_high(own), coord_low(own));
        RAISE SQLSTATE 'DC000';
    EXCEPTION WHEN SQLSTATE 'DC000' THEN
    END;
    carried := carried AND NOT (pg_try_advisory_xact_lock_shared(coord_high(own), coord_low(own))
                                AND pg_advisory_unlock_shared(coord_high(own), coord_low(own)));
    RETURN coord_have(own, 'shared pair');
EXCEPTION WHEN query_canceled OR others THEN
    carried := carried AND pg_advisory_unlock_shared(coord_high(own), coord_low(own));
    RAISE;
END $$;

CREATE FUNCTION coord_take(key bigint, mode text, deadline timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF deadline IS NOT NULL THEN
        PERFORM coord_queue(key, mode, deadline);
    ELSIF NOT (CASE mode
        WHEN 'exclusive' THEN pg_try_advisory_xact_lock(key)
        WHEN 'exclusive pair' THEN pg_try_advisory_xact_lock(coord_high(key), coord_low(key))
        WHEN 'shared pair' THEN pg_try_advisory_xact_lock_shared(coord_high(key), coord_low(key))
        ELSE pg_try_advisory_xact_lock_shared(key) END) THEN
        RETURN false;
    END IF;
    RETURN CASE mode WHEN 'shared' THEN coord_take_flag(key, 1, deadline)
                     WHEN 'intent exclusive' THEN coord_take_flag(key, 2, deadline) ELSE true END;
END $$;

-- Copy a lock that we have to the session, and release that copy.  Each is one expression, which
-- no cancel can split.  Only the mark is new to the lock table and may fail, so it comes first.
CREATE FUNCTION coord_keep(key bigint, mode text, mark bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    flag bigint := coord_pair(key, CASE mode WHEN 'shared' THEN 1 ELSE 2 END);
BEGIN
    RETURN pg_try_advisory_lock_shared(coord_high(mark), coord_low(mark)) AND CASE mode
        WHEN 'exclusive' THEN pg_try_advisory_lock(key)
        WHEN 'exclusive pair' THEN pg_try_advisory_lock(coord_high(key), coord_low(key))
        ELSE pg_try_advisory_lock_shared(key)
             AND pg_try_advisory_lock_shared(coord_high(flag), coord_low(flag)) END;
END $$;

-- False if there is no such mark.  The server's warning of that would only confuse.
CREATE FUNCTION coord_let_go(key bigint, mode text, mark bigint) RETURNS boolean
LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
    flag bigint := coord_pair(key, CASE mode WHEN 'shared' THEN 1 ELSE 2 END);
BEGIN
    RETURN pg_advisory_unlock_shared(coord_high(mark), coord_low(mark)) AND CASE mode
        WHEN 'exclusive' THEN pg_advisory_unlock(key)
        WHEN 'exclusive pair' THEN pg_advisory_unlock(coord_high(key), coord_low(key))
        ELSE pg_advisory_unlock_shared(coord_high(flag), coord_low(flag))
             AND pg_advisory_unlock_shared(key) END;
END $$;

-- coord_let_go at a user's request.  If the transaction has written, it keeps an exclusive lock
-- to its end, so that the next holder sees those writes.  "kept" ends in ! once there are too many.
CREATE FUNCTION coord_give_up(key bigint, mode text, mark bigint, limited boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    kept text := COALESCE(current_setting('dbcoord_portable.kept', true), '');
    most integer := current_setting('max_locks_per_transaction')::integer;
BEGIN
    IF mode = 'shared' OR pg_current_xact_id_if_assigned() IS NULL OR (limited AND kept LIKE '%!')
       OR strpos(kept, format('<%s>', key)) > 0 OR NOT coord_have(mark, 'shared pair') THEN
        RETURN coord_let_go(key, mode, mark);
    ELSIF limited AND cardinality(string_to_array(kept, '>')) > most THEN
        RAISE WARNING 'further locks are released before this transaction commits'
        USING DETAIL = format('It already keeps %s that it has unlocked. '
                              'The next holders of any more may miss its writes.', most),
              HINT = 'Commit before you unlock, or raise max_locks_per_transaction.';
        PERFORM set_config('dbcoord_portable.kept', kept || '!', true);
        RETURN coord_let_go(key, mode, mark);
    END IF;

    BEGIN
        PERFORM set_config('dbcoord_portable.kept', format('<%s>%s', key, kept), true);
        IF coord_take(key, mode, NULL) AND coord_let_go(key, mode, mark)
           AND coord_have(mark, 'shared pair') THEN
            RAISE SQLSTATE 'DC000'; -- it was taken more than once
        END IF;
    EXCEPTION WHEN SQLSTATE 'DC000' THEN
    END;
    RETURN true;
END $$;

-- Take all of these locks and return 0, or take none and return the place of the one in the way.
-- With marks they are session locks.  With a deadline it queues, and its caller must raise.
CREATE FUNCTION coord_attempt(keys bigint[], modes text[], marks bigint[] = NULL,
                              deadline timestamptz = NULL)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    obstacle integer := 0;
    kept integer := 0;
BEGIN
    BEGIN
        FOR i IN 1..cardinality(keys) LOOP
            obstacle := i;
            IF NOT coord_take(keys[i], modes[i], deadline) THEN
                RAISE SQLSTATE 'DC000';
            END IF;
        END LOOP;
        IF marks IS NULL THEN
            RETURN 0;
        END IF;

        -- Only a permit begins with an intent.
        IF modes[1] <> 'intent exclusive' THEN
            PERFORM coord_protects('a session lock', true, false);
        END IF;
        FOR i IN 1..cardinality(keys) LOOP
            kept := kept + coord_keep(keys[i], modes[i], marks[i])::integer;
        END LOOP;
        obstacle := 0;
        RAISE SQLSTATE 'DC000';
    EXCEPTION WHEN SQLSTATE 'DC000' THEN
        RETURN obstacle;
    END;
EXCEPTION WHEN query_canceled OR others THEN
    FOR i IN 1..kept LOOP
        PERFORM coord_let_go(keys[i], modes[i], marks[i]);
    END LOOP;
    IF SQLSTATE <> '55P03' OR deadline IS NULL THEN
        RAISE;
    END IF;
    RETURN GREATEST(obstacle, 1);
END $$;

-- A phrase such as: held by process 42 (application "api")
CREATE FUNCTION coord_holders(wanted bigint, mode text) RETURNS text LANGUAGE sql AS $$
    SELECT COALESCE((
        SELECT concat(CASE WHEN bool_or(granted) THEN 'held by ' ELSE 'promised first to ' END,
                      CASE pid WHEN 0 THEN 'a prepared transaction' ELSE 'process ' || pid END,
                      ' (application "' || NULLIF(min(application_name), '') || '")',
                      ', and by ' || NULLIF(GREATEST(
                          sum(bool_or(granted)::integer) OVER () - 1, 0), 0) || ' more')
        FROM coord_advisory_locks() LEFT JOIN pg_stat_activity USING (pid)
        WHERE pid <> pg_backend_pid()
          AND ((key = wanted AND pair = (mode LIKE '%pair')
                AND (NOT shared OR mode LIKE 'exclusive%'))
               OR (pair AND shared AND key = CASE mode
                       WHEN 'shared' THEN coord_pair(wanted, 2)
                       WHEN 'intent exclusive' THEN coord_pair(wanted, 1) END))
        GROUP BY pid ORDER BY bool_or(granted) DESC, min(waitstart) LIMIT 1), 'no longer held')
$$;

CREATE FUNCTION coord_refuse(action text, timeout_ms double precision, detail text,
                             reason text = 'coord_lock_timeout')
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE lock_not_available USING CONSTRAINT = reason, DETAIL = detail || '.',
        MESSAGE = format('could not %s%s', action, CASE
            WHEN timeout_ms = 0 THEN ' without waiting'
            WHEN timeout_ms > 0
                THEN format(': timed out after %s ms', round(timeout_ms::numeric, 1))
            ELSE ': timed out' END),
        HINT = 'Nothing was taken; try again.';
END $$;
