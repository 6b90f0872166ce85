"""The torch modules whose tables are on shards."""
