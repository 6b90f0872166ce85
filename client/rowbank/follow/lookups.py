"""`F.embedding` and `F.embedding_bag` on a followed table, alone or several in one lookup."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import InvalidInput

from ..checks import integer_array
from ..exchange.gradients import Contribution, kept
from ..exchange.inputs import Inputs, offsets_of
from ..exchange.lookup import Request
from ..torch_private import backward_pass_id
from .graph import attach, attach_rows, trains
from .ledger import Delivered
from .table import FollowedTable, Wanted


class TableCall(NamedTuple):
    """How a module calls a table, apart from the ids."""

    table: FollowedTable
    mode: str | None = None  # "sum" or "mean", or None for a row for each id.
    padding: int | None = None
    include_last_offset: bool = False


class Bagged(NamedTuple):
    """A call's ids on the host, with where each bag starts and where the last one ends."""

    use: TableCall
    ids: NDArray[np.int64]
    edges: NDArray[np.int64] | None  # None if each id is alone.

    def matches(self, other: "Bagged") -> bool:
        same_bags = self.edges is other.edges or np.array_equal(self.edges, other.edges)  # type: ignore[arg-type]
        return self.use == other.use and same_bags and np.array_equal(self.ids, other.ids)


def bagged(
    use: TableCall, ids: NDArray[np.int64], offsets: NDArray[np.int64] | None
) -> Bagged | None:
    """None if torch should judge these offsets, which it may refuse."""
    if use.mode is None:
        return Bagged(use, ids.reshape(-1), None)
    if ids.ndim == 2 and offsets is None:
        return Bagged(use, ids.reshape(-1), np.arange(len(ids) + 1) * ids.shape[1])
    if ids.ndim != 1 or offsets is None or offsets.ndim != 1:
        return None
    edges = offsets if use.include_last_offset else np.append(offsets, len(ids))
    rising = (
        len(edges) > 1 and edges[0] == 0 and edges[-1] == len(ids) and (np.diff(edges) >= 0).all()
    )
    return Bagged(use, ids, edges) if rising else None


class JointLookup:
    """The rows for several calls, fetched together. Each call's output is taken when it is made."""

    def __init__(self, calls: Sequence[Bagged], weights: torch.Tensor | None = None) -> None:
        """Only a call that is alone may have `weights`."""
        self.calls, self._follower = calls, calls[0].use.table.follower
        self._wanted = tuple(
            Wanted(
                f"{use.table.name} ({at})" if at else use.table.name,
                use.table,
                use.mode == "mean",
                trains(use.table),
            )
            for at, (use, _, _) in enumerate(calls)
        )
        ids, lengths = [], []
        for use, own, edges in calls:
            if edges is not None and use.padding is not None:
                real = own != use.padding
                own, edges = own[real], offsets_of(real)[edges]  # type: ignore[arg-type]
                weights = (
                    None if weights is None else weights[torch.from_numpy(real).to(weights.device)]
                )
            ids.append(own)
            lengths.append(np.ones(len(own), np.int64) if edges is None else np.diff(edges))
        keys, strides = tuple(one.key for one in self._wanted), np.array(list(map(len, lengths)))
        offsets, devices = (
            offsets_of(np.concatenate(lengths)),
            {c.use.table.parameter.device for c in calls},
        )
        device = devices.pop() if len(devices) == 1 else torch.device("cpu")
        inputs = Inputs(keys, np.concatenate(ids), offsets, strides, device, weights)
        self._lookup, out = self._follower.look_up(self._wanted, Request(inputs, blocks=True))
        self._out, self._changes = out, self._follower.trainer.job.changes
        self._starts = self._lookup.route.shape.starts.tolist()
        self._order = next(self._follower.trainer.calls)
        self._delivered: tuple[int, Delivered] | None = None

    def is_current(self, at: int) -> bool:
        unchanged = self._changes == self._follower.trainer.job.changes
        return unchanged and self._wanted[at].trains == trains(self._wanted[at].table)

    def output(self, at: int, ids: torch.Tensor) -> torch.Tensor:
        """Call `at`'s result, as torch would give it for those ids. Take each at most once."""
        (use, values, edges), start = self.calls[at], self._starts[at]
        shape = (*(ids.shape if edges is None else [len(edges) - 1]), use.table.dim)
        span = slice(start, start + (len(values) if edges is None else shape[0]) * shape[-1])
        out = self._out[span].view(shape)
        # Each output is a tensor of its own, so that changing one in place is no change to another.
        out = torch.from_numpy(out.numpy()) if out.is_cpu else out.clone()
        if self._wanted[at].trains:
            padded = None if edges is not None or use.padding is None else values == use.padding
            out = attach(
                out, [use.table], lambda gradient: self._deliver(at, span, padded, gradient)
            )
        return placed(out, use.table, ids)

    def _deliver(self, at: int, span: slice, padded: Any, gradient: torch.Tensor) -> None:
        """The calls' gradients in one backward pass fill one contribution."""
        task, ledger = backward_pass_id(), self._follower.ledger
        route = self._lookup.gradient_route
        if self._delivered is None or self._delivered[0] != task:
            buffer = kept(self._out.new_zeros(route.shape.size))
            self._delivered = task, Delivered(Contribution(self._order, route, buffer))
        delivered, table = self._delivered[1], self._wanted[at].table
        buffer = delivered.contribution.gradient
        whole = torch.from_numpy(buffer) if isinstance(buffer, np.ndarray) else buffer.tensor
        block = whole[span].view(-1, table.dim)
        block.copy_(gradient.detach().reshape(block.shape))
        if padded is not None:
            block.masked_fill_(
                torch.from_numpy(padded).to(block.device, non_blocking=True)[:, None], 0
            )
        delivered.features.add(route.layout.names.index(self._wanted[at].key))
        delivered.tables.add(table.name)
        ledger.add(delivered)


def output_device(table: FollowedTable, ids: torch.Tensor) -> torch.device:
    """The parameter's, unless only the ids have left the host."""
    return ids.device if table.parameter.is_cpu else table.parameter.device


def placed(out: torch.Tensor, table: FollowedTable, ids: torch.Tensor) -> torch.Tensor:
    return out.to(output_device(table, ids), table.parameter.dtype)


def host_ids(table: FollowedTable, ids: Any) -> NDArray[np.int64]:
    if not isinstance(ids, torch.Tensor) or ids.is_nested or ids.dtype == torch.bool:
        raise InvalidInput(f"the ids for table {table.name!r} must be a plain tensor of integers")
    return integer_array(ids, f"the ids for table {table.name!r}")


def on_own_rows(
    func: Any, table: FollowedTable, ids: torch.Tensor, settings: dict[str, Any]
) -> Any:
    """Run torch's function on just the rows that it needs, for settings that the shards lack."""
    distinct, places = np.unique(host_ids(table, ids), return_inverse=True)
    table.bound.check_ids(distinct)
    rows = placed(table.read(distinct), table, ids)
    if (limit := settings.pop("max_norm", None)) is not None:
        before, every = rows.clone(), torch.arange(len(rows), device=rows.device)
        torch.embedding_renorm_(rows, every, limit, settings.get("norm_type", 2.0))
        if (changed := (rows != before).any(1)).any():
            table.write(distinct[changed.cpu().numpy()], rows[changed], together=False)
    padding = np.flatnonzero(distinct == settings["padding_idx"])
    settings |= {"padding_idx": int(padding[0]) if len(padding) else None, "sparse": False}
    rows = attach_rows(rows, table, distinct) if trains(table) else rows
    return func(torch.from_numpy(places.reshape(ids.shape)).to(rows.device), rows, **settings)
