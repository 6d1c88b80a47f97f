--
-- Lock names and their keys
--

-- Programs compute these too, so they can never change.
SELECT coord_key('account', 42), coord_key('account', ''), coord_key('größe', '日本語');

-- The server's own SHA-256 agrees at every length, so at every padding.
SELECT count(*) AS tried,
       count(*) FILTER (WHERE coord_key(scope, id) = expected) AS agree
FROM (VALUES ('s'), (repeat('s', 63))) s (scope),
     generate_series(0, 1024) n,
     LATERAL (SELECT left(repeat(n || '-', 512), n)) i (id),
     LATERAL (SELECT sha256(convert_to(scope || ':' || id, 'UTF8'))) d (digest),
     LATERAL (SELECT ('x' || left(encode(digest, 'hex'), 16))::bit(64)::bigint) e (expected);

-- One value is one lock, whatever its type.
CREATE DOMAIN pg_temp.account_id AS integer CHECK (VALUE > 0);
CREATE DOMAIN pg_temp.nested_id AS pg_temp.account_id;
CREATE DOMAIN pg_temp.label AS varchar(10);
SELECT * FROM (VALUES
    ('untyped', coord_key('account', '42')),
    ('text', coord_key('account', '42'::text)),
    ('varchar', coord_key('account', '42'::varchar)),
    ('char(n)', coord_key('account', '42'::char(8))),
    ('name', coord_key('account', '42'::name)),
    ('smallint', coord_key('account', 42::smallint)),
    ('bigint', coord_key('account', 42::bigint)),
    ('numeric', coord_key('account', 42.000)),
    ('domain', coord_key('account', 42::pg_temp.account_id)),
    ('nested domain', coord_key('account', 42::pg_temp.nested_id)),
    ('text domain', coord_key('account', '42'::pg_temp.label))) v (type, key);

SELECT coord_key('n', (-32768)::smallint) = coord_key('n', '-32768') AS int2,
       coord_key('n', (-2147483648)::integer) = coord_key('n', '-2147483648') AS int4,
       coord_key('n', (-9223372036854775808)::bigint)
           = coord_key('n', '-9223372036854775808') AS int8,
       coord_key('n', 1e20) = coord_key('n', '100000000000000000000') AS large,
       coord_key('n', -0.0) = coord_key('n', '0') AS zero,
       coord_key('n', 'A0EEBC999C0B4EF8BB6D6BB9BD380A11'::uuid)
           = coord_key('n', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11') AS uuid;

-- Text is taken as given.
SELECT count(*) AS names, count(DISTINCT coord_key(scope, id)) AS keys
FROM (VALUES ('s', 'a'), ('S', 'a'), ('s', 'A'), ('s', 'a '), ('s', ' a'), ('s ', 'a'),
             ('s', '7'), ('s', '07'), ('s', U&'\00E9'), ('s', U&'e\0301')) v (scope, id);

-- How a value is stored makes no difference.
CREATE TEMP TABLE stored (compressed text, external text, padding text);
ALTER TABLE stored ALTER external SET STORAGE EXTERNAL, ALTER padding SET STORAGE PLAIN;
INSERT INTO stored VALUES (repeat('é', 512), repeat('é', 512), repeat('x', 3000));
SELECT pg_column_compression(compressed) IS NOT NULL AS is_compressed,
       pg_relation_size((SELECT reltoastrelid FROM pg_class WHERE oid = stored.tableoid)) > 0
           AS is_external,
       coord_key('s', compressed) = coord_key('s', repeat('é', 512)) AS compressed,
       coord_key('s', external) = coord_key('s', repeat('é', 512)) AS external
FROM stored;

-- It is immutable, and reserved scopes have keys like any other.
CREATE INDEX ON stored (coord_key('s', compressed));
EXPLAIN (VERBOSE, COSTS OFF) SELECT coord_key('dbcoord.migrate', 'default');

-- A parent's key is that of its name, also where names differ only in the colon.
CREATE TEMP VIEW parents (scope, id) AS
    SELECT repeat('a', s), repeat('a', i)
    FROM unnest('{1,2,3,27,53,54,55,63}'::int[]) s, generate_series(0, 60) i
    UNION ALL
    SELECT scope, i::text FROM unnest('{x,y}'::text[]) scope, generate_series(1, 200) i;
BEGIN;
SELECT count(*) FILTER (WHERE coord_lock('child', 1, within => ARRAY[scope || ':' || id])
                          AND coord_lock('child', 2, within => ARRAY[scope || ':' || id]))
FROM parents;
SELECT count(*) AS parents,
       count(*) FILTER (WHERE key = coord_key(scope, id) AND hold_count = 2) AS agree
FROM parents LEFT JOIN coord_locks USING (scope, id);
COMMIT;
