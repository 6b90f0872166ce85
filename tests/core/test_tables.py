"""Creating, reopening, reading and writing tables."""

import copy
import logging
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank.exchange import messages
from tests.core.common import bags_of, random_batch, total, train_on
from tests.servers import addresses

SGD = rb.optim.SGD(lr=1.0)
ZEROS = rb.init.Constant(0.0)


def collection(cluster, **settings):
    options = {name: settings.pop(name) for name in ("if_exists",) if name in settings}
    table = rb.Table("items", **{"embedding_dim": 4, "feature_names": ["f"]} | settings)
    return rb.EmbeddingBagCollection(cluster, [table], optimizer=SGD, **options)


def test_a_lookup_alone_changes_nothing(cluster):
    bags = collection(cluster)
    batch = bags_of(f=[[1, 2], [], [3]])
    first = bags(batch)["f"]
    with torch.no_grad():
        assert torch.equal(bags(batch)["f"], first)
    table = cluster.table("items")
    rows = table.read([1, 2, 3])
    assert torch.equal(first, torch.stack([rows[0] + rows[1], torch.zeros(4), rows[2]]))
    assert (len(table), table.step, table.contains([1, 2, 3]).tolist()) == (0, 0, [False] * 3)


def test_every_64_bit_id_has_a_row_of_its_own(cluster):
    ids = [0, -1, 1, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]
    out = collection(cluster, init=ZEROS)(bags_of(f=[[i] for i in ids]))["f"]
    out.backward(torch.arange(1.0, 8)[:, None].expand(7, 4))
    table = cluster.table("items")
    assert table.read(ids)[:, 0].tolist() == [-1, -2, -3, -4, -5, -6, -7]
    assert table.read([0, 2**64 - 1])[:, 0].tolist() == [-1, -2]
    assert table.read(np.array([2**63], np.uint64))[0, 0] == -7
    assert len(table) == 7


def test_initial_values_depend_on_the_name_and_seed_alone(connect, roomy):
    def initial(shards, space, sharding, seed=0):
        cluster = connect(roomy[:shards], namespace=space)
        torch.manual_seed(shards)
        collection(cluster, num_embeddings=400, sharding=sharding, seed=seed, if_exists="reset")
        return cluster.table("items").read(torch.arange(400))

    rows = initial(1, "init-1", None)
    assert torch.equal(rows, initial(3, "init-2", rb.sharding.RowWise()))
    assert torch.equal(rows, initial(2, "init-3", rb.sharding.ColumnWise()))
    assert not torch.equal(rows, initial(1, "init-4", None, seed=1))
    assert 0.049 < rows.abs().max() <= 0.05 and abs(rows.mean()) < 0.003


def test_write_read_and_missing(cluster):
    collection(cluster, sharding=rb.sharding.RowWise())
    table = cluster.table("items")
    initial = table.read([9])
    table.write([5, 7, 5], torch.tensor([[1.0] * 4, [2.0] * 4, [3.0] * 4]))
    assert table.read([[5, 7]]).tolist() == [[[3.0] * 4, [2.0] * 4]]
    assert torch.equal(table.read([9]), initial) and initial.abs().sum() > 0
    assert table.read([9, 7], missing="zeros")[:, 0].tolist() == [0, 2]
    with pytest.raises(rb.Error, match="'items' has no row for id 9"):
        table.read([5, 9], missing="error")
    assert table.read([]).shape == (0, 4)
    table.write([], torch.empty(0, 4))
    assert (len(table), table.step, cluster.tables()) == (2, 0, ["items"])


def test_a_write_resets_the_optimizer_state(cluster):
    rows = rb.Embedding(cluster, "t", 2, optimizer=rb.optim.Adagrad(lr=1.0), init=ZEROS)
    for _ in range(3):
        train_on(rows, [1])
    cluster.table("t").write([1], [[0.0, 0.0]])
    train_on(rows, [1])
    assert cluster.table("t").read([1]).tolist() == [[-1.0, -1.0]]


