"""The host's processor time for a large step on GPUs, whose own work is made to cost nothing.

It compares today's code with the last release's, so it also runs under that release, as a script.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.harness import Report, Scale
from benchmarks.peers.worker import TUNED_MALLOC
from benchmarks.workloads import REFERENCE

_BATCHES, _LEAST_VALUES = 4, 1000
_SELF = [sys.executable, "-m", "benchmarks.stubbed_gpu"]


def stubbed_gpu(report: Report, scale: Scale) -> None:
    from tests.compat.releases import LATEST, TODAY

    LATEST.build()
    times: dict[str, list[float]] = {}
    for _, release in itertools.product(range(min(scale.rounds, 2)), (LATEST, TODAY)):
        environment = os.environ | TUNED_MALLOC | release.environment | {"TRITON_INTERPRET": "1"}
        command = [*_SELF, "trainer", str(scale.shrink), "old" if release.commit else "new"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        release.assert_ran(done.stderr)
        for role, own in json.loads(done.stdout.splitlines()[-1]).items():
            times.setdefault(f"{release}, {role}", []).extend(own)
    medians = {name: 1000 * statistics.median(own) for name, own in times.items()}
    report.show(
        "1.05 M ids of width 128, with the device stubbed out, ms of processor time", medians
    )
    old, new = (medians[f"{r}, trainer"] + medians[f"{r}, shard"] for r in (LATEST, TODAY))
    report.at_most(f"processor time with stubbed GPUs against {LATEST}'s", new / old, 0.5)


def _serve() -> None:
    """A shard with the Triton back end, which plans its launches, and makes no launch or copy."""
    from rowbank_kernels.triton import TritonKernels
    from rowbank_server.cli import main

    kernels: Any = TritonKernels
    kernels.run = lambda self, launches: None
    kernels._send = lambda self, host: self.empty(len(host))
    kernels.fetch = lambda self, buffers, outs: None
    kernels.join = lambda self, buffers: self.empty(sum(map(len, buffers)))
    blocks: dict[int, list[Any]] = collections.defaultdict(list)

    def host_empty(_: Any, words: int) -> Any:
        """As torch's pinned allocator does, it keeps blocks by powers of two."""
        free = blocks[size := 1 << max(words, 1).bit_length()]
        block = free.pop() if free else np.zeros(size, np.float32)
        weakref.finalize(loan := np.frombuffer(block.data, np.float32, words), free.append, block)
        return loan

    kernels.host_empty = host_empty
    main()


def _stub_trainer(is_old: bool) -> Any:
    """Pool as on a GPU. Returns the mode under which torch's work on large tensors is left out."""
    import torch
    from torch.utils import _python_dispatch, _pytree

    class Free(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            tensors = [own for own in _pytree.tree_leaves(args) if isinstance(own, torch.Tensor)]
            is_large = any(own.numel() >= _LEAST_VALUES for own in tensors)
            if func.is_view or not (is_large or func.overloadpacket is torch.ops.aten.arange):
                return func(*args, **kwargs or {})
            if func._schema.is_mutable:
                return args[0]
            args, kwargs = _pytree.tree_map_only(
                torch.Tensor, lambda t: t.to("meta"), (args, kwargs or {})
            )
            result = func(*args, **kwargs | {"device": "meta"} if "device" in kwargs else kwargs)
            return _pytree.tree_map_only(
                torch.Tensor, lambda t: torch.empty_like(t, device="cpu"), result
            )

    event = SimpleNamespace(query=lambda: True)
    stream = SimpleNamespace(record_event=lambda: event, wait_event=lambda event: None)
    streams = dict.fromkeys(("Stream", "current_stream"), lambda device: stream)
    contexts = dict.fromkeys(("stream", "device"), contextlib.nullcontext)
    name, kind = ("conveyor", "Conveyor") if is_old else ("device_transfer", "DeviceTransfer")
    transfer: Any = importlib.import_module(f"rowbank.exchange.{name}")
    own = getattr(transfer, kind)(torch.device("cpu"), SimpleNamespace(**streams, **contexts))
    blocks = itertools.cycle(
        [torch.zeros(1 << 26) for _ in range(3)]
    )  # Torch reuses pinned memory.
    transfer.pinned = lambda words: next(blocks)[:words]
    transfer.pin = lambda buffer, device: True
    torch.Tensor.record_stream = lambda *_: None  # type: ignore[method-assign]
    for user in ("gradients", "lookup"):
        vars(importlib.import_module(f"rowbank.exchange.{user}"))["conveyor_to"] = lambda device: (
            own
        )
    return Free()


def _train(shrink: int, is_old: bool) -> None:
    """The last release has a rule in backward, which was its quickest way. Today's is followed."""
    import torch
    import torchrec

    import rowbank as rb
    from benchmarks.harness import scaled
    from tests.servers import Server

    torch.set_num_threads(1)
    workload, free = scaled(REFERENCE, Scale(shrink=shrink)), _stub_trainer(is_old)
    names, shape = workload.table_names, (workload.rows, workload.dim)
    configs = [torchrec.EmbeddingBagConfig(*shape, name, feature_names=[name]) for name in names]
    model = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    jagged = (workload.batch_at(step) for step in range(_BATCHES))
    batches = [torchrec.KeyedJaggedTensor(names, ids, lengths=lengths) for ids, lengths in jagged]
    gradient, times = workload.gradient(), {"trainer": [], "shard": []}
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            "kernels": "triton",
            "hot_memory": "2GiB",
            "durability": "snapshot",
            "log_size": "1TiB",
        }
        server = Server(Path(folder, "shard"), module="benchmarks.stubbed_gpu", **flags).start()
        tasks = Path(f"/proc/{server.process.pid}/task")

        def clocks() -> tuple[float, float]:
            spent = (int(own.read_text().split()[0]) for own in tasks.glob("*/schedstat"))
            return time.process_time(), sum(spent) / 1e9

        try:
            with rb.connect(server.address) as cluster:
                model = rb.offload(
                    model, cluster, **{"optimizer": rb.optim.SGD(0.1)} if is_old else {}
                )
                optimizer = None if is_old else torch.optim.SGD(model.parameters(), 0.1)
                for step, batch in enumerate(batches * 4):
                    before = clocks()
                    with free:
                        model(batch).values().backward(gradient)
                        if optimizer:
                            optimizer.step(), optimizer.zero_grad()
                    assert cluster.table(names[0]).step == step + 1  # This waits for the update.
                    for own, start, end in zip(times.values(), before, clocks()):
                        own += [end - start] * (step >= 2 * _BATCHES)  # By then every row is hot.
        finally:
            server.kill()
    print(json.dumps(times))


if __name__ == "__main__":
    _train(int(sys.argv[2]), sys.argv[3] == "old") if sys.argv[1] == "trainer" else _serve()
