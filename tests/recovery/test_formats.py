"""docs/formats.md is true, and the stored sample of each version still opens."""

import json
import re
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import rocksdict
import torch
import xxhash

import rowbank as rb
from rowbank_proto.routing import buckets_of
from rowbank_proto.v1 import storage_pb2
from tests.recovery.sample_maker import ADAGRAD_IDS, SAMPLES, describe
from tests.servers import Server

SAMPLE = SAMPLES[1]
PAGE = (Path(__file__).parents[2] / "docs/formats.md").read_text()
VECTORS = [line.split(" | ") for line in re.findall(r"^\| (-?\d+ \| \d+ \| 0x.*) \|$", PAGE, re.M)]
IDS = [int(row[0]) for row in VECTORS] + list(range(2, 40))


@pytest.fixture(scope="module")
def page():
    """The page's pure Python, which shares nothing with the product."""
    names = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.S)[1], names)
    return SimpleNamespace(**names)


def each_value(page, function, *arguments):
    keys = [page.row_key("items", 7, row_id) for row_id in IDS]
    return np.array([[function(key, column, *arguments) for column in range(12)] for key in keys])


def make_table(cluster, **settings):
    sharding, optimizer = rb.sharding.ColumnWise(3), rb.optim.SGD(lr=1.0)
    rb.Embedding(cluster, "items", 12, seed=7, sharding=sharding, optimizer=optimizer, **settings)
    return cluster.table("items")


def test_the_vectors_follow_from_the_definitions(page):
    assert len(VECTORS) == 6
    for row_id, in_bucket, key, uniform, normal, bits in VECTORS:
        key = int(key, 16)
        assert page.bucket(int(row_id)) == int(in_bucket)
        assert page.row_key("items", 7, int(row_id)) == key
        assert np.float32(page.uniform(key, 3, -1, 1)) == np.float32(uniform)
        assert np.float32(page.normal(key, 3, 0, 1)) == np.float32(normal)
        assert page.rounding_bits(key, 3, 2) == int(bits, 16)


def test_buckets(page, cluster):
    expected = list(map(page.bucket, IDS))
    assert buckets_of(np.int64(IDS)).tolist() == expected
    # A shard works the buckets out again, and refuses an id that is not its own.
    rb.Embedding(cluster, "items", 1, sharding=rb.sharding.RowWise(), optimizer=rb.optim.SGD())
    assert not cluster.table("items").contains(IDS).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["Uniform", "Normal"])
def test_initial_values(page, cluster, kind, dtype):
    table = make_table(cluster, init=getattr(rb.init, kind)(-0.5, 2.0), dtype=dtype)
    expected = torch.from_numpy(each_value(page, getattr(page, kind.lower()), -0.5, 2.0))
    assert torch.equal(table.read(IDS), expected.float().to(dtype).float())


@pytest.mark.parametrize(("dtype", "low_bits"), [(torch.float16, 13), (torch.bfloat16, 16)])
def test_rounding(page, cluster, dtype, low_bits):
    table, exact = make_table(cluster, dtype=dtype), torch.rand(len(IDS), 12) + 1
    for step in (1, 2):
        table.write(IDS, torch.zeros_like(exact))
        table.apply_gradients(IDS, -exact)
        noise = each_value(page, page.rounding_bits, step) >> 32 - low_bits
        expected = (exact.numpy().view(np.uint32) + noise) >> low_bits << low_bits
        assert np.array_equal(table.read(IDS).numpy().view(np.uint32), expected)


def records(path):
    data, at = path.read_bytes(), 0
    while at < len(data):
        magic, kind, sequence, length, of_data, of_header = struct.unpack_from("<4sI4Q", data, at)
        body = data[at + 40 : at + 40 + length]
        assert (magic, of_header) == (b"rBk1", xxhash.xxh3_64_intdigest(data[at : at + 32]))
        assert of_data == xxhash.xxh3_64_intdigest(body)
        yield kind, sequence, body
        at += 40 + length


