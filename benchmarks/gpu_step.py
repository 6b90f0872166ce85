"""A whole step with the trainer and its shard on a GPU, split into host, copy and kernel time."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace

import torch
from torch import nn

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton.

import rowbank as rb
from benchmarks.gpu import TORCH, Ours, SparseBags, timed
from benchmarks.harness import Report, Run, Scale, interleave, scaled
from benchmarks.ours import Columns, fill
from benchmarks.workloads import MULTI_HOT, ONE_HOT, Workload
from rowbank_kernels.layout import Rule

ON_GPU, ON_CPU = "rowbank, shard on the GPU", "rowbank, shard on the CPU"


def stepping(cluster: rb.Cluster, workload: Workload, device: str) -> Run:
    """A followed model, whose ids are on its device."""
    shape = (workload.rows, workload.dim)
    bags = {
        name: nn.EmbeddingBag(*shape, mode="sum", device="meta") for name in workload.table_names
    }
    model = rb.offload(Columns(bags), cluster).to(device)
    optimizer = torch.optim.Adagrad(model.parameters(), workload.lr)
    fill(cluster, workload)
    gradient = workload.gradient().to(device)

    def prepare(step: int) -> torch.Tensor:
        ids = workload.batch_at(step)[0].view(workload.tables, workload.batch, -1)
        return ids.transpose(0, 1).contiguous().to(device)

    def step(ids: torch.Tensor) -> None:
        optimizer.zero_grad()
        model(ids).backward(gradient)
        optimizer.step()
        cluster.table(workload.table_names[0]).read([0])  # This waits for the shard's update.

    return timed(device, prepare, step)


def device_times(run: Run, steps: int) -> dict[str, float]:
    """Milliseconds a step for which this process kept the GPU copying, and computing."""
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[kinds.CUDA if torch.cuda.is_available() else kinds.CPU]
    ) as profile:
        run(0, steps)
    times = {"copies": 0.0, "kernels": 0.0}
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            kind = "copies" if event.name.startswith("Memcpy") else "kernels"
            times[kind] += event.time_range.elapsed_us() / 1000 / steps
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_step", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only check that the harness works")
    tiny = parser.parse_args().tiny or not torch.cuda.is_available()
    device, report = "cuda:0" if torch.cuda.is_available() else "cpu", Report()
    scale = Scale(1, 1, 4000) if tiny else Scale(3, 5)
    flags = {"hot_memory": "1MiB" if tiny else "6GiB", "durability": "snapshot"}
    rb.tune_allocator()
    for whole in (replace(ONE_HOT, batch=65_536), ONE_HOT, MULTI_HOT):
        workload = replace(scaled(whole, scale), tables=2) if tiny else whole
        with (
            rb.local_cluster(1, device=device, kernels="triton", **flags) as gpu,
            rb.local_cluster(1, device="cpu", **flags) as cpu,
        ):
            runs = {
                ON_GPU: stepping(gpu, workload, device),
                ON_CPU: stepping(cpu, workload, device),
            }
            runs[TORCH] = SparseBags(workload, Rule.ROWWISE_ADAGRAD, device).run
            times = interleave(runs, scale)
            trainer = device_times(runs[ON_GPU], scale.steps)
        # A profiler sees only its own process, so the shard's kernels are run again in this one.
        shard = device_times(Ours(workload, Rule.ROWWISE_ADAGRAD, device).from_host(), scale.steps)
        split = {f"trainer's {kind}": time for kind, time in trainer.items()}
        split |= {f"shard's {kind}": time for kind, time in shard.items()}
        split["the rest, on the host"] = times[ON_GPU] - sum(split.values())
        report.show(f"{workload.name}, batch {workload.batch:,}, ms a step", times)
        report.show("of the first of those", split)


if __name__ == "__main__":
    main()
