"""Pooling replies, and reducing gradients, on the trainer's GPU, so that few bytes cross to it."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..net.link import Link
from . import device_transfer
from .device_transfer import DeviceTransfer, Return
from .messages import Floats, within
from .sums import Sums, Tensors, add_up, for_results, sums_of

if TYPE_CHECKING:
    from .route import ByShard, Route


class _Uploading:
    """Named arrays, or lists of them, on their way to the device."""

    def __init__(self, transfer: DeviceTransfer, groups: list[dict[str, Any]]) -> None:
        parts = [own if isinstance(own, list) else [own] for g in groups for own in g.values()]
        self.arrival, self._names = transfer.upload(parts), [list(group) for group in groups]

    def tensors(self) -> list[Tensors]:
        arrived = iter(self.arrival.tensors())
        return [{name: next(arrived) for name in names} for names in self._names]


def _spans(route: "Route", sums: Sums) -> list[tuple[Link, slice, slice]]:
    """Where its vectors are, in order: a shard, and some of its share's segments and values."""
    if len(sums.segments) == len(route.segments):
        shares = route.shares.items()
        return [(link, slice(0, len(own.segments)), slice(0, own.values)) for link, own in shares]
    spans, sizes = [], route.segments["vectors"] * route.lanes["dim"][route.segments["lane"]]
    for link, own in route.layout.shards.items():
        edges = np.concatenate([[0], np.cumsum(sizes[own])]).tolist()
        mine = sums.segments[(own.start <= sums.segments) & (sums.segments < own.stop)] - own.start
        spans += [(link, slice(at, at + 1), slice(*edges[at : at + 2])) for at in mine.tolist()]
    return spans


class DeviceOutput:
    """A lookup's replies on their way to the device. Any thread may make it."""

    def __init__(self, transfer: DeviceTransfer, route: "Route", replies: "ByShard") -> None:
        self.device, self._transfer, self._route = transfer.device, transfer, route
        groups = []
        for sums in sums_of(route):
            parts = (within(replies[link], *span) for link, *span in _spans(route, sums))
            values = [carried.values for own in parts for carried in own]
            groups.append(sums.arrays(route.weights) | {"values": values})
        self._sent = _Uploading(transfer, groups)

    def wait(self) -> None:
        self._sent.arrival.wait()

    @torch.no_grad()
    def compute(self) -> torch.Tensor:
        """The output, computed on the calling thread's stream."""
        shape, out = self._route.shape.output, None
        for sums, own in zip(sums_of(self._route), self._sent.tensors()):
            terms = (own["rows"], sums.sizes[1], own["vectors"], own.get("weights"))
            rows = add_up(own["values"].view(-1, sums.dim), *terms, may_be_long=False)
            if "divisors" in own:
                rows /= own["divisors"][:, None]
            if "picks" in own:
                rows = rows.index_select(0, own["picks"])
            if "columns" in own or sums.blocks is not None:
                out = rows.new_empty(shape) if out is None else out
                if "columns" in own:
                    out.index_copy_(1, own["columns"], rows.view(shape[0], len(own["columns"])))
                start = 0
                for block in sums.blocks_in(out):
                    block.copy_(rows[start : (start := start + len(block))])
            elif out is None or len(rows):
                out = rows.view(shape)
        assert out is not None
        return out.detach()  # Not a view, so that the caller may change it in place.

    @torch.no_grad()
    def weight_gradients(self, gradient: torch.Tensor) -> torch.Tensor:
        """Each id's row, dotted with its bag's gradient. No shard may have pooled."""
        route, dots = self._route, []
        (sources,) = self._transfer.upload([[s.sources for s in sums_of(route)]]).tensors()
        for sums, own in zip(sums_of(route), self._sent.tensors()):
            rows = _rows_of(gradient.float().reshape(route.shape.output), sums, own, 1.0)
            vectors = own["values"].view(-1, sums.dim).index_select(0, own["vectors"])
            dots.append((vectors * rows.index_select(0, own["rows"])).sum(1, keepdim=True))
        return add_up(torch.cat(dots), sources, len(route.weights), may_be_long=False).view(-1)


def _rows_of(gradient: torch.Tensor, sums: Sums, own: Tensors, scale: float) -> torch.Tensor:
    """The gradient of each bag's sum, from that of the output."""
    if "columns" in own:
        gradient = gradient.index_select(1, own["columns"])
    elif sums.blocks is not None:
        gradient = torch.cat(sums.blocks_in(gradient.contiguous()))
    elif not sums.sizes[1]:
        gradient = gradient[:0]
    rows = gradient.reshape(-1, sums.dim)
    rows = rows if scale == 1 else rows * scale
    if "bounds" in own:  # Only finite values are clamped, so that clipping never hides an overflow.
        bounds = own["bounds"][:, None]
        rows = torch.where(rows.isfinite(), rows.clamp(-bounds, bounds), rows)
    if "picks" in own:
        rows = add_up(rows, own["picks"], sums.sizes[1])
    return rows / own["divisors"][:, None] if "divisors" in own else rows


class DeviceGradient:
    """A copy of an output's gradient, kept on the device until its scale and bounds are known.

    Autograd writes it on the streams of the lookups, and joins none of them with the stepper's.
    """

    def __init__(self, transfer: DeviceTransfer, size: int, zeroed: bool = False) -> None:
        make = torch.zeros if zeroed else torch.empty
        self._transfer, self._tensor = (
            transfer,
            make(size, dtype=torch.float32, device=transfer.device),
        )
        self._written = transfer.module.current_stream(transfer.device).record_event()

    def write(self, span: slice, gradient: torch.Tensor) -> None:
        stream = self._join_stream()
        self._tensor[span].view(gradient.shape).copy_(gradient.detach())
        self._written = stream.record_event()

    @torch.no_grad()
    def reduce(self, route: "Route", scale: float, bounds: Floats) -> "Reduced":
        """Start on each shard's values, without waiting. `bounds` has one for each lane."""
        groups = [sums.arrays(route.weights) for sums in sums_of(route)]
        for sums, group in zip(sums_of(route), groups) if np.isfinite(bounds).any() else ():
            group["bounds"] = for_results(route, sums.lanes, bounds)
        self._join_stream()
        parts = [
            add_up(rows, own["vectors"], sums.sizes[0], own["rows"], own.get("weights")).view(-1)
            for sums, own in zip(sums_of(route), _Uploading(self._transfer, groups).tensors())
            for rows in [_rows_of(self._tensor.view(route.shape.output), sums, own, scale)]
        ]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        is_shared = all(link.transports.name == "shm" for link in route.shares)
        is_direct = is_shared and values.nbytes >= device_transfer.LEAST_DIRECT_BYTES
        return Reduced(route, self._transfer.download(values, at_once=not is_direct))

    def _join_stream(self) -> Any:
        stream = self._transfer.module.current_stream(self._transfer.device)
        stream.wait_event(self._written)
        self._tensor.record_stream(stream)
        return stream


class Reduced:
    """Every shard's values, on their way to the host."""

    def __init__(self, route: "Route", values: Return) -> None:
        self._route, self.values = route, values

    def spans_for(self, link: Link) -> list[slice]:
        start, found = 0, {}
        for sums in sums_of(self._route):
            for owner, segments, span in _spans(self._route, sums):
                own = slice(start, start := start + span.stop - span.start)
                if owner is link:
                    found[segments.start] = own
        return [found[segment] for segment in sorted(found)]
