"""A seeded training run whose result depends on every lookup, update and write being right."""

import contextlib
import json
import os
import socket
import sys
import threading
import time

import numpy as np
import torch
import torch.distributed as dist

import rowbank as rb
from rowbank.tables.snapshot import Snapshot

IDS = 400
BATCH = 16


def open_modules(cluster, gentle=False):
    """A fused and a stepped module, each with rows on every shard.

    If `gentle`, nothing magnifies the rounding in which two placements differ.
    """
    adam = rb.optim.Adam(lr=0.01, eps=1.0) if gentle else rb.optim.Adam(lr=0.05)
    fused = [
        rb.Table("adam", 8, sharding=rb.sharding.RowWise(), optimizer=adam),
        rb.Table(
            "fading",
            6,
            dtype=torch.float32 if gentle else torch.bfloat16,
            sharding=rb.sharding.RowWise(),
            admit_after=2,
            expire_after_steps=9,
        ),
    ]
    stepped = [rb.Table("sliced", 16, num_embeddings=IDS, sharding=rb.sharding.ColumnWise(2))]
    optimizer = rb.optim.Adagrad(lr=0.1, eps=1.0) if gentle else rb.optim.Adagrad(lr=0.1)
    return (
        rb.EmbeddingBagCollection(cluster, fused, optimizer=optimizer),
        rb.EmbeddingBagCollection(cluster, stepped, optimizer=optimizer, fused=False),
    )


def loss_of(module, keys, random):
    lengths = random.integers(0, 5, BATCH * len(keys))
    out = module(rb.JaggedBatch(keys, random.integers(0, IDS, lengths.sum()), lengths)).values()
    return (out - torch.from_numpy(random.normal(size=out.shape)).float()).square().sum()


def train(cluster, rounds, rank=0, writes=True, gentle=False):
    """A round makes six changes on each shard of one trainer.

    They are a fused step's stage and commit, a stepped one's, a write and a deletion. `rounds` is
    an iterable of numbers, so that a caller can decide when to stop.
    """
    fused, stepped = open_modules(cluster, gentle)
    optimizer, table = rb.optim.SparseOptimizer(stepped), cluster.table("adam")
    for number in rounds:
        random = np.random.default_rng([rank, number])
        loss_of(fused, ["adam", "fading"], random).backward()
        loss_of(stepped, ["sliced"], random).backward()
        optimizer.step()
        if writes:
            ids = random.choice(IDS, 40, replace=False)
            table.write(ids[:20], table.read(ids[:20]) / 2)
            table.delete(ids[20:])


def cut_streams_on_request(cluster, cuts):
    """Whenever the shared counter rises, end the fast path's connections to one shard."""
    seen, links = cuts.value, cluster._connection.links
    while True:
        time.sleep(0.002)
        if seen != (seen := cuts.value) and (fast := links[seen % len(links)].transports._fast):
            with contextlib.suppress(OSError, RuntimeError):  # One may open or close meanwhile.
                for stream in list(fast._all):
                    stream.shutdown(socket.SHUT_RDWR)
                    print("cut a stream", flush=True)


def train_as_rank(rank, store, addresses, namespace, progress, rounds, cuts, gentle=False):
    """As one of two ranks, go on from wherever the tables' step counters say that a job stopped.

    `progress` and `rounds` are shared with the parent. Rank 0 counts the finished rounds in the
    first, and the job ends when they reach the second.
    """
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    with rb.connect(addresses, namespace, timeout=240, rank_timeout=120) as cluster:
        threading.Thread(target=cut_streams_on_request, args=[cluster, cuts], daemon=True).start()
        fused, stepped = open_modules(cluster, gentle)
        optimizer, table = rb.optim.SparseOptimizer(stepped), cluster.table("adam")
        fused_steps, number = table.step, cluster.table("sliced").step
        assert fused_steps == cluster.table("fading").step
        assert fused_steps - number in (0, 1)
        assert number >= progress.value, "an acknowledged step was lost"
        if rank == 0:
            print(f"resumed {'within' if fused_steps > number else 'before'} a round", flush=True)
        while True:
            if number >= fused_steps:
                going = torch.tensor(int(number < rounds.value))
                if rank == 0 and going:  # Repeating these after a restart changes nothing.
                    random = np.random.default_rng(number)
                    ids = random.choice(IDS, 40, replace=False)
                    table.write(ids[:20], torch.from_numpy(random.normal(size=(20, 8))).float())
                    table.delete(ids[20:])
                dist.broadcast(going, 0)  # This also keeps rank 1's lookup after the write.
                if not going:
                    break
                random = np.random.default_rng([rank, number, 0])
                loss_of(fused, ["adam", "fading"], random).backward()
            loss_of(stepped, ["sliced"], np.random.default_rng([rank, number, 1])).backward()
            if gentle and number % 2:  # The step is then staged early, and rank 0 ends it.
                rb.optim.clip_grad_norm_(stepped, 5.0)
            optimizer.step()
            number += 1
            if rank == 0:
                progress.value = number
    dist.barrier()
    dist.destroy_process_group()


def contents(cluster, names=None):
    """Every table's step, ids, weights, optimizer state and row histories, as bytes."""
    found = {}
    with Snapshot(cluster._catalog, names) as snapshot:
        for name, table in snapshot.tables.items():
            found[name, "step"] = table.step
            for block in snapshot.blocks(name):
                weights = block.weights.view(torch.uint8).numpy()
                arrays = {"ids": block.ids, "weights": weights, "history": block.history}
                for part, array in (arrays | block.state).items():
                    found[name, part] = found.get((name, part), b"") + array.tobytes()
    for name in snapshot.tables:
        found[name, "rows"] = len(cluster.table(name))
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert [key for key in expected if found[key] != expected[key]] == []
    assert any(part == "weights" for _, part in expected)


def main():
    """As one of two ranks, train in each namespace that arrives on standard input."""
    rank, store, addresses = int(sys.argv[1]), sys.argv[2], sys.argv[3]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for line in sys.stdin:
        namespace, rounds = json.loads(line)
        with rb.connect(addresses, namespace, timeout=240) as cluster:
            train(cluster, range(rounds), rank, writes=False)
        print("done", flush=True)


if __name__ == "__main__":
    main()
