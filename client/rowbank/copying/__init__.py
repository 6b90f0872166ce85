"""Copying rows while they are trained: a snapshot first, and then what has changed since."""
