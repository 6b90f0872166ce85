"""A connection's steps: sending the stored gradients to the shards, and ending each step."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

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
from ..utils.torch_private import backward_pass_id
from .ahead import Ahead
from .gradients import Contribution, StepGradients, is_shared, kept
from .hints import Hints
from .layout import Feature, Layout
from .phases import phase
from .rerouting import contribution_of, packer_for
from .store import GradientStore, Owner

Kind = pb.StageRequest

_FUSED = "fused"  # A fused step's note, which tells a skipping rank what it took part in.
_MOST_LAYOUTS = 1024


class Connected(Protocol):
    """A cluster, as the layers below `rb.Cluster` see it."""

    _trainer: "Trainer"


@dataclass
class _Inspection:
    """A step that was staged early, for its norms. If nothing but scaling follows, it commits."""

    versions: tuple[int, int]  # Of the store and of the catalog.
    hypers: dict[BoundTable, tuple[float, ...]]
    outcome: Outcome
    skipped: bool  # This rank skipped the step, whose end is awaited in the background.
    scales: dict[str, float] = field(default_factory=dict)  # By table, since it was staged.
    by_owner: dict[Owner, float] = field(default_factory=dict)  # A table may have several.

    def overrides(self) -> Overrides:
        """The cells whose optimizer's settings have changed since, and their new ones."""
        changed = {t: t.hyper()[:-1] for t, old in self.hypers.items() if t.hyper() != old}

        def arrays() -> list[NDArray[Any]]:
            cells = [(table, at) for table in changed for at in range(len(table.record.cells))]
            handles = np.array([handle_of(table.record, at) for table, at in cells], np.int64)
            return [handles, np.array([changed[table] for table, _ in cells])] if cells else []

        return arrays


def non_finite(names: list[str]) -> NonFiniteGradient:
    return NonFiniteGradient(
        f"the gradient of {'table' if len(names) == 1 else 'tables'}"
        f" {', '.join(map(repr, names))} has a NaN or an infinity; no row changed"
    )


