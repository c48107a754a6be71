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
          summary: "{{ $labels.instance }} cannot reach Redis{{ with $labels.endpoint }} on {{ . }}{{ end }}"
          description: Clients of this proxy are not being served. Its log gives the error.

      - alert: RespguardAuditLoss
        expr: increase(respguard_audit_lost_records_total[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is losing audit records"
          description: The audit log cannot be written. Check its disk.

      - alert: RespguardBlockedCommands
        expr: sum by (job, dashboard, owner, service, rule) (increase(respguard_verdicts_total{action="block", enforced="true"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The rule {{ $labels.rule }} is blocking commands{{ with $labels.service }} from {{ . }}{{ end }}"
          description: The dashboard names the client and gives the fix.
          # The scrape target's `dashboard` label, or else the proxy on which the rule has acted most.
          dashboard: &findings >-
            {{ with $labels.dashboard }}{{ reReplaceAll "/$" "" . }}{{ else }}http://
            {{- range printf "topk(1, respguard_verdicts_total{job=%q, rule=%q, service=%q})" $labels.job $labels.rule $labels.service | query }}
            {{- .Labels.instance }}{{ end }}{{ end -}}
            /?rule={{ urlquery $labels.rule }}{{ with $labels.service }}&service={{ urlquery . }}{{ end }}

      - alert: RespguardWouldBlock
        expr: sum by (job, dashboard, owner, service, rule) (increase(respguard_verdicts_total{action="block", enforced="false"}[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: "The rule {{ $labels.rule }} would block commands{{ with $labels.service }} from {{ . }}{{ end }}"
          description: They will fail once the rule is enforced. The dashboard gives the fix, and an exception to paste.
          dashboard: *findings

      - alert: RespguardNewFinding
        expr: time() - max by (job, dashboard, owner, service, rule) (respguard_newest_finding_timestamp_seconds) < 3600
        for: 1m
        labels:
          severity: info
        annotations:
          summary: "The rule {{ $labels.rule }} has a new finding{{ with $labels.service }} for {{ . }}{{ end }}"
          description: The dashboard shows the command, the harm and the fix.
          dashboard: *findings

      - alert: RespguardFleetStoreDown
        expr: respguard_fleet_store_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot use the fleet's store"
          description: It keeps its last share of each budget, and the others do not see its findings. Its dashboard gives the error.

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
        expr: respguard_config_rejected == 1
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refused a new configuration"
          description: The previous policy stays in force, but a restart would fail. Run respguard check.

      - alert: RespguardRuleImpaired
        expr: max by (job, endpoint, feature, state) (respguard_impaired) == 1
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.feature }} is {{ $labels.state }}, because the server refuses its commands"
          description: The dashboard and respguard doctor say what to grant.

      - alert: RespguardPolicyDrift
        expr: count by (job, endpoint) (count by (job, endpoint, hash) (respguard_policy_info)) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The proxies of the job {{ $labels.job }} have different policies"
          description: A rollout is incomplete, or a proxy rejected an edit. Each dashboard shows its hash.

      - alert: RespguardUndoStoreFilling
        expr: respguard_undo_bytes > 0.9 * (respguard_undo_max_bytes > 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The undo store of {{ $labels.instance }} is nearly full"
          description: Once it is full, protected deletes are refused and other writes get no copy. Raise its max_size.

      - alert: RespguardLogLinesDropped
        expr: increase(respguard_dropped_log_lines_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is dropping log lines"
          description: Whatever reads its stderr does not keep up. Clients are not affected.

      - alert: RespguardSlowReplies
        expr: histogram_quantile(0.99, rate(respguard_command_duration_seconds_bucket[5m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Replies through {{ $labels.instance }} are slow"
          description: One in a hundred takes over 100 ms. Look for slow-command and big-reply findings.
