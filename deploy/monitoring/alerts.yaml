# Prometheus' alert rules. Those that name the job "rowbank" need yours, if it has another name.
groups:
  - name: rowbank
    rules:
      - alert: RowbankServerDown
        expr: up{job="rowbank"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Unless it has a peer, trainers wait."

      - alert: RowbankServerNotServing
        expr: rowbank_serving == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has been starting, recovering or stuck for 15 minutes."

      - alert: RowbankServerRestartsOften
        expr: changes(process_start_time_seconds{job="rowbank"}[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} restarted {{ $value }} times in an hour."

      # A counter first appears with its first error, in which `increase` alone would see no rise.
      - alert: RowbankStorageErrors
        expr: |
          sum without (method, error) (
            increase(rowbank_call_errors_total{error="StorageError"}[10m]) > 0
            or (
              rowbank_call_errors_total{error="StorageError"}
              unless rowbank_call_errors_total offset 10m
            )
          )
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses calls, since its disk is full or damaged."

      - alert: RowbankMirrorBehind
        expr: max by (rowbank_namespace, table) (rowbank_mirror_lag_seconds) > 900
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The mirror of {{ $labels.table }} has had no round for over 15 minutes."

      # Two servers that are down export nothing, so a pair is remembered for an hour.
      - alert: RowbankPairHasNoPrimary
        expr: |
          group by (pair) (last_over_time(rowbank_pair_primary[1h]))
          unless on (pair) rowbank_pair_primary == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pair {{ $labels.pair }} has no primary, so trainers wait."

      - alert: RowbankPairHasNoStandby
        expr: max by (pair) (rowbank_pair_in_sync and rowbank_pair_primary == 1) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Pair {{ $labels.pair }} has no standby in sync, so its rows are on one disk."

      - alert: RowbankEtcdOutOfReach
        expr: min by (pair) (rowbank_pair_arbiter_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Pair {{ $labels.pair }} cannot read its record in etcd, so a failover would wait."

      # Changes less falls are promotions. The generation also rises as a standby leaves or joins.
      - alert: RowbankPairFailsOverOften
        expr: sum by (pair) (changes(rowbank_pair_primary[1h]) - resets(rowbank_pair_primary[1h])) > 3
        labels: {severity: warning}
        annotations:
          summary: "Pair {{ $labels.pair }} had a new primary {{ $value }} times in an hour."
