"""Saving tables to a folder, and loading them onto any shards (docs/checkpoints.md)."""
