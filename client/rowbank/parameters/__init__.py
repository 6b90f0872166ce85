"""Tables as torch parameters. docs/architecture.md follows a lookup and an update through them."""

from typing import Any

from .tensors import RemoteTensor


def is_remote(value: Any) -> bool:
    """Whether this is a tensor whose values are on the shards, such as a table or its state."""
    return isinstance(value, RemoteTensor)
