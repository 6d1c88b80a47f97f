# Merge this into your own Prometheus configuration.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: dbcoord
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9237"]

    # The exporter serves
    #   sql_dbcoord_stats{col="holding", datname="app", scope="account", ...}
    # and these rules make of it what coord_metrics() returns:
    #   dbcoord_holding{database="app", scope="account"}
    metric_relabel_configs:
      - action: keep
        source_labels: [sql_job]
        regex: dbcoord.*
      - source_labels: [__name__, datname]
        regex: (?s)sql_dbcoord_[a-z_]+;(.*)
        target_label: database
      - source_labels: [col]
        regex: (.+)
        target_label: __name__
        replacement: dbcoord_$1
      - action: labeldrop
        regex: col|datname|driver|host|sql_job|user
