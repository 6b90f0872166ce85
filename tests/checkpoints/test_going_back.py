"""Loading a checkpoint that the tables descend from, and `cluster.resume`."""

import random

import pytest
import torch
from torch import nn

import rowbank as rb
from rowbank.checkpoint import load, parts
from rowbank.tables import pages
from tests.checkpoints.support import assert_same, everything
from tests.servers import addresses, traffic

ROWS = 1500


def build(cluster, seed=0, rule=torch.optim.AdamW, **settings):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"words": nn.Embedding(ROWS, 16)})
    rb.offload(model, cluster, overrides={"words": settings})
    return model, rule(model.parameters(), lr=0.05)


def train(model, optimizer, steps, ids=12):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        optimizer.param_groups[0]["lr"] = 0.05 / (1 + step % 7)
        rows = model["words"](torch.randint(ROWS, (ids,), generator=generator))
        rows.backward(torch.randn(rows.shape, generator=generator))
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture
def rewinds(monkeypatch):
    """The tables that loads have taken back by their changes alone."""
    names, as_patch = [], load._as_patch

    def noted(creation, held):
        reset = as_patch(creation, held)
        names.extend([creation.table.spec.name] if reset else [])
        return reset

    monkeypatch.setattr(load, "_as_patch", noted)
    return names


@pytest.mark.parametrize(
    ("shards", "settings"),
    [
        ("roomy", {"sharding": rb.sharding.RowWise()}),
        ("cramped", {"sharding": rb.sharding.Grid(2), "num_embeddings": None, "admit_after": 2}),
        ("cramped", {"sharding": rb.sharding.RowWise(), "expire_after_steps": 25}),
        ("roomy", {"sharding": rb.sharding.ColumnWise(2), "num_embeddings": None, "max_rows": 700}),
    ],
)
def test_going_back_gives_what_a_whole_load_does(
    request, connect, elsewhere, tmp_path, monkeypatch, rewinds, shards, settings
):
    monkeypatch.setattr(pages, "_PAGE_BYTES", 20_000)
    monkeypatch.setattr(parts, "_PART_BYTES", 20_000)
    shards = request.getfixturevalue(shards)
    cluster, chance, saves = connect(shards), random.Random(1), []
    model, optimizer = build(cluster, **settings)
    train(model, optimizer, range(30), ids=60)
    for turn in range(4):
        for part in range(3):
            train(model, optimizer, [chance.randrange(10**6) for _ in range(3)])
            cluster.table("words").delete(chance.sample(range(ROWS), 15))
            cluster.table("words").write(chance.sample(range(ROWS), 3), torch.randn(3, 16))
            if part < 2:
                saves.append(tmp_path / f"{turn}-{part}")
                cluster.save(saves[-1], base=saves[-2] if part else None)
        len(cluster.table("words"))  # This sweeps expired rows away.
        other = elsewhere(shards)
        twin = build(other, **settings)
        for own in (cluster, other):
            own.load(saves[-1 - turn % 2])
        assert len(rewinds) == turn + 1
        assert_same(everything(cluster, tmp_path), everything(other, tmp_path))
        for own in ((model, optimizer), twin):
            train(*own, range(100, 103), ids=40)
        assert_same(everything(cluster, tmp_path), everything(other, tmp_path))
        assert len(cluster.table("words")) == len(other.table("words"))


def test_only_the_changes_travel_again_and_again_and_survive_a_kill(servers, connect, tmp_path):
    shards = servers(2, hot_memory="64KiB")
    cluster = connect(addresses(shards))
    model, optimizer = build(cluster, sharding=rb.sharding.RowWise())
    train(model, optimizer, range(3))
    cluster.save(tmp_path / "saved", extra={"epoch": 3})
    wanted = everything(cluster, tmp_path)
    other = connect(addresses(shards), namespace="other")
    whole = traffic(other, lambda: other.load(tmp_path / "saved"))
    for turn in range(3):
        train(model, optimizer, [10 + turn])
        assert traffic(cluster, lambda: cluster.resume(tmp_path / "saved")) < whole / 10
        shards[turn % 2].start()
        assert_same(everything(cluster, tmp_path), wanted)
    assert cluster.resume(tmp_path / "saved") == {"epoch": 3}


