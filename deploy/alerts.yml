groups:
  - name: hsgate
    rules:
      - alert: HsgateDrainStalled
        # Two hours is twice the default deadline of one operation.
        expr: |
          hindsight_gate_queue_depth > 0
          and hindsight_gate_in_window == 1
          and hindsight_gate_paused == 0
          and time() - hindsight_gate_last_drain_timestamp_seconds > 3600
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: A window has been open for two hours and nothing is draining. `hsgate status` says why.

      - alert: HsgateDrainNotTicking
        expr: time() - hindsight_gate_last_tick_timestamp_seconds > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The drain's loop has stopped. Restart hsgate.

      - alert: HsgateBacklogGrowing
        # The backlog swells every day. It is a problem when its low point rises from one day to the next.
        expr: |
          min_over_time(hindsight_gate_queue_depth[1d]) > min_over_time(hindsight_gate_queue_depth[1d] offset 1d)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The windows no longer empty the queue. Make them longer, or flush.

      - alert: HsgateWindowMissed
        expr: hindsight_gate_window_missed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gate was stopped or asleep for its last window, and writes are waiting. Move the window, or flush.

      - alert: HsgateWritesSetAside
        expr: hindsight_gate_queue_dead > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some writes could not be delivered. See `hsgate list --set-aside`.

      - alert: HsgateQueueNearlyFull
        expr: hindsight_gate_queue_bytes / hindsight_gate_queue_limit_bytes > 0.8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The queue is over 80% of its limit, at which retains are refused.

      - alert: HsgateWorkStuck
        expr: hindsight_gate_stuck > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Work is stuck in Hindsight. `hsgate status` names it, and says what to do.
