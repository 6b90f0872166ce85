"""TorchRec on gloo ranks: each holds some whole tables and takes an equal part of each batch."""

from __future__ import annotations

import tempfile

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, comm_ops, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import BoundsCheckMode, ShardingPlan

from benchmarks.peers.contender import cores_each, time_steps
from benchmarks.peers.worker import Worker, replies, started, stop
from benchmarks.workloads import Workload


class TorchRecPeer:
    def __init__(self, workload: Workload, ranks: int = 2) -> None:
        if workload.batch % ranks:
            raise ValueError(f"a batch of {workload.batch} does not divide among {ranks} ranks")
        self._owners = _owners(workload, ranks)
        self._folder = tempfile.TemporaryDirectory(prefix="torchrec-peer-")
        rendezvous = f"file://{self._folder.name}/rendezvous"
        self._ranks = [Worker(_Rank, workload, rank, ranks, rendezvous) for rank in range(ranks)]
        started(self._ranks)

    def run(self, first_step: int, steps: int) -> list[float]:
        for rank in self._ranks:
            rank.send("run", first_step, steps)
        # Ranks begin each step together, and it is applied once the slowest is done.
        return [max(seconds) for seconds in zip(*replies(self._ranks))]

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        return self._ranks[self._owners[table]].call("rows", table, ids)

    def close(self) -> None:
        stop(self._ranks)
        self._folder.cleanup()


class _Rank:
    def __init__(self, workload: Workload, rank: int, ranks: int, rendezvous: str) -> None:
        torch.set_num_threads(cores_each(ranks))
        dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks)
        # The ranks share one batch, so their gradients add up instead of being averaged.
        comm_ops.set_gradient_division(False)
        self._workload = workload
        share = workload.batch // ranks
        self._samples = slice(rank * share, (rank + 1) * share)
        self._gradient = workload.gradient()[self._samples].clone()
        self._model = _shard(workload, ranks)

        state = self._model.state_dict()
        self._weights = {}
        for table, name in enumerate(workload.table_names):
            for shard in state[f"embedding_bags.{name}.weight"].local_shards():
                self._weights[table] = shard.tensor.detach().copy_(workload.initial_rows(table))

    def run(self, first_step: int, steps: int) -> list[float]:
        return time_steps(self._prepare, self._step, first_step, steps, before_each=dist.barrier)

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        return self._weights[table][ids]

    def close(self) -> None:
        dist.destroy_process_group()

    def _prepare(self, step: int) -> torchrec.KeyedJaggedTensor:
        workload = self._workload
        values, lengths = (
            tensor.view(workload.tables, workload.batch, -1)[:, self._samples].flatten()
            for tensor in workload.batch_at(step)
        )
        # Works out lengths per key now, as a data loader would.
        return torchrec.KeyedJaggedTensor.from_lengths_sync(workload.table_names, values, lengths)

    def _step(self, batch: torchrec.KeyedJaggedTensor) -> None:
        self._model(batch).values().backward(self._gradient)


def _owners(workload: Workload, ranks: int) -> list[int]:
    """Each table's rank. Output columns come in order of rank, so ranks take consecutive tables."""
    return [table * ranks // workload.tables for table in range(workload.tables)]


def _shard(workload: Workload, ranks: int) -> DistributedModelParallel:
    names, owners = workload.table_names, _owners(workload, ranks)
    bags = torchrec.EmbeddingBagCollection(
        [torchrec.EmbeddingBagConfig(workload.rows, workload.dim, name) for name in names],
        device=torch.device("meta"),
    )
    # This must precede the plan, or TorchRec picks its dense kernel over FBGEMM's fused one.
    _apply_optimizer_in_backward(
        torchrec.optim.RowWiseAdagrad, bags.parameters(), {"lr": workload.lr, "eps": workload.eps}
    )
    sharder = EmbeddingBagCollectionSharder(
        fused_params={"bounds_check_mode": BoundsCheckMode.NONE}
    )
    plan = sharding_plan.construct_module_sharding_plan(
        bags,
        {name: sharding_plan.table_wise(rank=owner) for name, owner in zip(names, owners)},
        sharder=sharder,
        local_size=ranks,
        world_size=ranks,
        device_type="cpu",
    )
    return DistributedModelParallel(bags, plan=ShardingPlan({"": plan}), sharders=[sharder])
