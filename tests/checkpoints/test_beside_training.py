"""Saves, scans and readers while another process trains, and while shards restart."""

import subprocess
import sys

import pytest
import torch

import rowbank as rb
from rowbank.checkpoint.files import Draft
from tests.checkpoints.support import assert_same, contents, everything, make_bags, train
from tests.operations.support import eventually
from tests.servers import addresses

ROWS = 300
# Every step adds one to every weight, so a weight says which step it is from.
TRAINER = f"""
import sys, time, torch, rowbank as rb

layouts = rb.sharding.RowWise(), rb.sharding.ColumnWise(), rb.sharding.TableWise(2)
tables = [
    rb.Table(name, 6, ["f"], sharding=layout, init=rb.init.Constant(0))
    for name, layout in zip("abc", layouts)
]
bags = rb.EmbeddingBagCollection(rb.connect(*sys.argv[1:]), tables, rb.optim.SGD(lr=1))
batch, end = rb.JaggedBatch(["f"], range({ROWS}), [{ROWS}]), time.monotonic() + 200
while time.monotonic() < end:
    (-bags(batch).values()).sum().backward()
"""


@pytest.fixture(params=["roomy", "cramped"])
def reader(request, connect, namespace):
    """A read-only connection to tables that another process is training."""
    shards = request.getfixturevalue(request.param)[:3]
    trainer = subprocess.Popen([sys.executable, "-c", TRAINER, ",".join(shards), namespace])
    try:
        cluster = connect(shards, read_only=True)
        eventually(lambda: "c" in cluster.tables() and cluster.table("c").step)
        cold = cluster.stats()["tables"]["c"]["cold_rows"]
        assert bool(cold) == (request.param == "cramped")
        yield cluster
        assert trainer.poll() is None, "the trainer was disturbed"
    finally:
        trainer.kill()
        trainer.wait()


def test_saves_scans_and_lookups_each_see_whole_steps(reader, tmp_path, small_parts):
    table, steps = reader.table("b"), []
    bags = rb.EmbeddingBagCollection.open(reader, ["c"])
    for _ in range(8):
        reader.save(tmp_path)
        saved = contents(tmp_path)
        steps.append(int(saved["a"]["counters"][0]))
        for name in "abc":
            assert saved[name]["counters"][0] == steps[-1]
            assert torch.equal(saved[name]["weights"], torch.full((ROWS, 6), float(steps[-1])))
        pages = table.scan(batch_size=100)
        first = next(pages)[1]
        eventually(lambda first=first: table.step > first[0, 0] + 1)
        assert all(torch.equal(rows, first) for _, rows in pages)
        out = bags(rb.JaggedBatch(["f"], range(ROWS), [1] * ROWS)).values()
        assert len(out.unique()) == 1 and not out.requires_grad
    assert steps == sorted(set(steps))


def test_a_save_starts_again_when_a_shard_restarts(
    servers, connect, tmp_path, monkeypatch, small_parts
):
    shards = servers(2)
    cluster = connect(addresses(shards))
    train(make_bags(cluster, items={"sharding": rb.sharding.RowWise()}), range(20))
    expected, write, drafts = everything(cluster, tmp_path), Draft.write, []

    def write_after_a_crash(draft, *arguments):
        drafts.append(draft.id)
        if len(drafts) == 1:
            shards[0].start()
        return write(draft, *arguments)

    monkeypatch.setattr(Draft, "write", write_after_a_crash)
    cluster.save(tmp_path / "saved")
    assert len(set(drafts)) == 2
    assert_same(contents(tmp_path / "saved"), expected)
