"""Finding each query's best rows in a snapshot, a page at a time."""

import time

import numpy as np
from numpy.typing import NDArray

from rowbank_kernels.cpu.best import Best, in_blocks
from rowbank_kernels.interface import Metric, Queries, Store
from rowbank_kernels.layout import MAX_DIM
from rowbank_proto import limits
from rowbank_proto.arrays import STORED, starts_of
from rowbank_proto.errors import InvalidInput, LimitExceeded
from rowbank_proto.framing import frame, unpack
from rowbank_proto.routing import BUCKETS, buckets_of
from rowbank_proto.v1 import shard_pb2 as pb

from ..tiers.catching_up import Records, show
from ..tiers.entries import GRAIN, LAST_ID, addresses_of, blank_entries, pack, take
from ..tiers.initial import fill_initial
from .slices import Slices
from .snapshots import HeldCell, Page, ShardSnapshot

_CALL_SECONDS = 0.5  # It then answers with what it has, and the client asks for the rest.
_SLICE_PRODUCTS, _SLICE_SCORES, _SLICE_WORDS = 1 << 27, 1 << 21, 1 << 20
_FIRST_ROWS = 256  # Nearly all of the first rows are candidates, so the slices start small.


def rank(snapshot: ShardSnapshot, request: pb.RankRequest, payload: memoryview) -> Slices[bytes]:
    cell, kernels = snapshot.cell(request.cell), snapshot.store.kernels
    settings, started = cell.settings[1], time.monotonic()
    values, floors, *excluded = unpack(request, payload, np.float32, np.float32, "i8", "i8")
    dim, size = int(settings["dim"]), int(settings["limit"])
    _check(request, cell, values, floors, *excluded)
    blocks = in_blocks(values.reshape(-1, dim))
    most = min(_SLICE_PRODUCTS // len(blocks), _SLICE_SCORES // len(floors))
    most = max(min(most, _SLICE_WORDS // cell.words), 1)
    snapshot.store.device.check_room("a ranking", 4 * most * cell.words, 20 * most * len(floors))
    queries = Queries(kernels.send(blocks), dim, int(settings["row_type"]), request.metric)
    best, rows = Best(request.k, floors, *excluded), min(_FIRST_ROWS, most)
    first, end = (
        request.after + 1 if request.HasField("after") else 0,
        size - 1 if size else LAST_ID,
    )
    # A cell of a bounded table has about one in this many ids, stored or not.
    spacing = BUCKETS // int(settings["bucket_end"] - settings["bucket_start"])
    while first <= end:
        last = min(first + rows * spacing - 1, end) if size else end
        page = yield from snapshot.page(cell, first, last, rows)
        ids, store, addresses = _locate(snapshot, cell, first, page)
        if len(ids):
            hits = kernels.score(store, addresses, queries, best.floors)
            if (wrong := best.add(hits.queries, ids[hits.rows], hits.scores)) is not None:
                raise InvalidInput(f"the score of id {wrong} is NaN; delete or exclude its row")
        first, rows = page.last + 1, min(2 * rows, most)
        if time.monotonic() > started + _CALL_SECONDS:
            break
        yield None
    return frame(pb.RankReply(after=first - 1 if first <= end else None), best.candidates())[0]


def _check(
    request: pb.RankRequest,
    cell: HeldCell,
    values: NDArray[np.float32],
    floors: NDArray[np.float32],
    lengths: NDArray[np.int64],
    excluded: NDArray[np.int64],
) -> None:
    count, dim = len(floors), int(cell.settings["dim"][1])
    if not (0 < count <= limits.MAX_QUERIES and 0 < count * request.k <= limits.MAX_CANDIDATES):
        raise LimitExceeded(f"a ranking cannot find the best {request.k} for {count} queries")
    if request.metric not in list(Metric) or cell.since >= 0:
        raise InvalidInput("a ranking needs a known metric, and a snapshot of every row")
    if len(values) != count * dim or not np.isfinite(values).all() or np.isnan(floors).any():
        raise InvalidInput(f"a ranking needs {count} finite queries of width {dim}")
    fit = len(lengths) == count and 0 <= lengths.min() <= lengths.max() <= len(excluded)
    if not fit or lengths.sum() != len(excluded):
        raise InvalidInput(f"{len(excluded)} excluded ids do not suit their {len(lengths)} lengths")
    if not np.isin(np.flatnonzero(excluded[1:] < excluded[:-1]) + 1, starts_of(lengths)).all():
        raise InvalidInput("a query's excluded ids must ascend")


def _locate(
    snapshot: ShardSnapshot, cell: HeldCell, first: int, page: Page
) -> tuple[NDArray[np.int64], Store, NDArray[np.int64]]:
    """A page's ids and the addresses of their rows. Hot rows are used where they are."""

    def is_live(entries: NDArray[np.void]) -> NDArray[np.bool_]:
        return (entries["flags"] & STORED > 0) & (entries["step"] >= cell.horizon)

    hot, kernels = snapshot.store.hot, snapshot.store.kernels
    same, slots = snapshot.unchanged(hot, blank_entries(cell.number, page.ids))
    in_place = take(hot.index.slots, slots)
    in_place = take(in_place, is_live(in_place))
    found, guests = [in_place], [np.zeros((0, cell.words), np.float32)]
    if not same.all():
        entries, records = snapshot.read(cell, page.ids[~same])
        found.append(take(entries, is_live(entries)))
        guests.append(records[is_live(entries)])
    for entries, records in page.cold:
        newest = is_live(entries) & ~np.isin(entries["id"], page.ids)
        found.append(take(entries, newest))
        guests.append(records[newest])
    if cell.settings["limit"][1]:
        absent = np.ones(page.last + 1 - first, bool)
        absent[np.concatenate([own["id"] for own in found]) - first] = False
        unstored, records = _initial(cell, np.flatnonzero(absent) + first)
        found.append(unstored)
        guests.append(records)
    count, entries = sum(map(len, guests)), np.concatenate(found)
    scratch = kernels.host_empty(max(count * cell.words, GRAIN))
    np.concatenate(guests, out=scratch[: count * cell.words].reshape(count, cell.words))
    addresses = np.append(addresses_of(in_place, hot.arena.grain), ~(np.arange(count) * cell.words))
    store, entries["cell"] = Store(hot.arena.buffer, kernels.upload(scratch)), 1
    if cell.settings["drifts"][1]:
        store, addresses = show(kernels, cell.pasts, Records(store, addresses, entries))
    return entries["id"].copy(), store, addresses


def _initial(
    cell: HeldCell, ids: NDArray[np.int64]
) -> tuple[NDArray[np.void], NDArray[np.float32]]:
    """Entries for those of the ids that are the cell's, and their initial records."""
    buckets, settings = buckets_of(ids), cell.settings[1]
    ids = ids[(settings["bucket_start"] <= buckets) & (buckets < settings["bucket_end"])]
    entries = blank_entries(1, ids)
    records = np.empty(pack(entries, np.full(len(ids), cell.words)), np.float32)
    fill_initial(cell.settings, entries, records, np.empty(MAX_DIM, np.float32))
    return entries, records[: len(ids) * cell.words].reshape(-1, cell.words)
