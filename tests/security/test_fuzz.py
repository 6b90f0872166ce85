"""Malformed requests to every method of a real server, with the kernels' bounds checks on.

Some mutations are valid, and may then write. So each of several clients spoils requests in a
namespace of its own, one at a time, and only a refusal counts as malformed.
"""

import collections
import itertools
import random
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rowbank_kernels.idle.settings import SETTING_CHANGE
from rowbank_proto import errors, limits
from rowbank_proto.arrays import HISTORY, ROWS_FORM, STORED, WIRE_SEGMENT
from rowbank_proto.framing import unframe
from rowbank_proto.routing import BUCKETS, buckets_of
from rowbank_proto.streams import STEP_CALLS
from rowbank_proto.v1 import shard_pb2 as pb
from tests.recovery.wire import METHODS, Wire, encode, hyper
from tests.recovery.workload import assert_same, contents, train
from tests.security.mutations import mutate
from tests.streams import RawStream

CLIENTS = 4
IDS = np.flatnonzero(buckets_of(np.arange(60)) < BUCKETS // 2)[:6]
WRITING = ["Write", "Stage", "Finish", "Alter"]

# Proof that requests get past the header, to the last of each method's checks.
DEEP = {
    "Lookup": ["is outside table", "lengths add up", "negative length"],
    "Write": [
        "names an id twice",
        "NaN or an infinity",
        "histories do not suit",
        "are not",
        "another cell",
    ],
    "Stage": ["gradient values", "cannot use lr", "weights for", "out of order", "cannot carry"],
    "Finish": ["scale must be", "cannot use eps", "cannot end before"],
    "Alter": ["do not cover it", "unknown optimizer", "cannot start at step", "cannot hold"],
    "Claim": ["too far beyond", "was fenced"],
    "Snapshot": ["has no table of generation", "rolled back after the base"],
    "Scan": ["has no cell", "snapshot is gone"],
    "Move": ["lacks the rows", "does not account", "cannot lead to", "do not cover it"],
    "Rank": ["has no cell", "finite queries", "must ascend", "do not suit their"],
    "Stats": ["has no table of generation"],
    "Await": ["is not valid"],
}


class Fuzzer(Wire):
    def __init__(self, address, number):
        self.chance = random.Random(number)
        super().__init__(address, self.chance.randbytes(8).hex())
        first = self.chance.getrandbits(40)
        self.bounded = self.table(first, 5, "ROWWISE_ADAGRAD", num_embeddings=60, row_type="FP16")
        self.bounded.cells.extend([self.bounded.cells[0]])
        self.bounded.cells[0].bucket_end = self.bounded.cells[1].bucket_start = BUCKETS // 2
        self.open = self.table(first + 1, expire_after_steps=10**6)
        self.hidden, self.new = self.table(first + 2, rule="FTRL"), self.table(first + 3)
        self.snapshot = pb.SnapshotRequest(
            header=self.header,
            name=self.header.namespace,
            tables=[
                {"generation": self.open.generation, "since": {}},
                {"generation": self.bounded.generation},
            ],
        )
        self.writes, self.attempt = 0, ""
        info = self.call("Hello", pb.HelloRequest(protocol=limits.PROTOCOL_VERSION))
        self.streams = [RawStream(info, transport) for transport in ("tcp", "shm")]
        self.turns = itertools.cycle([None, *self.streams])
        for rank in (0, 1):  # So that no request spends a second waiting for them.
            self.call("Heartbeat", pb.HeartbeatRequest(job="job", rank=rank, goodbye=True))
        self.restore_tables()
        for table in (self.bounded, self.open):
            self.call("Write", *self.next_write(table))

    def send(self, method, data):
        """The calls of a step take each transport in turn."""
        stream = next(self.turns) if method in STEP_CALLS else None
        return stream.send(method, data) if stream else super().send(method, data)

    def restore_tables(self):
        tables = [self.bounded, self.open, self.hidden]
        strays = [s.table.generation for s in self.listing().tables if s.table not in tables]
        self.call("Alter", pb.AlterRequest(header=self.header, drop=strays))
        self.create(*tables[:2])
        self.call("Alter", pb.AlterRequest(header=self.header, create=[{"table": self.hidden}]))

    def next_write(self, table):
        self.writes += 1  # A new client each time, whatever number the last one was given.
        return self.write(table, IDS, self.writes % 7, client=f"client {self.writes}")

    def work(self):
        """Weighted bags of one table and rows of the other; and how many values that makes."""
        segments = [(self.bounded.generation, 6, 3), (self.open.generation, 6, ROWS_FORM)]
        arrays = [np.array(segments, WIRE_SEGMENT), np.tile(IDS, 2), np.int32([2, 0, 4])]
        return [*arrays, np.ones(12, np.float32)], 3 * 5 + 6 * 4

    def rows(self):
        request = pb.LookupRequest(header=self.header, presence=True)
        segments = [(t.generation, 6, ROWS_FORM) for t in (self.bounded, self.open, self.hidden)]
        reply = self.send(
            "Lookup", encode(request, [np.array(segments, WIRE_SEGMENT), np.tile(IDS, 3)])
        )
        return bytes(unframe(pb.LookupReply, reply)[1])

    def valid(self, method):
        """A valid request and its arrays."""
        header, often = self.header, self.chance.random() < 0.5
        turn = pb.Turn(job="job", session="s", rank=1, world=2, rank_timeout=-1)
        match method:
            case "Hello":
                return pb.HelloRequest(protocol=limits.PROTOCOL_VERSION), []
            case "List":
                return pb.ListRequest(header=header), []
            case "Switch":
                return pb.SwitchRequest(header=header), []
            case "Saved":
                return pb.SavedRequest(header=header, lineages=[self.open.lineage]), []
            case "Stats":
                return pb.StatsRequest(header=header, sweep=[self.open.generation]), []
            case "Lookup":
                return pb.LookupRequest(header=header, since={} if often else None), self.work()[0]
            case "Claim":
                return pb.ClaimRequest(header=header, job=f"job {header.epoch}"), []
            case "Heartbeat":
                return pb.HeartbeatRequest(header=header, job="another job"), []
            case "Alter":
                request = pb.AlterRequest(header=header, create=[{"table": self.new}])
                request.publish.add(generation=self.new.generation)
                request.configure.extend([self.open] * often)
                request.advance.extend([pb.Creation(table=self.hidden)] * (not often))
                return request, []
            case "Write":
                request, arrays = self.next_write(self.hidden if often else self.bounded)
                if often and self.chance.random() < 0.3:
                    request.settings = True
                    return request, [np.zeros(0, SETTING_CHANGE)]
                return request, arrays + [np.array([(0, 1, STORED)] * 6, HISTORY)] * often
            case "Stage":
                (arrays, values), request = self.work(), self.stage(self.open, [])[0]
                request.wire_type = int(often)
                gradient = np.ones(values, np.uint16 if often else np.float32)
                return request, [*arrays, gradient, hyper(self.bounded, self.open)]
            case "Await":
                return pb.AwaitRequest(header=header, turn=turn), []
            case "Finish":
                handles = np.int64([self.bounded.generation, self.open.generation])
                return self.finish(), [handles, hyper(self.bounded, self.open)]
            case "Scan":
                name, cell = self.snapshot.name, self.open.generation
                request = pb.ScanRequest(header=header, name=name, cell=cell, limit=4)
                if self.chance.random() < 0.2:
                    request.settings_after = 0
                return request, []
            case "Move":
                return self.next_move(often), []
            case "Rank":
                name, cell = self.snapshot.name, self.bounded.generation
                request = pb.RankRequest(
                    header=header, name=name, cell=cell, k=3, metric=int(often)
                )
                queries = [np.ones(10, np.float32), np.float32([-9, -9])]
                return request, [*queries, np.int64([3, 1]), np.int64([1, 2, 5, 4])]
        request = pb.SnapshotRequest()  # Hold, Snapshot, Renew and Release.
        request.CopyFrom(self.snapshot)
        request.header.CopyFrom(header)
        return request, []

    def next_move(self, prepare):
        """A move of this namespace alone, with every table staying where it is."""
        request = pb.MoveRequest(header=self.header, attempt=self.attempt)
        request.header.mover, request.goal.namespace = "fuzzer", self.header.namespace
        if prepare:
            request.phase, request.roster.number = request.PREPARE, 2**62
            tables = [state for state in self.listed if not state.hidden]
            request.namespaces.add(namespace=self.header.namespace, tables=tables)
        return request

    def pause(self):
        """Undo what a move has done so far, and take a new one as far as its PREPARE."""
        self.end_move()
        self.attempt, self.listed = self.chance.randbytes(8).hex(), self.listing().tables
        request = self.next_move(False)
        for request.phase in (request.BEGIN, request.FREEZE, request.SEAL):  # noqa: B020
            self.call("Move", request)

    def end_move(self):
        hello = pb.HelloRequest(protocol=limits.PROTOCOL_VERSION)
        request = self.next_move(False)
        request.attempt = self.call("Hello", hello).whereabouts.attempt
        for request.phase in (request.THAW, request.ABORT):  # noqa: B020
            self.call("Move", request)

    def call_valid(self, *methods):
        for method in methods:
            self.call(method, *self.valid(method))

    def prepare(self, method):
        """Bring about the state in which the method's valid request would succeed."""
        if method in ("Claim", "Stage", "Finish", "Await"):
            self.claim()
        if method == "Alter":
            self.restore_tables()
        if method == "Move":
            self.pause()
        needed = {"Finish": ["Stage"], "Await": ["Stage"], "Snapshot": ["Hold"]}
        needed["Scan"] = needed["Rank"] = ["Hold", "Snapshot"]
        self.call_valid(*needed.get(method, []))

    def follow(self, method, data):
        """Take a request that was accepted further, and then undo what would block the next."""
        request = unframe(getattr(pb, METHODS[method].input_type.name), data)[0]
        if method in ("Hold", "Snapshot"):
            self.call("Release", request)
        elif method == "Stage":
            finish = self.finish(request.turn.step)
            finish.session = request.turn.session
            self.send("Finish", encode(finish))
        elif method == "Alter":
            for creation in request.create:
                self.send("Lookup", encode(*self.lookup(creation.table, IDS)))
        if method in ("Claim", "Alter", "Stage", "Finish", "Snapshot", "Move"):
            self.prepare(method)

    def fuzz(self, method, count):
        """Returns the reasons for the refusals."""
        self.prepare(method)
        # Two methods change rows when they succeed, which would hide an earlier refusal's harm.
        watch = self.rows if method in ("Write", "Finish") else lambda: None
        reasons, rows = [], watch()
        while len(reasons) < count:
            data = mutate(self.chance, *self.valid(method))
            reply = self.send(method, data)  # Raises on a crash, a hang or an internal error.
            assert not isinstance(reply, errors.Busy | errors.StorageError), (method, data, reply)
            if isinstance(reply, bytes | errors.RankLost):
                self.follow(method, data)
                rows = watch()
                continue
            reasons.append(str(reply)[:300])
            if len(reasons) % 4 == 0:
                assert watch() == rows, (method, data)
            if method == "Snapshot" and re.search("generation|the base", reasons[-1]):
                self.prepare(method)  # It got far enough to use the hold up.
            if method == "Move" and len(reasons) % 200 == 0:
                self.prepare(method)  # Before the pause runs out.
        if method == "Move":
            self.end_move()
        self.call_valid("Release")
        return reasons


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "each",
    [
        pytest.param(1_000, marks=pytest.mark.sample),
        pytest.param(5_000, marks=pytest.mark.faults),
        pytest.param(20_000, marks=pytest.mark.long),
    ],
)
def test_malformed_requests_do_no_harm(servers, connect, each):
    (server,) = servers(env={"NUMBA_BOUNDSCHECK": "1"}, hot_memory="16KiB")
    bystander = connect(server.address)
    train(bystander, range(10))
    untouched = contents(bystander)
    fuzzers = [Fuzzer(server.address, number) for number in range(CLIENTS)]
    readers = [connect(server.address, namespace=f.header.namespace) for f in fuzzers]
    refusals = collections.Counter()
    wanted = dict.fromkeys(METHODS, each) | {"Move": each // 5}  # Each phase flushes the log.

    def fuzz(method):
        each_of = map if method == "Move" else pool.map  # A shard takes one move at a time.
        found = each_of(lambda fuzzer: fuzzer.fuzz(method, wanted[method] / CLIENTS), fuzzers)
        reasons = [reason for own in found for reason in own]
        text = "\n".join(set(reasons))
        missed = [check for check in DEEP.get(method, []) if check not in text]
        assert missed == [] or each < 5_000, method  # A sample may not reach the rarest checks.
        refusals[method] = len(reasons)

    with ThreadPoolExecutor(CLIENTS) as pool:
        before = list(map(contents, readers))
        for method in sorted(set(METHODS) - set(WRITING)):
            fuzz(method)
        assert list(map(contents, readers)) == before
        for method in WRITING:
            fuzz(method)
    assert all(refusals[method] >= wanted[method] for method in METHODS)
    assert "Traceback" not in server.log

    # The log has only what was accepted, so replaying it would undo anything that a refusal did.
    before = [(contents(r), f.listing().tables) for r, f in zip(readers, fuzzers)]
    server.start()
    assert [(contents(r), f.listing().tables) for r, f in zip(readers, fuzzers)] == before
    assert_same(contents(bystander), untouched)
    train(bystander, [10])
    for fuzzer in fuzzers:
        fuzzer.channel.close()
        for stream in fuzzer.streams:
            stream.socket.close()


def test_a_segment_may_hold_the_ids_of_any_cell_on_its_shard_and_of_no_other(servers):
    (server,) = servers()
    with Wire(server.address) as wire:
        table, edges = wire.table(1), [0, BUCKETS // 3, BUCKETS // 2, BUCKETS]
        table.shards.append("elsewhere")
        table.ClearField("cells")
        for at, shard in enumerate([wire.header.shard, "elsewhere", wire.header.shard]):
            table.cells.add(
                shard=shard, column_end=4, bucket_start=edges[at], bucket_end=edges[at + 1]
            )
        wire.create(table)
        cells = np.searchsorted(edges, buckets_of(np.arange(60)), "right") - 1
        first, foreign, sibling = (np.flatnonzero(cells == at)[0] for at in range(3))
        for method, build in (("Lookup", wire.lookup), ("Stage", wire.stage)):
            with pytest.raises(errors.InvalidInput, match=f"id {foreign} .* another cell"):
                wire.call(method, *build(table, [first, foreign, sibling]))
            wire.call(method, *build(table, [first, sibling]))
