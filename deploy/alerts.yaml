# Prometheus rules for midplan-controller. docs/runbook.md says what to do about each alert.
#
# Other controllers export the runtime's metrics under the same names. Only midplan exports
# midplan_runs_in_progress, so joining on it picks out our pods whatever the scrape job is called.
groups:
  - name: midplan
    rules:
      # A call's age cannot tell a wedge from a slow Plan, but its channel can. The hardened
      # policy gives up on a silent runner in 30 s.
      - alert: MidplanCallWedged
        expr: midplan_longest_disconnected_call_seconds > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A call has waited {{ $value | humanizeDuration }} for a runner that is not there
          runbook: docs/runbook.md#a-wedged-worker

      # For wedges that the channel does not show. The hardened policy's deadlines add up to
      # 4 h 22 min, counting Plan twice. Raise this if you raise them.
      - alert: MidplanReconcileOverdue
        expr: |
          workqueue_longest_running_processor_seconds{controller="terraform"} > 5 * 3600
          and on (job, instance) midplan_runs_in_progress
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A reconcile has run for {{ $value | humanizeDuration }}, past every deadline
          runbook: docs/runbook.md#a-wedged-worker

      - record: midplan:workqueue_depth:sum
        expr: |
          sum without (name, priority) (workqueue_depth{controller="terraform"})
          and on (job, instance) midplan_runs_in_progress

      # A queue stops growing once it holds every object, so one that does not move counts too.
      - alert: MidplanWorkersSaturated
        expr: |
          (
            midplan:workqueue_depth:sum > midplan:workqueue_depth:sum offset 15m
            or
            midplan:workqueue_depth:sum > 0
            and sum without (result) (increase(controller_runtime_reconcile_total[1h])) == 0
          )
          and controller_runtime_active_workers >= controller_runtime_max_concurrent_reconciles
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Every worker is busy, and {{ $value }} objects are waiting
          runbook: docs/runbook.md#every-worker-is-busy

      - alert: MidplanRunsQueued
        expr: |
          midplan_runs_queued > midplan_runs_queued offset 15m
          or
          midplan_runs_queued and min_over_time(midplan_runs_queued[1h]) > 0 and midplan_runs_queued offset 1h
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: Every slot is in use, and {{ $value }} runs are waiting
          runbook: docs/runbook.md#every-worker-is-busy

      - alert: MidplanNoLeader
        expr: |
          max by (job, name) (
            leader_election_master_status and on (job, instance) midplan_runs_in_progress
          ) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No replica holds the Lease {{ $labels.name }}, so nothing is reconciled
          runbook: docs/runbook.md#no-leader-or-no-metrics

      - alert: MidplanAbsent
        expr: absent(midplan_runs_in_progress)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No midplan controller is being scraped, so no other alert can fire
          runbook: docs/runbook.md#no-leader-or-no-metrics
