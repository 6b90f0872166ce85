"""A rowbank shard: tables, tiers, recovery and the gRPC service. Run it as `rowbank-server`."""

DEFAULT_LISTEN = "127.0.0.1:7400"
