"""A step's gradients: merged when every rank is in, and applied on commit."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.grouping import Groups, Terms, merge
from rowbank_kernels.cpu.jit import I64, U16, OutI64, kernel
from rowbank_kernels.cpu.rows import AHEAD, OutKernelSegments
from rowbank_kernels.cpu.simd import prefetch
from rowbank_kernels.cpu.spanning import spanning
from rowbank_kernels.cpu.update import squared_norm, sum_gradients
from rowbank_kernels.interface import KERNEL_SEGMENT, SKIP, Buffer, RowGradients
from rowbank_kernels.layout import MAX_DIM
from rowbank_proto.arrays import STORED, starts_of
from rowbank_proto.limits import MAX_ADMIT_AFTER
from rowbank_proto.routing import buckets_of

from ..tiers.catching_up import Records
from ..tiers.entries import DIRTY, Cells, OutCells, OutEntries
from ..tiers.index import OutFlags
from ..tiers.initial import fill_noise
from ..tiers.lease import Keys, Lease
from ..tiers.store import RowStore
from ..tiers.stripes import stripe_of
from .catalog import ShardCatalog
from .checked_share import keys_of
from .hyper import kernel_hyper, record_step
from .staged_messages import StagedMessage, independent_sets

_SAFE = 1e38


class Update:
    """One step's messages, in rank order. A cell takes the first hyper-parameters given it."""

    def __init__(self, catalog: ShardCatalog, messages: list[StagedMessage]) -> None:
        self._parts = [_Part(catalog, own) for own in independent_sets(messages)]

    def judge(self, want_norm: bool) -> tuple[list[str], dict[str, float]]:
        """The tables whose summed gradient is not finite and, if wanted, their squared norms."""
        norms: dict[str, float] = {}
        for part in self._parts:
            for name, norm in part.squared_norms() if want_norm or not part.is_safe else ():
                norms[name] = norms.get(name, 0.0) + norm
        return sorted(name for name, norm in norms.items() if not np.isfinite(norm)), norms

    def override(self, numbers: NDArray[np.int64], hyper: NDArray[np.void]) -> None:
        """Replace the hyper-parameters of those of these cells that are in the update."""
        places = dict(zip(numbers.tolist(), range(len(numbers))))
        for rows in (part.rows for part in self._parts):
            found = np.array([places.get(number, -1) for number in rows.groups.cells.tolist()])
            rows.hyper[found >= 0] = hyper[found[found >= 0]]

    def apply(self, store: RowStore, sequence: int, scale: float) -> None:
        while self._parts:  # Each gives up its memory on the device before the next needs any.
            self._parts.pop().apply(store, sequence, scale)


class _RowUpdates(NamedTuple):
    groups: Groups
    keys: Keys
    terms: Terms  # Among the values on the host.
    values: NDArray[np.float32]  # As `spanning` gives them.
    hyper: NDArray[np.void]
    segments: NDArray[np.void]


