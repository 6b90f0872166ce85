"""Turning output gradients into each shard's Stage messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.layout import RowType
from rowbank_proto.arrays import HYPER_NAMES, ROWS_FORM, value_type, vector_counts
from rowbank_proto.framing import Blank, Frame, finish, frame
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.connection import Connection
from ..net.link import Link
from ..utils.checks import float_array
from .device_transfer import conveyor_to
from .messages import Share, messages_of

if TYPE_CHECKING:
    from .on_device import DeviceGradient, Reduced
    from .route import Route


class Contribution(NamedTuple):
    """The gradient of one module call's output."""

    order: int  # The module call's place among all calls.
    route: Route
    gradient: NDArray[np.float32] | DeviceGradient
    unscale: float = 1.0  # From a GradScaler; applies before element-wise clipping.
    clip: float = 1.0  # From clip_grad_norm_; applies after it.
    split: dict[Link, NDArray[np.float32]] | None = None  # Each shard's values, if known already.
    split_scale: float = 1.0  # What those have been multiplied by.
    is_sum: bool = False  # Of other gradients, whose elements have been bounded already.
    reduced: Reduced | None = None  # The same, if they are on their way from the device.


def kept(gradient: torch.Tensor) -> NDArray[np.float32] | DeviceGradient:
    """An output's gradient, flat. On the host it may share the tensor's memory."""
    from .on_device import DeviceGradient

    if transfer := conveyor_to(gradient.device):
        return DeviceGradient(transfer, gradient)
    return float_array(gradient, "a gradient").reshape(-1)


def is_shared(held: NDArray[np.float32] | DeviceGradient, gradient: torch.Tensor) -> bool:
    """If so it must be copied, since the tensor may change: it can be a parameter's `grad` too."""
    return (
        isinstance(held, np.ndarray) and gradient.is_cpu and held.ctypes.data == gradient.data_ptr()
    )


class _Message(NamedTuple):
    data: Frame
    hyper: NDArray[np.float64]  # Where in it the settings go,
    segments: Any  # and for which of the share's segments.


