"""A restartable job of two ranks, of which one is killed at chosen steps, once at each."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import rowbank as rb

STEPS, SAVE_EVERY = 12, 4
KILLS = {3: 1, 7: 0}  # After this many steps, that rank is killed.


def note(folder, **event):
    with open(folder / "events", "a") as events:
        print(json.dumps(event), file=events)


def train(folder, kills):
    """The folder's name is the namespace too."""
    folder, rank = Path(folder), dist.get_rank()
    torch.manual_seed(0)
    cluster = rb.connect(namespace=folder.name, rank_timeout=20)
    model = nn.Sequential(nn.EmbeddingBag(60, 8), nn.Tanh(), nn.Linear(8, 1))
    model = nn.parallel.DistributedDataParallel(rb.offload(model, cluster))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)

    found, start = cluster.table("0").step, 0
    if extra := cluster.resume(folder / "checkpoint"):
        rb.load_dense_state_dict(model, extra["model"])
        rb.load_dense_state_dict(optimizer, extra["optimizer"])
        start = extra["step"]
    if rank == 0:
        note(folder, tables=found, dense=start)

    for step in range(start + 1, STEPS + 1):
        ids = torch.randint(60, (4, 3), generator=torch.Generator().manual_seed(2 * step + rank))
        (model(ids) - ids[:, :1] / 60).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % SAVE_EVERY == 0:
            dense = {"model": model, "optimizer": optimizer}
            extra = {name: rb.dense_state_dict(own) for name, own in dense.items()}
            cluster.save(folder / "checkpoint", extra=extra | {"step": step})
        if kills.get(step) == rank and not (mark := folder / f"killed-{step}").exists():
            mark.touch()
            note(folder, killed=rank, tables=cluster.table("0").step)
            os.kill(os.getpid(), signal.SIGKILL)

    if rank == 0:
        state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()["state"]}
        torch.save(state, folder / "result.pt")
    dist.barrier()
    cluster.close()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(sys.argv[1], KILLS if sys.argv[2] == "killed" else {})
    dist.destroy_process_group()
