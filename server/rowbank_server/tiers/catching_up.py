"""Turning records into the rows that they stand for at the present step (see tiers/pasts.py)."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.jit import I64, kernel
from rowbank_kernels.cpu.rows import AHEAD
from rowbank_kernels.cpu.simd import prefetch
from rowbank_kernels.idle.effects import NO_ROW, WHOLE, WITHOUT_STATE
from rowbank_kernels.idle.history import SettingsHistory
from rowbank_kernels.interface import KERNEL_SEGMENT, SKIP, Kernels, Spans, Store
from rowbank_kernels.layout import weight_words
from rowbank_proto.arrays import STORED, starts_of

from .entries import GRAIN, Cells, Entries, take
from .initial import fill_noise
from .pasts import Pasts

_NO_NOISE = np.empty(0, np.uint32)
_NOISE_STEPS = 1 << 32  # Added to the step, so that this rounding is independent of an update's.


class Records(NamedTuple):
    """Distinct rows on the device, ordered by cell. Each has room for its cell's present layout."""

    store: Store
    addresses: NDArray[np.int64]
    entries: NDArray[np.void]

    def part(self, which: NDArray[np.int64]) -> "Records":
        return Records(self.store, self.addresses[which], take(self.entries, which))


class _Run(NamedTuple):
    """Neighbouring rows of one cell."""

    number: int
    start: int
    end: int
    history: SettingsHistory


def show(kernels: Kernels, pasts: Pasts, rows: Records) -> tuple[Store, NDArray[np.int64]]:
    """The rows' present weights, in a new buffer. This needs no room, and alters no record."""
    cells, runs = pasts.cells, list(_runs(pasts, rows.entries))
    sizes = [weight_words(*cells[run.number][["dim", "row_type"]].tolist()) for run in runs]
    words = np.repeat(np.array(sizes, np.int64), [run.end - run.start for run in runs])
    out = kernels.empty(max(int(words.sum()), GRAIN)), starts_of(words)
    kinds, addresses = _kinds(rows.entries), rows.addresses
    older = older_rows(pasts, rows.entries)
    kinds[older] = np.minimum(kinds[older], WITHOUT_STATE)
    if any(own.history.moving_steps for run in runs for own in pasts[run.number].earlier):
        copies = _copied(kernels, pasts, rows.part(older))
        renew(kernels, pasts, copies)
        own = list(_runs(pasts, copies.entries))
        _apply(kernels, cells, copies, own, kinds[older], _NO_NOISE, (out[0], out[1][older]))
        (addresses := addresses.copy())[older] = SKIP
    _apply(kernels, cells, rows._replace(addresses=addresses), runs, kinds, _NO_NOISE, out)
    return Store(rows.store.arena, out[0]), ~out[1]


def catch_up(kernels: Kernels, pasts: Pasts, rows: Records, for_update: bool) -> None:
    """Bring records of the present layout up to date in place. An update rounds stochastically."""
    cells, entries, noise = pasts.cells, rows.entries, _NO_NOISE
    runs = list(_runs(pasts, entries))
    if for_update and any(cells[run.number]["row_type"] for run in runs):
        noise = np.empty(len(entries), np.uint32)
        fill_noise(cells, entries["cell"].copy(), entries["id"].copy(), _NOISE_STEPS, noise)
    _apply(kernels, cells, rows, runs, _kinds(entries), noise)


def older_rows(pasts: Pasts, entries: NDArray[np.void]) -> NDArray[np.int64]:
    """Those that were last changed under an earlier rule."""
    return np.flatnonzero(entries["sequence"] < pasts.cells["reset"][entries["cell"]])


@kernel
def any_older(cells: Cells, entries: Entries, places: I64) -> bool:
    """The same question for the entries at those places that are not negative, with no copy."""
    found = False
    for row in range(len(places)):
        prefetch(entries, max(places[min(row + AHEAD, len(places) - 1)], 0))
        entry = entries[max(places[row], 0)]
        found |= (places[row] >= 0) & (entry["sequence"] < cells[entry["cell"]]["reset"])
    return found


def renew(kernels: Kernels, pasts: Pasts, rows: Records) -> None:
    """Give such records the weights that they had when the present rule began, and zero state."""
    cells, entries, runs = pasts.cells, rows.entries, list(_runs(pasts, rows.entries))
    sequences = np.where(entries["flags"] & STORED, entries["sequence"], np.iinfo(np.int64).max)
    for number, start, end, _ in runs:
        began = 0
        for until, history in pasts[number].earlier:
            which = start + np.flatnonzero(sequences[start:end] < until)
            if len(which) and history.moving_steps:
                kinds = np.where(sequences[which] < began, WITHOUT_STATE, WHOLE).astype(np.uint8)
                own = [_Run(number, 0, len(which), history)]
                _apply(kernels, cells, rows.part(which), own, kinds, _NO_NOISE)
            began = until
    runs = [run._replace(history=SettingsHistory.empty(run.history.rule)) for run in runs]
    _apply(kernels, cells, rows, runs, np.full(len(entries), WITHOUT_STATE, np.uint8), _NO_NOISE)


def _runs(pasts: Pasts, entries: NDArray[np.void]) -> Iterator[_Run]:
    numbers = entries["cell"]
    edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    for start, end in itertools.pairwise(edges) if len(numbers) else ():
        yield _Run(number := int(numbers[start]), start, end, pasts[number].history)


def _kinds(entries: NDArray[np.void]) -> NDArray[np.uint8]:
    return np.where(entries["flags"] & STORED, np.uint8(WHOLE), np.uint8(NO_ROW))


def _copied(kernels: Kernels, pasts: Pasts, rows: Records) -> Records:
    room, words, at = (
        pasts.cells["room"][rows.entries["cell"]],
        pasts.record_sizes(rows.entries),
        rows.addresses,
    )
    places, buffer = starts_of(room), kernels.empty(max(int(room.sum()), GRAIN))
    for source, own in zip(rows.store, (at, ~at)):
        kernels.copy(source, own[own >= 0], buffer, places[own >= 0], words[own >= 0])
    return Records(Store(rows.store.arena, buffer), ~places, rows.entries)


def _apply(
    kernels: Kernels,
    cells: NDArray[np.void],
    rows: Records,
    runs: list[_Run],
    kinds: NDArray[np.uint8],
    noise: NDArray[np.uint32],
    out: tuple[object, NDArray[np.int64]] | None = None,
) -> None:
    if not runs:
        return
    segments, numbers = np.zeros(len(runs), KERNEL_SEGMENT), [run.number for run in runs]
    segments["dim"], segments["row_type"] = cells["dim"][numbers], cells["row_type"][numbers]
    described = [(run.history.rule, run.start, run.end - run.start) for run in runs]
    segments["rule"], segments["first"], segments["count"] = zip(*described)
    parts: list[Spans] = []
    for history, alike in itertools.groupby(runs, lambda run: run.history):
        group = list(alike)
        own = slice(group[0].start, group[-1].end)
        parts.append(history.spans(rows.entries["id"][own], rows.entries["step"][own], kinds[own]))
    spans = parts[0]
    if len(parts) > 1:
        for part, before in zip(parts, starts_of(np.array([len(own.nodes) // 2 for own in parts]))):
            part.rows["first_node"] += before
        spans = Spans(*map(np.concatenate, zip(*parts)))
    kernels.catch_up(rows.store, rows.addresses, segments, spans, noise, out)
