"""A lookup that starts before its module is called."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from rowbank_proto.errors import Error, Moved

from ..job.job import Job
from ..net.workers import Task
from .inputs import Inputs
from .lookup import Lookup, Request, learns_weights


def _copy(inputs: Inputs) -> Inputs:
    """Copy a batch, since loaders may reuse their buffers."""
    weights = inputs.weights
    if weights is not None:  # To the host, since no other thread may read the caller's stream.
        weights = weights.detach().to("cpu", copy=True).requires_grad_(weights.requires_grad)
    inverse = inputs.inverse and (inputs.inverse[0], inputs.inverse[1].copy())
    values = inputs.values.copy()
    return replace(inputs, values=values, weights=weights, inverse=inverse, ids_device=None)


def _same(a: Inputs, b: Inputs) -> bool:
    if a.keys != b.keys or learns_weights(a) != learns_weights(b):
        return False
    pairs = [(a.strides, b.strides), (a.values, b.values), (a.offsets, b.offsets)]
    if a.inverse and b.inverse and a.inverse[0] == b.inverse[0]:
        pairs.append((a.inverse[1], b.inverse[1]))
    elif a.inverse or b.inverse:
        return False
    if a.weights is None or b.weights is None:
        weights = a.weights is b.weights
    else:  # Learned weights are applied here, so they may have changed.
        weights = learns_weights(a) or torch.equal(a.weights.cpu(), b.weights.cpu())
    return weights and all(np.array_equal(x, y) for x, y in pairs)


class Ahead:
    """A lookup that runs on the job's background thread, in order with the deferred updates.

    That order decides which updates a reply has seen, so even stale results are repeatable.
    """

    def __init__(
        self, job: Job, request: Request, make: Callable[[Request], Lookup], exact: bool
    ) -> None:
        self._job, self._exact = job, exact
        self._request = request._replace(inputs=_copy(request.inputs))
        self._lookup: Lookup | None = None
        self._out: torch.Tensor | None = None
        self._changes = job.changes
        self._writes = job.immediate_changes
        self._task: Task[None] = job.background.submit(self._start, make)
        self.used = False

    def matches(self, request: Request) -> bool:
        """Compare by content, so that a batch may be moved to a device or rebuilt on its way."""
        return self._request[1:] == request[1:] and _same(self._request.inputs, request.inputs)

    def catch_up(self) -> None:
        """Queue a refresh of what the changes since have touched."""
        job = self._job
        # Staleness excuses deferred updates alone, never a write or a load.
        if self._writes != job.immediate_changes or (self._exact and self._changes != job.changes):
            self._changes, self._writes = job.changes, job.immediate_changes
            self._task = job.background.submit(self._refresh, True, job.hearing)

    def take(self, request: Request) -> tuple[Lookup, torch.Tensor] | None:
        """The lookup and its output, or None if it failed; the module then looks up by itself."""
        self.used = True
        self.catch_up()
        self._task.result()
        self._job.raise_failures()
        lookup, out, self._out = self._lookup, self._out, None
        if lookup is None:
            return None
        if lookup.learns_weights:
            lookup = lookup.reweighed(request.inputs)
        if lookup.device != request.inputs.device:
            lookup.device, out = request.inputs.device, None
        return lookup, lookup.gather() if out is None else out

    def _start(self, make: Callable[[Request], Lookup]) -> None:
        try:
            self._lookup = make(self._request)
        except Error:
            return
        self._refresh(gather=not (self._exact and self._lookup.training))

    def _refresh(self, gather: bool, hearing: Task[None] | None = None) -> None:
        lookup, self._out = self._lookup, None
        if lookup is None:
            return
        try:
            view = self._job.connection.view
            lookup.send()
            # It went right behind a commit. If a shard put that off, it came too early.
            if hearing and not hearing.done:
                hearing.result()
                if view is not self._job.connection.view:
                    raise Moved("the tables have moved")
                lookup.repeat_if_early()
            if gather and not lookup.learns_weights:
                # A GPU pools on the caller's own stream, so from here its replies only start.
                self._out = None if lookup.upload() else lookup.gather()
            elif gather:
                lookup.replies()
            else:
                lookup.make_patchable()
        except Error:
            self._lookup = None
