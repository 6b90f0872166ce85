"""Two ranks train in TorchRec, carry on in rowbank, and end in TorchRec under another plan."""

import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import rowbank as rb
from rowbank.torchrec import load_checkpoint, save_checkpoint

ROWS, DIM, BATCH = 37, 16, 6
BAGS, SEQUENCES = ["users", "goods", "shops", "towns"], ["seen", "bought"]
RULE = {"lr": 0.1, "eps": 1e-3}
SLOTS = 32


def first_plan():
    bags = [plans.table_wise(1), plans.row_wise(), plans.column_wise([1, 0]), plans.data_parallel()]
    return dict(zip(BAGS + SEQUENCES, [*bags, plans.row_wise(), plans.column_wise([0, 1])]))


def second_plan():
    """Only the column-wise tables keep their kind of plan, since it decides their numbers."""
    bags = [plans.data_parallel(), plans.table_wise(0), plans.column_wise([0, 1]), plans.row_wise()]
    return dict(zip(BAGS + SEQUENCES, [*bags, plans.table_wise(1), plans.column_wise([1, 0])]))


class Ranker(nn.Module):
    def __init__(self, rows=ROWS, bags=BAGS, rule=torchrec.optim.RowWiseAdagrad):
        super().__init__()
        meta = torch.device("meta")
        configs = [torchrec.EmbeddingBagConfig(rows, DIM, n, feature_names=[n]) for n in bags]
        self.bags = torchrec.EmbeddingBagCollection(configs, device=meta)
        configs = [torchrec.EmbeddingConfig(ROWS, DIM, n, feature_names=[n]) for n in SEQUENCES]
        self.sequences = torchrec.EmbeddingCollection(configs, device=meta)
        self.head = nn.Sequential(nn.Linear(6 * DIM, 8), nn.Tanh(), nn.Linear(8, 1))
        if rule:
            tables = [*self.bags.parameters(), *self.sequences.parameters()]
            _apply_optimizer_in_backward(rule, tables, dict(RULE))  # Sharding adds to it.

    def forward(self, batch):
        bags, rows = self.bags(batch), self.sequences(batch)
        parts = [bags[name] for name in BAGS]
        parts += [rows[name].values().view(BATCH, 2, DIM).prod(1) for name in SEQUENCES]
        return self.head(torch.cat(parts, 1))


def train(model, optimizer, steps):
    for step in steps:
        seed = torch.Generator().manual_seed(2 * step + dist.get_rank())
        ids, wanted = (
            torch.randint(ROWS, (12 * BATCH,), generator=seed),
            torch.rand(BATCH, generator=seed),
        )
        batch = torchrec.KeyedJaggedTensor(
            BAGS + SEQUENCES, ids, lengths=torch.full((6 * BATCH,), 2)
        )
        (model(batch)[:, 0] - wanted).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def sharded(plan):
    model = Ranker()
    by_module = {
        path: plans.construct_module_sharding_plan(
            getattr(model, path), {name: plan[name] for name in names}, device_type="cpu"
        )
        for path, names in (("bags", BAGS), ("sequences", SEQUENCES))
    }
    model = DistributedModelParallel(model, plan=ShardingPlan(by_module))
    named = dict(in_backward_optimizer_filter(model.named_parameters()))
    head = {key: own for key, own in named.items() if key.startswith("head")}
    copied = {key: own for key, own in named.items() if key not in head}
    dense = KeyedOptimizerWrapper(head, lambda own: torch.optim.Adam(own, lr=0.01))
    dense.init_state()
    for state in dense.state.values():
        state["step"].zero_()
    rows = KeyedOptimizerWrapper(copied, lambda own: torchrec.optim.RowWiseAdagrad(own, **RULE))
    return model, CombinedOptimizer([model.fused_optimizer, dense, rows])


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def contents(folder):
    """A checkpoint as torch's own code reads it."""
    dcp_to_torch_save(folder, file := folder.with_suffix(".pt"))
    return torch.load(file, weights_only=True)


