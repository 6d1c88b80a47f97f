# Thresholds are starting points.  alerts_test.yml tests these rules.
groups:
  - name: dbcoord
    rules:
      # Add to the matcher any scope that is held for long by design.
      - alert: DbcoordStuckHolder
        expr: dbcoord_oldest_hold_seconds{scope!~"dbcoord.migrate|dbcoord.lane"} > 300
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            A lock of scope {{ $labels.scope }} in {{ $labels.database }} has been held for
            {{ $value | humanizeDuration }}. See coord_locks.

      # Calls at a timeout of 0 expect to be refused, and do not count.
      - alert: DbcoordTimeoutRate
        expr: |
          rate(dbcoord_timeouts_total[5m])
            / (rate(dbcoord_timeouts_total[5m]) + rate(dbcoord_acquired_total[5m]))
            > 0.05
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of {{ $labels.scope }} locks in
            {{ $labels.database }} time out. See coord_blockers and coord_hot_locks.

      - alert: DbcoordGuardHeldLong
        expr: dbcoord_oldest_hold_seconds{scope="dbcoord.migrate"} > 900
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            A migration guard in {{ $labels.database }} has been held for
            {{ $value | humanizeDuration }}. See coord_locks.

      - alert: DbcoordDdlJobFailed
        expr: dbcoord_ddl_jobs{state="failed"} > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: >-
            An index or constraint in {{ $labels.database }} could not be finished.
            See coord_ddl_jobs.

      - alert: DbcoordDdlJobPaused
        expr: dbcoord_ddl_jobs{state="paused"} > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: >-
            Work on an index or constraint in {{ $labels.database }} is paused.
            Resume it with coord_ddl_finish.

      - alert: DbcoordDdlJobBlocked
        expr: dbcoord_blocked_ddl_jobs > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            An index or constraint in {{ $labels.database }} waits for another transaction.
            See coord_ddl_jobs and coord_blockers.

      # A job that keeps giving way goes back and forth between two states.
      - alert: DbcoordDdlJobOverdue
        expr: max without (state) (dbcoord_oldest_ddl_job_seconds{state=~"pending|running"}) > 3600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            An index or constraint in {{ $labels.database }} has been unfinished for
            {{ $value | humanizeDuration }}. See coord_ddl_jobs.

      - alert: DbcoordQueueFull
        expr: increase(dbcoord_rejected_total[5m]) > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            Calls for {{ $labels.scope }} locks in {{ $labels.database }} are refused
            because too many wait. See coord_blockers.

      - alert: DbcoordLockBudgetLow
        expr: dbcoord_lock_budget_used > 0.8 * dbcoord_lock_budget
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Over 80% of dbcoord.max_locks is in use. See coord_locks.

      - alert: DbcoordScopesFull
        expr: dbcoord_scopes_used >= dbcoord_scope_capacity
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: New scopes are counted as dbcoord.overflow. See coord_stats.

      # When a query fails, the exporter goes on serving its last values.
      - alert: DbcoordMetricsStale
        expr: |
          max by (job, instance) (sql_exporter_last_scrape_failed{job="dbcoord"}) == 1
            or up{job="dbcoord"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: No fresh dbcoord metrics from {{ $labels.instance }}.
