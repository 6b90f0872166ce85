"""A job that trains, saves and resumes under FSDP2, and the same in one plain process.

Under torchrun: `fsdp_job.py FOLDER NAMESPACE first|second`.
"""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rowbank as rb
from rowbank.checkpoint import extra as extras

ROWS, MAX_NORM = 30, 0.05
OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.AdamW(parameters, 0.05, eps=1e-3),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.05, eps=1e-3),
    "nadam": lambda parameters: torch.optim.NAdam(parameters, 0.05, eps=1e-3),
}


class Run:
    """Widths of 5 and 1 give two ranks unequal parts, and one of them an empty part."""

    def __init__(self, cluster, kind, seed=0, mesh=None):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.EmbeddingBag(ROWS, 4), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
        rule = rb.optim.Adam(0.05, eps=1e-3)
        self.model = rb.offload(model, cluster, rule, fused=False, if_exists="reset")
        if mesh:
            from torch.distributed.fsdp import fully_shard

            fully_shard(model[1], mesh=mesh)
            fully_shard(model, mesh=mesh)
        self.cluster, self.sharded = cluster, bool(mesh)
        self.dense = OPTIMIZERS[kind](model.parameters())
        self.sparse = rb.optim.SparseOptimizer(model)

    def train(self, steps):
        """Returns each step's norm."""
        norms = []
        for step in steps:
            ids = torch.randint(ROWS, (8, 3), generator=torch.Generator().manual_seed(step))
            if self.sharded:
                ids = ids.chunk(2)[dist.get_rank()]
            (self.model(ids) - 3).square().mean().backward()
            norms.append(rb.optim.clip_grad_norm_(self.model, MAX_NORM))
            for optimizer in (self.dense, self.sparse):
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(norms)

    def state(self):
        return {"model": rb.dense_state_dict(self.model), "dense": rb.dense_state_dict(self.dense)}

    def load(self, path):
        extra = self.cluster.load(path)
        rb.load_dense_state_dict(self.model, extra["model"])
        rb.load_dense_state_dict(self.dense, extra["dense"])

    def result(self, steps):
        norms, state = self.train(steps), self.state()
        rows = self.cluster.table("0").read(range(ROWS))
        return norms, rows, dict(state["model"]), state["dense"]["state"]


def misuse(run, folder):
    assert run.model[1].weight.to_local().shape == ((3, 4), (2, 4))[dist.get_rank()]
    for owner in (run.model, run.dense):
        with pytest.raises(rb.CheckpointError, match=r"DTensor.*rb\.dense_state_dict"):
            run.cluster.save(folder / "refused", extra={"state": owner.state_dict()})
    from torch.distributed.tensor import distribute_tensor

    with pytest.MonkeyPatch.context() as patch:  # Stored checkpoints may hold what `save` refuses.
        patch.setattr(extras, "_values_in", lambda extra: [])
        run.cluster.save(folder / "parts", extra={"model": run.model[1].state_dict()})
        whole = distribute_tensor(torch.arange(5.0), run.model[1].weight.device_mesh)
        run.cluster.save(folder / "replicated", extra={"bias": whole})
    with pytest.raises(rb.CheckpointError, match=r"only rank 0's part.*extra=False"):
        run.cluster.load(folder / "parts")
    weight = run.model[1].weight
    run.dense.state[weight]["own"] = torch.zeros_like(weight.to_local())
    with pytest.raises(rb.InvalidInput, match="'own' of a sharded parameter"):
        rb.dense_state_dict(run.dense)


def main(folder, namespace, phase):
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo")
    mesh, results = init_device_mesh("cpu", (2,)), {}
    with rb.connect(namespace=namespace) as cluster:
        for kind in OPTIMIZERS:
            if phase == "first":
                run = Run(cluster, kind, mesh=mesh)
                run.train(range(3))
                cluster.save(folder / f"two-{kind}", extra=run.state())
                results[kind] = run.result(range(3, 6))
            else:
                for source in ("two", "one"):
                    run = Run(cluster, kind, seed=1, mesh=mesh)
                    run.load(folder / f"{source}-{kind}")
                    results[source, kind] = run.result(range(3, 6))
                    dist.barrier()
            dist.barrier()  # The next run resets the table that a rank may still be reading.
        if phase == "first":
            misuse(run, folder)
    torch.save(results, folder / f"{phase}-{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
