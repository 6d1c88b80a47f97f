# For prometheus-sql-exporter.  prometheus.yml gives its series the names and
# labels of coord_metrics().  Run one exporter for each server.
jobs:
  # One connection reports on every database, if its role has
  # pg_read_all_stats.  The database must have the extension.
  - name: dbcoord
    interval: 15s
    connections:
      - &url "postgres:///app?sslmode=disable&statement_timeout=10s"
    queries:
      - name: dbcoord_stats
        help: Counts and times by database and scope.
        allow_zero_rows: true
        labels: [datname, scope]
        values:
          - holding
          - waiting
          - oldest_hold_seconds
          - oldest_wait_seconds
          - acquired_total
          - contended_total
          - timeouts_total
          - busy_total
          - rejected_total
          - deadlocks_total
          - errors_total
          - wait_seconds_sum
          - wait_seconds_count
          - hold_seconds_sum
          - hold_seconds_count
        query: |
          SELECT coalesce(datname::text, '') AS datname, scope, holding, waiting,
                 coalesce(oldest_hold_time, 0) / 1000 AS oldest_hold_seconds,
                 coalesce(oldest_wait_time, 0) / 1000 AS oldest_wait_seconds,
                 acquired AS acquired_total, contended AS contended_total,
                 timeouts AS timeouts_total, busy AS busy_total,
                 rejected AS rejected_total, deadlocks AS deadlocks_total,
                 errors AS errors_total,
                 total_wait_time / 1000 AS wait_seconds_sum,
                 waits AS wait_seconds_count,
                 total_hold_time / 1000 AS hold_seconds_sum,
                 holds AS hold_seconds_count
          FROM coord_stats

      - name: dbcoord_histogram
        help: Finished waits and holds that took at most le seconds.
        allow_zero_rows: true
        labels: [datname, scope, le]
        values: [wait_seconds_bucket, hold_seconds_bucket]
        query: |
          SELECT coalesce(datname::text, '') AS datname, scope,
                 CASE le WHEN 'Infinity' THEN '+Inf'
                         ELSE round(le::numeric / 1000, 6)::text END AS le,
                 sum(count) FILTER (WHERE kind = 'wait') AS wait_seconds_bucket,
                 sum(count) FILTER (WHERE kind = 'hold') AS hold_seconds_bucket
          FROM coord_histogram
          GROUP BY 1, 2, 3

      - name: dbcoord_stats_info
        help: The capacity and use of shared memory.
        values: [scopes_used, scope_capacity, lock_budget_used, lock_budget]
        query: SELECT * FROM coord_stats_info

  # Leases and DDL jobs are rows of one database.  List each database
  # that has leases or migrations.
  - name: dbcoord_leases
    interval: 15s
    connections:
      - *url
    queries:
      - name: dbcoord_leases
        help: Live leases by scope.
        allow_zero_rows: true
        labels: [datname, scope]
        values: [leases, oldest_lease_seconds]
        query: |
          SELECT current_database()::text AS datname, scope, count(*) AS leases,
                 extract(epoch FROM clock_timestamp() - min(acquired_at))
                     AS oldest_lease_seconds
          FROM coord_leases
          GROUP BY scope

      - name: dbcoord_ddl_jobs
        help: Unfinished jobs of online DDL by state.
        labels: [datname, state]
        values: [ddl_jobs, oldest_ddl_job_seconds]
        query: |
          SELECT current_database()::text AS datname, state, count(queued_at) AS ddl_jobs,
                 coalesce(extract(epoch FROM clock_timestamp() - min(queued_at)), 0)
                     AS oldest_ddl_job_seconds
          FROM unnest('{pending,running,paused,failed}'::text[]) AS state
          LEFT JOIN coord_ddl_jobs USING (state)
          GROUP BY state

      - name: dbcoord_blocked_ddl_jobs
        help: Jobs that wait for another transaction.
        labels: [datname]
        values: [blocked_ddl_jobs]
        query: |
          SELECT current_database()::text AS datname, count(*) AS blocked_ddl_jobs
          FROM coord_ddl_jobs
          WHERE cardinality(blocked_by) > 0
