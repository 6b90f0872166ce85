"""A small read in one compiled call gives the bytes, counts and errors of any other lookup."""

import numpy as np
import pytest

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_proto import errors
from rowbank_proto.arrays import ROWS_FORM, WIRE_SEGMENT
from rowbank_proto.framing import frame, joined
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.calls.small_lookup import SmallLookups
from tests.direct import Direct, finished

DIMS = {1: 64, 2: 70, 3: 5}


@pytest.fixture
def shard(tmp_path):
    """Ids below 100 are stored in three tables, each of its own row type."""
    shard = Direct(tmp_path, 1 << 20, 0, CpuKernels())
    shard.claim()
    tables = [shard.table(n, dim, row_type=n - 1, num_embeddings=200) for n, dim in DIMS.items()]
    shard.create(*tables)
    for step, table in enumerate(tables):
        shard.call("Stage", *shard.stage(table, range(100), step))
        shard.call("Finish", shard.finish(step))
    yield shard
    shard.close()


@pytest.fixture
def answered(monkeypatch):
    """Whether each lookup was answered as a small one."""
    found, answer = [], SmallLookups.answer

    def noting(*args):
        reply = answer(*args)
        found.append(reply is not None)
        return reply

    monkeypatch.setattr(SmallLookups, "answer", noting)
    return found


def look_up(shard, segments, ids, lengths=(), weights=(), **fields):
    """The reply, and what the lookup added to the shard's counts and to its rows' uses."""
    shard.journal.settle()
    store = shard.journal.state.store

    def counts():
        return np.array([store.requested, store.hot_hits, *store.hot.index.slots["uses"]], int)

    segments = np.array([(number << 16, *rest) for number, *rest in segments], WIRE_SEGMENT)
    arrays = [segments, np.int64(ids), np.int32(lengths), np.float32(weights)]
    before, request = counts(), pb.LookupRequest(header=shard.header, presence=True, **fields)
    reply, payload = finished(shard.begin("Lookup", request, arrays))
    return reply, bytes(payload), (counts() - before).tolist()


@pytest.mark.parametrize("seed", range(10))
def test_it_equals_a_general_lookup(shard, answered, monkeypatch, seed):
    rng, segments, lengths = np.random.default_rng(seed), [], []
    for number in rng.integers(1, 4, 5):
        bags = rng.integers(0, 6, rng.integers(0, 8))
        is_pooled = rng.random() < 0.6
        segments.append((number, bags.sum(), len(bags) if is_pooled else ROWS_FORM))
        lengths += list(bags) * is_pooled
    ids = rng.integers(0, 30, sum(segment[1] for segment in segments))
    share = (segments, ids, lengths, rng.random(len(ids) * (seed % 2)))
    small = look_up(shard, *share)
    assert answered == [True]
    monkeypatch.setattr(SmallLookups, "answer", lambda *_: None)
    assert small == look_up(shard, *share)


def test_what_is_unusual_goes_the_general_way(shard, answered):
    rows = [(3, 2, ROWS_FORM)]
    assert look_up(shard, rows, [1, 150])[2][:2] == [2, 1]  # One of them is not hot.
    look_up(shard, rows, [1, 2], training=True)
    look_up(shard, rows, [1, 2], wire_type=1)
    look_up(shard, rows, [1, 2], since={})
    look_up(shard, [(3, 513, ROWS_FORM)], [1] * 513)
    look_up(shard, [(2, 512, ROWS_FORM)], [1] * 512)  # Its reply is too large.
    assert answered == [False] * 6


def test_an_expired_row_is_not_read(shard, answered):
    shard.create(table := shard.table(4, expire_after_steps=1))
    initial = look_up(shard, [(4, 1, ROWS_FORM)], [0])[1]
    for step in range(3, 7):
        shard.call("Stage", *shard.stage(table, [step - 3], step))
        shard.call("Finish", shard.finish(step))
    assert look_up(shard, [(4, 1, ROWS_FORM)], [0])[1] == initial and not any(answered)


@pytest.mark.parametrize(
    ("share", "text"),
    [
        (([(1, 1, ROWS_FORM)], [200]), "outside table"),
        (([(1, 2, ROWS_FORM)], [1]), "cannot hold"),
        (([(1, 2, 2)], [1, 2], [3, -1]), "negative length"),
        (([(1, 2, 1)], [1, 2], [2], [1.0]), "1 weights for 2 ids"),
        (([(9, 1, ROWS_FORM)], [1]), "table"),
        (([(0, 1, ROWS_FORM)], [1]), "table"),
    ],
)
def test_a_bad_request_is_refused(shard, share, text):
    with pytest.raises(errors.Error, match=text):
        look_up(shard, *share)


@pytest.mark.parametrize("size", [0, 1, 16, 127, 128, 2**14, 2**15 + 1, 2**21 + 3])
def test_both_ways_of_framing_give_valid_protobuf(size):
    arrays = [np.arange(size).astype(np.uint8), np.float32([1, 2, 3])]
    data = joined(pb.LookupRequest(presence=True), [array.tobytes() for array in arrays])
    assert data == frame(pb.LookupRequest(presence=True), arrays)[0]
    parsed = pb.LookupRequest.FromString(data)
    assert parsed.sizes == [size, 12] and parsed.payload[:size] == arrays[0].tobytes()