def test_if_exists(cluster, caplog):
    first = collection(cluster, init=ZEROS)
    first(bags_of(f=[[1]]))["f"].sum().backward()
    handle = cluster.table("items")
    with caplog.at_level(logging.INFO, "rowbank"):
        again = collection(cluster, init=ZEROS)
    assert "attached to table 'items' at step 1" in caplog.text
    assert again(bags_of(f=[[1]]))["f"].tolist() == [[-1.0] * 4]
    with pytest.raises(rb.Error, match="'items' already exists"):
        collection(cluster, if_exists="error")
    fresh = collection(cluster, embedding_dim=2, init=ZEROS, if_exists="reset")
    assert fresh(bags_of(f=[[1]]))["f"].tolist() == [[0.0] * 2]
    for stale in (lambda: first(bags_of(f=[[1]])), lambda: handle.read([1]), lambda: len(handle)):
        with pytest.raises(rb.TableNotFound, match="'items' was dropped or reset"):
            stale()


def test_namespaces_keep_tables_apart(connect, roomy, namespace):
    one, other = connect(roomy[:2]), connect(roomy[:2], namespace=namespace + "2")
    collection(one, init=ZEROS)(bags_of(f=[[1]]))["f"].sum().backward()
    assert other.tables() == []
    assert collection(other, init=ZEROS)(bags_of(f=[[1]]))["f"].sum() == 0
    assert {namespace, namespace + "2"} <= set(one.namespaces())


def test_the_order_of_the_addresses_changes_no_bit(connect, roomy):
    batch = random_batch(["f"], 32, 40, 10**6)
    out = collection(connect(roomy[:3]))(batch)["f"]
    reader = connect(roomy[:3][::-1], read_only=True)
    assert torch.equal(rb.EmbeddingBagCollection.open(reader, ["items"])(batch)["f"], out)
    with pytest.raises(rb.DataLost, match="'items' has rows on shard .* not among the addresses"):
        connect(roomy[:2]).table("items")


def test_each_feature_travels_in_the_cheaper_form(cluster):
    tables = [rb.Table(name, 64, sharding=rb.sharding.TableWise(0)) for name in ("short", "long")]
    bags = rb.EmbeddingBagCollection(cluster, tables)
    batch = bags_of(
        short=[[sample % 10] for sample in range(100)],
        long=[list(range(30 * sample, 30 * sample + 30)) for sample in range(100)],
    )
    before = cluster._connection.links[0].bytes_received
    bags(batch)
    vectors = (cluster._connection.links[0].bytes_received - before) // 256
    assert vectors == 10 + 100


def test_calls_do_not_grow_with_tables(cluster):
    names = [f"t{index}" for index in range(40)]
    bags = rb.EmbeddingBagCollection(cluster, [rb.Table(name, 4) for name in names])
    before = sum(link.calls for link in cluster._connection.links)
    bags(random_batch(names, 8, 3, 100)).values().sum().backward()
    cluster._job.drain()
    # A lookup, a stage and a commit on each of two shards.
    assert sum(link.calls for link in cluster._connection.links) - before == 6


@pytest.mark.parametrize("prefetched", [False, True])
def test_splitting_large_requests_changes_no_bit(connect, roomy, monkeypatch, prefetched):
    def run(space):
        cluster, generator = connect(roomy[:2], namespace=space), torch.Generator().manual_seed(1)
        tables = [rb.Table("a", 24, ["x", "y"], pooling="mean"), rb.Table("b", 5, ["z"])]
        bags = rb.EmbeddingBagCollection(cluster, tables, rb.optim.Adam(), if_exists="reset")
        batches = [random_batch(list("xyz"), 50, n, 900, generator, True) for n in (1, 30, 0, 30)]
        outputs = []
        for batch in rb.prefetch(batches, bags) if prefetched else batches:
            outputs.append(bags(batch).values())
            outputs[-1].square().sum().backward()
        assert cluster.table("b").step == 4
        outputs.append(cluster.table("a").read(torch.arange(900)))
        return outputs, cluster.stats()["client"]["calls"]

    whole, few = run("whole")
    monkeypatch.setattr(messages, "_MESSAGE_BYTES", 2000)
    parts, many = run("split")
    assert many > 2 * few
    assert all(map(torch.equal, whole, parts))


