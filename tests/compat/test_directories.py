"""Today's shards open an old release's data directories whole, and train on to its numbers."""

import re
import shutil

import pytest

from tests.compat.processes import pair, start
from tests.compat.releases import TODAY
from tests.compat.saved import assert_same
from tests.compat.timeline import BASE, END, INCREMENT, STAGED

pytestmark = pytest.mark.compat


@pytest.fixture(scope="module")
def left(old, trainer_of, tmp_path_factory):
    """A folder of what the old release left behind, at three moments of one run.

    "stopped" is after a clean stop, "staged" after a kill with a step staged, and "committed" after
    a kill with that step committed. The last two hold a recovery point, and a log that follows it.
    """
    folder, trainer = tmp_path_factory.mktemp("left"), trainer_of(old)

    def keep(moment):
        for index, shard in enumerate(shards):
            if moment == "stopped":
                shard.stop()
            else:
                shard.kill()
            shutil.copytree(shard.data_dir, folder / moment / str(index))
            assert list((folder / moment / str(index)).glob("points/[0-9]*/rocks/*.sst"))
        start(shards, old)

    with pair(folder) as shards:
        trainer.connect(start(shards, old), "job")
        trainer("open")
        trainer("train", 0, BASE)
        trainer("save", folder / "base")
        for kind in old.export_types:
            trainer("export", folder / kind, kind)
        trainer("train", BASE, INCREMENT)
        tables = trainer("stats")["tables"]
        assert [name for name, table in tables.items() if not table["cold_rows"]] == []
        assert all(any(t[tier] for t in tables.values()) for tier in ("hot_rows", "warm_rows"))
        keep("stopped")
        trainer("train", INCREMENT, STAGED)
        trainer("stage", STAGED)
        keep("staged")
        trainer("commit")
        keep("committed")
        trainer("close")
    return folder


def take_over(shards, left, moments):
    for index, (shard, moment) in enumerate(zip(shards, moments)):
        shutil.copytree(left / moment / str(index), shard.data_dir)
    start(shards, TODAY)
    for shard, moment in zip(shards, moments):
        replayed = re.search(r"replayed \d+ changes", shard.latest_log)
        assert bool(replayed) == (moment != "stopped"), shard.latest_log
    return shards


@pytest.mark.parametrize(
    ("moments", "steps"),
    [
        pytest.param(["stopped", "stopped"], INCREMENT, id="stopped cleanly"),
        # A new job drops a step that no shard committed, and completes one that any shard did.
        pytest.param(["staged", "staged"], STAGED, id="killed with a step staged"),
        pytest.param(["committed", "staged"], STAGED + 1, id="killed with a step half committed"),
    ],
)
def test_they_open_and_train_on(moments, steps, left, own_shards, trainer_of, assert_at):
    trainer = trainer_of(TODAY)
    trainer.connect(take_over(own_shards, left, moments), "job")
    # This comes before any module is opened, because a module would bring its own settings.
    assert_at(trainer, steps)
    trainer("open")
    trainer("train", steps, END)
    assert_at(trainer, END)
    trainer("close")

    # The directories now hold what both releases wrote, and must survive a crash in that state.
    trainer.connect(start(own_shards, TODAY), "job")
    assert_at(trainer, END)
    trainer("close")


def test_chains_of_increments_go_on(old, left, own_shards, trainer_of, reference, tmp_path):
    trainer = trainer_of(TODAY)
    trainer.connect(take_over(own_shards, left, ["stopped", "stopped"]), "job")
    trainer("save", tmp_path / "increment", left / "base")
    assert_same(tmp_path / "increment", reference / "increment")
    for kind in old.export_types:
        trainer("export", tmp_path / kind, kind, left / kind)
        assert_same(tmp_path / kind, reference / f"{kind}-increment")
    trainer("close")
