"""One module call's lookup: route the batch, ask the shards, and gather their replies."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from rowbank_proto.arrays import value_type
from rowbank_proto.errors import Error
from rowbank_proto.framing import frame, reply_bytes, unpack
from rowbank_proto.v1 import shard_pb2 as pb

from ..job.job import Job
from ..net.link import Link, Reply
from ..net.workers import Later, Task
from ..utils.checks import float_array
from .device_transfer import conveyor_to
from .inputs import Inputs
from .layout import Layout
from .messages import Carried, Floats
from .phases import phase

if TYPE_CHECKING:
    from .on_device import DeviceOutput
    from .route import ByShard


class Request(NamedTuple):
    inputs: Inputs
    blocks: bool = False  # Give each feature a block of a flat output, not columns of a matrix.
    padding: int | None = None  # An id that gets no gradient.


class Lookup:
    def __init__(self, job: Job, layout: Layout, request: Request, training: bool) -> None:
        """`training` tells the shards that an update follows. Only this reads the tensors."""
        from .route import Route, shape_of

        self._job, self.training = job, training
        self._wire_type = job.connection.options.wire_type
        inputs = request.inputs
        self.device = inputs.device  # Of the output.
        self.learns_weights = learns_weights(inputs)
        with phase("input_distribution"):
            shape = shape_of(layout, inputs, request.blocks)
            sizes = (np.dtype(value_type(self._wire_type)).itemsize, self.learns_weights)
            self.route = self.gradient_route = Route(layout, inputs, shape, *sizes)
            if training and (layout.training or request.padding is not None):
                inputs = inputs if request.padding is None else inputs.without(request.padding)
                trained = (layout.training or layout, inputs, shape.only(layout.trained))
                self.gradient_route = Route(*trained, *sizes)
        # For each message of each shard: its vectors, and the position that they are from.
        self._replies: dict[Link, list[Task[Floats]]] = {}
        self._positions: dict[tuple[Link, int], pb.Position] = {}
        self._uploaded: DeviceOutput | None = None

    def send(self) -> None:
        """Ask every shard for its share or, the second time, for what has changed in it."""
        if self._uploaded:  # The device may still be reading the replies that are about to change.
            self._uploaded.wait()
        earlier, replies = self.replies(), dict[Link, list[Task[Floats]]]()
        for link, messages in self.route.messages.items():
            old: Any = [own.values for own in earlier[link]] if earlier else [None] * len(messages)
            first = self._start(link, 0)
            reads = [
                functools.partial(self._read, link, at, None if at else first, own)
                for at, own in enumerate(old)
            ]
            pipeline = self._job.connection.workers.pipeline
            replies[link] = pipeline(reads) if len(reads) > 1 else [Later(reads[0])]
        self._replies, self._uploaded = replies, None

    def repeat_if_early(self) -> None:
        """Ask again if a shard answered before a change that it has acknowledged since."""
        self.replies()
        if any(link.is_past(position) for (link, _), position in self._positions.items()):
            self.send()

    def replies(self) -> "ByShard":
        return {
            link: [Carried(m.segments, r.result()) for m, r in zip(self.route.messages[link], own)]
            for link, own in self._replies.items()
        }

    def reweighed(self, inputs: Inputs) -> "Lookup":
        """A copy for the same ids with other learned weights, which no later refresh changes."""
        lookup = copy.copy(self)
        lookup.route = self.route.reweighed(inputs)
        lookup.gradient_route = self.gradient_route.reweighed(inputs)
        lookup._uploaded = None
        lookup._replies = self._changed(np.copy)
        return lookup

    def make_patchable(self) -> None:
        """Copy the replies out of their messages now, while nothing waits for it."""
        self._replies = self._changed(_writable)

    def _changed(self, change: Callable[[Floats], Floats]) -> dict[Link, list[Task[Floats]]]:
        return {
            link: [Task[Floats]().run(change, own.values) for own in carried]
            for link, carried in self.replies().items()
        }

    def upload(self) -> "DeviceOutput | None":
        """Start the replies towards the output's device, if it pools them. Any thread may."""
        from .on_device import DeviceOutput

        if not (transfer := conveyor_to(self.device)):
            return None
        if not self._uploaded or self._uploaded.device != self.device:
            with phase("lookup"):
                replies = self.replies()
            with phase("output_gathering"):
                self._uploaded = DeviceOutput(transfer, self.route, replies)
        return self._uploaded

    def weigher(self) -> Callable[[torch.Tensor], torch.Tensor]:
        """What turns the output's gradient into that of the learned per-sample weights."""
        if uploaded := self.upload():
            return uploaded.weight_gradients
        route, replies = self.route, self.replies()
        return lambda gradient: torch.from_numpy(
            route.weight_gradients(replies, float_array(gradient, "a gradient").reshape(-1))
        )

    def gather(self) -> torch.Tensor:
        """A new output, which is on the host unless its device has pooled it."""
        if uploaded := self.upload():
            with phase("output_gathering"):
                return uploaded.compute()
        route = self.route
        out = _new_output(route.shape.output)
        flat = out.numpy().reshape(-1)
        bags = flat if route.shape.expansion is None else np.empty(route.shape.size, np.float32)

        def wait(reply: Task[Floats]) -> Floats:
            with phase("lookup"):
                return reply.result()

        with phase("output_gathering"):
            waits = self._replies.items()
            route.merge({k: [functools.partial(wait, r) for r in own] for k, own in waits}, bags)
            if bags is not flat:
                route.expand(bags, flat)
        return out

    def _start(self, link: Link, at: int) -> Task[Reply] | None:
        if not len((share := self.route.messages[link][at].share).ids):
            return None
        request = pb.LookupRequest(
            header=link.header(),
            wire_type=self._wire_type,  # type: ignore[arg-type]
            training=self.training,
            since=self._positions.get((link, at)),
        )
        data = frame(request, share[:4], allocate=link.transports.allocate)[0]
        size = share.values * np.dtype(value_type(self._wire_type)).itemsize
        size += 4 * len(share.ids) * request.HasField("since")
        return link.start("Lookup", data, reply_size=reply_bytes(size))

    def _read(self, link: Link, at: int, sent: Task[Reply] | None, old: Floats | None) -> Floats:
        share, segments = self.route.messages[link][at]
        if not (call := sent or self._start(link, at)):
            return np.empty(0, np.float32)
        reply, payload = call.result()
        values, changed, _ = unpack(reply, payload, value_type(self._wire_type), np.int32, "u1")
        if old is None and len(values) != share.values:
            raise Error(f"shard {link.address} sent {len(values)} values, not {share.values}")
        if self._wire_type:
            from rowbank_kernels.cpu.wire import widen

            values, narrow = np.empty(len(values), np.float32), values
            widen(narrow, self._wire_type, values)
        if old is not None:
            self.route.patch(link, segments, changed, values, values := _writable(old))
        self._positions[link, at] = reply.position
        return values


def _writable(values: Floats) -> Floats:
    return values if values.flags.writeable else values.copy()


def _new_output(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def learns_weights(inputs: Inputs) -> bool:
    """Whether the per-sample weights need gradients, for which every feature travels as rows."""
    return inputs.weights is not None and inputs.weights.requires_grad
