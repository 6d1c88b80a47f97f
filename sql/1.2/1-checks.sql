
--
-- What must be settled before this script writes a table
--

DO $$
DECLARE
    path CONSTANT pg_catalog.text := pg_catalog.current_setting('search_path');
    tables pg_catalog.oid[];
    item record;
BEGIN
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    tables := ARRAY(SELECT objid FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
                    WHERE extname = 'dbcoord' AND deptype = 'e' AND classid = 'pg_class'::regclass);

    -- From 16 on, a subscription writes a table as the table's owner.  Ours must be a superuser's,
    -- since an owner can attach code to them.  What the publisher has is not known here.
    FOR item IN
        SELECT subname, subowner::regrole AS role
        FROM pg_subscription s JOIN pg_database d ON d.oid = subdbid
        WHERE datname = current_database()
          AND NOT (SELECT rolsuper FROM pg_roles WHERE oid = subowner)
          AND (NOT (to_jsonb(s) ->> 'subrunasowner')::boolean
               OR (NOT pg_has_role(subowner, 'pg_database_owner', 'USAGE') AND s.oid IN (
                   SELECT srsubid FROM pg_subscription_rel WHERE srrelid = ANY (tables))))
    LOOP
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = format('subscription "%s" could not write dbcoord''s tables', item.subname),
            DETAIL = 'All of it would stop at the publisher''s first step, schedule or lease.',
            HINT = format('Run ALTER SUBSCRIPTION %I SET (run_as_owner = true), and give role %s '
                          'the rights of the database''s owner.  Or give the subscription to a '
                          'superuser.', item.subname, item.role);
    END LOOP;

    -- A trigger runs with the rights of whoever writes, and so does one on a table that a foreign
    -- key cascades to.  Nothing records who made a trigger, so go by whose code it can run.
    FOR item IN
        SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass) AS command,
               pg_get_triggerdef(t.oid) AS definition, tgrelid::regclass AS relation
        FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid JOIN pg_roles r ON r.oid = proowner
        WHERE tgrelid = ANY (tables)
          AND (NOT rolsuper OR (tgqual IS NOT NULL AND EXISTS (
               SELECT FROM pg_class c, aclexplode(relacl)
               WHERE c.oid = tgrelid AND privilege_type = 'TRIGGER' AND grantee <> relowner)))
        UNION ALL
        SELECT format('ALTER TABLE %s DROP CONSTRAINT %I', conrelid::regclass, conname),
               format('ALTER TABLE %s ADD CONSTRAINT %I %s', conrelid::regclass, conname,
                      pg_get_constraintdef(k.oid)), confrelid::regclass
        FROM pg_constraint k JOIN pg_class c ON c.oid = conrelid JOIN pg_roles r ON r.oid = relowner
        WHERE confrelid = ANY (tables) AND conparentid = 0 AND NOT rolsuper
    LOOP
        RAISE WARNING 'dropping what another role has attached to %', item.relation USING
            ERRCODE = 'insufficient_privilege', DETAIL = format('It was: %s', item.definition);
        EXECUTE item.command;
    END LOOP;
    PERFORM set_config('search_path', path, true);
END $$;