class StepGradients:
    """One rank's gradients for a step. It reads the optimizers' settings when it is made."""

    def __init__(
        self,
        contributions: Sequence[Contribution],
        scale: float = 1.0,
        hypers: list[NDArray[np.float64]] | None = None,
    ) -> None:
        """`hypers` takes the place of each contribution's `Layout.hyper`."""
        self._contributions = sorted(contributions, key=lambda c: c.order)
        self._scale = scale
        self._hypers = hypers or [c.route.layout.hyper() for c in self._contributions]
        self._prepared: dict[int, tuple[NDArray[np.float32], float, NDArray[np.float32]]] = {}
        self._ready: dict[Link, list[_Message]] = {}
        # Gradients on a device start for the host now, on the caller's stream.
        self.reduced = {
            at: own.reduced or own.gradient.reduce(own.route, *self._factors(at))
            for at, own in enumerate(self._contributions)
            if not isinstance(own.gradient, np.ndarray)
        }

    def parts(self) -> list[tuple[Contribution, NDArray[np.float64]]]:
        """Each contribution, with its tables' settings as they were read."""
        return list(zip(self._contributions, self._hypers))

    def split_now(self, connection: Connection, framed: bool) -> Contribution:
        """Take each shard's values out of the only contribution, whose gradient may then change.

        If `framed`, they go right into the messages that `pack` will send.
        """
        (own,), self._prepared = self._contributions, {0: self._prepare(0)}

        def split(link: Link) -> NDArray[np.float32]:
            if not framed:
                return self._values(link, [0])
            request = pb.StageRequest(wire_type=connection.options.wire_type)  # type: ignore[arg-type]
            self._ready[link], values = self._frames(link, request, unfinished=True)
            return values

        links = list(own.route.shares)
        values = dict(
            zip(links, connection.workers.spread(split, links, len(self._prepared[0][0])))
        )
        own = own._replace(gradient=np.empty(0, np.float32), split=values, split_scale=self._scale)
        self._contributions, self._prepared = [own], {}
        return own

    def read_settings(self) -> None:
        """Read them again, since an optimizer steps some time after backward."""
        self._hypers = [own.route.layout.hyper() for own in self._contributions]

    def pack(self, link: Link, request: pb.StageRequest) -> list[Frame]:
        """All modules' gradients travel together, in as few messages as the limits allow."""
        own = [at for at, c in enumerate(self._contributions) if link in c.route.shares]
        if not own:
            return [request.SerializeToString()]
        ready = self._ready.pop(link, None)
        messages = ready or self._frames(link, request)[0]
        hyper = np.concatenate([self._segment_hyper(at, link) for at in own])
        for message in messages:
            message.hyper[:] = hyper[message.segments].ravel()
        return [finish(data, request) if ready else data for data, _, _ in messages]

    def _frames(
        self, link: Link, request: pb.StageRequest, unfinished: bool = False
    ) -> tuple[list[_Message], NDArray[np.float32]]:
        own = [at for at, c in enumerate(self._contributions) if link in c.route.shares]
        share = _join([self._contributions[at].route.shares[link] for at in own])
        planned, wire = list(messages_of(share)), value_type(request.wire_type)

        def framed(part: Share, values: Any) -> tuple[Frame, list[NDArray[Any]]]:
            hyper = Blank(np.float64, len(part.segments) * len(HYPER_NAMES))
            return frame(request, [*part[:4], values, hyper], unfinished, link.transports.allocate)

        if len(planned) == 1 and not request.wire_type:
            data, (blank, hyper) = framed(share, Blank(wire, share.values))
            self._fill(link, own, blank)
            return [_Message(data, hyper, slice(None))], blank
        wide = self._values(link, own)
        values = self._narrowed(wide, request) if request.wire_type else wide
        messages = []
        for number, message in enumerate(planned):
            request.piece, request.more = number, number + 1 < len(planned)
            data, (hyper,) = framed(message.share, values[message.values])
            messages.append(_Message(data, hyper, message.segments))
        return messages, wide

    def _narrowed(self, wide: NDArray[np.float32], request: pb.StageRequest) -> NDArray[np.uint16]:
        """The values in 16 bits. FP16 keeps its loss scale until the shard, against underflow."""
        from rowbank_kernels.cpu.wire import narrow

        unscale = max(contribution.unscale for contribution in self._contributions)
        if request.wire_type == RowType.FP16 and 0 < np.float32(unscale) < 1:
            request.unscale = unscale
            with np.errstate(over="ignore"):
                wide = wide / np.float32(unscale)
        values = np.empty(len(wide), np.uint16)
        narrow(wide, request.wire_type, values)
        return values

    def by_table(
        self, features: set[int] | None = None
    ) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
        """Each table's distinct ids, ascending, and the sum of each one's gradients.

        With `features`, only those of each layout count.
        """
        found: dict[str, list[tuple[torch.Tensor, torch.Tensor, int, int]]] = {}
        for at, (_, route, *_) in enumerate(self._contributions):
            layout = route.layout
            for link, share in route.shares.items():
                values = self._values(link, [at])
                lanes = route.segments["lane"][layout.shards[link]]
                for lane, (ids, rows) in zip(lanes, _rows_by_segment(share, values)):
                    feature = int(layout.feature_of_lane[lane])
                    if features is not None and feature not in features:
                        continue
                    spec = layout.features[feature].table.spec
                    segment = (ids, rows, int(layout.lane_columns[lane]), spec.dim)
                    found.setdefault(spec.name, []).append(segment)
        sums = {}
        for name, segments in found.items():
            distinct = torch.cat([segment[0] for segment in segments]).unique()
            total = torch.zeros(len(distinct), segments[0][3], dtype=torch.float32, device="cpu")
            for ids, rows, column, _ in segments:
                own = total[:, column : column + rows.shape[1]]
                own.index_add_(0, torch.searchsorted(distinct, ids), rows)
            sums[name] = (distinct, total)
        return sums

    def _values(self, link: Link, own: list[int]) -> NDArray[np.float32]:
        size = sum(self._contributions[at].route.shares[link].values for at in own)
        values = np.empty(size, np.float32)
        self._fill(link, own, values)
        return values

    def _segment_hyper(self, at: int, link: Link) -> NDArray[np.float64]:
        layout = self._contributions[at].route.layout
        return self._hypers[at][layout.table_of_segment[layout.shards[link]], :-1]

    def _fill(self, link: Link, own: list[int], values: NDArray[np.float32]) -> None:
        start = 0
        for at in own:
            route, split = self._contributions[at].route, self._contributions[at].split
            out = values[start : start + route.shares[link].values]
            start += len(out)
            if split is not None:
                scale = self._factors(at)[0] / self._contributions[at].split_scale
                with np.errstate(all="ignore"):  # The shards find what is not finite.
                    np.multiply(split[link], np.float32(scale), out)
                continue
            if at in self.reduced:
                self._await_device()
                self.reduced[at].fill(link, out)
                continue
            if at not in self._prepared:
                self._prepared[at] = self._prepare(at)
            route.split(link, *self._prepared[at], out)

    def _prepare(self, at: int) -> tuple[NDArray[np.float32], float, NDArray[np.float32]]:
        """The bags' gradient, with the scale and the lanes' bounds that it still needs."""
        route, gradient = self._contributions[at][1:3]
        assert isinstance(gradient, np.ndarray)
        if route.shape.expansion is None:
            return gradient, *self._factors(at)
        scale, bounds = self._factors(at, by_lane=False)
        unbounded = np.full(len(route.lanes), np.inf, np.float32)
        return route.collapse(gradient, scale, bounds), 1.0, unbounded

    def _factors(self, at: int, by_lane: bool = True) -> tuple[float, NDArray[np.float32]]:
        """A contribution's scale, and the bound of each of its lanes or features."""
        own = self._contributions[at]
        layout = own.route.layout
        bounds = self._hypers[at][layout.table_of_feature, -1].astype(np.float32)
        # Scaling after a clamp equals clamping to scaled bounds.
        bounds *= np.inf if own.is_sum else abs(own.clip) if 0 < abs(own.clip) < np.inf else 1
        scale = self._scale * own.unscale * own.clip
        return scale, bounds[layout.feature_of_lane] if by_lane else bounds

    def _await_device(self) -> None:
        """The copies end in the order in which they began, so one wait serves for them all."""
        max((own.values for own in self.reduced.values()), key=lambda own: own.number).array()


