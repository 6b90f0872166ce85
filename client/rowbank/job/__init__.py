"""A connection as a writer: its claim on a namespace, its ranks, and its steps."""
