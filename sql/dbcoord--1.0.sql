\echo Use "CREATE EXTENSION dbcoord" to load this file. \quit

-- pg_dump would write a COMMENT ON EXTENSION, which only a superuser can
-- restore.  A database's owner must be able to restore their own dump.
COMMENT ON EXTENSION dbcoord IS NULL;

--
-- Locks
--
-- No function is STRICT: a NULL name must be an error, not a silent no-op.
--

CREATE FUNCTION coord_lock(
    scope text, id anycompatible, timeout_ms double precision DEFAULT NULL,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false,
    within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_lock';
COMMENT ON FUNCTION coord_lock IS
    'take the lock scope:id within timeout_ms, or raise 55P03';

CREATE FUNCTION coord_try_lock(
    scope text, id anycompatible, timeout_ms double precision DEFAULT 0,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false,
    within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_try_lock';
COMMENT ON FUNCTION coord_try_lock IS
    'take the lock scope:id within timeout_ms, or return false';

CREATE FUNCTION coord_lock_many(
    scope text, ids anycompatiblearray, timeout_ms double precision DEFAULT NULL,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false,
    within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_lock_many';
COMMENT ON FUNCTION coord_lock_many IS
    'take all of these locks within timeout_ms, or take none and raise 55P03';

CREATE FUNCTION coord_try_lock_many(
    scope text, ids anycompatiblearray, timeout_ms double precision DEFAULT 0,
    mode text DEFAULT 'exclusive', session boolean DEFAULT false,
    within text[] DEFAULT NULL,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_try_lock_many';
COMMENT ON FUNCTION coord_try_lock_many IS
    'take all of these locks within timeout_ms, or take none and return false';

CREATE FUNCTION coord_unlock(
    scope text, id anycompatible, mode text DEFAULT 'exclusive')
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_unlock';
COMMENT ON FUNCTION coord_unlock IS
    'release the newest session hold on scope:id, with its intents';

CREATE FUNCTION coord_unlock_all()
RETURNS bigint LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_unlock_all';
COMMENT ON FUNCTION coord_unlock_all IS
    'release and count all session holds; guards and stock advisory locks stay';

CREATE FUNCTION coord_held(
    scope text, id anycompatible, mode text DEFAULT 'exclusive')
RETURNS boolean LANGUAGE C PARALLEL RESTRICTED
AS 'MODULE_PATHNAME', 'dbcoord_held';
COMMENT ON FUNCTION coord_held IS
    'whether this connection holds scope:id in that mode or a stronger one';

CREATE FUNCTION coord_key(scope text, id anycompatible)
RETURNS bigint LANGUAGE C IMMUTABLE PARALLEL SAFE
AS 'MODULE_PATHNAME', 'dbcoord_key';
COMMENT ON FUNCTION coord_key IS 'the advisory lock key of scope:id';

--
-- The migration guard and once-only steps
--

CREATE FUNCTION coord_migrate_guard(
    name text DEFAULT 'default', timeout_ms double precision DEFAULT -1,
    lock_timeout_ms double precision DEFAULT 3000,
    statement_timeout_ms double precision DEFAULT 0,
    session boolean DEFAULT true,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_migrate_guard';
COMMENT ON FUNCTION coord_migrate_guard IS
    'wait for this connection''s turn to migrate, and apply migration settings';

CREATE FUNCTION coord_try_migrate_guard(
    name text DEFAULT 'default', timeout_ms double precision DEFAULT 0,
    lock_timeout_ms double precision DEFAULT 3000,
    statement_timeout_ms double precision DEFAULT 0,
    session boolean DEFAULT true,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_try_migrate_guard';
COMMENT ON FUNCTION coord_try_migrate_guard IS
    'take the migration guard within timeout_ms, or return false';

CREATE PROCEDURE coord_migrate_acquire(
    name text DEFAULT 'default', timeout_ms double precision DEFAULT -1,
    lock_timeout_ms double precision DEFAULT 3000,
    statement_timeout_ms double precision DEFAULT 0,
    legacy_key bigint DEFAULT NULL, legacy_class integer DEFAULT NULL)
LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_migrate_acquire';
COMMENT ON PROCEDURE coord_migrate_acquire IS
    'take the migration guard for the session, waiting with no snapshot';

CREATE FUNCTION coord_migrate_release(name text DEFAULT 'default')
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_migrate_release';
COMMENT ON FUNCTION coord_migrate_release IS
    'release the migration guard, and bring back the earlier settings';

CREATE TABLE coord_steps (
    step    text COLLATE "C" CONSTRAINT coord_steps_pkey PRIMARY KEY,
    done_at timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
    done_by text NOT NULL DEFAULT CURRENT_USER
);
COMMENT ON TABLE coord_steps IS
    'steps recorded by coord_once; delete a row to have its step done again';

CREATE FUNCTION coord_once(step text, timeout_ms double precision DEFAULT -1)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_once';
COMMENT ON FUNCTION coord_once IS
    'true to the one transaction that is to do the step';

CREATE FUNCTION coord_step_done(step text)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_step_done';
COMMENT ON FUNCTION coord_step_done IS
    'whether the step is recorded; does not wait for one that is being done';

--
-- Leases
--

CREATE SEQUENCE coord_lease_tokens AS bigint;
COMMENT ON SEQUENCE coord_lease_tokens IS 'the source of fencing tokens';

-- A name is not unique here, so that nobody waits for the sweep of an expired
-- row.  A lock keeps it to one live row.
CREATE TABLE coord_lease_store (
    token       bigint CONSTRAINT coord_lease_store_pkey PRIMARY KEY,
    scope       text COLLATE "C" NOT NULL,
    id          text COLLATE "C" NOT NULL,
    owner       text NOT NULL,
    rolname     text NOT NULL,
    acquired_at timestamptz NOT NULL,
    expires_at  timestamptz NOT NULL
);
-- The id comes first, as it alone decides most comparisons.
CREATE INDEX coord_lease_store_name ON coord_lease_store (id, scope);
CREATE INDEX coord_lease_store_expiry ON coord_lease_store (expires_at);
COMMENT ON TABLE coord_lease_store IS
    'leases, and expired ones not yet swept; delete a row to take a lease away';

CREATE VIEW coord_leases AS
    SELECT scope, id, owner, token, acquired_at, expires_at, rolname
    FROM coord_lease_store
    WHERE expires_at OPERATOR(pg_catalog.>) pg_catalog.clock_timestamp();
COMMENT ON VIEW coord_leases IS 'live leases';

CREATE FUNCTION coord_lease_acquire(
    scope text, id anycompatible, owner text, ttl_ms double precision,
    timeout_ms double precision DEFAULT 0)
RETURNS bigint LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_lease_acquire';
COMMENT ON FUNCTION coord_lease_acquire IS
    'take the lease scope:id and return its fencing token, or NULL';

CREATE FUNCTION coord_lease_renew(token bigint, ttl_ms double precision)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_lease_renew';
COMMENT ON FUNCTION coord_lease_renew IS
    'make a live lease last ttl_ms from now; false if it is lost';

CREATE FUNCTION coord_lease_release(token bigint)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_lease_release';
COMMENT ON FUNCTION coord_lease_release IS
    'give a lease up; returns whether it was live';

CREATE FUNCTION coord_lease_check(token bigint)
RETURNS boolean LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_lease_check';
COMMENT ON FUNCTION coord_lease_check IS
    'raise if the lease is lost; else bar a takeover until this transaction ends';

--
-- Operator limits
--

-- In PostgreSQL NaN is above every number, so the upper bounds refuse it too.
CREATE TABLE coord_policy (
    scope       text COLLATE "C" PRIMARY KEY
                CHECK (pg_catalog.octet_length(scope) BETWEEN 1 AND 63
                       AND pg_catalog.strpos(scope, ':') = 0
                       AND NOT pg_catalog.starts_with(scope, 'dbcoord.')),
    timeout_ms  double precision
                CHECK (timeout_ms = '-1' OR timeout_ms BETWEEN '0' AND '1e12'),
    max_waiters integer CHECK (max_waiters >= 0),
    max_hold_ms double precision
                CHECK (max_hold_ms > '0' AND max_hold_ms <= '1e12'),
    log_hold_ms double precision CHECK (log_hold_ms BETWEEN '0' AND '1e12')
);
COMMENT ON TABLE coord_policy IS 'limits by scope; NULL means not set';

CREATE FUNCTION coord_policy_changed()
RETURNS trigger LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_policy_changed';
COMMENT ON FUNCTION coord_policy_changed IS
    'trigger that makes every connection read coord_policy again';
REVOKE ALL ON FUNCTION coord_policy_changed FROM PUBLIC;

-- By row, since logical replication fires no statement triggers.
CREATE TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON coord_policy
    FOR EACH ROW EXECUTE FUNCTION coord_policy_changed();
ALTER TABLE coord_policy ENABLE ALWAYS TRIGGER changed;

--
-- Views
--
-- The functions apply the privilege rules, so they are as public as the views.
--

CREATE FUNCTION coord_locks(
    OUT pid integer, OUT datname name, OUT usename name,
    OUT application_name text, OUT state text,
    OUT scope text, OUT id text, OUT key bigint, OUT key_class integer,
    OUT mode text, OUT session boolean, OUT granted boolean,
    OUT hold_count bigint, OUT since timestamptz, OUT duration interval,
    OUT blocked_by integer[])
RETURNS SETOF record LANGUAGE C PARALLEL RESTRICTED
AS 'MODULE_PATHNAME', 'dbcoord_locks_1_0';
CREATE VIEW coord_locks AS SELECT * FROM coord_locks();
COMMENT ON FUNCTION coord_locks IS 'the rows of the view coord_locks';
COMMENT ON VIEW coord_locks IS 'locks held or awaited now';

CREATE FUNCTION coord_blockers(
    OUT pid integer, OUT prepared_xid xid, OUT datname name,
    OUT waiters integer, OUT longest_wait double precision)
RETURNS SETOF record LANGUAGE C PARALLEL RESTRICTED ROWS 10
AS 'MODULE_PATHNAME', 'dbcoord_blockers_1_0';
-- OFFSET 0 keeps the activity from being read before the blockers are.
CREATE VIEW coord_blockers AS
    SELECT b.pid, p.gid, b.datname,
           COALESCE(a.usename, p.owner) AS usename,
           a.application_name, a.client_addr, a.state,
           COALESCE(a.xact_start, p.prepared) AS xact_start, a.query,
           b.waiters, b.longest_wait
    FROM coord_blockers() b
    LEFT JOIN LATERAL (
        SELECT usename, application_name, client_addr, state, xact_start, query
        FROM pg_catalog.pg_stat_activity s WHERE s.pid = b.pid OFFSET 0) a ON true
    LEFT JOIN pg_catalog.pg_prepared_xacts p ON p.transaction = b.prepared_xid;
COMMENT ON FUNCTION coord_blockers IS 'the roots behind the view coord_blockers';
COMMENT ON VIEW coord_blockers IS
    'connections and prepared transactions at the root of a wait';

CREATE FUNCTION coord_stats(
    OUT datname name, OUT scope text, OUT holding bigint, OUT waiting bigint,
    OUT acquired bigint, OUT contended bigint, OUT timeouts bigint,
    OUT busy bigint, OUT rejected bigint, OUT deadlocks bigint, OUT errors bigint,
    OUT waits bigint,
    OUT total_wait_time double precision, OUT mean_wait_time double precision,
    OUT max_wait_time double precision, OUT p50_wait_time double precision,
    OUT p95_wait_time double precision, OUT p99_wait_time double precision,
    OUT oldest_wait_time double precision,
    OUT holds bigint,
    OUT total_hold_time double precision, OUT mean_hold_time double precision,
    OUT max_hold_time double precision, OUT p50_hold_time double precision,
    OUT p95_hold_time double precision, OUT p99_hold_time double precision,
    OUT oldest_hold_time double precision,
    OUT stats_since timestamptz)
RETURNS SETOF record LANGUAGE C PARALLEL RESTRICTED
AS 'MODULE_PATHNAME', 'dbcoord_stats_1_0';
CREATE VIEW coord_stats AS SELECT * FROM coord_stats();
COMMENT ON FUNCTION coord_stats IS 'the rows of the view coord_stats';
COMMENT ON VIEW coord_stats IS 'counts and times by database and scope';

CREATE FUNCTION coord_histogram(
    OUT datname name, OUT scope text, OUT kind text,
    OUT le double precision, OUT count bigint)
RETURNS SETOF record LANGUAGE C PARALLEL RESTRICTED
AS 'MODULE_PATHNAME', 'dbcoord_histogram_1_0';
CREATE VIEW coord_histogram AS SELECT * FROM coord_histogram();
COMMENT ON FUNCTION coord_histogram IS 'the rows of the view coord_histogram';
COMMENT ON VIEW coord_histogram IS
    'cumulative counts of the waits and holds that took at most le milliseconds';

CREATE FUNCTION coord_hot_locks(
    OUT datname name, OUT scope text, OUT id text, OUT key bigint,
    OUT waits bigint, OUT total_wait_time double precision)
RETURNS SETOF record LANGUAGE C PARALLEL RESTRICTED
AS 'MODULE_PATHNAME', 'dbcoord_hot_locks_1_0';
CREATE VIEW coord_hot_locks AS
    SELECT datname, scope, id, key,
           pg_catalog.sum(waits)::bigint AS waits,
           pg_catalog.sum(total_wait_time) AS total_wait_time
    FROM coord_hot_locks()
    GROUP BY datname, scope, id, key
    ORDER BY 5 DESC, 6 DESC;
COMMENT ON FUNCTION coord_hot_locks IS
    'the rows of the view coord_hot_locks, one for each waiting role';
COMMENT ON VIEW coord_hot_locks IS 'the most waited-for locks, an estimate';

CREATE FUNCTION coord_events(
    OUT occurred_at timestamptz, OUT event text, OUT datname name,
    OUT scope text, OUT id text, OUT pid integer, OUT application_name text,
    OUT blocked_by integer[], OUT blocker_application_name text,
    OUT duration double precision)
RETURNS SETOF record LANGUAGE C PARALLEL RESTRICTED
AS 'MODULE_PATHNAME', 'dbcoord_events_1_0';
CREATE VIEW coord_events AS SELECT * FROM coord_events();
COMMENT ON FUNCTION coord_events IS 'the rows of the view coord_events';
COMMENT ON VIEW coord_events IS
    'recent timeouts, rejections, deadlocks, long holds and DDL retries';

CREATE FUNCTION coord_stats_info(
    OUT scope_capacity integer, OUT scopes_used integer,
    OUT overflow_calls bigint,
    OUT lock_budget integer, OUT lock_budget_used integer,
    OUT unnamed_locks bigint, OUT event_capacity integer,
    OUT hot_lock_capacity integer, OUT shared_memory_bytes bigint,
    OUT stats_reset timestamptz)
RETURNS SETOF record LANGUAGE C PARALLEL RESTRICTED ROWS 1
AS 'MODULE_PATHNAME', 'dbcoord_stats_info_1_0';
CREATE VIEW coord_stats_info AS SELECT * FROM coord_stats_info();
COMMENT ON FUNCTION coord_stats_info IS 'the row of the view coord_stats_info';
COMMENT ON VIEW coord_stats_info IS 'the capacity and use of shared memory';

CREATE FUNCTION coord_stats_reset(scope text DEFAULT NULL)
RETURNS timestamptz LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_stats_reset';
COMMENT ON FUNCTION coord_stats_reset IS
    'forget this database''s statistics, hot locks and events, or one scope''s';
REVOKE ALL ON FUNCTION coord_stats_reset FROM PUBLIC;

CREATE FUNCTION coord_metrics()
RETURNS text LANGUAGE C AS 'MODULE_PATHNAME', 'dbcoord_metrics';
COMMENT ON FUNCTION coord_metrics IS 'statistics in the Prometheus text format';

--
-- Privileges and dumps
--
-- Everything is readable, since one unreadable table fails a whole pg_dump.
--

GRANT SELECT ON coord_locks, coord_blockers, coord_stats, coord_histogram,
    coord_hot_locks, coord_events, coord_stats_info, coord_leases,
    coord_steps, coord_policy, coord_lease_store, coord_lease_tokens TO PUBLIC;
GRANT INSERT, UPDATE, DELETE, TRUNCATE
    ON coord_steps, coord_policy, coord_lease_store
    TO pg_database_owner WITH GRANT OPTION;
GRANT UPDATE ON SEQUENCE coord_lease_tokens TO pg_database_owner;

SELECT pg_catalog.pg_extension_config_dump('coord_steps', '');
SELECT pg_catalog.pg_extension_config_dump('coord_policy', '');
SELECT pg_catalog.pg_extension_config_dump('coord_lease_store', '');
SELECT pg_catalog.pg_extension_config_dump('coord_lease_tokens', '');