def there_and_back(folder, cluster):
    model, optimizer = sharded(first_plan())
    train(model, optimizer, range(4))
    dcp.save(state_of(model, optimizer) | {"epoch": 1}, checkpoint_id=folder / "first")
    dcp.save(model.state_dict() | optimizer.state_dict(), checkpoint_id=folder / "flat")
    twice = {"app": state_of(model, optimizer), "average": model.state_dict()}
    dcp.save(twice, checkpoint_id=folder / "twice")
    train(model, optimizer, range(4, 8))
    dcp.save(state_of(model, optimizer), checkpoint_id=folder / "unbroken-8")
    train(model, optimizer, range(8, 12))
    dcp.save(state_of(model, optimizer), checkpoint_id=folder / "unbroken-12")

    halves = {name: {"sharding": rb.sharding.ColumnWise(2)} for name in ("shops", "bought")}
    model = rb.offload(Ranker(), cluster, overrides=halves)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    load_checkpoint(model, folder / "first", optimizer)
    model = nn.parallel.DistributedDataParallel(model)
    train(model, optimizer, range(4, 8))
    shards = {"shops": 2, "bought": 2}
    save_checkpoint(model, folder / "moved-8", optimizer, column_shards=shards, extra={"epoch": 2})

    model, optimizer = sharded(second_plan())
    dcp.load(state := state_of(model, optimizer) | {"epoch": 0}, checkpoint_id=folder / "moved-8")
    assert state["epoch"] == 2
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    train(model, optimizer, range(8, 12))
    dcp.save(state_of(model, optimizer), checkpoint_id=folder / "moved-12")


def plain_bags():
    config = torchrec.EmbeddingBagConfig(SLOTS, DIM, "users", feature_names=["users"])
    bags = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), dict(RULE))
    return bags


def singles(ids):
    return torchrec.KeyedJaggedTensor(["users"], ids, lengths=torch.ones_like(ids))


def managed_collision(folder):
    """Saves a checkpoint, and what TorchRec gives for the raw ids then and a step later."""
    bags, policy = plain_bags(), mc_modules.LFU_EvictionPolicy()
    slots = mc_modules.MCHManagedCollisionModule(SLOTS, torch.device("meta"), policy, 1)
    maps = mc_modules.ManagedCollisionCollection({"users": slots}, bags.embedding_bag_configs())
    model = nn.ModuleDict({"bags": ManagedCollisionEmbeddingBagCollection(bags, maps)})
    sharder = ManagedCollisionEmbeddingBagCollectionSharder()
    plan = plans.construct_module_sharding_plan(
        model.bags, {"users": plans.row_wise()}, sharder=sharder, device_type="cpu"
    )
    model = DistributedModelParallel(model, plan=ShardingPlan({"bags": plan}), sharders=[sharder])
    ids = torch.randint(2**63 - 1, (14,), generator=torch.Generator().manual_seed(1))

    def step(some):
        (rows := model.module.bags(singles(some))[0].values()).square().sum().backward()
        return rows.detach()

    step(ids[:3].repeat(10))  # The first batch fixes how many ids of each TorchRec looks at.
    for count in (8, 14, 14):  # Ids that come later sort before some that have their slots.
        step(ids[:count])
    dcp.save(state_of(model, model.fused_optimizer), checkpoint_id=folder / "managed")
    seen = ids, step(ids), step(ids)
    if dist.get_rank() == 0:
        torch.save(seen, folder / "managed-rows.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    with rb.connect(namespace=sys.argv[2]) as cluster:
        there_and_back(Path(sys.argv[1]), cluster)
    # FBGEMM can clear a reassigned slot only on a GPU. Here no slot is assigned twice.
    kernel = SplitTableBatchedEmbeddingBagsCodegen
    with mock.patch.object(kernel, "reset_embedding_weight_momentum"):
        managed_collision(Path(sys.argv[1]))
    dist.destroy_process_group()
