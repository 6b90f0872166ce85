"""How the stored sample was made. Never make it again: a new format gets a sample of its own."""

import tempfile
from pathlib import Path

import torch

import rowbank as rb

SAMPLE = Path(__file__).with_name("sample")
IDS = [1, 2, 3, -4, 2**63 - 1]


def begin(cluster):
    """With numbers whose arithmetic is exact, so that any processor gets the same rows."""
    one, slices = rb.init.Constant(1), rb.sharding.ColumnWise(2)
    for name, settings in {
        "sliced": {"optimizer": rb.optim.RowWiseAdagrad(lr=0.5), "sharding": slices},
        "half": {"optimizer": rb.optim.Adagrad(lr=0.25), "dtype": torch.float16},
        "counted": {"optimizer": rb.optim.SGD(lr=1), "admit_after": 2, "expire_after_steps": 9},
    }.items():
        rb.Embedding(cluster, name, 4, init=one, **settings)
    push(cluster, IDS, 4.0)


def go_on(cluster):
    push(cluster, [2, 7], 0.0)
    cluster.table("half").delete([3])
    cluster.table("sliced").write([8], [[1, 2, 3, 4]])


def push(cluster, ids, gradient):
    for name in cluster.tables():
        cluster.table(name).apply_gradients(ids, torch.full((len(ids), 4), gradient))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, rb.local_cluster(2, root) as cluster:
        begin(cluster)
        cluster.save(SAMPLE / "base")
        go_on(cluster)
        cluster.save(SAMPLE / "increment", SAMPLE / "base", {"epoch": 3, "bias": torch.ones(2)})
