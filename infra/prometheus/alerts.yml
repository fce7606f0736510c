# The first four pass on the monitor's own alerts. Their thresholds are in the run's config, under [monitor].
groups:
  - name: swe-events
    rules:
      - alert: SweEventsEntropyFalling
        expr: swe_events_alert_active{kind="falling_entropy"} == 1
        labels: { severity: warning }
        annotations:
          summary: The entropy of {{ $labels.run }} is falling fast
          description: If the reward stalls too, fork from an earlier step with a lower learning rate.

      - alert: SweEventsMismatchRising
        expr: swe_events_alert_active{kind="rising_mismatch"} == 1
        labels: { severity: warning }
        annotations:
          summary: The engines and the trainer of {{ $labels.run }} drift apart
          description: swe-events replay RUN --explain kl_mismatch names the episodes and tokens behind it.

      - alert: SweEventsTrainerStalled
        expr: swe_events_alert_active{kind="stalled_trainer"} == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.run }} takes no steps"
          description: The monitor's page names the role that it waits for.

      - alert: SweEventsClusterLagging
        expr: swe_events_alert_active{kind="lagging_cluster"} == 1
        labels: { severity: warning }
        annotations:
          summary: A cluster of {{ $labels.run }} is behind
          description: swe_events_cluster_lag_versions says which. Read its controller's log.

      - alert: SweEventsDeadLetters
        expr: increase(swe_events_dead_letters_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.run }} has new dead letters"
          description: swe-events dead-letters list RUN says what is wrong with each.

      - alert: SweEventsMonitorBlind
        expr: up{job="swe-events"} == 0 or swe_events_monitor_current == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The monitor at {{ $labels.instance }} is down, or cannot read its run
          description: Until it can, the other alerts mean nothing. swe-events doctor CONFIG checks the broker and store.
