"""Looking rows up: one call to each shard for any number of features, and `F.embedding`."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch.autograd import forward_ad

from rowbank_proto.errors import InvalidInput

from ..exchange.ahead import Ahead
from ..exchange.gradients import Contribution
from ..exchange.inputs import Inputs
from ..exchange.layout import Feature
from ..exchange.lookup import Lookup, Request
from ..exchange.store import Delivered, Factors, GradientStore
from ..job.team import awaits_group
from ..utils.checks import integer_array
from ..utils.torch_private import backward_pass_id, is_inside_function, native
from ..utils.tracing import refuse_tracing
from .graph import attach, attach_rows, trains
from .table import RemoteTable, Stepper


class Wanted(NamedTuple):
    """One feature of a lookup."""

    key: str  # In the input.
    name: str  # In the output.
    table: RemoteTable
    mean: bool = False


class PlannedLookup(NamedTuple):
    """A lookup that is yet to be made. Its tables are of one connection."""

    wanted: Sequence[Wanted]
    request: Request

    def features(self) -> tuple[Feature, ...]:
        """Check that the lookup may be made, and say which features will train."""
        trainer, grad_mode = self.wanted[0].table.trainer, torch.is_grad_enabled()
        trainer.job.connection.check()
        trainer.store.drop_failed()
        if is_inside_function():
            for _, _, table, _ in self.wanted:
                if table.stepper is Stepper.BACKWARD and table.is_trainable() and not grad_mode:
                    raise _reentrant(table)
        features = tuple(
            Feature(key, name, table.readable(), mean, grad_mode and table.is_trainable())
            for key, name, table, mean in self.wanted
        )
        if _will_train(features):
            trainer.job.claim("train")
            for bound in trainer.layout(features).in_doubt:
                bound.check(training=any(f.trainable and f.table is bound for f in features))
        return features

    def start(self, exact: bool) -> tuple[tuple[Feature, ...], Ahead]:
        """Begin it in the background, for `Trainer.ahead`."""
        features = self.features()
        make = functools.partial(self._lookup, features)
        return features, Ahead(self.wanted[0].table.trainer.job, self.request, make, exact)

    def fetch(self) -> tuple[Lookup, torch.Tensor]:
        """The rows, outside the graph."""
        features, request, trainer = self.features(), self.request, self.wanted[0].table.trainer
        trainer.grad_modes.add(torch.is_grad_enabled())
        for begun, ahead in trainer.ahead:
            if begun == features and ahead.matches(request):
                found = ahead.take(request)
                if found and found[0].route.layout.version == trainer.catalog.version:
                    return found

        def attempt() -> tuple[Lookup, torch.Tensor]:
            (lookup := self._lookup(features, request)).send()
            return lookup, lookup.gather()

        trainer.job.drain()
        return trainer.catalog.following(attempt)

    def run(self) -> tuple[Lookup, torch.Tensor]:
        """The rows, in FP32 on the inputs' device, as a result of their tables."""
        inputs, trainer = self.request.inputs, self.wanted[0].table.trainer
        if (
            inputs.weights is not None
            and forward_ad.unpack_dual(inputs.weights).tangent is not None
        ):
            raise InvalidInput(
                "forward-mode gradients cannot pass through a rowbank lookup's per-sample weights;"
                " look the rows up with an Embedding, and weigh and sum them in torch"
            )
        lookup, out = self.fetch()
        out, features = out.to(inputs.device, non_blocking=True), lookup.route.layout.features
        owners = [one.table for one, feature in zip(self.wanted, features) if feature.trainable]
        tables, is_recomputed = list(dict.fromkeys(owners)), backward_pass_id() != -1
        blank = Contribution(next(trainer.calls), lookup.gradient_route, np.empty(0, np.float32))

        def deliver(store: GradientStore, gradient: Any, live: Any, is_final: bool) -> None:
            for table in live if is_recomputed else ():
                if table.stepper is Stepper.BACKWARD:
                    raise _reentrant(table)
            own, framed = trainer.keep(blank, gradient, is_final, len(live) == len(tables))
            factors = dict.fromkeys(live, Factors())
            store.add(Delivered(own, backward_pass_id(), owners, factors, framed))

        if lookup.learns_weights and torch.is_grad_enabled():
            assert inputs.weights is not None
            return lookup, attach(out, tables, deliver, (inputs.weights, lookup.weigher()))
        return lookup, attach(out, tables, deliver) if tables else out

    def _lookup(self, features: tuple[Feature, ...], request: Request) -> Lookup:
        trainer = self.wanted[0].table.trainer
        return Lookup(trainer.job, trainer.layout(features), request, _will_train(features))


def _will_train(features: Sequence[Feature]) -> bool:
    """A rank that claimed the namespace before it had a process group would fence rank 0."""
    return any(feature.trainable for feature in features) and not awaits_group()


def _reentrant(table: RemoteTable) -> InvalidInput:
    return InvalidInput(
        f"table {table.name!r} is updated during backward, so it cannot be inside reentrant"
        " activation checkpointing, whose nested backward passes would split the step; pass"
        " use_reentrant=False, or use fused=False"
    )


class TableUse(NamedTuple):
    """How a module calls a table, apart from the ids."""

    table: RemoteTable
    mode: str | None = None  # "sum" or "mean", or None for a row for each id.
    padding: int | None = None
    include_last_offset: bool = False
    is_hinted: bool = False  # Its ids alone do not give its output, so it can only be announced.


