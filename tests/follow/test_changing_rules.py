"""A table takes another rule without a copy, and no step wipes state that it was given."""

import pytest
import torch
from torch import nn, optim

import rowbank as rb
from tests.follow.test_idle_rows import DIM, EVERY, OPTIMIZERS, Pair
from tests.servers import addresses, traffic

# Their records have five sizes, and grow and shrink in turn.
SERIES = [
    OPTIMIZERS["adamw"],
    lambda p: optim.SGD(p, 0.1, weight_decay=0.2),
    lambda p: optim.AdamW(p, 0.02, amsgrad=True),
    lambda p: optim.Adagrad(p, 0.1, eps=1e-3),
    OPTIMIZERS["momentum"],
    OPTIMIZERS["momentum"],
    lambda p: optim.RMSprop(p, 0.003, eps=1e-2, momentum=0.5),
]


def test_the_cost_does_not_follow_the_tables_size(elsewhere, roomy):
    def cost(rows):
        model = rb.offload(nn.Embedding(rows, 64), cluster := elsewhere(roomy[:2]))
        model(torch.arange(4)).sum().backward()
        first = traffic(cluster, optim.AdamW(model.parameters()).step)
        return first + traffic(cluster, cluster.table("embedding").reset_optimizer)

    assert cost(100_000) < 1.2 * cost(100) < 50_000


@pytest.mark.parametrize(
    "flags", [{"hot_memory": "1MiB"}, {"warm_memory": "8KiB"}], ids=["hot", "spilled"]
)
def test_rows_of_every_earlier_rule_stay_right(flags, forked_shards, connect, elsewhere, tmp_path):
    """Rows stay idle through several rules, while scans, kills and a reshard come between."""
    shards = forked_shards(3, **flags)
    pair = Pair(cluster := connect(addresses(shards[:2])), sharding=rb.sharding.RowWise())
    pair.table.write(EVERY[::2], pair.initial[::2])
    for turn, make in enumerate(SERIES):
        scan, before = pair.table.scan(1), pair.table.read(EVERY)
        next(scan)
        pair.use(make)
        pair.train(4, EVERY[turn::11]), pair.train(3, EVERY[:3])
        assert all(rows.equal(before[ids]) for ids, rows in scan)
        rows = pair.check()
        assert pair.table.topk(rows[:1], 1, "l2")[1] == 0
        if turn == 2:
            pair.ours.weight.data[5:40] = pair.expected[5:40] = 0.25
        if turn == 4:
            cluster.reshard(addresses(shards))
        (shards[0].kill if turn % 2 else shards[0].stop)(), shards[0].start()
        assert turn == 2 or pair.check().equal(rows)
    cluster.save(tmp_path / "saved")
    (other := elsewhere(addresses(shards[2:]))).load(tmp_path / "saved")
    assert pair.check(other).equal(rows) and len(other.table("t")) == len(pair.table)
    assert bool(cluster.stats()["tables"]["t"]["cold_rows"]) == ("warm_memory" in flags)


def test_rows_of_an_earlier_rule_expire_and_can_be_deleted(connect, cramped):
    cluster = connect(cramped[:2])
    rb.Embedding(cluster, "t", DIM, expire_after_steps=3, admit_after=2)
    table, ones = cluster.table("t"), torch.ones(len(EVERY), DIM)
    initial = table.read(EVERY)
    table.apply_gradients(EVERY, ones), table.apply_gradients(EVERY[:200], ones[:200])
    table.reset_optimizer(rb.optim.Adam(0.5))
    table.delete(EVERY[:50])
    assert len(table) == 150
    for _ in range(3):
        table.apply_gradients([1, 100, 250], ones[:3])
    moved = initial.clone()
    moved[[1, 100, 250]] = table.read([1, 100, 250])
    assert table.read(EVERY).equal(moved) and len(table) == 3
    torch.testing.assert_close(
        moved[[100, 250]], initial[[100, 250]] - torch.tensor([[1.51], [1.5]])
    )


@pytest.mark.parametrize("way", ["attached", "loaded"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.Adagrad])
def test_another_optimizer_does_not_wipe_state_that_was_given(kind, way, cluster, tmp_path):
    pair = Pair(cluster)
    pair.train(3)
    cluster.save(tmp_path)
    if way == "loaded":
        cluster.load(tmp_path)
    else:
        pair.ours, names = nn.Embedding(len(EVERY), DIM), {"*": {"name": "t"}}
        rb.offload(pair.ours, cluster, overrides=names, if_exists="attach")
    pair.use(lambda parameters: kind(parameters, 0.1))
    with pytest.raises(rb.InvalidInput, match=r"state of Adam.*reset_optimizer"):
        pair.train(1)
    assert pair.table.step == 3 and isinstance(pair.table.config.optimizer, rb.optim.Adam)
    pair.ours.zero_grad(), pair.table.reset_optimizer()
    pair.train(2)
    pair.check()


def test_a_trainer_that_missed_a_reset_does_not_apply_its_old_settings(connect, roomy):
    first, second = (connect(roomy[:2], mode="async") for _ in range(2))
    rb.Embedding(first, "t", 1, optimizer=rb.optim.Adam(100), init=rb.init.Constant(0))
    stale = rb.EmbeddingCollection.open(second, ["t"])
    first.table("t").reset_optimizer(rb.optim.SGD(1))
    for _ in range(2):
        try:
            stale(rb.JaggedBatch(["t"], [1], [1]))["t"].values().sum().backward()
        except rb.TableNotFound:
            second.table("t").step  # noqa: B018
    assert second.table("t").read([1]).item() in (-1, -2)
