# Prometheus alert rules for respguard. They expect a scrape job named respguard.
groups:
  - name: respguard
    rules:
      - alert: RespguardDown
        expr: up{job="respguard"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"
          description: The proxy is down, or the scrape lacks its token.

      - alert: RespguardUpstreamDown
        expr: respguard_upstream_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis"
          description: Clients of this proxy are not being served. Its log gives the error.

      - alert: RespguardAuditLoss
        expr: increase(respguard_audit_lost_records_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is losing audit records"
          description: The audit log cannot be written. Check its disk.

      - alert: RespguardBlockedCommands
        expr: sum by (rule) (increase(respguard_verdicts_total{action="block", enforced="true"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The rule {{ $labels.rule }} is blocking commands"
          description: The dashboard names the client and gives the fix.

      - alert: RespguardTtlsNotAttached
        expr: increase(respguard_ttl_attachments_total{outcome="failed"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot attach TTLs"
          description: Keys under a TTL policy are left without expiry. The missing-ttl finding says why.

      - alert: RespguardWalksFailing
        expr: increase(respguard_walks_total{outcome="failed"}[10m]) > 3
        labels:
          severity: warning
        annotations:
          summary: "KEYS keeps failing on {{ $labels.instance }}"
          description: The SCAN walks that replace KEYS reach a limit. Move the app to SCAN, or raise the limit.

      - alert: RespguardConnectionsRefused
        expr: increase(respguard_connections_refused_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is turning clients away"
          description: A limit on clients or buffers was reached. The log names it.

      - alert: RespguardUpstreamErrors
        expr: rate(respguard_upstream_errors_total[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Connections from {{ $labels.instance }} to Redis keep breaking"
          description: Each one closes a client's connection. Check the network and the server's maxclients.

      - alert: RespguardReloadFailed
        expr: increase(respguard_reloads_total{outcome="failed"}[30m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refused a new configuration"
          description: The previous policy stays in force, but a restart would fail. Run respguard check.

      - alert: RespguardSlowReplies
        expr: histogram_quantile(0.99, rate(respguard_command_duration_seconds_bucket[5m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Replies through {{ $labels.instance }} are slow"
          description: One in a hundred takes over 100 ms. Look for slow-command and big-reply findings.
