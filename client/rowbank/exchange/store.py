"""The gradients of a connection's tables, from backward until they are zeroed.

They stay as backward delivered them, divided among the shards, and scaling one only notes a
factor. They are summed by id only if a program reads or changes their elements.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from ..job.team import host_group
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from ..utils.torch_private import after_backward, backward_pass_id
from .gradients import Contribution, StepGradients
from .layout import Feature, Layout
from .rerouting import contribution_of

_MOST_EARLIER = 64  # Contributions of earlier passes. More are summed, to bound their memory.


class Owner(Protocol):
    """The parameter that a gradient belongs to. Several may stand for one table."""

    bound: BoundTable


class SparseRows(NamedTuple):
    """A table's gradient: zero but for `rows`, at the distinct, ascending `ids`."""

    ids: torch.Tensor
    rows: torch.Tensor


class Factors(NamedTuple):
    """As in a contribution."""

    unscale: float = 1.0
    clip: float = 1.0


@dataclass(eq=False)
class Delivered:
    """A contribution, of which some features may have had no gradient or been zeroed since."""

    contribution: Contribution
    backward: int  # The engine's number for the pass.
    owners: Sequence[Owner | None]  # For each feature of its layout, or None if it has no gradient.
    factors: dict[Owner, Factors]  # Of the owners that have not been zeroed.
    framed: StepGradients | None = None  # Its messages, in case it is alone in its step.

    def is_sendable(self, owners: Collection[Owner]) -> bool:
        """Whether it can go to the shards as it is, in a step of those owners."""
        records = self.contribution.route.layout.records.items()
        return (
            all(owner in self.factors and owner in owners for owner in self.owners)
            and len(set(self.factors.values())) == 1
            and all(table.record.generation == then.generation for table, then in records)
        )


def summed(owner: Owner, terms: list[SparseRows]) -> SparseRows:
    if len(terms) == 1:
        return terms[0]
    ids = torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *(t.ids for t in terms)])
    ids, places = ids.unique(return_inverse=True)
    total = ids.new_zeros(len(ids), owner.bound.spec.dim, dtype=torch.float32)
    return SparseRows(
        ids, total.index_add_(0, places, torch.cat([total[:0], *(t.rows for t in terms)]))
    )


