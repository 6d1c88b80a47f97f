--
-- Schedules
--
-- They are claimed as steps are.
--

-- Shared: CREATE TABLE coord_schedules

-- Shared: CREATE FUNCTION coord_local_origin

-- A SECURITY DEFINER function cannot ask who called it.  A value of this type is proof of that.
CREATE DOMAIN coord_caller AS name CHECK (VALUE = CURRENT_USER);

-- The schedule as the calling statement sees it.
CREATE FUNCTION coord_last_period(name text) RETURNS coord_schedules
LANGUAGE plpgsql STABLE SET search_path FROM CURRENT AS $$
DECLARE
    seen coord_schedules;
    checked text COLLATE "C" := coord_word('name', name);
BEGIN
    SELECT * INTO seen FROM coord_schedules s WHERE s.name = checked;
    seen.name := checked;
    RETURN seen;
END $$;

-- Is the caller's period a later one than that of the last run?  src/schedule/schedule.c explains.
CREATE FUNCTION coord_follows(
    last coord_schedules, period timestamptz, length interval, now timestamptz)
RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN last.period_start >= period THEN false
        WHEN last.period_start IS NULL OR last.period_start <= period - length THEN true
        WHEN last.period_start BETWEEN period - (length - day) AND period - day THEN true
        WHEN last.run_at >= period - LEAST(length / 10, '5 s')
         AND last.run_at > now - (length - shift) THEN false
        ELSE last.period_start <= period - (day - shift)
          OR ((extract(epoch FROM last.period_start) - 946684800) % extract(epoch FROM length) = 0
              AND last.period_start <= now - length) END
    FROM LEAST(length * 0.6, '150 min') AS shift, LEAST(length, '24 h') AS day
$$;

-- The right to insert is to be enough, also for a later period.
CREATE FUNCTION coord_claim_period(
    caller coord_caller, seen coord_schedules, every interval, origin timestamptz)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    key bigint := coord_hash('dbcoord.schedule:' || seen.name);
    length interval := make_interval(secs => date_part('epoch', coord_required('every', every)));
    now timestamptz := clock_timestamp() + LEAST(length / 10, '5 s');
    period timestamptz;
BEGIN
    IF date_trunc('month', every) <> '0' OR date_trunc('day', every) NOT BETWEEN '0' AND every
       OR length NOT BETWEEN '1 us' AND '1000000000 s' THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'every must be more than 0 and at most 31 years, with no months and no negative part';
    ELSIF NOT isfinite(coord_required('origin', origin)) THEN
        RAISE invalid_parameter_value USING MESSAGE = 'origin must be finite';
    END IF;
    PERFORM coord_require_primary('a schedule''s period');
    IF has_table_privilege(caller, '@schema@.coord_schedules', 'INSERT') IS NOT TRUE THEN
        RAISE insufficient_privilege USING MESSAGE = 'permission denied for table coord_schedules';
    END IF;

    -- Older minor releases get date_bin wrong before the origin, so count in exact microseconds.
    SELECT now - make_interval(secs => ((extract(epoch FROM now) - extract(epoch FROM origin))
                                        % seconds + seconds) % seconds)
    INTO period FROM extract(epoch FROM length) AS seconds;
    IF NOT coord_follows(seen, period, length, now) THEN
        RETURN false;
    END IF;

    BEGIN
        IF pg_try_advisory_xact_lock(key) THEN
            PERFORM coord_check_triggers('@schema@.coord_schedules');
            INSERT INTO coord_schedules AS s VALUES (seen.name, period, clock_timestamp(), caller)
            ON CONFLICT ON CONSTRAINT coord_schedules_pkey DO UPDATE
            SET period_start = period, run_at = excluded.run_at, run_by = caller
            WHERE coord_follows(s, period, length, now);
            IF FOUND THEN
                RETURN coord_claimed(key, true);
            END IF;
        END IF;
        RAISE SQLSTATE 'DC000';
    EXCEPTION
        WHEN SQLSTATE 'DC000' THEN
        WHEN lock_not_available THEN
            PERFORM coord_refuse('claim the period'::text, NULL::double precision,
                                 'Table coord_schedules is in use'::text);
    END;
    RETURN coord_claimed(key, false);
END $$;

CREATE FUNCTION coord_due(
    name text, every interval, origin timestamptz DEFAULT '2000-01-01 00:00+00')
RETURNS boolean LANGUAGE sql
RETURN coord_claim_period(CURRENT_USER, coord_last_period(name), every, origin);
