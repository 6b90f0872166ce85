"""A step's gradients: checked when staged, merged when every rank is in, applied on commit."""

from __future__ import annotations

import struct
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.jit import I64, U16, OutI64, kernel
from rowbank_kernels.cpu.rows import AHEAD, OutKernelSegments
from rowbank_kernels.cpu.simd import prefetch
from rowbank_kernels.cpu.update import squared_norm, sum_gradients
from rowbank_kernels.cpu.wire import largest_pattern, widen
from rowbank_kernels.interface import KERNEL_SEGMENT, SKIP, Buffer, RowGradients
from rowbank_kernels.layout import MAX_DIM
from rowbank_proto.arrays import STORED, WIRE_HYPER, starts_of, value_type
from rowbank_proto.errors import InvalidInput
from rowbank_proto.framing import unpack
from rowbank_proto.limits import MAX_ADMIT_AFTER
from rowbank_proto.routing import buckets_of
from rowbank_proto.v1 import shard_pb2 as pb

from ..tiers.catching_up import Records
from ..tiers.entries import DIRTY, Cells, OutCells, OutEntries
from ..tiers.index import OutFlags
from ..tiers.initial import fill_noise
from ..tiers.lease import Keys, Lease
from ..tiers.store import RowStore
from ..tiers.stripes import stripe_of
from .catalog import ShardCatalog
from .checked_share import SHARE_TYPES, CheckedShare, check_sizes
from .hyper import kernel_hyper, record_step
from .recent_shares import RecentShares

_SAFE = 1e38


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


def _join(messages: list[StagedMessage]) -> tuple[CheckedShare, NDArray[np.void]]:
    """The messages' shares as one, and their hyper-parameters."""
    if len(messages) == 1:
        return messages[0].share, messages[0].hyper
    shares = [message.share for message in messages]
    segments = np.concatenate([share.segments for share in shares])
    sizes = [len(share.segments) for share in shares]
    for name, totals in (
        ("first_id", [len(share.ids) for share in shares]),
        ("first_bag", [len(share.lengths) for share in shares]),
        ("first_value", [share.values for share in shares]),
    ):
        segments[name] += np.repeat(starts_of(np.array(totals)), sizes)
    weights = shares[0].weights
    if any(len(share.weights) for share in shares):
        each = [w.weights if len(w.weights) else np.ones(len(w.ids), np.float32) for w in shares]
        weights = np.concatenate(each)
    ids = np.concatenate([share.ids for share in shares])
    lengths = np.concatenate([share.lengths for share in shares])
    hyper = np.concatenate([message.hyper for message in messages])
    values = sum(share.values for share in shares)
    return CheckedShare(segments, ids, lengths, weights, values, shares[0].crew), hyper


