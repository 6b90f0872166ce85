"""What else a data directory holds: a roster, a mirror's bookmarks, and followed optimizers."""

import re

import pytest

import rowbank as rb
from tests.compat.processes import pair, run, start
from tests.compat.releases import TODAY
from tests.compat.saved import assert_same, manifest

pytestmark = pytest.mark.compat

IDLE_ROWS = 5000


@pytest.fixture(scope="module", params=["kill", "stop"])
def taken_over(request, latest, trainer_of, tmp_path_factory):
    """Today's shards on what the latest release left, and a checkpoint that it saved at its end.

    The first shard was retired, and the mirror is three steps behind.
    """
    folder, trainer = tmp_path_factory.mktemp("state"), trainer_of(latest)
    with pair(folder) as shards:
        trainer.connect(start(shards, latest), "job")
        trainer("follow")
        trainer("fill", "idle", IDLE_ROWS)
        trainer("train_followed", 3)
        trainer("reshard", [shards[1].address])
        trainer("mirror", "serving")
        trainer("train_followed", 3)
        trainer("save", folder / "expected")
        trainer("close")
        for shard in shards:
            getattr(shard, request.param)()
        start(shards, TODAY)
        assert ("replayed" in shards[1].latest_log) == (request.param == "kill")
        yield shards, folder / "expected"


def test_followed_optimizers_keep_their_rows_and_state(taken_over, tmp_path):
    shards, expected = taken_over
    tables = [table for table in manifest(expected)["tables"] if table["step"] == 6]
    assert len(tables) == 9 and len({table["spec"]["optimizer"]["rule"] for table in tables}) == 7
    with rb.connect(shards[1].address, "job", read_only=True) as cluster:
        cluster.save(tmp_path / "found")
        assert_same(tmp_path / "found", expected)
    with rb.connect(shards[1].address, "loaded") as cluster:
        cluster.load(expected)
        cluster.save(tmp_path / "loaded")
        assert_same(tmp_path / "loaded", expected)


def test_the_roster_leads_from_a_retired_shard_to_the_cluster(taken_over):
    (retired, kept), _ = taken_over
    with rb.connect(retired.address, "job", read_only=True) as cluster:
        assert cluster.addresses == [kept.address] and len(cluster.table("idle")) == IDLE_ROWS


def test_a_mirror_carries_on_from_its_bookmarks(taken_over, tmp_path):
    shards, expected = taken_over
    mirror = ["mirror", "--namespace=job", "--to-namespace=serving", "--with-state"]
    said = run(TODAY, "-m", "rowbank", *mirror, cwd=tmp_path, shards=shards[1:])
    assert 0 < int(re.search(r"mirrored ([\d,]+) rows", said)[1].replace(",", "")) < IDLE_ROWS
    with rb.connect(shards[1].address, "serving", read_only=True) as serving:
        serving.save(tmp_path / "found")
    assert_same(tmp_path / "found", expected)
