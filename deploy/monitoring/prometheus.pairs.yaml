global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: rowbank
    static_configs:
      - targets: ["one-a:9400", "one-b:9400", "two-a:9400", "two-b:9400"]
