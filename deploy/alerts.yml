groups:
  - name: hsgate
    rules:
      - alert: HsgateUnhealthy
        # Memories are late, the backlog will not clear, people's requests fail, or anything else that status names.
        expr: hindsight_gate_healthy == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: hsgate is not healthy. `hsgate status` says why, and what to do.

      - alert: HsgateDrainNotTicking
        expr: time() - hindsight_gate_last_tick_timestamp_seconds > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The drain's loop has stopped. Restart hsgate.

      - alert: HsgateQueueNearlyFull
        expr: hindsight_gate_queue_bytes / hindsight_gate_queue_limit_bytes > 0.8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The queue is over 80% of its limit, at which retains are refused.
