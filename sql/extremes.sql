--
-- Every argument of every function, with every odd value of its type
--
-- The functions come from the catalog, so a new one cannot be forgotten.  Each
-- call has one odd argument, and is undone before the next.
--

SET client_min_messages = error;

CREATE TEMP TABLE toasted (
    long text, short text, ids text[], names text[], padding text);
ALTER TABLE toasted ALTER short SET STORAGE EXTERNAL, ALTER names SET STORAGE EXTERNAL,
    ALTER padding SET STORAGE PLAIN;
INSERT INTO toasted VALUES (repeat('x', 1000000), repeat('é', 31), array_fill('a'::text, '{9999}'),
                            ARRAY['a:' || repeat('é', 512)], repeat('x', 3000));

CREATE TEMP TABLE odd (n serial, type regtype, label text, expression text);
INSERT INTO odd (type, label, expression) VALUES
    ('text', 'null', 'NULL'),
    ('text', 'empty', $$''$$),
    ('text', 'colon', $$':'$$),
    ('text', 'reserved', $$'dbcoord.x'$$),
    ('text', 'controls', $$E'%s%n\n\x01"''\\'$$),
    ('text', '63 bytes', $$repeat('語', 21)$$),
    ('text', '64 bytes', $$repeat('😀', 16)$$),
    ('text', '1024 bytes', $$repeat('😀', 256)$$),
    ('text', '1025 bytes', $$'x' || repeat('😀', 256)$$),
    ('text', 'external', '(SELECT short FROM toasted)'),
    ('text', 'huge', '(SELECT long FROM toasted)'),

    ('anycompatible', 'null', 'NULL::integer'),
    ('anycompatible', 'empty', $$''$$),
    ('anycompatible', '1024 bytes', $$repeat('😀', 256)$$),
    ('anycompatible', '1025 bytes', $$'x' || repeat('😀', 256)$$),
    ('anycompatible', 'external', '(SELECT short FROM toasted)'),
    ('anycompatible', 'huge', '(SELECT long FROM toasted)'),
    ('anycompatible', 'huge varchar', '(SELECT long::varchar FROM toasted)'),
    ('anycompatible', 'huge char', '(SELECT long::bpchar FROM toasted)'),
    ('anycompatible', 'least bigint', '(-9223372036854775808)::bigint'),
    ('anycompatible', '1e1023', '1e1023'),
    ('anycompatible', '1e1024', '1e1024'),
    ('anycompatible', '1e131071', '1e131071'),
    ('anycompatible', '1e-16383', '1e-16383'),
    ('anycompatible', 'NaN', $$'NaN'::numeric$$),
    ('anycompatible', '-Infinity', $$'-Infinity'::numeric$$),
    ('anycompatible', 'float', '1::float8'),
    ('anycompatible', 'boolean', 'true'),
    ('anycompatible', 'bytea', $$'a'::bytea$$),
    ('anycompatible', 'jsonb', $$'1'::jsonb$$),
    ('anycompatible', 'row', 'ROW(1, 2)'),
    ('anycompatible', 'array', 'ARRAY[1]'),

    ('anycompatiblearray', 'null', 'NULL::integer[]'),
    ('anycompatiblearray', 'empty', $$'{}'$$),
    ('anycompatiblearray', 'null element', 'ARRAY[1, NULL]'),
    ('anycompatiblearray', 'nested', $$'{{{{{{1}}}}}}'::integer[]$$),
    ('anycompatiblearray', 'low bound', $$'[-2147483648:-2147483647]={1,2}'::integer[]$$),
    ('anycompatiblearray', 'high bound', $$'[2147483645:2147483646]={a,b}'::text[]$$),
    ('anycompatiblearray', '100000', $$array_fill(1, '{100000}')$$),
    ('anycompatiblearray', '100001', $$array_fill(1, '{100001}')$$),
    ('anycompatiblearray', 'compressed', '(SELECT ids FROM toasted)'),
    ('anycompatiblearray', 'huge element', $$(SELECT ARRAY['a', long] FROM toasted)$$),
    ('anycompatiblearray', 'fraction', 'ARRAY[1, 1.5]'),
    ('anycompatiblearray', 'floats', 'ARRAY[1::float4]'),
    ('anycompatiblearray', 'rows', 'ARRAY[ROW(1, 2)]'),

    ('text[]', 'null', 'NULL'),
    ('text[]', 'empty', $$'{}'$$),
    ('text[]', 'null element', $$'{a:1,NULL}'$$),
    ('text[]', 'empty element', $$'{""}'$$),
    ('text[]', 'nested', $$'{{a:1},{a:2}}'$$),
    ('text[]', 'low bound', $$'[-2147483648:-2147483647]={a:1,a:2}'$$),
    ('text[]', '8', $$array_fill('a:1'::text, '{8}')$$),
    ('text[]', '9', $$array_fill('a:1'::text, '{9}')$$),
    ('text[]', 'external', '(SELECT names FROM toasted)'),
    ('text[]', 'huge element', $$(SELECT ARRAY['a:' || long] FROM toasted)$$),

    ('boolean', 'null', 'NULL'),

    ('interval', 'null', 'NULL'),
    ('interval', '0', $$'0'$$),
    ('interval', '1 us', $$'1 us'$$),
    ('interval', '-1 s', $$'-1 s'$$),
    ('interval', '1 day -1 s', $$'1 day -1 s'$$),
    ('interval', '1 month', $$'1 month'$$),
    ('interval', '11000 days', $$'11000 days'$$),
    ('interval', 'most days', $$'2147483647 days'$$),
    ('interval', 'most hours', $$'2147483647 hours'$$),

    ('timestamptz', 'null', 'NULL'),
    ('timestamptz', '-infinity', $$'-infinity'$$),
    ('timestamptz', 'first', $$'4714-11-24 00:00+00 BC'$$),
    ('timestamptz', 'last', $$'294276-12-31 23:59+00'$$);
