"""Warning of a stepped module whose gradients nothing applies."""

import collections
import functools
import logging
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..exchange.trainer import Pending
from ..torch_private import not_compiled

log = logging.getLogger("rowbank")

_DENSE_STEPS = 2  # After the first, the sparse step may be yet to come.
_PASSES = 32  # For a model that has no dense optimizer.

_watched: "weakref.WeakSet[Unapplied]" = weakref.WeakSet()


class Unapplied:
    """Watches a module until its gradients are first applied or read, or it has warned."""

    def __init__(self, pending: Pending) -> None:
        self._pending = pending
        self._steps: collections.Counter[int] = collections.Counter()
        if not pending.fused:
            _watch_optimizers()
            _watched.add(self)

    def settle(self) -> None:
        _watched.discard(self)

    def before_lookup(self) -> None:
        pending = self._pending
        # A SparseOptimizer puts "params" in the group, and may accumulate for as long as it likes.
        if pending.passes >= _PASSES and not any("params" in t.group for t in pending.tables):
            self._warn()

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._pending.contributions:
            self._steps[id(optimizer)] += 1
            if self._steps[id(optimizer)] >= _DENSE_STEPS:
                self._warn()

    def _warn(self) -> None:
        if self in _watched:
            self.settle()
            log.warning(
                "the tables %s have fused=False, and nothing has applied their gradients, so their"
                " rows are not learning. Call rb.optim.SparseOptimizer(model).step() at each step,"
                ' or let your own optimizer drive them with rb.offload(..., optimizer="follow")',
                [table.name for table in self._pending.tables],
            )


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


@not_compiled
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for watch in list(_watched):
        watch.after_step(optimizer)
