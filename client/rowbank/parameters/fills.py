"""Working out which distribution some code fills a tensor from, without any values."""

from collections.abc import Callable
from typing import Any

import torch

from ..init import Constant, Initialiser, Normal, Uniform
from ..utils.torch_private import DispatchMode, is_mutating


class _Watch(DispatchMode):
    def __init__(self, weight: torch.Tensor, padding: int | None) -> None:
        super().__init__()
        self._weight, self._padding, self._memory = weight, padding, weight.untyped_storage()
        self.found: Initialiser | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = args[0] if args and is_mutating(func) else None
        if isinstance(target, torch.Tensor) and target.untyped_storage() is self._memory:
            aten, values, before = torch.ops.aten, args[1:], self.found
            whole, self.found = target.shape == self._weight.shape, None
            is_fill = func in (aten.fill_.Scalar, aten.zero_.default)
            # Trailing arguments that have their default values are left out.
            if whole and func is aten.uniform_.default:
                self.found = Uniform(*values, *(0.0, 1.0)[len(values) :])
            elif whole and func is aten.normal_.default:
                self.found = Normal(*values)
            elif whole and is_fill:
                self.found = Constant(*values)
            elif is_fill and not any(values) and self._is_padding(target):
                self.found = before
        return func(*args, **kwargs or {})

    def _is_padding(self, row: torch.Tensor) -> bool:
        width = self._weight.shape[1]
        return row.shape == (width,) and row.storage_offset() // width == self._padding


def distribution_of(
    fill: Callable[[torch.Tensor], Any], like: torch.Tensor, padding: int | None = None
) -> Initialiser | None:
    """What `fill` ends by drawing from, if the shards can too. It may then zero the padding row."""
    weight = torch.empty(like.shape, dtype=like.dtype, device="meta")
    try:
        with _Watch(weight, padding) as watch:
            fill(weight)
    except Exception:  # It needs real values, so it is none of the three.
        return None
    return watch.found
