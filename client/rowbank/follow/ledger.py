"""The gradients of a connection's followed tables, from backward until they are zeroed.

They stay as backward delivered them, so that a plain step costs what a fused one does. Only when
something reads or changes a table's `grad` are they summed by id, over all ranks.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist

from ..exchange.gradients import Contribution, StepGradients
from ..exchange.trainer import Trainer

_MOST_CONTRIBUTIONS = 64  # Beyond this they are summed, so that accumulating takes bounded memory.


class SparseRows(NamedTuple):
    """A table's gradient: zero but for `rows`, at the distinct, ascending `ids`."""

    ids: torch.Tensor
    rows: torch.Tensor


def summed(terms: list[SparseRows]) -> SparseRows:
    if len(terms) == 1:
        return terms[0]
    ids, places = torch.cat([term.ids for term in terms]).unique(return_inverse=True)
    rows = torch.cat([term.rows for term in terms])
    return SparseRows(ids, rows.new_zeros(len(ids), rows.shape[1]).index_add_(0, places, rows))


@dataclass(eq=False)
class Delivered:
    """A contribution, of which some features may have had no gradient or been zeroed since."""

    contribution: Contribution
    features: set[int] = field(default_factory=set)  # Those of its layout that have a gradient.
    tables: set[str] = field(default_factory=set)  # Those that have not been zeroed.

    def is_whole(self) -> bool:
        layout = self.contribution.route.layout
        return (len(self.features), len(self.tables)) == (len(layout.features), len(layout.tables))


class Ledger:
    """Tables are known by name. A gradient is in up to three forms at once, which add up."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._delivered: list[Delivered] = []
        self._own: dict[str, list[SparseRows]] = {}  # This rank's, summed by id.
        self._joint: dict[str, SparseRows] = {}  # All ranks' together, and the same on each.
        self._is_joint = False  # Nothing has been added or zeroed since the ranks last met.

    def add(self, delivered: Delivered) -> None:
        """Call again whenever more of its features have a gradient."""
        if delivered not in self._delivered:
            if len(self._delivered) >= _MOST_CONTRIBUTIONS:
                self._sum(self._delivered)
            self._delivered.append(delivered)
        self._is_joint = False

    def add_rows(self, name: str, rows: SparseRows) -> None:
        self._own[name] = [summed([*self._own.get(name, ()), rows])]
        self._is_joint = False

    def zero(self, name: str) -> None:
        for delivered in self._delivered:
            delivered.tables.discard(name)
        self._delivered = [delivered for delivered in self._delivered if delivered.tables]
        self._own.pop(name, None)
        self._joint.pop(name, None)
        self._is_joint = False

    def joint(self, name: str, dim: int) -> SparseRows:
        """The table's gradient over all ranks, which may be changed in place. Every rank calls."""
        if not self._is_joint:
            self._join()
        if name not in self._joint:
            ids = torch.empty(0, dtype=torch.int64, device="cpu")
            self._joint[name] = SparseRows(ids, ids.new_empty(0, dim, dtype=torch.float32))
        return self._joint[name]

    def replace(self, name: str, rows: SparseRows) -> None:
        was_joint = self._is_joint
        self.zero(name)
        self._joint[name], self._is_joint = rows, was_joint

    def own_sum(self, name: str) -> SparseRows | None:
        self._sum(self._delivered)
        return summed(self._own[name]) if name in self._own else None

    def for_step(
        self, names: Collection[str], plain: Collection[str]
    ) -> tuple[list[Contribution], dict[str, SparseRows]]:
        """What this rank sends for the named tables, each of it still to be weighted by rank.

        Contributions go as they are if all their tables are `plain`, which means needing no factor.
        """
        job, version = self._trainer.job, self._trainer.catalog.version
        wanted = [own for own in self._delivered if not own.tables.isdisjoint(names)]
        ready = [
            own
            for own in wanted
            if own.is_whole()
            and own.tables.issubset(plain)
            and own.contribution.route.layout.version == version
        ]
        self._sum([own for own in wanted if own not in ready])
        rows = {}
        for name in names:
            terms = list(self._own.get(name, ()))
            if joint := self._joint.get(name):  # Each rank sends its turn of these rows.
                turn = slice(job.team.rank % job.peers, None, job.peers)
                terms.append(
                    SparseRows(joint.ids[turn], joint.rows[turn] / self._trainer.rank_weight)
                )
            if terms:
                rows[name] = summed(terms)
        return [own.contribution for own in ready], rows

    def _sum(self, some: list[Delivered]) -> None:
        for delivered in some:
            features = delivered.contribution.route.layout.features
            live = {at for at in delivered.features if features[at].table.name in delivered.tables}
            for name, pair in StepGradients([delivered.contribution]).by_table(live).items():
                self._own.setdefault(name, []).append(SparseRows(*pair))
            delivered.features.clear()  # The backward pass that fills it may still be running.
        self._own = {name: [summed(terms)] for name, terms in self._own.items()}
        self._delivered = [delivered for delivered in self._delivered if delivered not in some]

    def _join(self) -> None:
        self._sum(self._delivered)
        ranks, weight = [self._own], self._trainer.rank_weight
        if self._trainer.job.peers > 1:
            ranks *= self._trainer.job.peers
            dist.all_gather_object(ranks, self._own)
        for name in {name for own in ranks for name in own}:
            ids, rows = summed([term for own in ranks for term in own.get(name, ())])
            earlier = [self._joint[name]] if name in self._joint else []
            self._joint[name] = summed([*earlier, SparseRows(ids, rows * weight)])
        self._own, self._is_joint = {}, True
