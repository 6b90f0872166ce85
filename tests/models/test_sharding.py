import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank.tables.config import to_spec
from rowbank.tables.planner import Load, plan
from rowbank_proto.routing import BUCKETS

how = rb.sharding
GIB = 1 << 30


@pytest.mark.parametrize(
    ("sharding", "cells"),
    [
        (how.TableWise(2), [(2, (0, 10), 1)]),
        (how.RowWise(), [(shard, (0, 10), 0.25) for shard in range(4)]),
        (how.RowWise([3, 0]), [(3, (0, 10), 0.5), (0, (0, 10), 0.5)]),
        (how.ColumnWise(3, [1, 2]), [(1, (0, 3), 1), (2, (3, 6), 1), (1, (6, 10), 1)]),
        (how.TableRowWise("host1"), [(2, (0, 10), 0.5), (3, (0, 10), 0.5)]),
        (how.TableColumnWise(host="host0"), [(0, (0, 5), 1), (1, (5, 10), 1)]),
        (how.Grid(), [(0, (0, 5), 0.5), (1, (0, 5), 0.5), (2, (5, 10), 0.5), (3, (5, 10), 0.5)]),
    ],
    ids=str,
)
def test_each_type_puts_rows_where_its_plan_says(sharding, cells, connect, roomy):
    model = rb.Embedding(connect(roomy), "[b]items", 10, 1000, sharding=sharding)
    assert [(cell.shard, cell.columns, cell.share) for cell in model.plan] == cells
    lines = str(model.plan).splitlines()[2:]
    for line, (shard, *_) in zip(lines, cells, strict=True):
        expected = [
            "[b]items",
            type(sharding).__name__,
            str(shard),
            roomy[shard],
            f"host{shard // 2}",
        ]
        assert line.split()[:5] == expected


@pytest.mark.parametrize("shards", [2, 3, 4])
@pytest.mark.parametrize("pattern", ["multiples", "high bits"])
def test_patterned_ids_spread_evenly(pattern, shards, connect, roomy):
    cluster, count = connect(roomy[:shards]), 2**15
    rb.Embedding(cluster, "a", 1, sharding=how.RowWise())
    numbers = np.arange(count, dtype=np.uint64)
    ids = numbers * np.uint64(shards) if pattern == "multiples" else numbers << np.uint64(49)
    cluster.table("a").write(ids, torch.zeros(count, 1))
    for address in roomy[:shards]:
        held = connect([address], read_only=True).stats()["tables"]["a"]["rows"]
        assert held == pytest.approx(count / shards, rel=0.05)


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        (how.TableWise(2), "shard 2"),
        (how.TableRowWise("elsewhere"), "host 'elsewhere'"),
        (how.ColumnWise(5), "too few for 5 slices"),
    ],
)
def test_an_impossible_request_changes_nothing(sharding, message, cluster, connect):
    running = rb.Embedding(cluster, "running", 4)
    tables = [rb.Table("fine", 4), rb.Table("wrong", 4, sharding=sharding)]
    with pytest.raises(rb.InvalidInput, match=f"'wrong'.*{message}"):
        rb.EmbeddingBagCollection(connect(cluster.addresses), tables)
    assert cluster.tables() == ["running"]
    running(torch.tensor([1])).sum().backward()  # It has not been fenced.


def test_a_resident_table_stays_hot_beside_one_that_spills(connect, cramped):
    cluster = connect(cramped)
    tables = [rb.Table("kept", 2, ["a"], resident=True), rb.Table("spills", 16, ["a", "b"])]
    model = rb.EmbeddingBagCollection(cluster, tables)
    for start in range(0, 900, 300):
        ids = torch.cat([torch.arange(300) % 8, torch.arange(start, start + 300)])
        model(rb.JaggedBatch(["a", "b"], ids, [1] * 600)).values().sum().backward()
    counts = cluster.stats()["tables"]
    cluster.drop_table("kept")  # The shards are shared, and it would hold their memory.
    assert counts["kept"]["hot_rows"] == counts["kept"]["rows"] == 8
    assert counts["spills"]["cold_rows"] > 600


def planned(tables, gibibytes):
    loads = [Load(str(at), f"host{at}", size * GIB, 0) for at, size in enumerate(gibibytes)]
    return plan(list(map(to_spec, tables)), loads), loads


def test_the_planner_balances_and_ignores_the_order_of_tables():
    tables = [rb.Table(f"t{i}", 16 << i % 3, num_embeddings=10_000 * (i + 1)) for i in range(40)]
    cells, loads = planned(tables, [8] * 4)
    assert cells == planned(tables[::-1], [8] * 4)[0]
    assert all(len(own) == 1 for own in cells.values())
    for figure in ("stored_bytes", "traffic"):
        values = [getattr(load, figure) for load in loads]
        assert max(values) < 1.25 * np.mean(values)


@pytest.mark.parametrize("rows", [None, 10**9])
def test_the_planner_splits_a_large_table_by_rows_and_by_capacity(rows):
    cells = planned([rb.Table("t", 256, num_embeddings=rows)], [1, 3, 4])[0]["t"]
    assert {(cell.column_start, cell.column_end) for cell in cells} == {(0, 256)}
    assert [(cell.bucket_end - cell.bucket_start) / BUCKETS for cell in cells] == [
        1 / 8,
        3 / 8,
        0.5,
    ]


def test_the_planner_fills_no_shard_while_another_has_room():
    tables = [rb.Table(f"t{i}", 64, num_embeddings=500_000) for i in range(48)]
    loads = planned(tables, [1, 8])[1]
    assert all(0 < load.stored_bytes <= load.hot_bytes for load in loads)
