"""What all of rowbank's modules share."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import nn

from rowbank_proto.errors import Error, InvalidInput

from ..checks import check_cluster, one_of
from ..direct.notices import warn_once
from ..direct.table_array import TableArray
from ..direct.views import TableView
from ..exchange import autograd
from ..exchange.ahead import Ahead
from ..exchange.gradients import StepGradients
from ..exchange.inputs import Inputs
from ..exchange.layout import Feature, Layout
from ..exchange.lookup import Lookup, Request
from ..exchange.scaling import watch_scalers
from ..exchange.trainer import Connected, Pending
from ..portable.collections import outputs_of
from ..tables.bound import BoundTable
from ..tables.catalog import Catalog
from ..tables.config import Table, from_spec
from ..tables.opening import Opening, open_tables
from ..tables.placement import Plan
from ..torch_private import ModuleWithOutsideState, children_of, not_compiled
from ..tracing import refuse_export, refuse_tracing
from ..update_rules import Optimizer, check_optimizer
from .callers import calling_frame, in_strict_export, in_torch_optimizer
from .unapplied import Unapplied

_ZERO_GRAD = nn.Module.zero_grad.__code__
_REQUIRES_GRAD = nn.Module.requires_grad_.__code__
_COLLECTIONS = ("embedding_bags", "embeddings")

_alive: "weakref.WeakSet[RemoteModule]" = weakref.WeakSet()


def with_optimizer(tables: Sequence[Table], optimizer: Optimizer | None) -> list[Table]:
    """The tables, each with its own optimizer or else the module's."""
    if not isinstance(tables, Sequence) or not all(isinstance(t, Table) for t in tables):
        raise InvalidInput(f"tables must be a list of rb.Table, not {tables!r}")
    if not tables:
        raise InvalidInput("a collection needs at least one table")
    if optimizer is not None:
        check_optimizer(optimizer, "optimizer")
    return [replace(table, optimizer=table.optimizer or optimizer) for table in tables]


@dataclass(frozen=True)
class _Bag:
    """One table of a collection, where TorchRec has an nn.EmbeddingBag or nn.Embedding."""

    weight: TableView

    @property
    def num_embeddings(self) -> int | None:
        return self.weight._array.rows or None

    @property
    def embedding_dim(self) -> int:
        return self.weight._array.width

    def requires_grad_(self, requires_grad: bool = True) -> "_Bag":
        self.weight.requires_grad_(requires_grad)
        return self


class RemoteModule(ModuleWithOutsideState):
    """The base of rowbank's modules. It has no parameters: its rows are on the shards.

    A subclass turns its arguments into a Request (`_request`), and the result into its output.
    """

    def __init__(
        self,
        cluster: Connected,
        openings: Sequence[Opening],
        fused: bool,
        if_exists: str,
        bound: Sequence[BoundTable] | None = None,
    ) -> None:
        """`bound` is for tables that are open already."""
        super().__init__()
        check_cluster(cluster)
        one_of(fused, "fused", True, False)
        self.cluster, self.fused = cluster, fused
        self._trainer = trainer = cluster._trainer
        self._configs = [opening.table for opening in openings]
        self._tables = list(bound or open_tables(trainer.catalog, openings, if_exists))
        trains = not trainer.job.connection.options.read_only
        names = (name for name, _, _ in outputs_of(self._configs))
        self._features = [
            Feature(key, next(names), table, config.pooling == "mean", trains and not config.frozen)
            for config, table in zip(self._configs, self._tables)
            for key in config.feature_names
        ]
        self.pending = Pending(fused, self._trained_tables())
        self._unapplied = Unapplied(self.pending)
        # rb.offload sets these three. Modules with a tied weight share the sets.
        self._paused: set[BoundTable] = set()  # Frozen by requires_grad_, in this process only.
        self._thawable: set[BoundTable] = set()  # Stored as frozen, because the weight was.
        self._first_check: Callable[[], None] | None = None
        self._layouts: dict[tuple[tuple[str, ...] | None, frozenset[BoundTable]], Layout] = {}
        self._ahead: list[Ahead] = []  # For the current batch of rb.prefetch.
        self._selections: dict[tuple[str, ...] | None, None] = {}  # Used in that batch.
        self._moved_to: torch.device | None = None  # By `to`. Otherwise outputs follow inputs.
        self._last_device: torch.device | None = None  # Of the last output.
        _alive.add(self)
        if fused:
            watch_scalers()

    @property
    def plan(self) -> Plan:
        """Where the tables are; print it."""
        self._trainer.catalog.catch_up()
        return Plan(self._trainer.job.connection, [table.record for table in self._tables])

    def sparse_grads(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """This rank's pending gradient: for each table, ascending ids and their summed rows."""
        if self.fused:
            raise InvalidInput("a fused module keeps no gradient; build it with fused=False")
        self._unapplied.settle()
        found = StepGradients(self.pending.contributions).by_table()
        sums = {}
        for table in self._trained_tables():
            empty = (
                torch.empty(0, dtype=torch.int64, device="cpu"),
                torch.empty(0, table.spec.dim, device="cpu"),
            )
            sums[table.name] = found.get(table.name, empty)
        return sums

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        # A parent's zero_grad() calls nothing on its children but this, on its way to their
        # parameters. A parameter to watch would not do: a dense optimizer would take it, and
        # its own zero_grad() would then drop sparse gradients that are yet to be applied.
        # The same goes for requires_grad_().
        frame = calling_frame(_ZERO_GRAD, _REQUIRES_GRAD)
        if frame and frame.f_code is _REQUIRES_GRAD:
            for table in self._tables:
                self._set_training(table, frame.f_locals["requires_grad"])
        elif frame and not self.fused:
            self._drop_gradients()
        if torch.compiler.is_exporting() and in_strict_export():
            self._refuse_tracing()
        return super().named_modules(*args, **kwargs)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_export(self._tables[0].name, "torch.jit.script")

    def _convert(self, convert: Any) -> None:
        device = convert(torch.empty(0, device=self._moved_to or "cpu")).device
        self._moved_to = None if device.type in ("cpu", "meta") else device

    def _placed(self, inputs: Inputs) -> Inputs:
        """The inputs, with the device on which their output belongs."""
        return replace(inputs, device=self._moved_to) if self._moved_to else inputs

    def _refuse_tracing(self) -> None:
        refuse_tracing(self._tables[0].name)

    def _trains(self, table: BoundTable) -> bool:
        return table not in self._paused and table in self.pending.tables

    def _set_training(self, table: BoundTable, on: bool) -> None:
        """Do to a table what `requires_grad_` does to a parameter."""
        catalog = self._trainer.catalog
        if not on:
            self._paused.add(table)
            return
        self._paused.discard(table)
        if table in self.pending.tables or catalog.connection.options.read_only:
            return
        if table not in self._thawable:
            warn_once(
                table,
                f"table {table.name!r} has frozen=True, which requires_grad_(True) does not undo;"
                " open it without that setting to train it",
            )
            return
        spec = table.spec
        padding = spec.padding_id if spec.HasField("padding_id") else None
        open_tables(catalog, [Opening(replace(from_spec(spec), frozen=False), padding)], "attach")
        for module in open_modules(catalog):
            if module._thawable is self._thawable:
                own = module._features
                module._features = [
                    f._replace(trainable=True) if f.table is table else f for f in own
                ]
                module.pending.tables, module._layouts = module._trained_tables(), {}

    def _gradient_of(self, array: TableArray) -> torch.Tensor | None:
        """What `weight.grad` gives. Torch's optimizers get none, or it would be applied twice."""
        table = array.bound
        if not self._trains(table):
            return None
        warn_once(
            table,
            f"torch's optimizers and clipping do not act on table {table.name!r}, and its"
            " weight.grad is at most a copy. Use rb.optim and, with fused=False, sparse_grads();"
            ' or use rb.offload(..., optimizer="follow")',
        )
        if self.fused or not array.is_dense or in_torch_optimizer():
            return None
        if (found := StepGradients(self.pending.contributions).by_table().get(table.name)) is None:
            return None
        ids, rows = found
        return torch.sparse_coo_tensor(
            ids[None],
            rows.to(array.dtype),
            array.shape,
            device="cpu",
            is_coalesced=True,
            check_invariants=True,
        )

    def extra_repr(self) -> str:
        return f"tables={[table.name for table in self._tables]}, fused={self.fused}"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Error(
            f"a rowbank {type(self).__name__} cannot be copied or pickled: the copy would share"
            " its tables. Use rb.localize or cluster.save, or build a module with other"
            " table names"
        )

    def __getattr__(self, name: str) -> Any:
        """`weight`, `embedding_bags` or `embeddings`: whichever the tables' keys start with."""
        if tables := self._tables_under(name):
            if name == "weight":
                return self._weight(tables[0])
            if name not in children_of(self):  # A partly offloaded collection has a real one.
                inner = slice(len(name) + 1, -len(".weight"))
                return {self._weight_key(t)[inner]: _Bag(self._weight(t)) for t in tables}
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._tables_under(name) and not isinstance(value, nn.ModuleDict):
            raise InvalidInput(
                f"the {name} of a rowbank {type(self).__name__} cannot be replaced or tied to a"
                " parameter; to write rows, use weight.copy_(rows)"
            )
        super().__setattr__(name, value)

    def _tables_under(self, name: str) -> list[BoundTable]:
        tables = vars(self).get("_tables", ()) if name == "weight" or name in _COLLECTIONS else ()
        return [table for table in tables if self._weight_key(table).split(".")[0] == name]

    @not_compiled
    def _weight(self, table: BoundTable) -> TableView:
        return TableView(TableArray(self._trainer, table), self)

    def _outside_state(self, prefix: str) -> dict[str, TableView]:
        return {
            prefix + self._weight_key(table): TableView(TableArray(self._trainer, table))
            for table in self._tables
        }

    def _load_outside(self, entries: list[tuple[str, Any, Any]], errors: list[str]) -> None:
        writes = []
        for key, view, given in entries:
            if not isinstance(given, torch.Tensor):
                errors.append(f"{key} must be a tensor, not {type(given).__name__}")
            elif isinstance(given, TableView) and view._array.is_same(given._array):
                continue
            elif given.shape != view.shape:
                errors.append(
                    f"size mismatch for {key}: the state_dict has {tuple(given.shape)}, and the"
                    f" table {tuple(view.shape)}"
                )
            else:
                writes.append((view, given))
        # torch is about to raise those errors, and a table is not easily put back.
        for view, given in () if errors else writes:
            view.copy_(given)

    def _weight_key(self, table: BoundTable) -> str:
        """The table's key in `state_dict`, as torch or TorchRec has it."""
        return "weight"

    def _trained_tables(self) -> list[BoundTable]:
        return list(dict.fromkeys(f.table for f in self._features if f.trainable))

    def _drop_gradients(self) -> None:
        self._trainer.forget(self.pending)

    def _request(self, *args: Any, **kwargs: Any) -> Request:
        """Turn the arguments of `forward` into a request."""
        raise Error(f"{type(self).__name__} cannot be prefetched")

    def _layout(self, selection: tuple[str, ...] | None) -> Layout:
        catalog = self._trainer.catalog
        paused = frozenset(self._paused)
        layout = self._layouts.get((selection, paused))
        if layout is None or layout.version != catalog.version:
            features = [
                f._replace(trainable=False) if f.table in paused else f for f in self._features
            ]
            if selection is not None:
                known = {name for feature in features for name in feature[:2]}
                if not selection or set(selection) - known:
                    names = [feature.name for feature in features]
                    raise InvalidInput(f"features must be among {names}, not {list(selection)}")
                features = [f for f in features if f.key in selection or f.name in selection]
            layout = self._layouts[selection, paused] = Layout(catalog, features)
        return layout

    def _make_lookup(self, request: Request, grad_mode: bool) -> Lookup:
        layout = self._layout(request.selection)
        return Lookup(self._trainer.job, layout, request, grad_mode and len(layout.trained) > 0)

    def _prefetch(self, request: Request, exact: bool) -> Ahead:
        grad_mode = torch.is_grad_enabled()
        self._before_lookup(request, grad_mode)
        make = functools.partial(self._make_lookup, grad_mode=grad_mode)
        if self._last_device:  # The loop may move the batch there before it calls the module.
            request = request._replace(inputs=replace(request.inputs, device=self._last_device))
        return Ahead(self._trainer.job, request, make, exact)

    def _before_lookup(self, request: Request, grad_mode: bool) -> bool:
        """Check that the lookup may be made, and return whether it will train."""
        job, layout = self._trainer.job, self._layout(request.selection)
        job.connection.check()
        if not len(layout.trained):
            return False
        if self.fused and autograd.in_reentrant_forward():
            raise _reentrant()
        if grad_mode:
            job.claim("train")
            for table in layout.in_doubt:
                table.check(training=True)
        return grad_mode

    def _look_up(self, request: Request) -> tuple[Layout, Lookup, torch.Tensor]:
        trainer, inputs = self._trainer, request.inputs
        self._last_device = inputs.device
        autograd.refuse_tangent(inputs.weights)
        self._unapplied.before_lookup()
        if check := self._first_check:
            self._first_check = None
            check()
        training = self._before_lookup(request, torch.is_grad_enabled())
        self._selections[request.selection] = None
        ahead = next((ahead for ahead in self._ahead if ahead.matches(request)), None)
        result = ahead.take(request) if ahead else None
        if result is None or result[0].training < training or self._is_outdated(result[0], request):
            trainer.job.drain()
            result = trainer.catalog.following(functools.partial(self._fetch, request, training))
        lookup, out = result
        out = out.to(inputs.device, non_blocking=True)
        deliver = weigh = None
        if training:
            route, order = lookup.gradient_route, next(trainer.calls)
            deliver = functools.partial(trainer.deliver, self.pending, order, route)
            if self.fused and autograd.in_backward():
                deliver = _refuse  # type: ignore[assignment]
        if lookup.learns_weights and torch.is_grad_enabled():
            weigh = lookup.weigher()
        if deliver or weigh:
            out = autograd.attach(out, deliver, inputs.weights, weigh)
        return lookup.route.layout, lookup, out

    def _is_outdated(self, lookup: Lookup, request: Request) -> bool:
        """Whether a table was replaced, frozen or unfrozen since the lookup was made."""
        then, now = lookup.route.layout, self._layout(request.selection)
        return then is not now and (then.version, then.features) != (now.version, now.features)

    def _fetch(self, request: Request, training: bool) -> tuple[Lookup, torch.Tensor]:
        lookup = self._make_lookup(request, training)
        lookup.send()
        return lookup, lookup.gather()


def _reentrant() -> Error:
    return InvalidInput(
        "a fused rowbank module cannot be inside reentrant activation checkpointing, whose nested"
        " backward passes would split the step; pass use_reentrant=False, or use fused=False"
    )


def _refuse(*_: object) -> None:
    """Refuse the gradient of a lookup that was recomputed during backward."""
    raise _reentrant()


def open_modules(catalog: Catalog) -> list[RemoteModule]:
    """The modules of one connection that still exist."""
    return [module for module in _alive if module._trainer.catalog is catalog]


def remote_modules(model: Any) -> list[RemoteModule]:
    """The rowbank modules in a module, or in a list of modules."""
    roots = [model] if isinstance(model, nn.Module) else model
    if not isinstance(roots, Sequence) or not all(isinstance(root, nn.Module) for root in roots):
        raise InvalidInput(f"expected a model, not {type(model).__name__}")
    found = (module for root in roots for module in root.modules())
    return list(dict.fromkeys(module for module in found if isinstance(module, RemoteModule)))
