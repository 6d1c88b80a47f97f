
--
-- Schedules
--

-- 2000-01-01 00:00, at the offset from UTC that the zone has at this moment.
CREATE FUNCTION coord_local_origin(time_zone text) RETURNS timestamptz LANGUAGE sql
RETURN (SELECT pg_catalog.timezone(pg_catalog.timezone(time_zone, now)
                                   OPERATOR(pg_catalog.-) pg_catalog.timezone('UTC', now),
                                   '2000-01-01'::timestamp)
        FROM pg_catalog.clock_timestamp() AS now);
COMMENT ON FUNCTION coord_local_origin
    IS 'the origin with which the periods of coord_due follow the clock of a time zone';
