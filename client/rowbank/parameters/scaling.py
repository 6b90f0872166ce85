"""Noticing that a backward pass starts from a loss that a GradScaler has scaled.

Nothing in the graph tells such a loss from any other product, so `scale` itself is wrapped. It
returns what it did before, with a hook that notes each backward pass that goes through it.
"""

import collections
import functools
from typing import Any

import torch

from rowbank_proto.errors import InvalidInput

from ..utils.torch_private import backward_pass_id, not_compiled, tree_leaves

_scaled_passes: collections.deque[int] = collections.deque(maxlen=64)


def watch_scalers(kind: Any = torch.amp.GradScaler) -> None:
    """Wrap `scale` in this class and its subclasses, once."""
    scale = vars(kind).get("scale")
    if scale and not hasattr(scale, "_rowbank"):

        @functools.wraps(scale)
        def noting(self: Any, *args: Any, **kwargs: Any) -> Any:
            scaled = scale(self, *args, **kwargs)
            if self.is_enabled():
                _mark(scaled)
            return scaled

        vars(noting)["_rowbank"] = True
        kind.scale = noting
    for subclass in kind.__subclasses__():
        watch_scalers(subclass)


@not_compiled
def _mark(scaled: Any) -> None:
    for tensor in tree_leaves(scaled):
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
            tensor.register_hook(_note)


def _note(gradient: torch.Tensor) -> None:
    _scaled_passes.append(backward_pass_id())


def refuse_scaled(backward_pass: int, table_name: str) -> None:
    if backward_pass in _scaled_passes:
        raise InvalidInput(
            f"a GradScaler scaled this loss, and table {table_name!r} is updated during backward,"
            " before its gradient can be unscaled; no row changed. Let your optimizer step it, or"
            " use fused=False with scaler.step(rb.optim.SparseOptimizer(model))"
        )