class GradientStore:
    """A gradient is in up to three forms at once, which add up."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._job = catalog, catalog.job
        self.version = 0  # Rises with every change but `scale`.
        self._delivered: list[Delivered] = []
        self._own: dict[Owner, dict[int, SparseRows]] = {}  # This rank's sums, by backward pass.
        self._joint: dict[Owner, SparseRows] = {}  # All ranks' together, and the same on each.
        self._is_joint = False  # Nothing has been added or zeroed since the ranks last met.
        self._unfinished: set[int] = set()  # Backward passes that are running, or have failed.

    @property
    def rank_weight(self) -> float:
        """What this rank's gradients are multiplied by."""
        return 1 / self._job.peers if self._job.connection.options.reduction == "mean" else 1.0

    def watch(self, backward: int) -> None:
        """Call this in a backward pass that adds gradients, so that they go if it fails."""
        if backward not in self._unfinished:
            self._unfinished.add(backward)
            after_backward(lambda: self._unfinished.discard(backward))

    def drop_failed(self) -> None:
        if self._unfinished and backward_pass_id() == -1:
            failed, self._unfinished = self._unfinished, set()
            self._delivered = [one for one in self._delivered if one.backward not in failed]
            for owner, passes in list(self._own.items()):
                if kept := {key: rows for key, rows in passes.items() if key not in failed}:
                    self._own[owner] = kept
                else:
                    del self._own[owner]
            self.version += 1

    def owners(self) -> list[Owner]:
        """Those that have a gradient."""
        self.drop_failed()
        delivered = (owner for one in self._delivered for owner in one.factors)
        return list(dict.fromkeys([*delivered, *self._own, *self._joint]))

    def add(self, delivered: Delivered) -> None:
        """Call again whenever more of its features have a gradient."""
        if delivered not in self._delivered:
            earlier = [one for one in self._delivered if one.backward != delivered.backward]
            if len(earlier) >= _MOST_EARLIER:
                self._sum(earlier)
            self._delivered.append(delivered)
        self.version, self._is_joint = self.version + 1, False

    def add_rows(self, owner: Owner, backward: int, rows: SparseRows) -> None:
        """Only the latest pass is kept apart from the others."""
        passes = self._own.get(owner, {})
        same = [passes.pop(backward)] if backward in passes else []
        self._own[owner] = {-1: summed(owner, list(passes.values()))} if passes else {}
        self._own[owner][backward] = summed(owner, [*same, rows])
        self.version, self._is_joint = self.version + 1, False

    def take(self, owner: Owner, backward: int) -> SparseRows:
        """Remove what that pass has given the owner on this rank, and return it."""
        self._sum([one for one in self._delivered if one.backward == backward], [owner])
        return self._own.get(owner, {}).pop(backward, None) or summed(owner, [])

    def zero(self, owners: Sequence[Owner]) -> bool:
        """Returns whether any had a gradient."""
        held: list[Any] = [*(one.factors for one in self._delivered), self._own, self._joint]
        if found := [forms.pop(owner) for forms in held for owner in owners if owner in forms]:
            self._delivered = [one for one in self._delivered if one.factors]
            self.version += 1
        self._is_joint = False
        return bool(found)

    def scale(self, owner: Owner, unscale: float = 1.0, clip: float = 1.0) -> None:
        for one in self._delivered:
            if old := one.factors.get(owner):
                one.factors[owner] = Factors(old.unscale * unscale, old.clip * clip)
        for sums in filter(None, [*self._own.get(owner, {}).values(), self._joint.get(owner)]):
            sums.rows.mul_(unscale * clip)

    def own_sum(self, owner: Owner) -> SparseRows:
        """This rank's gradient."""
        self.drop_failed()
        self._sum(self._delivered, [owner])
        terms = [*self._own.get(owner, {}).values(), self._joint.get(owner)]
        return summed(owner, list(filter(None, terms)))

    def joint(self, owner: Owner) -> SparseRows:
        """The gradient over all ranks. Every rank calls this, and any change must be `replace`d."""
        self.drop_failed()
        if not self._is_joint:
            self._join()
        return self._joint.get(owner) or summed(owner, [])

    def replace(self, owner: Owner, rows: SparseRows) -> None:
        was_joint = self._is_joint
        self.zero([owner])
        self._joint[owner], self._is_joint, self.version = rows, was_joint, self.version + 1

    def for_step(
        self, owners: Sequence[Owner], factor: dict[Owner, float], idle: Sequence[Owner] = ()
    ) -> StepGradients:
        """What this rank sends. The `idle` owners take the step even if they have no gradient."""
        self.drop_failed()
        chosen, job = set(owners), self._job
        wanted = [one for one in self._delivered if not chosen.isdisjoint(one.factors)]
        ready = [
            one
            for one in wanted
            if one.is_sendable(chosen) and len({factor.get(o, 1.0) for o in one.factors}) == 1
        ]
        self._sum([one for one in wanted if one not in ready], chosen)
        contributions, sent = [], set[Owner]()
        for one in ready:
            owner, (unscale, clip) = next(iter(one.factors.items()))
            clip *= factor.get(owner, 1.0)
            contributions.append(one.contribution._replace(unscale=unscale, clip=clip))
            sent.update(one.factors)
        rows, unsent = {}, set(idle) - sent
        for owner in owners if self._own or self._joint or unsent else ():
            terms = list(self._own.get(owner, {}).values())
            if joint := self._joint.get(owner):  # Each rank sends its turn of these rows.
                turn = slice(job.team.rank % job.peers, None, job.peers)
                terms.append(SparseRows(joint.ids[turn], joint.rows[turn] / self.rank_weight))
            if terms or owner in unsent:
                ids, values = summed(owner, terms)
                rows[owner] = (ids, values * factor.get(owner, 1.0))
        if rows:
            features = [Feature(str(at), str(at), owner.bound) for at, owner in enumerate(rows)]
            own = contribution_of(job, Layout(self._catalog, features), list(rows.values()))
            contributions.append(own._replace(order=2**63, is_sum=True))
        elif len(ready) == 1 and ready[0].framed and contributions[0][3:5] == Factors():
            ready[0].framed.read_settings()
            return ready[0].framed
        return StepGradients(contributions, self.rank_weight)

    def _sum(self, some: list[Delivered], only: Collection[Owner] | None = None) -> None:
        for one in some:
            groups: dict[Factors, dict[str, Owner]] = {}
            for owner in [owner for owner in one.factors if only is None or owner in only]:
                groups.setdefault(one.factors.pop(owner), {})[owner.bound.name] = owner
            for factors, named in groups.items():
                own = one.contribution._replace(reduced=None, **factors._asdict())
                live = {at for at, o in enumerate(one.owners) if o and o.bound.name in named}
                for name, pair in StepGradients([own]).by_table(live).items():
                    self.add_rows(named[name], one.backward, SparseRows(*pair))
                    self.version -= 1  # The gradient is the same.
        self._delivered = [one for one in self._delivered if one.factors]

    def _join(self) -> None:
        self._sum(self._delivered)
        own = {o.bound.name: summed(o, list(sums.values())) for o, sums in self._own.items()}
        owners, ranks = {owner.bound.name: owner for owner in self._own}, [own] * self._job.peers
        if len(ranks) > 1:
            dist.all_gather_object(ranks, own, host_group())
        for name in {name for sums in ranks for name in sums}:
            owner = owners.get(name) or next(iter(self._catalog.bound[name].parameters))
            ids, rows = summed(owner, [sums[name] for sums in ranks if name in sums])
            earlier = [self._joint[owner]] if owner in self._joint else []
            self._joint[owner] = summed(owner, [*earlier, SparseRows(ids, rows * self.rank_weight)])
        self._own, self._is_joint = {}, True
