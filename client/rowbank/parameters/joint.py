"""One lookup for several calls of `F.embedding` and `F.embedding_bag` that are yet to come."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..exchange.gradients import Contribution, kept
from ..exchange.inputs import Inputs, offsets_of
from ..exchange.lookup import Request
from ..exchange.store import Delivered, Factors, GradientStore
from ..utils.torch_private import backward_pass_id
from .graph import attach, trains
from .lookups import Bagged, PlannedLookup, Wanted


class JointLookup:
    def __init__(self, calls: Sequence[Bagged]) -> None:
        self.calls, self._trainer = calls, calls[0].use.table.trainer
        self._wanted = [
            Wanted(name, name, use.table, use.mode == "mean")
            for at, (use, _, _) in enumerate(calls)
            for name in [f"{use.table.name} ({at})" if at else use.table.name]
        ]
        ids, lengths = [], []
        for use, own, edges in calls:
            if edges is not None and use.padding is not None:
                real = own != use.padding
                own, edges = own[real], offsets_of(real)[edges]  # type: ignore[arg-type]
            ids.append(own)
            lengths.append(np.ones(len(own), np.int64) if edges is None else np.diff(edges))
        keys, strides = tuple(one.key for one in self._wanted), np.array(list(map(len, lengths)))
        devices = {call.use.table.parameter.device for call in calls}
        device = devices.pop() if len(devices) == 1 else torch.device("cpu")
        inputs = Inputs(
            keys, np.concatenate(ids), offsets_of(np.concatenate(lengths)), strides, device
        )
        self._lookup, self._out = PlannedLookup(self._wanted, Request(inputs, blocks=True)).fetch()
        self._changes, self._order = self._trainer.job.changes, next(self._trainer.calls)
        self._starts = [*self._lookup.route.shape.starts.tolist(), len(self._out)]
        self._features = self._lookup.route.layout.features
        self._delivered: Delivered | None = None

    def is_current(self, at: int) -> bool:
        unchanged = self._changes == self._trainer.job.changes
        return unchanged and self._features[at].trainable == trains(self._wanted[at].table)

    def output(self, at: int) -> torch.Tensor:
        """Call `at`'s rows. Take each at most once."""
        table, span = self._wanted[at].table, slice(*self._starts[at : at + 2])
        out = self._out[span].view(-1, table.dim)
        # Each output is a tensor of its own, so that changing one in place is no change to another.
        out = torch.from_numpy(out.numpy()) if out.is_cpu else out.clone()
        if not self._features[at].trainable:
            return out
        return attach(
            out, [table], lambda store, gradient, *_: self._deliver(store, at, span, gradient)
        )

    def _deliver(self, store: GradientStore, at: int, span: slice, gradient: torch.Tensor) -> None:
        """The calls' gradients in one backward pass fill one contribution."""
        (use, ids, edges), route, task = (
            self.calls[at],
            self._lookup.gradient_route,
            backward_pass_id(),
        )
        delivered: Any = self._delivered
        if delivered is None or delivered.backward != task or not delivered.factors:
            own = Contribution(self._order, route, kept(self._out.new_zeros(route.shape.size)))
            delivered = self._delivered = Delivered(
                own, task, [None] * len(route.layout.features), {}
            )
        buffer = delivered.contribution.gradient
        whole = torch.from_numpy(buffer) if isinstance(buffer, np.ndarray) else buffer.tensor
        block = whole[span].view(-1, use.table.dim).copy_(gradient)
        if edges is None and use.padding is not None:
            padded = torch.from_numpy(ids == use.padding).to(block.device, non_blocking=True)
            block.masked_fill_(padded[:, None], 0)
        delivered.owners[route.layout.names.index(self._wanted[at].key)] = use.table
        delivered.factors.setdefault(use.table, Factors())
        store.add(delivered)
