"""A model that `rb.offload` has taken, under its own optimizer, as the README shows one."""

from __future__ import annotations

import functools
import itertools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import rowbank as rb
from benchmarks.harness import Report, Scale, interleave, method, scaled, workers
from benchmarks.ours import Columns, Remote, fill, over
from benchmarks.peers.contender import time_steps
from benchmarks.peers.torchrec_gloo import TorchRecPeer
from benchmarks.peers.worker import Worker, replies, started, stop
from benchmarks.workloads import MULTI_HOT, ONE_HOT, Workload
from tests.security.certificates import Authority

OURS, TCP, TLS, TORCHREC = (
    "rowbank",
    "rowbank over TCP",
    "rowbank over TLS",
    "TorchRec, 2 gloo ranks",
)
LARGE_BATCH = 32_768
SHARDS = {"hot_memory": "4GiB", "device": "cpu"}


class Followed:
    """An unchanged model, by default on two new shards. Its optimizer is TorchRec's or named."""

    def __init__(
        self,
        workload: Workload,
        collection: bool = True,
        optimizer: str = "",
        cluster: rb.Cluster | None = None,
        **flags: Any,
    ) -> None:
        torch.set_num_threads(1)
        self.resize(workload)
        self._cluster = cluster or rb.local_cluster(2, **SHARDS | flags)
        names, shape = workload.table_names, (workload.rows, workload.dim)
        self._model: nn.Module
        if collection:
            configs = [torchrec.EmbeddingBagConfig(*shape, n, feature_names=[n]) for n in names]
            self._model = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        else:
            self._model = Columns({name: nn.Embedding(*shape, device="meta") for name in names})
        layouts = {n: {"sharding": rb.sharding.TableWise(at % 2)} for at, n in enumerate(names)}
        rb.offload(self._model, self._cluster, overrides=layouts)
        self._parameters = list(self._model.parameters())
        if optimizer:
            self._optimizer = getattr(torch.optim, optimizer)(self._parameters)
        else:
            self._optimizer = RowWiseAdagrad(self._parameters, workload.lr, eps=workload.eps)
        self.run(0, 1)  # The tables take on the optimizer's rule.
        if not dist.is_initialized() or dist.get_rank() == 0:
            fill(self._cluster, workload)

    def resize(self, workload: Workload) -> None:
        """Go on with other batches for the same tables."""
        self._workload, self._gradient = workload, workload.gradient()

    def run(self, first_step: int, steps: int, clips: bool = False) -> list[float]:
        prepare = functools.partial(self.batch_of, self._workload)
        step = functools.partial(self.step, gradient=self._gradient, clips=clips)
        meet = dist.barrier if dist.is_initialized() else lambda: None
        return time_steps(prepare, step, first_step, steps, meet)

    def run_over(self, first_step: int, steps: int, transport: str) -> list[float]:
        with over(self._cluster, transport):
            return self.run(first_step, steps)

    def rows(self, table: int, ids: torch.Tensor) -> torch.Tensor:
        return self._cluster.table(self._workload.table_names[table]).read(ids)

    def stats(self) -> dict[str, Any]:
        return self._cluster.stats()

    def close(self) -> None:
        self._cluster.close()

    def batch_of(self, workload: Workload, step: int) -> Any:
        if isinstance(self._model, Columns):
            return Columns.batch_of(workload, step)
        values, lengths = workload.batch_at(step)
        return torchrec.KeyedJaggedTensor(workload.table_names, values, lengths=lengths)

    def step(self, batch: Any, gradient: torch.Tensor, clips: bool = False) -> None:
        self._optimizer.zero_grad()
        self.look_up(batch).backward(gradient)
        if clips:
            nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.step()

    def look_up(self, batch: Any) -> torch.Tensor:
        out = self._model(batch)
        return out if isinstance(out, torch.Tensor) else out.values()


class TwoRanks:
    """Each takes half of the batch."""

    def __init__(self, workload: Workload) -> None:
        self._cluster, self._folder = rb.local_cluster(2, **SHARDS), tempfile.TemporaryDirectory()
        meeting = (self._cluster.addresses, f"file://{self._folder.name}/rendezvous")
        self._ranks = [Worker(_rank, workload, rank, *meeting) for rank in range(2)]
        started(self._ranks)

    def run(self, *arguments: Any) -> list[float]:
        for rank in self._ranks:
            rank.send("run", *arguments)
        return [max(seconds) for seconds in zip(*replies(self._ranks))]

    def close(self) -> None:
        stop(self._ranks)
        self._cluster.close()
        self._folder.cleanup()


