"""Turning output gradients into each shard's Stage messages.

The messages are a copy, since the program may change its tensor after backward. They are copied
once more if several contributions travel together or a GradScaler scales them, which is known only
at the step.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rowbank_kernels.layout import RowType
from rowbank_proto.arrays import HYPER_NAMES, ROWS_FORM, value_type, vector_counts
from rowbank_proto.framing import Blank, Frame, finish, frame
from rowbank_proto.v1 import shard_pb2 as pb

from ..net.link import Link
from ..net.workers import threads_for
from ..utils.checks import float_array
from .device_transfer import conveyor_to
from .messages import Carried, Floats, Share, ShareMessage, messages_of, side_by_side, within

if TYPE_CHECKING:
    from .on_device import DeviceGradient, Reduced
    from .route import ByShard, Route


class Contribution(NamedTuple):
    """The gradient of one module call's output."""

    order: int  # The module call's place among all calls.
    route: Route
    gradient: NDArray[np.float32] | DeviceGradient
    unscale: float = 1.0  # From a GradScaler; applies before element-wise clipping.
    clip: float = 1.0  # From clip_grad_norm_; applies after it.
    split: ByShard | None = None  # Each shard's values, if known already.
    split_scale: float = 1.0  # What those have been multiplied by.
    is_sum: bool = False  # Of other gradients, whose elements have been bounded already.
    reduced: Reduced | None = None  # The same, if they are on their way from the device.


def kept(gradient: torch.Tensor) -> NDArray[np.float32] | DeviceGradient:
    """An output's gradient, flat. On the host it may share the tensor's memory."""
    from .on_device import DeviceGradient

    if transfer := conveyor_to(gradient.device):
        (held := DeviceGradient(transfer, gradient.numel())).write(slice(None), gradient)
        return held
    return float_array(gradient, "a gradient").reshape(-1)


def is_on_host(device: torch.device) -> bool:
    return device.type == "cpu" and not conveyor_to(device)


def kept_zeros(size: int, device: torch.device) -> NDArray[np.float32] | DeviceGradient:
    from .on_device import DeviceGradient

    transfer = conveyor_to(device)
    return DeviceGradient(transfer, size, zeroed=True) if transfer else np.zeros(size, np.float32)


def is_shared(held: NDArray[np.float32] | DeviceGradient, gradient: torch.Tensor) -> bool:
    """If so it must be copied, since the tensor may change: it can be a parameter's `grad` too."""
    return (
        isinstance(held, np.ndarray) and gradient.is_cpu and held.ctypes.data == gradient.data_ptr()
    )


