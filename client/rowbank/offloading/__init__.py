"""Moving a model's own tables to the shards, and bringing them back into a copy of it."""

from .localize import localize
from .offload import offload

__all__ = ["localize", "offload"]
