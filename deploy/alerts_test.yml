# promtool test rules deploy/alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a problem that lasts, until it is mended
    interval: 1m
    input_series:
      - {series: hindsight_gate_healthy, values: 0x60 1x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: HsgateUnhealthy}
      - {eval_time: 70m, alertname: HsgateUnhealthy}
      - eval_time: 40m
        alertname: HsgateUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: hsgate is not healthy. `hsgate status` says why, and what to do.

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

  - name: a nearly full queue
    interval: 1m
    input_series:
      - {series: hindsight_gate_queue_bytes, values: 79x10 81x10}
      - {series: hindsight_gate_queue_limit_bytes, values: 100x21}
    alert_rule_test:
      - {eval_time: 10m, alertname: HsgateQueueNearlyFull}
      - eval_time: 20m
        alertname: HsgateQueueNearlyFull
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The queue is over 80% of its limit, at which retains are refused.
