"""Run under torchrun: followed models against plain twins, under DDP and FSDP2."""

import contextlib
import copy
import sys

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rowbank as rb
from rowbank.utils.dtensors import gathered
from tests.follow.twins import Model, assert_close, batch, follow

DEVICE = sys.argv[2] if len(sys.argv) > 2 else "cpu"


class Penalised(Model):
    def forward(self, ids):
        return super().forward(ids) + self.users.weight.square().mean()


def train(model, clip):
    """Each rank has its own batches, of its own size, and accumulates two of them."""
    optimizer, norms, rank = optim.Adagrad(model.parameters(), 0.1, eps=1e-4), [], dist.get_rank()
    for step in range(4):
        optimizer.zero_grad(set_to_none=step % 2)
        with getattr(model, "no_sync", contextlib.nullcontext)():
            model(batch(4 * step + rank)[: 20 + rank].to(DEVICE)).backward()
        model(batch(4 * step + rank + 2).to(DEVICE)).backward()
        if clip:
            norms.append(gathered(nn.utils.clip_grad_norm_(model.parameters(), 0.1)))
        optimizer.step()
    return norms


def sharded(model):
    fully_shard(model.head)
    return fully_shard(model)


def main():
    cases = []
    for wrap in (DistributedDataParallel, sharded)[: 2 if DEVICE == "cpu" else 1]:
        for build, clip in ((Model, False), (Penalised, True), (lambda: Model(sparse=True), False)):
            torch.manual_seed(0)
            plain, cluster = build().to(DEVICE), rb.connect(namespace=f"{sys.argv[1]}-{len(cases)}")
            if not (wrap is sharded and plain.users.sparse):  # FSDP2 has no sparse gradients.
                cases.append((wrap, clip, plain, follow(copy.deepcopy(plain), cluster), cluster))
    dist.init_process_group("gloo")
    for wrap, clip, plain, ours, cluster in cases:
        assert_close(train(wrap(ours), clip), train(wrap(plain), clip))
        with torch.no_grad():
            ours.users.weight.mul_(0.5)  # Every rank does so, and it happens once.
            plain.users.weight.mul_(0.5)
        states = [
            {k: gathered(v).clone() for k, v in m.state_dict().items()} for m in (ours, plain)
        ]
        assert_close(*states)
        assert cluster.stats()["tables"]["users"]["step"] == 4
        cluster.close()
    dist.destroy_process_group()
    print("ok")


if __name__ == "__main__":
    main()
