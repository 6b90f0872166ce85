"""A shard in the test's own process, whose calls can be taken a slice at a time."""

import numpy as np

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_proto.arrays import DELETED, HISTORY, STORED
from rowbank_proto.framing import unframe, unpack
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_server.calls.slices import Unfinished
from rowbank_server.recovery.directory import DataDirectory
from rowbank_server.settings import Settings
from rowbank_server.shard.handlers import Shard
from tests.devices.strict import StrictKernels
from tests.recovery.wire import METHODS, Wire, encode, header_for
from tests.servers import DOUBLES


class Direct(Wire):
    """Calls a shard of its own, with no transport between them."""

    def __init__(self, folder, hot, warm, kernels=None, **settings):
        self.directory = DataDirectory(folder)
        kernels = kernels or (StrictKernels() if DOUBLES else CpuKernels())
        self.shard = Shard(self.directory, Settings(folder, hot, warm, **settings), kernels)
        self.journal = self.shard.journal
        self.header = header_for(self.directory.identity)

    def begin(self, method, message, arrays=()):
        """Yields between the call's slices, and returns its reply and payload."""
        data = encode(message, arrays)
        reply = self.shard.handle(method, *unframe(type(message), data), data)
        while isinstance(reply, Unfinished):
            yield
            reply.outside()
            yield
            reply = self.shard.resume(reply)
        data = reply if isinstance(reply, bytes) else reply.SerializeToString()
        return unframe(getattr(pb, METHODS[method].output_type.name), data)

    def call(self, *call):
        return finished(self.begin(*call))[0]

    def scan(self, name, table, limit=90):
        found, after = {}, None
        while True:
            request = pb.ScanRequest(header=self.header, name=name, after=after, limit=limit)
            request.cell = table.generation
            reply, payload = yield from self.begin("Scan", request)
            ids, records, history = unpack(reply, payload, np.int64, np.float32, HISTORY)
            for row_id, value, (step, _, flags) in zip(
                ids.tolist(), records[::4], history.tolist()
            ):
                assert row_id not in found and flags in (STORED, DELETED)
                found[row_id] = (value, step) if flags == STORED else None
            if not reply.HasField("after"):
                return found
            after = reply.after
            yield

    def snapshot(self, name, table, since=None):
        request = pb.SnapshotRequest(header=self.header, name=name)
        request.tables.add(generation=table.generation, since=since)
        self.call("Hold", request)
        return self.call("Snapshot", request)

    def close(self):
        self.shard.readers.close()
        self.shard.upkeep.close()
        self.journal.close()
        self.directory.close()


def finished(slices):
    while True:
        try:
            next(slices)
        except StopIteration as end:
            return end.value
