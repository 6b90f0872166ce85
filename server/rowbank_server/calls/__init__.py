"""What each call reads from a shard's state, or changes in it."""
