"""Which tier holds a row, and that it never matters."""

import uuid

import numpy as np
import pytest
import torch

import rowbank as rb
from tests.core.common import random_batch, total, train_on

ZEROS = rb.init.Constant(0)


def mixed_training(cluster):
    """Tables of very different record sizes take turns, so that the arena must be compacted."""
    shapes = {"tiny": (1, torch.float32), "odd": (13, torch.bfloat16), "wide": (300, torch.float16)}
    tables = [rb.Table(name, dim, dtype=dtype) for name, (dim, dtype) in shapes.items()]
    bags = rb.EmbeddingBagCollection(cluster, tables, rb.optim.Adam(lr=0.05))
    generator, seen = torch.Generator().manual_seed(5), []
    for features in [["tiny"], ["wide"], ["odd"], list(shapes), ["tiny"], ["wide", "odd"]] * 2:
        for _ in range(3):
            out = bags(random_batch(features, 40, 12, 1500, generator), features).values()
            out.cos().sum().backward()
            seen.append(out.detach())
    return seen + [cluster.table(name).read(torch.arange(1500)) for name in shapes]


def test_no_budget_changes_a_bit(connect, roomy, cramped, servers):
    expected = mixed_training(connect(roomy[0]))
    (stacked,) = servers(hot_memory="96KiB", warm_memory="200KiB")
    for address in (cramped[0], stacked.address):
        cluster = connect(address)
        assert all(map(torch.equal, mixed_training(cluster), expected))
    shard = cluster.stats()["shards"][0]
    assert (
        min(shard[name] for name in ("hot_hits", "warm_hits", "cold_reads", "warm_evictions")) > 0
    )
    assert shard["hot_bytes"] <= 96 << 10 and shard["warm_bytes"] <= 200 << 10


@pytest.fixture
def shard(connect, servers):
    """Room for 2,048 rows of 16 weights under row-wise Adagrad, with their index entries."""
    (server,) = servers(hot_memory=2048 * 128, device="cpu")
    return connect(server.address)


def table_of(cluster, name="t", **settings):
    return rb.Embedding(cluster, name, 16, optimizer=rb.optim.RowWiseAdagrad(), **settings)


def test_a_scan_does_not_flush_the_hot_set(shard):
    rows, popular = table_of(shard), torch.arange(1500)
    for _ in range(4):
        train_on(rows, popular)
    for ids in torch.arange(10_000, 50_000).split(200):
        train_on(rows, ids)
    with torch.no_grad():
        rows(torch.arange(10_000, 50_000))  # The same as one huge batch.
    before = total(shard, "hot_hits")
    rows(popular)
    assert total(shard, "cold_rows") > 39_000
    assert total(shard, "hot_hits") - before >= 1490


def test_the_hot_set_follows_a_change_of_popular_ids(shard):
    rows, generator = table_of(shard), torch.Generator().manual_seed(0)
    for first in (0, 100_000):
        for _ in range(400):
            train_on(rows, first + torch.randint(1900, (500,), generator=generator))
    before = total(shard, "hot_hits")
    rows(first + torch.arange(1900))
    assert total(shard, "hot_hits") - before > 1700


def test_clean_rows_are_never_written_and_absent_ones_asked_for_once(shard):
    rows = table_of(shard)
    for ids in torch.arange(100, 1000).split(200):
        train_on(rows, ids)
    assert total(shard, "cold_reads") == 0  # Nothing has spilled, so RocksDB cannot have them.
    for ids in torch.arange(1000, 8000).split(200):
        train_on(rows, ids)
    reads = total(shard, "cold_reads")
    train_on(rows, torch.arange(20_000, 20_100))
    assert total(shard, "cold_reads") == reads  # No id that has spilled is as high.
    train_on(rows, torch.arange(100))
    assert total(shard, "cold_reads") - reads == 100  # For the lookup, and not for the update.
    with torch.no_grad():
        for ids in torch.arange(8000).repeat(3).split(200):
            rows(ids)
    assert total(shard, "cold_reads") > 15_000
    assert 6000 < total(shard, "cold_writes") <= 8100  # Each was changed once.


