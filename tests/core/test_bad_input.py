"""Bad input is named, changes no row, and leaves the shards serving."""

import socket

import numpy as np
import pytest
import torch

import rowbank as rb
from rowbank_proto.arrays import WIRE_SEGMENT
from rowbank_proto.framing import frame
from rowbank_proto.v1 import shard_pb2 as pb
from tests.core.common import bags_of


@pytest.fixture
def bags(cluster):
    settings = {"init": rb.init.Constant(0), "sharding": rb.sharding.TableWise(0)}
    table = rb.Table("items", 4, ["seen", "liked"], 10, **settings)
    bags = rb.EmbeddingBagCollection(cluster, [table], optimizer=rb.optim.SGD(lr=1))
    yield bags
    bags(bags_of(seen=[[1]], liked=[[2]])).values().sum().backward()
    table = cluster.table("items")
    assert (table.step, len(table), table.read(torch.arange(10)).sum()) == (1, 2, -8)


KEYS = ["seen", "liked"]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (bags_of(seen=[[1]], liked=[[10]]), "'liked': id 10 is outside table 'items'.* 10 rows"),
        (bags_of(seen=[[-1]], liked=[[1]]), "'seen': id -1 is outside table 'items'"),
        (rb.JaggedBatch(KEYS, [1, 2], [2, -1, 1, 0]), "'seen' has a bag of length -1"),
        (rb.JaggedBatch(KEYS, [1, 2], [1, 2**62, 2**62, 2**62]), "'seen' has a bag of length 46"),
        (rb.JaggedBatch(KEYS, [1, 2, 3], [1, 1]), "'seen', 'liked'.* add up to 2.* 3 ids"),
        (rb.JaggedBatch(KEYS, [1, 2, 3], [1, 1, 1]), "3 lengths do not suit .*'seen'"),
        (bags_of(seen=[[1]]), "no feature 'liked', which table 'items' needs"),
        (rb.JaggedBatch(KEYS, torch.ones(2), [1, 1]), "'seen'.* integers, not torch.float32"),
        (rb.JaggedBatch(KEYS, [1, 2], [1, 1], [0.5]), "2 ids, so it needs 2 weights"),
        (rb.JaggedBatch(["seen", "seen"], [1, 2], [1, 1]), "'seen' is given twice"),
        (torch.tensor([1]), "not Tensor"),
    ],
)
def test_a_bad_batch(bags, batch, message):
    with pytest.raises(rb.Error, match=message):
        bags(batch)


@pytest.mark.parametrize(
    ("ids", "rows", "message"),
    [
        ([3, 10], torch.ones(2, 4), "id 10 is outside table 'items'"),
        ([3], torch.ones(1, 5), r"'items' must have shape \(1, 4\), not \(1, 5\)"),
        ([3, 4], [[1.0] * 4, [float("nan")] * 4], "id 4 of table 'items' has a NaN"),
        ([1.5], torch.ones(1, 4), "'items' must be 64-bit integers"),
    ],
)
def test_a_bad_write(bags, cluster, ids, rows, message):
    with pytest.raises(rb.Error, match=message):
        cluster.table("items").write(ids, rows)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"embedding_dim": 8}, "'items' is stored as 10 x 4 in FP32, not 10 x 8 in FP32"),
        ({"num_embeddings": 9}, "not 9 x 4"),
        ({"dtype": torch.float16}, "not 10 x 4 in FP16"),
        ({"optimizer": rb.optim.Adam()}, "trained with SGD, not Adam.*reset_optimizer"),
    ],
)
def test_reopening_with_another_shape(bags, connect, cluster, settings, message):
    table = rb.Table("items", **{"embedding_dim": 4, "num_embeddings": 10} | settings)
    with pytest.raises(rb.Error, match=message):
        rb.EmbeddingBagCollection(connect(cluster.addresses), [rb.Table("new", 4), table])
    assert cluster.tables() == ["items"]


@pytest.mark.parametrize(
    ("segment", "ids", "lengths", "message"),
    [
        ((2, 1), [1, 10], [2], "id 10 is outside table 'items'"),
        ((2, 2), [1, 2], [3, -1], "'items': a bag has the negative length -1"),
        ((2, 2), [1, 2], [2, 1], "'items': the lengths add up to 3, but there are 2 ids"),
        ((3, -1), [1, 2], [], "'items': the request cannot hold 3 ids"),
    ],
)
@pytest.mark.parametrize("method", ["Lookup", "Stage"])
def test_the_server_checks_for_itself(bags, cluster, method, segment, ids, lengths, message):
    link, handle = (
        cluster._connection.links[0],
        next(bags.parameters())._table.bound.record.generation,
    )
    request = pb.LookupRequest(header=link.header())
    if method == "Stage":
        request = pb.StageRequest(header=link.header(), turn=pb.Turn(session="raw", world=1))
    arrays = [
        np.array([(handle, *segment)], WIRE_SEGMENT),
        np.array(ids),
        np.array(lengths, np.int32),
    ]
    with pytest.raises(rb.InvalidInput, match=message):
        link.call(method, frame(request, arrays)[0])


def test_an_unreachable_shard_is_named(roomy):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(rb.ShardUnavailable, match=f"{address} did not answer within 0.5 s"):
            rb.connect([address, roomy[0]], timeout=0.5)


@pytest.mark.parametrize(
    ("addresses", "message"),
    [("", "no shard addresses"), ("localhost", "not HOST:PORT"), (7400, "a string or a list")],
)
def test_bad_addresses(addresses, message):
    with pytest.raises(rb.Error, match=message):
        rb.connect(addresses)


def test_a_shard_listed_twice(roomy):
    with pytest.raises(rb.Error, match="the same shard"):
        rb.connect([roomy[0], roomy[0]])


def test_a_missing_table(cluster):
    with pytest.raises(rb.TableNotFound, match="has no table 'nope'"):
        cluster.table("nope")
