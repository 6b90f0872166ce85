"""`rb.localize`: a copy of a model that needs neither the shards nor rowbank."""

from .model import localize

__all__ = ["localize"]
