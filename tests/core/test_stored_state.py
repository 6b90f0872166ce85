"""Optimizer state on the shards: writes that keep it, and the rules that `rb.optim` leaves out."""

import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank.tables.rows import RowBlock, write_rows
from rowbank.tables.snapshot import Snapshot
from rowbank.tables.update_rules import BY_RULE
from rowbank_kernels.layout import STATE, Rule
from rowbank_proto.arrays import STORED
from tests.servers import addresses

TRAINED, WRITTEN = torch.arange(200), np.arange(100, 300)


def make(cluster, rule=Rule.AMSGRAD, dim=10, **settings):
    return rb.Embedding(cluster, "items", dim, 300, optimizer=BY_RULE[rule](lr=0.1), **settings)


def train(module, ids=TRAINED):
    module(ids).float().square().sum().backward()


def everything(cluster):
    with Snapshot(cluster._trainer.catalog, ["items"]) as snapshot:
        (block,) = snapshot.dense_blocks("items")
    return block


def write_weights(cluster, module):
    weights = torch.randn(len(WRITTEN), module.embedding_dim)
    record, connection = module.weight._table.bound.record, cluster._trainer.job.connection
    write_rows(connection, record, RowBlock(WRITTEN, weights), weights_only=True)
    return weights


def assert_same_state(actual, expected):
    assert actual.state.keys() == expected.state.keys()
    for name, values in expected.state.items():
        assert values[TRAINED].any(), name
        np.testing.assert_array_equal(actual.state[name], values, name)


@pytest.mark.parametrize(
    ("tiers", "settings"),
    [
        ("roomy", {}),
        ("cramped", {"sharding": rb.sharding.RowWise()}),
        ("cramped", {"dtype": torch.bfloat16, "dim": 11}),
        ("roomy", {"dtype": torch.float16, "sharding": rb.sharding.ColumnWise()}),
        ("cramped", {"rule": Rule.PARTIAL_ROWWISE_ADAM, "sharding": rb.sharding.ColumnWise()}),
    ],
)
def test_writing_weights_keeps_the_state(connect, request, tiers, settings):
    cluster = connect(request.getfixturevalue(tiers)[:2])
    module = make(cluster, **settings)
    train(module)
    before = everything(cluster)
    assert (len(module.weight._table.bound.record.cells) > 1) >= ("sharding" in settings)
    assert (cluster.stats()["tables"]["items"]["cold_rows"] > 100) == (tiers == "cramped")
    weights = write_weights(cluster, module)
    after = everything(cluster)
    assert torch.equal(after.weights, torch.cat([before.weights[:100], weights.to(before.weights)]))
    assert_same_state(after, before)
    np.testing.assert_array_equal(after.history["count"], before.history["count"])
    assert (after.history["flags"] == STORED).all() and len(cluster.table("items")) == 300


def test_expired_deleted_and_unadmitted_ids_get_zero_state(cluster):
    module, table = make(cluster, admit_after=2, expire_after_steps=2), cluster.table("items")
    for ids in ([100], [100], [101, 102], [101, 102, 103]):
        train(module, torch.tensor(ids))
    table.delete([102])
    assert table.contains([100, 101, 102, 103]).tolist() == [False, True, False, False]
    weights = write_weights(cluster, module)
    after = everything(cluster)
    assert torch.equal(after.weights[100:], weights) and len(table) == 200
    assert all(np.flatnonzero(state.any(1)).tolist() == [101] for state in after.state.values())
    assert after.history["count"][100:104].tolist() == [0, 2, 0, 1]


def test_a_write_of_weights_is_replayed(servers, connect):
    shards = servers(1, hot_memory="4KiB")
    cluster = connect(addresses(shards))
    module = make(cluster)
    train(module)
    write_weights(cluster, module)
    train(module)
    before = everything(cluster)
    shards[0].start()
    assert "replayed" in shards[0].log
    after = everything(connect(addresses(shards)))
    assert torch.equal(after.weights, before.weights)
    assert_same_state(after, before)


@pytest.mark.parametrize("rule", [r for r in Rule if r >= Rule.MOMENTUM], ids=lambda r: r.name)
def test_a_rule_resumes_from_a_checkpoint(cluster, connect, cramped, tmp_path, rule):
    module, other = make(cluster, rule), connect(cramped[:3])
    train(module)
    cluster.save(tmp_path)
    other.load(tmp_path)
    assert other.table("items").config.optimizer == BY_RULE[rule](lr=0.1)
    train(module)
    train(make(other, rule))
    ours, theirs = everything(cluster), everything(other)
    assert torch.equal(ours.weights, theirs.weights) and set(ours.state) == set(STATE[rule].vectors)
    for name, values in ours.state.items():
        np.testing.assert_array_equal(theirs.state[name], values, name)
