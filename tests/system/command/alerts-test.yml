# SPDX-License-Identifier: GPL-2.0-or-later
# For `promtool test rules`. Each case lists all that fires, so a false alarm fails it too.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: each fault has its alert
    interval: 1m
    input_series:
      - {series: 'specvm_libvirt_up', values: 0x30}
      - {series: 'specvm_up{domain="a"}', values: 0x30}
      - {series: 'specvm_supervised{domain="b"}', values: 0x30}
      - {series: 'specvm_waiting{domain="c", reason="journal-full"}', values: 1x30}
      - {series: 'specvm_source_wait_seconds{domain="d", source="replica"}', values: 6+60x30}
      - {series: 'specvm_mounts_stalled{domain="e"}', values: 1x30}
      - {series: 'specvm_write_through{domain="f", reason="frozen"}', values: 1x30}
      - {series: 'specvm_points_lost{domain="g"}', values: 2x30}
      - {series: 'specvm_points_lost{domain="h"}', values: 0x30}
      - {series: 'specvm_points_readable{domain="i"}', values: 0x30}
      - {series: 'specvm_points_bytes{domain="j"}', values: 95x30}
      - {series: 'specvm_points_limit_bytes{domain="j"}', values: 100x30}
      - {series: 'specvm_points_schedule_failing{domain="k"}', values: 1x30}
      - {series: 'specvm_points_newest_age_seconds{domain="l"}', values: 0+60x30}
      - {series: 'specvm_points_interval_seconds{domain="l"}', values: 60x30}
      - {series: 'specvm_renewal_failing{domain="m"}', values: 1x30}
      - {series: 'specvm_exposed_reason{domain="n", reason="waiting"}', values: 1x30}
      - {series: 'specvm_lag_seconds{domain="o"}', values: 0+60x30}
      - {series: 'specvm_lag_seconds{domain="p"}', values: 2x30}
    promql_expr_test:
      - expr: &firing count by (alertname, domain) (ALERTS{alertstate="firing"})
        eval_time: 0m
        exp_samples: []
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {labels: '{alertname="SpecvmLibvirtDown"}', value: 1}
          - {labels: '{alertname="SpecvmNoAnswer", domain="a"}', value: 1}
          - {labels: '{alertname="SpecvmUnsupervised", domain="b"}', value: 1}
          - {labels: '{alertname="SpecvmGuestWaits", domain="c"}', value: 1}
          - {labels: '{alertname="SpecvmOutputHeld", domain="d"}', value: 1}
          - {labels: '{alertname="SpecvmMountsStalled", domain="e"}', value: 1}
          - {labels: '{alertname="SpecvmWritesThrough", domain="f"}', value: 1}
          - {labels: '{alertname="SpecvmPointsLost", domain="g"}', value: 1}
          - {labels: '{alertname="SpecvmPointsLost", domain="i"}', value: 1}
          - {labels: '{alertname="SpecvmPointsFull", domain="j"}', value: 1}
          - {labels: '{alertname="SpecvmPointsLate", domain="k"}', value: 1}
          - {labels: '{alertname="SpecvmPointsLate", domain="l"}', value: 1}
          - {labels: '{alertname="SpecvmRenewalFailing", domain="m"}', value: 1}
          - {labels: '{alertname="SpecvmWaitsForPeer", domain="n"}', value: 1}
          - {labels: '{alertname="SpecvmStandbyBehind", domain="o"}', value: 1}

  - name: ordinary work and a short reboot of the standby's host raise none
    interval: 1m
    input_series:
      - {series: 'specvm_up{domain="a"}', values: 1x30}
      - {series: 'specvm_source_wait_seconds{domain="a", source="explicit"}', values: 0+60x30}
      - {series: 'specvm_waiting{domain="a", reason="replica-behind"}', values: 1x30}
      - {series: 'specvm_write_through{domain="a", reason="paused"}', values: 1x30}
      - {series: 'specvm_points_bytes{domain="a"}', values: 50x30}
      - {series: 'specvm_points_limit_bytes{domain="a"}', values: 100x30}
      - {series: 'specvm_points_newest_age_seconds{domain="a"}', values: 0+60x30}
      - {series: 'specvm_failovers_total{domain="a"}', values: 3x30}
      - {series: 'specvm_switchovers_total{domain="a"}', values: 0x15 1x15}
      - {series: 'specvm_exposed{domain="a"}', values: 0x15 1x7 0x7}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 30m
        exp_samples: []

  - name: an exposure whose reason keeps changing, and one that is shut off
    interval: 1m
    input_series:
      - {series: 'specvm_exposed{domain="a"}', values: 1x12}
      - {series: 'specvm_exposed_reason{domain="a", reason="syncing"}', values: 1 0 1 0 1 0 1 0 1 0 1 0}
      - {series: 'specvm_exposed_reason{domain="a", reason="shut-off"}', values: 0x12}
      - {series: 'specvm_exposed{domain="b"}', values: 1x12}
      - {series: 'specvm_exposed_reason{domain="b", reason="shut-off"}', values: 1x12}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="SpecvmExposed", domain="a"}', value: 1}
          - {labels: '{alertname="SpecvmShutOff", domain="b"}', value: 1}

  - name: a failover is told once, though the dead host comes back and learns of it
    interval: 1m
    input_series:
      - {series: 'specvm_failovers_total{domain="a", instance="x"}', values: 0x19 stale _x19 0x4 1x20}
      - {series: 'specvm_failovers_total{domain="a", instance="y"}', values: 0x19 1x45}
      - {series: 'specvm_failovers_total{domain="new"}', values: 0 0 1x60}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="SpecvmFailedOver", domain="new"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SpecvmFailedOver", domain="a"}', value: 1}
      - expr: *firing
        eval_time: 47m
        exp_samples: []