class _Message(NamedTuple):
    data: Frame
    hyper: NDArray[np.float64]  # Where in it the settings go,
    segments: slice  # and for which of the share's segments.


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

    def make_room(self, framed: bool) -> Contribution:
        """Give the only contribution a `split` in place of its gradient, for the caller to fill.

        If `framed`, that is inside the messages that `pack` will send.
        """
        (own,) = self._contributions
        split = {} if framed else own.route.blanks()
        for link in own.route.shares if framed else ():
            self._ready[link], split[link] = self._frames(link, [0], pb.StageRequest(), True)
        own = own._replace(gradient=np.empty(0, np.float32), split=split, split_scale=self._scale)
        self._contributions = [own]
        return own

    def split_now(self, framed: bool) -> Contribution:
        """The same, filled from the contribution's gradient, which may then change."""
        prepared = self._prepare(0)
        (own := self.make_room(framed)).route.split(own.split or {}, *prepared)
        return own

    def read_settings(self) -> None:
        """Read them again, since an optimizer steps some time after backward."""
        self._hypers = [own.route.layout.hyper() for own in self._contributions]

    def pack(self, link: Link, request: pb.StageRequest) -> list[Frame]:
        """All modules' gradients travel together, in as few messages as the limits allow."""
        own = [at for at, c in enumerate(self._contributions) if link in c.route.shares]
        if not own:
            return [request.SerializeToString()]
        if not (messages := (ready := self._ready.pop(link, None))):
            unscale = max(contribution.unscale for contribution in self._contributions)
            if request.wire_type == RowType.FP16 and 0 < np.float32(unscale) < 1:
                request.unscale = unscale  # The values keep their loss scale, against underflow.
            messages, blanks = self._frames(link, own, request, False)
            segment = value = 0
            for at in own:
                share = self._contributions[at].route.shares[link]
                segments = slice(segment, segment := segment + len(share.segments))
                targets = within(blanks, segments, slice(value, value := value + share.values))
                self._fill(link, at, targets, request.wire_type, 1 / (request.unscale or 1))
        hyper = np.concatenate([self._segment_hyper(at, link) for at in own])
        for message in messages:
            message.hyper[:] = hyper[message.segments].ravel()
        return [finish(data, request) if ready else data for data, _, _ in messages]

    def _frames(
        self, link: Link, own: list[int], request: pb.StageRequest, unfinished: bool
    ) -> tuple[list[_Message], list[Carried]]:
        """Messages for those contributions, and the places in them for their values."""
        routes = [self._contributions[at].route for at in own]
        planned = routes[0].messages[link]
        if len(routes) > 1:
            planned = _together(
                [route.shares[link] for route in routes], [r.messages[link] for r in routes]
            )
        messages, blanks, allocate = [], [], link.transports.allocate
        for number, (share, segments) in enumerate(planned):
            request.piece, request.more = number, number + 1 < len(planned)
            values = Blank(value_type(request.wire_type), share.values)
            hyper = Blank(np.float64, len(share.segments) * len(HYPER_NAMES))
            data, views = frame(request, [*share[:4], values, hyper], unfinished, allocate)
            messages.append(_Message(data, views[1], segments))
            blanks.append(Carried(segments, views[0]))
        return messages, blanks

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
                values = np.empty(share.values, np.float32)
                self._fill(link, at, [Carried(slice(0, len(share.segments)), values)])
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

    def _segment_hyper(self, at: int, link: Link) -> NDArray[np.float64]:
        layout = self._contributions[at].route.layout
        return self._hypers[at][layout.table_of_segment[layout.shards[link]], :-1]

    def _fill(
        self, link: Link, at: int, targets: list[Carried], wire_type: int = 0, factor: float = 1.0
    ) -> None:
        """Write a contribution's values for one shard. `factor` is for a narrow type."""
        own = self._contributions[at]
        if own.split is not None:
            sources = [carried.values for carried in own.split[link]]
            factor *= self._factors(at)[0] / own.split_scale
        elif at in self.reduced:
            values, spans = self.reduced[at].values, self.reduced[at].spans_for(link)
            if not wire_type and values.copy_to(spans, [carried.values for carried in targets]):
                return None
            self._await_device()
            sources = [values.array()[span] for span in spans]
        else:
            if at not in self._prepared:
                self._prepared[at] = self._prepare(at)
            if not wire_type:
                return own.route.split({link: targets}, *self._prepared[at])
            wide = [Carried(which, np.empty(len(values), np.float32)) for which, values in targets]
            own.route.split({link: wide}, *self._prepared[at])
            sources = [carried.values for carried in wide]
        pairs = list(side_by_side(sources, [carried.values for carried in targets]))
        threads = threads_for(own.route.shares[link].values)
        own.route.layout.workers.spread(
            lambda pair: _copy(pair[0], pair[1], factor, wire_type), pairs, threads
        )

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
        begun = [own.values for own in self.reduced.values() if own.values.has_begun]
        for last in sorted(begun, key=lambda own: own.number)[-1:]:
            last.array()


def _copy(source: Floats, target: NDArray[Any], factor: float, wire_type: int) -> None:
    from rowbank_kernels.cpu.wire import narrow

    with np.errstate(all="ignore"):  # The shards find what is not finite.
        if wire_type:
            narrow(source if factor == 1 else source * np.float32(factor), wire_type, target)
        elif factor == 1:
            target[:] = source
        else:
            np.multiply(source, np.float32(factor), target)


def _together(shares: list[Share], apart: list[list[ShareMessage]]) -> list[ShareMessage]:
    """One message if that will do, or else the lookups' own, which the shard has grouped."""
    if all(len(own) == 1 for own in apart) and len(joined := messages_of(_join(shares))) == 1:
        return joined
    firsts = itertools.accumulate((len(share.segments) for share in shares), initial=0)
    return [
        ShareMessage(share, slice(first + segments.start, first + segments.stop))
        for first, own in zip(firsts, apart)
        for share, segments in own
    ]


def _join(shares: list[Share]) -> Share:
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
