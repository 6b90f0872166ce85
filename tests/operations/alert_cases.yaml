# For `promtool test rules`. Each series has a sample a minute, and each check lists every alert
# that fires then.
rule_files: [../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a server goes down, beside another job's
    interval: 1m
    input_series:
      - {series: 'up{job="rowbank", instance="a"}', values: 1 0 1 0x5}
      - {series: 'up{job="other", instance="b"}', values: 0x8}
    promql_expr_test:
      - {expr: &firing 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: *firing
        eval_time: 5m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankServerDown", alertstate="firing", severity="warning", job="rowbank", instance="a"}'

  - name: a recovery does not end
    interval: 1m
    input_series:
      - {series: 'rowbank_serving{instance="a"}', values: 0x20}
      - {series: 'rowbank_serving{instance="b"}', values: 0x10 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 14m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankServerNotServing", alertstate="firing", severity="warning", instance="a"}'

  - name: a server keeps restarting
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="rowbank", instance="a"}', values: 1 2 3 4 5}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: []}
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankServerRestartsOften", alertstate="firing", severity="warning", job="rowbank", instance="a"}'

  - name: a disk is full once, and again later
    interval: 1m
    input_series:
      - {series: 'rowbank_call_errors_total{instance="a", method="Stage", error="StorageError"}', values: _ _ 1x20 2x5}
      - {series: 'rowbank_call_errors_total{instance="a", method="Stage", error="Busy"}', values: 0+5x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankStorageErrors", alertstate="firing", severity="critical", instance="a"}'
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 24m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankStorageErrors", alertstate="firing", severity="critical", instance="a"}'

  - name: a mirror stops
    interval: 1m
    input_series:
      - {series: 'rowbank_mirror_lag_seconds{instance="a", rowbank_namespace="n", table="t"}', values: 0+60x30}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - expr: *firing
        eval_time: 21m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankMirrorBehind", alertstate="firing", severity="warning", rowbank_namespace="n", table="t"}'

  - name: one failover and a quick rejoin are no cause for alarm
    interval: 1m
    input_series:
      - {series: 'rowbank_pair_primary{pair="one", instance="a"}', values: 1 1 stale 0x10}
      - {series: 'rowbank_pair_primary{pair="one", instance="b"}', values: 0 0 0 1x10}
      - {series: 'rowbank_pair_in_sync{pair="one", instance="a"}', values: 1 1 stale 0 0 1x8}
      - {series: 'rowbank_pair_in_sync{pair="one", instance="b"}', values: 1 1 1 0 0 1x8}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 3m, exp_samples: []}
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 10m, exp_samples: []}

  - name: a primary is lost, and the other copy is out of date
    interval: 1m
    input_series:
      - {series: 'rowbank_pair_primary{pair="one", instance="a"}', values: 1 1 stale}
      - {series: 'rowbank_pair_primary{pair="one", instance="b"}', values: 0x10}
      - {series: 'rowbank_pair_in_sync{pair="one", instance="b"}', values: 0x10}
      - {series: 'rowbank_pair_primary{pair="two", instance="c"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankPairHasNoPrimary", alertstate="firing", severity="critical", pair="one"}'
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankPairHasNoPrimary", alertstate="firing", severity="critical", pair="one"}'

  - name: both servers are lost
    interval: 1m
    input_series:
      - {series: 'rowbank_pair_primary{pair="one", instance="a"}', values: 1 1 stale}
      - {series: 'rowbank_pair_primary{pair="one", instance="b"}', values: 0 0 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankPairHasNoPrimary", alertstate="firing", severity="critical", pair="one"}'
      - expr: *firing
        eval_time: 50m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankPairHasNoPrimary", alertstate="firing", severity="critical", pair="one"}'

  - name: a standby is dropped, though it believes that it is in sync
    interval: 1m
    input_series:
      - {series: 'rowbank_pair_primary{pair="one", instance="a"}', values: 1x10}
      - {series: 'rowbank_pair_primary{pair="one", instance="b"}', values: 0x10}
      - {series: 'rowbank_pair_in_sync{pair="one", instance="a"}', values: 1 0x9}
      - {series: 'rowbank_pair_in_sync{pair="one", instance="b"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankPairHasNoStandby", alertstate="firing", severity="warning", pair="one"}'

  - name: one server loses etcd
    interval: 1m
    input_series:
      - {series: 'rowbank_pair_arbiter_up{pair="one", instance="a"}', values: 1x10}
      - {series: 'rowbank_pair_arbiter_up{pair="one", instance="b"}', values: 1 0x3 1x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 3m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankEtcdOutOfReach", alertstate="firing", severity="warning", pair="one"}'
      - {expr: *firing, eval_time: 5m, exp_samples: []}

  - name: the roles go back and forth
    interval: 1m
    input_series:
      - {series: 'rowbank_pair_primary{pair="one", instance="a"}', values: 1 0 1 0 1x70}
      - {series: 'rowbank_pair_primary{pair="one", instance="b"}', values: 0 1 0 1 0x70}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: []}
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - value: 1
            labels: 'ALERTS{alertname="RowbankPairFailsOverOften", alertstate="firing", severity="warning", pair="one"}'
      - {expr: *firing, eval_time: 70m, exp_samples: []}
