"""Admission, expiry, deleting and dropping."""

import time

import pytest
import torch

import rowbank as rb
from tests.core.common import train_on
from tests.servers import disk_bytes

PLAIN = {"optimizer": rb.optim.SGD(lr=1), "init": rb.init.Constant(0)}


def eventually(condition):
    """For work that a shard does in the background."""
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_id_gets_its_row_at_its_kth_step(cluster):
    rows, table = rb.Embedding(cluster, "t", 1, admit_after=3, **PLAIN), cluster.table("t")
    for stored in (False, False, True):
        with torch.no_grad():
            rows(torch.tensor([7]))
        train_on(rows, [7, 7, 7, 7])
        assert (table.contains([7]).item(), len(table)) == (stored, stored)
    assert table.read([7]).item() == -4
    table.delete([7])
    train_on(rows, [7])
    assert len(table) == 0


def test_a_row_expires_after_n_steps_and_for_good(cluster):
    rows, table = rb.Embedding(cluster, "t", 1, expire_after_steps=3, **PLAIN), cluster.table("t")
    train_on(rows, [1])
    for value in (-1, -1, 0):
        train_on(rows, [2])
        assert table.read([1]).item() == value
    train_on(rows, [3])
    for _ in range(3):
        train_on(rows, [2])
    rb.Embedding(cluster, "t", 1, **PLAIN)  # Switches expiry off.
    assert table.contains([1, 2, 3]).tolist() == [False, True, False]
    for _ in range(4):
        train_on(rows, [1])
    assert table.read([1, 2]).tolist() == [[-4], [-6]]


@pytest.mark.parametrize("how", ["delete", "drop_table", "drop_namespace", "expiry"])
def test_the_disk_space_comes_back(connect, servers, namespace, how):
    (server,) = servers(hot_memory="1MiB", warm_memory="1MiB", log_size="8MiB")
    cluster, neighbour = connect(server.address), connect(server.address, namespace="neighbour")
    train_on(rb.Embedding(neighbour, "t", 4, **PLAIN), [1])
    rows = rb.Embedding(cluster, "t", 256, expire_after_steps=12 if how == "expiry" else None)
    for ids in torch.arange(20_000).split(2000):
        train_on(rows, ids)
    assert disk_bytes(server.data_dir) > 18e6
    if how == "delete":
        cluster.table("t").delete(torch.arange(20_000))
    elif how == "drop_table":
        cluster.drop_table("t")
    elif how == "drop_namespace":
        neighbour.drop_namespace(namespace)
        with pytest.raises(rb.Error, match="fenced|dropped"):
            train_on(rows, [1])
    else:
        for _ in range(30):
            train_on(rows, [0])
        eventually(lambda: cluster.stats()["tables"]["t"]["rows"] == 1)
    eventually(lambda: disk_bytes(server.data_dir) < 2e6)
    server.start()
    assert connect(server.address).tables() == ([] if how.startswith("drop") else ["t"])
    assert neighbour.table("t").read([1]).tolist() == [[-1] * 4]


def test_a_dropped_tables_rows_never_reappear(connect, cramped):
    cluster, ids = connect(cramped[:2]), torch.arange(2000)
    for _ in range(3):
        rows = rb.Embedding(cluster, "t", 4, **PLAIN)
        assert rows(ids).abs().sum() == 0
        train_on(rows, ids)
        assert cluster.stats()["tables"]["t"]["cold_rows"] > 1800
        cluster.drop_table("t")
        with pytest.raises(rb.TableNotFound, match="'t'"):
            rows(ids)
    cluster.drop_table("t", missing_ok=True)
    with pytest.raises(rb.TableNotFound, match="no table 't'"):
        cluster.drop_table("t")
