"""One module call's lookup: route the batch, ask the shards, and gather their replies."""

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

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
from .messages import ShareMessage, messages_of
from .phases import phase

if TYPE_CHECKING:
    from .on_device import DeviceOutput

Vectors = NDArray[np.float32]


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
        self._replies: dict[Link, Task[Vectors]] = {}
        self._uploaded: DeviceOutput | None = None
        self._sequences: dict[Link, int] = {}

    def send(self) -> None:
        """Ask every shard for its share or, the second time, for what has changed in it."""
        workers, earlier, replies = self._job.connection.workers, self.replies(), {}
        for link, share in self.route.shares.items():
            messages = list(messages_of(share)) if len(share.ids) else []
            first = self._start(link, messages[0]) if messages else None
            read = functools.partial(self._read, link, messages, first, earlier.get(link))
            replies[link] = workers.submit(read) if len(messages) > 1 else Later(read)
        self._replies, self._uploaded = replies, None

    def repeat_if_early(self) -> None:
        """Ask again if a shard answered before a change that it has acknowledged since."""
        self.replies()
        asked = (link for link, share in self.route.shares.items() if len(share.ids))
        if any(self._sequences[link] < link.sequence for link in asked):
            self.send()

    def replies(self) -> dict[Link, Vectors]:
        return {link: reply.result() for link, reply in self._replies.items()}

    def reweighed(self, inputs: Inputs) -> "Lookup":
        """A copy for the same ids with other learned weights, which no later refresh changes."""
        lookup = copy.copy(self)
        lookup.route = self.route.reweighed(inputs)
        lookup.gradient_route = self.gradient_route.reweighed(inputs)
        lookup._uploaded = None
        lookup._replies = {
            link: Task[Vectors]().run(reply.copy) for link, reply in self.replies().items()
        }
        return lookup

    def make_patchable(self) -> None:
        """Copy the replies out of their messages now, while nothing waits for it."""
        for link, reply in self.replies().items():
            if not reply.flags.writeable:
                self._replies[link] = Task[Vectors]().run(reply.copy)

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
        # Each reply is merged while the later ones are on their way.
        route = self.route
        out = torch.empty(route.shape.output, dtype=torch.float32, device="cpu")
        flat = out.numpy().reshape(-1)
        bags = flat if route.shape.expansion is None else np.empty(route.shape.size, np.float32)

        def merge(link: Link) -> None:
            with phase("lookup"):
                reply = self._replies[link].result()
            with phase("output_gathering"):
                route.merge(link, reply, bags)

        if route.layout.is_disjoint:
            self._job.connection.workers.spread(merge, list(self._replies), len(bags))
        else:
            for link in self._replies:
                merge(link)
        if bags is not flat:
            with phase("output_gathering"):
                route.expand(bags, flat)
        return out

    def _start(self, link: Link, message: ShareMessage) -> Task[Reply]:
        request = pb.LookupRequest(
            header=link.header(),
            wire_type=self._wire_type,  # type: ignore[arg-type]
            training=self.training,
            since=self._sequences.get(link),
        )
        data = frame(request, message.share[:4], allocate=link.transports.allocate)[0]
        size = message.share.values * np.dtype(value_type(self._wire_type)).itemsize
        size += 4 * len(message.share.ids) * request.HasField("since")
        return link.start("Lookup", data, reply_size=reply_bytes(size))

    def _read(
        self,
        link: Link,
        messages: list[ShareMessage],
        first: Task[Reply] | None,
        earlier: Vectors | None,
    ) -> Vectors:
        replies, sequences = [], []
        for message in messages:
            reply, payload = (first or self._start(link, message)).result()
            first = None
            values, changed, _ = unpack(reply, payload, value_type(self._wire_type), np.int32, "u1")
            if earlier is None and len(values) != message.share.values:
                raise Error(
                    f"shard {link.address} sent {len(values)} values, not {message.share.values}"
                )
            if self._wire_type:
                from rowbank_kernels.cpu.wire import widen

                values, narrow = np.empty(len(values), np.float32), values
                widen(narrow, self._wire_type, values)
            if earlier is None:
                replies.append(values)
            else:
                earlier = earlier if earlier.flags.writeable else earlier.copy()
                self.route.patch(link, changed + np.int32(message.first_vector), values, earlier)
            sequences.append(reply.position.sequence)
        self._sequences[link] = min(sequences, default=0)
        if earlier is not None:
            return earlier
        return (
            replies[0] if len(replies) == 1 else np.concatenate([np.empty(0, np.float32), *replies])
        )


def learns_weights(inputs: Inputs) -> bool:
    """Whether the per-sample weights need gradients, for which every feature travels as rows."""
    return inputs.weights is not None and inputs.weights.requires_grad
