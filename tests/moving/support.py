"""Comparing tables across placements, and killing a mover at a chosen call."""

import contextlib
import itertools
import os
import signal
import threading

import numpy as np
import torch

from rowbank.net.link import Link
from rowbank.tables.snapshot import Snapshot
from rowbank_proto.v1 import shard_pb2 as pb
from tests.servers import addresses


def listed(shards):
    return ",".join(addresses(shards))


def tensors(cluster):
    """Every table's counters, ids, weights, optimizer state and histories."""
    found = {}
    with Snapshot(cluster._catalog, None) as snapshot:
        for name, table in snapshot.tables.items():
            found[name, "counters"] = [np.array([table.step, table.horizon])]
            for block in snapshot.blocks(name):
                arrays = {"ids": block.ids, "weights": block.weights.float().numpy()}
                arrays |= {
                    own: block.history[own].astype(int) for own in ("step", "count", "flags")
                }
                for part, array in (arrays | block.state).items():
                    found.setdefault((name, part), []).append(array)
    found |= {(name, "rows"): [[len(cluster.table(name))]] for name in snapshot.tables}
    return {key: torch.from_numpy(np.concatenate(parts)) for key, parts in found.items()}


def assert_alike(found, expected):
    assert any(part == "weights" for _, part in expected)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


def rows_by_shard(cluster):
    return [own["hot_rows"] + own["cold_rows"] for own in cluster.stats()["shards"]]


def at_call(moment, count, action):
    """Do something once this process has made that many calls of one kind, such as "SEAL"."""
    call, calls, lock = Link.call, itertools.count(1), threading.Lock()

    def counted(link, method, request, *rest):
        name = pb.MoveRequest.Phase.Name(request.phase) if method == "Move" else method
        with lock if name == moment else contextlib.nullcontext():
            reply = call(link, method, request, *rest)
            if name == moment and next(calls) == count:
                print(f"reached {moment}", flush=True)
                action()
        return reply

    Link.call = counted


def die_at(moment, count):
    at_call(moment, count, lambda: os.kill(os.getpid(), signal.SIGKILL))


def stop_at(moment, count):
    at_call(moment, count, lambda: os.kill(os.getpid(), signal.SIGSTOP))


def never_sweep():
    from rowbank_server.shard.sweeps import Sweeper

    Sweeper.work = lambda self: False
