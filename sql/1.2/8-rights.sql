
--
-- Rights
--
-- This part covers every member of the extension, so it comes after those that add one.
--

-- GRANT ON ALL TABLES fails if the grantor has no privilege at all on one of them, and otherwise
-- opens them all.  So this table is readable, and row security hides its rows.
ALTER TABLE coord_ddl_job_errors ENABLE ROW LEVEL SECURITY;
GRANT SELECT ON coord_ddl_job_errors TO PUBLIC;
GRANT TRUNCATE ON coord_ddl_job_errors TO pg_database_owner;

-- An UPDATE does not wait for the transactions that have checked a lease.
CREATE FUNCTION coord_lease_kept() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (NEW.token, NEW.scope, NEW.id, NEW.owner, NEW.rolname)
       <> (OLD.token, OLD.scope, OLD.id, OLD.owner, OLD.rolname)
       AND current_setting('session_replication_role') <> 'replica'
       AND NOT (SELECT rolsuper FROM pg_roles WHERE rolname = CURRENT_USER)
    THEN
        RAISE feature_not_supported USING
            MESSAGE = 'cannot change the token, name or owner of a lease',
            HINT = 'Release the lease, and let its next owner acquire it.';
    END IF;
    RETURN NEW;
END $$;
COMMENT ON FUNCTION coord_lease_kept IS 'trigger that keeps UPDATE from handing a lease over';
REVOKE ALL ON FUNCTION coord_lease_kept FROM PUBLIC;

CREATE TRIGGER kept BEFORE UPDATE OF token, scope, id, owner, rolname ON coord_lease_store
    FOR EACH ROW EXECUTE FUNCTION coord_lease_kept();
ALTER TABLE coord_lease_store ENABLE ALWAYS TRIGGER kept;

-- Commands for all tables are not meant for ours.  With the TRIGGER privilege a role could even
-- replace a trigger that checked it, so no role may come to have it.  The function is not in C,
-- or these commands would load the library and fail on a server that lacks it.
CREATE FUNCTION coord_protect() RETURNS event_trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    tables oid[];
    closed text[];
    item record;
BEGIN
    IF TG_TAG IN ('ALTER TABLE', 'ALTER EXTENSION') AND NOT EXISTS (
        SELECT FROM pg_event_trigger_ddl_commands() WHERE object_identity ~ '[.]coord_|^dbcoord$')
    THEN
        RETURN;
    ELSIF TG_TAG = 'ALTER EXTENSION' AND to_regclass('pg_catalog.coord_steps') IS NOT NULL THEN
        RAISE feature_not_supported USING MESSAGE = 'dbcoord cannot be in schema pg_catalog',
            DETAIL = 'A dump of this database could not be restored.';
    END IF;
    tables := ARRAY(SELECT objid FROM pg_depend
                    WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e'
                      AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'dbcoord')
                      AND classid = 'pg_class'::regclass);

    -- Other roles need to write steps and schedules.
    FOR item IN
        SELECT c.oid::regclass AS relation,
               COALESCE(NULLIF(grantee, 0)::regrole::text, 'PUBLIC') AS role,
               string_agg(DISTINCT privilege_type, ', ') AS privileges
        FROM pg_class c,
             LATERAL (SELECT relacl UNION ALL
                      SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) AS lists (acl),
             aclexplode(acl)
        WHERE c.oid = ANY (tables) AND grantee <> relowner AND pg_has_role(relowner, 'USAGE')
          AND (privilege_type IN ('TRIGGER', 'REFERENCES')
               OR (privilege_type IN ('INSERT', 'UPDATE', 'DELETE', 'TRUNCATE')
                   AND grantee <> 'pg_database_owner'::regrole
                   AND relname NOT IN ('coord_steps', 'coord_schedules')))
        GROUP BY 1, 2
    LOOP
        EXECUTE format('REVOKE %s ON %s FROM %s CASCADE',
                       item.privileges, item.relation, item.role);
        closed := closed || item.role;
    END LOOP;
    IF closed IS NOT NULL THEN
        RAISE WARNING 'privileges on dbcoord''s tables were taken back from %',
            (SELECT string_agg(DISTINCT role, ', ') FROM unnest(closed) AS role) USING
            ERRCODE = '01007',
            DETAIL = 'Other roles may read these tables, and write only coord_steps and '
                     'coord_schedules.  None may have TRIGGER or REFERENCES.';
    END IF;

    -- ENABLE TRIGGER ALL leaves every trigger off for replicated rows.
    FOR item IN
        SELECT tgrelid::regclass AS relation,
               string_agg(format('ENABLE %s TRIGGER %I', CASE WHEN tgname ~ '^replicated'
                                 THEN 'REPLICA' ELSE 'ALWAYS' END, tgname), ', ') AS commands
        FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid JOIN pg_proc p ON p.oid = tgfoid
        WHERE tgrelid = ANY (tables) AND tgenabled = 'O' AND proname ~ '^coord_'
          AND pronamespace = relnamespace AND pg_has_role(relowner, 'USAGE')
        GROUP BY 1
    LOOP
        EXECUTE format('ALTER TABLE %s %s', item.relation, item.commands);
    END LOOP;

    -- An error would leave the new subscription's slot behind on the publisher.
    IF TG_TAG ~ 'SUBSCRIPTION' AND current_setting('server_version_num')::integer >= 160000 THEN
        FOR item IN
            SELECT subname FROM pg_subscription s JOIN pg_roles r ON r.oid = subowner
            WHERE NOT rolsuper
              AND NOT (subrunasowner AND pg_has_role(subowner, 'pg_database_owner', 'USAGE'))
              AND s.oid IN (SELECT srsubid FROM pg_subscription_rel WHERE srrelid = ANY (tables))
        LOOP
            RAISE WARNING 'subscription "%" cannot write dbcoord''s tables', item.subname USING
                ERRCODE = 'insufficient_privilege',
                HINT = 'Set its run_as_owner, and give its owner the rights of the database''s.';
        END LOOP;
    END IF;
