--
-- Leases
--
-- A token is drawn under the name's write lock, so tokens rise.  A check holds the name's fence
-- shared and then reads the row, and a new lease needs the fence exclusively.
--
-- Above READ COMMITTED no statement can read the latest row.  But a row lock fails with 40001 if
-- there is a later version, and an insert does if the unique index has a row that it cannot see.
--

-- Shared: CREATE SEQUENCE coord_lease_tokens
-- Shared: CREATE TABLE coord_lease_store
CREATE INDEX coord_lease_store_expiry ON coord_lease_store (expires_at);
CREATE UNIQUE INDEX coord_lease_store_name ON coord_lease_store (id, scope);

-- Shared: CREATE OR REPLACE VIEW coord_leases

CREATE FUNCTION coord_ttl(ttl_ms double precision) RETURNS interval LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF coord_required('ttl_ms'::text, ttl_ms) <= 0 OR ttl_ms > 1e12 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'ttl_ms must be more than 0 and at most 1e12';
    END IF;
    RETURN GREATEST(ttl_ms * interval '1 ms', '1 us');
END $$;

CREATE FUNCTION coord_require_leases(writing boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM coord_require_primary('a lease'::text);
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
CREATE FUNCTION coord_commit_durably() RETURNS void LANGUAGE sql AS $$
    SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') <> 'remote_apply'
$$;

-- Raise 40001 unless what our snapshot says of a token still holds.  A live lease need only
-- still exist: a takeover deletes its row, and a renewal must not fail its owner's check.
CREATE FUNCTION coord_confirm_lease(wanted bigint, live boolean) RETURNS void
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
            PERFORM FROM coord_lease_store WHERE token = wanted FOR KEY SHARE;
        ELSE
            PERFORM FROM coord_lease_store WHERE token = wanted FOR SHARE;
            PERFORM coord_check_triggers('@schema@.coord_lease_store');
            INSERT INTO coord_lease_store VALUES (wanted, '', wanted, '', '', now(), now())
            ON CONFLICT DO NOTHING;
        END IF;
        RAISE SQLSTATE 'DC000';
    EXCEPTION WHEN SQLSTATE 'DC000' THEN
    END;
END $$;

-- nextval() would change the caller's lastval().  The rollback ends the lock, but not the setval().
-- The first call waits out an ALTER SEQUENCE, which a read would not.
CREATE FUNCTION coord_draw_token() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    token bigint;
BEGIN
    PERFORM pg_sequence_last_value('@schema@.coord_lease_tokens'),
            pg_advisory_xact_lock(coord_hash('dbcoord.lease:tokens'));
    SELECT setval('@schema@.coord_lease_tokens', last_value + is_called::integer) INTO token
    FROM coord_lease_tokens;
    RAISE SQLSTATE 'DC000';
EXCEPTION WHEN SQLSTATE 'DC000' THEN
    RETURN token;
END $$;

-- One attempt, which waits for no other call.  NULL if the lease is not to be had now.
CREATE FUNCTION coord_try_lease(wanted coord_lease_store, ttl interval) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    name text := wanted.scope || ':' || wanted.id;
    old coord_lease_store;
BEGIN
    -- One who cannot have it takes no lock, and so gets in nobody's way.
    SELECT * INTO old FROM coord_lease_store WHERE id = wanted.id AND scope = wanted.scope;
    IF old.expires_at > clock_timestamp()
       AND (old.owner, old.rolname) <> (wanted.owner, wanted.rolname) THEN
        RETURN NULL;
    END IF;

    IF NOT pg_try_advisory_xact_lock(coord_hash('dbcoord.lease_write:' || name)) THEN
        RETURN NULL;
    END IF;
    PERFORM coord_check_triggers('@schema@.coord_lease_store');
    SELECT * INTO old FROM coord_lease_store WHERE id = wanted.id AND scope = wanted.scope
    FOR NO KEY UPDATE SKIP LOCKED;
    IF old.expires_at > clock_timestamp() THEN
        UPDATE coord_lease_store SET expires_at = GREATEST(expires_at, clock_timestamp() + ttl)
        WHERE token = old.token AND (owner, rolname) = (wanted.owner, wanted.rolname)
        RETURNING token INTO wanted.token;
    ELSIF pg_try_advisory_xact_lock(coord_hash('dbcoord.lease_fence:' || name)) THEN
        -- The last owner's checked transactions leave its row as it was.
        IF old.token IS NOT NULL AND wanted.scope NOT LIKE 'dbcoord.%'
           AND coord_snapshot_is_old() THEN
            PERFORM coord_refuse_stale('lease ' || coord_quoted(name), true);
        END IF;
        DELETE FROM coord_lease_store WHERE token = old.token;
        INSERT INTO coord_lease_store
        SELECT coord_draw_token(), wanted.scope, wanted.id, wanted.owner, wanted.rolname,
               now, now + ttl
        FROM clock_timestamp() AS now
        WHERE NOT EXISTS (SELECT FROM coord_lease_store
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
CREATE FUNCTION coord_take_lease(
    caller coord_caller, asked_scope text, asked_id text, permits integer, asked_owner text,
    ttl_ms double precision, timeout_ms double precision)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    wanted coord_lease_store := ROW(NULL, coord_scope(asked_scope), asked_id,
                                    coord_word('owner'::text, asked_owner), caller, NULL, NULL);
    ttl interval := coord_ttl(ttl_ms);
    deadline timestamptz := coord_deadline(timeout_ms);
    scopes text[] COLLATE "C" := CASE WHEN permits IS NULL THEN ARRAY[wanted.scope] ELSE ARRAY(
        SELECT format('dbcoord.permit:%s:%s', wanted.scope, n)
        FROM generate_series(1, coord_permits(permits)) n) END;
    candidates text[];
BEGIN
    PERFORM coord_require_leases(true);
    LOOP
        SELECT COALESCE(array_agg(s) FILTER (WHERE (owner, rolname) = (wanted.owner, caller::text)),
                        array_agg(s ORDER BY n) FILTER (WHERE token IS NULL), '{}')
        INTO candidates
        FROM unnest(scopes) WITH ORDINALITY AS each (s, n)
        LEFT JOIN coord_lease_store ON id = wanted.id AND scope = s
                                    AND expires_at > clock_timestamp();

        FOREACH wanted.scope IN ARRAY candidates LOOP
            wanted.token := coord_try_lease(wanted, ttl);
            EXIT WHEN wanted.token IS NOT NULL;
        END LOOP;
        EXIT WHEN wanted.token IS NOT NULL;

        -- An old snapshot would never show the release.
        PERFORM coord_confirm_lease(token, true) FROM coord_lease_store
        WHERE id = wanted.id AND scope = ANY (scopes) AND clock_timestamp() < deadline;
        IF NOT coord_nap(deadline, 0.05::double precision) THEN
            RETURN NULL;
        END IF;
    END LOOP;

    -- Until we commit, nobody can take a name that we sweep.  So we leave the recent ones.
    DELETE FROM coord_lease_store WHERE token = ANY (ARRAY(
        SELECT token FROM coord_lease_store WHERE expires_at < now() - interval '1 minute'
        ORDER BY expires_at LIMIT 8 FOR UPDATE SKIP LOCKED));
    PERFORM coord_commit_durably();
    RETURN wanted.token;
END $$;

CREATE FUNCTION coord_lease_acquire(
    scope text, id anycompatible, owner text, ttl_ms double precision,
    timeout_ms double precision DEFAULT 0)
RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coord_take_lease(CURRENT_USER, scope, coord_id(id), NULL, owner, ttl_ms, timeout_ms);
END $$;

CREATE FUNCTION coord_semaphore_lease(
    scope text, id anycompatible, permits integer, owner text, ttl_ms double precision,
    timeout_ms double precision DEFAULT 0)
RETURNS bigint LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    RETURN coord_take_lease(CURRENT_USER, scope, coord_id(id), coord_permits(permits), owner,
                            ttl_ms, timeout_ms);
END $$;

-- Returns whether the lease was live.  These calls wait under the caller's lock_timeout.
CREATE FUNCTION coord_use_token(
    caller coord_caller, verb text, wanted bigint, ttl_ms double precision = 1)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    ttl interval := coord_ttl(ttl_ms);
    lease coord_lease_store;
    live boolean;
BEGIN
    PERFORM coord_required('token'::text, wanted), coord_require_leases(verb <> 'check');
    SELECT * INTO lease FROM coord_lease_store WHERE token = wanted;
    live := COALESCE(lease.expires_at > clock_timestamp(), false);

    IF live THEN
        IF verb <> 'check' THEN
            PERFORM coord_check_triggers('@schema@.coord_lease_store');
        END IF;
        IF NOT EXISTS (
            SELECT FROM pg_roles WHERE pg_has_role(caller, oid, 'MEMBER')
            AND (rolname = lease.rolname OR rolname = 'pg_database_owner'))
        THEN
            RAISE insufficient_privilege USING
                MESSAGE = 'permission denied for lease '
                          || coord_quoted(lease.scope || ':' || lease.id),
                DETAIL = format('Only role "%s", its members and the database''s owner may use it.',
                                lease.rolname);
        ELSIF verb = 'renew' THEN
            UPDATE coord_lease_store SET expires_at = clock_timestamp() + ttl
            WHERE token = wanted AND expires_at > clock_timestamp();
        ELSIF verb = 'release' THEN
            DELETE FROM coord_lease_store WHERE token = wanted AND expires_at > clock_timestamp();
        ELSE
            PERFORM pg_advisory_xact_lock_shared(
                coord_hash(format('dbcoord.lease_fence:%s:%s', lease.scope, lease.id)));
            PERFORM FROM coord_lease_store WHERE token = wanted AND expires_at > clock_timestamp();
        END IF;
        live := FOUND;
    END IF;

    IF verb = 'check' OR NOT live THEN
        PERFORM coord_confirm_lease(wanted, live);
    ELSIF verb = 'renew' THEN
        PERFORM coord_commit_durably();
    END IF;
    IF verb = 'check' AND NOT live THEN
        RAISE object_not_in_prerequisite_state USING CONSTRAINT = 'coord_lease_lost',
            MESSAGE = concat(format('lease %s is lost', wanted),
                             ': ' || coord_quoted(lease.scope || ':' || lease.id)
                             || ' has expired'),
            HINT = 'Stop the work that it protected, and acquire it anew.';
    END IF;
    RETURN live;
EXCEPTION WHEN lock_not_available THEN
    PERFORM coord_refuse(format('%s lease %s', verb, wanted), NULL::double precision,
                         'Another transaction is using it'::text);
    RETURN NULL;
END $$;

CREATE FUNCTION coord_lease_renew(token bigint, ttl_ms double precision) RETURNS boolean
LANGUAGE sql RETURN coord_use_token(CURRENT_USER, 'renew', token, ttl_ms);

CREATE FUNCTION coord_lease_release(token bigint) RETURNS boolean
LANGUAGE sql RETURN coord_use_token(CURRENT_USER, 'release', token);

CREATE FUNCTION coord_lease_check(token bigint) RETURNS boolean
LANGUAGE sql RETURN coord_use_token(CURRENT_USER, 'check', token);
