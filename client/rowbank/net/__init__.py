"""Talking to shards: connections, links that retry calls, and their transports."""
