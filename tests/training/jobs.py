"""Training runs that give the same result on several ranks as in one process.

A plan has a word for each rank, with a letter for each step: `b` a batch, `e` an empty one, `s` no
rowbank module at all, `o` a batch whose gradient overflows. A short word is a rank that runs out.
"""

import contextlib
import math
from dataclasses import dataclass

import torch
from torch import nn

import rowbank as rb
from tests.training.twins import WIDTH, batch, collection, factors, read, samples, steps

BATCH = 6


@dataclass(frozen=True)
class Run:
    plan: str = "bbbb bbbb bbbb"
    fused: bool = True
    epochs: int = 1
    clip: bool = False
    scaler: bool = False
    prefetch: bool = False
    reduction: str = "mean"
    micro_batches: int = 1
    call_skip: bool = True  # A stepped rank may instead just call its optimizer.
    optimizer_on_skip: bool = True


UNEVEN, SKIPS = "bbbbbbb bbbbbbbbbb bbb", "sbbsbb bsbsbs bbssbs"
RUNS = {
    "fused": Run(),
    "stepped": Run(fused=False, micro_batches=2),
    "sum": Run(reduction="sum"),
    "empty": Run("ebeb bbee bbeb"),
    "clipped": Run("ebbb bbeb bbbb", fused=False, clip=True),
    "uneven": Run(UNEVEN, epochs=2),
    "uneven-clipped": Run(UNEVEN, fused=False, clip=True, epochs=2),
    "no-batches": Run("- bb b", fused=False),
    "skips": Run(SKIPS),
    "skips-stepped": Run(SKIPS, fused=False),
    "skips-clipped": Run(SKIPS, fused=False, clip=True, scaler=True),
    "skips-unannounced": Run(SKIPS, fused=False, clip=True, call_skip=False),
    "skips-alone": Run(SKIPS, fused=False, optimizer_on_skip=False),
    "overflow": Run("bbosb bobob bbbbb", fused=False, scaler=True),
    "overflow-clipped": Run("bbosb bobob bbbbb", fused=False, scaler=True, clip=True),
    "uneven-prefetched": Run(UNEVEN, epochs=2, prefetch=True),
    "uneven-clipped-prefetched": Run(UNEVEN, fused=False, clip=True, epochs=2, prefetch=True),
    "skips-prefetched": Run(SKIPS, prefetch=True),
    "skips-stepped-prefetched": Run(SKIPS, fused=False, prefetch=True),
}


class Model(nn.Module):
    """Its loss is not linear, so a row that was read too early changes the result."""

    def __init__(self, cluster, fused):
        super().__init__()
        self.bags = collection(cluster, rb.optim.Adagrad(0.1, eps=1e-3), fused=fused)
        self.head = nn.Parameter(torch.linspace(-1, 1, WIDTH))

    def forward(self, some):
        if some is None:
            return self.head.sum() * 0
        out = self.bags(batch(some)).values()
        if any("overflow" in sample for sample in some):
            out.register_hook(lambda gradient: gradient * math.inf)  # DDP will not spread it.
        return (out * self.head - factors(some)).square().sum() / BATCH


def share(letter, rank, step):
    """None if the model is to use no table."""
    if letter == "s":
        return None
    some = samples(100 * step + rank, 0 if letter == "e" else BATCH)
    return [sample | {"overflow": True} for sample in some] if letter == "o" else some


def train(run, cluster, world, rank=None):
    """Without a rank, one process trains on all the ranks' batches together."""
    words = run.plan.replace("-", "").split(" ")[:world]
    shares = [[share(x, r, step) for step, x in enumerate(word)] for r, word in enumerate(words)]
    model = wrapped = Model(cluster, run.fused)
    weight, lr = 1.0, 0.02
    if rank is None:
        loader = []
        for step in range(max(map(len, words))):
            parts = [own[step] for own in shares if step < len(own) and own[step] is not None]
            loader.append([sample for part in parts for sample in part] if parts else None)
        weight, lr = (1 / world, lr) if run.reduction == "mean" else (1.0, lr / world)
    else:
        loader, wrapped = shares[rank], nn.parallel.DistributedDataParallel(model)
    sparse, dense = rb.optim.SparseOptimizer(model), torch.optim.SGD(model.parameters(), lr)
    scaler = torch.amp.GradScaler("cpu", 256.0, enabled=run.scaler)
    uneven = len(set(map(len, words))) > 1
    for _ in range(run.epochs):
        batches = loader
        if run.prefetch:
            batches = rb.prefetch(loader, model, lambda some: batch(some or []))
        with cluster.join(wrapped) if uneven else contextlib.nullcontext():
            for some in batches:
                if some is None and run.call_skip:
                    cluster.skip_step()
                model.zero_grad()
                for part in range(run.micro_batches):
                    own = some and some[part :: run.micro_batches]
                    scaler.scale(wrapped(own) * weight).backward()
                if run.clip:
                    scaler.unscale_(dense)
                    scaler.unscale_(sparse)
                    rb.optim.clip_grad_norm_(model, 1.0)
                scaler.step(dense)
                if some is not None or run.optimizer_on_skip:
                    scaler.step(sparse)
                scaler.update()
    result = {"head": model.head.detach(), "scale": scaler.get_scale()}
    return read(cluster) | result | {"step": max(steps(cluster))}