END $$;
COMMENT ON FUNCTION coord_protect IS
    'event trigger that undoes what GRANT and ENABLE TRIGGER must not do to dbcoord''s tables';
REVOKE ALL ON FUNCTION coord_protect FROM PUBLIC;

CREATE EVENT TRIGGER coord_protect ON ddl_command_end
    WHEN TAG IN ('GRANT', 'ALTER TABLE', 'ALTER EXTENSION', 'CREATE SUBSCRIPTION',
                 'ALTER SUBSCRIPTION')
    EXECUTE FUNCTION coord_protect();
ALTER EVENT TRIGGER coord_protect ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER coord_protect IS 'keeps dbcoord''s tables closed and their triggers on';

-- Take back default privileges, and the database owner's right to open the closed tables.
--
-- pg_init_privs has an object's privileges as of a script's last GRANT: with the default ones, and
-- without what users granted later.  pg_dump keeps only the difference.  But each REVOKE here
-- records the users' grants there too, and no command undoes that, so we write the catalog.
DO $$
DECLARE
    path CONSTANT pg_catalog.text := pg_catalog.current_setting('search_path');
    steps CONSTANT pg_catalog.regclass := 'coord_steps';
    intended pg_catalog.pg_init_privs[];
    item record;
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);

    -- A relation that no script has granted gets its row in this way.
    FOR item IN
        SELECT objid::regclass AS relation FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
        WHERE extname = 'dbcoord' AND deptype = 'e' AND classid = 'pg_class'::regclass
          AND (classid, objid, 0) NOT IN (SELECT classoid, objoid, objsubid FROM pg_init_privs)
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM PUBLIC', item.relation);
    END LOOP;

    intended := ARRAY(
        SELECT ROW(objoid, classoid, 0, privtype, ARRAY(
            SELECT format('%s=%s/%s', NULLIF(grantee, 0)::regrole,
                          string_agg(substring(makeaclitem(0, grantor, privilege_type,
                              is_grantable AND (name ~ '^coord_(steps|schedules)$') IS TRUE)::text,
                              '^=([^/]*)'), ''),
                          grantor::regrole)::aclitem
            FROM aclexplode(initprivs)
            WHERE CASE grantee WHEN 0 THEN privilege_type IN ('SELECT', 'EXECUTE')
                               WHEN 'pg_database_owner'::regrole::oid
                               THEN privilege_type NOT IN ('TRIGGER', 'REFERENCES')
                               ELSE grantee = grantor END
            GROUP BY grantee, grantor))::pg_init_privs
        FROM pg_init_privs i JOIN pg_depend ON (classid, objid) = (classoid, objoid)
             JOIN pg_extension e ON e.oid = refobjid, pg_identify_object(classoid, objoid, 0)
        WHERE extname = 'dbcoord' AND deptype = 'e' AND i.objsubid = 0);

    FOR item IN
        SELECT CASE WHEN new.initprivs @> makeaclitem(grantee, grantor, privilege_type, false)
                    THEN 'GRANT OPTION FOR' END AS part, privilege_type,
               CASE classoid WHEN 'pg_class'::regclass THEN 'TABLE' ELSE 'ROUTINE' END AS kind,
               name, identity, COALESCE(NULLIF(grantee, 0)::regrole::text, 'PUBLIC') AS role
        FROM unnest(intended) new JOIN pg_init_privs old USING (objoid, classoid, objsubid),
             pg_identify_object(classoid, objoid, 0), aclexplode(old.initprivs)
        WHERE NOT new.initprivs @> makeaclitem(grantee, grantor, privilege_type, is_grantable)
    LOOP
        EXECUTE format('REVOKE %s %s ON %s %s FROM %s CASCADE',
                       item.part, item.privilege_type, item.kind, item.identity, item.role);
        IF item.name IN ('coord_steps', 'coord_schedules') AND item.privilege_type = 'INSERT' THEN
            RAISE WARNING 'default privileges do not let % write %', item.role, item.identity USING
                ERRCODE = '01007',
                HINT = format('If it calls coord_once or coord_due, GRANT INSERT ON %s TO %s.',
                              item.identity, item.role);
        END IF;
    END LOOP;

    -- This grants nothing, but has coord_protect deal with earlier commands.
    EXECUTE format('GRANT SELECT ON %s TO %s', steps,
                   (SELECT relowner::regrole FROM pg_class WHERE oid = steps));

    UPDATE pg_init_privs old SET initprivs = new.initprivs FROM unnest(intended) new
    WHERE (old.objoid, old.classoid, old.objsubid) = (new.objoid, new.classoid, 0);
    DELETE FROM pg_shdepend USING unnest(intended) new, pg_database d
    WHERE (dbid, classid, objid, pg_shdepend.objsubid, deptype) = (d.oid, classoid, objoid, 0, 'i')
      AND datname = current_database()
      AND refobjid NOT IN (SELECT grantor FROM aclexplode(initprivs));
    PERFORM set_config('search_path', path, true);
END $$;