class Bagged(NamedTuple):
    """A call's ids on the host, with where each bag starts and where the last one ends."""

    use: TableUse
    ids: NDArray[np.int64]
    edges: NDArray[np.int64] | None  # None if each id is alone.

    def matches(self, other: "Bagged") -> bool:
        same_bags = self.edges is other.edges or np.array_equal(self.edges, other.edges)  # type: ignore[arg-type]
        return self.use == other.use and same_bags and np.array_equal(self.ids, other.ids)

    def call(self, like: torch.Tensor, weights: torch.Tensor | None = None) -> PlannedLookup:
        """`like` is the tensor that had the ids."""
        (table, mode, padding, *_), ids, edges = self
        offsets = np.arange(len(ids) + 1) if edges is None else edges
        weights = None if weights is None else weights.reshape(-1)
        strides, device = np.array([len(offsets) - 1]), output_device(table, like)
        inputs = Inputs((table.name,), ids, offsets, strides, device, weights, None, like.device)
        if edges is not None and padding is not None:
            inputs, padding = inputs.without(padding), None
        wanted = Wanted(table.name, table.name, table, mode == "mean")
        return PlannedLookup([wanted], Request(inputs, padding=padding))

    def shaped(self, out: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """The rows, as torch would give them."""
        table = self.use.table
        shape = like.shape if self.edges is None else [len(self.edges) - 1]
        return placed(out.view(*shape, table.dim), table, like)


def bagged(
    use: TableUse, ids: NDArray[np.int64], offsets: NDArray[np.int64] | None
) -> Bagged | None:
    """None if these are not the offsets of plain bags."""
    if use.mode is None:
        return Bagged(use, ids.reshape(-1), None)
    if ids.ndim == 2 and offsets is None:
        return Bagged(use, ids.reshape(-1), np.arange(len(ids) + 1) * ids.shape[1])
    if ids.ndim != 1 or offsets is None or offsets.ndim != 1:
        return None
    edges = offsets.copy() if use.include_last_offset else np.append(offsets, len(ids))
    rising = len(edges) and edges[0] == 0 and edges[-1] == len(ids) and (np.diff(edges) >= 0).all()
    return Bagged(use, ids, edges) if rising else None


def read_arguments(table: RemoteTable, ids: Any, settings: dict[str, Any]) -> Bagged | None:
    """The call that `F.embedding` makes or, if `settings` has a mode, `F.embedding_bag`.

    None if the shards lack a setting, or if torch should judge the arguments.
    """
    refuse_tracing(table.name)
    mode, padding, offsets = map(settings.get, ("mode", "padding_idx", "offsets"))
    if padding is not None and table.shape[0]:
        if not -table.shape[0] <= padding < table.shape[0]:
            raise InvalidInput(f"padding_idx {padding} is outside table {table.name!r}")
        padding = settings["padding_idx"] = padding % table.shape[0]
    if offsets is not None:
        offsets = integer_array(offsets, f"the offsets for table {table.name!r}")
    use = TableUse(table, mode, padding, bool(settings.get("include_last_offset")))
    usual = mode in (None, "sum", "mean") and settings.get("max_norm") is None
    if (weights := settings.get("per_sample_weights")) is not None:
        usual = usual and mode == "sum" and weights.shape == ids.shape
    call = bagged(use, host_ids(table, ids), offsets)
    return call if usual and not settings.get("scale_grad_by_freq") else None


def output_device(table: RemoteTable, ids: torch.Tensor | Inputs) -> torch.device:
    """The parameter's, unless only the ids have left the host."""
    with native():
        return ids.device if table.parameter.is_cpu else table.parameter.device


def placed(out: torch.Tensor, table: RemoteTable, ids: torch.Tensor) -> torch.Tensor:
    with native():
        dtype = table.compute_dtype or table.parameter.dtype
    return out.to(output_device(table, ids), dtype)


def host_ids(table: RemoteTable, ids: Any) -> NDArray[np.int64]:
    if not isinstance(ids, torch.Tensor) or ids.is_nested or ids.dtype == torch.bool:
        raise InvalidInput(f"the ids for table {table.name!r} must be a plain tensor of integers")
    return integer_array(ids, f"the ids for table {table.name!r}")


def on_own_rows(table: RemoteTable, ids: torch.Tensor, settings: dict[str, Any]) -> Any:
    """Run torch's function on just the rows that it needs."""
    distinct, places = np.unique(host_ids(table, ids), return_inverse=True)
    table.bound.check_ids(distinct)
    rows = placed(table.read(distinct), table, ids)
    if (limit := settings.pop("max_norm", None)) is not None:
        before, every = rows.clone(), torch.arange(len(rows), device=rows.device)
        torch.embedding_renorm_(rows, every, limit, settings.get("norm_type", 2.0))
        if (changed := (rows != before).any(1)).any():
            table.write(distinct[changed.cpu().numpy()], rows[changed], together=False)
    padding = np.flatnonzero(distinct == settings.get("padding_idx"))
    settings |= {"padding_idx": int(padding[0]) if len(padding) else None, "sparse": False}
    rows = attach_rows(rows, table, distinct) if trains(table) else rows
    func = F.embedding_bag if "mode" in settings else F.embedding
    return func(
        torch.from_numpy(places.reshape(ids.shape)).to(rows.device, ids.dtype), rows, **settings
    )
