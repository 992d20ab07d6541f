# SPDX-License-Identifier: GPL-2.0-or-later
# Alerts on the series of `specvm metrics`. Name this file under rule_files in prometheus.yml.
groups:
  - name: specvm
    rules:
      # While one of these two fires, the other series are absent and their alerts silent.
      - alert: SpecvmLibvirtDown
        expr: specvm_libvirt_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "libvirt on {{ $labels.instance }} does not answer, so nothing fails over there."
      - alert: SpecvmNoAnswer
        expr: specvm_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The monitor of {{ $labels.domain }} does not answer."

      # The reason is left out here, because it changes with each attempt to protect the VM.
      - alert: SpecvmExposed
        expr: >-
          specvm_exposed == 1
          unless ignoring (reason) specvm_exposed_reason{reason="shut-off"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.domain }} should be protected, and is not. See 'specvm status'."
      - alert: SpecvmShutOff
        expr: specvm_exposed_reason{reason="shut-off"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.domain }} should be protected, and is shut off on {{ $labels.instance }}."
      - alert: SpecvmWaitsForPeer
        expr: specvm_exposed_reason{reason=~"waiting|primary-lost"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.domain }} has lost its other side, and waits for a decision."
      - alert: SpecvmRenewalFailing
        expr: specvm_renewal_failing == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The supervisor cannot protect {{ $labels.domain }} again. 'specvm status' says why."
      # Both hosts export the VM's one count, and the former primary learns of it later.
      - alert: SpecvmFailedOver
        expr: >-
          max by (domain) (specvm_failovers_total)
          > min_over_time((max by (domain) (max_over_time(specvm_failovers_total[1h])))[15m:1m])
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.domain }} has failed over."
      - alert: SpecvmStandbyBehind
        expr: specvm_lag_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The far standby of {{ $labels.domain }} is more than a minute behind."
      - alert: SpecvmUnsupervised
        expr: specvm_supervised == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.domain }} has no working supervisor on {{ $labels.instance }}."

      - alert: SpecvmGuestWaits
        expr: specvm_waiting{reason!~"replica-behind|verifier-behind"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The vCPUs of {{ $labels.domain }} stand still: {{ $labels.reason }}."
      - alert: SpecvmOutputHeld
        expr: specvm_source_wait_seconds{source!="explicit"} > 5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The output of {{ $labels.domain }} waits for its {{ $labels.source }}."
      - alert: SpecvmMountsStalled
        expr: specvm_mounts_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.domain }} has xsync mounts, and their agent does not work."
      - alert: SpecvmWritesThrough
        expr: specvm_write_through{reason=~"journal-missing|frozen"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.domain }} writes through to its images: {{ $labels.reason }}."

      - alert: SpecvmPointsLost
        expr: specvm_points_lost > 0 or specvm_points_readable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.domain }} has restore points that cannot be used. See 'specvm history'."
      - alert: SpecvmPointsFull
        expr: specvm_points_bytes > 0.9 * specvm_points_limit_bytes
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The restore points of {{ $labels.domain }} are near their limit."
      - alert: SpecvmPointsLate
        expr: >-
          specvm_points_schedule_failing == 1
          or specvm_points_newest_age_seconds > 3 * specvm_points_interval_seconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.domain }} misses its periodic restore points. See 'specvm history'."
