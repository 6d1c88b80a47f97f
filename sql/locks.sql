--
-- Taking and releasing locks, as one connection sees it
--

-- It starts from pg_locks, so a lock that dbcoord has lost track of shows too.
CREATE TEMP VIEW held AS
    SELECT c.scope, c.id, c.mode, l.mode AS pg_mode, c.session, c.hold_count
    FROM (SELECT * FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()) l
    FULL JOIN (SELECT * FROM coord_locks WHERE pid = pg_backend_pid()) c
        ON c.key & 4294967295 = l.objid::bigint
        AND l.mode = CASE c.mode WHEN 'exclusive' THEN 'ExclusiveLock'
                                 WHEN 'shared' THEN 'ShareLock'
                                 WHEN 'intent exclusive' THEN 'RowExclusiveLock'
                                 WHEN 'intent shared' THEN 'RowShareLock' END
    ORDER BY 1, 2, 3, 5;

-- A lock lasts until the transaction ends, and holds are counted.
BEGIN;
SELECT coord_lock('account', 42), coord_try_lock('account', '42'),
       coord_lock('account', 7, 2000, 'SHARED'), coord_lock('account', '', -1, 'Exclusive');
TABLE held;
SELECT id, coord_held('account', id) AS exclusive, coord_held('account', id, 'shared') AS shared
FROM unnest('{42,7,8}'::int[]) id;
SELECT coord_unlock('account', 42), coord_unlock_all();
COMMIT;
TABLE held;

-- A session lock outlasts rollbacks and errors, and is released hold by hold.
BEGIN;
SELECT coord_lock('job', 1, session => true), coord_try_lock('job', 1, session => true);
SELECT 1 / 0;
ROLLBACK;
TABLE held;
SELECT coord_unlock('job', 1, 'shared');
SELECT coord_unlock('job', 1), coord_held('job', 1);
SELECT coord_unlock('job', 1), coord_held('job', 1);
SELECT coord_unlock('job', 1);

-- The two levels are counted apart.
BEGIN;
SELECT coord_lock('job', 1), coord_lock('job', 1, session => true);
TABLE held;
SELECT coord_unlock('job', 1), coord_held('job', 1);
COMMIT;
TABLE held;

-- Names in "within" are split at the first colon and taken in intent mode.
BEGIN;
SELECT coord_lock('sandbox', 'sb-7', within => '{global:fleet,url:http://a:80,empty:}'),
       coord_lock('sandbox', 'sb-8', mode => 'shared', within => '{global:fleet}');
TABLE held;
SELECT coord_held('global', 'fleet'), coord_held('global', 'fleet', 'shared');
-- One's own intents are not in the way.
SELECT coord_lock('global', 'fleet', 0);
ROLLBACK;

-- The newest hold goes first, with its own intents.
SELECT coord_lock('file', 'f', session => true, within => '{dir:first,dir:first}'),
       coord_lock('file', 'f', session => true),
       coord_lock('file', 'f', session => true, within => '{dir:third}', legacy_key => 3);
TABLE held;
SELECT coord_unlock('dir', 'first');
SELECT coord_unlock('file', 'f');
TABLE held;
SELECT coord_unlock('file', 'f');
TABLE held;
SELECT coord_unlock('file', 'f');
TABLE held;

-- Many: duplicates count once, and an empty array takes not even its intents.
BEGIN;
SELECT coord_lock_many('none', '{}'::int[], within => '{global:fleet}', legacy_key => 1),
       coord_try_lock_many('none', '{}');
TABLE held;
SELECT coord_lock_many('int', ARRAY[3, 1, 3, 2, 1]),
       coord_lock_many('numeric', ARRAY[1, 1.0, 1.00]),
       coord_try_lock_many('text', '{b,"",b}', mode => 'shared'),
       coord_lock_many('uuid', '{A0EEBC999C0B4EF8BB6D6BB9BD380A11}'::uuid[]),
       coord_lock_many('name', '{a,b}'::name[]),
       coord_lock_many('char', '{a,b}'::char(4)[]),
       coord_lock_many('vector', '5 6'::int2vector),
       coord_lock_many('bounds', '[-2147483648:-2147483647]={8,9}'::bigint[],
                       within => '[2147483646:2147483646]={global:fleet}');
TABLE held;
ROLLBACK;

-- The intents of one call stay until the last of its locks goes.
SELECT coord_lock_many('file', '{a,b}', session => true, within => '{dir:d}');
SELECT coord_unlock('file', 'a');
TABLE held;
SELECT coord_unlock('file', 'b');
TABLE held;

-- Legacy keys, in both of the stock forms.
BEGIN;
SELECT coord_lock('account', 1, legacy_key => -5),
       coord_lock('account', 2, mode => 'shared', legacy_key => -5, legacy_class => -6);
TABLE held;
SELECT classid, objid, objsubid, mode FROM pg_locks
WHERE locktype = 'advisory' AND pid = pg_backend_pid() AND mode LIKE 'Row%' ORDER BY objsubid;
ROLLBACK;

-- A legacy key that is the lock's own key is not taken a second time.
BEGIN;
SELECT coord_lock('account', 1, legacy_key => coord_key('account', 1));
TABLE held;
ROLLBACK;

-- coord_unlock_all leaves transaction locks, the guard and stock locks.
BEGIN;
SELECT coord_lock('stays', 1), coord_migrate_guard(), pg_advisory_lock(coord_key('stock', 1));
SELECT coord_lock('goes', 1, session => true, within => '{global:fleet}'),
       coord_lock_many('goes', '{1,2}', session => true, legacy_key => 9),
       coord_lock('goes', 3, mode => 'shared', session => true);
SELECT coord_unlock_all(), coord_unlock_all();
TABLE held;
SELECT coord_held('dbcoord.migrate', 'default'), coord_held('stock', 1), coord_unlock('stock', 1);
COMMIT;
SELECT pg_advisory_unlock_all();
TABLE held;

-- A savepoint's transaction locks go with it.
BEGIN;
SELECT coord_lock('before', 1, within => '{global:fleet}');
SAVEPOINT outer_one;
SELECT coord_lock('before', 1, within => '{global:fleet}'), coord_lock('outer', 1),
       coord_lock('session', 1, session => true);
SAVEPOINT inner_one;
SELECT coord_lock('inner', 1, within => '{global:fleet}');
RELEASE inner_one;
TABLE held;
ROLLBACK TO outer_one;
TABLE held;
COMMIT;

-- A stock unlock of one of our holds frees that hold's intents.
SELECT coord_lock('session', 1, session => true, within => '{global:fleet}');
SELECT pg_advisory_unlock(coord_key('session', 1));
TABLE held;
SELECT coord_unlock_all();

-- Names are quoted in messages, and long ones cut between characters.
SELECT coord_unlock('odd', E'a"b\\c\nd');
SELECT coord_unlock('long', 'x' || repeat('é', 500));
