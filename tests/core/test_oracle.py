"""Real servers against FBGEMM's CPU table-batched embedding bags."""

import fbgemm_gpu.split_table_batched_embeddings_ops_training as fbgemm
import pytest
import torch

import rowbank as rb
from tests.core.common import random_batch
from tests.recovery.forked import quick_server
from tests.servers import start_all

ROWS, STEPS, SAMPLES = 3000, 20, 64
DIMS = {"a": 16, "b": 32, "c": 8}
FEATURES = {"a": ["a1", "a2"], "b": ["b1"], "c": ["c1"]}
KEYS = [key for keys in FEATURES.values() for key in keys]
OPTIMIZERS = {
    "sgd": (rb.optim.SGD(lr=0.05), fbgemm.OptimType.EXACT_SGD),
    "rowwise": (rb.optim.RowWiseAdagrad(lr=0.05), fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD),
}
# Nearly every row is touched, and this is a twentieth of their weights alone.
SMALL_BYTES = ROWS * 4 * sum(DIMS.values()) // 20


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """For each number of shards, hot tiers that together hold under 5% of the rows touched."""
    root = tmp_path_factory.mktemp("small")
    groups = {
        count: [
            quick_server(root / f"{count}-{i}", hot_memory=SMALL_BYTES // count)
            for i in range(count)
        ]
        for count in (1, 2, 3)
    }
    start_all([server for group in groups.values() for server in group])
    yield {count: [server.address for server in group] for count, group in groups.items()}
    for group in groups.values():
        for server in group:
            server.kill()


def compare(cluster, optimizer, pooling, steps=STEPS, samples=SAMPLES):
    ours, theirs = OPTIMIZERS[optimizer]
    layouts = {"a": rb.sharding.RowWise(), "b": rb.sharding.TableWise(), "c": rb.sharding.RowWise()}
    tables = [
        rb.Table(name, dim, FEATURES[name], ROWS, pooling=pooling, sharding=layouts[name])
        for name, dim in DIMS.items()
    ]
    bags = rb.EmbeddingBagCollection(cluster, tables, optimizer=ours)
    place = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
    oracle = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, dim, *place) for dim in DIMS.values()],
        feature_table_map=[0, 0, 1, 2],
        optimizer=theirs,
        learning_rate=0.05,
        pooling_mode=fbgemm.PoolingMode[pooling.upper()],
    )
    everything = torch.arange(ROWS)
    for name, weights in zip(DIMS, oracle.split_embedding_weights()):
        weights.copy_(cluster.table(name).read(everything))
    for step in range(steps):
        # Short bags travel as rows, and long ones are pooled on the shards.
        batch = random_batch(KEYS, samples, 2 if step % 4 == 0 else 24, ROWS)
        out = bags(batch).values()
        offsets = torch.nn.functional.pad(batch.lengths().cumsum(0), (1, 0))
        expected = oracle(batch.values(), offsets)
        torch.testing.assert_close(out, expected, atol=1e-5, rtol=0)
        gradient = torch.randn_like(out)
        out.backward(gradient)
        expected.backward(gradient)
    for name, weights in zip(DIMS, oracle.split_embedding_weights()):
        table = cluster.table(name)
        torch.testing.assert_close(table.read(everything), weights, atol=1e-5, rtol=0)
        assert table.step == steps
    counts = cluster.stats()["tables"].values()
    return {
        tier: sum(table[tier] for table in counts) for tier in ("rows", "hot_rows", "cold_rows")
    }


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("shards", [1, 2, 3])
class TestAgainstFbgemm:
    def test_with_every_row_hot(self, connect, roomy, shards, pooling, optimizer):
        rows = compare(connect(roomy[:shards]), optimizer, pooling)
        assert rows["hot_rows"] == rows["rows"] > 8000

    def test_with_a_twentieth_hot(self, connect, small, shards, pooling, optimizer):
        rows = compare(connect(small[shards]), optimizer, pooling)
        assert 0 < rows["hot_rows"] <= 0.05 * rows["rows"]
        assert rows["cold_rows"] == rows["rows"] - rows["hot_rows"]


def test_a_whole_server_on_the_triton_kernels(connect, servers):
    (server,) = servers(kernels="triton", hot_memory="24KiB", warm_memory="24KiB")
    cluster = connect(server.address, timeout=240)
    rows = compare(cluster, "rowwise", "mean", steps=4, samples=16)
    assert "triton kernels" in server.log
    assert rows["hot_rows"] > 0 and rows["cold_rows"] > 0
    assert cluster.stats()["shards"][0]["warm_hits"] > 0
