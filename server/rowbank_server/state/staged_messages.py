"""A step's Stage messages: each one checked, and all divided into sets that share no cell."""

import struct
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.wire import largest_pattern, widen
from rowbank_kernels.interface import Buffer
from rowbank_proto.arrays import WIRE_HYPER, value_type
from rowbank_proto.errors import InvalidInput
from rowbank_proto.framing import unpack
from rowbank_proto.v1 import shard_pb2 as pb

from .checked_share import SHARE_TYPES, CheckedShare, check_sizes
from .recent_shares import RecentShares


class StagedMessage(NamedTuple):
    """One Stage message, checked and with its gradients in FP32."""

    share: CheckedShare
    values: NDArray[np.float32]
    hyper: NDArray[np.void]
    reach: float  # No sum of its gradients is larger; NaN if one of them is.
    sent: Buffer | None = None  # The values, if they are on a device already.


def read_message(
    recent: RecentShares, request: pb.StageRequest, payload: memoryview, trusted: bool
) -> StagedMessage:
    """Check and decode a Stage message. Today's limits skip a `trusted` one, accepted before."""
    wire = value_type(request.wire_type)
    *arrays, values, hyper = unpack(request, payload, *SHARE_TYPES, wire, WIRE_HYPER)
    if not trusted:
        check_sizes(*arrays[:3])
    share = recent.check(request.header.namespace, arrays, keep=False)
    if len(values) != share.values:
        raise InvalidInput(f"the ids need {share.values} gradient values, not {len(values)}")
    if not 0 <= request.unscale <= 1:
        raise InvalidInput(f"gradients cannot be unscaled by {request.unscale}")
    if request.wire_type:
        values, narrow = np.empty(len(values), np.float32), values
        widen(narrow, request.wire_type, values)
        if request.unscale:
            with np.errstate(invalid="ignore"):
                values *= np.float32(request.unscale)
    reach = _largest(values) * len(share.ids)
    if len(share.weights):
        reach *= _largest(share.weights) + 1
    return StagedMessage(share, values, hyper, reach)


def _largest(values: NDArray[np.float32]) -> float:
    return struct.unpack("f", struct.pack("I", largest_pattern(values.view(np.uint32))))[0]


def independent_sets(messages: list[StagedMessage]) -> list[list[StagedMessage]]:
    """Each set can be applied by itself, and keeps its messages' order."""
    sets: list[tuple[set[int], list[int]]] = []
    for at, message in enumerate(messages):
        cells, members = set(message.share.segments["cell"].tolist()), [at]
        for other in [own for own in sets if not own[0].isdisjoint(cells)]:
            sets.remove(other)
            cells, members = cells | other[0], other[1] + members
        sets += [(cells, members)] if cells else []
    return [[messages[at] for at in sorted(members)] for _, members in sets]
