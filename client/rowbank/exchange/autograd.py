"""Putting a lookup's output into the autograd graph.

Two nodes do it. The outer one gives the per-sample weights their gradient. The inner one leads
only to a private leaf, so the engine runs it in a full `backward()` and never for
`autograd.grad`; it hands the output's gradient on to the tables.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

from rowbank_proto.errors import Error, InvalidInput

from ..torch_private import (
    backward_keeps_graph,
    backward_pass_id,
    in_func_transform,
    is_forward_grad_enabled,
)
from .holders import Holders, holders_of


def _take(ctx: Any) -> Any:
    """The node's callback, which is let go as torch lets go of saved tensors."""
    callback = ctx.callback
    if callback is None:
        raise Error("backward ran twice through a rowbank lookup; pass retain_graph=True")
    if not backward_keeps_graph():
        ctx.callback = None
    return callback


class _ToTables(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, like: list[torch.Tensor], deliver: Any) -> Any:
        ctx.callback = deliver
        return like[0].new_empty(()).expand(like[0].shape)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        holders = holders_of(gradients)
        _take(ctx)(gradients[0], holders)
        return None, None, None


class _FirstOrder(torch.autograd.Function):
    """Marks the per-sample weights' gradient, which was computed outside the graph."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, source: torch.Tensor, out: list[torch.Tensor]) -> Any:
        return out.pop()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise InvalidInput(
            "the gradient of a rowbank lookup's per-sample weights cannot be differentiated again;"
            " look the rows up with an Embedding, and weigh and sum them in torch"
        )


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tables: Any, weights: Any, out: list[torch.Tensor], weigh: Any) -> Any:
        ctx.callback = weigh
        ctx.weights = None if weights is None else (weights.device, weights.dtype)
        return out.pop()  # Passed in a list, or autograd would take it for a view of an input.

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        for_weights = None
        if ctx.weights:
            for_weights = _take(ctx)(gradients[0].detach()).to(*ctx.weights)
            if torch.is_grad_enabled():  # That is, under create_graph=True.
                # It depends on the rows even where the output's gradient is a constant.
                leaf = torch.empty(0, device="cpu", requires_grad=True)
                for_weights = _FirstOrder.apply(leaf, gradients[0], [for_weights])
        return gradients[0] if ctx.needs_input_grad[0] else None, for_weights, None, None


def attach(
    out: torch.Tensor,
    deliver: Callable[[torch.Tensor, Holders], None] | None,
    weights: torch.Tensor | None,
    weigh: Callable[[torch.Tensor], torch.Tensor] | None,
) -> torch.Tensor:
    """`deliver` takes the output's gradient, and `weigh` turns it into that of `weights`."""
    if in_func_transform():
        raise InvalidInput(
            "a rowbank lookup that needs gradients cannot run inside a torch.func transform; look"
            " the rows up outside it, and pass them in"
        )
    tables = None
    if deliver:
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        tables = _ToTables.apply(leaf, [out], deliver)
    return _Output.apply(tables, weights if weigh else None, [out], weigh)


def refuse_tangent(weights: torch.Tensor | None) -> None:
    if weights is not None and forward_ad.unpack_dual(weights).tangent is not None:
        raise InvalidInput(
            "forward-mode gradients cannot pass through a rowbank lookup's per-sample weights;"
            " look the rows up with an Embedding, and weigh and sum them in torch"
        )


def in_backward() -> bool:
    return backward_pass_id() != -1


def in_reentrant_forward() -> bool:
    """A custom Function's forward turns both kinds of gradient off; `no_grad` only one."""
    return not (
        torch.is_grad_enabled() or is_forward_grad_enabled() or torch.is_inference_mode_enabled()
    )