class Update:
    """One step's messages, in rank order. A cell takes the first hyper-parameters given it."""

    def __init__(self, catalog: ShardCatalog, messages: list[StagedMessage]) -> None:
        self._catalog, self._messages = catalog, messages
        self._is_prepared = False
        self._reach = sum(message.reach for message in messages)

    def prepare(self) -> None:
        """Find each row's gradients. A verdict seldom needs them, so it need not wait for this."""
        if self._is_prepared:
            return
        share, hyper = _join(self._messages)
        self._groups = groups = share.groups
        self._keys = share.keys
        self._terms = share.terms
        self._hyper = hyper[groups.leaders]
        self._segments = segments = np.zeros(len(groups.cells), KERNEL_SEGMENT)
        _describe(self._catalog.cells, groups.cells, groups.counts, segments)
        self._is_prepared = True

    @cached_property
    def _values(self) -> NDArray[np.float32]:
        parts = [message.values for message in self._messages]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def judge(self, want_norm: bool) -> tuple[list[str], dict[str, float]]:
        """The tables whose summed gradient is not finite and, if wanted, their squared norms."""
        if self._reach < _SAFE and not want_norm:
            return [], {}
        self.prepare()
        sums, norms = (
            (*self._terms, self._values, np.empty(MAX_DIM, np.float32)),
            dict[str, float](),
        )
        for at, number in enumerate(self._groups.cells.tolist()):
            name = self._catalog.owners[number].name
            norms[name] = norms.get(name, 0.0) + squared_norm(self._segments[at : at + 1], *sums)
        return sorted(name for name, norm in norms.items() if not np.isfinite(norm)), norms

    def override(self, numbers: NDArray[np.int64], hyper: NDArray[np.void]) -> None:
        """Replace the hyper-parameters of those of these cells that are in the update."""
        self.prepare()
        known = np.isin(numbers, self._groups.cells)
        self._hyper[np.searchsorted(self._groups.cells, numbers[known])] = hyper[known]

    def apply(self, store: RowStore, sequence: int, scale: float) -> None:
        self.prepare()
        cells, groups, segments = self._catalog.cells, self._groups, self._segments
        # Horizons move afterwards, so that this step updates the rows that its lookups saw.
        steps = np.empty(len(segments), np.int64)
        words, *traits = _advance(cells, groups.cells, groups.counts, steps)
        hyper, change = kernel_hyper(self._hyper, steps), _Change(store, sequence, *traits)
        all_numbers = self._keys.numbers
        most = len(all_numbers) + 1
        values, round_words = self._values_for(store), store.device.round_words
        # A row also takes a few words of addresses and lengths.
        if words + 8 * len(all_numbers) > round_words:
            most = max(round_words // int(cells["room"][groups.cells].max() + 8), 1)
        for start in range(0, len(all_numbers), most):
            numbers, ids = all_numbers[start : start + most], groups.ids[start : start + most]
            keys, leased = self._keys, segments
            if len(ids) < len(all_numbers):
                keys, leased = Keys(numbers, ids), segments.copy()
                leased["first"] = (segments["first"] - start).clip(0, len(ids))
                ends = (segments["first"] + segments["count"] - start).clip(0, len(ids))
                leased["count"] = ends - leased["first"]
            lease, noise = change.begin(keys)
            starts = self._terms[0][start : start + len(ids) + 1]
            gradients = RowGradients(starts, *self._terms[1:], values, scale)
            if values is None:
                gradients = self._summed_on_host(store, cells["dim"][numbers], gradients)
            store.kernels.update(lease.store, lease.addresses, leased, hyper, gradients, noise)
        for at in record_step(store.pasts, groups.cells, self._hyper):
            own = segments[at]
            used = groups.ids[own["first"] : own["first"] + own["count"]]
            change.step_others(
                int(groups.cells[at]), used, segments[at : at + 1], hyper[at : at + 1]
            )
        self._catalog.expire(groups.cells)

    def _values_for(self, store: RowStore) -> Buffer | None:
        """All the gradients on the device, or None if they are too many for it.

        That depends on the step alone, so the order of its sums does too.
        """
        kernels, messages, terms = store.kernels, self._messages, len(self._terms[1])
        if kernels.is_host:
            return self._values
        size = sum(message.values.nbytes for message in messages)
        partial_sums = terms * int(self._segments["dim"].max(initial=0)) // 16
        if max(size, 8 * terms, partial_sums) > store.device.gradient_bytes:
            return None
        parts = [
            kernels.send(m.values) if m.sent is None else m.sent for m in messages if len(m.values)
        ]
        return parts[0] if len(parts) == 1 else kernels.join(parts or [kernels.empty(4)])

    def _summed_on_host(
        self, store: RowStore, dims: NDArray[np.int64], gradients: RowGradients
    ) -> RowGradients:
        """One gradient for each row of a round, which takes no more room than its rows do."""
        sizes = (dims + 3) & ~3
        places, sums = starts_of(sizes), store.kernels.host_empty(int(sizes.sum()))
        sum_gradients(dims, places, *gradients[:3], self._values, sums)
        terms = (np.arange(len(dims) + 1), places, np.empty(0, np.float32))
        return RowGradients(*terms, store.kernels.upload(sums), gradients.scale)


class _Change(NamedTuple):
    """What holds for all the rows of one step."""

    store: RowStore
    sequence: int
    expiring: bool
    narrow: bool  # Some have 16 bits.
    has_past: bool  # Their records may be out of date.

    def begin(self, keys: Keys) -> tuple[Lease, NDArray[np.uint32]]:
        """Make rows ready for the kernel, and give their noise."""
        store = self.store
        lease = store.lease(keys, expiring=self.expiring, resizing=self.has_past)
        store.preserve(lease)
        old = (
            Records(lease.store, lease.addresses.copy(), lease.entries()) if self.has_past else None
        )
        keys.version = -1  # Stamping changes the addresses that they remember.
        _stamp_all(store, lease, keys.numbers, self.sequence)
        if old:
            store.bring_up_to_date(old, lease.addresses, for_update=True)
        noise = np.empty(len(keys.ids) if self.narrow else 0, np.uint32)
        fill_noise(store.cells, keys.numbers, keys.ids[: len(noise)], 0, noise)
        return lease, noise

    def step_others(
        self,
        number: int,
        used: NDArray[np.int64],
        segment: NDArray[np.void],
        hyper: NDArray[np.void],
    ) -> None:
        """Update all of a cell's ids but the `used`, with a gradient of zero."""
        store, cell, segment = self.store, self.store.cells[number], segment.copy()
        most, values = (
            max(store.device.round_words // (cell["room"] + 8) // 4, 1),
            store.kernels.empty(4),
        )
        for start in range(0, cell["limit"], most):
            ids = np.arange(start, min(start + most, cell["limit"]))
            buckets = buckets_of(ids)
            wanted = (cell["bucket_start"] <= buckets) & (buckets < cell["bucket_end"])
            wanted[used[(start <= used) & (used < start + most)] - start] = False
            if len(ids := ids[wanted]):
                lease, noise = self.begin(Keys(np.full(len(ids), number, np.uint16), ids))
                segment["first"], segment["count"] = 0, len(ids)
                nothing = RowGradients(
                    np.zeros(len(ids) + 1, np.int64), ids[:0], np.empty(0, np.float32), values, 1.0
                )
                store.kernels.update(lease.store, lease.addresses, segment, hyper, nothing, noise)


@kernel
def _describe(cells: Cells, numbers: I64, counts: I64, segments: OutKernelSegments) -> None:
    first = 0
    for at in range(len(numbers)):
        own, cell = segments[at], cells[numbers[at]]
        own["dim"], own["row_type"], own["rule"] = cell["dim"], cell["row_type"], cell["rule"]
        own["first"], own["count"], first = first, counts[at], first + counts[at]


@kernel
def _advance(
    cells: OutCells, numbers: I64, counts: I64, steps: OutI64
) -> tuple[int, bool, bool, bool]:
    """Move these cells on by a step, and put their optimizers' steps in `steps`.

    Returns the words of the rows, and the last three fields of a `_Change`.
    """
    words, expiring, narrow, has_past = 0, False, False, False
    for at in range(len(numbers)):
        cell = cells[numbers[at]]
        cell["step"] += 1
        steps[at] = cell["step"] - cell["optimizer_start"]
        words += cell["room"] * counts[at]
        has_past = has_past or cell["drifts"] != 0 or cell["reset"] != 0
        expiring, narrow = expiring or cell["horizon"] != 0, narrow or cell["row_type"] != 0
    return words, expiring, narrow, has_past


def _stamp_all(store: RowStore, lease: Lease, numbers: NDArray[np.uint16], sequence: int) -> None:
    def stamp(start: int, end: int) -> NDArray[np.int64]:
        counts = np.zeros((3, int(numbers[-1]) + 1), np.int64)  # The rows are ordered by cell.
        own = (lease.places[start:end], numbers[start:end], lease.addresses[start:end])
        gained, hot, new = counts
        _stamp(store.cells, lease.hot, lease.guests, sequence, marks, shift, gained, hot, new, *own)
        return counts

    marks, shift = store.stripes.marks_for(sequence), store.stripes.shift
    for gained, hot, new in store.crew.each(stamp, store.crew.spans(len(numbers))):
        store.inflow += _count(store.cells, store.hot.stored, gained, hot, new)


@kernel
def _count(cells: OutCells, stored: OutI64, gained: I64, gained_hot: I64, new: I64) -> int:
    """Add up what one thread has stamped, and return its new ids of tables with expiry."""
    inflow = 0
    for number in range(len(gained)):
        cells[number]["rows"] += gained[number]
        stored[number] += gained_hot[number]
        inflow += new[number] * (cells[number]["expire_after"] > 0)
    return inflow


@kernel
def _stamp(
    cells: Cells,
    hot: OutEntries,
    guests: OutEntries,
    sequence: int,
    marks: OutFlags,
    shift: int,
    gained: OutI64,
    gained_hot: OutI64,
    new: OutI64,
    places: I64,
    numbers: U16,
    addresses: OutI64,
) -> None:
    """Record the update in each row's history, and skip the ids that are not yet admitted.

    It counts, by cell, the rows that become stored, the hot ones of those, and the new ids.
    """
    for row in range(len(places)):
        prefetch(hot, max(places[min(row + AHEAD, len(places) - 1)], 0))
        entry = hot[places[row]] if places[row] >= 0 else guests[~places[row]]
        cell = cells[numbers[row]]
        entry["sequence"], entry["step"], entry["tick"] = sequence, cell["step"], 0
        marks[stripe_of(entry, shift)] = True
        if entry["count"] == 0:
            new[numbers[row]] += 1
        entry["count"] += entry["count"] < MAX_ADMIT_AFTER
        if entry["flags"] & STORED:
            entry["flags"] = STORED | DIRTY
        elif entry["count"] >= cell["admit_after"]:
            entry["flags"] = STORED | DIRTY
            gained[numbers[row]] += 1
            gained_hot[numbers[row]] += places[row] >= 0
        else:
            entry["flags"] = DIRTY
            addresses[row] = SKIP
