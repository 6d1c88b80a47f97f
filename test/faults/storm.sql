-- The work of test_storm.py.  It runs on the server, so that little time passes
-- outside dbcoord's locks.  A broken promise raises assert_failure.

-- "naive" is read and later written back, and so loses updates unless the
-- writers take turns.  "atomic" never does.  Counters 1 to 4 are under locks,
-- 5 is under the guard, 6 under a lease, and 7 and 8 under a permit each.
CREATE TABLE counters (
    id integer PRIMARY KEY,
    naive bigint NOT NULL DEFAULT 0,
    atomic bigint NOT NULL DEFAULT 0,
    token bigint NOT NULL DEFAULT 0
) WITH (fillfactor = 10);
INSERT INTO counters SELECT generate_series(1, 8);

-- Sequences ignore rollbacks.  A writer advances its counter's door on the way
-- in and out, so whoever is inside with it sees the door move.
CREATE SEQUENCE door_1; CREATE SEQUENCE door_2; CREATE SEQUENCE door_3;
CREATE SEQUENCE door_4; CREATE SEQUENCE door_5; CREATE SEQUENCE door_6;
CREATE SEQUENCE door_7; CREATE SEQUENCE door_8;
CREATE SEQUENCE operations;

-- What callers saw in the scope "account", to compare with coord_stats.
CREATE SEQUENCE saw_acquired; CREATE SEQUENCE saw_busy; CREATE SEQUENCE saw_timeouts;

CREATE FUNCTION portable() RETURNS boolean STABLE
RETURN to_regproc('coord_portable_version') IS NOT NULL;

CREATE FUNCTION door(counter integer) RETURNS regclass STABLE
RETURN ('door_' || counter)::regclass;

CREATE FUNCTION dawdle() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF random() < 0.01 THEN
        PERFORM pg_sleep(0.001);
    END IF;
END $$;

CREATE PROCEDURE increment(counter integer, commit_midway boolean DEFAULT false)
LANGUAGE plpgsql AS $$
DECLARE
    entered bigint := nextval(door(counter));
    seen bigint := naive FROM counters WHERE id = counter;
BEGIN
    PERFORM dawdle();
    IF commit_midway THEN
        COMMIT;
    END IF;
    UPDATE counters SET naive = seen + 1, atomic = atomic + 1 WHERE id = counter;
    ASSERT nextval(door(counter)) = entered + 1, 'two writers of counter ' || counter;
END $$;

CREATE PROCEDURE inspect(counter integer) LANGUAGE plpgsql AS $$
DECLARE
    entered bigint := pg_sequence_last_value(door(counter));
BEGIN
    PERFORM dawdle();
    ASSERT pg_sequence_last_value(door(counter)) IS NOT DISTINCT FROM entered,
        'a writer beside a reader of counter ' || counter;
END $$;

-- Short enough to race the grant, mostly.
CREATE FUNCTION some_timeout() RETURNS double precision
RETURN (ARRAY[0, 0.05, 0.3, 1, 5, -1, -1, -1])[1 + floor(random() * 8)];

