"""A followed table, and what all the followed tables of one connection share."""

import functools
import gc
import logging
import sys
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import Error, InvalidInput
from rowbank_proto.sizes import format_size

from ..checks import ROW_TYPES
from ..direct.handle import TableHandle
from ..direct.table_array import MAX_WHOLE_BYTES
from ..exchange.gradients import Contribution
from ..exchange.layout import Feature, Layout
from ..exchange.lookup import Lookup, Request
from ..exchange.rerouting import contribution_of
from ..exchange.trainer import Pending, Trainer
from ..job.team import awaits_group
from ..tables.bound import BoundTable
from ..tables.rows import RowBlock, check_finite, write_rows
from .ledger import Ledger, SparseRows

log = logging.getLogger("rowbank")

_CHUNK_VALUES = 4 << 20
_MOST_LAYOUTS = 1024
REAL_SHAPE = (1, 1, 1)  # No matrix broadcasts to this, so code that bypasses rowbank fails loudly.

_followers: "weakref.WeakValueDictionary[Trainer, Follower]" = weakref.WeakValueDictionary()


class Wanted(NamedTuple):
    """One feature of a lookup."""

    key: str
    table: "FollowedTable"
    mean: bool
    trains: bool


class FollowedTable:
    """The link between a parameter, whose real storage is one element, and its rows."""

    def __init__(
        self, follower: "Follower", bound: BoundTable, parameter: Any, sparse: bool
    ) -> None:
        self.follower, self.bound, self.name = follower, bound, bound.name
        self.parameter = parameter
        self.sparse = sparse  # DDP expects a sparse gradient of a module that has `sparse=True`.
        self.declared_rows, self.dim = parameter.shape
        self.is_provisional = awaits_group()  # Rank 0 may yet replace the table that it found.
        self.stepping: FrameType | None = None  # The torch optimizer's `step`, while it runs.
        self.state: Any = None  # What `stepping.py` remembers of the optimizer's state.
        self._whole: tuple[Any, torch.Tensor] | None = None
        self._logged: set[str] = set()

    @property
    def shape(self) -> torch.Size:
        return torch.Size([max(self.bound.spec.num_embeddings, self.declared_rows), self.dim])

    @property
    def handle(self) -> TableHandle:
        return TableHandle(self.follower.trainer, self.ready())

    def ready(self) -> BoundTable:
        """The stored table, found again once the ranks have formed their job."""
        if self.is_provisional and not awaits_group():
            catalog = self.follower.trainer.catalog
            self.bound, self.is_provisional = catalog.bind(catalog.find([self.name])[0]), False
        return self.bound

    def log_once(self, message: str, *args: Any) -> None:
        if message not in self._logged:
            self._logged.add(message)
            log.warning(f"table %r {message}", self.name, *args)

    def is_being_stepped(self) -> bool:
        """The optimizer's own code must see no gradient, since the shards have applied it."""
        frame: FrameType | None = sys._getframe() if self.stepping else None
        while frame and frame is not self.stepping:
            frame = frame.f_back
        self.stepping = frame
        return frame is not None

    def leaf_gradient(self) -> torch.Tensor:
        """What autograd accumulates in the real parameter, so that torch sees it has a gradient."""
        zero = torch.zeros(REAL_SHAPE, dtype=self.parameter.dtype, device=self.parameter.device)
        return zero.to_sparse(1) if self.sparse else zero

    def check_whole(self, rows: int | None = None) -> None:
        """Refuse to bring the whole table, or that many of its rows, into this process."""
        size = 4 * self.dim * (self.shape[0] if rows is None else rows)
        if size > MAX_WHOLE_BYTES or (rows is None and not self.bound.spec.num_embeddings):
            why = f"would take {format_size(size)}, and the limit is {format_size(MAX_WHOLE_BYTES)}"
            raise InvalidInput(
                f"this uses all of table {self.name!r} at once, which"
                f" {why if size > MAX_WHOLE_BYTES else 'has open ids'}. Use its rows by id; save it"
                " with cluster.save and rb.dense_state_dict, or rowbank.lightning.SaveTables;"
                " initialise it with 'init' in overrides; or keep it local with exclude="
            )

    def read(self, ids: NDArray[np.int64] | None, pinned: bool = False) -> torch.Tensor:
        """The rows of distinct ids, or all of them, in the parameter's type and on its device.

        A whole table is kept until the next change. If other processes may change it unseen, that
        copy serves only `pinned` reads, which are for its address.
        """
        job, parameter = self.follower.trainer.job, self.parameter
        if ids is not None:
            return self.handle.read(ids).to(parameter.device, parameter.dtype)
        stamp = (
            job.changes,
            self.ready().record.generation,
            self.shape,
            parameter.dtype,
            parameter.device,
        )
        sees_all = job.is_synchronous and job.epoch > 0
        if self._whole is None or self._whole[0] != stamp or not (pinned or sees_all):
            self.check_whole()
            self.log_once(
                "is used whole, so all its %d rows are fetched after each change", self.shape[0]
            )
            self._whole = stamp, self.read(np.arange(self.shape[0]))
        return self._whole[1]

    def resize(self, rows: int) -> None:
        self.declared_rows = rows
        if self.bound.spec.num_embeddings and not awaits_group():
            self.handle.resize(rows)

    def forget_whole(self) -> None:
        self._whole = None

    def write(
        self, ids: NDArray[np.int64] | None, rows: torch.Tensor, together: bool = True
    ) -> None:
        """Replace weights, keeping their state. If `together`, every rank calls and rank 0 writes.

        That is what copies of a parameter under DDP do: each rank changes its own in the same way.
        """
        self._whole = None
        bound, job = self.ready(), self.follower.trainer.job
        step = max(_CHUNK_VALUES // self.dim, 1)

        def blocks() -> Any:
            for start in range(0, len(rows), step):
                chunk = (
                    rows[start : start + step].detach().to("cpu", ROW_TYPES[bound.spec.row_type])
                )
                own = (
                    np.arange(start, start + len(chunk))
                    if ids is None
                    else ids[start : start + step]
                )
                yield RowBlock(own, chunk.contiguous())

        def attempt() -> None:
            bound.check()
            for block in blocks():
                write_rows(job.connection, bound.record, block, weights_only=True)

        def write() -> None:
            with job.changing(f"write to table {self.name!r}"):
                self.follower.trainer.catalog.following(attempt)

        for block in blocks():
            check_finite(self.name, block.ids, block.weights)
        if not awaits_group():
            job.on_rank_zero(write) if together else write()


class Follower:
    """Looks up and steps the followed tables of one connection."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.ledger = trainer, Ledger(trainer)
        self.marked: dict[FollowedTable, None] = {}  # Those to step as this backward pass ends.
        self._tables: weakref.WeakValueDictionary[str, FollowedTable] = (
            weakref.WeakValueDictionary()
        )
        self._layouts: dict[tuple[Wanted, ...], Layout] = {}

    @classmethod
    def of(cls, trainer: Trainer) -> "Follower":
        return _followers.setdefault(trainer, cls(trainer))

    def check_unused(self, names: Sequence[str]) -> None:
        """Two models, such as a teacher and a student, easily have modules at the same path."""
        if set(names) & set(self._tables):
            self._layouts.clear()
            gc.collect()  # The other model may be one that nobody uses any more.
        for name in names:
            if name in self._tables and not self._tables[name].bound.gone:
                raise InvalidInput(
                    f"another model on this connection follows table {name!r}. Give this one's"
                    " table its own 'name' in overrides, or pass if_exists='reset' to replace it"
                )

    def adopt(self, table: FollowedTable) -> FollowedTable:
        self._tables[table.name] = table
        self.ledger.zero(table.name)
        return table

    def layout(self, wanted: tuple[Wanted, ...]) -> Layout:
        bounds = [one.table.ready() for one in wanted]
        layout, catalog = self._layouts.get(wanted), self.trainer.catalog
        if layout is None or layout.version != catalog.version:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            features = [Feature(w.key, w.key, b, w.mean, w.trains) for w, b in zip(wanted, bounds)]
            layout = self._layouts[wanted] = Layout(catalog, features)
        return layout

    def look_up(self, wanted: tuple[Wanted, ...], request: Request) -> tuple[Lookup, torch.Tensor]:
        job, trains = self.trainer.job, any(one.trains for one in wanted)
        if trains and awaits_group():  # Claiming the namespace now would fence rank 0.
            trains = False
        elif trains:
            job.claim("train")
        job.drain()
        return self.trainer.catalog.following(
            functools.partial(self._fetch, wanted, request, trains)
        )

    def step(self, factors: dict[FollowedTable, float], idle: Sequence[FollowedTable] = ()) -> None:
        """Apply the tables' gradients, each times its factor. Every rank calls this.

        The `idle` tables take the step even if their gradient is zero everywhere.
        """
        if awaits_group():
            raise Error(
                "this is one of several ranks, by WORLD_SIZE, but it has no process group; call"
                " init_process_group before the first step, or unset WORLD_SIZE to train alone"
            )
        tables = {table.name: table for table in factors}
        plain = {table.name for table, factor in factors.items() if factor == 1}
        contributions, rows = self.ledger.for_step(tables, plain)
        sent = {bound.name for own in contributions for bound in own.route.layout.tables}
        for table in idle:
            if table.name not in sent and table.name not in rows:
                ids = torch.empty(0, dtype=torch.int64, device="cpu")
                rows[table.name] = SparseRows(ids, ids.new_empty(0, table.dim, dtype=torch.float32))
        if rows:
            scaled = {
                tables[n]: own._replace(rows=own.rows * factors[tables[n]])
                for n, own in rows.items()
            }
            contributions.append(self._routed(scaled))
        for table in factors:
            table.forget_whole()
            table.ready().check(training=True)
        self.trainer.step([Pending(False, [table.bound for table in factors], contributions)])

    def _fetch(
        self, wanted: tuple[Wanted, ...], request: Request, trains: bool
    ) -> tuple[Lookup, torch.Tensor]:
        lookup = Lookup(self.trainer.job, self.layout(wanted), request, trains)
        lookup.send()
        return lookup, lookup.gather()

    def _routed(self, rows: dict[FollowedTable, SparseRows]) -> Contribution:
        """Summed gradients as the contribution of a lookup that had one bag for each id."""
        layout = self.layout(tuple(Wanted(table.name, table, False, True) for table in rows))
        own = contribution_of(self.trainer.job, layout, list(rows.values()))
        return own._replace(order=next(self.trainer.calls))
