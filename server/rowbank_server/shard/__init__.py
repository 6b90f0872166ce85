"""The owner of a shard's state, which answers calls and does the upkeep between them."""
