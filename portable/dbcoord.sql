-- dbcoord's portable edition, for servers that take no C extensions: see docs/portable.md.
-- Run it as the database's owner.  It installs in the current schema, and may be run again.
--
-- tools/assemble.py makes this file from portable/parts and the extension's scripts.
--
-- It is one statement, so that it is atomic from any client.  Our own names are written with
-- their schema.  The functions that users call set search_path, for their helpers too.

DO $install$
DECLARE
    version CONSTANT pg_catalog.text := '1.2';
    schema CONSTANT pg_catalog.text := pg_catalog.quote_ident(pg_catalog.current_schema());
    callers_path CONSTANT pg_catalog.text := pg_catalog.current_setting('search_path');
    callers_timeout CONSTANT pg_catalog.text := pg_catalog.current_setting('lock_timeout');
    began CONSTANT pg_catalog.timestamptz := pg_catalog.clock_timestamp();
    installed pg_catalog.text := '0';
    missing pg_catalog.text[];
    opened record;
    script CONSTANT pg_catalog.text := $script$

--
-- Arguments and keys
--

CREATE OR REPLACE FUNCTION @schema@.coord_required(what text, value anyelement) RETURNS anyelement
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
BEGIN
    IF value IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = what || ' must not be null';
    END IF;
    RETURN value;
END $$;

-- Some encodings have two spellings for one character.  UTF-8 gives them one.
CREATE OR REPLACE FUNCTION @schema@.coord_word(what text, value text, shortest integer = 1, longest integer = 1024)
RETURNS text LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
DECLARE
    utf8 bytea := convert_to(@schema@.coord_required(what, value), 'UTF8');
BEGIN
    IF length(utf8) < shortest THEN
        RAISE invalid_parameter_value USING MESSAGE = what || ' must not be empty';
    ELSIF length(utf8) > longest THEN
        RAISE program_limit_exceeded USING MESSAGE = what || ' is too long',
            DETAIL = format('It has %s bytes in UTF-8, and the limit is %s.',
                            length(utf8), longest);
    END IF;
    RETURN convert_from(utf8, 'UTF8');
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_scope(scope text, may_be_ours boolean = false) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE AS $$
DECLARE
    checked text COLLATE "C" := @schema@.coord_word('scope', scope, 1, 63);
BEGIN
    IF strpos(checked, ':') > 0 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'scope must not contain a colon';
    ELSIF starts_with(checked, 'dbcoord.') AND NOT may_be_ours THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'scopes that begin with "dbcoord." are reserved';
    END IF;
    RETURN checked;
END $$;

-- format() goes by the type's output function, which no user's cast can replace.
CREATE OR REPLACE FUNCTION @schema@.coord_id(id anyelement) RETURNS text
LANGUAGE plpgsql STABLE PARALLEL SAFE SET bytea_output = hex SET datestyle = iso AS $$
DECLARE
    base regtype := pg_typeof(id);
    kind "char";
    spelling text COLLATE "C" := format('%s', @schema@.coord_required('id', id));
BEGIN
    WHILE base <> ALL (
        '{text,int4,int8,varchar,uuid,int2,numeric,bpchar,name,bytea,date}'::regtype[])
    LOOP
        SELECT typtype, typbasetype INTO kind, base FROM pg_type WHERE oid = base;
        EXIT WHEN kind = 'e';
        IF kind <> 'd' THEN
            RAISE datatype_mismatch USING MESSAGE = 'an id cannot be of type ' || pg_typeof(id),
                HINT = 'Use text, an integer, a uuid, bytea, a date or an enum.';
        END IF;
    END LOOP;

    IF base = 'bpchar'::regtype THEN
        spelling := rtrim(spelling);
    ELSIF base = 'numeric'::regtype THEN
        spelling := trim_scale(spelling::numeric)::text;
        IF spelling !~ '^-?[0-9]+$' THEN
            RAISE invalid_parameter_value USING MESSAGE = 'a numeric id must be a whole number';
        END IF;
    END IF;
    RETURN @schema@.coord_word('id', spelling, 0);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_mode(mode text) RETURNS text LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE AS $$
BEGIN
    IF lower(@schema@.coord_required('mode', mode) COLLATE "C") NOT IN ('exclusive', 'shared') THEN
        RAISE invalid_parameter_value USING MESSAGE = 'mode must be "exclusive" or "shared"';
    END IF;
    RETURN lower(mode COLLATE "C");
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_list(what text, list anyarray, longest integer) RETURNS anyarray
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF array_ndims(@schema@.coord_required(what, list)) > 1 THEN
        RAISE invalid_parameter_value USING MESSAGE = what || ' must be a one-dimensional array';
    ELSIF cardinality(list) > longest THEN
        RAISE program_limit_exceeded USING MESSAGE = what || ' has too many elements',
            DETAIL = format('It has %s, and the limit is %s.', cardinality(list), longest);
    END IF;
    RETURN list;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_permits(permits integer) RETURNS integer LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF @schema@.coord_required('permits', permits) NOT BETWEEN 1 AND 1024 THEN
        RAISE USING ERRCODE = CASE WHEN permits < 1 THEN '22023' ELSE '54000' END,
            MESSAGE = 'permits must be between 1 and 1024';
    END IF;
    RETURN permits;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_hash(name text) RETURNS bigint LANGUAGE sql STABLE PARALLEL SAFE
RETURN ('x' || encode(substr(sha256(convert_to(name, 'UTF8')), 1, 8), 'hex'))::bit(64)::bigint;

CREATE OR REPLACE FUNCTION @schema@.coord_key(scope text, id anycompatible) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN @schema@.coord_hash(@schema@.coord_scope(scope, true) || ':' || @schema@.coord_id(id));
END $$;

-- For messages: escaped, so that a name cannot forge a line of the log.
CREATE OR REPLACE FUNCTION @schema@.coord_quoted(name text) RETURNS text LANGUAGE sql STABLE
RETURN to_json(left(name, 70))::text;

--
-- Time
--

CREATE TABLE IF NOT EXISTS @schema@.coord_policy (
    scope       text COLLATE "C" PRIMARY KEY
                CHECK (pg_catalog.octet_length(scope) BETWEEN 1 AND 63
                       AND pg_catalog.strpos(scope, ':') = 0
                       AND NOT pg_catalog.starts_with(scope, 'dbcoord.')),
    timeout_ms  double precision
                CHECK (timeout_ms = '-1' OR timeout_ms BETWEEN '0' AND '1e12'),
    max_waiters integer CHECK (max_waiters >= 0),
    max_hold_ms double precision
                CHECK (max_hold_ms > '0' AND max_hold_ms <= '1e12'),
    log_hold_ms double precision CHECK (log_hold_ms BETWEEN '0' AND '1e12')
);

-- When a wait that begins now is to end.  A NULL timeout is the scope's policy, or the default.
CREATE OR REPLACE FUNCTION @schema@.coord_deadline(timeout_ms double precision, scope text = NULL)
RETURNS timestamptz LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    ms double precision := timeout_ms;
BEGIN
    IF ms IS NULL THEN
        SELECT COALESCE(p.timeout_ms, CASE WHEN setting ~ '[a-z]'
                                           THEN date_part('epoch', setting::interval) * 1000
                                           ELSE setting::double precision END, 10000)
        INTO ms
        FROM NULLIF(current_setting('dbcoord.default_timeout', true), '') AS setting
        LEFT JOIN @schema@.coord_policy p ON p.scope = coord_deadline.scope COLLATE "C";
    END IF;
    IF ms = 'NaN' OR (ms < 0 AND ms <> -1) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'timeout_ms must be 0 or more, or -1 for no limit';
    END IF;
    RETURN CASE WHEN ms = -1 OR ms > 1e12 THEN 'infinity'
                ELSE clock_timestamp() + ms * interval '1 ms' END;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_seconds_left(deadline timestamptz) RETURNS double precision LANGUAGE sql
RETURN date_part('epoch', deadline) - date_part('epoch', clock_timestamp());

-- Have lock_timeout end a wait at the deadline.  The caller's SET clause undoes this.
CREATE OR REPLACE FUNCTION @schema@.coord_limit_wait(deadline timestamptz) RETURNS text LANGUAGE sql
RETURN set_config('lock_timeout', CASE WHEN NOT isfinite(deadline) THEN 0
    ELSE LEAST(GREATEST(ceil(@schema@.coord_seconds_left(deadline) * 1000), 1), 2147483647)::integer
    END::text, true);