-- In the portable edition the try forms poll, so half of the calls use the form that queues.
CREATE FUNCTION take(scope text, ids text[], timeout double precision, mode text,
                     session boolean DEFAULT false, within text[] DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF NOT portable() OR random() < 0.5 THEN
        RETURN coord_try_lock_many(scope, ids, timeout, mode, session, within);
    END IF;
    BEGIN
        RETURN coord_lock_many(scope, ids, timeout, mode, session, within);
    EXCEPTION WHEN lock_not_available THEN
        RETURN false;
    END;
END $$;

CREATE FUNCTION lock_accounts(ids integer[], mode text, session boolean DEFAULT false)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    timeout double precision := some_timeout();
BEGIN
    IF take('account', ids::text[], timeout, mode, session, '{bank:main}') THEN
        PERFORM nextval('saw_acquired') FROM unnest(ids);
        RETURN true;
    END IF;
    PERFORM nextval(CASE timeout WHEN 0 THEN 'saw_busy' ELSE 'saw_timeouts' END::regclass);
    ASSERT NOT coord_held('account', ids[1], 'shared'), 'a refused lock is held';
    RETURN false;
END $$;

CREATE PROCEDURE under_locks() LANGUAGE plpgsql AS $$
DECLARE
    dice double precision := random();
    one integer := 1 + floor(random() * 4);
    other integer := 1 + one % 4;
BEGIN
    IF dice < 0.35 THEN
        IF lock_accounts(ARRAY[one], 'exclusive') THEN
            CALL increment(one);
        END IF;
    ELSIF dice < 0.5 THEN
        IF lock_accounts(ARRAY[one], 'shared') THEN
            CALL inspect(one);
        END IF;
    ELSIF dice < 0.6 THEN
        IF lock_accounts(ARRAY[one, other], 'exclusive') THEN
            CALL increment(one);
            CALL increment(other);
        END IF;
    ELSIF dice < 0.8 AND portable() THEN
        IF take('bank', '{main}', some_timeout(), 'shared', session => true) THEN
            COMMIT;
            CALL inspect(one);
            ASSERT coord_unlock('bank', 'main', 'shared'), 'a session lock was lost';
        END IF;
    ELSIF dice < 0.8 THEN
        IF lock_accounts(ARRAY[one], 'exclusive', session => true) THEN
            CALL increment(one, commit_midway => true);
            COMMIT;
            ASSERT coord_unlock('account', one), 'a session lock was lost';
        END IF;
    ELSIF dice < 0.87 THEN
        BEGIN
            IF lock_accounts(ARRAY[one], 'exclusive') THEN
                CALL increment(one);
            END IF;
            RAISE division_by_zero;
        EXCEPTION WHEN division_by_zero THEN
            ASSERT NOT coord_held('account', one), 'a lock outlived its subtransaction';
        END;
    ELSIF dice < 0.93 THEN
        IF take('bank', '{main}', some_timeout(), 'exclusive') THEN
            CALL increment(one);
        END IF;
    ELSIF dice < 0.99 THEN
        IF take('bank', '{main}', some_timeout(), 'shared') THEN
            CALL inspect(one);
        END IF;
    ELSIF lock_accounts(ARRAY[one], 'exclusive') THEN
        -- Two calls in no agreed order, which can deadlock.
        PERFORM pg_sleep(0.001);
        IF lock_accounts(ARRAY[other], 'exclusive') THEN
            CALL increment(other);
        END IF;
    END IF;
END $$;

CREATE PROCEDURE under_permit() LANGUAGE plpgsql AS $$
DECLARE
    dice double precision := random();
    for_session boolean := dice > 0.6;
    number integer;
BEGIN
    IF dice < 0.1 THEN
        IF coord_try_lock('export', 1, some_timeout()) THEN
            CALL increment(7);
            CALL increment(8);
        END IF;
        RETURN;
    END IF;

    number := coord_try_semaphore_acquire('export', 1, 2, some_timeout(), for_session);
    ASSERT coord_semaphore_held('export', 1) = (number IS NOT NULL), 'a refused permit is held';
    IF number IS NOT NULL THEN
        ASSERT number IN (1, 2), 'a permit too many';
        CALL increment(6 + number, commit_midway => for_session);
        COMMIT;
        IF for_session THEN
            ASSERT coord_semaphore_release('export', 1), 'a session permit was lost';
        END IF;
    END IF;
END $$;

-- Indexes and checks come and go online, while their table is written.
CREATE TABLE shelf AS SELECT generate_series(1, 2000) AS n;
CREATE TABLE wanted (name text PRIMARY KEY);

CREATE PROCEDURE online_ddl() LANGUAGE plpgsql AS $$
DECLARE
    is_index boolean := random() < 0.6;
    chosen text := CASE WHEN is_index THEN 'index_' ELSE 'check_' END || floor(random() * 3);
BEGIN
    IF random() < 0.8 THEN
        INSERT INTO shelf VALUES (random() * 2000);
    ELSIF coord_try_migrate_guard('shelf', some_timeout(), 0, session => false) THEN
        SET LOCAL dbcoord.online_ddl = on;
        SET LOCAL dbcoord.online_ddl_min_size = 0;
        SET LOCAL dbcoord.ddl_max_stall = '1h';
        DELETE FROM wanted WHERE name = chosen;
        IF FOUND THEN
            EXECUTE CASE WHEN is_index THEN 'DROP INDEX '
                         ELSE 'ALTER TABLE shelf DROP CONSTRAINT ' END || chosen;
        ELSE
            INSERT INTO wanted VALUES (chosen);
            EXECUTE format(CASE WHEN is_index THEN 'CREATE INDEX %s ON shelf (n)'
                                ELSE 'ALTER TABLE shelf ADD CONSTRAINT %s CHECK (n >= 0)' END,
                           chosen);
        END IF;
    END IF;
END $$;

CREATE PROCEDURE under_guard() LANGUAGE plpgsql AS $$
DECLARE
    dice double precision := random();
BEGIN
    IF dice < 0.4 THEN
        IF coord_try_migrate_guard('storm', some_timeout(), session => false) THEN
            CALL increment(5);
        END IF;
        RETURN;
    ELSIF dice < 0.6 THEN
        CALL coord_migrate_acquire('storm');
    ELSIF NOT coord_try_migrate_guard('storm', some_timeout(), legacy_key => 5) THEN
        RETURN;
    END IF;
    CALL increment(5, commit_midway => true);
    COMMIT;
    ASSERT current_setting('lock_timeout') = '3s', 'the guard''s settings were lost';
    ASSERT coord_migrate_release('storm'), 'the guard was lost';
END $$;

-- Leases are so short that many expire under their owners.
CREATE PROCEDURE under_lease() LANGUAGE plpgsql AS $$
DECLARE
    mine bigint := coord_lease_acquire('job', 6, pg_backend_pid()::text, 0.2 + random() * 5,
                                       some_timeout());
BEGIN
    COMMIT;
    IF mine IS NULL THEN
        RETURN;
    END IF;
    PERFORM dawdle();
    IF random() < 0.3 THEN
        PERFORM coord_lease_renew(mine, 2);
        COMMIT;
    END IF;
    BEGIN
        PERFORM coord_lease_check(mine);
    EXCEPTION WHEN object_not_in_prerequisite_state THEN
        RETURN;
    END;
    ASSERT mine >= token FROM counters WHERE id = 6;
    CALL increment(6);
    UPDATE counters SET token = mine WHERE id = 6;
    IF random() < 0.5 THEN
        COMMIT;
    END IF;
    PERFORM coord_lease_release(mine);
END $$;

-- Between operations a worker holds nothing, and has its own settings.
CREATE PROCEDURE check_empty_handed() LANGUAGE plpgsql AS $$
BEGIN
    ASSERT NOT EXISTS (SELECT FROM pg_locks
                       WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
        'a lock was left behind';
    ASSERT current_setting('lock_timeout') = '0', 'a setting was left behind';
END $$;

CREATE PROCEDURE work(goal bigint, seed double precision) LANGUAGE plpgsql AS $$
DECLARE
    dice double precision;
BEGIN
    PERFORM setseed(seed);
    WHILE nextval('operations') <= goal LOOP
        dice := random();
        IF dice < 0.55 THEN
            CALL under_locks();
        ELSIF dice < 0.67 THEN
            CALL under_permit();
        ELSIF dice < 0.72 AND NOT portable() THEN
            CALL online_ddl();
        ELSIF dice < 0.85 THEN
            CALL under_guard();
        ELSE
            CALL under_lease();
        END IF;
        COMMIT;
        IF random() < 0.02 THEN
            CALL check_empty_handed();
        END IF;
    END LOOP;
END $$;