def test_copies_of_the_later_rows_are_not_continued(cluster, elsewhere, roomy, tmp_path, rewinds):
    model, optimizer = build(cluster)
    train(model, optimizer, range(2))
    cluster.save(tmp_path / "early")
    train(model, optimizer, range(2, 4))
    cluster.save(tmp_path / "late")
    cluster.mirror(mirror := elsewhere(roomy[2:]), with_state=True)
    cluster.load(tmp_path / "early")
    train(model, optimizer, range(10, 15))
    cluster.mirror(mirror, with_state=True)
    wanted = everything(cluster, tmp_path)
    assert rewinds == ["words"]
    assert_same(everything(mirror, tmp_path), wanted)
    for base in ("early", "late"):
        cluster.save(tmp_path / "increment", base=tmp_path / base)
        (other := elsewhere(roomy[:1])).load(tmp_path / "increment")
        assert_same(everything(other, tmp_path), wanted)


def test_a_job_that_dies_between_two_shards_is_completed(connect, roomy, tmp_path, monkeypatch):
    cluster = connect(roomy[:2])
    model, optimizer = build(cluster, sharding=rb.sharding.RowWise())
    train(model, optimizer, range(2))
    cluster.save(tmp_path / "saved")
    wanted = everything(cluster, tmp_path)
    train(model, optimizer, range(2, 4))
    monkeypatch.setattr(cluster._catalog, "complete", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cluster.load(tmp_path / "saved")
    build(cluster := connect(roomy[:2]))
    assert_same(everything(cluster, tmp_path), wanted)


@pytest.mark.parametrize("on_meta", [False, True])
def test_with_no_checkpoint_the_rows_are_those_given(connect, elsewhere, roomy, tmp_path, on_meta):
    results = []
    for cluster in (connect(roomy[:2]), connect(roomy[:2]), elsewhere(roomy[:2])):
        with torch.device("meta" if on_meta else "cpu"):
            model, optimizer = build(cluster, seed=min(len(results), 1))
        assert cluster.resume(tmp_path / "none") is None
        assert cluster.table("words").step == 0
        train(model, optimizer, range(3))
        results.append((model["words"].weight.detach().clone(), cluster.table("words").step))
    assert_same(results[1], results[2])


def test_a_mistyped_path_is_refused_once_anyone_has_saved(servers, connect, tmp_path):
    (shard,) = servers(1)
    train(*build(connect(shard.address)), range(3))
    wanted = everything(connect(shard.address, read_only=True), tmp_path)
    shard.start()
    model, _ = build(cluster := connect(shard.address))
    with pytest.raises(rb.CheckpointError, match="no checkpoint at .*evrything.* saved elsewhere"):
        cluster.resume(tmp_path / "evrything")
    with pytest.raises(rb.InvalidInput, match="stored with other rows"):
        model["words"](torch.tensor([1]))
    assert_same(everything(cluster, tmp_path), wanted)


def test_a_save_that_failed_does_not_count(connect, roomy, tmp_path):
    train(*build(cluster := connect(roomy[:2])), range(3))
    with pytest.raises(rb.Error):
        cluster.save(tmp_path / "run", extra=object())
    build(cluster := connect(roomy[:2]))
    assert cluster.resume(tmp_path / "run") is None and cluster.table("words").step == 0


def test_a_damaged_checkpoint_is_not_taken_for_none(cluster, tmp_path):
    build(cluster)
    (tmp_path / "manifest.json").write_text("{")
    with pytest.raises(rb.CheckpointError, match="damaged"):
        cluster.resume(tmp_path)


@pytest.mark.parametrize("is_seeded", [False, True])
def test_a_module_that_attaches_starts_again_only_from_nothing(connect, roomy, tmp_path, is_seeded):
    first = rb.Embedding(cluster := connect(roomy[:2]), "own", 4)
    start = first(torch.tensor([1])).detach()
    if is_seeded:
        cluster.table("own").write([2], torch.ones(1, 4))
    assert cluster.resume(tmp_path) is None and len(cluster.table("own")) == is_seeded
    first(torch.tensor([1])).sum().backward()
    second = rb.Embedding(cluster := connect(roomy[:2]), "own", 4)
    if is_seeded:
        with pytest.raises(rb.CheckpointError, match="began with rows"):
            cluster.resume(tmp_path)
    else:
        assert cluster.resume(tmp_path) is None
    assert torch.equal(second(torch.tensor([1])), start) != is_seeded
