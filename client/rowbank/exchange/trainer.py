"""A connection's updates: fused ones at the end of backward, stepped ones on request."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import Error, NonFiniteGradient
from rowbank_proto.specs import handle_of
from rowbank_proto.v1 import shard_pb2 as pb

from ..job.session import Outcome, Waiting, stating_fate
from ..job.step import Overrides, Phase
from ..net.workers import Task
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from ..torch_private import after_backward, backward_pass_id
from .autograd import attach
from .gradients import Contribution, StepGradients, is_shared, kept
from .holders import Holders, unshared_holders
from .layout import Feature, Layout
from .phases import phase
from .rerouting import contribution_of, packer_for
from .scaling import refuse_scaled

if TYPE_CHECKING:
    from .route import Route

Kind = pb.StageRequest

_FUSED = "fused"  # A fused step's note, which tells a skipping rank what it took part in.


@dataclass(eq=False)
class Pending:
    """Where a module's gradients go. Unless `fused`, they wait here for the optimizer's step."""

    fused: bool
    tables: list[BoundTable]  # Those that the module trains.
    contributions: list[Contribution] = field(default_factory=list)
    version: int = 0  # Rises when they change in a way that the shards cannot follow.
    scaled: bool = False  # A GradScaler has unscaled them, and will skip an overflow.
    overflowed: bool = False  # They overflowed and were dropped, so the step is skipped.
    passes: int = 0  # How many backward passes have left gradients here.


Modules = Sequence[Pending]


class Connected(Protocol):
    """A cluster, as the layers below `rb.Cluster` see it."""

    _trainer: Trainer


@dataclass
class _Backward:
    """One backward pass's gradients. Only the engine's callback holds it, so it dies with that."""

    task: int  # The engine's number for the pass.
    calls: list[tuple[Pending, Contribution]] = field(default_factory=list)
    framed: StepGradients | None = None  # The first fused call's messages, if framed early.


@dataclass
class _Inspection:
    """What clipping or a scaler learned by staging gradients, which then need only a commit."""

    versions: dict[Pending, int]
    hypers: dict[BoundTable, tuple[float, ...]]
    outcome: Outcome
    skipped: bool  # This rank skipped the step, whose end is awaited in the background.
    scale: float = 1.0  # The factor by which the gradients have been clipped since.

    def holds(self, modules: Modules) -> bool:
        """Whether this is still valid. Ranks that make the same calls get the same answer."""
        bounded_alike = all(table.hyper()[-1] == old[-1] for table, old in self.hypers.items())
        return bounded_alike and self.versions == _versions(modules)

    def overrides(self) -> Overrides:
        """The cells whose optimizer's settings have changed since, and their new ones."""
        changed = {t: t.hyper()[:-1] for t, old in self.hypers.items() if t.hyper() != old}

        def arrays() -> list[NDArray[Any]]:
            cells = [(table, at) for table in changed for at in range(len(table.record.cells))]
            handles = np.array([handle_of(table.record, at) for table, at in cells], np.int64)
            return [handles, np.array([changed[table] for table, _ in cells])] if cells else []

        return arrays


def _versions(modules: Modules) -> dict[Pending, int]:
    return {module: module.version for module in modules}


def _contributions(modules: Modules) -> list[Contribution]:
    return [own for module in modules for own in module.contributions]


def non_finite(outcome: Outcome) -> NonFiniteGradient:
    return NonFiniteGradient(
        f"the gradient of {'table' if len(outcome.non_finite) == 1 else 'tables'}"
        f" {', '.join(map(repr, outcome.non_finite))} has a NaN or an infinity; no row changed"
    )


