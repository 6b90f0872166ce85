"""Names for a step's phases in torch.profiler."""

import contextlib
from typing import Any

import torch

_UNNAMED = contextlib.nullcontext()


def phase(name: str) -> Any:
    """A context manager, which costs nothing unless a profiler is running."""
    if torch.autograd.profiler._is_profiler_enabled:
        return torch.profiler.record_function(f"rowbank::{name}")
    return _UNNAMED
