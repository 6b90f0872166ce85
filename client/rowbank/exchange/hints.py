"""Telling the shards which rows are coming, so that they read the cold ones in good time."""

import collections
import contextlib

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_proto.errors import Error
from rowbank_proto.framing import frame
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.link import Link
from ..net.workers import Task, Workers
from .inputs import Inputs
from .layout import Layout

_MOST_WAITING = 64  # If the shards are further behind, the oldest hints come too late anyway.


class Hints:
    """Sends them in order on a thread of its own, so that they hold up no step."""

    def __init__(self) -> None:
        self._sender = Workers("rowbank-hints", 1)
        self._waiting = collections.deque[tuple[Layout, Inputs]](maxlen=_MOST_WAITING)

    def send(self, layout: Layout, ids: list[NDArray[np.int64]]) -> Task[None]:
        """`ids` has those of each feature, and is free on return."""
        strides = np.array([len(own) for own in ids])
        bags = (np.concatenate(ids), np.arange(strides.sum() + 1), strides)
        self._waiting.append((layout, Inputs(tuple(layout.names), *bags, torch.device("cpu"))))
        return self._sender.submit(self._send_waiting)

    def close(self) -> None:
        self._waiting.clear()
        self._sender.close()

    def _send_waiting(self) -> None:
        from .route import Route, shape_of

        # A hint changes no result, and whatever it has met, the lookup will meet and report.
        with contextlib.suppress(IndexError, Error):
            layout, inputs = self._waiting.popleft()
            route = Route(layout, inputs, shape_of(layout, inputs, True), 4, rows_only=True)

            def tell(link: Link) -> None:
                for share in (own.share for own in route.messages[link] if len(own.share.ids)):
                    request = pb.LookupRequest(header=link.header(), hint=True)
                    link.call("Lookup", frame(request, share[:4])[0], patient=False)

            layout.workers.spread(tell, list(route.messages), len(route.messages))