INSERT INTO odd (type, label, expression)
    SELECT type::regtype, COALESCE(value, 'null'), quote_nullable(value)
    FROM (VALUES
        ('float8', '{NULL,NaN,-Infinity,-2,-1,-0.5,-0,5e-324,2147483647,2147483648,1e308,Infinity}'),
        ('bigint', '{NULL,-9223372036854775808,0,9223372036854775807}'),
        ('integer', '{NULL,-2147483648,0,1024,1025,2147483647}')) v (type, list),
        unnest(list::text[]) value;

CREATE TEMP VIEW arguments AS
    SELECT proname, a.name, a.type, a.position <= pronargs - pronargdefaults AS required
    FROM pg_proc p, unnest(proargtypes::oid[], proargnames) WITH ORDINALITY a (type, name, position)
    WHERE proname LIKE 'coord\_%' AND prokind = 'f' AND a.type IS NOT NULL
      AND proname !~ '^coord_(backfill|run)_';

-- The other arguments of a call.  A legacy_class needs a legacy_key.
CREATE FUNCTION pg_temp.others(routine name, odd_one text) RETURNS text LANGUAGE sql AS $$
    SELECT string_agg(format(', %I => %L', name,
                             CASE name WHEN 'ids' THEN '{1}' WHEN 'permits' THEN '2' ELSE '60000' END), '')
    FROM arguments
    WHERE proname = routine AND name <> odd_one
      AND (required OR (name, odd_one) = ('legacy_key', 'legacy_class'))
$$;

CREATE FUNCTION pg_temp.outcome(call text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE call;
    PERFORM pg_advisory_unlock_all();
    RAISE SQLSTATE 'UNDO0';
EXCEPTION
    WHEN SQLSTATE 'UNDO0' THEN RETURN 'ok';
    WHEN OTHERS THEN RETURN SQLSTATE;
END $$;

CREATE TEMP TABLE outcomes AS
    SELECT proname, name, n, label,
           pg_temp.outcome(format('SELECT %I(%I => %s%s)', proname, name, expression,
                                  pg_temp.others(proname, name))) AS outcome
    FROM arguments JOIN odd USING (type)
    -- That one is accepted, and would cancel this very statement.
    WHERE (name, label) <> ('statement_timeout_ms', '5e-324');

-- No type is without odd values, and no call that failed has left a lock.
SELECT proname, name FROM arguments WHERE type NOT IN (SELECT type FROM odd);
SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid();

-- Functions that treat an argument alike are listed together.
\pset format unaligned
\pset tuples_only on
WITH lines AS (
    SELECT proname, name, format('    %-5s %s', outcome, string_agg(label, ', ' ORDER BY n)) AS line
    FROM outcomes GROUP BY proname, name, outcome
), reports AS (
    SELECT proname, name, string_agg(line, E'\n' ORDER BY line) AS report
    FROM lines GROUP BY proname, name
)
SELECT format(E'%s of %s\n%s', name, string_agg(proname, ', ' ORDER BY proname), report)
FROM reports GROUP BY name, report ORDER BY name, min(proname::text);