def _join(shares: list[Share]) -> Share:
    if len(shares) == 1:
        return shares[0]
    if any(len(share.weights) for share in shares):
        shares = [
            share if len(share.weights) else share._replace(weights=np.ones(len(share.ids), "f4"))
            for share in shares
        ]
    *arrays, values = zip(*shares)
    return Share(*map(np.concatenate, arrays), sum(values))  # type: ignore[call-arg, arg-type]


def _rows_by_segment(
    share: Share, values: NDArray[np.float32]
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each segment's ids, with a gradient for every one of them."""
    segments, found = share.segments, []
    id_at = bag_at = value_at = 0
    for (_, count, bags), vectors, dim in zip(
        segments.tolist(), vector_counts(segments), share.dims
    ):
        ids = slice(id_at, id_at + count)
        rows = values[value_at : value_at + vectors * dim].reshape(vectors, dim)
        if bags != ROWS_FORM:
            rows = np.repeat(rows, share.lengths[bag_at : bag_at + bags], 0)
            rows = rows * share.weights[ids, None] if len(share.weights) else rows
        found.append((torch.from_numpy(share.ids[ids]), torch.from_numpy(rows)))
        id_at, bag_at, value_at = ids.stop, bag_at + max(bags, 0), value_at + vectors * dim
    return found
