"""Clients and shards of an old release and of today work together, with the same numbers."""

import pytest
import torch

import rowbank as rb
from tests.compat.processes import run, start
from tests.compat.releases import TODAY
from tests.compat.saved import assert_same
from tests.compat.timeline import BASE, END, INCREMENT, STAGED
from tests.servers import addresses

pytestmark = pytest.mark.compat


@pytest.fixture
def releases(old):
    return {"old": old, "today": TODAY}


@pytest.mark.parametrize(
    ("client", "first", "second"),
    [
        ("old", "today", "today"),
        ("today", "old", "old"),
        ("old", "old", "today"),
        ("today", "today", "old"),
    ],
    ids=lambda name: name,
)
def test_a_client_creates_trains_saves_and_loads(
    client,
    first,
    second,
    releases,
    old_shards,
    todays_shards,
    trainer_of,
    namespace,
    reference,
    assert_at,
    tmp_path,
):
    running = {"old": old_shards, "today": todays_shards}
    trainer = trainer_of(releases[client])
    trainer.connect([running[first][0], running[second][1]], namespace)
    trainer("open")
    trainer("train", 0, BASE)
    trainer("save", tmp_path / "base")
    trainer("train", BASE, INCREMENT)
    trainer("save", tmp_path / "increment", tmp_path / "base")
    assert_same(tmp_path / "increment", reference / "increment")
    trainer("train", INCREMENT, STAGED)  # The load must undo these steps.
    trainer("load", tmp_path / "increment")
    trainer("train", INCREMENT, END)
    assert_at(trainer, END)
    assert all(shard["up"] for shard in trainer("stats")["shards"])
    trainer("close")


@pytest.mark.parametrize("client", ["old", "today"])
def test_a_rolling_upgrade_under_a_running_trainer(
    client, releases, old, own_shards, trainer_of, assert_at
):
    """Each shard is replaced with a step staged on it, while the trainer tries to commit that.

    The first stops cleanly, so its step is in a recovery point. The second is killed, so its step
    is in the log.
    """
    first, second = start(own_shards, old)
    trainer, done = trainer_of(releases[client]), 0
    trainer.connect(own_shards, "job")
    trainer("open")
    for shard, end, step in [(first, first.stop, BASE + 1), (second, second.kill, STAGED)]:
        trainer("train", done, step)
        trainer("stage", step)
        end()
        trainer.send("commit")
        trainer.send("train", step + 1, step + 3)
        assert trainer.is_waiting()
        start([shard], TODAY)
        trainer.answer()
        done = step + 3
    assert "replayed" not in first.latest_log and "replayed" in second.latest_log
    trainer("train", done, END)
    assert_at(trainer, END)
    trainer("close")


def test_an_old_clients_tables_are_resharded_and_it_is_told_to_upgrade(
    old, old_shards, own_shards, trainer_of, assert_at, tmp_path
):
    first, second = addresses(start(own_shards, TODAY))
    trainer = trainer_of(old)
    trainer.connect(own_shards, "job")
    trainer("open")
    trainer("train", 0, END)
    with rb.connect([first, second]) as cluster:
        with pytest.raises(rb.Error, match="too old to move tables"):
            cluster.reshard([first, old_shards[0].address])
        cluster.reshard(second)
    with pytest.raises(AssertionError, match=f"upgrade rowbank and connect again, to {second}"):
        trainer("train", END, END + 1)
    trainer = trainer_of(TODAY)
    trainer.connect(own_shards, "job")
    assert_at(trainer, END)
    trainer("close")


def test_an_old_export_loads(old, old_shards, todays_shards, trainer_of, namespace, tmp_path):
    trainer, shards = trainer_of(old), addresses(old_shards)
    trainer.connect(old_shards, namespace)
    trainer("open")
    trainer("train", 0, BASE)
    trainer("close")
    run(
        old,
        "-m",
        "rowbank",
        "export",
        ".",
        f"--namespace={namespace}",
        cwd=tmp_path,
        shards=old_shards,
    )
    with (
        rb.connect(shards, namespace) as theirs,
        rb.connect(addresses(todays_shards), namespace) as ours,
    ):
        ours.load(tmp_path)
        assert ours.tables() == theirs.tables() != []
        for name in theirs.tables():
            for ids, rows in theirs.table(name).scan():
                assert torch.equal(ours.table(name).read(ids), rows)
