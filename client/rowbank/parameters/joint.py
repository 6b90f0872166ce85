"""One lookup for several calls of `F.embedding` and `F.embedding_bag` that are yet to come."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rowbank_proto.errors import Error

from ..exchange.gradients import Contribution, StepGradients, is_on_host, kept_zeros
from ..exchange.inputs import Inputs, offsets_of
from ..exchange.lookup import Request
from ..exchange.store import Delivered, Factors, GradientStore
from ..utils.torch_private import backward_pass_id, native
from .graph import attach, trains
from .lookups import Bagged, PlannedLookup, Wanted


def plan_joint(calls: Sequence[Bagged], ids_device: torch.device | None = None) -> PlannedLookup:
    """The calls' tables are of one connection."""
    wanted = [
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
    keys, strides = tuple(one.key for one in wanted), np.array(list(map(len, lengths)))
    with native():
        devices = {call.use.table.parameter.device for call in calls}
    device = devices.pop() if len(devices) == 1 else torch.device("cpu")
    bags = (np.concatenate(ids), offsets_of(np.concatenate(lengths)), strides)
    inputs = Inputs(keys, *bags, device, ids_device=ids_device)
    return PlannedLookup(wanted, Request(inputs, blocks=True))


class JointLookup:
    def __init__(self, calls: Sequence[Bagged], ids_device: torch.device) -> None:
        planned = plan_joint(calls, ids_device)
        self.calls, self._trainer = calls, calls[0].use.table.trainer
        lookup, self._out = planned.fetch()
        self._changes, self._order = self._trainer.job.changes, next(self._trainer.calls)
        self._starts = [*lookup.route.shape.starts.tolist(), len(self._out)]
        self._features = lookup.route.layout.features
        self._gradients = _JointGradient(self._order, lookup.gradient_route, self._out.device)

    def is_current(self, at: int) -> bool:
        unchanged = self._changes == self._trainer.job.changes
        return unchanged and self._features[at].trainable == trains(self.calls[at].use.table)

    def output(self, at: int) -> torch.Tensor:
        """Call `at`'s rows. Take each at most once."""
        call, span, feature = self.calls[at], slice(*self._starts[at : at + 2]), self._features[at]
        table, gradients = call.use.table, self._gradients
        # Each output is a tensor of its own, so that changing one in place is no change to another.
        if self._out.is_cpu:
            out = torch.from_numpy(self._out.numpy()[span].reshape(-1, table.dim))
        else:
            out = self._out[span].view(-1, table.dim).clone()
        if not feature.trainable:
            return out

        def deliver(store: GradientStore, gradient: torch.Tensor, *_: object) -> None:
            gradients.deliver(store, call, feature.name, span, gradient)

        return attach(out, [table], deliver)


class _JointGradient:
    """The calls' gradients in one backward pass fill one contribution."""

    def __init__(self, order: int, route: Any, device: torch.device) -> None:
        self._blank, self._device = Contribution(order, route, np.empty(0, np.float32)), device
        self._places = {name: at for at, name in enumerate(route.layout.names)}
        self._delivered: Delivered | None = None
        self._split: Callable[[int, Any, int], None] | None = None

    def deliver(
        self, store: GradientStore, call: Bagged, name: str, span: slice, gradient: torch.Tensor
    ) -> None:
        (use, ids, edges), delivered = call, self._delivered
        if delivered is None or delivered.backward != backward_pass_id() or not delivered.factors:
            delivered = self._delivered = self._begin(use.table.trainer)
        if edges is None and use.padding is not None:
            padded = torch.from_numpy(ids == use.padding).to(gradient.device, non_blocking=True)
            gradient = gradient.masked_fill(padded[:, None], 0)
        if self._split:
            gradient = gradient if gradient.stride(1) == 1 else gradient.contiguous()
            (rows, dim), stride = gradient.shape, gradient.stride(0)
            flat = gradient.as_strided([(rows - 1) * stride + dim if rows else 0], [1])
            self._split(self._places[name], flat.numpy(), stride)
        elif isinstance(held := delivered.contribution.gradient, np.ndarray):
            torch.from_numpy(held[span]).view(gradient.shape).copy_(gradient)
        else:
            held.write(span, gradient)
        delivered.owners[self._places[name]] = use.table  # type: ignore[index]
        delivered.factors.setdefault(use.table, Factors())
        store.add(delivered)

    def _begin(self, trainer: Any) -> Delivered:
        """On the host, the copy that protects a gradient is its split among the shards."""
        own, framed, weight = self._blank, None, trainer.store.rank_weight
        route, self._split = own.route, None
        with contextlib.suppress(Error):  # The step raises it again.
            if is_on_host(self._device) and route.layout.is_unbounded():
                own = (framed := StepGradients([own], weight)).make_room(trainer.may_frame())
                self._split = route.feature_splitter(own.split or {}, weight)
        own = (
            own
            if self._split
            else own._replace(gradient=kept_zeros(route.shape.size, self._device))
        )
        return Delivered(own, backward_pass_id(), [None] * len(self._places), {}, framed)