def _rank(workload: Workload, rank: int, addresses: list[str], rendezvous: str) -> Followed:
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    own = replace(workload, batch=workload.batch // 2, seed=rank)
    return Followed(own, cluster=rb.connect(addresses))


def followed(report: Report, scale: Scale) -> None:
    """Against TorchRec, at both sizes of batch."""
    for workload in (scaled(ONE_HOT, scale), scaled(MULTI_HOT, scale)):
        large = replace(workload, batch=max(LARGE_BATCH // scale.shrink, 16))
        with workers() as start:
            ours = start(Followed, workload)
            for own, target, rounds in (
                (workload, 1.7, scale),
                (large, 2.2, replace(scale, steps=4)),
            ):
                with workers() as start_peer:
                    peer, _ = start_peer(TorchRecPeer, own), ours.call("resize", own)
                    if own is workload:
                        _check_agreement(own, ours, peer)
                    runs = {OURS: method(ours), TCP: method(ours, "run_over", "tcp")}
                    times = interleave(runs | {TORCHREC: method(peer)}, rounds, fresh=True)
                title = f"{own.name}, followed, batch {own.batch:,}"
                report.show(f"{title}, ms a step", times)
                report.at_least(f"{title}: against TorchRec", times[TORCHREC] / times[OURS], target)
                report.at_least(f"{title}: over TCP", times[TORCHREC] / times[TCP], 1.4)


def _check_agreement(workload: Workload, *contenders: Worker) -> None:
    ids = workload.batch_at(0)[0][: workload.batch]
    for contender in contenders:
        contender.call("run", 0, 3)
    first, *others = (contender.call("rows", 0, ids) for contender in contenders)
    is_trained = not torch.equal(first, workload.initial_rows(0)[ids])
    if not (is_trained and all(torch.allclose(rows, first, rtol=0, atol=1e-4) for rows in others)):
        raise SystemExit(f"the contenders' rows differ on {workload.name}")


def variations(report: Report, scale: Scale) -> None:
    """Of the one-hot step."""
    workload = scaled(ONE_HOT, scale)
    apart, fused = f"{workload.tables} nn.Embeddings", "a rule in backward"
    with workers() as start:
        contenders = {OURS: start(Followed, workload), apart: start(Followed, workload, False)}
        contenders[fused] = start(Remote, workload, durability="log")
        _check_agreement(workload, *contenders.values())
        runs = {name: method(own) for name, own in contenders.items()}
        runs["with clip_grad_norm_"] = method(contenders[OURS], "run", True)
        times = interleave(runs, scale, fresh=True)
    with workers() as start:
        ranks = start(TwoRanks, workload)
        runs = {"two ranks": method(ranks), "two ranks that clip": method(ranks, "run", True)}
        times |= interleave(runs, scale, fresh=True)
    with workers() as start, tempfile.TemporaryDirectory() as folder:
        cert, key = (authority := Authority(Path(folder), "benchmark")).issue("shard")
        secure = start(Followed, workload, tls=rb.TLS(authority.path), tls_cert=cert, tls_key=key)
        times |= interleave({TLS: method(secure)}, scale)
    report.show("one-hot, followed, ms a step", times)
    for slower, plain, target in (
        (OURS, fused, 1.15),
        (apart, OURS, 1.4),
        ("with clip_grad_norm_", OURS, 1.3),
        ("two ranks that clip", "two ranks", 1.3),
    ):
        report.at_most(f"{slower} against {plain}: time", times[slower] / times[plain], target)


def batch_sizes(report: Report, scale: Scale) -> None:
    """Time a sample must not rise with the batch."""
    for workload in (scaled(ONE_HOT, scale), scaled(MULTI_HOT, scale)):
        times = {}
        with workers() as start:
            ours = start(Followed, workload)
            for factor in (1, 4, 8, 16, 32):
                ours.call("resize", own := replace(workload, batch=factor * workload.batch))
                rounds = replace(
                    scale, rounds=min(scale.rounds, 3), steps=max(scale.steps // factor, 3)
                )
                step = interleave({OURS: method(ours)}, rounds)[OURS]
                times[f"batch {own.batch:,}"] = 1000 * step / own.batch
        report.show(f"{workload.name}, followed, microseconds a sample", times)
        each = list(times.values())
        worst = max(later / earlier for earlier, later in itertools.pairwise(each))
        report.at_most(f"{workload.name}: time a sample against the next smaller batch's", worst, 1)
