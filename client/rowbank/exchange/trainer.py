"""A connection's updates: fused ones at the end of backward, stepped ones on request."""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.profiler import record_function

from rowbank_proto.errors import NonFiniteGradient
from rowbank_proto.v1 import shard_pb2 as pb

from ..checks import float_array
from ..net.session import Outcome
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from .autograd import after_backward
from .gradients import Contribution, Gradients
from .inputs import Inputs
from .layout import Feature, Layout
from .lookup import Lookup, Request
from .route import Route

Kind = pb.StageRequest


@dataclass
class Pending:
    """A stepped module's gradients, between backward and the optimizer's step."""

    contributions: list[Contribution] = field(default_factory=list)
    unscale: float = 1.0  # From a GradScaler; applies before element-wise clipping.
    clip: float = 1.0  # From clip_grad_norm_; applies to the sum.
    scaled: bool = False  # A GradScaler has looked at them, and will skip an overflow.


@dataclass
class _Backward:
    """One backward pass's gradients. Only the engine's callback holds it, so it dies with that."""

    fused: list[Contribution] = field(default_factory=list)
    stepped: list[tuple[Any, Contribution]] = field(default_factory=list)


@dataclass
class _Staged:
    key: list[tuple[int, float]]
    contributions: list[Contribution]  # Kept alive, as the key holds their addresses.
    gradients: Gradients
    outcome: Outcome


def non_finite(outcome: Outcome) -> NonFiniteGradient:
    return NonFiniteGradient(
        f"the gradient of {'table' if len(outcome.non_finite) == 1 else 'tables'}"
        f" {', '.join(map(repr, outcome.non_finite))} has a NaN or an infinity; no row changed"
    )


