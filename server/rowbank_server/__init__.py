"""A rowbank shard: tables, tiers, recovery and the gRPC service. Run it as `rowbank-server`."""