class Trainer:
    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.job, self.store = catalog, catalog.job, GradientStore(catalog)
        self.captured: GradientStore | None = None  # Takes its place during `autograd.grad`.
        self.calls = itertools.count()
        self.fused: dict[Any, int] = {}  # The tables to step as backward ends, and which pass.
        # While rb.prefetch runs, updates are deferred, and it is told of each.
        self.on_deferred: list[Callable[[], None]] = []
        self.ahead: list[tuple[tuple[Feature, ...], Ahead]] = []  # For its current batch.
        self.grad_modes: set[bool] = set()  # Those in which that batch's lookups were made.
        self.hints = Hints()
        self._layouts: dict[tuple[Feature, ...], Layout] = {}
        self._inspected: _Inspection | None = None
        self._skip: Task[Outcome] | None = None  # The last skip, until an optimizer claims it.

    def layout(self, features: tuple[Feature, ...]) -> Layout:
        layout = self._layouts.get(features)
        if layout is None or layout.version != self.catalog.version:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[features] = Layout(self.catalog, features)
        return layout

    def announce(self, coming: Sequence[tuple[BoundTable, NDArray[np.int64]]]) -> Task[None]:
        """Tell the shards of those tables' ids, without waiting."""
        features = tuple(Feature(str(at), str(at), own[0]) for at, own in enumerate(coming))
        return self.hints.send(self.layout(features), [ids.reshape(-1) for _, ids in coming])

    def keep(
        self, own: Contribution, gradient: torch.Tensor, is_final: bool, is_whole: bool
    ) -> tuple[Contribution, StepGradients | None]:
        """Copy a gradient, which others may change, by splitting it among the shards if possible.

        It `is_final` if it is to be stepped as it is. Also returns its messages, if it is alone.
        """
        own = own._replace(gradient=kept(gradient))
        with contextlib.suppress(Error):  # The step raises it again.
            if not isinstance(own.gradient, np.ndarray):
                if is_final:  # The values cross to the host while the rest of backward runs.
                    reduced = StepGradients([own], self.store.rank_weight).reduced[0]
                    own = own._replace(reduced=reduced)
            elif is_final or (is_whole and own.route.layout.is_unbounded()):
                gradients = StepGradients([own], self.store.rank_weight)
                return gradients.split_now(self.may_frame()), gradients
        is_copied = not is_shared(own.gradient, gradient)
        return own if is_copied else own._replace(gradient=np.array(own.gradient)), None

    def may_frame(self) -> bool:
        """Whether a gradient that comes now may well be sent as it is, with no other."""
        return not (self.job.connection.options.wire_type or self.store.owners())

    def inspect(self, owners: Sequence[Owner]) -> Outcome:
        """Stage gradients on every rank, to learn their norms and whether they are finite."""
        staged = self._find_inspection(owners)
        if staged is None:
            if not owners and self.job.peers == 1:
                return Outcome([], {}, "", idle=True)
            gradients, self._inspected = self.store.for_step(owners, {}), None
            with self.job.changing("update rows"):
                outcome = self._stage(Kind.STEPPED, gradients, want_norm=True)
            staged = self._note_inspection(outcome, skipped=False)
        norms = staged.outcome.squared_norms.items()
        scaled = {name: norm * staged.scales.get(name, 1.0) ** 2 for name, norm in norms}
        return staged.outcome._replace(squared_norms=scaled)

    def known_norm(self, table: BoundTable) -> float | None:
        """The squared norm that `inspect` would give a table, if it has that already."""
        staged = self._inspected
        if not staged or self._skip or staged.versions != self._versions():
            return None
        if table not in staged.hypers or staged.hypers[table][-1] != table.hyper()[-1]:
            return None
        return staged.outcome.squared_norms[table.name] * staged.scales.get(table.name, 1.0) ** 2

    def scale(self, owner: Owner, unscale: float = 1.0, clip: float = 1.0) -> None:
        self.store.scale(owner, unscale, clip)
        if unscale != 1:
            self.store.version += 1
        elif staged := self._inspected:
            staged.by_owner[owner] = staged.by_owner.get(owner, 1.0) * clip
            staged.scales[owner.bound.name] = staged.by_owner[owner]

    def zero(self, owners: Sequence[Owner]) -> None:
        """Drop gradients, on the shards too if they were staged."""
        self.store.zero(owners)
        staged = self._inspected.outcome.squared_norms if self._inspected else {}
        if any(owner.bound.name in staged for owner in owners):
            self._inspected = None
            self._note_thread()
            self.job.defer(self.job.steps.abandon)

    def step(
        self,
        owners: Sequence[Owner],
        factors: dict[Owner, float] | None = None,
        idle: Sequence[Owner] = (),
        fused: bool = False,
    ) -> None:
        """Apply gradients. With none, this rank still takes part in the others' step.

        The `idle` owners take the step even if their gradient is zero everywhere.
        """
        factors, staged = factors or {}, None if fused else self._find_inspection(owners)
        if staged:
            # Every rank must decide alike, so this goes by the verdict's tables.
            wanted = {owner.bound.name: factors.get(owner, 1.0) for owner in owners}
            names = staged.outcome.squared_norms.keys()
            if (wrong := [n for n in staged.outcome.non_finite if n in wanted]) or staged.skipped:
                self._inspected = None
                if wrong:
                    raise non_finite(wrong)
                return
            scales = {wanted.get(name, -1.0) * staged.scales.get(name, 1.0) for name in names}
            is_same = names <= wanted.keys() and all(owner.bound.name in names for owner in idle)
            is_open = self.job.steps.step.phase is Phase.STAGED
            if is_same and is_open and len(scales) == 1 and 0 <= min(scales) <= 1:
                return self._run(self._commit_staged, min(scales), staged.overrides())
        gradients = self.store.for_step(owners, factors, idle)
        if gradients.parts() or self.job.peers > 1:
            self._run(self._update, Kind.FUSED if fused else Kind.STEPPED, gradients)

    def skip(self) -> None:
        """Skip a step without waiting: the other ranks may need this one for DDP before staging."""
        self.job.claim("skip a step")
        if self.job.peers > 1:
            self._note_thread()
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
            self._update(Kind.STEPPED, StepGradients([own], self.store.rank_weight), Waiting.ALWAYS)

    def _find_inspection(self, owners: Sequence[Owner]) -> _Inspection | None:
        """Ranks that make the same calls get the same answer."""
        skip, self._skip = self._skip, None
        if skip and set(owners).isdisjoint(self.store.owners()) and skip.exception() is None:
            outcome = skip.result()
            if outcome.note != _FUSED:  # The others were in this very call.
                return self._note_inspection(outcome, skipped=True)
        if (staged := self._inspected) is None or staged.versions != self._versions():
            return None
        return staged if all(t.hyper()[-1] == old[-1] for t, old in staged.hypers.items()) else None

    def _note_thread(self) -> None:
        """Backward may be on autograd's own thread, so there a lookup's node names the thread."""
        if backward_pass_id() == -1:
            self.job.trainer_thread = threading.get_ident()

    def _versions(self) -> tuple[int, int]:
        return self.store.version, self.catalog.version

    def _note_inspection(self, outcome: Outcome, skipped: bool) -> _Inspection:
        tables = filter(None, map(self.catalog.bound.get, sorted(outcome.squared_norms)))
        hypers = {table: table.hyper() for table in tables}
        self._inspected = _Inspection(self._versions(), hypers, outcome, skipped)
        return self._inspected

    def _run(self, change: Callable[..., None], *args: Any) -> None:
        self._inspected = self._skip = None
        if self.on_deferred:
            self._note_thread()
            self.job.claim("update rows")
            self._defer(change, *args, Waiting.LATER)
        else:
            with stating_fate(False), self.job.changing("update rows"):
                self._note_thread()
                change(*args, Waiting.UNLESS_AHEAD)

    def _defer(self, change: Callable[..., None], *args: Any) -> None:
        self.job.defer_step(functools.partial(change, *args), self._notify)

    def _notify(self) -> None:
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
            raise non_finite(outcome.non_finite)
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
            raise non_finite(outcome.non_finite)
