"""The cost of following the model's optimizer, against a rule in backward, on the same lookups."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torchrec
from torch import nn
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import rowbank as rb
from benchmarks.harness import Report, Scale, interleave, method, scaled, workers
from benchmarks.ours import Remote
from benchmarks.peers.contender import time_steps
from benchmarks.workloads import ONE_HOT, Workload


class Columns(nn.ModuleDict):
    @staticmethod
    def batch_of(workload: Workload, step: int) -> torch.Tensor:
        return workload.batch_at(step)[0].view(workload.tables, -1).T.contiguous()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.cat([table(ids[:, at]) for at, table in enumerate(self.values())], 1)


class Followed:
    """An unchanged model on shards like those of `Remote`. Its optimizer is TorchRec's or named."""

    def __init__(self, workload: Workload, collection: bool = True, optimizer: str = "") -> None:
        torch.set_num_threads(1)
        self._workload, self._gradient = workload, workload.gradient()
        self._cluster = rb.local_cluster(2, hot_memory="4GiB", durability="snapshot", device="cpu")
        names, shape = workload.table_names, (workload.rows, workload.dim)
        self._model: nn.Module
        if collection:
            configs = [torchrec.EmbeddingBagConfig(*shape, n, feature_names=[n]) for n in names]
            self._model = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        else:
            self._model = Columns({name: nn.Embedding(*shape, device="meta") for name in names})
        layouts = {n: {"sharding": rb.sharding.TableWise(at % 2)} for at, n in enumerate(names)}
        rb.offload(self._model, self._cluster, overrides=layouts)
        parameters = self._model.parameters()
        if optimizer:
            self._optimizer = getattr(torch.optim, optimizer)(parameters)
        else:
            self._optimizer = RowWiseAdagrad(parameters, workload.lr, eps=workload.eps)
        self.run(0, 1)  # The tables take on the optimizer's rule.
        for index, name in enumerate(names):
            self._cluster.table(name).write(torch.arange(shape[0]), workload.initial_rows(index))

    def run(self, first_step: int, steps: int) -> list[float]:
        prepare = functools.partial(self.batch_of, self._workload)
        return time_steps(prepare, lambda own: self.step(own, self._gradient), first_step, steps)

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        return self._cluster.table(self._workload.table_names[table]).read(ids)

    def close(self) -> None:
        self._cluster.close()

    def batch_of(self, workload: Workload, step: int) -> Any:
        if isinstance(self._model, Columns):
            return Columns.batch_of(workload, step)
        values, lengths = workload.batch_at(step)
        return torchrec.KeyedJaggedTensor(workload.table_names, values, lengths=lengths)

    def step(self, batch: Any, gradient: torch.Tensor) -> None:
        self._optimizer.zero_grad()
        out = self._model(batch)
        (out if isinstance(out, torch.Tensor) else out.values()).backward(gradient)
        self._optimizer.step()


def follow(report: Report, scale: Scale) -> None:
    workload = scaled(ONE_HOT, scale)
    targets = {"a TorchRec collection": 1.15, f"{workload.tables} nn.Embeddings": 2.5}
    with workers() as start:
        contenders = {"fused": start(Remote, workload)}
        for name, collection in zip(targets, (True, False)):
            contenders[name] = start(Followed, workload, collection)
        times = interleave({name: method(own) for name, own in contenders.items()}, scale)
        ids = workload.batch_at(0)[0][: workload.batch]
        fused, *others = (own.call("rows", 0, ids) for own in contenders.values())
    if not all(torch.allclose(rows, fused, rtol=0, atol=1e-4) for rows in others):
        raise SystemExit("the followed rows differ from the fused ones")
    report.show("one-hot, with a rule in backward and followed, ms a step", times)
    for name, target in targets.items():
        ratio = times[name] / times["fused"]
        report.at_most(f"follow through {name} against fused time", ratio, target)
