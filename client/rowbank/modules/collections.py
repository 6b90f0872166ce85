"""The collections: many tables and features behind one call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn

from rowbank_proto.errors import InvalidInput

from ..exchange.inputs import Inputs
from ..exchange.trainer import Connected
from ..parameters.holders import check_holder, table_of
from ..parameters.lookups import PlannedLookup, Wanted
from ..portable.collections import outputs_of
from ..tables.bound import BoundTable
from ..tables.config import Table, from_spec
from ..tables.opening import Opening
from ..tables.update_rules import Optimizer, check_optimizer
from ..utils.checks import check_cluster, names_in, one_of
from ..utils.torch_private import AnyNames, children_of, not_compiled
from .base import RemoteModule
from .jagged import bags_call, inputs_for, pool, rows_call, sequences

C = TypeVar("C", bound="_Collection")


class _Entry(nn.Module):
    """One table of a collection, where TorchRec has an nn.EmbeddingBag or nn.Embedding."""

    weight: Any

    @property
    def num_embeddings(self) -> int | None:
        return self.weight._table.bound.spec.num_embeddings or None

    @property
    def embedding_dim(self) -> int:
        return self.weight._table.dim


class _Collection(RemoteModule):
    _ENTRIES = ""  # The child that holds them, as in TorchRec.

    def __init__(
        self,
        cluster: Connected,
        tables: Sequence[Table],
        optimizer: Optimizer | None,
        fused: bool,
        if_exists: str,
        bound: Sequence[BoundTable] | None,
    ) -> None:
        super().__init__(cluster, fused)
        if not isinstance(tables, Sequence) or not all(isinstance(t, Table) for t in tables):
            raise InvalidInput(f"tables must be a list of rb.Table, not {tables!r}")
        if not tables:
            raise InvalidInput("a collection needs at least one table")
        if optimizer is not None:
            check_optimizer(optimizer, "optimizer")
        self._configs = [replace(table, optimizer=table.optimizer or optimizer) for table in tables]
        entries: dict[str, nn.Module] = {table.name: _Entry() for table in tables}
        self._open(list(entries.values()), list(map(Opening, self._configs)), if_exists, bound)
        self.add_module(self._ENTRIES, AnyNames(entries))
        means = {table.name: table.pooling == "mean" for table in tables}
        self._outputs = [(*output, means[output[2]]) for output in outputs_of(self._configs)]
        self.selections: dict[tuple[str, ...] | None, None] = {}  # Which rb.prefetch learns from.

    @classmethod
    def open(cls: type[C], cluster: Connected, names: Sequence[str], **options: Any) -> C:
        """A module over existing tables, with the settings stored for them."""
        check_cluster(cluster)
        names = names_in(names, "names")
        catalog = cluster._trainer.catalog
        catalog.job.drain()
        found = catalog.find(names)
        tables = [from_spec(one.table.spec) for one in found]
        return cls(cluster, tables, _bound=list(map(catalog.bind, found)), **options)  # type: ignore[call-arg]

    def _wanted(self, features: Sequence[str] | None) -> list[Wanted]:
        entries, outputs = children_of(children_of(self)[self._ENTRIES]), self._outputs
        selection = None if features is None else tuple(names_in(features, "features"))
        if selection is not None:
            if not selection or set(selection) - {name for own in outputs for name in own[:2]}:
                names = [own[0] for own in outputs]
                raise InvalidInput(f"features must be among {names}, not {list(selection)}")
            outputs = [own for own in outputs if own[0] in selection or own[1] in selection]
        self.selections[selection] = None
        return [
            Wanted(key, name, table_of(entries[table]) or _refuse(entries[table]), mean)
            for name, key, table, mean in outputs
        ]


def _refuse(entry: nn.Module) -> Any:
    check_holder(entry)
    raise InvalidInput("a rowbank collection needs each of its tables as a plain `weight`")


class EmbeddingBagCollection(_Collection):
    """Pools each feature's bags of rows. Its output is FP32, in table order and then feature order.

    `is_weighted` says whether per-sample weights are required (True), ignored (False), or used
    when a batch has them.
    """

    _ENTRIES = "embedding_bags"

    def __init__(
        self,
        cluster: Connected,
        tables: Sequence[Table],
        optimizer: Optimizer | None = None,
        fused: bool = True,
        if_exists: str = "attach",
        *,
        is_weighted: bool | None = None,
        _bound: Sequence[BoundTable] | None = None,
    ) -> None:
        one_of(is_weighted, "is_weighted", True, False, None)
        super().__init__(cluster, tables, optimizer, fused, if_exists, _bound)
        self._is_weighted = is_weighted

    def embedding_bag_configs(self) -> list[Table]:
        return list(self._configs)

    def is_weighted(self) -> bool:
        return bool(self._is_weighted)

    @not_compiled
    def forward(self, batch: Any, features: Sequence[str] | None = None) -> Any:
        return pool(batch, *self._calls(batch, features))

    def _calls(self, batch: Any, features: Sequence[str] | None = None) -> list[PlannedLookup]:
        return [bags_call(self._wanted(features), batch, self._is_weighted)]


class EmbeddingCollection(_Collection):
    """Gives one row for each id, in input order, as a dict by feature.

    With `need_indices`, each output's weights are its ids.
    """

    _ENTRIES = "embeddings"

    def __init__(
        self,
        cluster: Connected,
        tables: Sequence[Table],
        optimizer: Optimizer | None = None,
        fused: bool = True,
        if_exists: str = "attach",
        *,
        need_indices: bool = False,
        _bound: Sequence[BoundTable] | None = None,
    ) -> None:
        super().__init__(cluster, tables, optimizer, fused, if_exists, _bound)
        self._need_indices = need_indices

    def embedding_configs(self) -> list[Table]:
        return list(self._configs)

    def embedding_dim(self) -> int:
        widths = {config.embedding_dim for config in self._configs}
        if len(widths) > 1:
            raise InvalidInput(f"the tables have different widths: {sorted(widths)}")
        return widths.pop()

    def embedding_names_by_table(self) -> list[list[str]]:
        return [[own[0] for own in self._outputs if own[2] == c.name] for c in self._configs]

    def need_indices(self) -> bool:
        return self._need_indices

    @not_compiled
    def forward(self, batch: Any, features: Sequence[str] | None = None) -> dict[str, Any]:
        wanted = self._wanted(features)
        return sequences(wanted, batch, _expanded(wanted, batch), self._need_indices)

    def _calls(self, batch: Any, features: Sequence[str] | None = None) -> list[PlannedLookup]:
        return [rows_call(wanted := self._wanted(features), _expanded(wanted, batch))]


def _expanded(wanted: list[Wanted], batch: Any) -> Inputs:
    """Expanding a variable batch costs nothing on the wire, where ids are distinct."""
    inputs = inputs_for(wanted, batch)
    for one in wanted if inputs.inverse else ():
        inputs.inverse_of(one.key)  # Raises, by name, if it is missing.
    return inputs.expanded()
