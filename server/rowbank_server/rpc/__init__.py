"""How calls reach a shard: transports, tokens, limits, and waiting for other ranks."""
