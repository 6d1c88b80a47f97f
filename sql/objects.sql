--
-- What the extension creates
--

CREATE TEMP VIEW members AS
    SELECT classid, objid, pg_describe_object(classid, objid, 0) AS object
    FROM pg_depend
    WHERE refclassid = 'pg_extension'::regclass AND deptype = 'e'
      AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'dbcoord')
      AND classid <> 'pg_type'::regclass;  -- the row types of tables and views

-- Everything has a comment.
SELECT count(*) > 30 AS found,
       array_agg(object) FILTER (WHERE obj_description(objid, classid::regclass::name) IS NULL)
           AS without_comment
FROM members;

CREATE TEMP VIEW routines AS
    SELECT p.* FROM pg_proc p JOIN members ON classid = 'pg_proc'::regclass AND objid = p.oid;

-- No function returns void, skips its work on a NULL, or runs as its owner.
SELECT proname FROM routines
WHERE prokind = 'f' AND (prorettype = 'void'::regtype OR proisstrict OR prosecdef);

-- Programs are written against these names, this order and these defaults.
\pset format unaligned
\pset tuples_only on
SELECT format(E'%s(%s)\n    %s, volatility %s, parallel %s', proname,
              pg_get_function_arguments(oid), COALESCE(pg_get_function_result(oid), 'procedure'),
              provolatile, proparallel)
FROM routines WHERE NOT proretset AND prorettype <> ALL ('{trigger,event_trigger}'::regtype[])
  AND proname !~ '^coord_(backfill|run)_'
ORDER BY proname;
