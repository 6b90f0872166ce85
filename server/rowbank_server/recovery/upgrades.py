"""The requests in a data directory of format 1 or 2, whose headers name no protocol.

They have nine hyper-parameters, some of which mean different things under different rules.

Those formats differ in other ways too. A shard reads them as they are, and changes shard.json
before it writes anything else.
- A boot record has no data, and the state has no `boot_ids`. Starts have the ids 1, 2, 3 and so on.
- There are no histories of settings and no earlier rules, so rows stand as they are.
- New log files were written over old ones. In the last one, whatever follows an END record is left
  over, and so is a record whose sequence number is below that of the last change before the file
  began. The file ends at a left-over or torn record, if no header that counts follows it outside a
  whole left-over record.
- Format 1 has no layers and no change lists. Its ROWS records are in `memory`, after the state, and
  the rows that a table started with have sequence number 0.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.layout import Rule
from rowbank_proto.arrays import WIRE_HYPER
from rowbank_proto.framing import frame, unframe, unpack
from rowbank_proto.specs import handle_of
from rowbank_proto.v1 import shard_pb2 as pb

from ..state.catalog import ShardCatalog
from .records import Kind

_NAMES = ("lr", "eps", "beta1", "beta2", "l2", "decay", "l1", "eta", "max_norm")
_HYPER = np.dtype([(name, "<f8") for name in _NAMES])
_ADAGRAD, _RMSPROP = (
    {"eta": "lr_decay", "l1": "initial_sum"},
    {"beta1": "momentum", "beta2": "alpha"},
)
_MEANINGS = {
    Rule.ADAGRAD: _ADAGRAD,
    Rule.ROWWISE_ADAGRAD: _ADAGRAD,
    Rule.LARS: {"beta1": "momentum"},
    Rule.FTRL: {"beta1": "beta"},
    Rule.MOMENTUM: {"beta1": "momentum", "beta2": "dampening", "eta": "nesterov"},
    Rule.RMSPROP: _RMSPROP,
    Rule.RMSPROP_MOMENTUM: _RMSPROP,
    Rule.RMSPROP_CENTERED: _RMSPROP,
}
_PROTOCOL = 2  # The first in which each hyper-parameter has one meaning.


def upgraded(catalog: ShardCatalog, kind: int, data: bytes) -> bytes:
    """A stored request, as a client would send it now."""
    if kind not in (Kind.STAGE, Kind.FINISH):
        return data
    message: Any = pb.StageRequest if kind == Kind.STAGE else pb.FinishRequest
    request, payload = unframe(message, data)
    if request.header.protocol or not len(payload):
        return data
    *arrays, old = unpack(request, payload, *[np.uint8] * (5 if kind == Kind.STAGE else 1), _HYPER)
    handles = arrays[0].view(np.int64)[:: 3 if kind == Kind.STAGE else 1]
    request.header.protocol = _PROTOCOL
    request.ClearField("payload"), request.ClearField("sizes")
    return bytes(
        frame(request, [*arrays, _named(catalog, request.header.namespace, handles, old)])[0]
    )


def upgrade_commit(catalog: ShardCatalog, request: pb.FinishRequest) -> None:
    """The same in place, for a session's last commit, which a client may pass to another shard."""
    if request.payload and not request.header.protocol:
        data = upgraded(catalog, Kind.FINISH, request.SerializeToString())
        request.CopyFrom(pb.FinishRequest.FromString(data))


def _named(
    catalog: ShardCatalog, namespace: str, handles: NDArray[np.int64], old: NDArray[np.void]
) -> NDArray[np.void]:
    tables = [local.table for local in catalog.tables(namespace).values()]
    rules = {handle_of(t, at): t.spec.optimizer.rule for t in tables for at in range(len(t.cells))}
    new = np.zeros(len(old), WIRE_HYPER)
    new["rule"] = [rules.get(handle, 0) for handle in handles.tolist()]
    for rule in set(new["rule"].tolist()):
        own, meanings = new["rule"] == rule, _MEANINGS.get(Rule(rule), {})
        for name in _NAMES:
            new[meanings.get(name, name)][own] = old[name][own]
    new["sparse_adam"], new["eta"] = new["eta"] < 0, new["eta"].clip(0)
    return new