class Trainer:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.job = catalog, catalog.job
        self.calls = itertools.count()
        # While rb.prefetch runs, updates are deferred, and it is told of each.
        self.on_deferred: list[Callable[[], None]] = []
        self._backwards: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()
        self._inspected: _Inspection | None = None
        self._skip: Task[Outcome] | None = None  # The last skip, until an optimizer claims it.

    @property
    def rank_weight(self) -> float:
        """What this rank's gradients are multiplied by."""
        return 1 / self.job.peers if self.job.connection.options.reduction == "mean" else 1.0

    def deliver(
        self, module: Pending, order: int, route: Route, gradient: torch.Tensor, holders: Holders
    ) -> None:
        """Take a module call's gradient, during backward."""
        task = backward_pass_id()
        backward = self._backwards.get(task)
        if backward is None:
            backward = self._backwards[task] = _Backward(task)
            after_backward(functools.partial(self._end_backward, backward))
        contribution = Contribution(order, route, kept(gradient))
        if is_shared(contribution.gradient, gradient):
            contribution = self._keep(backward, module, contribution, holders)
        elif module.fused and not isinstance(contribution.gradient, np.ndarray):
            with contextlib.suppress(Error):  # It is raised again as backward ends.
                # The values cross to the host while the rest of backward runs.
                reduced = StepGradients([contribution], self.rank_weight).reduced[0]
                contribution = contribution._replace(reduced=reduced)
        backward.calls.append((module, contribution))

    def inspect(self, modules: Modules) -> Outcome:
        """Stage stepped gradients on every rank, to learn their norm and if they are finite."""
        staged = self._find_inspection(modules)
        if staged is None:
            if self._is_idle(modules):
                return Outcome([], 0.0, "", idle=True)
            gradients = StepGradients(_contributions(modules), self.rank_weight)
            self._inspected = None
            with self.job.changing("update rows"):
                outcome = self._stage(Kind.STEPPED, gradients, want_norm=True)
            staged = self._note_inspection(modules, outcome, skipped=False)
        return staged.outcome._replace(squared_norm=staged.outcome.squared_norm * staged.scale**2)

    def unscale(self, modules: Modules, factor: float) -> None:
        for pending in modules:
            held = pending.contributions
            held[:] = [own._replace(unscale=own.unscale * factor) for own in held]
            pending.version += 1
            pending.scaled, pending.overflowed = True, False

    def clip(self, modules: Modules, factor: float) -> None:
        """Scale the gradients that `inspect` has just measured."""
        for pending in modules:
            held = pending.contributions
            held[:] = [own._replace(clip=own.clip * factor) for own in held]
        if self._inspected and self._inspected.holds(modules):
            self._inspected.scale *= factor

    def step(self, modules: Modules) -> None:
        """Apply stepped gradients. With none, this rank still takes part in the others' step."""
        staged = self._find_inspection(modules)
        if staged and (staged.outcome.non_finite or staged.skipped):
            self._inspected = None
            if staged.outcome.non_finite:
                raise non_finite(staged.outcome)
        elif staged and self.job.steps.step.phase is Phase.STAGED:
            self._run(self._commit_staged, staged.scale, staged.overrides())
        elif not self._is_idle(modules):
            gradients = StepGradients(_contributions(modules), self.rank_weight)
            self._run(self._update, Kind.STEPPED, gradients)

    def forget(self, pending: Pending) -> None:
        """Drop a module's gradients, on the shards too if they were staged."""
        pending.contributions, pending.version = [], pending.version + 1
        pending.scaled = pending.overflowed = False
        if self._inspected and pending in self._inspected.versions:
            self._inspected, self.job.trainer_thread = None, threading.get_ident()
            self.job.defer(self.job.steps.abandon)

    def skip(self) -> None:
        """Skip a step without waiting: the other ranks may need this one for DDP before staging."""
        self.job.claim("skip a step")
        if self.job.peers > 1:
            self.job.trainer_thread = threading.get_ident()
            staging = self.job.defer(lambda: self._stage(Kind.SKIP, StepGradients([])))
            self._inspected, self._skip = None, staging
            self._defer(self._follow, staging)

    def apply_gradients(
        self, table: BoundTable, ids: NDArray[np.int64], grads: NDArray[np.float32]
    ) -> None:
        with stating_fate(False), self.job.changing(f"update table {table.name!r}"):
            self._inspected = self._skip = None
            table.check(training=True)
            layout = Layout(self.catalog, [Feature(table.name, table.name, table)])
            own = contribution_of(self.job, layout, [(ids, grads)])
            self._update(Kind.STEPPED, StepGradients([own], self.rank_weight), Waiting.ALWAYS)

    def _keep(
        self, backward: _Backward, module: Pending, own: Contribution, holders: Holders
    ) -> Contribution:
        """Copy a contribution if it could change. The first fused call's messages serve as one."""
        is_first = module.fused and not any(other.fused for other, _ in backward.calls)
        if (self.on_deferred or not is_first) and holders in unshared_holders(attach):
            return own
        if is_first:
            with contextlib.suppress(Error):  # It is raised again as backward ends.
                gradients = StepGradients([own], self.rank_weight)
                split = gradients.frame_now(self.job.connection)
                backward.framed = gradients
                return own._replace(gradient=np.empty(0, np.float32), split=split)
        return own._replace(gradient=np.array(own.gradient))

    def _end_backward(self, backward: _Backward) -> None:
        calls, framed = backward.calls, backward.framed
        backward.calls, backward.framed = [], None
        for module, contribution in calls:
            if not module.fused:
                module.contributions.append(contribution)
                module.version, module.overflowed = module.version + 1, False
        for module in {module for module, _ in calls if not module.fused}:
            module.passes += 1
        try:
            if fused := [contribution for module, contribution in calls if module.fused]:
                refuse_scaled(backward.task, fused[0].route.layout.tables[0].name)
                ready = framed if len(fused) == 1 else None
                gradients = ready or StepGradients(fused, self.rank_weight)
                self._run(self._update, Kind.FUSED, gradients)
        except Exception as error:
            # Raised last, so that DDP's own callback runs and it is ready for another step.
            after_backward(functools.partial(_raise, error))

    def _is_idle(self, modules: Modules) -> bool:
        return not _contributions(modules) and self.job.peers == 1

    def _find_inspection(self, modules: Modules) -> _Inspection | None:
        skip, self._skip = self._skip, None
        if skip and not _contributions(modules) and skip.exception() is None:
            outcome = skip.result()
            if outcome.note != _FUSED:  # The others were in this very call.
                return self._note_inspection(modules, outcome, skipped=True)
        return self._inspected if self._inspected and self._inspected.holds(modules) else None

    def _note_inspection(self, modules: Modules, outcome: Outcome, skipped: bool) -> _Inspection:
        hypers = {table: table.hyper() for module in modules for table in module.tables}
        self._inspected = _Inspection(_versions(modules), hypers, outcome, skipped)
        return self._inspected

    def _run(self, change: Callable[..., None], *args: Any) -> None:
        self._inspected = self._skip = None
        if self.on_deferred:
            self.job.claim("update rows")
            self._defer(change, *args, Waiting.LATER)
        else:
            with stating_fate(False), self.job.changing("update rows"):
                self.job.trainer_thread = threading.get_ident()
                change(*args, Waiting.UNLESS_AHEAD)

    def _defer(self, change: Callable[..., None], *args: Any) -> None:
        self.job.defer_step(functools.partial(change, *args), self._announce)

    def _announce(self) -> None:
        for notify in self.on_deferred:
            notify()

    # The methods below run under the job's lock, and may be on its background thread.

    def _stage(self, kind: Any, gradients: StepGradients, want_norm: bool = False) -> Outcome:
        note = _FUSED if kind == Kind.FUSED else ""
        with phase("stage"):
            packer = functools.partial(packer_for, self.catalog, gradients)
            outcome = self.job.steps.stage(kind, packer, want_norm, note)
        if outcome.non_finite:
            self.job.steps.abort()
        return outcome

    def _update(self, kind: Any, gradients: StepGradients, wait: Waiting) -> None:
        outcome = self._stage(kind, gradients)
        if outcome.non_finite:
            raise non_finite(outcome)
        with phase("commit"):
            self.job.steps.commit(wait=wait)

    def _commit_staged(self, scale: float, overrides: Overrides, wait: Waiting) -> None:
        with phase("commit"):
            self.job.steps.decide(True, scale, overrides, wait)

    def _follow(self, staging: Task[Outcome]) -> None:
        if staging.exception() is not None:
            return
        outcome = staging.result()
        if outcome.idle:
            self.job.steps.commit()
        elif not outcome.non_finite:
            self.job.steps.follow()
        elif outcome.note == _FUSED:  # Otherwise the optimizer raises, or its scaler skips.
            raise non_finite(outcome)


def _raise(error: Exception) -> None:
    raise error
