"""Run under torchrun: an offloaded model under DDP against one process with the whole batch."""

import torch
import torch.distributed as dist
from torch import nn

import rowbank as rb
from tests.models.plain import close, rows_of


class Model(nn.Module):
    def __init__(self, seed, device="cpu"):
        super().__init__()
        torch.manual_seed(seed)
        self.large, self.small = nn.EmbeddingBag(50, 4, device=device), nn.Embedding(50, 4)

    def forward(self, ids):
        return (self.large(ids) * self.small(ids).sum(1)).sin().mean()


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    # Only rank 0's weights count, whatever the others hold and whoever comes first.
    for device in ("cpu", "meta"):
        with rb.connect(namespace=f"offload-{device}") as cluster:
            whole, model = Model(0), Model(rank, device if rank else "cpu")
            rb.offload(model, cluster, rb.optim.SGD(0.5), exclude="small")
            wrapped = nn.parallel.DistributedDataParallel(model)
            torch.manual_seed(0)
            for ids in torch.randint(50, (3, 8, 3)):
                for own, batch in ((whole, ids), (wrapped, ids.chunk(2)[rank])):
                    own(batch).backward()
                    torch.optim.SGD(own.parameters(), lr=0.5).step()
                    own.zero_grad()
            close(rows_of(cluster, "large", 50), whole.large.weight)
            close(model.small.weight, whole.small.weight)
            dist.barrier()
    print(f"rank {rank} agrees")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
