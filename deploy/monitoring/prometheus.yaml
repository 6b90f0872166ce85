global:
  scrape_interval: 5s

scrape_configs:
  - job_name: rowbank
    static_configs:
      - targets: ["shard-0:9400", "shard-1:9400"]
