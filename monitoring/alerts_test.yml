# promtool test rules alerts_test.yml
rule_files: [alerts.yml]

tests:
  - name: old holds, of which those of a guard and of a job may be older
    interval: 1m
    input_series:
      - series: dbcoord_oldest_hold_seconds{database="app", scope="account"}
        values: 0+60x20
      - series: dbcoord_oldest_hold_seconds{database="app", scope="report"}
        values: 290x20
      - series: dbcoord_oldest_hold_seconds{database="app", scope="dbcoord.migrate"}
        values: 0+60x20
      - series: dbcoord_oldest_hold_seconds{database="app", scope="dbcoord.lane"}
        values: 0+60x20
    alert_rule_test:
      - {eval_time: 5m, alertname: DbcoordStuckHolder}
      - {eval_time: 15m, alertname: DbcoordGuardHeldLong}
      - eval_time: 10m
        alertname: DbcoordStuckHolder
        exp_alerts:
          - exp_labels: {severity: warning, database: app, scope: account}
            exp_annotations:
              summary: A lock of scope account in app has been held for 10m 0s. See coord_locks.
      - eval_time: 18m
        alertname: DbcoordGuardHeldLong
        exp_alerts:
          - exp_labels: {severity: warning, database: app, scope: dbcoord.migrate}
            exp_annotations:
              summary: A migration guard in app has been held for 18m 0s. See coord_locks.

  - name: timeouts of 10%, of 1%, and no calls at all
    interval: 1m
    input_series:
      - series: dbcoord_timeouts_total{database="app", scope="account"}
        values: 0+10x20
      - series: dbcoord_acquired_total{database="app", scope="account"}
        values: 0+90x20
      - series: dbcoord_timeouts_total{database="app", scope="report"}
        values: 0+1x20
      - series: dbcoord_acquired_total{database="app", scope="report"}
        values: 0+99x20
      - series: dbcoord_timeouts_total{database="app", scope="idle"}
        values: 7x20
      - series: dbcoord_acquired_total{database="app", scope="idle"}
        values: 0x20
    alert_rule_test:
      - {eval_time: 3m, alertname: DbcoordTimeoutRate}
      - eval_time: 15m
        alertname: DbcoordTimeoutRate
        exp_alerts:
          - exp_labels: {severity: warning, database: app, scope: account}
            exp_annotations:
              summary: >-
                10% of account locks in app time out. See coord_blockers and coord_hot_locks.

  - name: a job that fails and is repaired, beside a pending one
    interval: 1m
    input_series:
      - {series: 'dbcoord_ddl_jobs{database="app", state="failed"}', values: 0x4 1x4 0x5}
      - {series: 'dbcoord_ddl_jobs{database="app", state="pending"}', values: 1x15}
    alert_rule_test:
      - {eval_time: 4m, alertname: DbcoordDdlJobFailed}
      - {eval_time: 11m, alertname: DbcoordDdlJobFailed}
      - eval_time: 8m
        alertname: DbcoordDdlJobFailed
        exp_alerts:
          - exp_labels: {severity: warning, database: app, state: failed}
            exp_annotations:
              summary: An index or constraint in app could not be finished. See coord_ddl_jobs.

  - name: a job that is paused and forgotten, and one that is resumed
    interval: 1m
    input_series:
      - {series: 'dbcoord_ddl_jobs{database="app", state="paused"}', values: 1x35}
      - {series: 'dbcoord_ddl_jobs{database="other", state="paused"}', values: 1x20 0x15}
    alert_rule_test:
      - {eval_time: 25m, alertname: DbcoordDdlJobPaused}
      - {eval_time: 35m, alertname: DbcoordDdlJobFailed}
      - eval_time: 35m
        alertname: DbcoordDdlJobPaused
        exp_alerts:
          - exp_labels: {severity: warning, database: app, state: paused}
            exp_annotations:
              summary: >-
                Work on an index or constraint in app is paused. Resume it with coord_ddl_finish.

  - name: a job that is stuck behind a transaction, and jobs that wait now and then
    interval: 1m
    input_series:
      - {series: 'dbcoord_blocked_ddl_jobs{database="app"}', values: 1x15}
      - {series: 'dbcoord_blocked_ddl_jobs{database="other"}', values: 1x6 0 2x8}
    alert_rule_test:
      - {eval_time: 9m, alertname: DbcoordDdlJobBlocked}
      - eval_time: 12m
        alertname: DbcoordDdlJobBlocked
        exp_alerts:
          - exp_labels: {severity: warning, database: app}
            exp_annotations:
              summary: >-
                An index or constraint in app waits for another transaction.
                See coord_ddl_jobs and coord_blockers.

  - name: an old job that keeps giving way, a young one, a failed one and a paused one
    interval: 1m
    input_series:
      - series: dbcoord_oldest_ddl_job_seconds{database="app", state="pending"}
        values: 3540 0 3660 0 3780 0 3900 0 4020
      - series: dbcoord_oldest_ddl_job_seconds{database="app", state="running"}
        values: 0 3600 0 3720 0 3840 0 3960 0
      - series: dbcoord_oldest_ddl_job_seconds{database="other", state="running"}
        values: 0+60x8
      - series: dbcoord_oldest_ddl_job_seconds{database="other", state="failed"}
        values: 9000+60x8
      - series: dbcoord_oldest_ddl_job_seconds{database="other", state="paused"}
        values: 9000+60x8
    alert_rule_test:
      - {eval_time: 6m, alertname: DbcoordDdlJobOverdue}
      - eval_time: 8m
        alertname: DbcoordDdlJobOverdue
        exp_alerts:
          - exp_labels: {severity: warning, database: app}
            exp_annotations:
              summary: >-
                An index or constraint in app has been unfinished for 1h 7m 0s.
                See coord_ddl_jobs.

  - name: a burst of rejections
    interval: 1m
    input_series:
      - series: dbcoord_rejected_total{database="app", scope="account"}
        values: 3x5 9x15
    alert_rule_test:
      - {eval_time: 5m, alertname: DbcoordQueueFull}
      - {eval_time: 15m, alertname: DbcoordQueueFull}
      - eval_time: 8m
        alertname: DbcoordQueueFull
        exp_alerts:
          - exp_labels: {severity: critical, database: app, scope: account}
            exp_annotations:
              summary: >-
                Calls for account locks in app are refused because too many wait.
                See coord_blockers.

  - name: capacity
    interval: 1m
    input_series:
      - {series: dbcoord_lock_budget, values: 1000x20}
      - {series: dbcoord_lock_budget_used, values: 700x10 900x10}
      - {series: dbcoord_scope_capacity, values: 1024x20}
      - {series: dbcoord_scopes_used, values: 1023x10 1024x10}
    alert_rule_test:
      - {eval_time: 10m, alertname: DbcoordLockBudgetLow}
      - {eval_time: 10m, alertname: DbcoordScopesFull}
      - eval_time: 20m
        alertname: DbcoordLockBudgetLow
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over 80% of dbcoord.max_locks is in use. See coord_locks.
      - eval_time: 20m
        alertname: DbcoordScopesFull
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: New scopes are counted as dbcoord.overflow. See coord_stats.

  - name: a failing query, a dead exporter and a healthy one
    interval: 1m
    input_series:
      - series: sql_exporter_last_scrape_failed{job="dbcoord", instance="a", query="dbcoord_stats"}
        values: 1x10
      - {series: 'up{job="dbcoord", instance="b"}', values: 0x10}
      - {series: 'up{job="dbcoord", instance="c"}', values: 1x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: DbcoordMetricsStale
        exp_alerts:
          - exp_labels: {severity: warning, job: dbcoord, instance: a}
            exp_annotations: {summary: No fresh dbcoord metrics from a.}
          - exp_labels: {severity: warning, job: dbcoord, instance: b}
            exp_annotations: {summary: No fresh dbcoord metrics from b.}