class Trainer:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.job = catalog, catalog.job
        self.calls = itertools.count()
        self.fused_modules: weakref.WeakSet[Any] = weakref.WeakSet()
        # While rb.prefetch runs, updates are deferred, and it is told of each.
        self.on_deferred: list[Callable[[], None]] = []
        self._backwards: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()
        self._staged: _Staged | None = None
        self._skipped: Future[Outcome] | None = None

    @property
    def share(self) -> float:
        """What this rank's gradients are multiplied by."""
        return 1 / self.job.peers if self.job.connection.options.reduction == "mean" else 1.0

    def deliver(self, module: Any, order: int, route: Route, gradient: torch.Tensor) -> None:
        """Take a module call's gradient, during backward."""
        task = torch._C._current_graph_task_id()
        backward = self._backwards.get(task)
        if backward is None:
            backward = self._backwards[task] = _Backward()
            after_backward(functools.partial(self._end_backward, backward))
        array = float_array(gradient, "a gradient").reshape(-1)
        kept = not module.fused or self.on_deferred
        if kept and array.ctypes.data == gradient.data_ptr():  # The caller may reuse its tensor.
            array = array.copy()
        if module.fused:
            backward.fused.append(Contribution(order, route, array))
        else:
            backward.stepped.append((module, Contribution(order, route, array)))

    def _end_backward(self, backward: _Backward) -> None:
        for module, contribution in backward.stepped:
            module.pending.contributions.append(contribution)
        fused, backward.fused, backward.stepped = backward.fused, [], []
        try:
            if fused:
                self._run(self._update, Kind.FUSED, Gradients(fused, self.share))
        except Exception as error:
            # Raised last, so that DDP's own callback runs and it is ready for another step.
            after_backward(functools.partial(_raise, error))

    def _run(self, change: Callable[..., None], *args: Any) -> None:
        self._staged = self._skipped = None
        if self.on_deferred:
            self.job.defer(functools.partial(change, *args))
            for notify in self.on_deferred:
                notify()
        else:
            with self.job.changing("update rows"):
                change(*args)

    def _stage(self, kind: Any, gradients: Gradients, want_norm: bool) -> Outcome:
        with record_function("rowbank::stage"):
            outcome = self.job.steps.stage(kind, gradients.pack, want_norm)
        if outcome.non_finite:
            self.job.steps.abort()
        return outcome

    def _commit(self, scale: float = 1.0, overrides: Sequence[NDArray[Any]] = ()) -> None:
        with record_function("rowbank::commit"):
            self.job.steps.commit(scale, overrides)

    def _update(self, kind: Any, gradients: Gradients, scale: float = 1.0) -> None:
        outcome = self._stage(kind, gradients, want_norm=False)
        if outcome.non_finite:
            raise non_finite(outcome)
        self._commit(scale)

    def _sum(
        self, pendings: Sequence[Pending]
    ) -> tuple[list[tuple[int, float]], list[Contribution]]:
        """The gradients of several modules, brought to the first one's factors."""
        contributions, first = [], self._first(pendings)
        for pending in pendings:
            ratio = pending.unscale / first.unscale * pending.clip / (first.clip or 1)
            for own in pending.contributions:
                same = (pending.unscale, pending.clip) == (first.unscale, first.clip)
                contributions.append(own if same else own._replace(gradient=own.gradient * ratio))
        key = [(id(own), pending.unscale) for pending in pendings for own in pending.contributions]
        return key, contributions

    @staticmethod
    def _first(pendings: Sequence[Pending]) -> Pending:
        return max(pendings, key=lambda pending: pending.clip)

    def inspect(self, pendings: Sequence[Pending]) -> Outcome:
        """Stage stepped gradients, on every rank, to learn their norm and whether they are finite.

        The norm is before any clipping of them.
        """
        key, contributions = self._sum(pendings)
        if not key and self._skipped:
            return self._skipped.result()
        if not key and self.job.peers == 1:
            return Outcome([], 0.0, "", idle=True)
        staged = self._staged
        if staged is None or staged.key != key:
            gradients = Gradients(contributions, self.share * self._first(pendings).unscale)
            self._staged = self._skipped = None
            with self.job.changing("update rows"):
                outcome = self._stage(Kind.STEPPED, gradients, want_norm=True)
            staged = self._staged = _Staged(key, contributions, gradients, outcome)
        return staged.outcome

    def step(self, pendings: Sequence[Pending]) -> None:
        """Apply stepped gradients. With none, this rank still takes part in the others' step."""
        key, contributions = self._sum(pendings)
        first, staged, skipped = self._first(pendings), self._staged, self._skipped
        if not key and (skipped or self.job.peers == 1):
            self._skipped = None
        elif staged and staged.key == key and staged.outcome.non_finite:
            self._staged = None
            raise non_finite(staged.outcome)
        elif staged and staged.key == key and self.job.steps.is_open:
            self._run(self._commit, first.clip, staged.gradients.overrides())
        else:
            self.job.claim("update rows")
            gradients = Gradients(contributions, self.share * first.unscale)
            self._run(self._update, Kind.STEPPED, gradients, first.clip)

    def forget(self, pending: Pending) -> None:
        """Its module has dropped these gradients. The next step aborts them if they are staged."""
        if self._staged and (pending.contributions or not self._staged.key):
            self._staged = None

    def skip(self) -> None:
        """Does not wait, as the other ranks may need this one for DDP before they can stage."""
        self.job.claim("skip a step")
        if self.job.peers == 1:
            return
        self._staged = None
        staging = self.job.defer(lambda: self._stage(Kind.SKIP, Gradients([], 1), False))
        # The optimizer's calls may follow for the same step, and must not start another.
        self._skipped = None if self.fused_modules else staging
        self.job.defer(functools.partial(self._follow, staging, bool(self.fused_modules)))
        for notify in self.on_deferred:
            notify()

    def _follow(self, staging: Future[Outcome], fused: bool) -> None:
        if staging.exception() is None:
            outcome = staging.result()
            if outcome.non_finite and fused:
                raise non_finite(outcome)
            if not outcome.non_finite:
                (self._commit if outcome.idle else self.job.steps.follow)()

    def apply_gradients(
        self, table: BoundTable, ids: NDArray[np.int64], grads: NDArray[np.float32]
    ) -> None:
        with self.job.changing(f"update table {table.name!r}"):
            self._staged = self._skipped = None
            table.check(training=True)
            layout = Layout(self.catalog, [Feature(table.name, table.name, table)])
            offsets, strides = np.arange(len(ids) + 1), np.array([len(ids)])
            inputs = Inputs((table.name,), ids, offsets, strides, torch.device("cpu"))
            route = Lookup(self.job, layout, Request(inputs), training=True).route
            gradients = Gradients([Contribution(0, route, grads.reshape(-1))], self.share)
            self._update(Kind.STEPPED, gradients)


def _raise(error: Exception) -> None:
    raise error
