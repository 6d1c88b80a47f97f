--
-- The two mistakes that draw a WARNING, once for each connection
--

-- These hold their locks for as long as their work takes.
BEGIN;
SELECT coord_lock('account', 1);
COMMIT;
SELECT coord_lock('account', 1, session => true);
SELECT coord_unlock_all();
CREATE TEMP TABLE work (n integer);
INSERT INTO work SELECT 1 WHERE coord_lock('account', 1);
DO $$ BEGIN PERFORM coord_lock('account', 1); END $$;
CREATE FUNCTION pg_temp.transfer() RETURNS integer LANGUAGE sql AS
    $$ SELECT coord_lock('account', 1); INSERT INTO work VALUES (2) RETURNING n $$;
SELECT pg_temp.transfer();
\set SHOW_ALL_RESULTS off
SELECT coord_lock('account', 1) \; INSERT INTO work VALUES (3);

-- This one takes nothing.
SELECT coord_lock_many('account', '{}');

-- A bare call's lock is gone at once.
SELECT coord_lock('account', 1);
SELECT coord_held('account', 1);
SELECT coord_lock('account', 1);
\c
SELECT * FROM coord_try_lock_many('account', '{1,2}');

-- SERIALIZABLE detects the stale read, and a session lock can precede BEGIN.
BEGIN ISOLATION LEVEL SERIALIZABLE;
SELECT coord_lock('account', 1);
COMMIT;
BEGIN ISOLATION LEVEL REPEATABLE READ;
SELECT coord_lock('account', 1, session => true);
SELECT coord_lock('account', 2);
SELECT coord_lock('account', 3);
ROLLBACK;
BEGIN ISOLATION LEVEL REPEATABLE READ;
SELECT coord_lock('account', 2);
ROLLBACK;
