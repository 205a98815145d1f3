# For `promtool test rules`. One sample a minute; `a+bxn` is a, a+b, ... and `axn` repeats a.
rule_files: [../../deploy/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy 40-minute Plan raises nothing, even on the only worker with others waiting
    interval: 1m
    input_series:
      - {series: 'midplan_runs_in_progress{instance="a"}', values: 0x69 1x40 0x20}
      - {series: 'midplan_runs_queued{instance="a"}', values: 0x69 2x40 0x20}
      - {series: 'midplan_longest_disconnected_call_seconds{instance="a"}', values: 0x131}
      - series: workqueue_longest_running_processor_seconds{instance="a",controller="terraform"}
        values: 0x69 0+60x40 0x20
      - series: controller_runtime_active_workers{instance="a",controller="terraform"}
        values: 0x69 1x40 0x20
      - series: controller_runtime_max_concurrent_reconciles{instance="a",controller="terraform"}
        values: 1x131
      - series: workqueue_depth{instance="a",controller="terraform",priority="0"}
        values: 0x69 2x40 0x20
      - series: controller_runtime_reconcile_total{instance="a",controller="terraform",result="success"}
        values: 0+1x69 69x40 70+1x20
      - {series: 'leader_election_master_status{instance="a",name="midplan"}', values: 1x131}
    promql_expr_test:
      - {expr: &ever 'group by (alertname) (count_over_time(ALERTS{alertstate="firing"}[1d]))', eval_time: 130m}

  - name: a runner that dies at minute 10 under the incident policy pages by minute 14
    interval: 1m
    input_series:
      - {series: 'midplan_runs_in_progress{instance="a"}', values: 1x30}
      - {series: 'midplan_longest_disconnected_call_seconds{instance="a"}', values: 0x9 0+60x9 0x10}
    alert_rule_test:
      - alertname: MidplanCallWedged
        eval_time: 14m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: A call has waited 4m 0s for a runner that is not there
              runbook: docs/runbook.md#a-wedged-worker
      - {alertname: MidplanCallWedged, eval_time: 21m}

  - name: calls that are cut off and fail within their bound raise nothing, however many
    interval: 1m
    input_series:
      - {series: 'midplan_runs_in_progress{instance="a"}', values: 1x30}
      - {series: 'midplan_longest_disconnected_call_seconds{instance="a"}', values: 30x30}
    promql_expr_test:
      - {expr: *ever, eval_time: 30m}

  - name: a wedge on a channel that still looks ready pages once every deadline has passed
    interval: 1m
    input_series:
      - {series: 'midplan_runs_in_progress{instance="a"}', values: 1x310}
      - {series: 'midplan_longest_disconnected_call_seconds{instance="a"}', values: 0x310}
      - series: workqueue_longest_running_processor_seconds{instance="a",controller="terraform"}
        values: 0+60x310
    promql_expr_test:
      - {expr: *ever, eval_time: 290m}
      - expr: *ever
        eval_time: 303m
        exp_samples: [{labels: '{alertname="MidplanReconcileOverdue"}', value: 1}]

  - name: busy workers and a growing queue warn
    interval: 1m
    input_series:
      - &present {series: 'midplan_runs_in_progress{instance="a"}', values: 4x180}
      - &busy
        series: controller_runtime_active_workers{instance="a",controller="terraform"}
        values: 4x180
      - &four_workers
        series: controller_runtime_max_concurrent_reconciles{instance="a",controller="terraform"}
        values: 4x180
      - &growing
        series: workqueue_depth{instance="a",controller="terraform",name="terraform",priority="0"}
        values: 0+1x180
      - series: workqueue_depth{instance="a",controller="terraform",name="terraform",priority="-100"}
        values: 5x180
      - &finishing
        series: controller_runtime_reconcile_total{instance="a",controller="terraform",result="success"}
        values: 0+1x180
    alert_rule_test:
      - alertname: MidplanWorkersSaturated
        eval_time: 40m
        exp_alerts:
          - exp_labels: {instance: a, controller: terraform, severity: warning}
            exp_annotations:
              summary: Every worker is busy, and 45 objects are waiting
              runbook: docs/runbook.md#every-worker-is-busy

  - name: the warning stays when the queue holds every object and nothing finishes
    interval: 1m
    input_series:
      - *present
      - *busy
      - *four_workers
      - series: workqueue_depth{instance="a",controller="terraform",priority="0"}
        values: 0+1x30 30x150
      - series: controller_runtime_reconcile_total{instance="a",controller="terraform",result="success"}
        values: 7x180
    promql_expr_test:
      - expr: group by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 180m
        exp_samples: [{labels: '{alertname="MidplanWorkersSaturated"}', value: 1}]

  - name: busy workers that drain a backlog raise nothing
    interval: 1m
    input_series:
      - *present
      - *busy
      - *four_workers
      - *finishing
      - series: workqueue_depth{instance="a",controller="terraform",priority="-100"}
        values: 0x20 200-1x159
    promql_expr_test:
      - {expr: *ever, eval_time: 180m}

  - name: a growing queue with a worker to spare is not saturation
    interval: 1m
    input_series:
      - *present
      - *four_workers
      - *growing
      - *finishing
      - series: controller_runtime_active_workers{instance="a",controller="terraform"}
        values: 3x180
    promql_expr_test:
      - {expr: *ever, eval_time: 180m}

  - name: a handover raises nothing, and two standbys page
    interval: 1m
    input_series:
      - {series: 'midplan_runs_in_progress{instance="a"}', values: 0x30}
      - {series: 'midplan_runs_in_progress{instance="b"}', values: 0x30}
      - {series: 'leader_election_master_status{instance="a",name="midplan"}', values: 1x4 0x25}
      - {series: 'leader_election_master_status{instance="b",name="midplan"}', values: 0x5 1x13 0x10}
    promql_expr_test:
      - {expr: *ever, eval_time: 19m}
    alert_rule_test:
      - alertname: MidplanNoLeader
        eval_time: 24m
        exp_alerts:
          - exp_labels: {name: midplan, severity: critical}
            exp_annotations:
              summary: No replica holds the Lease midplan, so nothing is reconciled
              runbook: docs/runbook.md#no-leader-or-no-metrics

  - name: another controller's troubles under the same metric names are not ours
    interval: 1m
    input_series:
      - *present
      - {series: 'leader_election_master_status{instance="other",name="other"}', values: 0x60}
      - series: workqueue_longest_running_processor_seconds{instance="other",controller="terraform"}
        values: 86400x60
      - series: workqueue_depth{instance="other",controller="terraform"}
        values: 0+1x60
      - series: controller_runtime_active_workers{instance="other",controller="terraform"}
        values: 4x60
      - series: controller_runtime_max_concurrent_reconciles{instance="other",controller="terraform"}
        values: 4x60
    promql_expr_test:
      - {expr: *ever, eval_time: 60m}

  - name: a controller that is no longer scraped pages
    interval: 1m
    input_series:
      - {series: 'midplan_runs_in_progress{instance="a"}', values: 0x9 stale}
    promql_expr_test:
      - {expr: *ever, eval_time: 14m}
      - expr: *ever
        eval_time: 16m
        exp_samples: [{labels: '{alertname="MidplanAbsent"}', value: 1}]

  - name: runs that have waited for a slot for over an hour warn
    interval: 1m
    input_series:
      - {series: 'midplan_runs_queued{instance="a"}', values: 3x100}
    alert_rule_test:
      - {alertname: MidplanRunsQueued, eval_time: 70m}
      - alertname: MidplanRunsQueued
        eval_time: 85m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: Every slot is in use, and 3 runs are waiting
              runbook: docs/runbook.md#every-worker-is-busy
