"""Names for a step's phases in torch.profiler."""

import contextlib
from typing import Any

import torch

from ..utils.torch_private import is_profiling

_UNNAMED = contextlib.nullcontext()


def phase(name: str) -> Any:
    """A context manager, which costs nothing unless a profiler is running."""
    return torch.profiler.record_function(f"rowbank::{name}") if is_profiling() else _UNNAMED
