"""Pooling replies, and reducing gradients, on the trainer's GPU, so that few bytes cross to it."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..net.link import Link
from .device_transfer import DeviceTransfer, Return
from .sums import Arrays, Sums, Tensors, add_up, flat_places, sorted_by, sums_of

if TYPE_CHECKING:
    from .route import Route

Floats = NDArray[np.float32]


def _send(transfer: DeviceTransfer, groups: list[dict[str, Any]]) -> Callable[[], list[Tensors]]:
    """Start uploading named arrays, or lists of them. The result gives them as tensors."""
    parts = [own if isinstance(own, list) else [own] for group in groups for own in group.values()]
    arrival = transfer.upload(parts)

    def tensors() -> list[Tensors]:
        arrived = iter(arrival.tensors())
        return [{name: next(arrived) for name in group} for group in groups]

    return tensors


def _spans(route: "Route", sums: Sums) -> list[tuple[Link, slice]]:
    """Where its vectors are among each shard's values, in order."""
    if len(sums.segments) == len(route.segments):
        return [(link, slice(0, share.values)) for link, share in route.shares.items()]
    spans, sizes = [], route.segments["vectors"] * route.lanes["dim"][route.segments["lane"]]
    for link, own in route.layout.shards.items():
        edges = np.concatenate([[0], np.cumsum(sizes[own])]).tolist()
        mine = sums.segments[(own.start <= sums.segments) & (sums.segments < own.stop)] - own.start
        spans += [(link, slice(edges[at], edges[at + 1])) for at in mine.tolist()]
    return spans


class DeviceOutput:
    """A lookup's replies on their way to the device. Any thread may make it."""

    def __init__(
        self, transfer: DeviceTransfer, route: "Route", replies: dict[Link, Floats]
    ) -> None:
        self.device, self._transfer, self._route = transfer.device, transfer, route
        groups = [
            sums.forward(route.weights)
            | {"values": [replies[k][at] for k, at in _spans(route, sums)]}
            for sums in sums_of(route)
        ]
        self._tensors = _send(transfer, groups)

    @torch.no_grad()
    def compute(self) -> torch.Tensor:
        """The output, computed on the calling thread's stream."""
        shape, out = self._route.shape.output, None
        for sums, own in zip(sums_of(self._route), self._tensors()):
            vectors = own["values"].view(-1, sums.dim)
            rows = add_up(vectors, own["terms"], own["starts"], own.get("weights"))
            if "divisors" in own:
                rows /= own["divisors"][:, None]
            if "picks" in own:
                rows = rows.index_select(0, own["picks"])
            if "places" in own:
                out = rows.new_empty(math.prod(shape)) if out is None else out
                out.index_copy_(0, flat_places(own["places"], sums.dim), rows.view(-1))
            elif out is None or len(rows):
                out = rows
        assert out is not None
        return out.view(shape).detach()  # Not a view, so that the caller may change it in place.

    @torch.no_grad()
    def weight_gradients(self, gradient: torch.Tensor) -> torch.Tensor:
        """Each id's row, dotted with its bag's gradient. No shard may have pooled."""
        route, dots = self._route, []
        groups = [
            s.backward(route.weights) | {"rows": s.rows, "vectors": s.vectors}
            for s in sums_of(route)
        ]
        order, starts = sorted_by(
            np.concatenate([s.sources for s in sums_of(route)]), len(route.weights)
        )
        *sent, by_id = _send(self._transfer, [*groups, {"terms": order, "starts": starts}])()
        for sums, own, forward in zip(sums_of(route), sent, self._tensors()):
            rows = _rows_of(gradient.float().reshape(-1), sums, own, 1.0)
            vectors = forward["values"].view(-1, sums.dim).index_select(0, own["vectors"])
            dots.append((vectors * rows.index_select(0, own["rows"])).sum(1, keepdim=True))
        return add_up(torch.cat(dots), by_id["terms"], by_id["starts"]).view(-1)


def _rows_of(gradient: torch.Tensor, sums: Sums, own: Tensors, scale: float) -> torch.Tensor:
    """The gradient of each bag's sum, from that of the output."""
    if "places" in own:
        gradient = gradient.index_select(0, flat_places(own["places"], sums.dim))
    rows = gradient.view(-1, sums.dim)
    rows = rows if scale == 1 else rows * scale
    if "bounds" in own:  # Only finite values are clamped, so that clipping never hides an overflow.
        bounds = own["bounds"][:, None]
        rows = torch.where(rows.isfinite(), rows.clamp(-bounds, bounds), rows)
    if "samples" in own:
        rows = add_up(rows, own["samples"], own["sample_starts"])
    return rows / own["divisors"][:, None] if "divisors" in own else rows


class DeviceGradient:
    """An output's gradient, kept on the device until its scale and bounds are known."""

    def __init__(self, transfer: DeviceTransfer, gradient: torch.Tensor) -> None:
        # A copy, since the tensor may change even before backward ends.
        self.tensor = torch.empty(gradient.numel(), dtype=torch.float32, device=gradient.device)
        self.tensor.view(gradient.shape).copy_(gradient.detach())
        self._transfer = transfer

    @torch.no_grad()
    def reduce(self, route: "Route", scale: float, bounds: Floats) -> "Reduced":
        """Start on each shard's values, without waiting. `bounds` has one for each lane."""
        groups: list[Arrays] = [sums.backward(route.weights) for sums in sums_of(route)]
        for sums, group in zip(sums_of(route), groups) if np.isfinite(bounds).any() else ():
            group["bounds"] = bounds.take(sums.lanes)
        parts = [
            add_up(rows, own["terms"], own["starts"], own.get("weights")).view(-1)
            for sums, own in zip(sums_of(route), _send(self._transfer, groups)())
            for rows in [_rows_of(self.tensor, sums, own, scale)]
        ]
        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        return Reduced(route, self._transfer.download(values))


class Reduced:
    """Every shard's values, on their way to the host."""

    def __init__(self, route: "Route", values: Return) -> None:
        self._route, self.values = route, values

    def fill(self, link: Link, out: Floats) -> None:
        values, start = self.values.array(), 0
        for sums in sums_of(self._route):
            for owner, span in _spans(self._route, sums):
                if owner is link:
                    out[span] = values[start : start + span.stop - span.start]
                start += span.stop - span.start
