"""What clients and shards share: messages, framing, table specs, id routing and errors."""
