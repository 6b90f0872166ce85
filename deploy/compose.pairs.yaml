# Two CPU shards with a standby each, and the etcd that decides their roles (docs/standby.md).
#   ETCD_IMAGE=... docker compose -f deploy/compose.pairs.yaml up --detach --wait
#   export ROWBANK_SHARDS=127.0.0.1:7430+127.0.0.1:7431,127.0.0.1:7432+127.0.0.1:7433
name: rowbank-pairs

x-environment: &environment
  ROWBANK_DEVICE: cpu
  ROWBANK_HOT_MEMORY: ${ROWBANK_HOT_MEMORY:-1GiB}
  ROWBANK_DURABILITY: ${ROWBANK_DURABILITY:-log}
  ROWBANK_HOST_LABEL: compose
  ROWBANK_METRICS: 0.0.0.0:9400
  ROWBANK_ARBITER: etcd://etcd:2379
  # As in compose.yaml: set a token before publishing a port any wider, and on Docker before 28.
  ROWBANK_INSECURE: "true"
  ROWBANK_TOKEN: ${ROWBANK_TOKEN:-}
  ROWBANK_READ_TOKEN: ${ROWBANK_READ_TOKEN:-}

x-server: &server
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
      TORCH_INDEX_URL: ${TORCH_INDEX_URL:-}
  command: [rowbank-server]
  healthcheck:  # It passes for a primary, and for a standby that is in sync.
    test: [CMD, python, -m, rowbank_server.probe]
    interval: 10s
    timeout: 10s
    retries: 6
    start_period: 30m
  depends_on:  # Compose then stops etcd last, so that a stopping server can give up its role.
    etcd: {condition: service_healthy}
  networks: [default, arbiter]
  init: true
  restart: unless-stopped
  stop_grace_period: 5m
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  one-a:
    <<: *server
    environment:
      {<<: *environment, ROWBANK_PAIR: one, ROWBANK_PEER: "one-b:7400", ROWBANK_STREAM_PORT: "7530"}
    ports: ["127.0.0.1:7430:7400", "127.0.0.1:7530:7530"]
    volumes: ["one-a:/var/lib/rowbank"]

  one-b:
    <<: *server
    environment:
      {<<: *environment, ROWBANK_PAIR: one, ROWBANK_PEER: "one-a:7400", ROWBANK_STREAM_PORT: "7531"}
    ports: ["127.0.0.1:7431:7400", "127.0.0.1:7531:7531"]
    volumes: ["one-b:/var/lib/rowbank"]

  two-a:
    <<: *server
    environment:
      {<<: *environment, ROWBANK_PAIR: two, ROWBANK_PEER: "two-b:7400", ROWBANK_STREAM_PORT: "7532"}
    ports: ["127.0.0.1:7432:7400", "127.0.0.1:7532:7532"]
    volumes: ["two-a:/var/lib/rowbank"]

  two-b:
    <<: *server
    environment:
      {<<: *environment, ROWBANK_PAIR: two, ROWBANK_PEER: "two-a:7400", ROWBANK_STREAM_PORT: "7533"}
    ports: ["127.0.0.1:7433:7400", "127.0.0.1:7533:7533"]
    volumes: ["two-b:/var/lib/rowbank"]

  # It has no password, so it publishes no port, and shares its network with the servers alone.
  etcd:
    image: ${ETCD_IMAGE:?set it to the image that the release notes of etcd name}
    command:
      - /usr/local/bin/etcd
      - --data-dir=/var/lib/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
      - --auto-compaction-retention=24h
    healthcheck:
      test: [CMD, /usr/local/bin/etcdctl, endpoint, health]
      interval: 5s
      timeout: 10s
      retries: 12
    networks: [arbiter]
    volumes: ["etcd:/var/lib/etcd"]
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  prometheus:
    extends: {file: compose.yaml, service: prometheus}
    volumes: ["./monitoring/prometheus.pairs.yaml:/etc/prometheus/prometheus.yml:ro"]

  grafana:
    extends: {file: compose.yaml, service: grafana}

networks:
  arbiter: {internal: true}

volumes:
  one-a:
  one-b:
  two-a:
  two-b:
  etcd:
  prometheus:
