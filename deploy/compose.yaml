# Two CPU shards, at 127.0.0.1:7400 and 127.0.0.1:7401. docs/deployment.md explains the rest.
name: rowbank

x-build: &build
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}

x-shard: &shard
  <<: *build
  command: [rowbank-server]
  environment: &environment
    ROWBANK_DEVICE: cpu
    ROWBANK_HOT_MEMORY: ${ROWBANK_HOT_MEMORY:-1GiB}
    ROWBANK_DURABILITY: ${ROWBANK_DURABILITY:-log}
    ROWBANK_HOST_LABEL: compose  # The containers have different names, but share a machine.
    ROWBANK_METRICS: 0.0.0.0:9400
    # Only this machine and the project's own containers can connect. Set a token, which is then
    # required, before publishing a port any wider. Set one on Docker before 28 as well: there,
    # other machines on the same network segment can reach ports that are published on loopback.
    ROWBANK_INSECURE: "true"
    ROWBANK_TOKEN: ${ROWBANK_TOKEN:-}
    ROWBANK_READ_TOKEN: ${ROWBANK_READ_TOKEN:-}
  healthcheck:
    test: [CMD, python, -m, rowbank_server.probe]
    interval: 10s
    timeout: 10s
    retries: 6
    start_period: 30m  # The first start compiles kernels; one after a crash replays the log.
  init: true  # Passes on a signal that comes while Python is still starting.
  restart: unless-stopped
  stop_grace_period: 5m  # A stopping shard writes its memory tiers to disk.
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  shard-0:
    <<: *shard
    # A shard tells clients its stream port, so that must be published under the same number.
    environment: {<<: *environment, ROWBANK_STREAM_PORT: "7500"}
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:7500:7500"]
    volumes: ["shard-0:/var/lib/rowbank"]

  shard-1:
    <<: *shard
    environment: {<<: *environment, ROWBANK_STREAM_PORT: "7501"}
    ports: ["127.0.0.1:7401:7400", "127.0.0.1:7501:7501"]
    volumes: ["shard-1:/var/lib/rowbank"]

  # For `rowbank reshard` to add.
  shard-2:
    <<: *shard
    profiles: [scale]
    environment: {<<: *environment, ROWBANK_STREAM_PORT: "7502"}
    ports: ["127.0.0.1:7402:7400", "127.0.0.1:7502:7502"]
    volumes: ["shard-2:/var/lib/rowbank"]

  # A shard for readers, at 127.0.0.1:7420, and the mirror that keeps it up to date.
  serving:
    <<: *shard
    profiles: [serving]
    environment: {<<: *environment, ROWBANK_STREAM_PORT: "7520"}
    ports: ["127.0.0.1:7420:7400", "127.0.0.1:7520:7520"]
    volumes: ["serving:/var/lib/rowbank"]

  mirror:
    <<: *build
    profiles: [serving]
    command:
      - rowbank
      - mirror
      - --shards=shard-0:7400,shard-1:7400
      - --to=serving:7400
      - --namespace=${MIRROR_NAMESPACE:-default}
      - --every=${MIRROR_EVERY:-5s}
    environment:
      ROWBANK_TOKEN: ${ROWBANK_TOKEN:-}
    healthcheck:
      disable: true
    init: true
    restart: unless-stopped
    depends_on:
      serving: {condition: service_healthy}

  demo:
    <<: *build
    profiles: [demo]
    command: [rowbank, demo, --shards, "shard-0:7400,shard-1:7400"]
    environment:
      ROWBANK_TOKEN: ${ROWBANK_TOKEN:-}
    healthcheck:
      disable: true
    depends_on:
      shard-0: {condition: service_healthy}
      shard-1: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v2.53.0
    profiles: [monitoring]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.1.0
    profiles: [monitoring]
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anyone on this machine may look, and nobody can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/rowbank.json
    volumes:
      - ./monitoring/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./monitoring/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  shard-0:
  shard-1:
  shard-2:
  serving:
  prometheus:
