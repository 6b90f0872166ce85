"""What the fast path and a shard's threads are worth, beyond the steps of `steps.peers`."""

from __future__ import annotations

from benchmarks.harness import Report, Scale, interleave, method, scaled, workers
from benchmarks.ours import Remote
from benchmarks.workloads import MULTI_HOT, ONE_HOT


def latency(report: Report, scale: Scale) -> None:
    with workers() as start:
        ours = start(Remote, scaled(ONE_HOT, scale), 1)
        runs = {name: method(ours, "run_small_reads", name) for name in ("shm", "tcp", "grpc")}
        times = interleave(runs, scale)
    report.show("a read-only lookup of 20 ids on an idle shard, ms", times)
    report.at_least("20 ids: shared memory against gRPC", times["grpc"] / times["shm"], 4)


def threads(report: Report, scale: Scale) -> None:
    workload = scaled(MULTI_HOT, scale)
    with workers() as start:
        runs = {f"--threads {n}": method(start(Remote, workload, 1, threads=n)) for n in (1, 2)}
        times = interleave(runs, scale)
    report.show("multi-hot on one shard, ms a step", times)
    report.at_least("2 threads against 1: speed", times["--threads 1"] / times["--threads 2"], 1.5)


def first_touch(report: Report, scale: Scale) -> None:
    for workload in (scaled(ONE_HOT, scale), scaled(MULTI_HOT, scale)):
        with workers() as start:
            kinds = {"filled": True, "new": False}
            runs = {
                name: method(start(Remote, workload, filled=own)) for name, own in kinds.items()
            }
            times = interleave(runs, scale)
        report.show(f"{workload.name} on filled and new tables, ms a step", times)
        ratio = times["new"] / times["filled"]
        report.at_most(f"{workload.name}: a new table against a filled one, time", ratio, 1.15)