def test_the_sample_can_be_read_from_the_page_alone(tmp_path):
    point = shutil.copytree(SAMPLE / "points/0000000001", tmp_path / "point")
    memory = list(records(point / "memory"))
    assert list(dict.fromkeys(kind for kind, _, _ in memory)) == [15, 16, 17, 4, 18]
    assert set(json.loads(memory[0][2])) == {path.name for path in (point / "rocks").iterdir()}
    log = list(records(SAMPLE / "log/0000000001.log"))
    assert {kind for kind, _, _ in log} == {1, 2, 3, 4, 5, 6}
    assert [s - memory[0][1] for _, s, _ in log] == list(range(len(log)))

    tables = [
        t for n in storage_pb2.StoredShard.FromString(memory[1][2]).namespaces for t in n.tables
    ]
    (cell,) = next(stored.cells for stored in tables if stored.table.spec.name == "adagrad")
    rows, options = {}, rocksdict.Options(raw_mode=True)
    database = rocksdict.Rdict(str(point / "rocks"), options)
    for key, value in database.items():
        handle, row_id = struct.unpack(">Qq", key)
        if handle == cell.handle:
            rows[row_id] = (*struct.unpack_from("<QIH", value, 8), value[24:])
    database.close()
    cold = len(rows)
    for body in (body for kind, _, body in memory if kind == 17):
        start = 16 + 32 * int.from_bytes(body[:16], "little")
        for entry in struct.iter_unpack("<qqIIHHB3x", body[16:start]):
            row_id, _, place, step, number, count, flags = entry
            if number == cell.number:
                rows[row_id] = (step, count, flags & 3, body[start + 16 * place :][:32])
    assert 0 < cold < len(rows)
    # One step of Adagrad at lr 1 from zero, with a gradient of 2: weights of -1 and sums of 4.
    record = struct.pack("<3f4x3f4x", -1, -1, -1, 4, 4, 4)
    assert rows == dict.fromkeys(ADAGRAD_IDS, (1, 1, 1, record))


def test_the_layers_can_be_read_from_the_page_alone():
    (point,) = (SAMPLES[2] / "points").iterdir()
    state = storage_pb2.StoredShard.FromString(list(records(point / "memory"))[1][2])
    tables = [table for namespace in state.namespaces for table in namespace.tables]
    (cell,) = next(stored.cells for stored in tables if stored.table.spec.name == "large")
    rows = {}
    for layer in reversed(state.layers):
        for kind, sequence, body in records(point / f"{layer.point:010}.rows"):
            assert sequence == layer.sequence
            start = 16 + 32 * int.from_bytes(body[:16], "little")
            for entry in struct.iter_unpack("<qqIIHHB3x", body[16:start] * (kind == 17)):
                (weight,) = struct.unpack_from("<f", body, start + 16 * entry[2])
                rows.setdefault((entry[0], entry[4]), weight)
            for key in struct.iter_unpack("<qH", body * (kind == 19)):
                rows.setdefault(key, None)
    found = {row_id: weight for (row_id, number), weight in rows.items() if number == cell.number}
    assert len(state.layers) > 1
    assert found == dict.fromkeys(range(305), -1) | dict.fromkeys(range(295, 300), -2) | {7: None}


@pytest.mark.parametrize("version", SAMPLES)
def test_the_sample_opens_whole(tmp_path, version):
    def format_now():
        return json.loads((server.data_dir / "shard.json").read_text())["format"]

    server = Server(shutil.copytree(SAMPLES[version], tmp_path / "shard"))
    try:
        with rb.connect(server.start().address) as cluster:
            assert "replayed" in server.log and format_now() == max(SAMPLES)
            assert cluster.stats()["shards"][0]["cold_rows"] > 0
            expected = json.loads(SAMPLES[version].with_suffix(".json").read_text())
            assert describe(cluster) == expected
            server.stop()
            server.start()
            assert describe(cluster) == expected
            cluster.table("adagrad").apply_gradients([0], torch.ones(1, 3))
            assert cluster.table("adagrad").step == 2
    finally:
        server.kill()
