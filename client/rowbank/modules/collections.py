"""The collections: many tables and features behind one call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch

from rowbank_proto.errors import InvalidInput

from ..checks import check_cluster, names_in, one_of
from ..exchange.inputs import Inputs, check_weights, offsets_of, read_batch
from ..exchange.lookup import Request
from ..exchange.trainer import Connected
from ..portable.outputs import jagged_output, pooled_output
from ..tables.bound import BoundTable
from ..tables.config import Table, from_spec
from ..tables.opening import Opening
from ..torch_private import not_compiled
from ..update_rules import Optimizer
from .base import RemoteModule, with_optimizer

C = TypeVar("C", bound="_Collection")


def selection_of(features: Sequence[str] | None) -> tuple[str, ...] | None:
    return None if features is None else tuple(names_in(features, "features"))


class _Collection(RemoteModule):
    def __init__(
        self,
        cluster: Connected,
        tables: Sequence[Table],
        optimizer: Optimizer | None = None,
        fused: bool = True,
        if_exists: str = "attach",
        *,
        _bound: Sequence[BoundTable] | None = None,
    ) -> None:
        openings = [Opening(table) for table in with_optimizer(tables, optimizer)]
        super().__init__(cluster, openings, fused, if_exists, _bound)

    @classmethod
    def open(cls: type[C], cluster: Connected, names: Sequence[str], **options: Any) -> C:
        """A module over existing tables, with the settings stored for them."""
        check_cluster(cluster)
        names = names_in(names, "names")
        catalog = cluster._trainer.catalog
        catalog.job.drain()
        found = catalog.find(names)
        tables = [from_spec(one.table.spec) for one in found]
        return cls(cluster, tables, _bound=list(map(catalog.bind, found)), **options)


class EmbeddingBagCollection(_Collection):
    """Pools each feature's bags of rows. Its output is FP32, in table order and then feature order.

    `is_weighted` says whether per-sample weights are required (True), ignored (False), or used
    when a batch has them.
    """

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
        super().__init__(cluster, tables, optimizer, fused, if_exists, _bound=_bound)
        self._is_weighted = is_weighted

    def _weight_key(self, table: BoundTable) -> str:
        return f"embedding_bags.{table.name}.weight"

    def embedding_bag_configs(self) -> list[Table]:
        return list(self._configs)

    def is_weighted(self) -> bool:
        return bool(self._is_weighted)

    @not_compiled
    def forward(self, batch: Any, features: Sequence[str] | None = None) -> Any:
        self._refuse_tracing()
        return self._pool(batch, self._request(batch, features))

    def _request(self, batch: Any, features: Sequence[str] | None = None) -> Request:
        inputs = self._placed(read_batch(batch))
        if self._is_weighted and inputs.weights is None:
            raise InvalidInput(f"features {list(inputs.keys[:8])} need weights, and have none")
        if self._is_weighted is False:
            inputs = replace(inputs, weights=None)
        elif inputs.weights is not None:
            check_weights(inputs.weights, len(inputs.values))
        return Request(inputs, selection_of(features))

    def _pool(self, batch: Any, request: Request) -> Any:
        layout, lookup, out = self._look_up(request)
        bags = lookup.route.shape.bags.tolist()
        return pooled_output(batch, layout.names, layout.widths, out, bags)


class EmbeddingCollection(_Collection):
    """Gives one row for each id, in input order, as a dict by feature.

    With `need_indices`, each output's weights are its ids.
    """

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
        super().__init__(cluster, tables, optimizer, fused, if_exists, _bound=_bound)
        self._need_indices = need_indices

    def _weight_key(self, table: BoundTable) -> str:
        return f"embeddings.{table.name}.weight"

    def embedding_configs(self) -> list[Table]:
        return list(self._configs)

    def embedding_dim(self) -> int:
        widths = {config.embedding_dim for config in self._configs}
        if len(widths) > 1:
            raise InvalidInput(f"the tables have different widths: {sorted(widths)}")
        return widths.pop()

    def embedding_names_by_table(self) -> list[list[str]]:
        return [[f.name for f in self._features if f.table is table] for table in self._tables]

    def need_indices(self) -> bool:
        return self._need_indices

    @not_compiled
    def forward(self, batch: Any, features: Sequence[str] | None = None) -> dict[str, Any]:
        self._refuse_tracing()
        selection = selection_of(features)
        inputs = self._sequences(batch, selection)
        rows = self._rows(inputs, selection)
        lengths = torch.from_numpy(np.diff(inputs.offsets)).to(
            inputs.device, batch.lengths().dtype, non_blocking=True
        )
        bag_edges, id_edges = offsets_of(inputs.strides), inputs.id_edges()
        outputs = {}
        for name, (place, values) in rows.items():
            ids = None
            if self._need_indices:
                own = torch.from_numpy(inputs.values[id_edges[place] : id_edges[place + 1]].copy())
                ids = own.to(inputs.device, batch.values().dtype)
            own_lengths = lengths[bag_edges[place] : bag_edges[place + 1]]
            outputs[name] = jagged_output(batch, values, own_lengths, ids)
        return outputs

    def _rows(
        self, inputs: Inputs, selection: tuple[str, ...] | None
    ) -> dict[str, tuple[int, torch.Tensor]]:
        """For each output, its feature's place in the batch, and its rows."""
        layout, lookup, out = self._look_up(Request(inputs.one_id_a_bag(), selection, True))
        blocks = out.split((lookup.route.shape.bags * layout.dims).tolist())
        rows = (block.view(-1, width) for block, width in zip(blocks, layout.widths))
        return dict(zip(layout.names, zip(layout.places(inputs.keys).tolist(), rows)))

    def _sequences(self, batch: Any, selection: tuple[str, ...] | None) -> Inputs:
        """Read and expand a batch. That costs nothing on the wire, where ids are distinct."""
        inputs = self._placed(read_batch(batch))
        if inputs.inverse:
            for feature in self._features:
                if selection is None or feature.key in selection or feature.name in selection:
                    inputs.inverse_of(feature.key)
        return inputs.expanded()

    def _request(self, batch: Any, features: Sequence[str] | None = None) -> Request:
        selection = selection_of(features)
        return Request(self._sequences(batch, selection).one_id_a_bag(), selection, True)