def test_a_batch_beyond_the_message_limit(cluster):
    rows = rb.Embedding(
        cluster, "wide", 4096, optimizer=SGD, init=ZEROS, sharding=rb.sharding.TableWise(0)
    )
    train_on(rows, torch.arange(9000))  # 147 MB each way.
    assert cluster.table("wide").read([0, 8999, 9000]).sum(1).tolist() == [-4096, -4096, 0]
    cluster.drop_table("wide")


@pytest.mark.parametrize("wire", [torch.float16, torch.bfloat16])
def test_a_narrow_wire_rounds_rows_and_gradients_and_halves_them(connect, roomy, wire):
    cluster = connect(roomy[:2], wire_dtype=wire)
    rows, ids = rb.Embedding(cluster, "t", 67, optimizer=SGD), torch.arange(500)
    stored, gradient = cluster.table("t").read(ids), torch.randn(500, 67)
    before = sum(link.bytes_received for link in cluster._connection.links)
    out = rows(ids)
    assert sum(link.bytes_received for link in cluster._connection.links) - before < 500 * 67 * 2.1
    assert torch.equal(out, stored.to(wire).float()) and not torch.equal(out, stored)
    out.backward(gradient)
    assert torch.equal(cluster.table("t").read(ids), stored - gradient.to(wire).float())


def test_a_module_cannot_be_copied(cluster):
    with pytest.raises(rb.Error, match="would share its tables"):
        copy.deepcopy(torch.nn.Sequential(collection(cluster)))


def test_a_restart_after_sigterm_finds_every_row(connect, servers):
    shards = servers(2, hot_memory="32KiB")
    cluster, ids = connect(addresses(shards)), torch.arange(3000)
    optimizer = rb.optim.RowWiseAdagrad(lr=1.0)
    train_on(rb.Embedding(cluster, "t", 8, optimizer=optimizer, init=ZEROS), ids)
    assert total(cluster, "hot_rows") > 0 and total(cluster, "cold_rows") > 2000
    for shard in shards:
        shard.stop()
        shard.start()
    cluster = connect(addresses(shards))
    train_on(rb.Embedding(cluster, "t", 8, optimizer=optimizer), ids)
    table = cluster.table("t")
    assert (len(table), table.step) == (3000, 2)
    torch.testing.assert_close(table.read(ids), torch.full((3000, 8), -1 - 0.5**0.5))


def test_a_local_cluster_keeps_rows_in_its_data_directory(tmp_path):
    with rb.local_cluster(shards=1, data_dir=tmp_path) as cluster:
        train_on(rb.Embedding(cluster, "t", 2, optimizer=SGD, init=ZEROS), [4])
    with pytest.raises(rb.Error, match="closed"):
        cluster.tables()
    with rb.local_cluster(shards=1, data_dir=tmp_path) as cluster:
        assert cluster.table("t").read([4]).tolist() == [[-1, -1]]
        with pytest.raises(rb.Error, match="in use by another server"):
            rb.local_cluster(shards=1, data_dir=tmp_path)


def test_local_shards_die_with_their_parent(tmp_path):
    script = (
        "import os, sys, rowbank as rb\n"
        "cluster = rb.local_cluster(1, sys.argv[1])\n"
        "print(open(f'/proc/self/task/{os.getpid()}/children').read(), flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    run = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert run.returncode == -9 and run.stdout.split(), run.stderr
    log, deadline = tmp_path / "shard-0.log", time.monotonic() + 60
    while "stopped" not in log.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.05)
