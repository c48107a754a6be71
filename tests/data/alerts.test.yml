# Run by tests/promtool.rs. Each alert fires for the instance in trouble, and none for the calm one.
rule_files:
  - ../../config/alerts.yml

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="respguard", instance="calm"}', values: "1x15 0 1x4" }
      - { series: 'respguard_upstream_up{instance="calm"}', values: "1x19 0" }
      - { series: 'respguard_audit_lost_records_total{instance="calm"}', values: "7x20" }
      - { series: 'respguard_verdicts_total{rule="flush", action="block", enforced="false"}', values: "0+1x20" }
      - { series: 'respguard_verdicts_total{rule="keys", action="rewrite", enforced="true"}', values: "0+1x20" }
      - { series: 'respguard_ttl_attachments_total{instance="calm", outcome="ok"}', values: "0+9x20" }
      - { series: 'respguard_walks_total{instance="calm", outcome="failed"}', values: "0x18 1 1" }
      - { series: 'respguard_connections_refused_total{instance="calm"}', values: "3x20" }
      - { series: 'respguard_upstream_errors_total{instance="calm"}', values: "0+1x20" }
      - { series: 'respguard_reloads_total{instance="calm", outcome="ok"}', values: "0+1x20" }
      - { series: 'respguard_command_duration_seconds_bucket{instance="calm", le="0.065536"}', values: "0+999x20" }
      - { series: 'respguard_command_duration_seconds_bucket{instance="calm", le="0.262144"}', values: "0+1000x20" }
      - { series: 'respguard_command_duration_seconds_bucket{instance="calm", le="+Inf"}', values: "0+1000x20" }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[20m])
        eval_time: 20m
        exp_samples: []

  - interval: 1m
    input_series:
      - { series: 'up{job="respguard", instance="a"}', values: "1x15 0x4" }
      - { series: 'respguard_upstream_up{instance="a"}', values: "1x15 0x4" }
      - { series: 'respguard_audit_lost_records_total{instance="a"}', values: "0x18 1 1" }
      - { series: 'respguard_verdicts_total{rule="flush", action="block", enforced="true"}', values: "0x18 1 1" }
      - { series: 'respguard_ttl_attachments_total{instance="a", outcome="failed"}', values: "0x18 1 1" }
      - { series: 'respguard_walks_total{instance="a", outcome="failed"}', values: "0+1x20" }
      - { series: 'respguard_connections_refused_total{instance="a"}', values: "0x18 1 1" }
      - { series: 'respguard_upstream_errors_total{instance="a"}', values: "0+60x20" }
      - { series: 'respguard_reloads_total{instance="a", outcome="failed"}', values: "0x18 1 1" }
      - { series: 'respguard_command_duration_seconds_bucket{instance="a", le="0.065536"}', values: "0+900x20" }
      - { series: 'respguard_command_duration_seconds_bucket{instance="a", le="0.262144"}', values: "0+1000x20" }
      - { series: 'respguard_command_duration_seconds_bucket{instance="a", le="+Inf"}', values: "0+1000x20" }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="RespguardDown"}', value: 1 }
          - { labels: '{alertname="RespguardUpstreamDown"}', value: 1 }
          - { labels: '{alertname="RespguardAuditLoss"}', value: 1 }
          - { labels: '{alertname="RespguardBlockedCommands"}', value: 1 }
          - { labels: '{alertname="RespguardTtlsNotAttached"}', value: 1 }
          - { labels: '{alertname="RespguardWalksFailing"}', value: 1 }
          - { labels: '{alertname="RespguardConnectionsRefused"}', value: 1 }
          - { labels: '{alertname="RespguardUpstreamErrors"}', value: 1 }
          - { labels: '{alertname="RespguardReloadFailed"}', value: 1 }
          - { labels: '{alertname="RespguardSlowReplies"}', value: 1 }
    alert_rule_test:
      - alertname: RespguardBlockedCommands
        eval_time: 20m
        exp_alerts:
          - exp_labels: { severity: warning, rule: flush }
            exp_annotations:
              summary: The rule flush is blocking commands
              description: The dashboard names the client and gives the fix.
