"""Resizing a table: directly, by attaching, and by loading."""

import logging

import pytest
import torch

import rowbank as rb
from rowbank.job.team import Team
from rowbank_proto.v1 import shard_pb2 as pb
from tests.servers import addresses

OLD, NEW = torch.arange(0, 200, 2), torch.arange(150, 300)


def items(cluster, size, name="items", **settings):
    usual = {"optimizer": rb.optim.Adam(lr=0.1), "init": rb.init.Normal(0, 1)}
    settings = usual | {"sharding": rb.sharding.RowWise()} | settings
    return rb.Embedding(cluster, name, 8, size, **settings)


def train(module, ids):
    module(ids).square().sum().backward()


def size_of(cluster):
    return cluster.table("items").config.num_embeddings


def rows_of(cluster):
    return cluster.table("items").read(torch.arange(300))


@pytest.fixture
def expected(connect, roomy, namespace):
    """The rows of a table that was large from the start, after a step on OLD and one on NEW."""
    twin = connect(roomy[:2], namespace=namespace + "twin")
    module = items(twin, 300)
    train(module, OLD)
    train(module, NEW)
    return rows_of(twin)


@pytest.mark.parametrize("size", [300, None])
@pytest.mark.parametrize("way", ["resize", "attach"])
def test_a_grown_table_equals_one_that_was_large(connect, cramped, expected, way, size):
    cluster = connect(cramped[:2])
    module = items(cluster, 200)
    train(module, OLD)
    assert cluster.table("items").config.num_embeddings == 200
    with pytest.raises(rb.InvalidInput, match="id 200 is outside"):
        module(NEW)
    generation = module.weight._table.bound.record.generation
    for _ in range(2):
        cluster.table("items").resize(size) if way == "resize" else items(cluster, size)
    train(module, NEW)
    assert torch.equal(rows_of(cluster), expected)
    assert (size_of(cluster), module.weight._table.bound.record.generation) == (size, generation)
    if size:
        assert torch.equal(module.weight.full_tensor(), expected)
        with pytest.raises(rb.InvalidInput, match="id 300 is outside .* has 300 rows"):
            module(torch.tensor([300]))


def test_a_reader_finds_out(cluster, connect):
    for name in ("items", "users"):
        items(cluster, 200, name)
    readers = [connect(cluster.addresses, read_only=True) for _ in range(2)]
    handle = readers[0].table("items")
    bags = rb.EmbeddingBagCollection.open(readers[1], ["items", "users"])
    cluster.table("items").resize(300)
    assert torch.equal(handle.read([250]), rows_of(cluster)[[250]])
    with pytest.raises(rb.InvalidInput, match="feature 'users': id 250 is outside"):
        bags(rb.JaggedBatch(["items", "users"], [250, 250], [1, 1]))
    out = bags(rb.JaggedBatch(["items", "users"], [250, 5], [1, 1]))
    assert torch.equal(out["items"], rows_of(cluster)[[250]])


def test_refusals_change_nothing_and_fence_nobody(cluster, connect):
    module, other = items(cluster, 200), connect(cluster.addresses)
    for size, message in [(199, "cannot shrink to 199"), (0, "num_embeddings"), (2.5, "num_emb")]:
        with pytest.raises(rb.Error, match=message):
            other.table("items").resize(size)
    with pytest.raises(rb.InvalidInput, match=r"resize\(300\)"):
        items(other, 300, frozen=True)
    with pytest.raises(rb.AccessDenied):
        connect(cluster.addresses, read_only=True).table("items").resize(300)
    train(module, OLD)
    assert size_of(cluster) == 200


def test_a_resident_table_must_still_fit_every_shard(connect, roomy, cramped):
    cluster = connect([roomy[0], cramped[0]])
    items(cluster, 2, resident=True)
    with pytest.raises(rb.Error, match="--hot-memory"):
        cluster.table("items").resize(10_000)
    listings = cluster._trainer.catalog.survey().listings
    assert [listing.tables[0].table.spec.num_embeddings for listing in listings] == [2, 2]
    cluster.table("items").resize(4)
    assert size_of(cluster) == 4


