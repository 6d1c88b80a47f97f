--
-- Refusing a lock that would protect nothing
--
-- SQL cannot see its caller's plan, so we go by the statement's text.  Nor can it see a
-- transaction block, only whether the transaction began with this very message.
--

-- A statement without its comments and strings.  For an EXECUTE, that which was prepared.
CREATE FUNCTION coord_code(statement text) RETURNS text LANGUAGE plpgsql STABLE AS $$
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
CREATE FUNCTION coord_names_in(code text, pattern text) RETURNS name[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN hit[1] LIKE '"%' THEN btrim(hit[1], '"') ELSE lower(hit[1]) END::name
        FROM regexp_matches(
            code COLLATE "C", replace(pattern, 'NAME', '(?:"[^"]+"|(?:[\w$]|[^\x01-\x7f])+)'),
            'gi') hit);
END $$;

-- The frames of the call stack that are not ours: none if the client's statement has called us.
CREATE FUNCTION coord_callers(stack text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN regexp_replace(stack COLLATE "C", '^.*PL/pgSQL[^\n]*coord_\w+\([^\n]*'
                      '(\n[^\n]*"coord_once"[^\n]*)?(\n[^\n]*portal[^\n]*$)?\n?', '');

-- Has the client sent one query, which touches no table and calls nothing that could work?
CREATE FUNCTION coord_is_idle(stack text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    code text COLLATE "C";
BEGIN
    IF coord_callers(stack) <> '' THEN
        RETURN false;
    END IF;
    code := coord_code(current_query());
    IF (code ~* '^[\s(]*(select|values|with|prepare|explain|copy)\M'
        AND code !~ ';\s*[^\s;]') IS NOT TRUE THEN
        RETURN false;
    END IF;
    PERFORM FROM pg_proc WHERE proname = ANY (coord_names_in(code, '(NAME)\s*\('))
        AND (provolatile = 'v' OR (provolatile = 's' AND oid >= 16384))
        AND proname !~ '^coord_(once|(try_)?(lock|lock_many|semaphore_acquire|migrate_guard))$';
    RETURN NOT FOUND AND NOT EXISTS (
        SELECT FROM pg_locks JOIN pg_class c ON c.oid = relation WHERE pid = pg_backend_pid()
        AND ((c.oid >= 16384 AND relname NOT LIKE 'coord\_%')
             OR relname = ANY (coord_names_in(code, '(NAME)'))));
END $$;

-- The text of the users' functions that have this volatility and one of these names.
CREATE FUNCTION coord_bodies(names name[], volatility "char") RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT string_agg(COALESCE(pg_get_function_sqlbody(oid), prosrc), E'\n;') FROM pg_proc
            WHERE proname = ANY (names) AND provolatile = volatility
              AND oid >= 16384 AND proname NOT LIKE 'coord\_%');
END $$;

-- Does the calling statement write, and also read rows other than those it updates or deletes?
-- A STABLE function reads on that statement's snapshot too, but may have yet to lock its tables.
CREATE FUNCTION coord_reads_other_rows(stack text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    callers text COLLATE "C" := coord_callers(stack);
    target CONSTANT text :=
        '\m(insert\s+into|merge\s+into|delete\s+from|update(?=\s[^()]*\sset\M))\s';
    source CONSTANT text := '(?:\m(?:from|join|using|table)\M|,)\s*(?:only\s+)?(?:NAME\.)?(NAME)';
    sql_function name := substring(callers FROM '^[^"\n]*"([^"\n]+)" \w+ \d+(?:\n|$)');
    code text COLLATE "C" := CASE WHEN callers = '' THEN current_query()
        WHEN sql_function IS NOT NULL THEN coord_bodies(ARRAY[sql_function], 'v')
        ELSE substring(split_part(callers, E'"\nPL/pgSQL', 1) FROM '^[^"\n]*"(.*)') END;
    sources name[];
BEGIN
    IF code IS NULL THEN -- the query of a FOR loop has no frame
        SELECT string_agg(statement, E'\n;') INTO code FROM pg_cursors WHERE name <> '';
    END IF;
    IF (code ~* 'insert|update|delete|merge|execute') IS NOT TRUE THEN
        RETURN false;
    END IF;
    FOREACH code IN ARRAY COALESCE(string_to_array(coord_code(code), ';'), '{}') LOOP
        CONTINUE WHEN code !~* 'coord_(try_)?(lock|lock_many|migrate_guard)"?\s*\('
                   OR code !~* target;
        sources := coord_names_in(regexp_replace(code, target, ' ', 'gi'), source);
        IF code ~* '\mwhen\s+not\s+matched\M' OR sources <> '{}' AND EXISTS (
            SELECT FROM pg_class c WHERE relname = ANY (sources) AND c.oid IN (
                SELECT relation FROM pg_locks WHERE pid = pg_backend_pid()
                AND mode IN ('AccessShareLock', 'RowShareLock'))) THEN
            RETURN true;
        END IF;
        sources := coord_names_in(
            coord_code(coord_bodies(coord_names_in(code, '(NAME)\s*\('), 's')), source);
        IF EXISTS (SELECT FROM pg_class WHERE relname = ANY (sources) AND oid >= 16384
                   AND relkind IN ('r', 'p', 'v', 'f')) THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;

-- Holders leave no trace here, so any transaction that has committed may have been one.
CREATE FUNCTION coord_snapshot_is_old() RETURNS boolean LANGUAGE plpgsql AS $$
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

CREATE FUNCTION coord_refuse_stale(what text, certain boolean) RETURNS void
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
CREATE FUNCTION coord_refuse_alone(what text, began numeric) RETURNS void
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
CREATE FUNCTION coord_refuse_claim() RETURNS void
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
CREATE FUNCTION coord_protects(what text, session boolean, waited boolean) RETURNS boolean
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
       AND coord_is_idle(stack)
    THEN
        IF session THEN
            RETURN true;
        ELSIF whole THEN
            PERFORM coord_refuse_alone(what, began);
        ELSIF EXISTS (SELECT FROM pg_cursors WHERE name = 'dbcoord_alone') THEN
            EXECUTE 'CLOSE dbcoord_alone';
        END IF;
        EXECUTE 'DECLARE dbcoord_alone CURSOR WITH HOLD FOR SELECT @schema@.'
                || format('coord_refuse_alone(%L, %s)', what, began);
    END IF;

    IF what <> 'a permit' AND (CASE isolation
        WHEN 'repeatable read' THEN coord_snapshot_is_old()
        WHEN 'serializable' THEN false ELSE coord_reads_other_rows(stack) END)
    THEN
        PERFORM coord_refuse_stale(what, waited AND isolation = 'repeatable read');
    END IF;
    RETURN true;
END $$;

-- The short cut for coord_protects: a client's SELECT, after BEGIN and under READ COMMITTED.
CREATE FUNCTION coord_is_plain_call(stack text) RETURNS boolean LANGUAGE sql
RETURN statement_timestamp() <> now() AND stack NOT LIKE E'%\n%' COLLATE "C"
   AND current_query() ILIKE 'select%' COLLATE "C" AND current_query() NOT LIKE '%;_%' COLLATE "C"
   AND current_setting('transaction_isolation') = 'read committed';
