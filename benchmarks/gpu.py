"""`make bench-gpu`: the Triton kernels beside torch's sparse embedding bags and FBGEMM."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton.

from benchmarks.harness import Report, Run, Scale, interleave, scaled
from benchmarks.kernels import KernelWork
from benchmarks.workloads import MULTI_HOT, ONE_HOT, REFERENCE, Workload
from rowbank_kernels.interface import Store
from rowbank_kernels.layout import Rule

CASES = [
    (REFERENCE, Rule.SGD),
    (ONE_HOT, Rule.ROWWISE_ADAGRAD),
    (MULTI_HOT, Rule.ROWWISE_ADAGRAD),
    (MULTI_HOT, Rule.SGD),
    (REFERENCE, Rule.ADAM),
]
KERNELS, FROM_HOST = "rowbank's kernels", "rowbank, from and to host memory"
TORCH, FBGEMM = "nn.EmbeddingBag, sparse gradients", "FBGEMM"


def timed(device: str, prepare: Callable[[int], Any], step: Callable[[Any], object]) -> Run:
    wait = torch.cuda.synchronize if device != "cpu" else lambda: None

    def run(first: int, steps: int) -> list[float]:
        seconds = []
        for number in range(first, first + steps):
            batch = prepare(number)
            wait()
            start = time.perf_counter()
            step(batch)
            wait()
            seconds.append(time.perf_counter() - start)
        return seconds

    return run


class Ours:
    def __init__(self, workload: Workload, rule: Rule, device: str) -> None:
        from rowbank_kernels.triton import TritonKernels

        self._work, self._kernels = KernelWork(workload, rule), TritonKernels(device)
        self._workload, self._device = workload, device
        arena = self._kernels.empty(workload.tables * workload.rows * self._work.words).zero_()
        self.weights = arena.view(workload.tables, workload.rows, -1)[..., : workload.dim]
        for table in range(workload.tables):
            self.weights[table] = workload.initial_rows(table).to(device)
        self._store = Store(arena, self._kernels.empty(4))
        self._out = self._kernels.empty(len(self._work.gradient))

    def _ids(self, step: int) -> Any:
        return self._workload.batch_at(step)[0].numpy()

    def kernels(self) -> Run:
        """With all inputs on the device, and duplicates already grouped, as the peers' are not."""

        def prepare(step: int) -> list[Any]:
            plan, ids = self._kernels.plan, self._ids(step)
            lookup = plan.lookup(self._store, *self._work.lookup(ids), self._out)
            return lookup + plan.update(self._store, *self._work.update(ids))

        return timed(self._device, prepare, self._kernels.run)

    def from_host(self) -> Run:
        """As a shard runs them, with grouping and the copies in both directions."""
        out, gradient = (self._kernels.host_empty(len(self._work.gradient)) for _ in range(2))
        gradient[:] = self._work.gradient
        self._work.gradient = gradient  # A shard receives it in pinned memory.

        def step(ids: Any) -> None:
            self._kernels.lookup(self._store, *self._work.lookup(ids), out)
            self._kernels.update(self._store, *self._work.update(ids))

        return timed(self._device, self._ids, step)

    def least_bytes(self) -> int:
        """A step moves each distinct row once, its record twice, the output and its gradient."""
        distinct = len(self._work.update(self._ids(0))[0])
        return 4 * (distinct * (self._workload.dim + 2 * self._work.words) + 2 * len(self._out))


class SparseBags:
    """One stacked table, so one launch. Torch has no row-wise Adagrad; it gets the plain one."""

    def __init__(self, workload: Workload, rule: Rule, device: str) -> None:
        rows = torch.cat([workload.initial_rows(table) for table in range(workload.tables)])
        bags = torch.nn.EmbeddingBag.from_pretrained(
            rows.to(device), False, mode="sum", sparse=True
        )
        kinds = {Rule.SGD: torch.optim.SGD, Rule.ADAM: torch.optim.SparseAdam}
        optimizer = kinds.get(rule, torch.optim.Adagrad)(bags.parameters(), lr=workload.lr)
        gradient = torch.from_numpy(KernelWork(workload).gradient).view(-1, workload.dim).to(device)
        bases = torch.arange(workload.tables)[:, None] * workload.rows

        def prepare(step: int) -> torch.Tensor:
            ids = workload.batch_at(step)[0].view(workload.tables, -1) + bases
            return ids.view(-1, workload.bag).to(device)

        def step(ids: torch.Tensor) -> None:
            bags(ids).backward(gradient)
            optimizer.step()
            optimizer.zero_grad()

        self.run = timed(device, prepare, step)
        self.weights = bags.weight.detach().view(workload.tables, workload.rows, -1)


