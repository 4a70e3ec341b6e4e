# Alerting rules for Prometheus. Name this file under rule_files, and scrape each mount's --metrics address.
groups:
  - name: stoker
    rules:
      - alert: StokerJobsWaiting
        expr: rate(stoker_stall_seconds_total[5m]) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Jobs on {{ $labels.instance }} wait for {{ $labels.mountpoint }} {{ $value | humanizePercentage }} of the time.
          description: The share is slow or away, or the data does not fit the cache. See `stoker top`.

      - alert: StokerOldBacklog
        expr: stoker_oldest_dirty_seconds > 600
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: A write to {{ $labels.mountpoint }} on {{ $labels.instance }} has not reached the share for {{ $value | humanizeDuration }}.
          description: It exists only on that node's disk. `stoker status` names the error.

      - alert: StokerDiskFailing
        expr: increase(stoker_damaged_bytes_total[1h]) > 0 or stoker_failed_disks > 0
        labels:
          severity: warning
        annotations:
          summary: A cache disk of {{ $labels.mountpoint }} on {{ $labels.instance }} fails, or gives back other bytes than it took.
          description: Reads stay right, but come from the share. `stoker status` names the error.

      - alert: StokerRestarting
        expr: increase(stoker_restarts_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: The process that serves {{ $labels.mountpoint }} on {{ $labels.instance }} has died and been replaced.
          description: Its log says how it died.
