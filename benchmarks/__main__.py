"""`make bench`. docs/performance.md explains each part. It needs 20 GB of memory."""

import argparse
import os
from pathlib import Path

from benchmarks import (
    durability,
    following,
    idle_rows,
    importing,
    large,
    moving,
    prefetching,
    serving,
    standby,
    steps,
    stubbed_gpu,
    tiers,
    transports,
)
from benchmarks.chart import draw
from benchmarks.harness import Report, Scale

PARTS = {
    part.__name__: part
    for part in (
        following.followed,
        following.variations,
        following.batch_sizes,
        stubbed_gpu.stubbed_gpu,
        steps.peers,
        steps.modes,
        idle_rows.adamw,
        idle_rows.ageing,
        steps.tables,
        transports.latency,
        transports.threads,
        transports.first_touch,
        tiers.spill,
        tiers.memory,
        large.pauses,
        large.cold,
        large.increments,
        prefetching.cold_prefetch,
        large.churn,
        large.huge,
        serving.topk,
        serving.mirror,
        moving.reshard,
        durability.restart,
        durability.checkpoints,
        durability.resume,
        importing.imports,
        standby.standby_steps,
        standby.failover,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; all but huge by default")
    parser.add_argument("--tiny", action="store_true", help="only check that the harness works")
    parser.add_argument("--chart", type=Path, help="draw the figures of `followed` into this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    report, scale = Report(), Scale(1, 3, 16) if arguments.tiny else Scale()
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    cpu = cpu.partition(": ")[2] or "an unnamed processor"
    print(f"{len(os.sched_getaffinity(0))} cores of {cpu}")
    for name in arguments.parts or [name for name in PARTS if name != "huge"]:
        PARTS[name](report, scale)
    report.conclude()
    if arguments.chart:
        draw(report, arguments.chart)


if __name__ == "__main__":
    main()