-- Sleep between two attempts, or return false if there is no time left.  The try forms wait
-- only in this way, since catching a lock_timeout can swallow a cancel that comes with it.
CREATE OR REPLACE FUNCTION @schema@.coord_nap(deadline timestamptz, seconds double precision = 0.01)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF clock_timestamp() >= deadline THEN
        RETURN false;
    END IF;
    PERFORM pg_sleep(LEAST(@schema@.coord_seconds_left(deadline), seconds));
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_require_primary(what text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF pg_is_in_recovery() THEN
        RAISE read_only_sql_transaction USING MESSAGE = format('cannot take %s on a standby', what),
            DETAIL = 'It would exclude nobody on the primary.', HINT = 'Connect to the primary.';
    END IF;
END $$;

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
CREATE OR REPLACE FUNCTION @schema@.coord_pair(key bigint, tag integer, number integer = 0) RETURNS bigint
LANGUAGE sql IMMUTABLE RETURN ((key & -2048) # (tag::bigint << 32)) | number;

CREATE OR REPLACE FUNCTION @schema@.coord_high(pair bigint) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN (pair >> 32)::integer;

CREATE OR REPLACE FUNCTION @schema@.coord_low(pair bigint) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN pair::bit(32)::integer;

-- This database's advisory locks.  A prepared transaction has pid 0.
CREATE OR REPLACE FUNCTION @schema@.coord_advisory_locks()
RETURNS TABLE (pid integer, key bigint, pair boolean, shared boolean, granted boolean,
               waitstart timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT COALESCE(pid, 0), (classid::bigint << 32) | objid::bigint, objsubid = 2,
           mode = 'ShareLock', granted, waitstart
    FROM pg_locks
    WHERE locktype = 'advisory'
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

CREATE OR REPLACE FUNCTION @schema@.coord_my_locks() RETURNS TABLE (key bigint, pair boolean, shared boolean)
LANGUAGE sql STABLE AS $$
    SELECT key, pair, shared FROM @schema@.coord_advisory_locks() WHERE pid = pg_backend_pid()
$$;

CREATE OR REPLACE FUNCTION @schema@.coord_have(wanted bigint, mode text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM @schema@.coord_my_locks() WHERE key = wanted
                   AND pair = (mode LIKE '%pair') AND shared = (mode LIKE '%shared%'));
END $$;

-- Wait in the server's queue.  At the deadline it raises 55P03.
CREATE OR REPLACE FUNCTION @schema@.coord_queue(key bigint, mode text, deadline timestamptz) RETURNS void
LANGUAGE plpgsql SET lock_timeout = 0 AS $$
BEGIN
    PERFORM @schema@.coord_limit_wait(deadline);
    PERFORM CASE mode
        WHEN 'exclusive' THEN pg_advisory_xact_lock(key)
        WHEN 'exclusive pair' THEN pg_advisory_xact_lock(@schema@.coord_high(key), @schema@.coord_low(key))
        WHEN 'shared pair' THEN pg_advisory_xact_lock_shared(@schema@.coord_high(key), @schema@.coord_low(key))
        ELSE pg_advisory_xact_lock_shared(key) END;
END $$;

-- Take one flag, and see that nobody has the other.  If this is false, roll back.  The server
-- serves no cancel within one expression, so the session lock cannot stay.
CREATE OR REPLACE FUNCTION @schema@.coord_try_flag(key bigint, tag integer) RETURNS boolean LANGUAGE sql
RETURN pg_try_advisory_xact_lock_shared(@schema@.coord_high(key) # tag, @schema@.coord_low(key) & -2048)
   AND pg_try_advisory_lock(@schema@.coord_high(key) # (3 - tag), @schema@.coord_low(key) & -2048)
   AND pg_advisory_unlock(@schema@.coord_high(key) # (3 - tag), @schema@.coord_low(key) & -2048);

-- With no deadline it does not queue.
CREATE OR REPLACE FUNCTION @schema@.coord_take_flag(key bigint, tag integer, deadline timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    own bigint := @schema@.coord_pair(key, tag);
    other bigint := @schema@.coord_pair(key, 3 - tag);
    carried boolean := false;
BEGIN
    FOR attempt IN 1..100 LOOP
        BEGIN
            IF @schema@.coord_try_flag(key, tag) THEN
                RETURN true;
            END IF;
            RAISE SQLSTATE 'DC000';
        EXCEPTION WHEN SQLSTATE 'DC000' THEN
        END;

        IF @schema@.coord_have(own, 'shared pair') THEN
            RETURN pg_try_advisory_xact_lock_shared(@schema@.coord_high(own), @schema@.coord_low(own));
        END IF;

        -- Another who was only looking, as we were, is no reason to fail.
        EXIT WHEN deadline IS NOT NULL OR EXISTS (
            SELECT FROM @schema@.coord_advisory_locks() l WHERE l.pair AND l.pid <> pg_backend_pid()
            AND CASE WHEN l.granted THEN l.key = other AND l.shared ELSE l.key = own END);
        PERFORM pg_sleep(0.001);
    END LOOP;
    IF deadline IS NULL THEN
        RETURN false;
    END IF;

    -- Both sides queue for flag 1 first, so they take turns and cannot deadlock.  Only a
    -- rollback releases the other flag, so flag 2 is carried across it as a session lock.
    IF tag = 1 THEN
        PERFORM @schema@.coord_queue(own, 'shared pair', deadline);
    END IF;
    BEGIN
        PERFORM @schema@.coord_queue(other, 'exclusive pair', deadline);
        carried := tag = 2 AND pg_try_advisory_lock_shared(@schema@.coord_high(own), @schema@.coord_low(own));
        RAISE SQLSTATE 'DC000';
    EXCEPTION WHEN SQLSTATE 'DC000' THEN
    END;
    carried := carried AND NOT (pg_try_advisory_xact_lock_shared(@schema@.coord_high(own), @schema@.coord_low(own))
                                AND pg_advisory_unlock_shared(@schema@.coord_high(own), @schema@.coord_low(own)));
    RETURN @schema@.coord_have(own, 'shared pair');
EXCEPTION WHEN query_canceled OR others THEN
    carried := carried AND pg_advisory_unlock_shared(@schema@.coord_high(own), @schema@.coord_low(own));
    RAISE;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_take(key bigint, mode text, deadline timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF deadline IS NOT NULL THEN
        PERFORM @schema@.coord_queue(key, mode, deadline);
    ELSIF NOT (CASE mode
        WHEN 'exclusive' THEN pg_try_advisory_xact_lock(key)
        WHEN 'exclusive pair' THEN pg_try_advisory_xact_lock(@schema@.coord_high(key), @schema@.coord_low(key))
        WHEN 'shared pair' THEN pg_try_advisory_xact_lock_shared(@schema@.coord_high(key), @schema@.coord_low(key))
        ELSE pg_try_advisory_xact_lock_shared(key) END) THEN
        RETURN false;
    END IF;
    RETURN CASE mode WHEN 'shared' THEN @schema@.coord_take_flag(key, 1, deadline)
                     WHEN 'intent exclusive' THEN @schema@.coord_take_flag(key, 2, deadline) ELSE true END;
END $$;

-- Copy a lock that we have to the session, and release that copy.  Each is one expression, which
-- no cancel can split.  Only the mark is new to the lock table and may fail, so it comes first.
CREATE OR REPLACE FUNCTION @schema@.coord_keep(key bigint, mode text, mark bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    flag bigint := @schema@.coord_pair(key, CASE mode WHEN 'shared' THEN 1 ELSE 2 END);
BEGIN
    RETURN pg_try_advisory_lock_shared(@schema@.coord_high(mark), @schema@.coord_low(mark)) AND CASE mode
        WHEN 'exclusive' THEN pg_try_advisory_lock(key)
        WHEN 'exclusive pair' THEN pg_try_advisory_lock(@schema@.coord_high(key), @schema@.coord_low(key))
        ELSE pg_try_advisory_lock_shared(key)
             AND pg_try_advisory_lock_shared(@schema@.coord_high(flag), @schema@.coord_low(flag)) END;
END $$;

-- False if there is no such mark.  The server's warning of that would only confuse.
CREATE OR REPLACE FUNCTION @schema@.coord_let_go(key bigint, mode text, mark bigint) RETURNS boolean
LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
    flag bigint := @schema@.coord_pair(key, CASE mode WHEN 'shared' THEN 1 ELSE 2 END);
BEGIN
    RETURN pg_advisory_unlock_shared(@schema@.coord_high(mark), @schema@.coord_low(mark)) AND CASE mode
        WHEN 'exclusive' THEN pg_advisory_unlock(key)
        WHEN 'exclusive pair' THEN pg_advisory_unlock(@schema@.coord_high(key), @schema@.coord_low(key))
        ELSE pg_advisory_unlock_shared(@schema@.coord_high(flag), @schema@.coord_low(flag))
             AND pg_advisory_unlock_shared(key) END;
END $$;

-- coord_let_go at a user's request.  If the transaction has written, it keeps an exclusive lock
-- to its end, so that the next holder sees those writes.  "kept" ends in ! once there are too many.
CREATE OR REPLACE FUNCTION @schema@.coord_give_up(key bigint, mode text, mark bigint, limited boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    kept text := COALESCE(current_setting('dbcoord_portable.kept', true), '');
    most integer := current_setting('max_locks_per_transaction')::integer;
BEGIN
    IF mode = 'shared' OR pg_current_xact_id_if_assigned() IS NULL OR (limited AND kept LIKE '%!')
       OR strpos(kept, format('<%s>', key)) > 0 OR NOT @schema@.coord_have(mark, 'shared pair') THEN
        RETURN @schema@.coord_let_go(key, mode, mark);
    ELSIF limited AND cardinality(string_to_array(kept, '>')) > most THEN
        RAISE WARNING 'further locks are released before this transaction commits'
        USING DETAIL = format('It already keeps %s that it has unlocked. '
                              'The next holders of any more may miss its writes.', most),
              HINT = 'Commit before you unlock, or raise max_locks_per_transaction.';
        PERFORM set_config('dbcoord_portable.kept', kept || '!', true);
        RETURN @schema@.coord_let_go(key, mode, mark);
    END IF;

    BEGIN
        PERFORM set_config('dbcoord_portable.kept', format('<%s>%s', key, kept), true);
        IF @schema@.coord_take(key, mode, NULL) AND @schema@.coord_let_go(key, mode, mark)
           AND @schema@.coord_have(mark, 'shared pair') THEN
            RAISE SQLSTATE 'DC000'; -- it was taken more than once
        END IF;
    EXCEPTION WHEN SQLSTATE 'DC000' THEN
    END;
    RETURN true;
END $$;

-- Take all of these locks and return 0, or take none and return the place of the one in the way.
-- With marks they are session locks.  With a deadline it queues, and its caller must raise.
CREATE OR REPLACE FUNCTION @schema@.coord_attempt(keys bigint[], modes text[], marks bigint[] = NULL,
                              deadline timestamptz = NULL)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    obstacle integer := 0;
    kept integer := 0;
BEGIN
    BEGIN
        FOR i IN 1..cardinality(keys) LOOP
            obstacle := i;
            IF NOT @schema@.coord_take(keys[i], modes[i], deadline) THEN
                RAISE SQLSTATE 'DC000';
            END IF;
        END LOOP;
        IF marks IS NULL THEN
            RETURN 0;
        END IF;

        -- Only a permit begins with an intent.
        IF modes[1] <> 'intent exclusive' THEN
            PERFORM @schema@.coord_protects('a session lock', true, false);
        END IF;
        FOR i IN 1..cardinality(keys) LOOP
            kept := kept + @schema@.coord_keep(keys[i], modes[i], marks[i])::integer;
        END LOOP;
        obstacle := 0;
        RAISE SQLSTATE 'DC000';
    EXCEPTION WHEN SQLSTATE 'DC000' THEN
        RETURN obstacle;
    END;
EXCEPTION WHEN query_canceled OR others THEN
    FOR i IN 1..kept LOOP
        PERFORM @schema@.coord_let_go(keys[i], modes[i], marks[i]);
    END LOOP;
    IF SQLSTATE <> '55P03' OR deadline IS NULL THEN
        RAISE;
    END IF;
    RETURN GREATEST(obstacle, 1);
END $$;

-- A phrase such as: held by process 42 (application "api")
CREATE OR REPLACE FUNCTION @schema@.coord_holders(wanted bigint, mode text) RETURNS text LANGUAGE sql AS $$
    SELECT COALESCE((
        SELECT concat(CASE WHEN bool_or(granted) THEN 'held by ' ELSE 'promised first to ' END,
                      CASE pid WHEN 0 THEN 'a prepared transaction' ELSE 'process ' || pid END,
                      ' (application "' || NULLIF(min(application_name), '') || '")',
                      ', and by ' || NULLIF(GREATEST(
                          sum(bool_or(granted)::integer) OVER () - 1, 0), 0) || ' more')
        FROM @schema@.coord_advisory_locks() LEFT JOIN pg_stat_activity USING (pid)
        WHERE pid <> pg_backend_pid()
          AND ((key = wanted AND pair = (mode LIKE '%pair')
                AND (NOT shared OR mode LIKE 'exclusive%'))
               OR (pair AND shared AND key = CASE mode
                       WHEN 'shared' THEN @schema@.coord_pair(wanted, 2)
                       WHEN 'intent exclusive' THEN @schema@.coord_pair(wanted, 1) END))
        GROUP BY pid ORDER BY bool_or(granted) DESC, min(waitstart) LIMIT 1), 'no longer held')
$$;

CREATE OR REPLACE FUNCTION @schema@.coord_refuse(action text, timeout_ms double precision, detail text,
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

--
-- Refusing a lock that would protect nothing
--
-- SQL cannot see its caller's plan, so we go by the statement's text.  Nor can it see a
-- transaction block, only whether the transaction began with this very message.
--

-- A statement without its comments and strings.  For an EXECUTE, that which was prepared.
CREATE OR REPLACE FUNCTION @schema@.coord_code(statement text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    noise CONSTANT text :=
        '--[^\n]*|/\*([^*]|\*+[^*/])*\*+/|\m[eE]''([^''\\]|\\.|'''')*''|''[^'']*'''
        '|\$\$([^$]|\$[^$])*\$\$';
    code text COLLATE "C" := regexp_replace(statement COLLATE "C", noise, ' ', 'g');
    prepared text := substring(code FROM '(?i)^\s*execute\s+"?(\w+)');
BEGIN
    IF prepared IS NOT NULL THEN
        SELECT regexp_replace(p.statement COLLATE "C", noise, ' ', 'g') || rtrim(code, E'; \n')
        INTO code FROM pg_prepared_statements p WHERE name IN (prepared, lower(prepared));
    END IF;
    RETURN code;
END $$;

-- The names that a pattern's one group finds in such code.
CREATE OR REPLACE FUNCTION @schema@.coord_names_in(code text, pattern text) RETURNS name[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN hit[1] LIKE '"%' THEN btrim(hit[1], '"') ELSE lower(hit[1]) END::name
        FROM regexp_matches(
            code COLLATE "C", replace(pattern, 'NAME', '(?:"[^"]+"|(?:[\w$]|[^\x01-\x7f])+)'),
            'gi') hit);
END $$;

-- The frames of the call stack that are not ours: none if the client's statement has called us.
CREATE OR REPLACE FUNCTION @schema@.coord_callers(stack text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN regexp_replace(stack COLLATE "C", '^.*PL/pgSQL[^\n]*coord_\w+\([^\n]*'
                      '(\n[^\n]*"coord_once"[^\n]*)?(\n[^\n]*portal[^\n]*$)?\n?', '');

-- Has the client sent one query, which touches no table and calls nothing that could work?
CREATE OR REPLACE FUNCTION @schema@.coord_is_idle(stack text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    code text COLLATE "C";
BEGIN
    IF @schema@.coord_callers(stack) <> '' THEN
        RETURN false;
    END IF;
    code := @schema@.coord_code(current_query());
    IF (code ~* '^[\s(]*(select|values|with|prepare|explain|copy)\M'
        AND code !~ ';\s*[^\s;]') IS NOT TRUE THEN
        RETURN false;
    END IF;
    PERFORM FROM pg_proc WHERE proname = ANY (@schema@.coord_names_in(code, '(NAME)\s*\('))
        AND (provolatile = 'v' OR (provolatile = 's' AND oid >= 16384))
        AND proname !~ '^coord_(once|(try_)?(lock|lock_many|semaphore_acquire|migrate_guard))$';
    RETURN NOT FOUND AND NOT EXISTS (
        SELECT FROM pg_locks JOIN pg_class c ON c.oid = relation WHERE pid = pg_backend_pid()
        AND ((c.oid >= 16384 AND relname NOT LIKE 'coord\_%')
             OR relname = ANY (@schema@.coord_names_in(code, '(NAME)'))));
END $$;

-- The text of the users' functions that have this volatility and one of these names.
CREATE OR REPLACE FUNCTION @schema@.coord_bodies(names name[], volatility "char") RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(COALESCE(pg_get_function_sqlbody(oid), prosrc), E'\n;') FROM pg_proc
            WHERE proname = ANY (names) AND provolatile = volatility
              AND oid >= 16384 AND proname NOT LIKE 'coord\_%');
END $$;

-- Does the calling statement write, and also read rows other than those it updates or deletes?
-- A STABLE function reads on that statement's snapshot too, but may have yet to lock its tables.
CREATE OR REPLACE FUNCTION @schema@.coord_reads_other_rows(stack text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    callers text COLLATE "C" := @schema@.coord_callers(stack);
    target CONSTANT text :=
        '\m(insert\s+into|merge\s+into|delete\s+from|update(?=\s[^()]*\sset\M))\s';
    source CONSTANT text := '(?:\m(?:from|join|using|table)\M|,)\s*(?:only\s+)?(?:NAME\.)?(NAME)';
    sql_function name := substring(callers FROM '^[^"\n]*"([^"\n]+)" \w+ \d+(?:\n|$)');
    code text COLLATE "C" := CASE WHEN callers = '' THEN current_query()
        WHEN sql_function IS NOT NULL THEN @schema@.coord_bodies(ARRAY[sql_function], 'v')
        ELSE substring(split_part(callers, E'"\nPL/pgSQL', 1) FROM '^[^"\n]*"(.*)') END;
    sources name[];
BEGIN
    IF code IS NULL THEN -- the query of a FOR loop has no frame
        SELECT string_agg(statement, E'\n;') INTO code FROM pg_cursors WHERE name <> '';
    END IF;
    IF (code ~* 'insert|update|delete|merge|execute') IS NOT TRUE THEN
        RETURN false;
    END IF;
    FOREACH code IN ARRAY COALESCE(string_to_array(@schema@.coord_code(code), ';'), '{}') LOOP
        CONTINUE WHEN code !~* 'coord_(try_)?(lock|lock_many|migrate_guard)"?\s*\('
                   OR code !~* target;
        sources := @schema@.coord_names_in(regexp_replace(code, target, ' ', 'gi'), source);
        IF code ~* '\mwhen\s+not\s+matched\M' OR sources <> '{}' AND EXISTS (
            SELECT FROM pg_class c WHERE relname = ANY (sources) AND c.oid IN (
                SELECT relation FROM pg_locks WHERE pid = pg_backend_pid()
                AND mode IN ('AccessShareLock', 'RowShareLock'))) THEN
            RETURN true;
        END IF;
        sources := @schema@.coord_names_in(
            @schema@.coord_code(@schema@.coord_bodies(@schema@.coord_names_in(code, '(NAME)\s*\('), 's')), source);
        IF EXISTS (SELECT FROM pg_class WHERE relname = ANY (sources) AND oid >= 16384
                   AND relkind IN ('r', 'p', 'v', 'f')) THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;

-- Holders leave no trace here, so any transaction that has committed may have been one.
CREATE OR REPLACE FUNCTION @schema@.coord_snapshot_is_old() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    snapshot pg_snapshot := pg_current_snapshot();
    unseen bigint := pg_snapshot_xmax(snapshot)::text::bigint;
BEGIN
    IF current_setting('transaction_isolation') <> 'repeatable read' THEN
        RETURN false;
    END IF;
    PERFORM FROM pg_snapshot_xip(snapshot) open WHERE pg_xact_status(open) = 'committed';
    WHILE NOT FOUND AND pg_xact_status(unseen::text::xid8) <> 'committed' LOOP
        unseen := unseen + 1;
    END LOOP;
    RETURN true;
EXCEPTION WHEN invalid_parameter_value THEN -- that id has not been given out
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_refuse_stale(what text, certain boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    RAISE USING ERRCODE = CASE WHEN certain THEN '40001' ELSE '0A000' END,
        MESSAGE = CASE WHEN certain THEN 'could not serialize access: the snapshot is older than '
                       ELSE 'the portable edition cannot tell whether the snapshot is too old for '
                  END || what,
        DETAIL = 'It may hide what an earlier holder committed.',
        HINT = 'Lock in a statement of its own under READ COMMITTED, '
               'or use CALL to take a session lock before BEGIN.',
        CONSTRAINT = 'coord_stale_snapshot';
END $$;

-- Raise, unless a statement has begun since the one that took "what".
CREATE OR REPLACE FUNCTION @schema@.coord_refuse_alone(what text, began numeric) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF began = extract(epoch FROM statement_timestamp()) THEN
        RAISE no_active_sql_transaction USING
            MESSAGE = format('cannot take %s in a transaction that does nothing else', what),
            DETAIL = 'It would end with this statement, before any work.',
            HINT = CASE what WHEN 'a step'
                   THEN 'Call coord_once after BEGIN, and do the step before COMMIT.'
                   ELSE 'Take it after BEGIN, or pass session => true.' END;
    END IF;
END $$;

-- For a procedure that is about to commit its caller's work.
CREATE OR REPLACE FUNCTION @schema@.coord_refuse_claim() RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    step text := current_setting('dbcoord_portable.step', true);
BEGIN
    IF step <> '' THEN
        RAISE invalid_transaction_termination USING
            MESSAGE = 'this procedure cannot run under the claim of step ' || step,
            DETAIL = 'It commits, which would record the step before it is done.',
            HINT = 'Call it before coord_once, or COMMIT first if the step is done.';
    END IF;
END $$;

-- True, or raises.  Call it when "what" has been taken, and a rollback would still release it.
--
-- A transaction that began by binding a prepared statement may be a pipeline, so a cursor WITH
-- HOLD looks again at the commit.  One that began by parsing cannot be told from a block, whose
-- PREPARE TRANSACTION such a cursor would break, and whose snapshot it would keep.
CREATE OR REPLACE FUNCTION @schema@.coord_protects(what text, session boolean, waited boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    began numeric := extract(epoch FROM statement_timestamp());
    whole boolean := statement_timestamp() = now();
    isolation text := current_setting('transaction_isolation');
    stack text COLLATE "C";
BEGIN
    GET DIAGNOSTICS stack = PG_CONTEXT;
    IF session AND stack ~ 'coord_(lock|migrate)_acquire\(' THEN
        RETURN true; -- the procedures go on to commit
    END IF;

    IF (NOT session OR isolation = 'repeatable read')
       AND (whole OR EXISTS (SELECT FROM pg_cursors WHERE creation_time = now()))
       AND @schema@.coord_is_idle(stack)
    THEN
        IF session THEN
            RETURN true;
        ELSIF whole THEN
            PERFORM @schema@.coord_refuse_alone(what, began);
        ELSIF EXISTS (SELECT FROM pg_cursors WHERE name = 'dbcoord_alone') THEN
            EXECUTE 'CLOSE dbcoord_alone';
        END IF;
        EXECUTE 'DECLARE dbcoord_alone CURSOR WITH HOLD FOR SELECT @schema@.'
                || format('coord_refuse_alone(%L, %s)', what, began);
    END IF;

    IF what <> 'a permit' AND (CASE isolation
        WHEN 'repeatable read' THEN @schema@.coord_snapshot_is_old()
        WHEN 'serializable' THEN false ELSE @schema@.coord_reads_other_rows(stack) END)
    THEN
        PERFORM @schema@.coord_refuse_stale(what, waited AND isolation = 'repeatable read');
    END IF;
    RETURN true;
END $$;

-- The short cut for coord_protects: a client's SELECT, after BEGIN and under READ COMMITTED.
CREATE OR REPLACE FUNCTION @schema@.coord_is_plain_call(stack text) RETURNS boolean LANGUAGE sql
RETURN statement_timestamp() <> now() AND stack NOT LIKE E'%\n%' COLLATE "C"
   AND current_query() ILIKE 'select%' COLLATE "C" AND current_query() NOT LIKE '%;_%' COLLATE "C"
   AND current_setting('transaction_isolation') = 'read committed';

--
-- Locks
--

-- A stock shared lock cannot be kept out by another shared one.  So an exclusive call takes its
-- legacy key exclusively, unless the owner says here that old code never takes that key shared.
CREATE TABLE IF NOT EXISTS @schema@.coord_exclusive_keys (
    legacy_key   bigint,
    legacy_class integer,
    id           uuid PRIMARY KEY DEFAULT gen_random_uuid()
);
COMMENT ON TABLE @schema@.coord_exclusive_keys IS
    'legacy keys that old code only takes exclusively, and that new code can therefore share';

CREATE OR REPLACE FUNCTION @schema@.coord_legacy(legacy_key bigint, legacy_class integer) RETURNS bigint
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF legacy_class IS NULL THEN
        RETURN legacy_key;
    ELSIF legacy_key IS NULL OR legacy_key <> @schema@.coord_low(legacy_key) THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'legacy_class needs a legacy_key that fits in an integer';
    END IF;
    RETURN (legacy_class::bigint << 32) | (legacy_key & 4294967295);
END $$;

-- The names of "within", once checked.  Nothing here could record them for a session.
CREATE OR REPLACE FUNCTION @schema@.coord_within(within text[], session boolean, legacy_key bigint = NULL)
RETURNS text[] LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := '{}'::text[];
    name text COLLATE "C";
BEGIN
    FOREACH name IN ARRAY @schema@.coord_list('within', COALESCE(within, names), 8) LOOP
        IF strpos(@schema@.coord_required('an element of within', name), ':') = 0 THEN
            RAISE invalid_parameter_value USING MESSAGE = 'an element of within has no colon',
                HINT = 'Name each lock as scope:id.';
        END IF;
        names := names || (@schema@.coord_scope(split_part(name, ':', 1)) || ':'
                           || @schema@.coord_word('an id in within',
                                         substr(name, strpos(name, ':') + 1), 0));
    END LOOP;
    IF @schema@.coord_required('session', session) AND (names <> '{}' OR legacy_key IS NOT NULL) THEN
        RAISE feature_not_supported USING
            MESSAGE = 'the portable edition has no session locks with within or legacy_key',
            HINT = 'Take the lock for a transaction, or take a session lock on the outer name.';
    END IF;
    RETURN names;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_refuse_within_itself(name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_parameter_value USING
        MESSAGE = format('lock %s cannot be within itself', @schema@.coord_quoted(name));
END $$;

-- The scope and the ids have been checked, and the ids are in the order of their keys.
CREATE OR REPLACE FUNCTION @schema@.coord_lock_ids(
    raising boolean, scope text, ids text[], timeout_ms double precision, mode text,
    session boolean, within text[], legacy_key bigint, legacy_class integer)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    names text[] COLLATE "C" := @schema@.coord_within(within, session, legacy_key);
    legacy bigint := @schema@.coord_legacy(legacy_key, legacy_class);
    implied integer := cardinality(names);
    keys bigint[] := '{}'::bigint[];
    modes text[] := array_fill('intent ' || mode, ARRAY[implied]);
    marks bigint[];
    name text COLLATE "C";
    deadline timestamptz;
    obstacle integer;
BEGIN
    IF pg_is_in_recovery() OR timeout_ms NOT BETWEEN 0 AND 1e12 THEN
        PERFORM @schema@.coord_deadline(timeout_ms), @schema@.coord_require_primary('a lock');
    END IF;
    IF ids = '{}' THEN
        RETURN true;
    END IF;

    FOREACH name IN ARRAY names LOOP
        keys := keys || @schema@.coord_hash(name);
    END LOOP;
    FOREACH name IN ARRAY ids LOOP
        name := scope || ':' || name;
        IF name = ANY (names[:implied]) THEN
            PERFORM @schema@.coord_refuse_within_itself(name);
        END IF;
        names := names || name;
        keys := keys || @schema@.coord_hash(name);
        modes := modes || mode;
        IF session THEN
            marks := marks || @schema@.coord_pair(@schema@.coord_hash(name),
                                         CASE mode WHEN 'shared' THEN 4 ELSE 3 END);
        END IF;
    END LOOP;

    -- If old code used this very key, an intent on it would only deadlock.
    IF legacy IS NOT NULL AND (legacy_class IS NOT NULL OR legacy <> ALL (keys[implied + 1:])) THEN
        names := concat('dbcoord.legacy:', legacy_class || ',', legacy_key) || names;
        keys := legacy || keys;
        modes := CASE WHEN mode = 'shared' OR EXISTS (
                          SELECT FROM @schema@.coord_exclusive_keys k
                          WHERE k.legacy_key = coord_lock_ids.legacy_key
                            AND k.legacy_class IS NOT DISTINCT FROM coord_lock_ids.legacy_class)
                      THEN CASE WHEN legacy_class IS NULL THEN 'intent shared'
                           ELSE 'shared pair' END
                      ELSE CASE WHEN legacy_class IS NULL THEN 'exclusive' ELSE 'exclusive pair' END
                 END || modes;
        implied := implied + 1;
    END IF;

    obstacle := @schema@.coord_attempt(keys, modes, marks);
    IF obstacle = 0 THEN
        RETURN session OR @schema@.coord_protects('a lock', false, false);
    END IF;

    deadline := @schema@.coord_deadline(timeout_ms, scope);
    IF NOT raising THEN
        WHILE obstacle <> 0 AND @schema@.coord_nap(deadline) LOOP
            obstacle := @schema@.coord_attempt(keys, modes, marks);
        END LOOP;
    ELSIF timeout_ms > 0 OR deadline > clock_timestamp() THEN
        obstacle := @schema@.coord_attempt(keys, modes, marks, deadline);
    END IF;
    IF raising AND obstacle <> 0 THEN
        PERFORM @schema@.coord_refuse(
            concat('lock ', CASE WHEN obstacle <= implied
                                 THEN @schema@.coord_quoted(names[implied + 1]) || ' within ' END,
                   @schema@.coord_quoted(names[obstacle])),
            timeout_ms, format('Lock %s is %s', @schema@.coord_quoted(names[obstacle]),
                               @schema@.coord_holders(keys[obstacle], modes[obstacle])));
    END IF;
    RETURN obstacle = 0 AND (session OR @schema@.coord_protects('a lock', false, true));
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_sorted_ids(scope text, ids anyarray) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT id FROM (SELECT DISTINCT @schema@.coord_id(id) COLLATE "C"
                                 FROM unnest(@schema@.coord_list('ids', ids, 100000)) id) checked (id)
                 ORDER BY @schema@.coord_hash(scope || ':' || id))
$$;

CREATE OR REPLACE FUNCTION @schema@.coord_lock_id(
    raising boolean, scope text, id anycompatible, timeout_ms double precision, mode text,
    session boolean, within text[], legacy_key bigint, legacy_class integer)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN @schema@.coord_lock_ids(raising, @schema@.coord_scope(scope), ARRAY[@schema@.coord_id(id)], timeout_ms,
                          @schema@.coord_mode(mode), session, within, legacy_key, legacy_class);
END $$;

-- The commonest call has a short cut: an exclusive transaction lock that is free, with arguments
-- that are plainly right.  It is true or takes nothing.  To save setting search_path, all that
-- it does is in SQL bodies, whose names were resolved when they were created.
CREATE OR REPLACE FUNCTION @schema@.coord_is_plain(name text, colon integer) RETURNS boolean LANGUAGE sql STABLE
RETURN colon BETWEEN 2 AND 16 AND octet_length(name) <= 256
       AND name NOT LIKE 'dbcoord.%' COLLATE "C";

CREATE OR REPLACE FUNCTION @schema@.coord_colon(name text) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN strpos(name COLLATE "C", ':');

CREATE OR REPLACE FUNCTION @schema@.coord_quick_parent(name text, parent bigint, key bigint) RETURNS boolean
LANGUAGE sql RETURN @schema@.coord_is_plain(name, @schema@.coord_colon(name)) IS TRUE AND parent <> key
                    AND pg_try_advisory_xact_lock_shared(parent) AND @schema@.coord_try_flag(parent, 2);

CREATE OR REPLACE FUNCTION @schema@.coord_quick_within(key bigint, within text[]) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    name pg_catalog.text;
    parent bigint;
BEGIN
    FOREACH name IN ARRAY within LOOP
        parent := @schema@.coord_hash(name);
        IF NOT @schema@.coord_quick_parent(name, parent, key) THEN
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

CREATE OR REPLACE FUNCTION @schema@.coord_quick_lock(
    scope text, id text, type regtype, timeout_ms double precision, mode text, session boolean,
    within text[], legacy_key bigint, legacy_class integer)
RETURNS boolean LANGUAGE sql RETURN CASE
    WHEN (type = ANY ('{text,int4,int8,varchar,uuid}'::regtype[]) AND mode = 'exclusive'
          AND NOT session AND legacy_key IS NULL AND legacy_class IS NULL
          AND (timeout_ms IS NULL OR timeout_ms BETWEEN 0 AND 1e12 OR timeout_ms = -1)
          AND @schema@.coord_colon(scope) = 0 AND @schema@.coord_is_plain(scope || id, octet_length(scope) + 1)
          AND NOT pg_is_in_recovery()) IS NOT TRUE THEN false
    WHEN within IS NULL THEN pg_try_advisory_xact_lock(@schema@.coord_hash(scope || ':' || id))
    WHEN array_ndims(within) = 1 AND cardinality(within) <= 8
        THEN @schema@.coord_quick_within(@schema@.coord_hash(scope || ':' || id), within) END;

CREATE OR REPLACE FUNCTION @schema@.coord_lock(
    scope text, id anycompatible, timeout_ms double precision DEFAULT NULL,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false, within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    stack pg_catalog.text;
BEGIN
    IF @schema@.coord_quick_lock(scope, id::pg_catalog.text, pg_catalog.pg_typeof(id), timeout_ms, mode,
                        session, within, legacy_key, legacy_class) THEN
        GET DIAGNOSTICS stack = PG_CONTEXT;
        PERFORM FROM pg_catalog.pg_cursor()
        WHERE creation_time OPERATOR(pg_catalog.=) pg_catalog.now();
        IF NOT FOUND AND @schema@.coord_is_plain_call(stack) THEN
            RETURN true;
        END IF;
        RETURN @schema@.coord_protects('a lock', false, false);
    END IF;
    RETURN @schema@.coord_lock_id(true, scope, id, timeout_ms, mode, session, within, legacy_key,
                         legacy_class);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_try_lock(
    scope text, id anycompatible, timeout_ms double precision DEFAULT 0,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false, within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    stack pg_catalog.text;
BEGIN
    IF @schema@.coord_quick_lock(scope, id::pg_catalog.text, pg_catalog.pg_typeof(id), timeout_ms, mode,
                        session, within, legacy_key, legacy_class) THEN
        GET DIAGNOSTICS stack = PG_CONTEXT;
        PERFORM FROM pg_catalog.pg_cursor()
        WHERE creation_time OPERATOR(pg_catalog.=) pg_catalog.now();
        IF NOT FOUND AND @schema@.coord_is_plain_call(stack) THEN
            RETURN true;
        END IF;
        RETURN @schema@.coord_protects('a lock', false, false);
    END IF;
    RETURN @schema@.coord_lock_id(false, scope, id, timeout_ms, mode, session, within, legacy_key,
                         legacy_class);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_lock_many(
    scope text, ids anycompatiblearray, timeout_ms double precision DEFAULT NULL,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false, within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN @schema@.coord_lock_ids(true, @schema@.coord_scope(scope), @schema@.coord_sorted_ids(scope, ids), timeout_ms,
                          @schema@.coord_mode(mode), session, within, legacy_key, legacy_class);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_try_lock_many(
    scope text, ids anycompatiblearray, timeout_ms double precision DEFAULT 0,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false, within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN @schema@.coord_lock_ids(false, @schema@.coord_scope(scope), @schema@.coord_sorted_ids(scope, ids), timeout_ms,
                          @schema@.coord_mode(mode), session, within, legacy_key, legacy_class);
END $$;

-- A procedure that commits can have no SET clause, so these use no name that search_path decides.
CREATE OR REPLACE PROCEDURE @schema@.coord_lock_acquire(
    scope text, id anycompatible, timeout_ms double precision DEFAULT NULL,
    mode text DEFAULT 'exclusive', within text[] DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    deadline pg_catalog.timestamptz := @schema@.coord_deadline(timeout_ms, scope);
BEGIN
    PERFORM @schema@.coord_refuse_claim();
    LOOP
        COMMIT;
        EXIT WHEN @schema@.coord_try_lock(scope, id, 0, mode, true, within);
        EXIT WHEN NOT @schema@.coord_nap(deadline, 0.02) AND @schema@.coord_lock(scope, id, 0, mode, true, within);
    END LOOP;
    COMMIT; -- the caller's snapshot must be newer than the lock
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_warn_not_released(what text, key bigint, mode text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RAISE WARNING '% was not released: it is %', what, CASE
        WHEN @schema@.coord_have(key, mode) THEN 'held by this connection until its transaction ends'
        ELSE replace(@schema@.coord_holders(key, 'exclusive'), 'no longer held', 'not held by anyone') END;
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_unlock(scope text, id anycompatible, mode text DEFAULT 'exclusive')
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    name text := @schema@.coord_scope(scope) || ':' || @schema@.coord_id(id);
    key bigint := @schema@.coord_hash(name);
BEGIN
    mode := @schema@.coord_mode(mode);
    RETURN @schema@.coord_give_up(key, mode, @schema@.coord_pair(key, CASE mode WHEN 'shared' THEN 4 ELSE 3 END),
                         true)
        OR @schema@.coord_warn_not_released('lock ' || @schema@.coord_quoted(name), key, mode);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_held(scope text, id anycompatible, mode text DEFAULT 'exclusive')
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    key bigint := @schema@.coord_key(scope, id);
BEGIN
    RETURN (@schema@.coord_mode(mode) = 'shared' AND @schema@.coord_have(@schema@.coord_pair(key, 1), 'shared pair'))
        OR @schema@.coord_have(key, 'exclusive');
END $$;

--
-- Semaphores
--

-- The numbers of this connection's session permits, the newest first.
CREATE OR REPLACE FUNCTION @schema@.coord_session_permits(semaphore bigint) RETURNS integer[] LANGUAGE sql AS $$
    SELECT ARRAY(SELECT (key & 2047)::integer FROM @schema@.coord_my_locks(), @schema@.coord_high(key # semaphore) tag
                 WHERE pair AND tag BETWEEN 8 AND 2047 AND key & -2048 = @schema@.coord_pair(semaphore, tag)
                 ORDER BY tag DESC)
$$;

CREATE OR REPLACE FUNCTION @schema@.coord_take_permit(
    raising boolean, scope text, id text, permits integer, timeout_ms double precision,
    session boolean, within text[])
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    name text COLLATE "C" := scope || ':' || id;
    semaphore bigint := @schema@.coord_hash(name);
    names text[] COLLATE "C" := @schema@.coord_within(within, session) || name;
    keys bigint[] := ARRAY(SELECT @schema@.coord_hash(n) FROM unnest(names) n);
    modes text[] := array_fill('intent exclusive'::text, ARRAY[cardinality(names)]);
    tag integer := CASE WHEN session THEN 8 + cardinality(@schema@.coord_session_permits(semaphore)) END;
    deadline timestamptz := @schema@.coord_deadline(timeout_ms, scope);
    number integer;
    obstacle integer;
BEGIN
    PERFORM @schema@.coord_permits(permits), @schema@.coord_require_primary('a permit');
    IF array_position(names, name) < cardinality(names) THEN
        PERFORM @schema@.coord_refuse_within_itself(name);
    END IF;

    -- The server would grant a connection its own permit again, so look for free ones first.
    LOOP
        obstacle := NULL;
        FOREACH number IN ARRAY ARRAY(
            SELECT n FROM generate_series(1, permits) n WHERE @schema@.coord_pair(semaphore, 0, n) NOT IN (
                SELECT key FROM @schema@.coord_advisory_locks() WHERE pair) ORDER BY n)
        LOOP
            obstacle := @schema@.coord_attempt(
                keys || @schema@.coord_pair(semaphore, 0, number), modes || 'exclusive pair'::text,
                CASE WHEN session
                     THEN ARRAY[@schema@.coord_pair(semaphore, 6), @schema@.coord_pair(semaphore, tag, number)] END);
            IF obstacle = 0 AND (session OR @schema@.coord_protects('a permit', false, false)) THEN
                RETURN number;
            END IF;
            EXIT WHEN obstacle <= cardinality(keys);
        END LOOP;
        EXIT WHEN NOT @schema@.coord_nap(deadline, 0.05);
    END LOOP;

    IF raising THEN
        PERFORM @schema@.coord_refuse('take a permit of ' || @schema@.coord_quoted(name), timeout_ms, CASE
            WHEN obstacle <= cardinality(keys)
            THEN format('Lock %s is %s', @schema@.coord_quoted(names[obstacle]),
                        @schema@.coord_holders(keys[obstacle], modes[obstacle]))
            ELSE 'Every permit is taken, and the first is '
                 || @schema@.coord_holders(@schema@.coord_pair(semaphore, 0, 1), 'exclusive pair') END);
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_semaphore_acquire(
    scope text, id anycompatible, permits integer, timeout_ms double precision DEFAULT NULL,
    session boolean DEFAULT false, within text[] DEFAULT NULL)
RETURNS integer LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN @schema@.coord_take_permit(true, @schema@.coord_scope(scope), @schema@.coord_id(id), permits, timeout_ms, session,
                             within);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_try_semaphore_acquire(
    scope text, id anycompatible, permits integer, timeout_ms double precision DEFAULT 0,
    session boolean DEFAULT false, within text[] DEFAULT NULL)
RETURNS integer LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN @schema@.coord_take_permit(false, @schema@.coord_scope(scope), @schema@.coord_id(id), permits, timeout_ms, session,
                             within);
END $$;

CREATE OR REPLACE PROCEDURE @schema@.coord_permit_acquire(
    scope text, id anycompatible, permits integer, timeout_ms double precision DEFAULT NULL,
    within text[] DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    deadline pg_catalog.timestamptz := @schema@.coord_deadline(timeout_ms, scope);
BEGIN
    PERFORM @schema@.coord_refuse_claim();
    LOOP
        COMMIT;
        EXIT WHEN @schema@.coord_try_semaphore_acquire(scope, id, permits, 0, true, within) IS NOT NULL;
        EXIT WHEN NOT @schema@.coord_nap(deadline, 0.05)
              AND @schema@.coord_semaphore_acquire(scope, id, permits, 0, true, within) IS NOT NULL;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_release_permit(semaphore bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    numbers integer[] := @schema@.coord_session_permits(semaphore);
BEGIN
    RETURN numbers <> '{}'
       AND @schema@.coord_let_go(@schema@.coord_pair(semaphore, 0, numbers[1]), 'exclusive pair',
                        @schema@.coord_pair(semaphore, 7 + cardinality(numbers), numbers[1]))
       AND @schema@.coord_let_go(semaphore, 'intent exclusive', @schema@.coord_pair(semaphore, 6));
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_semaphore_held(scope text, id anycompatible) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    semaphore bigint := @schema@.coord_key(@schema@.coord_scope(scope), id);
BEGIN
    RETURN EXISTS (SELECT FROM @schema@.coord_my_locks() WHERE pair AND key & -2048 = semaphore & -2048);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_semaphore_release(scope text, id anycompatible) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF @schema@.coord_release_permit(@schema@.coord_key(@schema@.coord_scope(scope), id)) THEN
        RETURN true;
    END IF;
    RAISE WARNING 'no permit of % was released: this connection holds %',
        @schema@.coord_quoted(scope || ':' || @schema@.coord_id(id)),
        CASE WHEN @schema@.coord_semaphore_held(scope, id) THEN 'one until its transaction ends'
             ELSE 'none' END;
    RETURN false;
END $$;

-- pg_locks does not count holds, so each round releases one of every lock.
CREATE OR REPLACE FUNCTION @schema@.coord_unlock_all() RETURNS bigint
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    released bigint := 0;
    hold record;
BEGIN
    LOOP
        FOR hold IN
            WITH mine AS MATERIALIZED (SELECT * FROM @schema@.coord_my_locks())
            SELECT key, tag, mode
            FROM mine JOIN (VALUES (3, 'exclusive', false), (4, 'shared', true), (6, NULL, true))
                      AS marks (tag, mode, shared) USING (shared)
            WHERE NOT pair AND (@schema@.coord_pair(key, tag) IN (SELECT key FROM mine WHERE pair)) IS TRUE
        LOOP
            released := released + CASE hold.tag
                WHEN 6 THEN @schema@.coord_release_permit(hold.key)
                            OR @schema@.coord_let_go(hold.key, 'intent exclusive', @schema@.coord_pair(hold.key, 6))
                ELSE @schema@.coord_give_up(hold.key, hold.mode, @schema@.coord_pair(hold.key, hold.tag), true)
                END::integer;
        END LOOP;
        EXIT WHEN NOT FOUND;
    END LOOP;
    RETURN released;
END $$;

--
-- The migration guard
--
-- A waiter polls.  In the server's queue it could deadlock with the holder's concurrent build,
-- and the holder might be the victim.
--

CREATE OR REPLACE FUNCTION @schema@.coord_setting(what text, ms double precision, if_null integer) RETURNS integer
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
CREATE OR REPLACE FUNCTION @schema@.coord_apply_settings(lock_ms integer, statement_ms integer, session boolean)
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
CREATE OR REPLACE FUNCTION @schema@.coord_refuse_settings() RETURNS void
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
CREATE OR REPLACE FUNCTION @schema@.coord_leftovers() RETURNS TABLE (leftover regclass, aside name, in_the_way boolean)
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
CREATE OR REPLACE FUNCTION @schema@.coord_set_leftovers_aside(guard bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    index record;
BEGIN
    PERFORM pg_stat_clear_snapshot();
    IF EXISTS (SELECT FROM @schema@.coord_leftovers() WHERE in_the_way) THEN
        IF NOT pg_try_advisory_xact_lock(guard) THEN
            RAISE SQLSTATE 'DC000';
        END IF;
    END IF;
    FOR index IN SELECT * FROM @schema@.coord_leftovers() LOOP
        IF index.in_the_way THEN
            EXECUTE format('ALTER INDEX %s RENAME TO %I', index.leftover, index.aside);
        END IF;
        RAISE WARNING 'index % is invalid, since a concurrent build failed', index.leftover
        USING HINT = 'Remove it with DROP INDEX CONCURRENTLY.';
    END LOOP;
END $$;

-- statement_timeout fires once.  When it is near, sleep through it, where it can be caught.
CREATE OR REPLACE FUNCTION @schema@.coord_outlast_timeout(deadline timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    due double precision := @schema@.coord_seconds_left(
        statement_timestamp() + NULLIF(current_setting('statement_timeout'), '0')::interval);
BEGIN
    PERFORM @schema@.coord_nap(deadline, CASE WHEN due BETWEEN 0 AND 1 THEN due ELSE 0 END + 0.1);
EXCEPTION WHEN query_canceled THEN
    -- The message may be in another language, and then only the clock can tell.
    IF SQLERRM NOT LIKE '%statement timeout' AND (SQLERRM LIKE '%user request'
       OR (@schema@.coord_seconds_left(statement_timestamp()
                              + current_setting('statement_timeout')::interval)
           NOT BETWEEN -0.2 AND 0.05) OR due IS NULL) THEN
        RAISE;
    END IF;
END $$;

-- One attempt, and then a sleep.  Returns whether the guard was taken, or NULL to go on.
CREATE OR REPLACE FUNCTION @schema@.coord_guard_round(
    form text, round integer, deadline timestamptz, name text, timeout_ms double precision,
    lock_timeout_ms double precision, statement_timeout_ms double precision, session boolean,
    legacy_key bigint, legacy_class integer)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    guard bigint := @schema@.coord_hash('dbcoord.migrate:' || @schema@.coord_word('name', name));
    legacy bigint := NULLIF(@schema@.coord_legacy(legacy_key, legacy_class), guard);
    lock_ms integer := @schema@.coord_setting('lock_timeout_ms', lock_timeout_ms, 3000);
    statement_ms integer := @schema@.coord_setting('statement_timeout_ms', statement_timeout_ms, 0);
    keys bigint[] := array_remove(ARRAY[guard, legacy], NULL);
    modes text[] := ARRAY['exclusive', 'exclusive' || CASE WHEN legacy_class IS NULL THEN ''
                                                           ELSE ' pair' END];
    subjects text[] := ARRAY['migration guard ' || @schema@.coord_quoted(name),
                             concat('legacy key ', legacy_class || ',', legacy_key)];
    obstacle integer;
    holder integer;
BEGIN
    PERFORM @schema@.coord_require_primary('a migration guard'), @schema@.coord_refuse_settings();
    IF @schema@.coord_required('session', session) AND round = 0
       AND @schema@.coord_have(@schema@.coord_pair(guard, 5), 'shared pair') THEN
        RAISE object_in_use USING CONSTRAINT = 'coord_guard_held',
            MESSAGE = 'this connection already holds ' || subjects[1],
            DETAIL = 'It was not released, or a pooler gave this connection to another client.',
            HINT = 'Call coord_migrate_release() after migrating. '
                   'Behind a transaction pooler, pass session => false.';
    END IF;

    SELECT i, pid INTO obstacle, holder
    FROM @schema@.coord_advisory_locks() JOIN generate_subscripts(keys, 1) i ON key = keys[i]
    WHERE granted AND pid <> pg_backend_pid() AND pair = (modes[i] LIKE '%pair') ORDER BY i LIMIT 1;
    IF obstacle IS NULL THEN
        -- The settings come first, since nothing may fail once the guard is held.  A legacy
        -- key's mark says whose it is.
        BEGIN
            obstacle := 1;
            PERFORM @schema@.coord_set_leftovers_aside(guard),
                    @schema@.coord_apply_settings(lock_ms, statement_ms, session);
            obstacle := @schema@.coord_attempt(
                keys, modes,
                CASE WHEN session THEN ARRAY[@schema@.coord_pair(guard, 5), legacy # guard] END);
            IF obstacle = 0 THEN
                RETURN session OR @schema@.coord_protects('a migration guard', false, round > 0);
            END IF;
            RAISE SQLSTATE 'DC000';
        EXCEPTION WHEN SQLSTATE 'DC000' THEN
        END;
    END IF;

    IF clock_timestamp() >= deadline THEN
        PERFORM @schema@.coord_refuse('take ' || subjects[1], timeout_ms,
                             format('The %s is %s', subjects[obstacle],
                                    @schema@.coord_holders(keys[obstacle], modes[obstacle])),
                             'coord_guard_timeout')
        WHERE form <> 'try';
        RETURN false;
    END IF;
    IF round % 50 = 0 THEN
        RAISE NOTICE 'waiting for %, %', subjects[obstacle],
            @schema@.coord_holders(keys[obstacle], modes[obstacle]);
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

    PERFORM @schema@.coord_outlast_timeout(deadline);
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_migrate_guard(
    name text DEFAULT 'default', timeout_ms double precision DEFAULT -1,
    lock_timeout_ms double precision DEFAULT 3000, statement_timeout_ms double precision DEFAULT 0,
    session boolean DEFAULT true, legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    deadline timestamptz := @schema@.coord_deadline(COALESCE(timeout_ms, -1));
BEGIN
    FOR round IN 0..2147483647 LOOP
        EXIT WHEN @schema@.coord_guard_round('function', round, deadline, name, timeout_ms, lock_timeout_ms,
                                    statement_timeout_ms, session, legacy_key, legacy_class);
    END LOOP;
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_try_migrate_guard(
    name text DEFAULT 'default', timeout_ms double precision DEFAULT 0,
    lock_timeout_ms double precision DEFAULT 3000, statement_timeout_ms double precision DEFAULT 0,
    session boolean DEFAULT true, legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    deadline timestamptz := @schema@.coord_deadline(COALESCE(timeout_ms, 0));
    taken boolean;
BEGIN
    FOR round IN 0..2147483647 LOOP
        taken := @schema@.coord_guard_round('try', round, deadline, name, timeout_ms, lock_timeout_ms,
                                   statement_timeout_ms, session, legacy_key, legacy_class);
        EXIT WHEN taken IS NOT NULL;
    END LOOP;
    RETURN taken;
END $$;

CREATE OR REPLACE PROCEDURE @schema@.coord_migrate_acquire(
    name text DEFAULT 'default', timeout_ms double precision DEFAULT -1,
    lock_timeout_ms double precision DEFAULT 3000, statement_timeout_ms double precision DEFAULT 0,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
    deadline pg_catalog.timestamptz := @schema@.coord_deadline(COALESCE(timeout_ms, '-1'));
BEGIN
    PERFORM @schema@.coord_refuse_claim();
    FOR round IN 0..2147483647 LOOP
        COMMIT;
        EXIT WHEN @schema@.coord_guard_round('procedure', round, deadline, name, timeout_ms, lock_timeout_ms,
                                    statement_timeout_ms, true, legacy_key, legacy_class);
    END LOOP;
    COMMIT; -- the caller's snapshot must be newer than the guard
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_migrate_release(name text DEFAULT 'default') RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    guard bigint := @schema@.coord_hash('dbcoord.migrate:' || @schema@.coord_word('name', name));
    marks bigint[] := ARRAY(SELECT key FROM @schema@.coord_my_locks() WHERE pair AND shared);
    unbuilt regclass;
BEGIN
    PERFORM @schema@.coord_give_up(key, CASE WHEN pair THEN 'exclusive pair' ELSE 'exclusive' END,
                          key # guard, false)
    FROM @schema@.coord_my_locks() WHERE NOT shared AND key # guard = ANY (marks);

    -- Also if this guard is not held: a rollback after its release brings its settings back.
    IF NOT EXISTS (SELECT FROM @schema@.coord_my_locks()
                   WHERE NOT pair AND key <> guard AND @schema@.coord_pair(key, 5) = ANY (marks)) THEN
        PERFORM set_config(key, value, false)
        FROM jsonb_each_text(NULLIF(current_setting('dbcoord_portable.earlier', true), '')::jsonb);
        PERFORM set_config('dbcoord_portable.earlier', '', false);
    END IF;
    IF @schema@.coord_pair(guard, 5) <> ALL (marks) THEN
        RETURN @schema@.coord_warn_not_released('migration guard ' || @schema@.coord_quoted(name), guard,
                                       'exclusive');
    END IF;

    -- A build that failed under this guard may have been tried again, and have seemed to succeed.
    PERFORM pg_stat_clear_snapshot();
    SELECT leftover INTO unbuilt FROM @schema@.coord_leftovers() WHERE in_the_way;
    PERFORM @schema@.coord_give_up(guard, 'exclusive', @schema@.coord_pair(guard, 5), false);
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
CREATE OR REPLACE FUNCTION @schema@.coord_pass_autovacuum(statement text, deadline timestamptz) RETURNS void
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
        PERFORM @schema@.coord_limit_wait(deadline);
        EXECUTE format('LOCK ONLY %s IN SHARE UPDATE EXCLUSIVE MODE', vacuumed);
    END LOOP;
END $$;

-- The statement needs the caller's search_path.
CREATE OR REPLACE FUNCTION @schema@.coord_ddl(statement text, timeout_ms double precision DEFAULT 3000)
RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
DECLARE
    deadline pg_catalog.timestamptz := @schema@.coord_deadline(COALESCE(timeout_ms, '3000'));
BEGIN
    IF statement IS NULL THEN
        RAISE null_value_not_allowed USING MESSAGE = 'statement must not be null';
    ELSIF statement OPERATOR(pg_catalog.=) '' THEN
        RAISE invalid_parameter_value USING MESSAGE = 'statement must not be empty';
    END IF;
    PERFORM @schema@.coord_refuse_settings();
    LOOP
        BEGIN
            PERFORM @schema@.coord_pass_autovacuum(statement, deadline);
            EXECUTE statement;
            RETURN true;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_catalog.pg_stat_clear_snapshot();
        END;
        IF NOT @schema@.coord_nap(deadline, 0.1) THEN
            RAISE lock_not_available USING CONSTRAINT = 'coord_ddl_timeout',
                MESSAGE = 'could not get the statement''s locks in time',
                HINT = 'Nothing was changed; try again.';
        END IF;
    END LOOP;
END $$;

--
-- Steps
--
-- The statement that claims one is told so for each of its rows.  It is the only statement that
-- cannot see its own transaction's claim.  Only a STABLE function has the caller's snapshot, but
-- a planner may call those at will.  So coord_once and coord_due are SQL that the server puts in
-- the caller's place: a STABLE look, which hands what it saw to a VOLATILE claim.
--

CREATE TABLE IF NOT EXISTS @schema@.coord_steps (
    step    text COLLATE "C" CONSTRAINT coord_steps_pkey PRIMARY KEY,
    done_at timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    done_by text NOT NULL DEFAULT CURRENT_USER
);

-- Whether this transaction has made that claim; "made" adds it.
CREATE OR REPLACE FUNCTION @schema@.coord_claimed(key bigint, made boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    claims text := COALESCE(current_setting('dbcoord_portable.claims', true), '');
BEGIN
    IF made THEN
        claims := set_config('dbcoord_portable.claims', format('%s<%s>', claims, key), true);
    END IF;
    RETURN strpos(claims, format('<%s>', key)) > 0;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_step_done(step text) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    name text COLLATE "C" := @schema@.coord_word('step', step);
BEGIN
    RETURN EXISTS (SELECT FROM @schema@.coord_steps s WHERE s.step = name);
END $$;

-- NULL if the step is done.
CREATE OR REPLACE FUNCTION @schema@.coord_open_step(step text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
BEGIN
    RETURN CASE WHEN NOT @schema@.coord_step_done(step) THEN @schema@.coord_word('step', step) END;
END $$;

-- In the extended protocol, only the commit shows whether a claim was alone: it then comes with
-- no statement of its own.
CREATE OR REPLACE FUNCTION @schema@.coord_step_alone() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF current_query() IS NULL THEN
        PERFORM @schema@.coord_refuse_alone(
            'a step', NULLIF(current_setting('dbcoord_portable.alone', true), '')::numeric);
    END IF;
    RETURN NULL;
END $$;

DO $$ BEGIN
    CREATE CONSTRAINT TRIGGER dbcoord_alone AFTER INSERT ON @schema@.coord_steps DEFERRABLE
    FOR EACH ROW EXECUTE FUNCTION @schema@.coord_step_alone();
EXCEPTION WHEN duplicate_object THEN END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_claim_step(name text, timeout_ms double precision) RETURNS boolean
LANGUAGE plpgsql SET search_path FROM CURRENT SET lock_timeout = 0 AS $$
DECLARE
    deadline timestamptz := @schema@.coord_deadline(COALESCE(timeout_ms, -1));
    key bigint := @schema@.coord_hash('dbcoord.once:' || name);
    began numeric := extract(epoch FROM statement_timestamp());
    stack text;
BEGIN
    PERFORM @schema@.coord_require_primary('a step');
    IF NOT has_table_privilege('@schema@.coord_steps', 'INSERT') THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for table coord_steps';
    END IF;

    GET DIAGNOSTICS stack = PG_CONTEXT;
    IF pg_current_xact_id_if_assigned() IS NULL AND @schema@.coord_is_idle(stack) THEN
        IF statement_timestamp() = now() THEN
            PERFORM @schema@.coord_refuse_alone('a step', began);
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
        PERFORM @schema@.coord_queue(key, 'exclusive', deadline), @schema@.coord_limit_wait(deadline);
        PERFORM @schema@.coord_check_triggers('@schema@.coord_steps');
        INSERT INTO @schema@.coord_steps (step) VALUES (name) ON CONFLICT DO NOTHING;
        IF FOUND THEN
            PERFORM set_config('dbcoord_portable.step', @schema@.coord_quoted(name), true);
            RETURN @schema@.coord_claimed(key, true);
        END IF;
        RAISE SQLSTATE 'DC000';
    EXCEPTION
        WHEN SQLSTATE 'DC000' THEN
        WHEN lock_not_available THEN
            PERFORM @schema@.coord_refuse('lock ' || @schema@.coord_quoted('dbcoord.once:' || name), timeout_ms,
                                 'The step is ' || @schema@.coord_holders(key, 'exclusive'));
    END;
    RETURN @schema@.coord_claimed(key, false);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_once(step text, timeout_ms double precision DEFAULT -1) RETURNS boolean
LANGUAGE sql RETURN @schema@.coord_claim_step(@schema@.coord_open_step(step), timeout_ms);

--
-- Schedules
--
-- They are claimed as steps are.
--

CREATE TABLE IF NOT EXISTS @schema@.coord_schedules (
    name         text COLLATE pg_catalog."C" CONSTRAINT coord_schedules_pkey PRIMARY KEY,
    period_start timestamptz NOT NULL,
    run_at       timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    run_by       text NOT NULL DEFAULT CURRENT_USER
);

CREATE OR REPLACE FUNCTION @schema@.coord_local_origin(time_zone text) RETURNS timestamptz LANGUAGE sql
RETURN (SELECT pg_catalog.timezone(pg_catalog.timezone(time_zone, now)
                                   OPERATOR(pg_catalog.-) pg_catalog.timezone('UTC', now),
                                   '2000-01-01'::timestamp)
        FROM pg_catalog.clock_timestamp() AS now);

-- A SECURITY DEFINER function cannot ask who called it.  A value of this type is proof of that.
DO $$ BEGIN
    CREATE DOMAIN @schema@.coord_caller AS name CHECK (VALUE = CURRENT_USER);
EXCEPTION WHEN duplicate_object THEN END $$;

-- The schedule as the calling statement sees it.
CREATE OR REPLACE FUNCTION @schema@.coord_last_period(name text) RETURNS @schema@.coord_schedules
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    seen @schema@.coord_schedules;
    checked text COLLATE "C" := @schema@.coord_word('name', name);
BEGIN
    SELECT * INTO seen FROM @schema@.coord_schedules s WHERE s.name = checked;
    seen.name := checked;
    RETURN seen;
END $$;

-- Is the caller's period a later one than that of the last run?  src/schedule/schedule.c explains.
CREATE OR REPLACE FUNCTION @schema@.coord_follows(
    last @schema@.coord_schedules, period timestamptz, length interval, now timestamptz)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN last.period_start >= period THEN false
        WHEN last.period_start IS NULL OR last.period_start <= period - length THEN true
        WHEN last.period_start BETWEEN period - (length - day) AND period - day THEN true
        WHEN last.run_at >= period - LEAST(length / 10, '5 s')
         AND last.run_at > now - (length - shift) THEN false
        ELSE last.period_start <= period - (day - shift)
          OR ((extract(epoch FROM last.period_start) - 946684800) % extract(epoch FROM length) = 0
              AND last.period_start <= now - length) END
    FROM LEAST(length * 0.6, '150 min') AS shift, LEAST(length, '24 h') AS day
$$;

-- The right to insert is to be enough, also for a later period.
CREATE OR REPLACE FUNCTION @schema@.coord_claim_period(
    caller @schema@.coord_caller, seen @schema@.coord_schedules, every interval, origin timestamptz)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    key bigint := @schema@.coord_hash('dbcoord.schedule:' || seen.name);
    length interval := make_interval(secs => date_part('epoch', @schema@.coord_required('every', every)));
    now timestamptz := clock_timestamp() + LEAST(length / 10, '5 s');
    period timestamptz;
BEGIN
    IF date_trunc('month', every) <> '0' OR date_trunc('day', every) NOT BETWEEN '0' AND every
       OR length NOT BETWEEN '1 us' AND '1000000000 s' THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'every must be more than 0 and at most 31 years, with no months and no negative part';
    ELSIF NOT isfinite(@schema@.coord_required('origin', origin)) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'origin must be finite';
    END IF;
    PERFORM @schema@.coord_require_primary('a schedule''s period');
    IF has_table_privilege(caller, '@schema@.coord_schedules', 'INSERT') IS NOT TRUE THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for table coord_schedules';
    END IF;

    -- Older minor releases get date_bin wrong before the origin, so count in exact microseconds.
    SELECT now - make_interval(secs => ((extract(epoch FROM now) - extract(epoch FROM origin))
                                        % seconds + seconds) % seconds)
    INTO period FROM extract(epoch FROM length) AS seconds;
    IF NOT @schema@.coord_follows(seen, period, length, now) THEN
        RETURN false;
    END IF;

    BEGIN
        IF pg_try_advisory_xact_lock(key) THEN
            PERFORM @schema@.coord_check_triggers('@schema@.coord_schedules');
            INSERT INTO @schema@.coord_schedules AS s VALUES (seen.name, period, clock_timestamp(), caller)
            ON CONFLICT ON CONSTRAINT coord_schedules_pkey DO UPDATE
            SET period_start = period, run_at = excluded.run_at, run_by = caller
            WHERE @schema@.coord_follows(s, period, length, now);
            IF FOUND THEN
                RETURN @schema@.coord_claimed(key, true);
            END IF;
        END IF;
        RAISE SQLSTATE 'DC000';
    EXCEPTION
        WHEN SQLSTATE 'DC000' THEN
        WHEN lock_not_available THEN
            PERFORM @schema@.coord_refuse('claim the period'::text, NULL::double precision,
                                 'Table coord_schedules is in use'::text);
    END;
    RETURN @schema@.coord_claimed(key, false);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_due(
    name text, every interval, origin timestamptz DEFAULT '2000-01-01 00:00+00')
RETURNS boolean LANGUAGE sql
RETURN @schema@.coord_claim_period(CURRENT_USER, @schema@.coord_last_period(name), every, origin);

--
-- Leases
--
-- A token is drawn under the name's write lock, so tokens rise.  A check holds the name's fence
-- shared and then reads the row, and a new lease needs the fence exclusively.
--
-- Above READ COMMITTED no statement can read the latest row.  But a row lock fails with 40001 if
-- there is a later version, and an insert does if the unique index has a row that it cannot see.
--

CREATE SEQUENCE IF NOT EXISTS @schema@.coord_lease_tokens AS bigint;
CREATE TABLE IF NOT EXISTS @schema@.coord_lease_store (
    token       bigint CONSTRAINT coord_lease_store_pkey PRIMARY KEY,
    scope       text COLLATE "C" NOT NULL,
    id          text COLLATE "C" NOT NULL,
    owner       text NOT NULL,
    rolname     text NOT NULL,
    acquired_at timestamptz NOT NULL,
    expires_at  timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS coord_lease_store_expiry ON @schema@.coord_lease_store (expires_at);
CREATE UNIQUE INDEX IF NOT EXISTS coord_lease_store_name ON @schema@.coord_lease_store (id, scope);

CREATE OR REPLACE VIEW @schema@.coord_leases AS
    SELECT CASE WHEN pg_catalog.starts_with(scope, 'dbcoord.permit:')
                THEN pg_catalog.split_part(scope, ':', 2) ELSE scope END AS scope,
           id, owner, token, acquired_at, expires_at, rolname,
           pg_catalog.substring(scope, '^dbcoord[.]permit:.*:([0-9]{1,4})$')::integer AS permit
    FROM @schema@.coord_lease_store
    WHERE expires_at OPERATOR(pg_catalog.>) pg_catalog.clock_timestamp();

CREATE OR REPLACE FUNCTION @schema@.coord_ttl(ttl_ms double precision) RETURNS interval LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF @schema@.coord_required('ttl_ms'::text, ttl_ms) <= 0 OR ttl_ms > 1e12 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'ttl_ms must be more than 0 and at most 1e12';
    END IF;
    RETURN GREATEST(ttl_ms * interval '1 ms', '1 us');
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_require_leases(writing boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.coord_require_primary('a lease'::text);
    IF writing AND current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction USING
            MESSAGE = 'cannot change a lease in a read-only transaction';
    ELSIF EXISTS (SELECT FROM pg_subscription_rel JOIN pg_subscription s ON s.oid = srsubid
                  WHERE srrelid = '@schema@.coord_lease_store'::regclass AND subenabled) THEN
        RAISE read_only_sql_transaction USING
            MESSAGE = 'cannot use leases while a subscription replicates them to this database',
            HINT = 'Connect to the publisher, or disable the subscription.';
    END IF;
END $$;

-- A token that was lost in a crash or a failover could be handed out again.
CREATE OR REPLACE FUNCTION @schema@.coord_commit_durably() RETURNS void LANGUAGE sql AS $$
    SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') <> 'remote_apply'
$$;

-- Raise 40001 unless what our snapshot says of a token still holds.  A live lease need only
-- still exist: a takeover deletes its row, and a renewal must not fail its owner's check.
CREATE OR REPLACE FUNCTION @schema@.coord_confirm_lease(wanted bigint, live boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') LIKE 'read %' THEN
        RETURN;
    ELSIF current_setting('transaction_read_only')::boolean THEN
        RAISE feature_not_supported USING
            MESSAGE = 'the portable edition cannot check a lease under a read-only snapshot',
            HINT = 'Use READ COMMITTED, or a transaction that may write.';
    END IF;

    BEGIN
        IF live THEN
            PERFORM FROM @schema@.coord_lease_store WHERE token = wanted FOR KEY SHARE;
        ELSE
            PERFORM FROM @schema@.coord_lease_store WHERE token = wanted FOR SHARE;
            PERFORM @schema@.coord_check_triggers('@schema@.coord_lease_store');
            INSERT INTO @schema@.coord_lease_store VALUES (wanted, '', wanted, '', '', now(), now())
            ON CONFLICT DO NOTHING;
        END IF;
        RAISE SQLSTATE 'DC000';
    EXCEPTION WHEN SQLSTATE 'DC000' THEN
    END;
END $$;

-- nextval() would change the caller's lastval().  The rollback ends the lock, but not the setval().
-- The first call waits out an ALTER SEQUENCE, which a read would not.
CREATE OR REPLACE FUNCTION @schema@.coord_draw_token() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    token bigint;
BEGIN
    PERFORM pg_sequence_last_value('@schema@.coord_lease_tokens'),
            pg_advisory_xact_lock(@schema@.coord_hash('dbcoord.lease:tokens'));
    SELECT setval('@schema@.coord_lease_tokens', last_value + is_called::integer) INTO token
    FROM @schema@.coord_lease_tokens;
    RAISE SQLSTATE 'DC000';
EXCEPTION WHEN SQLSTATE 'DC000' THEN
    RETURN token;
END $$;

-- One attempt, which waits for no other call.  NULL if the lease is not to be had now.
CREATE OR REPLACE FUNCTION @schema@.coord_try_lease(wanted @schema@.coord_lease_store, ttl interval) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    name text := wanted.scope || ':' || wanted.id;
    old @schema@.coord_lease_store;
BEGIN
    -- One who cannot have it takes no lock, and so gets in nobody's way.
    SELECT * INTO old FROM @schema@.coord_lease_store WHERE id = wanted.id AND scope = wanted.scope;
    IF old.expires_at > clock_timestamp()
       AND (old.owner, old.rolname) <> (wanted.owner, wanted.rolname) THEN
        RETURN NULL;
    END IF;

    IF NOT pg_try_advisory_xact_lock(@schema@.coord_hash('dbcoord.lease_write:' || name)) THEN
        RETURN NULL;
    END IF;
    PERFORM @schema@.coord_check_triggers('@schema@.coord_lease_store');
    SELECT * INTO old FROM @schema@.coord_lease_store WHERE id = wanted.id AND scope = wanted.scope
    FOR NO KEY UPDATE SKIP LOCKED;
    IF old.expires_at > clock_timestamp() THEN
        UPDATE @schema@.coord_lease_store SET expires_at = GREATEST(expires_at, clock_timestamp() + ttl)
        WHERE token = old.token AND (owner, rolname) = (wanted.owner, wanted.rolname)
        RETURNING token INTO wanted.token;
    ELSIF pg_try_advisory_xact_lock(@schema@.coord_hash('dbcoord.lease_fence:' || name)) THEN
        -- The last owner's checked transactions leave its row as it was.
        IF old.token IS NOT NULL AND wanted.scope NOT LIKE 'dbcoord.%'
           AND @schema@.coord_snapshot_is_old() THEN
            PERFORM @schema@.coord_refuse_stale('lease ' || @schema@.coord_quoted(name), true);
        END IF;
        DELETE FROM @schema@.coord_lease_store WHERE token = old.token;
        INSERT INTO @schema@.coord_lease_store
        SELECT @schema@.coord_draw_token(), wanted.scope, wanted.id, wanted.owner, wanted.rolname,
               now, now + ttl
        FROM clock_timestamp() AS now
        WHERE NOT EXISTS (SELECT FROM @schema@.coord_lease_store
                          WHERE id = wanted.id AND scope = wanted.scope)
        ON CONFLICT DO NOTHING RETURNING token INTO wanted.token;
    END IF;
    IF wanted.token IS NULL THEN
        RAISE SQLSTATE 'DC000';
    END IF;
    RETURN wanted.token;
EXCEPTION WHEN SQLSTATE 'DC000' THEN
    RETURN NULL;
END $$;

-- With no "permits" it is a plain lease.  Permit 3 of export:7 has the scope
-- dbcoord.permit:export:3, and an owner has one permit at most.
CREATE OR REPLACE FUNCTION @schema@.coord_take_lease(
    caller @schema@.coord_caller, asked_scope text, asked_id text, permits integer, asked_owner text,
    ttl_ms double precision, timeout_ms double precision)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    wanted @schema@.coord_lease_store := ROW(NULL, @schema@.coord_scope(asked_scope), asked_id,
                                    @schema@.coord_word('owner'::text, asked_owner), caller, NULL, NULL);
    ttl interval := @schema@.coord_ttl(ttl_ms);
    deadline timestamptz := @schema@.coord_deadline(timeout_ms);
    scopes text[] COLLATE "C" := CASE WHEN permits IS NULL THEN ARRAY[wanted.scope] ELSE ARRAY(
        SELECT format('dbcoord.permit:%s:%s', wanted.scope, n)
        FROM generate_series(1, @schema@.coord_permits(permits)) n) END;
    candidates text[];
BEGIN
    PERFORM @schema@.coord_require_leases(true);
    LOOP
        SELECT COALESCE(array_agg(s) FILTER (WHERE (owner, rolname) = (wanted.owner, caller::text)),
                        array_agg(s ORDER BY n) FILTER (WHERE token IS NULL), '{}')
        INTO candidates
        FROM unnest(scopes) WITH ORDINALITY AS each (s, n)
        LEFT JOIN @schema@.coord_lease_store ON id = wanted.id AND scope = s
                                    AND expires_at > clock_timestamp();

        FOREACH wanted.scope IN ARRAY candidates LOOP
            wanted.token := @schema@.coord_try_lease(wanted, ttl);
            EXIT WHEN wanted.token IS NOT NULL;
        END LOOP;
        EXIT WHEN wanted.token IS NOT NULL;

        -- An old snapshot would never show the release.
        PERFORM @schema@.coord_confirm_lease(token, true) FROM @schema@.coord_lease_store
        WHERE id = wanted.id AND scope = ANY (scopes) AND clock_timestamp() < deadline;
        IF NOT @schema@.coord_nap(deadline, 0.05::double precision) THEN
            RETURN NULL;
        END IF;
    END LOOP;

    -- Until we commit, nobody can take a name that we sweep.  So we leave the recent ones.
    DELETE FROM @schema@.coord_lease_store WHERE token = ANY (ARRAY(
        SELECT token FROM @schema@.coord_lease_store WHERE expires_at < now() - interval '1 minute'
        ORDER BY expires_at LIMIT 8 FOR UPDATE SKIP LOCKED));
    PERFORM @schema@.coord_commit_durably();
    RETURN wanted.token;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_lease_acquire(
    scope text, id anycompatible, owner text, ttl_ms double precision,
    timeout_ms double precision DEFAULT 0)
RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN @schema@.coord_take_lease(CURRENT_USER, scope, @schema@.coord_id(id), NULL, owner, ttl_ms, timeout_ms);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_semaphore_lease(
    scope text, id anycompatible, permits integer, owner text, ttl_ms double precision,
    timeout_ms double precision DEFAULT 0)
RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN @schema@.coord_take_lease(CURRENT_USER, scope, @schema@.coord_id(id), @schema@.coord_permits(permits), owner,
                            ttl_ms, timeout_ms);
END $$;

-- Returns whether the lease was live.  These calls wait under the caller's lock_timeout.
CREATE OR REPLACE FUNCTION @schema@.coord_use_token(
    caller @schema@.coord_caller, verb text, wanted bigint, ttl_ms double precision = 1)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    ttl interval := @schema@.coord_ttl(ttl_ms);
    lease @schema@.coord_lease_store;
    live boolean;
BEGIN
    PERFORM @schema@.coord_required('token'::text, wanted), @schema@.coord_require_leases(verb <> 'check');
    SELECT * INTO lease FROM @schema@.coord_lease_store WHERE token = wanted;
    live := COALESCE(lease.expires_at > clock_timestamp(), false);

    IF live THEN
        IF verb <> 'check' THEN
            PERFORM @schema@.coord_check_triggers('@schema@.coord_lease_store');
        END IF;
        IF NOT EXISTS (
            SELECT FROM pg_roles WHERE pg_has_role(caller, oid, 'MEMBER')
            AND (rolname = lease.rolname OR rolname = 'pg_database_owner'))
        THEN
            RAISE insufficient_privilege USING
                MESSAGE = 'permission denied for lease '
                          || @schema@.coord_quoted(lease.scope || ':' || lease.id),
                DETAIL = format('Only role "%s", its members and the database''s owner may use it.',
                                lease.rolname);
        ELSIF verb = 'renew' THEN
            UPDATE @schema@.coord_lease_store SET expires_at = clock_timestamp() + ttl
            WHERE token = wanted AND expires_at > clock_timestamp();
        ELSIF verb = 'release' THEN
            DELETE FROM @schema@.coord_lease_store WHERE token = wanted AND expires_at > clock_timestamp();
        ELSE
            PERFORM pg_advisory_xact_lock_shared(
                @schema@.coord_hash(format('dbcoord.lease_fence:%s:%s', lease.scope, lease.id)));
            PERFORM FROM @schema@.coord_lease_store WHERE token = wanted AND expires_at > clock_timestamp();
        END IF;
        live := FOUND;
    END IF;

    IF verb = 'check' OR NOT live THEN
        PERFORM @schema@.coord_confirm_lease(wanted, live);
    ELSIF verb = 'renew' THEN
        PERFORM @schema@.coord_commit_durably();
    END IF;
    IF verb = 'check' AND NOT live THEN
        RAISE object_not_in_prerequisite_state USING CONSTRAINT = 'coord_lease_lost',
            MESSAGE = concat(format('lease %s is lost', wanted),
                             ': ' || @schema@.coord_quoted(lease.scope || ':' || lease.id)
                             || ' has expired'),
            HINT = 'Stop the work that it protected, and acquire it anew.';
    END IF;
    RETURN live;
EXCEPTION WHEN lock_not_available THEN
    PERFORM @schema@.coord_refuse(format('%s lease %s', verb, wanted), NULL::double precision,
                         'Another transaction is using it'::text);
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_lease_renew(token bigint, ttl_ms double precision) RETURNS boolean
LANGUAGE sql RETURN @schema@.coord_use_token(CURRENT_USER, 'renew', token, ttl_ms);

CREATE OR REPLACE FUNCTION @schema@.coord_lease_release(token bigint) RETURNS boolean
LANGUAGE sql RETURN @schema@.coord_use_token(CURRENT_USER, 'release', token);

CREATE OR REPLACE FUNCTION @schema@.coord_lease_check(token bigint) RETURNS boolean
LANGUAGE sql RETURN @schema@.coord_use_token(CURRENT_USER, 'check', token);

--
-- Backfills
--
-- These are the extension's own routines: sql/1.2/4-backfill.sql has their rules.
--

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_begin(INOUT job jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    relation regclass := (job->>'relation')::oid;
    target   text := (pg_identify_object('pg_class'::regclass, relation, 0)).identity;
    own      xid8 := pg_current_xact_id_if_assigned();
    claim    text;
    tables   oid[];
    assigned smallint[] := '{}'::smallint[];
    field    record;
    trial    text;
BEGIN
    IF jsonb_strip_nulls(job) <> job THEN
        RAISE null_value_not_allowed USING MESSAGE = 'no argument of coord_backfill may be null';
    ELSIF NOT job @? '$ ? (@.batch_ms > 0 && @.batch_ms <= 1e9)
                        ? (@.pause_ms >= 0 && @.pause_ms <= 1e9)' THEN
        RAISE invalid_parameter_value USING
            MESSAGE = 'batch_ms must be more than 0, pause_ms at least 0, and both at most 1e9';
    ELSIF target IS NULL THEN
        RAISE undefined_table USING MESSAGE = format('table %s does not exist', relation);
    END IF;

    -- A visible step is this transaction's claim if its writer, maybe a subtransaction, is in
    -- progress.  Old steps are passed over, since their xmin may have wrapped around.
    IF own IS NOT NULL THEN
        EXECUTE format('SELECT min(step) FROM %s.coord_steps,
                               LATERAL (SELECT age(xid($1)) - age(xmin)) AS after_own (n)
                        WHERE CASE WHEN n >= 0 AND done_at > now() - interval ''1 hour'' THEN
                            pg_xact_status(($1::text::bigint + n)::text::xid8) = ''in progress''
                        END', job->>'home') INTO claim USING own;
    END IF;
    IF claim IS NOT NULL THEN
        RAISE invalid_transaction_termination USING
            MESSAGE = format('coord_backfill cannot run under the claim of step %s',
                             to_json(claim)),
            DETAIL = 'Its first commit would record the step before it is done.',
            HINT = 'Test coord_step_done() before the backfill, and call coord_once() after it.';
    END IF;

    WITH RECURSIVE tree (member) AS (
        SELECT relation::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = member)
    SELECT array_agg(member) INTO tables FROM tree;
    IF EXISTS (SELECT FROM pg_rewrite WHERE ev_class = relation AND ev_type = '2')
       OR EXISTS (SELECT FROM pg_foreign_table WHERE ftrelid = ANY (tables)) THEN
        RAISE feature_not_supported USING
            MESSAGE = format('coord_backfill cannot check its changes to %s', target),
            DETAIL = 'It has a rule on UPDATE, or rows in a foreign table.';
    END IF;

    -- Check the text and the privileges.  Text that parses with and without parentheses cannot
    -- reach outside them, and a line break ends a comment.
    trial := format(E'EXPLAIN UPDATE %1$s SET %2$s\nWHERE (%3$s\n);'
                    'EXPLAIN UPDATE %1$s SET %2$s\nWHERE %3$s\nRETURNING 1',
                    target, job->>'assignments', job->>'condition');
    PERFORM set_config('search_path', job->>'path', true);
    EXECUTE trial;
    SET LOCAL search_path = pg_catalog, pg_temp;

    trial := format(E'EXPLAIN UPDATE %s SET %s\nFROM (SELECT) AS coord_none',
                    target, job->>'assignments');
    BEGIN
        PERFORM set_config('search_path', job->>'path', true);
        EXECUTE trial;
        SET LOCAL search_path = pg_catalog, pg_temp;
    EXCEPTION WHEN syntax_error THEN
        RAISE feature_not_supported USING MESSAGE = 'coord_backfill takes no FROM clause',
            HINT = 'Read the other table in a subquery.';
    END;

    -- The server refuses two assignments to one column, before it checks privileges.
    FOR field IN SELECT attnum, attname FROM pg_attribute
                 WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
    LOOP
        trial := format(E'EXPLAIN UPDATE %s SET %I = DEFAULT, %s\nWHERE false',
                        target, field.attname, job->>'assignments');
        BEGIN
            PERFORM set_config('search_path', job->>'path', true);
            EXECUTE trial;
            SET LOCAL search_path = pg_catalog, pg_temp;
        EXCEPTION
            WHEN syntax_error THEN
                assigned := assigned || field.attnum;
            WHEN insufficient_privilege OR data_exception OR integrity_constraint_violation THEN
        END;
    END LOOP;

    job := job || jsonb_build_object(
        'target', target, 'tables', tables::text, 'assigned', assigned::text,
        'changing', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = relation
                          AND (attnum = ANY (assigned) OR attgenerated <> '' OR attnum < 0))::text,
        'triggers', EXISTS (SELECT FROM pg_trigger  -- BEFORE UPDATE FOR EACH ROW
                            WHERE tgrelid = ANY (tables) AND tgtype & 19 = 19 AND tgenabled <> 'D'),
        'lock_timeout', extract(epoch FROM current_setting('lock_timeout')::interval) * 1000,
        'size', 1, 'stride', 2, 'total', 0, 'reported', extract(epoch FROM clock_timestamp()));
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_explain(
    job jsonb, also text, OUT plan jsonb, OUT code text, OUT columns text[], OUT functions oid[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
SET enable_indexscan = off SET enable_seqscan = on SET extra_float_digits = 3 AS $$
DECLARE
    word      CONSTANT text := '((?:"[^"]*")+|[[:alnum:]_$]+|[*])';
    statement text := format(
        E'EXPLAIN (VERBOSE, FORMAT JSON) UPDATE %s SET %s\nWHERE false RETURNING (%s\n)',
        job->>'target', job->>'assignments', also);
    calls     text[];
BEGIN
    PERFORM set_config('search_path', job->>'path', true);
    EXECUTE statement INTO plan;
    SET LOCAL search_path = pg_catalog, pg_temp;
    plan := plan->0->'Plan';

    -- A scan below a join or an aggregate lists all its columns, needed or not.
    SELECT string_agg(regexp_replace(lower(line COLLATE "C"), '("[^"]*")|''[^'']*''', E'\\1', 'g'),
                      ' ')
    INTO code FROM (
        SELECT item #>> '{}'
        FROM jsonb_path_query(plan, 'strict $.** ? (exists(@."Node Type"))') node,
             jsonb_path_query(node - '{Plans,Alias,Schema,Relation Name,Index Name}'::text[] - CASE
                 WHEN node IN (SELECT jsonb_path_query(plan,
                     'strict $.** ? (@."Node Type" like_regex "Aggregate|Join|Loop").Plans[*]
                      ? (exists(@.Schema) && @."Parent Relationship" like_regex "Outer|Inner")'))
                 THEN 'Output' ELSE '' END, 'strict $.** ? (@.type() == "string")') item
        UNION ALL VALUES (job->>'assignments'), (also)) AS lines (line);

    SELECT array_agg(translate(m[2], '"', '')) FILTER (
               WHERE translate(m[1], '"', '') <> translate(lower((plan->>'Alias')::name), '"', '')),
           array_agg(translate(m[2], '"', '')) FILTER (WHERE m[3] IS NOT NULL)
    INTO columns, calls FROM regexp_matches(code, format('(?:%1$s[.])?%1$s([(])?', word), 'g') m;
    functions := ARRAY(SELECT oid FROM pg_proc WHERE lower(proname) = ANY (calls));
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_inputs(INOUT job jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    plan         jsonb;
    code         text;
    columns      text[];
    functions    oid[];
    opaque       boolean;
    reads_itself boolean;
BEGIN
    EXECUTE format('SELECT * FROM %s.coord_backfill_explain($1, $2)', job->>'home')
    INTO plan, code, columns, functions USING job, job->>'condition';
    opaque := EXISTS (
        SELECT FROM pg_proc p JOIN pg_language l ON l.oid = prolang
        WHERE p.oid = ANY (functions) AND (provolatile = 'v'
              OR lanname NOT IN ('c', 'internal') AND pronamespace <> 'pg_catalog'::regnamespace));
    reads_itself := EXISTS (
        SELECT FROM jsonb_path_query(plan, 'strict $.Plans.** ? (exists(@.Schema))') node
        JOIN pg_class c ON relname = node->>'Relation Name'
        JOIN pg_namespace n ON n.oid = relnamespace
        WHERE c.oid = ANY ((job->>'tables')::oid[]) AND node->>'Schema' IN (nspname, 'pg_temp'));

    -- Any other kind of node, and a nested subquery, may hide a column or go by the rows' order.
    IF reads_itself AND (
        opaque OR (job->'triggers')::boolean
        OR columns && ARRAY(SELECT translate(lower(name), '"', '')
                            FROM unnest((job->>'changing')::name[] || '{*}') name)
        OR plan @? 'strict $.**."Node Type" ? (!(@ like_regex "Modify|Result|Aggregate|Sort|Hash"
            || @ like_regex "Join|Loop|Materialize|Memoize|Append|Recursive|Bitmap|ProjectSet"
            || @ like_regex "^(Seq|Subquery|Function|CTE|WorkTable) Scan"))'
        OR plan @? 'strict $.** ? (exists(@."Subplan Name")).Plans.**
                    ? (@."Parent Relationship" == "SubPlan")')
    THEN
        RAISE invalid_parameter_value USING CONSTRAINT = 'coord_backfill_depends',
            MESSAGE = format('the result for %s could depend on the batches', job->>'target'),
            DETAIL = 'A subquery or view reads the table, and would see the earlier batches.',
            HINT = 'Copy what it needs to another table first, and read that.';
    ELSIF concat(job->>'condition', jsonb_path_query_array(
              plan, 'strict $.** ? (@."Parent Relationship" == "InitPlan")'))
          ~* '[[:<:]]((random(_normal)?|gen_random_[a-z]+|nextval) *[(]|tablesample[[:>:]])' THEN
        RAISE invalid_parameter_value USING CONSTRAINT = 'coord_backfill_depends',
            MESSAGE = format('the result for %s could depend on the batches', job->>'target'),
            DETAIL = 'The condition or a subquery would draw other values for each batch.',
            HINT = 'Draw them into another table first, and read that.';
    END IF;
    job := job || jsonb_build_object('reads_itself', reads_itself, 'opaque', opaque);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_outputs(INOUT job jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- The clock, but not in a name, nor in a string: that leaves an odd number of quotes.
    clock     CONSTANT text := '(?<![".[:alnum:]_])(pg_catalog[.])?'
        '((now|(transaction|statement)_timestamp) *[(] *[)]'
        '|(current_|local)time(stamp)?[[:>:]]( *[(][0-9][)])?)';
    unquoted  CONSTANT text := '(?=([^'']|''[^'']*'')*$)';
    later     CONSTANT text := E'(\\& OPERATOR(pg_catalog.+) interval ''1 s'')';
    relation  oid := (job->>'relation')::oid;
    changing  text[] := (job->>'changing')::text[];
    again     text := job->>'assignments';
    plan      jsonb;
    code      text;
    functions oid[];
    settled   text;
    spelled   text;
    trial     text;
BEGIN
    EXECUTE format('SELECT plan, code, functions FROM %s.coord_backfill_explain($1, $2)',
                   job->>'home') INTO plan, code, functions USING job, 'true'::text;

    -- The plan has the new values in the order of the columns, with the defaults filled in.  They
    -- are not SQL if they have subqueries or subscripts, they lack COLLATE, and of a composite they
    -- may be one field.  A cast must not cut a string short.
    SELECT format('ROW(%s)::pg_catalog.record OPERATOR(pg_catalog.*=) ROW(%s)::pg_catalog.record',
                  string_agg(name, ', '), string_agg(format('(%s)::%s', value, type), ', ')),
           string_agg(format('%s = %s', name, value), ', ')
    INTO settled, spelled
    FROM (SELECT quote_ident(attname), typcategory,
                 format_type(atttypid, CASE typcategory WHEN 'S' THEN -1 ELSE atttypmod END),
                 jsonb_path_query_first(plan, '$.Plans ? (@."Parent Relationship" == "Outer")')
                     ->'Output'->>(row_number() OVER (ORDER BY attnum)::integer - 1)
          FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
          WHERE attrelid = relation AND attnum = ANY ((job->>'assigned')::smallint[]))
         AS assigned (name, category, type, value)
    HAVING every(category <> 'C') AND code !~ '[[:<:]]collate[[:>:]]';
    trial := format('EXPLAIN SELECT (%s) FROM %s', settled, job->>'target');
    BEGIN
        PERFORM set_config('search_path', job->>'path', true);
        EXECUTE trial;
        SET LOCAL search_path = pg_catalog, pg_temp;
    EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
        settled := NULL;
        spelled := NULL;
    END;

    IF code ~ clock THEN
        again := regexp_replace(COALESCE(spelled, again), clock || unquoted, later, 'gi');
        settled := NULL;
    ELSIF (job->'triggers')::boolean THEN
        settled := NULL;
    ELSIF NOT EXISTS (SELECT FROM pg_proc WHERE oid = ANY (functions) AND provolatile = 'v')
          AND plan->>'Alias' ~ '^[[:alnum:]_]+$' AND NOT EXISTS (
        SELECT FROM regexp_matches(translate(lower(again), '"', ''),
                                   '([[:alnum:]_]+)(?:[.]([[:alnum:]_]+))?', 'g') m
        WHERE lower(plan->>'Alias') = ANY (m) AND NOT EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = relation AND lower(attname) = m[2]
            HAVING every(attname <> ALL (changing))))
    THEN
        -- Every row is settled if no new value goes by a changing column.  None is named with the
        -- table's name before it, and a bare name would be ambiguous here.
        trial := format(E'EXPLAIN UPDATE %s SET %s\nFROM (SELECT %s) AS coord_twin',
                        job->>'target', again,
                        (SELECT string_agg(format('0 AS %I', c), ', ') FROM unnest(changing) c));
        BEGIN
            PERFORM set_config('search_path', job->>'path', true);
            EXECUTE trial;
            SET LOCAL search_path = pg_catalog, pg_temp;
            settled := 'true';
        EXCEPTION WHEN syntax_error_or_access_rule_violation THEN
        END;
    END IF;

    job := job || jsonb_build_object(
        'settled', COALESCE(settled, 'false'), 'again', again,
        'still', regexp_replace(job->>'condition', clock || unquoted, later, 'gi'));
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_key(INOUT job jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target   text := job->>'target';
    index    record;
    part     record;
    key      jsonb;
    base     regtype;
    type     text;
    value    text;
    nulls    boolean;
    changed  boolean := false;
    has_rows boolean;
BEGIN
    <<indexes>>
    FOR index IN
        SELECT i.*, columns && (job->>'assigned')::smallint[] AS assigned
        FROM pg_index i JOIN pg_class c ON c.oid = indexrelid JOIN pg_am am ON am.oid = relam,
             LATERAL (SELECT indkey[:indnkeyatts - 1]) AS k (columns)
        WHERE indrelid = (job->>'relation')::oid AND indisunique AND indisvalid AND indpred IS NULL
          AND amname = 'btree'
        ORDER BY columns <@ ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = indrelid
                                  AND attnotnull AND attgenerated = '') DESC,
                 indisprimary DESC, indnkeyatts, indexrelid
    LOOP
        changed := changed OR index.assigned;
        CONTINUE WHEN index.assigned;
        key := '[]';
        FOR part IN
            SELECT pg_get_indexdef(index.indexrelid, n + 1, false) AS code, opcfamily, opcintype,
                   index.indoption[n] IN (1, 2) AS nulls_first,
                   (SELECT format(' COLLATE %s.%I', collnamespace::regnamespace, collname)
                    FROM pg_collation WHERE oid = index.indcollation[n]) AS collated
            FROM generate_series(0, index.indnkeyatts - 1) n
            JOIN pg_opclass o ON o.oid = index.indclass[n] ORDER BY n
        LOOP
            -- NOT NULL may be unvalidated, or dropped in a child.  COALESCE strips a domain.
            EXECUTE format('SELECT pg_typeof(COALESCE((SELECT %1$s FROM %2$s LIMIT 0), NULL)),
                                   EXISTS (SELECT FROM %2$s WHERE (%1$s) IS NULL)',
                           part.code, target) INTO base, nulls;
            CONTINUE indexes WHEN nulls;

            SELECT format('%s.%I', typnamespace::regnamespace, typname) INTO type FROM pg_type
            WHERE oid IN (part.opcintype, base) AND typtype <> 'p' ORDER BY oid = base LIMIT 1;
            value := format('(%s)::%s%s', part.code, type, part.collated);
            key := key || (
                SELECT jsonb_build_object('value', value, 'type', type)
                       || jsonb_object_agg(('{<,<=,=,>=,>}'::text[])[amopstrategy],
                                           format('%s %s ', value, name))
                       || jsonb_object_agg(
                              CASE amopstrategy WHEN 1 THEN 'up' ELSE 'down' END,
                              format('%s USING %s NULLS %s', value, name,
                                     CASE WHEN part.nulls_first = (amopstrategy = 1)
                                          THEN 'FIRST' ELSE 'LAST' END))
                          FILTER (WHERE amopstrategy IN (1, 5))
                FROM pg_amop JOIN pg_operator o ON o.oid = amopopr,
                     format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) name
                WHERE amopfamily = part.opcfamily
                  AND amoplefttype = part.opcintype AND amoprighttype = part.opcintype);
        END LOOP;
        job := job || jsonb_build_object('key', key, 'todo', '[{"scope": "true"}]'::jsonb);
        RETURN;
    END LOOP;

    EXECUTE format('SELECT EXISTS (TABLE %s)', target) INTO has_rows;
    IF changed THEN
        RAISE invalid_parameter_value USING CONSTRAINT = 'coord_backfill_depends',
            MESSAGE = format('coord_backfill cannot change the only key of %s', target),
            DETAIL = 'A later batch could meet the row again.';
    ELSIF has_rows THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('table %s has no unique key without nulls', target),
            DETAIL = 'coord_backfill goes along such a key.';
    END IF;
    job['todo'] := '[]';
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_probe(
    job jsonb, part jsonb, filter text, direction text, skipped bigint, OUT literal text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- The constant needs these settings, and the filter must not see them.
    query  text := format(
        'SELECT pg_catalog.format(''%%L::%%s'', value, %L,
                                  pg_catalog.set_config(''datestyle'', ''ISO'', true),
                                  pg_catalog.set_config(''extra_float_digits'', ''3'', true))
         FROM (SELECT %s FROM %s WHERE %s ORDER BY %s OFFSET %s LIMIT 1) AS hit (value)',
        part->>'type', part->>'value', job->>'target', filter, part->>direction, skipped);
    style  text := current_setting('datestyle');
    digits text := current_setting('extra_float_digits');
BEGIN
    PERFORM set_config('search_path', job->>'path', true);
    EXECUTE query INTO literal;
    SET LOCAL search_path = pg_catalog, pg_temp;
    PERFORM set_config('datestyle', style, true), set_config('extra_float_digits', digits, true);
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_next(INOUT job jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    probe  text := format('SELECT %s.coord_backfill_probe($1, $2, $3, $4, $5)', job->>'home');
    up     CONSTANT text := 'up';
    todo   jsonb := job->'todo';
    size   bigint := (job->'size')::bigint;
    stride bigint := (job->'stride')::bigint;
    wanted text := CASE WHEN stride > 1 THEN format(E' AND (%s\n)', job->>'condition') ELSE '' END;
    depth  integer;
    part   jsonb;
    scope  text;
    range  text;
    first  text;
    beyond text;
    bound  text;
    plan   text;
BEGIN
    -- A policy that admits every row leaves no trace in the plan.
    IF row_security_active((job->>'relation')::oid) THEN
        EXECUTE format('EXPLAIN (FORMAT JSON) SELECT FROM %s FOR UPDATE', job->>'target') INTO plan;
        IF plan ~ '(Filter|Cond)":' THEN
            RAISE insufficient_privilege USING
                MESSAGE = format('row security could hide rows of %s from coord_backfill',
                                 job->>'target'),
                HINT = 'Use a role that bypasses row security, or has a policy USING (true).';
        END IF;
    END IF;

    WHILE range IS NULL AND todo <> '[]' LOOP
        depth := jsonb_array_length(todo) - 1;
        part := job->'key'->depth;
        scope := todo->depth->>'scope';

        -- Rows that are added at the end meanwhile must not keep it going.
        IF NOT todo->depth ? 'rest' THEN
            EXECUTE probe INTO bound USING job, part, scope, 'down'::text, 0::bigint;
            scope := concat(scope, ' AND ', COALESCE(part->>'<=' || bound, 'false'));
            todo[depth] := jsonb_build_object('scope', scope, 'rest', 'true');
        END IF;

        -- Pass finished rows while no lock is held.  But only a batch can tell whether a function
        -- in the condition reads the table, so then they stay in the range.
        range := concat(scope, ' AND ', todo->depth->>'rest');
        EXECUTE probe INTO first USING job, part, range || wanted, up, 0::bigint;
        IF NOT (job->'opaque')::boolean THEN
            range := scope || ' AND ' || (part->>'>=') || first;
        END IF;
        job['then'] := todo - depth;
        IF first IS NULL THEN
            todo := CASE WHEN range IS NULL THEN todo - depth ELSE todo END;
            CONTINUE;
        END IF;

        IF job->'key'->(depth + 1) IS NOT NULL THEN
            bound := concat(scope, ' AND ', part->>'=', first);
            EXECUTE probe INTO beyond USING job, part, bound, up, size;
            IF beyond IS NOT NULL THEN
                todo[depth]['rest'] := to_jsonb(part->>'>' || first);
                todo := todo || jsonb_build_object('scope', bound);
                range := NULL;
                CONTINUE;
            END IF;
        END IF;

        scope := concat(scope, ' AND ', part->>'>', first);
        EXECUTE probe INTO beyond USING job, part, scope, up, size * stride - 1;
        IF stride > 1 THEN
            EXECUTE probe INTO bound
            USING job, part, concat(scope, ' AND ' || (part->>'<') || beyond, wanted), up, size - 1;
            beyond := COALESCE(bound, beyond);
        END IF;
        IF beyond IS NOT NULL THEN
            range := concat(range, ' AND ', part->>'<', beyond);
            job['then'] := jsonb_set(todo, '{-1,rest}', to_jsonb(part->>'>=' || beyond));
        END IF;
    END LOOP;
    job := jsonb_strip_nulls(job || jsonb_build_object('todo', todo, 'range', range, 'at', first));
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_update(job jsonb, OUT updated bigint, OUT writers xid[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    statement text := format(
        E'WITH coord_rows AS (UPDATE %1$s SET %2$s\nWHERE %3$s AND (%4$s\n) RETURNING %3$s AS stays)
          SELECT n, stay, ARRAY(SELECT l FROM pg_catalog.pg_locks l WHERE n IS NOT NULL
                                AND pid OPERATOR(pg_catalog.=) pg_catalog.pg_backend_pid())
          FROM (SELECT pg_catalog.count(*), pg_catalog.every(stays IS TRUE) FROM coord_rows)
               AS batch (n, stay)',
        job->>'target', job->>'assignments', job->>'range', job->>'condition');
    counter CONSTANT text := 'SELECT sum(pg_stat_get_xact_tuples_inserted(t)
        + pg_stat_get_xact_tuples_updated(t) + pg_stat_get_xact_tuples_deleted(t))
        FROM unnest($1) t';
    tables  oid[] := (job->>'tables')::oid[];
    before  bigint;
    after   bigint;
    stayed  boolean;
    locks   pg_locks[];
    reread  regclass;
BEGIN
    EXECUTE counter INTO before USING tables;
    PERFORM set_config('search_path', job->>'path', true);
    EXECUTE statement INTO updated, stayed, locks;
    SET CONSTRAINTS ALL IMMEDIATE;
    SET LOCAL search_path = pg_catalog, pg_temp;
    EXECUTE counter INTO after USING tables;

    writers := ARRAY(SELECT transactionid FROM unnest(locks) WHERE locktype = 'transactionid');
    WITH written AS (
        SELECT relation FROM pg_locks
        WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock' AND relation <> ALL (tables))
    SELECT c.oid INTO reread FROM unnest(locks) l JOIN pg_class c ON c.oid = l.relation
    WHERE relkind IN ('r', 'f')
      AND CASE WHEN c.oid = ANY (tables) THEN NOT (job->'reads_itself')::boolean
               ELSE c.oid IN (TABLE written) END
      -- The check of a foreign key, as for a row that a trigger logs, is no such read.
      AND (l.mode = 'AccessShareLock' OR l.mode = 'RowShareLock' AND NOT EXISTS (
               SELECT FROM pg_constraint WHERE confrelid = c.oid AND conrelid IN (TABLE written)));

    IF reread IS NOT NULL OR NOT stayed OR after - before > updated THEN
        RAISE invalid_parameter_value USING CONSTRAINT = 'coord_backfill_depends',
            MESSAGE = format('the result for %s could depend on the batches', job->>'target'),
            DETAIL = CASE WHEN reread IS NOT NULL
                          THEN format('Each batch would read what the earlier ones wrote to %s.',
                                      reread)
                          WHEN NOT stayed THEN 'The update moves the key of a row.'
                          ELSE 'The update causes further writes to the table.' END,
            HINT = 'Look at the table''s triggers, and at the functions that the update calls. '
                   'Pass a function the columns that it needs.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_repeats(job jsonb, writers xid[], OUT repeats boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    finished text := format(
        E'%s AND xmin OPERATOR(pg_catalog.=) ANY (%L::pg_catalog.xid[]) AND (%s\n)',
        job->>'range', writers, job->>'still');
    look  text := format('SELECT NOT pg_catalog.every(%s) FROM %s WHERE %s',
                         job->>'settled', job->>'target', finished);
    -- Unlike EXCEPT it needs no equality, and unlike NOT EXISTS it cannot be a nested loop.
    trial text := format(
        E'WITH coord_old AS MATERIALIZED (SELECT ROW(%1$s) AS was FROM %2$s WHERE %3$s),
               coord_new AS (UPDATE %2$s SET %4$s\nWHERE %3$s RETURNING ROW(%1$s) AS became)
          SELECT EXISTS (SELECT FROM coord_new FULL JOIN coord_old
                         ON was OPERATOR(pg_catalog.*=) became
                         WHERE pg_catalog.num_nulls(was) OPERATOR(pg_catalog.=) 1)',
        (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
         WHERE attrelid = (job->>'relation')::oid AND attnum > 0 AND NOT attisdropped),
        job->>'target', finished, job->>'again');
BEGIN
    PERFORM set_config('search_path', job->>'path', true);
    EXECUTE look INTO repeats;
    IF repeats THEN
        EXECUTE trial INTO repeats;
    END IF;
    RAISE SQLSTATE 'DC000';
EXCEPTION
    WHEN SQLSTATE 'DC000' THEN
    WHEN data_exception OR integrity_constraint_violation OR raise_exception THEN
        repeats := true;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_backfill_batch(INOUT job jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    size     bigint := (job->'size')::bigint;
    stride   integer := (job->'stride')::integer;
    total    bigint := (job->'total')::bigint;
    batch_ms double precision := (job->'batch_ms')::double precision;
    began    numeric := extract(epoch FROM clock_timestamp());
    ended    numeric;
    updated  bigint;
    writers  xid[];
    repeats  boolean;
    speed    double precision; -- how many times it would have fitted its time
BEGIN
    -- While a batch waits for a row, others wait for the rows that it has.  So it soon gives up
    -- and is halved, and only a single row is waited for as long as the caller's timeout.
    PERFORM set_config('lock_timeout', COALESCE(LEAST(
        NULLIF((job->'lock_timeout')::integer, 0),
        CASE WHEN size > 1 THEN ceil(batch_ms / 4)::integer END), 0)::text, true);
    BEGIN
        EXECUTE format('SELECT * FROM %s.coord_backfill_update($1)', job->>'home')
        INTO updated, writers USING job;
        IF updated > 0 AND job->>'settled' <> 'true' THEN
            EXECUTE format('SELECT %s.coord_backfill_repeats($1, $2)', job->>'home')
            INTO repeats USING job, writers;
        END IF;
    EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
        IF size = 1 THEN
            RAISE;
        END IF;
        job := job || jsonb_build_object('size', size / 2, 'pause', 0);
        RETURN;
    END;
    IF repeats THEN
        RAISE invalid_parameter_value USING CONSTRAINT = 'coord_backfill_repeats',
            MESSAGE = format('a second call would change finished rows of %s again',
                             job->>'target'),
            DETAIL = format('They still meet the condition. This batch was rolled back, and %s '
                            'rows before it stay updated.', total),
            HINT = 'Give a condition that leaves out finished rows, such as "new_column IS NULL".';
    END IF;

    ended := extract(epoch FROM clock_timestamp());
    IF ended > (job->'reported')::numeric + 5 THEN
        RAISE NOTICE 'backfill of % has updated % rows, and is at key %',
            job->>'target', total, job->>'at';
        job['reported'] := to_jsonb(ended);
    END IF;

    -- Grow only as far as the rows that were really updated have shown to be safe.
    speed := batch_ms / GREATEST(0.001, (ended - began) * 1250);
    job := job || jsonb_build_object(
        'todo', job->'then', 'total', total + updated,
        'size', CASE WHEN speed < 1 THEN GREATEST(1, size * speed)
                     ELSE GREATEST(size, LEAST(size * 2, updated * speed)) END::bigint,
        'stride', CASE WHEN updated * 2 < size THEN LEAST(stride * 2, 64)
                       WHEN updated < size THEN stride ELSE GREATEST(stride / 2, 1) END,
        'pause', CASE WHEN job->'then' = '[]' THEN 0 ELSE (job->'pause_ms')::numeric / 1000 END);
END $$;

GRANT EXECUTE ON FUNCTION @schema@.coord_backfill_begin, @schema@.coord_backfill_explain, @schema@.coord_backfill_inputs,
    @schema@.coord_backfill_outputs, @schema@.coord_backfill_key, @schema@.coord_backfill_probe, @schema@.coord_backfill_next,
    @schema@.coord_backfill_update, @schema@.coord_backfill_repeats, @schema@.coord_backfill_batch TO PUBLIC;

CREATE OR REPLACE PROCEDURE @schema@.coord_backfill(
    relation regclass, assignments text, condition text DEFAULT 'true',
    batch_ms double precision DEFAULT 100, pause_ms double precision DEFAULT 0)
LANGUAGE plpgsql AS $$
DECLARE
    -- The portable edition is no extension, and its installer writes its schema here.
    home pg_catalog.text := COALESCE(
        (SELECT extnamespace::pg_catalog.regnamespace::pg_catalog.text
         FROM pg_catalog.pg_extension WHERE extname OPERATOR(pg_catalog.=) 'dbcoord'), '@schema@');
    job  pg_catalog.jsonb := pg_catalog.jsonb_build_object(
        'home', home, 'path', pg_catalog.current_setting('search_path'),
        'relation', relation::pg_catalog.oid, 'assignments', assignments, 'condition', condition,
        'batch_ms', batch_ms, 'pause_ms', pause_ms);
BEGIN
    EXECUTE pg_catalog.format('SELECT %s.coord_backfill_begin($1)', home) INTO job USING job;
    EXECUTE pg_catalog.format('SELECT %s.coord_backfill_inputs($1)', home) INTO job USING job;
    EXECUTE pg_catalog.format('SELECT %s.coord_backfill_outputs($1)', home) INTO job USING job;
    COMMIT;
    EXECUTE pg_catalog.format('SELECT %s.coord_backfill_key($1)', home) INTO job USING job;
    LOOP
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        EXECUTE pg_catalog.format('SELECT %s.coord_backfill_next($1)', home) INTO job USING job;
        EXIT WHEN job['range'] IS NULL;

        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
        EXECUTE pg_catalog.format('SELECT %s.coord_backfill_batch($1)', home) INTO job USING job;
        COMMIT;
        PERFORM pg_catalog.pg_sleep(job['pause']::double precision);
    END LOOP;
    COMMIT;
    RAISE NOTICE 'backfill of % has updated % rows, and is done', relation, job['total'];
END $$;

--
-- Rights
--
-- Without event triggers nothing can limit GRANT ON ALL TABLES, so the tables check their writers
-- themselves.  A role with the TRIGGER privilege can replace a plain trigger, but neither a
-- constraint trigger nor a check.
--

-- Call this before writing a table: the writer lends its rights to the table's triggers, and to
-- those of tables that refer to it.  The lock keeps new ones away.
--
-- An old snapshot hides new triggers, but a table's first trigger or a GRANT changes its row in
-- pg_class.  So the tables that SECURITY DEFINER functions write, where a caller could arrange such
-- a snapshot, must have no trigger of ours.
CREATE OR REPLACE FUNCTION @schema@.coord_check_triggers(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    old_snapshot boolean := current_setting('transaction_isolation') NOT LIKE 'read %'
        AND relation IN ('@schema@.coord_lease_store', '@schema@.coord_schedules');
    class record;
    opened boolean;
    culprit name;
BEGIN
    EXECUTE format('LOCK %s IN ROW EXCLUSIVE MODE', relation);
    SELECT ctid, relowner, relacl, relhastriggers INTO class FROM pg_class WHERE oid = relation;
    IF old_snapshot AND (class.ctid = currtid2('pg_catalog.pg_class', class.ctid)) IS NOT TRUE THEN
        RAISE serialization_failure USING HINT = 'Retry the transaction.',
            MESSAGE = format('table %s was altered after this transaction''s snapshot', relation);
    ELSIF NOT class.relhastriggers THEN
        RETURN;
    END IF;

    -- A trigger has no owner.  Whoever may make one can also misuse the owner's functions.
    opened := EXISTS (SELECT FROM aclexplode(class.relacl)
                      WHERE privilege_type IN ('TRIGGER', 'REFERENCES')
                        AND (grantee = 0 OR NOT pg_has_role(grantee, class.relowner, 'USAGE')));
    SELECT tgname INTO culprit
    FROM pg_trigger JOIN pg_proc p ON p.oid = tgfoid LEFT JOIN pg_class c ON c.oid = tgconstrrelid
    WHERE tgrelid = relation
      AND (tgqual IS NOT NULL
           OR NOT pg_has_role(proowner, class.relowner, 'USAGE')
           OR NOT pg_has_role(c.relowner, class.relowner, 'USAGE')
           OR (opened AND NOT (prosecdef OR tgisinternal OR starts_with(proname, 'coord_'))));
    IF FOUND OR (opened AND old_snapshot) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('dbcoord cannot write to table %s, because %s may be another role''s',
                             relation, COALESCE('trigger ' || quote_ident(culprit), 'a trigger')),
            HINT = 'Revoke TRIGGER and REFERENCES on the table from other roles.  Drop their '
                   'triggers and foreign keys, and any trigger with a WHEN clause.';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION @schema@.coord_check_writer(relation regclass) RETURNS void
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF NOT pg_has_role('pg_database_owner', 'USAGE') AND NOT EXISTS (
        SELECT FROM pg_class WHERE oid = relation AND pg_has_role(relowner, 'USAGE'))
    THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('permission denied for table %s', relation),
            DETAIL = 'Only the owner may write it, whatever was granted.';
    END IF;
END $$;

-- An UPDATE does not wait for the transactions that have checked a lease, so it must not give the
-- lease to another.  A restore makes the indexes last, and without them each row would cost a scan.
CREATE OR REPLACE FUNCTION @schema@.coord_check_lease(
    token bigint, scope text, id text, owner text, rolname text, expires_at timestamptz)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
#variable_conflict use_variable
BEGIN
    PERFORM @schema@.coord_check_writer('@schema@.coord_lease_store');
    IF expires_at > clock_timestamp() AND to_regclass('@schema@.coord_lease_store_name') IS NOT NULL
       AND EXISTS (SELECT FROM @schema@.coord_lease_store s
                   WHERE (s.token = token OR (s.id = id AND s.scope = scope))
                     AND (s.token, s.scope, s.id, s.owner, s.rolname)
                         <> (token, scope, id, owner, rolname))
       AND NOT (SELECT rolsuper FROM pg_roles r WHERE r.rolname = CURRENT_USER)
    THEN
        RAISE feature_not_supported USING
            MESSAGE = 'cannot change the token, name or owner of a lease',
            HINT = 'Release the lease, and let its next owner acquire it.';
    END IF;

    -- Sequences are not replicated, and tokens must rise after a switchover too.  A row with no
    -- scope is a probe for a caller's token, which may be any number.
    IF scope <> '' AND token > COALESCE(pg_sequence_last_value('@schema@.coord_lease_tokens'), 0)
    THEN
        PERFORM setval('@schema@.coord_lease_tokens', GREATEST(token, last_value))
        FROM @schema@.coord_lease_tokens;
    END IF;
    RETURN true;
END $$;

DO $$ BEGIN
    ALTER TABLE @schema@.coord_lease_store ADD CONSTRAINT protected
    CHECK (@schema@.coord_check_lease(token, scope, id, owner, rolname, expires_at));
EXCEPTION WHEN duplicate_object THEN END $$;

-- Limits that are stored already may stay, as they hold again after a move to the extension.
CREATE OR REPLACE FUNCTION @schema@.coord_setting_changed() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    unkept text;
BEGIN
    PERFORM @schema@.coord_check_writer(TG_RELID);
    IF TG_LEVEL = 'STATEMENT' THEN
        PERFORM @schema@.coord_check_triggers(TG_RELID);
        RETURN NULL;
    END IF;

    SELECT name INTO unkept FROM unnest('{max_waiters,max_hold_ms,log_hold_ms}'::text[]) AS name
    WHERE to_jsonb(NEW) ->> name <> COALESCE(to_jsonb(OLD) ->> name, '');
    IF FOUND THEN
        RAISE feature_not_supported USING
            MESSAGE = format('the portable edition cannot keep the limit %s', unkept),
            HINT = 'Leave it null.  Of the policy, this edition has only timeout_ms.';
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER changing BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON @schema@.coord_policy
    EXECUTE FUNCTION @schema@.coord_setting_changed();
DO $$ BEGIN
    CREATE CONSTRAINT TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON @schema@.coord_policy
    FOR EACH ROW EXECUTE FUNCTION @schema@.coord_setting_changed();
EXCEPTION WHEN duplicate_object THEN END $$;
CREATE OR REPLACE TRIGGER changing BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON @schema@.coord_exclusive_keys
    EXECUTE FUNCTION @schema@.coord_setting_changed();
DO $$ BEGIN
    CREATE CONSTRAINT TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON @schema@.coord_exclusive_keys
    FOR EACH ROW EXECUTE FUNCTION @schema@.coord_setting_changed();
EXCEPTION WHEN duplicate_object THEN END $$;

DO $$
BEGIN
    IF EXISTS (SELECT FROM @schema@.coord_policy
               WHERE num_nonnulls(max_waiters, max_hold_ms, log_hold_ms) > 0) THEN
        RAISE WARNING 'coord_policy has limits that the portable edition does not keep' USING
            ERRCODE = 'feature_not_supported',
            HINT = 'Set max_waiters, max_hold_ms and log_hold_ms to null.';
    END IF;
END $$;

--
-- Views
--

-- One row for each lock, with its flags folded into its mode and its marks left out.
CREATE OR REPLACE FUNCTION @schema@.coord_folded_locks()
RETURNS TABLE (pid integer, key bigint, pair boolean, mode text, granted boolean,
               since timestamptz, permit integer)
LANGUAGE sql SET search_path FROM CURRENT AS $$
    WITH locks AS MATERIALIZED (
        SELECT *, key & ~((2047::bigint << 32) | 2047) AS family FROM @schema@.coord_advisory_locks())
    SELECT l.pid, l.key, l.pair,
           CASE WHEN NOT l.shared THEN 'exclusive'
                WHEN l.pair OR (f.key = @schema@.coord_pair(l.key, 1)) = f.shared THEN 'shared'
                WHEN f.key IS NULL THEN 'intent shared' ELSE 'intent exclusive' END,
           l.granted AND every(f.granted) IS NOT FALSE, COALESCE(l.waitstart, max(f.waitstart)),
           CASE WHEN l.pair AND f.key IS NOT NULL THEN (l.key & 2047)::integer END
    FROM locks l
    LEFT JOIN locks f ON (f.pid, f.family) = (l.pid, l.family) AND l.pair <> f.pair
         AND CASE WHEN l.pair THEN f.shared
                  ELSE l.shared AND f.key IN (@schema@.coord_pair(l.key, 1), @schema@.coord_pair(l.key, 2)) END
    WHERE NOT EXISTS (SELECT FROM locks b WHERE (b.pid, b.family) = (l.pid, l.family)
                      AND l.pair AND NOT b.pair AND @schema@.coord_high(l.key # b.key) <> 0)
    GROUP BY 1, 2, 3, 4, 7, l.granted, l.waitstart
$$;

CREATE OR REPLACE VIEW @schema@.coord_locks AS
    SELECT NULLIF(pid, 0) AS pid, current_database() AS datname, usename, application_name, state,
           NULL::text AS scope, NULL::text AS id,
           CASE WHEN pair THEN @schema@.coord_low(key) ELSE key END AS key,
           CASE WHEN pair THEN @schema@.coord_high(key) END AS key_class,
           mode, NULL::boolean AS session, granted, NULL::bigint AS hold_count,
           since, clock_timestamp() - since AS duration,
           CASE WHEN NOT granted THEN pg_blocking_pids(pid) END AS blocked_by, permit
    FROM @schema@.coord_folded_locks() LEFT JOIN pg_stat_activity USING (pid);

CREATE OR REPLACE VIEW @schema@.coord_blockers AS
    WITH RECURSIVE waits AS MATERIALIZED (
        SELECT pid, locktype, waitstart, pg_blocking_pids(pid) AS blockers
        FROM pg_locks WHERE NOT granted
    ), reached (pid) AS (
        SELECT pid FROM waits WHERE locktype = 'advisory'
        UNION SELECT unnest(blockers) FROM reached JOIN waits USING (pid)
    ), behind (root, pid) AS (
        SELECT pid, pid FROM reached WHERE pid NOT IN (SELECT pid FROM waits)
        UNION SELECT root, w.pid FROM behind b JOIN waits w ON b.pid = ANY (blockers)
    )
    SELECT NULLIF(root, 0) AS pid, NULL::text AS gid, datname, usename, application_name,
           client_addr, state, xact_start, query, waiters, longest_wait
    FROM (SELECT root, count(*)::integer AS waiters,
                 date_part('epoch', clock_timestamp() - min(waitstart)) * 1000 AS longest_wait
          FROM behind JOIN waits USING (pid) GROUP BY root) roots
    LEFT JOIN pg_stat_activity ON pid = root;

GRANT SELECT ON @schema@.coord_locks, @schema@.coord_blockers, @schema@.coord_leases, @schema@.coord_steps, @schema@.coord_schedules,
    @schema@.coord_policy, @schema@.coord_lease_store, @schema@.coord_lease_tokens, @schema@.coord_exclusive_keys TO PUBLIC;

COMMENT ON FUNCTION @schema@.coord_key IS 'the advisory lock key of scope:id';
COMMENT ON TABLE @schema@.coord_policy IS 'limits by scope; NULL means not set';
COMMENT ON FUNCTION @schema@.coord_lock IS
    'take the lock scope:id within timeout_ms, or raise 55P03';
COMMENT ON FUNCTION @schema@.coord_try_lock IS
    'take the lock scope:id within timeout_ms, or return false';
COMMENT ON FUNCTION @schema@.coord_lock_many IS
    'take all of these locks within timeout_ms, or take none and raise 55P03';
COMMENT ON FUNCTION @schema@.coord_try_lock_many IS
    'take all of these locks within timeout_ms, or take none and return false';
COMMENT ON PROCEDURE @schema@.coord_lock_acquire IS
    'take the lock scope:id for the session, waiting with no snapshot';
COMMENT ON FUNCTION @schema@.coord_unlock IS
    'release the newest session hold on scope:id, with its intents';
COMMENT ON FUNCTION @schema@.coord_held IS
    'whether this connection holds scope:id in that mode or a stronger one';
COMMENT ON FUNCTION @schema@.coord_semaphore_acquire IS
    'take a permit of scope:id within timeout_ms and return its number, or raise 55P03';
COMMENT ON FUNCTION @schema@.coord_try_semaphore_acquire IS
    'take a permit of scope:id within timeout_ms and return its number, or NULL';
COMMENT ON PROCEDURE @schema@.coord_permit_acquire IS
    'take a permit of scope:id for the session, waiting with no snapshot';
COMMENT ON FUNCTION @schema@.coord_semaphore_held IS
    'whether this connection holds a permit of scope:id';
COMMENT ON FUNCTION @schema@.coord_semaphore_release IS
    'release the newest session permit of scope:id, with its intents';
COMMENT ON FUNCTION @schema@.coord_unlock_all IS
    'release and count all session holds; guards and stock advisory locks stay';
COMMENT ON FUNCTION @schema@.coord_migrate_guard IS
    'wait for this connection''s turn to migrate, and apply migration settings';
COMMENT ON FUNCTION @schema@.coord_try_migrate_guard IS
    'take the migration guard within timeout_ms, or return false';
COMMENT ON PROCEDURE @schema@.coord_migrate_acquire IS
    'take the migration guard for the session, waiting with no snapshot';
COMMENT ON FUNCTION @schema@.coord_migrate_release IS
    'release the migration guard, and bring back the earlier settings';
COMMENT ON FUNCTION @schema@.coord_ddl IS 'run one statement paced, or raise 55P03';
COMMENT ON TABLE @schema@.coord_steps IS
    'steps recorded by coord_once; delete a row to have its step done again';
COMMENT ON FUNCTION @schema@.coord_step_done IS
    'whether the step is recorded; does not wait for one that is being done';
COMMENT ON FUNCTION @schema@.coord_once IS
    'true to the one transaction that is to do the step';
COMMENT ON TABLE @schema@.coord_schedules IS
    'the last period that coord_due gave out for each name; delete a row to make it due again';
COMMENT ON FUNCTION @schema@.coord_local_origin
    IS 'the origin with which the periods of coord_due follow the clock of a time zone';
COMMENT ON FUNCTION @schema@.coord_due
    IS 'true to one caller in each period, and false at once to all others';
COMMENT ON SEQUENCE @schema@.coord_lease_tokens IS 'the source of fencing tokens';
COMMENT ON TABLE @schema@.coord_lease_store IS
    'leases, and expired ones not yet swept; delete a row to take a lease away';
COMMENT ON VIEW @schema@.coord_leases IS 'live leases';
COMMENT ON FUNCTION @schema@.coord_lease_acquire IS
    'take the lease scope:id and return its fencing token, or NULL';
COMMENT ON FUNCTION @schema@.coord_semaphore_lease IS
    'lease a permit of scope:id and return its fencing token, or NULL';
COMMENT ON FUNCTION @schema@.coord_lease_renew IS
    'make a live lease last ttl_ms from now; false if it is lost';
COMMENT ON FUNCTION @schema@.coord_lease_release IS
    'give a lease up; returns whether it was live';
COMMENT ON FUNCTION @schema@.coord_lease_check IS
    'raise if the lease is lost; else bar a takeover until this transaction ends';
COMMENT ON FUNCTION @schema@.coord_backfill_begin IS 'part of coord_backfill: check the call';
COMMENT ON FUNCTION @schema@.coord_backfill_explain IS 'part of coord_backfill: find what its text uses';
COMMENT ON FUNCTION @schema@.coord_backfill_inputs IS 'part of coord_backfill: check what its text reads';
COMMENT ON FUNCTION @schema@.coord_backfill_outputs IS 'part of coord_backfill: prepare to check each batch';
COMMENT ON FUNCTION @schema@.coord_backfill_key IS 'part of coord_backfill: choose the key to go along';
COMMENT ON FUNCTION @schema@.coord_backfill_probe IS 'part of coord_backfill: read a key';
COMMENT ON FUNCTION @schema@.coord_backfill_next IS 'part of coord_backfill: find the next batch';
COMMENT ON FUNCTION @schema@.coord_backfill_update IS 'part of coord_backfill: update the rows of a batch';
COMMENT ON FUNCTION @schema@.coord_backfill_repeats IS 'part of coord_backfill: try a batch a second time';
COMMENT ON FUNCTION @schema@.coord_backfill_batch IS 'part of coord_backfill: run and time a batch';
COMMENT ON PROCEDURE @schema@.coord_backfill IS
    'update a table along a unique key, in batches that are each committed';
COMMENT ON VIEW @schema@.coord_locks IS 'locks held or awaited now';
COMMENT ON VIEW @schema@.coord_blockers IS
    'connections and prepared transactions at the root of a wait';

CREATE OR REPLACE FUNCTION @schema@.coord_portable_version() RETURNS text LANGUAGE sql STABLE RETURN '1.2';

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
    missing := ARRAY(SELECT name FROM unnest('{coord_policy,coord_exclusive_keys,coord_steps,coord_schedules,coord_lease_tokens,coord_lease_store,coord_leases,coord_locks,coord_blockers}'::text[]) name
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
              AND relname = ANY (CASE WHEN installed = '1.1' THEN '{coord_policy,coord_exclusive_keys,coord_steps,coord_schedules,coord_lease_tokens,coord_lease_store,coord_leases,coord_locks,coord_blockers}' ELSE missing END)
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
