"""Small helpers that know nothing of shards: argument checks, and torch's private names."""
