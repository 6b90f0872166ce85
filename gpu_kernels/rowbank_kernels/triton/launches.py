"""Turns a call into launches whose arguments are already on the device.

Segments that can share compiled code share a launch, so the number of launches follows the kinds
of row in a call and not the number of tables. A benchmark can plan once and time only `run`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..interface import (
    KERNEL_HYPER,
    KERNEL_SEGMENT,
    KERNEL_SPAN,
    Bags,
    Metric,
    Queries,
    RowGradients,
    Spans,
    Store,
)
from ..layout import STATE, Rule, moments_of, padded, record_words
from .catch_up import catch_up_kernel
from .copy import copy_kernel
from .lookup import gather_kernel, pool_kernel
from .memory import DeviceMemory
from .popular import chunked
from .rules import FORMULAS
from .score import score_kernel
from .tiles import TileShape, block_widths, cut, tile_shape
from .update import update_kernel

_COPY_BLOCK = 64  # Words of a record at a time: two cache lines.


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: dict[str, Any]  # With the arguments' types, all that selects the compiled code.


class _Group(NamedTuple):
    """Segments that go in one launch."""

    members: NDArray[np.intp]
    owners: NDArray[np.int32]
    table: NDArray[np.int64]
    rule: Rule
    constants: dict[str, Any]


class LaunchPlanner:
    """Plans launches. Its methods take the arguments of the `Kernels` methods of those names."""

    def __init__(self, memory: DeviceMemory, tile_size: int) -> None:
        self._memory = memory
        self._tile_size = tile_size

    def copy(
        self,
        source: Tensor,
        source_at: NDArray[np.int64],
        target: Tensor,
        target_at: NDArray[np.int64],
        words: NDArray[np.int64],
    ) -> list[Launch]:
        count = len(words)
        if count == 0:
            return []
        shape = tile_shape(_COPY_BLOCK, self._tile_size)
        reads, writes, sizes = self._memory.upload_packed([source_at, target_at, words])
        arguments = (source, reads, target, writes, sizes, count)
        return [Launch(copy_kernel, -(-count // shape.rows), arguments, _constants(shape))]

    def lookup(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        gathered: NDArray[np.void],
        pooled: NDArray[np.void],
        bags: Bags,
        out: Tensor,
    ) -> list[Launch]:
        """Plan a lookup whose results go to `out`, which is on the device."""
        gathers = list(self._groups(gathered, gathered["out"] % 4 == 0, by_rule=False))
        pools = list(self._groups(pooled, pooled["out"] % 4 == 0, by_rule=False))
        (rows, *bag_arrays), tiles = self._upload(
            [addresses, *bags], [(group.owners, group.table) for group in gathers + pools]
        )
        weighted = int(len(bags.weights) > 0)
        for_gathers = (*store, rows, out)
        for_pools = (*store, rows, *bag_arrays, weighted, out)
        return [
            Launch(gather_kernel, len(g.owners), (*own, *for_gathers), g.constants)
            for g, own in zip(gathers, tiles)
        ] + [
            Launch(pool_kernel, len(g.owners), (*own, *for_pools), g.constants | {"PADDED": True})
            for g, own in zip(pools, tiles[len(gathers) :])
        ]

    def update(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        hyper: NDArray[np.void],
        gradients: RowGradients,
        noise: NDArray[np.uint32],
    ) -> list[Launch]:
        aligned = _aligned_sources(segments, gradients)
        groups = list(self._groups(segments, aligned, by_rule=True))
        if not groups:
            return []
        rows, sources, chunks, popular, words = chunked(segments, gradients)
        pools = list(self._groups(popular, aligned, by_rule=False)) if words else []
        (at, starts, lengths, factors, terms, bits, *bags), tiles = self._upload(
            [addresses, *rows, sources, noise.view(np.int32), *chunks[:2]],
            [(g.owners, g.table, hyper[g.members].view(np.float32)) for g in groups]
            + [(g.owners, g.table) for g in pools],
        )
        values, partials = gradients.values, self._memory.empty(max(words, 4))
        if isinstance(values, np.ndarray):
            values = self._memory.upload(values)
        weighted, scale = int(len(rows.weights) > 0), float(gradients.scale)
        for_pools = (values, values, terms, *bags, factors, weighted, partials)
        shared = (*store, at, starts, lengths, terms, factors, bits, values, partials)
        return [
            Launch(pool_kernel, len(g.owners), (*own, *for_pools), _padded_if_aligned(g.constants))
            for g, own in zip(pools, tiles[len(groups) :])
        ] + [
            Launch(update_kernel, len(g.owners), (*own, *shared, weighted, scale), constants)
            for g, own in zip(groups, tiles)
            for constants in [g.constants | _formula(g.rule)]
        ]

    def catch_up(
        self,
        store: Store,
        addresses: NDArray[np.int64],
        segments: NDArray[np.void],
        spans: Spans,
        noise: NDArray[np.uint32],
        out: tuple[Tensor, NDArray[np.int64]] | None = None,
    ) -> list[Launch]:
        groups = list(self._groups(segments, np.ones(len(segments), np.bool_), by_rule=True))
        target, places = out or (store.scratch, addresses[:0])
        (*arrays, at), tiles = self._upload(
            [addresses, spans.rows.view(np.float32), spans.nodes, noise.view(np.int32), places],
            [(group.owners, group.table) for group in groups],
        )
        shared = (*store, *arrays, target, at, int(len(noise) > 0))
        return [
            Launch(
                catch_up_kernel, len(g.owners), (*own, *shared), _for_catching_up(g, out is None)
            )
            for g, own in zip(groups, tiles)
        ]

    def score(
        self, store: Store, addresses: NDArray[np.int64], queries: Queries, out: Tensor
    ) -> list[Launch]:
        """Plan to fill `out`, a matrix with a score for each row and query."""
        (rows, count), shape = out.shape, tile_shape(16, self._tile_size)
        at = self._memory.upload_packed([addresses])[0]
        constants = _constants(shape) | {
            "ROW_TYPE": int(queries.row_type),
            "METRIC": int(queries.metric),
        }
        del constants["BLOCK"]
        arguments = (*store, at, queries.values, out, rows, count, queries.dim)
        return [
            Launch(score_kernel, -(-rows // shape.rows) * -(-count // 16), arguments, constants)
        ]

    def rehearsal(self, dim: int, row_type: int, rule: int) -> list[Launch]:
        """Launches on a spare record, of all the compiled code that rows of this kind can need."""
        words = record_words(dim, row_type, rule)
        store = Store(self._memory.empty(words).zero_(), self._memory.empty(words))
        out = self._memory.empty(padded(dim + 1))
        zero = np.zeros(1, np.int64)
        no_weights, values = np.empty(0, np.float32), np.zeros(dim + 1, np.float32)
        bags = Bags(zero, np.ones(1, np.int32), no_weights)
        hyper, noise = np.zeros(1, KERNEL_HYPER), np.zeros(1, np.uint32)

        launches = self.copy(store.arena, zero, store.scratch, zero, zero + words)
        for shift in (0, 1):  # Aligned if the width allows it, then not.
            segment = np.array([(dim, row_type, rule, 0, 1, shift)], KERNEL_SEGMENT)
            gradients = RowGradients(
                np.array([0, 256]), np.full(256, shift), no_weights, values, 1.0
            )
            launches += self.lookup(store, zero, segment, segment, bags, out)
            launches += self.update(store, zero, segment, hyper, gradients, noise)
        spans = Spans(np.zeros(1, KERNEL_SPAN), no_weights)
        for target in (None, (store.scratch, zero)):
            launches += self.catch_up(store, zero, segment, spans, noise, target)
        vectors, scores = self._memory.empty(16 * dim).zero_(), self._memory.empty(16).view(1, 16)
        for metric in Metric:
            launches += self.score(store, zero, Queries(vectors, dim, row_type, metric), scores)
        return launches

    def _groups(
        self, segments: NDArray[np.void], aligned: NDArray[np.bool_], by_rule: bool
    ) -> Iterator[_Group]:
        blocks = block_widths(segments["dim"])
        rules = segments["rule"] * by_rule
        kinds = blocks << 16 | segments["row_type"] << 8 | rules
        aligned = aligned & (segments["dim"] % 4 == 0)
        busy = segments["count"] > 0
        for kind in np.unique(kinds[busy]):
            members = np.flatnonzero(busy & (kinds == kind))
            first = members[0]
            shape = tile_shape(int(blocks[first]), self._tile_size)
            constants = _constants(shape) | {
                "ROW_TYPE": int(segments["row_type"][first]),
                "ALIGNED": bool(aligned[members].all()),
            }
            owners, table = cut(segments[members], shape.rows)
            yield _Group(members, owners, table, Rule(rules[first]), constants)

    def _upload(
        self, shared: list[NDArray[Any]], by_group: list[tuple[NDArray[Any], ...]]
    ) -> tuple[list[Tensor], list[list[Tensor]]]:
        """Send all of a call's arrays in one copy, and return them in the same arrangement."""
        sent = iter(self._memory.upload_packed(shared + [a for own in by_group for a in own]))
        return [next(sent) for _ in shared], [[next(sent) for _ in own] for own in by_group]