class _Part:
    """Messages whose cells no other message of the step has."""

    def __init__(self, catalog: ShardCatalog, messages: list[StagedMessage]) -> None:
        self._catalog, self._messages = catalog, messages
        self._crew = messages[0].share.crew
        self.is_safe = sum(message.reach for message in messages) < _SAFE

    @cached_property
    def rows(self) -> _RowUpdates:
        """Each row's gradients. A verdict seldom needs them, so it need not wait for this."""
        values, offsets = spanning([message.values for message in self._messages])
        return self._find_rows(values, offsets)

    def _find_rows(self, values: Buffer, offsets: list[int]) -> _RowUpdates:
        shares = [message.share for message in self._messages]
        hypers = [m.hyper[share.groups.leaders] for m, share in zip(self._messages, shares)]
        if len(shares) == 1:
            groups, keys, terms, hyper = (
                shares[0].groups,
                shares[0].keys,
                shares[0].terms,
                hypers[0],
            )
        else:
            each = [share.groups for share in shares], [share.terms for share in shares]
            groups, terms = merge(*each, offsets, self._crew)
            keys, hyper = keys_of(groups), np.concatenate(hypers)[groups.leaders]
        segments = np.zeros(len(groups.cells), KERNEL_SEGMENT)
        _describe(self._catalog.cells, groups.cells, groups.counts, segments)
        return _RowUpdates(groups, keys, terms, values, hyper, segments)

    def squared_norms(self) -> list[tuple[str, float]]:
        """For each cell, with its table's name."""
        rows = self.rows

        def norms(first: int, last: int) -> list[float]:
            sums = (*rows.terms, rows.values, np.empty(MAX_DIM, np.float32))
            return [squared_norm(rows.segments[at : at + 1], *sums) for at in range(first, last)]

        edges = np.append(rows.segments["first"], len(rows.keys.ids))
        found = self._crew.each(norms, self._crew.spans_of_blocks(edges))
        names = (self._catalog.owners[number].name for number in rows.groups.cells.tolist())
        return list(zip(names, (norm for own in found for norm in own)))

    def apply(self, store: RowStore, sequence: int, scale: float) -> None:
        rows, is_summed = self._rows_for(store)
        cells, (groups, all_keys, terms, values, given, segments) = self._catalog.cells, rows
        # Horizons move afterwards, so that this step updates the rows that its lookups saw.
        steps = np.empty(len(segments), np.int64)
        words, *traits = _advance(cells, groups.cells, groups.counts, steps)
        hyper, change = kernel_hyper(given, steps), _Change(store, sequence, *traits)
        count, round_words = len(groups.ids), store.device.round_words
        most = count + 1
        # A row also takes a few words of addresses and lengths.
        if words + 8 * count > round_words:
            most = max(round_words // int(cells["room"][groups.cells].max() + 8), 1)
        for start in range(0, count, most):
            numbers, ids = all_keys.numbers[start : start + most], groups.ids[start : start + most]
            keys, leased = all_keys, segments
            if len(ids) < count:
                keys, leased = Keys(numbers, ids), segments.copy()
                leased["first"] = (segments["first"] - start).clip(0, len(ids))
                ends = (segments["first"] + segments["count"] - start).clip(0, len(ids))
                leased["count"] = ends - leased["first"]
            lease, noise = change.begin(keys)
            gradients = RowGradients(
                terms[0][start : start + len(ids) + 1], *terms[1:], values, scale
            )
            if is_summed:
                gradients = _summed_on_host(store, cells["dim"][numbers], gradients)
            store.kernels.update(lease.store, lease.addresses, leased, hyper, gradients, noise)
        for at in record_step(store.pasts, groups.cells, given):
            own = segments[at]
            used = groups.ids[own["first"] : own["first"] + own["count"]]
            change.step_others(
                int(groups.cells[at]), used, segments[at : at + 1], hyper[at : at + 1]
            )
        self._catalog.expire(groups.cells)

    def _rows_for(self, store: RowStore) -> tuple[_RowUpdates, bool]:
        """With the values on the device, unless they are so many that the host must sum them.

        That depends on the step alone, so the order of its sums does too.
        """
        kernels, messages = store.kernels, self._messages
        if kernels.is_host:
            return self.rows, False
        sizes, terms = [len(m.values) for m in messages], sum(len(m.share.ids) for m in messages)
        partial_sums = terms * max(int(m.share.segments["dim"].max()) for m in messages) // 16
        if max(4 * sum(sizes), 8 * terms, partial_sums) > store.device.gradient_bytes:
            return self.rows, True
        parts = [
            kernels.send(m.values) if m.sent is None else m.sent for m in messages if len(m.values)
        ]
        values = parts[0] if len(parts) == 1 else kernels.join(parts or [kernels.empty(4)])
        rows = self._find_rows(values, starts_of(np.array(sizes)).tolist())
        # A verdict or a commit may have needed the rows already, and changed their settings.
        return rows._replace(hyper=vars(self).get("rows", rows).hyper), False


def _summed_on_host(
    store: RowStore, dims: NDArray[np.int64], gradients: RowGradients
) -> RowGradients:
    """One gradient for each row of a round, which takes no more room than its rows do."""
    sizes = (dims + 3) & ~3
    places, sums = starts_of(sizes), store.kernels.host_empty(int(sizes.sum()))

    def add_up(start: int, end: int) -> None:
        own = (dims[start:end], places[start:end], gradients.starts[start : end + 1])
        sum_gradients(*own, *gradients[1:4], sums)

    store.crew.each(add_up, store.crew.spans_of_blocks(gradients.starts - gradients.starts[0]))
    terms = (np.arange(len(dims) + 1), places, np.empty(0, np.float32))
    return RowGradients(*terms, store.kernels.upload(sums), gradients.scale)


class _Change(NamedTuple):
    """What holds for all the rows of one step."""

    store: RowStore
    sequence: int
    expiring: bool
    narrow: bool  # Some have 16 bits.
    drifts: bool  # Their records may be out of date,
    was_reset: bool  # or be of an earlier rule.

    def begin(self, keys: Keys) -> tuple[Lease, NDArray[np.uint32]]:
        """Make rows ready for the kernel, and give their noise."""
        store = self.store
        lease = store.lease(keys, expiring=self.expiring, resizing=self.was_reset)
        store.preserve(lease)
        is_old = self.drifts or lease.may_have_older or (self.was_reset and self.expiring)
        old = Records(lease.store, lease.addresses.copy(), lease.entries()) if is_old else None
        keys.version = -1  # Stamping changes the addresses that they remember.
        if is_counted := store.ages.counts_any(keys.numbers):
            store.ages.add(lease.entries(), -1)
        _stamp_all(store, lease, keys.numbers, self.sequence)
        if is_counted:
            store.ages.add(lease.entries(), 1)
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
) -> tuple[int, bool, bool, bool, bool]:
    """Move these cells on by a step, and put their optimizers' steps in `steps`.

    Returns the words of the rows, and the last four fields of a `_Change`.
    """
    words, expiring, narrow, drifts, was_reset = 0, False, False, False, False
    for at in range(len(numbers)):
        cell = cells[numbers[at]]
        cell["step"] += 1
        steps[at] = cell["step"] - cell["optimizer_start"]
        words += cell["room"] * counts[at]
        drifts, was_reset = drifts or cell["drifts"] != 0, was_reset or cell["reset"] != 0
        expiring, narrow = expiring or cell["horizon"] != 0, narrow or cell["row_type"] != 0
    return words, expiring, narrow, drifts, was_reset


def _stamp_all(store: RowStore, lease: Lease, numbers: NDArray[np.uint16], sequence: int) -> None:
    def stamp(start: int, end: int) -> NDArray[np.int64]:
        counts = np.zeros((3, int(numbers.max()) + 1), np.int64)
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
        inflow += new[number] * (cells[number]["expire_after"] > 0 or cells[number]["max_rows"] > 0)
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
