"""Compiles the Triton kernels for GPUs, without needing one, and prints what it finds as JSON.

This runs as its own process, because kernels defined under the interpreter cannot be compiled.
"""

import json
import os
import re
import subprocess
import tempfile
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from rowbank_kernels.interface import KERNEL_SPAN, Metric, Queries, Spans, Store
from rowbank_kernels.layout import RowType, Rule
from rowbank_kernels.triton.launches import LaunchPlanner
from rowbank_kernels.triton.memory import DeviceMemory
from rowbank_kernels.triton.tiles import GPU_TILE_SIZE
from tests.kernels.cases import REFERENCE, Rows, Table, hyper, random_lookup, random_update

PLANNER = LaunchPlanner(DeviceMemory("cpu"), GPU_TILE_SIZE)

# Every rule once, and every pairing of a common width with a row type.
COMMON = [((16, 64, 128)[rule % 3], RowType(rule // 3 % 3), rule) for rule in Rule]


def pretend_to_have(arch):
    driver = SimpleNamespace(
        get_current_device=lambda: arch,  # Triton keeps compiled code by device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)


def compiled(launch):
    """The very code that this launch would run."""
    return launch.kernel.warmup(*launch.arguments, grid=(launch.programs,), **launch.constants)


def spilled_bytes(ptx):
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(ptx)
        file.flush()
        options = ["-v", "--fmad=false", f"--gpu-name={target}", "-o", os.devnull]
        command = [triton.knobs.nvidia.ptxas.path, *options, file.name]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", log)[1])


def describe(kernel, arch, kind):
    ptx = kernel.asm["ptx"]
    # Rows are the only tensors with more than one column.
    tile_loads = re.findall(r"tt\.load .* tensor<\d+x(?!1x)\d+x!tt\.ptr", kernel.asm["ttgir"])
    return {
        "name": kernel.name,
        "arch": arch,
        "kind": kind,
        "tile_loads": len(tile_loads),
        "instructions": re.findall(r"\b(?:ld|st|atom|red)\.global\S*|\b(?:div|sqrt)\.\S*f32", ptx),
        "spilled_bytes": spilled_bytes(ptx),
    }


def real_launches(kind):
    """Calls whose sizes and flags are 0, 1 and multiples of 16: what Triton would specialise on."""
    rng = np.random.default_rng(0)
    for count, weighted, aligned in [(1, False, True), (16, True, False), (37, True, True)]:
        rows = Rows(rng, [Table(*kind, rows=count)])
        store = rows.store(REFERENCE)
        lookup = random_lookup(rng, rows, gather=count, bags=count, weighted=weighted)
        update = random_update(rng, rows, hyper(), 300, weighted, aligned, scale=count)
        lookup.gathered.flags.writeable = lookup.pooled.flags.writeable = True
        for segments in (lookup.gathered, lookup.pooled):
            segments["out"] += not aligned
        at = np.zeros(count, np.int64)
        yield from PLANNER.lookup(store, *lookup[:4], REFERENCE.empty(lookup.size + 1))
        yield from PLANNER.update(store, *update)
        yield from PLANNER.copy(store.arena, at, store.scratch, at, at + 4)
        for metric in Metric:
            queries = Queries(REFERENCE.empty(16 * count * kind[0]), *kind[:2], metric)
            yield from PLANNER.score(store, at, queries, REFERENCE.empty(count**2).view(count, -1))
        spans = Spans(np.zeros(len(update.addresses), KERNEL_SPAN), np.zeros(count - 1, np.float32))
        for out in (None, (store.scratch, np.zeros_like(update.addresses))):
            noise = update.noise[: len(update.noise) * weighted]
            yield from PLANNER.catch_up(store, update.addresses, update.segments, spans, noise, out)


def main():
    kernels = {}
    for arch in (80, 90):
        pretend_to_have(arch)
        for kind in COMMON:
            for launch in PLANNER.rehearsal(*kind):
                if launch.constants.get("ALIGNED", True) and "METRIC" not in launch.constants:
                    kernel = compiled(launch)
                    if kernel.hash not in kernels:
                        kernels[kernel.hash] = describe(kernel, arch, kind)

        for metric, row_type in zip(Metric, RowType):
            buffer, out = REFERENCE.empty(256), REFERENCE.empty(16).view(1, 16)
            queries, store = Queries(buffer, 16, row_type, metric), Store(buffer, buffer)
            launch = PLANNER.score(store, np.zeros(1, np.int64), queries, out)[0]
            assert spilled_bytes(compiled(launch).asm["ptx"]) == 0

    prepared = {compiled(launch).hash for launch in PLANNER.rehearsal(*COMMON[1])}
    used = {compiled(launch).hash for launch in real_launches(COMMON[1])}
    print(json.dumps({"kernels": [*kernels.values()], "prepared": [*prepared], "used": [*used]}))


if __name__ == "__main__":
    main()
