"""What all of rowbank's modules share."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from rowbank_proto.errors import Error, InvalidInput

from ..exchange.trainer import Connected
from ..parameters.holders import watch_holder
from ..parameters.parameter import RemoteParameter, make_remote
from ..parameters.table import RemoteTable, Stepper
from ..tables.bound import BoundTable
from ..tables.opening import Opening, open_tables
from ..tables.placement import Plan
from ..utils.checks import check_cluster, one_of


class RemoteModule(nn.Module):
    """A module over tables that it names, each of them a remote parameter with its own rule."""

    def __init__(self, cluster: Connected, fused: bool) -> None:
        super().__init__()
        check_cluster(cluster)
        one_of(fused, "fused", True, False)
        self.cluster, self.fused = cluster, fused

    @property
    def plan(self) -> Plan:
        """Where the tables are; print it."""
        trainer = self.cluster._trainer
        trainer.catalog.catch_up()
        return Plan(trainer.job.connection, [table.bound.record for table in tables_in(self)])

    def sparse_grads(self) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """This rank's pending gradient: for each table, ascending ids and their summed rows."""
        if self.fused:
            raise InvalidInput("a fused module keeps no gradient; build it with fused=False")
        tables = (table for table in tables_in(self) if not table.frozen)
        sums = ((table.name, *table.trainer.store.own_sum(table)) for table in tables)
        return {name: (ids.clone(), rows.clone()) for name, ids, rows in sums}

    def extra_repr(self) -> str:
        return f"tables={[table.name for table in tables_in(self)]}, fused={self.fused}"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise Error(
            f"a rowbank {type(self).__name__} cannot be copied or pickled: the copy would share"
            " its tables. Use rb.localize or cluster.save, or build a module with other"
            " table names"
        )

    def _open(
        self,
        holders: Sequence[nn.Module],
        openings: Sequence[Opening],
        if_exists: str,
        bound: Sequence[BoundTable] | None = None,
    ) -> None:
        """Give each holder its table as `weight`. `bound` is for tables that are open already."""
        trainer = self.cluster._trainer
        stepper = Stepper.BACKWARD if self.fused else Stepper.SPARSE_OPTIMIZER
        stored = bound or open_tables(trainer.catalog, openings, if_exists)
        for holder, (config, *_), one in zip(holders, openings, stored):
            table = RemoteTable(trainer, one, stepper, frozen=config.frozen)
            weight = torch.empty(0, dtype=config.dtype, device="cpu")
            holder.weight = nn.Parameter(weight, requires_grad=not config.frozen)
            make_remote(holder.weight, table)
            watch_holder(holder, table)


def modules_of(model: Any) -> nn.Module:
    """A module, or a list of modules as one."""
    if isinstance(model, Sequence) and all(isinstance(root, nn.Module) for root in model):
        return nn.ModuleList(model)
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"expected a model, not {type(model).__name__}")
    return model


def tables_in(model: Any) -> list[RemoteTable]:
    return [p._table for p in modules_of(model).parameters() if isinstance(p, RemoteParameter)]
