"""The store's quick ways give what its general ones do."""

import numpy as np
import pytest

from rowbank_kernels.cpu.backend import CpuKernels
from rowbank_server.settings import Settings
from rowbank_server.tiers.ages import RowAges
from rowbank_server.tiers.entries import CELL
from rowbank_server.tiers.lease import Keys
from rowbank_server.tiers.pasts import Pasts
from rowbank_server.tiers.store import RowStore
from rowbank_server.tiers.stripes import Stripes

WORDS = {1: 8, 2: 20}  # By cell. Four of each record's words are state.


@pytest.fixture
def store(tmp_path):
    cells = np.zeros(3, CELL)
    for number, words in WORDS.items():
        cells[["handle", "dim", "words", "key", "b"]][number] = number, words - 4, words, number, 1
    cells["room"] = cells["words"]
    store = RowStore(
        CpuKernels(),
        Pasts(cells),
        RowAges(cells),
        Settings(tmp_path, hot_bytes=1 << 20),
        tmp_path / "live",
    )
    store.hot.arena.buffer[:] = np.nan
    yield store
    store.cold.close()


def look_up(store, ids, training):
    """The lease of these ids in both cells, and all of its records' words."""
    keys = Keys(np.repeat(np.uint16([1, 2]), len(ids)), np.tile(ids, 2))
    assert store.approach(keys, True, training) is None
    lease = store.lease(keys, True, training)
    assert np.array_equal(lease.field("id"), keys.ids)
    records = [
        (lease.store.arena[at:] if at >= 0 else lease.store.scratch[~at:])[: WORDS[number]]
        for at, number in zip(lease.addresses.tolist(), keys.numbers.tolist())
    ]
    return lease, np.concatenate(records)


def test_new_rows_are_made_in_place_until_the_tier_is_full(store):
    guests, sizes = [], set()
    for end in range(500, 7000, 500):  # Half of each batch is new.
        ids = np.arange(max(end - 1000, 0), end)
        lease, expected = look_up(store, ids, training=False)
        assert len(lease.guests) == 1000
        lease, records = look_up(store, ids, training=True)
        assert np.array_equal(records, expected)
        guests.append(len(lease.guests))
        sizes.add(len(store.hot.index.slots))
        store.settle()
        store.hot.arena.touch_ahead()
        assert np.array_equal(look_up(store, ids, training=False)[1], expected)
        assert 4 * store.hot.used <= 1 << 20
    assert guests == [0] * 10 + [1000] * 3
    assert len(sizes) > 2  # The index grew under a lease.


def test_keys_find_the_rows_that_another_call_has_made(store):
    look_up(store, np.arange(1000), training=True)
    keys = Keys(np.ones(10, np.uint16), np.arange(2000, 2010))
    store.approach(keys, True, True)
    version = store.hot.index.version
    look_up(store, np.arange(2005, 2010), training=True)
    assert store.hot.index.version == version  # So the keys' own findings still hold.
    store.lease(keys, True, True)
    assert store.hot.index.count == 2000 + 10 + 5


def test_a_marked_stripe_counts_as_changed_only_since_the_search_before():
    stripes = Stripes(1 << 20)
    stripes.marks_for(5)[3] = True
    assert np.flatnonzero(stripes.changed_after(4)).tolist() == [3]
    stripes.marks_for(6)[7] = True
    stripes.marks_for(7)[9] = True
    assert np.flatnonzero(stripes.changed_after(5)).tolist() == [7, 9]
    assert np.flatnonzero(stripes.changed_after(4)).tolist() == [3, 7, 9]
    assert not stripes.changed_after(7).any()