def fbgemm_run(workload: Workload, rule: Rule, device: str) -> Run | None:
    """None unless a CUDA build of FBGEMM is installed."""
    try:
        import fbgemm_gpu
        import fbgemm_gpu.split_table_batched_embeddings_ops_training as fbgemm
    except (ImportError, OSError):
        return None
    if device == "cpu" or getattr(fbgemm_gpu, "__variant__", "cpu") == "cpu":
        return None
    name = {Rule.SGD: "EXACT_SGD", Rule.ADAM: "ADAM"}.get(rule, "EXACT_ROWWISE_ADAGRAD")
    spec = (workload.rows, workload.dim, fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
    bags = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * workload.tables,
        optimizer=fbgemm.OptimType[name],
        learning_rate=workload.lr,
        pooling_mode=fbgemm.PoolingMode.NONE
        if workload.name == REFERENCE.name
        else fbgemm.PoolingMode.SUM,
        bounds_check_mode=fbgemm.BoundsCheckMode.NONE,
    )
    gradient = workload.gradient().to(device)
    offsets = (torch.arange(workload.tables * workload.batch + 1) * workload.bag).to(device)

    def step(ids: torch.Tensor) -> None:
        out = bags(ids, offsets)
        out.backward(gradient.view(out.shape))

    return timed(device, lambda number: workload.batch_at(number)[0].to(device), step)


def copy_bandwidth(device: str, scale: Scale) -> float:
    """Bytes read plus bytes written, a second."""
    source = torch.zeros((1 << 28) // scale.shrink, device=device)
    target = torch.empty_like(source)
    run = timed(device, lambda _: source, target.copy_)
    return 2 * source.nbytes / (interleave({"copy": run}, scale)["copy"] / 1000)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the harness works")
    parser.add_argument("--rounds", type=int, default=Scale.rounds)
    arguments = parser.parse_args()
    tiny = arguments.tiny or not torch.cuda.is_available()
    device, scale = (
        "cuda:0" if torch.cuda.is_available() else "cpu",
        Scale(1, 1, 4000) if tiny else Scale(arguments.rounds),
    )
    if device == "cpu":
        print("No GPU: checking the harness under Triton's interpreter. The times mean nothing.")
    else:
        print(torch.cuda.get_device_name(device))
    report, bandwidth = Report(), copy_bandwidth(device, scale)
    print(f"Copy bandwidth: {bandwidth / 1e9:.0f} GB/s")
    for workload, rule in CASES:
        workload = replace(scaled(workload, scale), tables=2) if tiny else workload
        ours, sparse = Ours(workload, rule, device), SparseBags(workload, rule, device)
        runs = {KERNELS: ours.kernels(), TORCH: sparse.run}
        if run := fbgemm_run(workload, rule, device):
            runs[FBGEMM] = run
        times = interleave(runs, scale)
        if rule == Rule.SGD:  # Popular rows add up thousands of gradients, in another order.
            error = (ours.weights - sparse.weights).abs().max() / sparse.weights.abs().max()
            if not error < 1e-4:
                raise SystemExit(f"the rows differ from torch's by {error:.1e} of the largest")
            print("\nThe next case's rows agree with torch's.", end="")
        times |= interleave({FROM_HOST: ours.from_host()}, scale)
        share = 100 * ours.least_bytes() / (times[KERNELS] / 1000) / bandwidth
        times["kernels' share of the copy bandwidth, %"] = share
        report.show(f"{workload.name}, {rule.name}, ms a step", times)
        del ours, sparse, runs


if __name__ == "__main__":
    main()