def test_a_resident_table_never_spills(shard):
    pinned = table_of(shard, "pinned", num_embeddings=1000, resident=True)
    growing = rb.Embedding(shard, "growing", 40, resident=True)
    others = table_of(shard, "others")
    for start in range(0, 1000, 100):
        for _ in range(3):
            train_on(others, torch.arange(3000))
        train_on(pinned, torch.arange(start, start + 100))
        train_on(growing, torch.arange(start // 10, start // 10 + 10))
    tables = shard.stats()["tables"]
    assert (tables["pinned"]["hot_rows"], tables["growing"]["hot_rows"]) == (1000, 100)
    assert tables["others"]["cold_rows"] > 2000
    with pytest.raises(rb.Error, match="table 'big', resident tables need .* --hot-memory"):
        table_of(shard, "big", num_embeddings=1000, resident=True)
    with pytest.raises(rb.Error, match="table 'growing', resident tables need"):
        train_on(growing, torch.arange(2000))
    train_on(growing, [1])
    assert len(shard.table("growing")) == 100


@pytest.mark.parametrize("seed", range(3))
def test_random_operations_against_a_dictionary(connect, cramped, seed):
    random, admit, expire = np.random.default_rng(seed), 1 + seed, 6
    cluster = connect(cramped[:3], namespace=uuid.uuid4().hex)
    layout = [rb.sharding.RowWise(), rb.sharding.ColumnWise(2), rb.sharding.Grid()][seed]
    limits = {"admit_after": admit, "expire_after_steps": expire, "sharding": layout}
    rows = rb.Embedding(cluster, "t", 4, optimizer=rb.optim.SGD(lr=1), init=ZEROS, **limits)
    table, step = cluster.table("t"), 0
    model = {}  # By id: its value or None, its admission count, and when it was last updated.
    for turn in range(150):
        ids = random.integers(400, size=random.integers(120)).tolist()
        action = random.choice(["train", "train", "train", "write", "delete", "check"])
        if action == "train":
            train_on(rows, torch.tensor(ids, dtype=torch.int64))
            step += 1
            for row_id in set(ids):
                value, count, _ = model.get(row_id, (None, 0, 0))
                if value is not None or count + 1 >= admit:
                    value = (value or 0) - ids.count(row_id)
                model[row_id] = (value, count + 1, step)
            model = {k: entry for k, entry in model.items() if entry[2] > step - expire}
        elif action == "write":
            table.write(ids, torch.full((len(ids), 4), turn + 0.5))
            model |= dict.fromkeys(ids, (turn + 0.5, 0, step))
        elif action == "delete":
            table.delete(ids)
            model = {k: entry for k, entry in model.items() if k not in ids}
        else:
            stored = {k: entry[0] for k, entry in model.items() if entry[0] is not None}
            assert table.read(ids)[:, 3].tolist() == [stored.get(k, 0) for k in ids]
            assert table.contains(ids).tolist() == [k in stored for k in ids]
            pages = [zip(own.tolist(), values[:, 0].tolist()) for own, values in table.scan(50)]
            assert [pair for page in pages for pair in page] == sorted(stored.items())
            if turn % 2:
                assert len(table) == len(stored)
    assert table.step == step and cluster.stats()["tables"]["t"]["cold_rows"] > 0


def test_an_update_finds_rows_that_moved_after_their_lookup(servers, connect):
    """A shard keeps a lookup's findings for its update, and must notice when they go stale."""
    (server,) = servers(hot_memory="64KiB")
    cluster, ids = connect(server.address), torch.arange(100)
    rows = rb.Embedding(cluster, "t", 32, optimizer=rb.optim.SGD(1), init=rb.init.Constant(0))
    table = cluster.table("t")
    table.write(ids, ids[:, None].expand(-1, 32))
    out, others = rows(ids), torch.arange(1000, 3000)
    table.write(others, torch.full((2000, 32), -7))
    table.delete(range(50))
    assert cluster.stats()["tables"]["t"]["cold_rows"] > 0
    out.sum().backward()
    assert table.read(ids)[:, 0].tolist() == [-1] * 50 + list(range(49, 99))
    assert table.read(others).unique().tolist() == [-7]
