"""Telling whether anything but the backward pass can still reach a gradient.

If nothing can, it cannot change, and may be read later without a copy. Torch counts who holds a
tensor and its memory. The counts of a gradient that nobody else has differ between versions of
torch and Python, so they are found by trying.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..net.workers import Workers
from ..torch_private import reference_counts

Holders = tuple[int, ...]
Attach = Callable[[torch.Tensor, Callable[[torch.Tensor, Holders], None], None, None], torch.Tensor]


def holders_of(given: tuple[Any, ...]) -> Holders:
    """Count the references to a node's first gradient, or give none if they cannot be counted."""
    if (type(given[0]), given[0].layout) != (torch.Tensor, torch.strided) or not given[0].is_cpu:
        return ()
    if not given[0].untyped_storage().resizable() or given[0].is_shared():
        return ()  # NumPy or another process may have its memory.
    return reference_counts(given)


@functools.cache
def unshared_holders(attach: Attach) -> frozenset[Holders]:
    """The counts of a new gradient, and of a view of one, in the graphs that `attach` makes."""
    # A new thread is free of the caller's modes and hooks, which could hold tensors too.
    workers = Workers("rowbank-probe", 1)
    try:
        return workers.submit(_try_out, attach).result()
    finally:
        workers.close()


def _try_out(attach: Attach) -> frozenset[Holders]:
    found: list[Holders] = []
    for is_view in (False, True):
        out = attach(torch.ones(2, 2, device="cpu"), lambda _, own: found.append(own), None, None)
        (out.view(4) if is_view else out).mul(2).sum().backward()
    return frozenset(filter(None, found))