def _constants(shape: TileShape) -> dict[str, Any]:
    return {
        "ROWS": shape.rows,
        "BLOCK": shape.block,
        "num_warps": shape.warps,
        # Memory sets the pace, so fused multiply-adds gain nothing, and without them a sum rounds
        # the same way in every variant of a kernel and in the interpreter.
        "enable_fp_fusion": False,
    }


def _padded_if_aligned(constants: dict[str, Any]) -> dict[str, Any]:
    return constants | {"PADDED": constants["ALIGNED"]}


def _formula(rule: Rule) -> dict[str, Any]:
    state = STATE[rule]
    return {"FORMULA": FORMULAS[rule], "VECTORS": len(state.vectors), "SCALARS": len(state.scalars)}


def _for_catching_up(group: _Group, in_place: bool) -> dict[str, Any]:
    constants = group.constants | _formula(group.rule)
    del constants["ALIGNED"], constants["FORMULA"]
    constants |= zip(("M_AT", "V_AT", "THIRD_AT"), moments_of(group.rule))
    return constants | {"IN_PLACE": in_place, "IS_PEAK": group.rule == Rule.AMSGRAD}


def _aligned_sources(segments: NDArray[np.void], gradients: RowGradients) -> NDArray[np.bool_]:
    """For each segment, whether all its gradients start on a multiple of four."""
    if np.bitwise_or.reduce(gradients.sources) % 4 == 0:  # The usual case, in one quick pass.
        return np.ones(len(segments), np.bool_)
    strays = np.flatnonzero(gradients.sources & 3)
    rows = [segments["first"], segments["first"] + segments["count"]]
    # Clipped, because an empty segment's `first` need not be a row.
    before, after = np.searchsorted(strays, gradients.starts.take(rows, mode="clip"))
    return before == after
