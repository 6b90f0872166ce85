"""Talking to one shard without the client, to send what it never would."""

import grpc
import numpy as np

from rowbank_kernels.layout import record_words
from rowbank_proto import errors, limits
from rowbank_proto.arrays import ROWS_FORM, WIRE_HYPER, WIRE_SEGMENT
from rowbank_proto.framing import frame, unframe
from rowbank_proto.network import GRPC_OPTIONS, SERVICE, TICKET_KEY
from rowbank_proto.routing import BUCKETS
from rowbank_proto.v1 import shard_pb2 as pb
from rowbank_proto.v1 import table_pb2

METHODS = {method.name: method for method in pb.DESCRIPTOR.services_by_name["Shard"].methods}
_OPTIONS = [
    *GRPC_OPTIONS.items(),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 200),
]


def encode(message, arrays=()):
    return frame(message, arrays)[0] if arrays else message.SerializeToString()


def hyper(*tables):
    values = np.zeros(len(tables), WIRE_HYPER)
    values["rule"] = [table.spec.optimizer.rule for table in tables]
    values["lr"], values["eps"], values["beta1"], values["beta2"] = 0.1, 1e-3, 0.9, 0.99
    return values


def words_of(table):
    return record_words(table.spec.dim, table.spec.row_type, table.spec.optimizer.rule)


def header_for(identity, namespace="default"):
    return pb.Header(namespace=namespace, shard=identity, protocol=limits.PROTOCOL_VERSION)


class Wire:
    """The job of one namespace. Methods named after a call build a request and its arrays."""

    def __init__(self, address, namespace="default"):
        self.channel = grpc.insecure_channel(address, _OPTIONS)
        self.stubs = {name: self.channel.unary_unary(f"/{SERVICE}/{name}") for name in METHODS}
        self.ticket = ""
        info = self.call("Hello", pb.HelloRequest(protocol=limits.PROTOCOL_VERSION))
        self.header, self.ticket = header_for(info.identity, namespace), info.ticket
        self.claim()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def send(self, method, data):
        """The reply's bytes, or the library's error. Any other failure is a grpc.RpcError."""
        try:
            return self.stubs[method](data, 60, [(TICKET_KEY, self.ticket)], wait_for_ready=True)
        except grpc.RpcError as error:
            name = dict(error.trailing_metadata() or ()).get(errors.CLASS_KEY)
            if not name:
                raise
            details = error.details()
        return errors.by_name(name)(details)

    def call(self, method, message, arrays=()):
        reply = self.send(method, encode(message, arrays))
        if isinstance(reply, errors.Error):
            raise reply
        return unframe(getattr(pb, METHODS[method].output_type.name), reply)[0]

    def listing(self):
        return self.call("List", pb.ListRequest(header=self.header))

    def claim(self):
        """Start afresh as a new job, whose first step is step 0."""
        self.header.epoch = self.listing().epoch + 1
        self.call("Claim", pb.ClaimRequest(header=self.header, job=f"job {self.header.epoch}"))

    def table(self, number, dim=4, rule="ADAM", **spec):
        """A record for a table with one cell, whose handle is its generation."""
        spec = {"name": f"table {number}", "admit_after": 1, "init": {"b": 1.0}} | spec
        return table_pb2.Table(
            spec=table_pb2.TableSpec(dim=dim, optimizer={"rule": rule}, **spec),
            generation=number << 16,
            cells=[{"shard": self.header.shard, "column_end": dim, "bucket_end": BUCKETS}],
            shards=[self.header.shard],
            hash_version=limits.HASH_VERSION,
        )

    def create(self, *tables):
        request = pb.AlterRequest(header=self.header)
        for table in tables:
            request.create.add(table=table)
            request.publish.add(generation=table.generation, replace=True)
        self.call("Alter", request)

    def lookup(self, table, ids):
        segments = np.array([(table.generation, len(ids), ROWS_FORM)], WIRE_SEGMENT)
        return pb.LookupRequest(header=self.header, presence=True), [segments, np.int64(ids)]

    def write(self, table, ids, value, client="client", number=0):
        request = pb.WriteRequest(
            header=self.header, client=client, number=number, cell=table.generation
        )
        return request, [np.int64(ids), np.full(len(ids) * words_of(table), value, np.float32)]

    def stage(self, table, ids, step=0, rank=0, world=1):
        """A gradient of ones. It never waits for other ranks, but fails with RankLost."""
        turn = pb.Turn(job="job", session="s", step=step, rank=rank, world=world, rank_timeout=-1)
        bags = [np.empty(0, np.int32), np.empty(0, np.float32)]
        gradient = np.ones(len(ids) * table.spec.dim, np.float32)
        arrays = [*self.lookup(table, ids)[1], *bags, gradient, hyper(table)]
        return pb.StageRequest(header=self.header, turn=turn), arrays

    def finish(self, step=0):
        return pb.FinishRequest(header=self.header, session="s", step=step, commit=True, scale=1)
