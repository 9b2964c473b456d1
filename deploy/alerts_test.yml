# promtool test rules deploy/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: only an open, unpaused window with nothing draining is a stall
    interval: 1m
    input_series:
      - {series: 'hindsight_gate_queue_depth{instance="stalled"}', values: 5x300}
      - {series: 'hindsight_gate_in_window{instance="stalled"}', values: 1x300}
      - {series: 'hindsight_gate_paused{instance="stalled"}', values: 0x300}
      - {series: 'hindsight_gate_last_drain_timestamp_seconds{instance="stalled"}', values: 0x300}
      - {series: 'hindsight_gate_queue_depth{instance="by-day"}', values: 5x300}
      - {series: 'hindsight_gate_in_window{instance="by-day"}', values: 0x300}
      - {series: 'hindsight_gate_paused{instance="by-day"}', values: 0x300}
      - {series: 'hindsight_gate_last_drain_timestamp_seconds{instance="by-day"}', values: 0x300}
      - {series: 'hindsight_gate_queue_depth{instance="working"}', values: 5x300}
      - {series: 'hindsight_gate_in_window{instance="working"}', values: 1x300}
      - {series: 'hindsight_gate_paused{instance="working"}', values: 0x300}
      - {series: 'hindsight_gate_last_drain_timestamp_seconds{instance="working"}', values: 0+60x300}
    alert_rule_test:
      - {eval_time: 2h, alertname: HsgateDrainStalled}
      - eval_time: 4h
        alertname: HsgateDrainStalled
        exp_alerts:
          - exp_labels: {instance: stalled, severity: warning}
            exp_annotations:
              summary: A window has been open for two hours and nothing is draining. `hsgate status` says why.

  - name: a missed window, until its writes have gone
    interval: 1m
    input_series:
      - {series: hindsight_gate_window_missed, values: 1x20 0x20}
    alert_rule_test:
      - {eval_time: 30m, alertname: HsgateWindowMissed}
      - eval_time: 10m
        alertname: HsgateWindowMissed
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The gate was stopped or asleep for its last window, and writes are waiting. Move the window, or flush.

  - name: a loop that stops ticking
    interval: 1m
    input_series:
      - {series: hindsight_gate_last_tick_timestamp_seconds, values: 0+60x20 1200x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: HsgateDrainNotTicking}
      - eval_time: 35m
        alertname: HsgateDrainNotTicking
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The drain's loop has stopped. Restart hsgate.

  - name: a backlog that empties each night is not growing
    interval: 1h
    input_series:
      - {series: 'hindsight_gate_queue_depth{instance="empties"}', values: 0+10x23 0+20x23 0+30x23}
      - {series: 'hindsight_gate_queue_depth{instance="grows"}', values: 0+10x23 50+10x23 100+10x23}
    alert_rule_test:
      - eval_time: 60h
        alertname: HsgateBacklogGrowing
        exp_alerts:
          - exp_labels: {instance: grows, severity: warning}
            exp_annotations:
              summary: The windows no longer empty the queue. Make them longer, or flush.

  - name: set-aside writes and a nearly full queue
    interval: 1m
    input_series:
      - {series: hindsight_gate_queue_dead, values: 0x10 1x10}
      - {series: hindsight_gate_queue_bytes, values: 79x10 81x10}
      - {series: hindsight_gate_queue_limit_bytes, values: 100x21}
    alert_rule_test:
      - {eval_time: 10m, alertname: HsgateWritesSetAside}
      - {eval_time: 10m, alertname: HsgateQueueNearlyFull}
      - eval_time: 20m
        alertname: HsgateWritesSetAside
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some writes could not be delivered. See `hsgate list --set-aside`.
      - eval_time: 20m
        alertname: HsgateQueueNearlyFull
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The queue is over 80% of its limit, at which retains are refused.

  - name: work that stays stuck
    interval: 1m
    input_series:
      - {series: hindsight_gate_stuck, values: 1x60}
    alert_rule_test:
      - {eval_time: 10m, alertname: HsgateWorkStuck}
      - eval_time: 40m
        alertname: HsgateWorkStuck
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Work is stuck in Hindsight. `hsgate status` names it, and says what to do.
