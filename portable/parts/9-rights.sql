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
CREATE FUNCTION coord_check_triggers(relation regclass) RETURNS void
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

CREATE FUNCTION coord_check_writer(relation regclass) RETURNS void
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
CREATE FUNCTION coord_check_lease(
    token bigint, scope text, id text, owner text, rolname text, expires_at timestamptz)
RETURNS boolean LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
#variable_conflict use_variable
BEGIN
    PERFORM coord_check_writer('@schema@.coord_lease_store');
    IF expires_at > clock_timestamp() AND to_regclass('@schema@.coord_lease_store_name') IS NOT NULL
       AND EXISTS (SELECT FROM coord_lease_store s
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
        FROM coord_lease_tokens;
    END IF;
    RETURN true;
END $$;

ALTER TABLE coord_lease_store ADD CONSTRAINT protected
    CHECK (coord_check_lease(token, scope, id, owner, rolname, expires_at));

-- Limits that are stored already may stay, as they hold again after a move to the extension.
CREATE FUNCTION coord_setting_changed() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    unkept text;
BEGIN
    PERFORM coord_check_writer(TG_RELID);
    IF TG_LEVEL = 'STATEMENT' THEN
        PERFORM coord_check_triggers(TG_RELID);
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

CREATE TRIGGER changing BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON coord_policy
    EXECUTE FUNCTION coord_setting_changed();
CREATE CONSTRAINT TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON coord_policy
    FOR EACH ROW EXECUTE FUNCTION coord_setting_changed();
CREATE TRIGGER changing BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON coord_exclusive_keys
    EXECUTE FUNCTION coord_setting_changed();
CREATE CONSTRAINT TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON coord_exclusive_keys
    FOR EACH ROW EXECUTE FUNCTION coord_setting_changed();

DO $$
BEGIN
    IF EXISTS (SELECT FROM coord_policy
               WHERE num_nonnulls(max_waiters, max_hold_ms, log_hold_ms) > 0) THEN
        RAISE WARNING 'coord_policy has limits that the portable edition does not keep' USING
            ERRCODE = 'feature_not_supported',
            HINT = 'Set max_waiters, max_hold_ms and log_hold_ms to null.';
    END IF;
END $$;
