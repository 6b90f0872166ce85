"""The data directory: the log of changes, and the recovery points that bound it."""
