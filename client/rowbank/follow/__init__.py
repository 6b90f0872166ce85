"""`optimizer="follow"`: a table as a parameter, driven by the user's optimizer (docs/follow.md)."""

from typing import Any

from ..direct.views import TableView
from .tensors import RemoteTensor


def is_remote(value: Any) -> bool:
    """Whether this is a tensor whose values are on the shards, such as a table or its state."""
    return isinstance(value, RemoteTensor | TableView)
