
--
-- Backfills
--
-- A backfill keeps no record of its progress.  It is safe to repeat, and equal to one UPDATE,
-- because no batch commits unless:
--
-- * each of its rows has left the condition, or would stay as it is if updated again;
-- * it read nothing that a batch writes, but for each row's own columns;
-- * it wrote no other row of the table, and moved no key out of its range.
--
-- The procedure commits, so it can have no SET clause.  It leaves the work to functions that have
-- one, which pass a "job" along.  They call each other by EXECUTE, as the extension may be moved.
-- The caller's text must mean what it would in the caller's own UPDATE.  So it runs under the
-- caller's search_path, in statements whose every name of ours is qualified.
--

-- Adds to the job the "target" by name, the "tables" that have its rows, the numbers of the
-- "assigned" columns, and the names of all that are "changing" with them.
CREATE FUNCTION coord_backfill_begin(INOUT job jsonb)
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
COMMENT ON FUNCTION coord_backfill_begin IS 'part of coord_backfill: check the call';

-- The plan of the assignments and the expression "also".  It has no scan for the rows to be
-- updated, so each scan in it is a subquery's.  "code" is its expressions and the caller's text, in
-- lower case and without strings.  From that come the columns of other rows, where a whole row is
-- "*", and the functions.  An index scan would hide the columns of its predicate.
CREATE FUNCTION coord_backfill_explain(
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
COMMENT ON FUNCTION coord_backfill_explain IS 'part of coord_backfill: find what its text uses';

-- Refuses what is sure to go by the batches, and adds to the job:
--
-- reads_itself  subqueries read the table, but only what no batch changes
-- opaque        a function is called that could read any table
CREATE FUNCTION coord_backfill_inputs(INOUT job jsonb)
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
COMMENT ON FUNCTION coord_backfill_inputs IS 'part of coord_backfill: check what its text reads';

-- Adds to the job what it takes to foresee a second call:
--
-- settled       an expression that is true only of rows that it would not change
-- again, still  its assignments and condition, with the clock moved on
CREATE FUNCTION coord_backfill_outputs(INOUT job jsonb)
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
COMMENT ON FUNCTION coord_backfill_outputs IS 'part of coord_backfill: prepare to check each batch';

-- Adds "key", with pieces of SQL for each column: its value and type, the left side of each
-- comparison, and both orders.  All are the index's own.
CREATE FUNCTION coord_backfill_key(INOUT job jsonb)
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
COMMENT ON FUNCTION coord_backfill_key IS 'part of coord_backfill: choose the key to go along';

-- One column of the key as an exact constant, from the row that comes after "skipped" others that
-- pass the filter.  NULL if there is no such row.
CREATE FUNCTION coord_backfill_probe(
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
COMMENT ON FUNCTION coord_backfill_probe IS 'part of coord_backfill: read a key';

-- Sets "range" to the filter of the next batch, if there is one, and "then" to what is left to do
-- after it.  A range has at most "size" rows to update, among "stride" times as many.
--
-- "todo" is a stack with an entry for each leading column of the key.  Its "scope" fixes the
-- columns before, and its "rest" bounds that column from below.  Only a value with too many rows
-- for a batch is split by the next column.  So each range is one stretch of the index, whatever
-- the operators and directions of its columns.
CREATE FUNCTION coord_backfill_next(INOUT job jsonb)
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
COMMENT ON FUNCTION coord_backfill_next IS 'part of coord_backfill: find the next batch';

-- Updates the range, and returns the ids that its rows may have been written under.
--
-- Whatever reads a table leaves a lock, even a function or trigger, and the transaction had none
-- before.  The statement lists the locks itself, since what its AFTER triggers read is harmless.
CREATE FUNCTION coord_backfill_update(job jsonb, OUT updated bigint, OUT writers xid[])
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
COMMENT ON FUNCTION coord_backfill_update IS 'part of coord_backfill: update the rows of a batch';

-- Whether a second call would change a row that this batch has finished.  Where no expression can
-- tell, the rows are updated again.  They are compared by their bytes, as a type may have no
-- equality, or a loose one.  All that it does is rolled back.
CREATE FUNCTION coord_backfill_repeats(job jsonb, writers xid[], OUT repeats boolean)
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
COMMENT ON FUNCTION coord_backfill_repeats IS 'part of coord_backfill: try a batch a second time';

CREATE FUNCTION coord_backfill_batch(INOUT job jsonb)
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
COMMENT ON FUNCTION coord_backfill_batch IS 'part of coord_backfill: run and time a batch';

-- Whoever may call the procedure needs these, whatever the default privileges.
GRANT EXECUTE ON FUNCTION coord_backfill_begin, coord_backfill_explain, coord_backfill_inputs,
    coord_backfill_outputs, coord_backfill_key, coord_backfill_probe, coord_backfill_next,
    coord_backfill_update, coord_backfill_repeats, coord_backfill_batch TO PUBLIC;

CREATE OR REPLACE PROCEDURE coord_backfill(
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
COMMENT ON PROCEDURE coord_backfill IS
    'update a table along a unique key, in batches that are each committed';
