"""Beyond each stated limit a shard refuses clearly, and under overload it pushes back."""

import collections

import grpc
import numpy as np
import pytest

import rowbank as rb
from rowbank_proto import errors, limits
from rowbank_proto.arrays import WIRE_SEGMENT
from rowbank_proto.v1 import shard_pb2 as pb
from tests.recovery.wire import Wire, encode
from tests.servers import Server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("limits") / "shard", hot_memory="1MiB")
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture
def wire(server, namespace):
    with Wire(server.address, namespace) as wire:
        yield wire
        tables = [state.table.generation for state in wire.listing().tables]
        wire.call("Alter", pb.AlterRequest(header=wire.header, drop=tables))


def refused(limit):
    return pytest.raises(errors.LimitExceeded, match=rf"\b{limit}\b")


def test_message_size(wire, server, connect):
    link = connect(server.address)._connection.links[0]
    with pytest.raises(errors.LimitExceeded, match="larger than max"):
        link.call("Write", bytes(limits.MAX_MESSAGE_BYTES + (2 << 20)))


def test_ids_and_segments_in_a_request(wire):
    table = wire.table(1, dim=1, rule="SGD")
    wire.create(table)
    ids = np.zeros(limits.MAX_IDS + 1, np.int64)
    for method, request in (("Lookup", wire.lookup), ("Stage", wire.stage)):
        with refused(limits.MAX_IDS):
            wire.call(method, *request(table, ids))
    request = wire.write(table, [], 0)[0]
    with pytest.raises(errors.LimitExceeded, match="too many for one write"):
        wire.call("Write", request, [ids])
    request, arrays = wire.lookup(table, [])
    wire.call("Lookup", request, [np.resize(arrays[0], limits.MAX_SEGMENTS)])
    with refused(limits.MAX_SEGMENTS):
        wire.call("Lookup", request, [np.resize(arrays[0], limits.MAX_SEGMENTS + 1)])


def test_row_width_and_what_a_small_lookup_may_ask_for(wire):
    with refused(limits.MAX_DIM):
        wire.create(wire.table(1, dim=limits.MAX_DIM + 1))
    table = wire.table(1, dim=limits.MAX_DIM)
    wire.create(table)
    with refused(limits.MAX_MESSAGE_BYTES):
        wire.call("Lookup", *wire.lookup(table, np.arange(10_000)))
    one_bag = [np.array([(table.generation, 30_000, 1)], WIRE_SEGMENT), np.arange(30_000)]
    with refused(limits.MAX_LOOKUP_BYTES):
        wire.call("Lookup", wire.lookup(table, [])[0], [*one_bag, np.int32([30_000])])


def test_table_count(wire):
    creations = [pb.Creation(table=wire.table(1 + n)) for n in range(limits.MAX_TABLES + 1)]
    with refused(limits.MAX_TABLES):
        wire.call("Alter", pb.AlterRequest(header=wire.header, create=creations))
    assert not wire.listing().tables


def test_names_and_ranks(wire):
    table = wire.table(1, name="x" * limits.MAX_NAME_BYTES)
    wire.create(table)
    with refused(limits.MAX_NAME_BYTES):
        wire.create(wire.table(2, name="x" * (limits.MAX_NAME_BYTES + 1)))
    with pytest.raises(rb.InvalidInput, match=f"of {limits.MAX_RANKS + 1}"):
        wire.call("Stage", *wire.stage(table, [1], world=limits.MAX_RANKS + 1))


def test_open_snapshots(wire):
    def take(number):
        for method in ("Hold", "Snapshot"):
            wire.call(method, pb.SnapshotRequest(header=wire.header, name=str(number)))

    for number in range(limits.MAX_SNAPSHOTS):
        take(number)
    with refused(limits.MAX_SNAPSHOTS):
        take("one more")
    wire.call("Release", pb.SnapshotRequest(header=wire.header, name="0"))
    take("one more")


def test_overload_pushes_back_and_a_client_waits_its_turn(wire, server, connect):
    table = wire.table(1, dim=512, rule="SGD", name="t")
    wire.create(table)
    handle = connect(server.address, read_only=True).table("t")
    expected = handle.read([1, 2])
    # A small request and a small reply, with much work between them.
    bag = [np.array([(table.generation, 8000, 1)], WIRE_SEGMENT), np.arange(8000), np.int32([8000])]
    data = encode(wire.lookup(table, [])[0], bag)
    calls = [wire.stubs["Lookup"].future(data, timeout=200) for _ in range(4 * limits.MAX_CALLS)]
    assert handle.read([1, 2]).equal(expected)
    outcomes = collections.Counter(call.code() for call in calls)
    assert set(outcomes) == {grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE}
    assert outcomes[grpc.StatusCode.OK] >= limits.MAX_CALLS
    assert all("overloaded" in call.details() for call in calls if call.exception())
