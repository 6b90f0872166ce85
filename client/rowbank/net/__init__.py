"""Talking to shards: calls, retries, and the job that a connection belongs to."""
