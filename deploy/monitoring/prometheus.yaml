global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: rowbank
    static_configs:
      - targets: ["shard-0:9400", "shard-1:9400"]