@pytest.mark.parametrize("reached", [0, 1])
def test_an_interrupted_resize_is_completed_by_repeating_it(cluster, expected, reached):
    module = items(cluster, 200)
    train(module, OLD)
    resizing = pb.Resizing(
        generation=module.weight._table.bound.record.generation, num_embeddings=300
    )
    cluster._trainer.job.connection.links[reached].call("Alter", pb.AlterRequest(resize=[resizing]))
    assert size_of(cluster) == 200
    cluster.table("items").resize(300)
    train(module, NEW)
    assert torch.equal(rows_of(cluster), expected)


def test_a_rank_may_lag_behind_another(connect, roomy):
    ranks = [connect(roomy[:2]) for _ in range(2)]
    for rank, cluster in enumerate(ranks):
        cluster._trainer.job._team = Team("job", rank, 2)
    for cluster in ranks:
        items(cluster, 200)
        for size in (250, 300):
            cluster.table("items").resize(size)
        with pytest.raises(rb.InvalidInput, match="cannot shrink"):
            cluster.table("items").resize(250)
        assert size_of(cluster) == 300


def test_a_padding_id_among_the_new_ids_is_zero(cluster):
    items(cluster, 200)
    assert not items(cluster, 300, padding_idx=-1)(torch.tensor([299])).any()


def test_a_resize_survives_a_crash_and_a_stop(servers, connect, expected):
    shards = servers(1)
    cluster = connect(addresses(shards))
    module = items(cluster, 200)
    train(module, OLD)
    cluster.table("items").resize(300)
    train(module, NEW)
    shards[0].start()
    assert shards[0].log.count("replayed") == 1
    assert torch.equal(rows_of(connect(addresses(shards))), expected)
    shards[0].stop()
    shards[0].start()
    assert shards[0].log.count("replayed") == 1
    assert torch.equal(rows_of(connect(addresses(shards))), expected)


@pytest.mark.parametrize("size", [200, 300, 400, None])
def test_loading_gives_the_larger_size(cluster, expected, tmp_path, size):
    module = items(cluster, 200)
    train(module, OLD)
    cluster.save(tmp_path / "base")
    cluster.table("items").resize(300)
    train(module, NEW)
    cluster.save(tmp_path / "more", base=tmp_path / "base")
    assert '"incremental": true' in (tmp_path / "more" / "manifest.json").read_text()

    module = items(cluster, size, if_exists="reset")
    cluster.load(tmp_path / "more")
    assert size_of(cluster) == (size and max(size, 300))
    assert torch.equal(module(torch.arange(300)), expected)

    cluster.load(tmp_path / "base")
    train(module, NEW)
    cluster.save(tmp_path / "again", base=tmp_path / "base")
    cluster.drop_table("items")
    cluster.load(tmp_path / "again")
    assert size_of(cluster) == (size and max(size, 300))
    assert torch.equal(rows_of(cluster), expected)


def test_attaching_to_another_jobs_training_is_warned_of(cluster, connect, caplog, tmp_path):
    def warnings(cluster, names=("items", "users"), **settings):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "rowbank"):
            rb.EmbeddingBagCollection(cluster, [rb.Table(name, 4, **settings) for name in names])
        return caplog.messages

    def step(cluster):
        for name in ("items", "users"):
            cluster.table(name).apply_gradients([1], torch.ones(1, 4))

    assert not warnings(connect(cluster.addresses))
    assert not warnings(cluster)  # The tables exist, and nothing has trained them.
    step(cluster)
    assert not warnings(cluster)
    cluster.save(tmp_path)
    assert not warnings(connect(cluster.addresses, read_only=True))
    assert not warnings(connect(cluster.addresses), frozen=True)

    second = connect(cluster.addresses)
    (message,) = warnings(second)
    assert "'users' (step 1)" in message and 'if_exists="reset"' in message
    step(second)
    assert not warnings(second)
    third = connect(cluster.addresses)
    third.load(tmp_path)
    assert not warnings(third)
