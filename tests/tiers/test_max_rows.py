"""`max_rows`: which ids a table keeps depends on its steps alone."""

import collections

import numpy as np
import pytest
import torch

import rowbank as rb
from tests.servers import addresses, disk_bytes


class Model:
    """The documented rule, on a dict from each id to the step that last trained it."""

    def __init__(self, most):
        self.most, self.step, self.steps = most, 0, {}

    def train(self, ids):
        spare, horizon = len(self.steps) - self.most, 0
        for step, count in sorted(collections.Counter(self.steps.values()).items())[:256]:
            if (spare := spare - count) < 0:
                break
            horizon = step + 1
        self.step += 1
        self.steps |= dict.fromkeys(ids.tolist(), self.step)
        self.steps = {id: step for id, step in self.steps.items() if step >= horizon}


def batch(step, size=40):
    """Half are new, and the rest are from the last hundred steps or so."""
    chance = np.random.default_rng(step)
    old = chance.integers(max(step - 100, 0) * size, (step + 1) * size, chance.integers(size))
    return torch.from_numpy(np.append(old, step * size + np.arange(size // 2))) * 7919 - 10**6


def held(cluster):
    pages = list(cluster.table("ids").scan())
    return torch.cat([ids for ids, _ in pages]).tolist(), torch.cat([rows for _, rows in pages])


def embedding(cluster, dim=4, **settings):
    return rb.Embedding(cluster, "ids", dim, optimizer=rb.optim.Adagrad(lr=0.1), **settings)


@pytest.mark.programs
def test_one_shard_and_three_hold_the_same_ids_through_a_kill(servers, connect):
    shards = servers(1) + servers(3, hot_memory="16KiB", log_size="256KiB")
    clusters = [connect(addresses(shards[:1])), connect(addresses(shards[1:]))]
    tables = [embedding(own, max_rows=1000, sharding=rb.sharding.RowWise()) for own in clusters]
    model, sizes = Model(1000), []
    for step in range(1000):
        for table in tables:
            table(batch(step)).square().sum().backward()
        model.train(batch(step))
        if step == 600:
            shards[2].start()
        if step % 100 == 99:
            sizes += [len(own.table("ids")) for own in clusters]
    (ids, rows), (other_ids, other_rows) = map(held, clusters)
    assert ids == other_ids and torch.equal(rows, other_rows) and set(ids) == model.steps.keys()
    assert min(sizes) >= 1000 and max(sizes) < 1000 + 2 * 60
    assert clusters[1].stats()["tables"]["ids"]["cold_rows"] > 0


def test_it_holds_through_a_late_start_a_reshard_and_a_load(servers, connect, tmp_path):
    shards = addresses(servers(3, hot_memory="16KiB"))
    cluster, model = connect(shards[:1]), Model(10**9)
    table = embedding(cluster, sharding=rb.sharding.RowWise())
    for step in range(420):
        if step == 300:  # More steps must go than one step can expire.
            table, model.most = embedding(cluster, max_rows=300), 300
        if step == 330:
            cluster.reshard(shards)
        if step == 360:
            cluster.save(tmp_path / "saved")
            (cluster := connect(shards, namespace="loaded")).load(tmp_path / "saved")
            table = embedding(cluster, max_rows=300)
        if step == 390:
            cluster.table("ids").delete(gone := list(model.steps)[::3])
            cluster.table("ids").reset_optimizer()
            model.steps = {id: at for id, at in model.steps.items() if id not in gone}
        table(batch(step)).square().sum().backward()
        model.train(batch(step))
        if step >= 300 and step % 10 < 2:
            assert set(held(cluster)[0]) == model.steps.keys(), step
    assert cluster.table("ids").config.max_rows == 300


def test_rows_of_one_step_go_together_and_never_leave_too_few(cluster):
    table = embedding(cluster, max_rows=10)
    cluster.table("ids").write(range(100), torch.ones(100, 4))
    for step, rows in enumerate([104, 108, 112, 16, 16]):
        table(1000 + 4 * step + torch.arange(4)).sum().backward()
        assert len(cluster.table("ids")) == rows


@pytest.mark.large
def test_the_disk_levels_off(servers, connect):
    (shard,) = servers(1, hot_memory="4MiB", log_size="16MiB")
    table, sizes = embedding(connect(shard.address), 64, max_rows=100_000), []
    for step in range(1000):
        table(batch(step, 4000)).square().sum().backward()
        if step % 10 == 0:
            sizes.append(disk_bytes(shard.data_dir) >> 20)
    peaks = [max(sizes[start : start + 25]) for start in range(0, 100, 25)]
    print(f"the disk's peak in each quarter of 1,000 steps: {peaks} MiB")
    assert peaks[3] < 1.5 * peaks[1] and peaks[3] < 2_000_000 * 512 / 2**20 / 2
