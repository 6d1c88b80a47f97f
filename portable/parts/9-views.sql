--
-- Views
--

-- One row for each lock, with its flags folded into its mode and its marks left out.
CREATE FUNCTION coord_folded_locks()
RETURNS TABLE (pid integer, key bigint, pair boolean, mode text, granted boolean,
               since timestamptz, permit integer)
LANGUAGE sql SET search_path FROM CURRENT AS $$
    WITH locks AS MATERIALIZED (
        SELECT *, key & ~((2047::bigint << 32) | 2047) AS family FROM coord_advisory_locks())
    SELECT l.pid, l.key, l.pair,
           CASE WHEN NOT l.shared THEN 'exclusive'
                WHEN l.pair OR (f.key = coord_pair(l.key, 1)) = f.shared THEN 'shared'
                WHEN f.key IS NULL THEN 'intent shared' ELSE 'intent exclusive' END,
           l.granted AND every(f.granted) IS NOT FALSE, COALESCE(l.waitstart, max(f.waitstart)),
           CASE WHEN l.pair AND f.key IS NOT NULL THEN (l.key & 2047)::integer END
    FROM locks l
    LEFT JOIN locks f ON (f.pid, f.family) = (l.pid, l.family) AND l.pair <> f.pair
         AND CASE WHEN l.pair THEN f.shared
                  ELSE l.shared AND f.key IN (coord_pair(l.key, 1), coord_pair(l.key, 2)) END
    WHERE NOT EXISTS (SELECT FROM locks b WHERE (b.pid, b.family) = (l.pid, l.family)
                      AND l.pair AND NOT b.pair AND coord_high(l.key # b.key) <> 0)
    GROUP BY 1, 2, 3, 4, 7, l.granted, l.waitstart
$$;

CREATE VIEW coord_locks AS
    SELECT NULLIF(pid, 0) AS pid, current_database() AS datname, usename, application_name, state,
           NULL::text AS scope, NULL::text AS id,
           CASE WHEN pair THEN coord_low(key) ELSE key END AS key,
           CASE WHEN pair THEN coord_high(key) END AS key_class,
           mode, NULL::boolean AS session, granted, NULL::bigint AS hold_count,
           since, clock_timestamp() - since AS duration,
           CASE WHEN NOT granted THEN pg_blocking_pids(pid) END AS blocked_by, permit
    FROM coord_folded_locks() LEFT JOIN pg_stat_activity USING (pid);

CREATE VIEW coord_blockers AS
    WITH RECURSIVE waits AS MATERIALIZED (
        SELECT pid, locktype, waitstart, pg_blocking_pids(pid) AS blockers
        FROM pg_locks WHERE NOT granted
    ), reached (pid) AS (
        SELECT pid FROM waits WHERE locktype = 'advisory'
        UNION SELECT unnest(blockers) FROM reached JOIN waits USING (pid)
    ), behind (root, pid) AS (
        SELECT pid, pid FROM reached WHERE pid NOT IN (SELECT pid FROM waits)
        UNION SELECT root, w.pid FROM behind b JOIN waits w ON b.pid = ANY (blockers)
    )
    SELECT NULLIF(root, 0) AS pid, NULL::text AS gid, datname, usename, application_name,
           client_addr, state, xact_start, query, waiters, longest_wait
    FROM (SELECT root, count(*)::integer AS waiters,
                 date_part('epoch', clock_timestamp() - min(waitstart)) * 1000 AS longest_wait
          FROM behind JOIN waits USING (pid) GROUP BY root) roots
    LEFT JOIN pg_stat_activity ON pid = root;

GRANT SELECT ON coord_locks, coord_blockers, coord_leases, coord_steps, coord_schedules,
    coord_policy, coord_lease_store, coord_lease_tokens, coord_exclusive_keys TO PUBLIC;
