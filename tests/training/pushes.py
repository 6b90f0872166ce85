"""A table whose rows count the updates that they were given."""

import sys

import pytest
import torch

import rowbank as rb
from rowbank.net.workers import Later

IDS = torch.arange(16)  # Enough to fall on both shards.


def counter(cluster, **options):
    settings = {"init": rb.init.Constant(0), "sharding": rb.sharding.RowWise()}
    return rb.Embedding(cluster, "counter", 1, optimizer=rb.optim.SGD(1), **settings, **options)


def push(rows, amount=1):
    (-amount * rows(IDS)).sum().backward()


def values(cluster):
    return set(cluster.table("counter").read(IDS).flatten().tolist())


def value(cluster):
    (only,) = values(cluster)
    return only


def commit_on_first_shard_only(cluster, rows):
    """Push, and close the connection as if its process had died between the two commits."""
    link = cluster._connection.links[1]
    start = link.start

    def dying(method, *args, **options):
        return Later(sys.exit) if method == "Finish" else start(method, *args, **options)

    link.start = dying
    with pytest.raises(SystemExit):
        push(rows)
    cluster.close()


def push_asynchronously(addresses, namespace):
    with rb.connect(addresses, namespace, mode="async") as cluster:
        rows = counter(cluster)
        print("ready", flush=True)
        sys.stdin.read()
        for _ in range(100):
            rows(torch.tensor([7])).sum().backward()


if __name__ == "__main__":
    push_asynchronously(*sys.argv[1:])
