"""Train a DLRM whose tables are on shards. The model itself is plain PyTorch.

The large tables have a rule of their own, which the shards apply as backward ends, as TorchRec's
fused optimizers do. Without `optimizer=`, they would follow the torch optimizer instead.

python examples/dlrm.py                           # Starts two shards of its own.
ROWBANK_SHARDS=a:7400,b:7400 torchrun --nproc-per-node=2 examples/dlrm.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn

import rowbank as rb

ROWS = {"user": 100_000_000, "item": 10_000_000, "viewed": 10_000_000, "country": 200}
WIDTH, DENSE, BATCH, STEPS = 16, 8, 256, 150


class DLRM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # On the meta device a table takes no memory here; the shards initialise its rows.
        self.bags = nn.ModuleDict(
            {
                name: nn.EmbeddingBag(rows, WIDTH, device="cpu" if rows < 1000 else "meta")
                for name, rows in ROWS.items()
            }
        )
        nn.init.normal_(self.bags["country"].weight, std=0.05)
        self.bottom = nn.Sequential(nn.Linear(DENSE, 32), nn.ReLU(), nn.Linear(32, WIDTH))
        vectors = len(ROWS) + 1
        pairs = vectors * (vectors - 1) // 2
        self.top = nn.Sequential(nn.Linear(WIDTH + pairs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, dense: torch.Tensor, ids: dict[str, torch.Tensor]) -> torch.Tensor:
        bottom = self.bottom(dense)
        vectors = torch.stack([bottom, *(bag(ids[name]) for name, bag in self.bags.items())], 1)
        first, second = torch.triu_indices(vectors.shape[1], vectors.shape[1], 1)
        products = (vectors @ vectors.mT)[:, first, second]
        return self.top(torch.cat([bottom, products], 1)).squeeze(1)


def generated_batch() -> tuple[torch.Tensor, dict[str, torch.Tensor], torch.Tensor]:
    """A few hundred popular ids in each table. Some items are clicked far more than others."""
    ids = {
        name: torch.randint(200, (BATCH, 5 if name == "viewed" else 1)) * (rows // 200)
        for name, rows in ROWS.items()
    }
    dense = torch.randn(BATCH, DENSE)
    appeal = torch.where(ids["item"][:, 0] % 3 == 0, 2.5, -2.5)
    return dense, ids, torch.bernoulli(torch.sigmoid(appeal + dense[:, 0]))


def train(cluster: rb.Cluster, rank: int) -> None:
    torch.manual_seed(rank)
    model: nn.Module = rb.offload(
        DLRM(),
        cluster,
        optimizer=rb.optim.RowWiseAdagrad(lr=0.1),
        exclude=["bags.country"],  # Small enough to stay an ordinary parameter.
        overrides={"bags.*": {"init": rb.init.Normal(std=0.05)}},
        if_exists="reset",
    )
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)  # It skips tables that have a rule.
    for step in range(STEPS + 1):
        dense, ids, clicks = generated_batch()
        loss = nn.functional.binary_cross_entropy_with_logits(model(dense, ids), clicks)
        loss.backward()  # The shards update their rows.
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 30 == 0:
            print(f"step {step:3}  loss {loss.item():.3f}")


def main() -> None:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    # Every rank must reach the same shards, so under torchrun they have to be running already.
    shared = dist.is_initialized() or "ROWBANK_SHARDS" in os.environ
    with rb.connect(namespace="dlrm-example") if shared else rb.local_cluster(2) as cluster:
        train(cluster, dist.get_rank() if dist.is_initialized() else 0)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
